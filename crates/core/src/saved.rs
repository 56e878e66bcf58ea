//! The state that the keeper hands to itself across a crash or an upgrade.
//!
//! The state lives in a memfd, and holds tokens. A keeper must read what the release before it
//! wrote, so a new field needs a default. The supervisor is saved field by field, and that rule
//! holds for each of its types that derives `Deserialize`.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;
use serde_with::{As, DeserializeAs, SerializeAs};

use crate::address::Address;
use crate::bootstrap::Bootstrap;
use crate::envoy::ProcessInfo;
use crate::ids::EnvoyId;
use crate::token::Token;
use crate::xds::TypeUrl;

pub const VERSION: u32 = 3;

/// The bootstraps that a state refers to, by their digests.
pub type Bootstraps = BTreeMap<String, Bootstrap>;

thread_local! {
    /// The bootstraps of the state that is being written or read. Serde cannot pass them down.
    static BOOTSTRAPS: RefCell<Option<Bootstraps>> = const { RefCell::new(None) };
}

/// All that is saved. Descriptors are given by their numbers, which an exec keeps.
#[derive(Serialize, Deserialize)]
pub struct SavedState {
    pub version: u32,
    pub relay: i32,
    pub relay_name: String,
    pub listener: Option<i32>,
    pub socket: Option<i32>,
    pub abstract_socket: Option<i32>,
    pub processes: Vec<SavedProcess>,
    pub cache: Vec<SavedResources>,
    /// A bootstrap can be large and seldom changes, so each is saved apart from the rest.
    pub bootstraps: BTreeMap<String, SavedDocument>,
    pub supervisor: Box<RawValue>,
}

/// One type of the replay cache: a `DeltaDiscoveryResponse` in a memfd, and how much of that file
/// counts.
#[derive(Serialize, Deserialize)]
pub struct SavedResources(pub TypeUrl, pub i32, pub usize);

/// A bootstrap's JSON text.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum SavedDocument {
    Descriptor(i32),
    /// The text itself, for `check-upgrade`, which inherits no descriptor.
    Text(String),
}

/// What it takes to go on controlling one Envoy process.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct SavedProcess {
    pub id: EnvoyId,
    pub info: ProcessInfo,
    pub base_id: u32,
    /// The pipe whose closing kills this Envoy.
    pub lifeline: i32,
    pub listeners: Arc<NotedListeners>,
    pub shows_handover: bool,
}

/// The sockets that an Envoy has been seen to listen on.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct NotedListeners {
    /// Every address that Envoy has listened on, and may still have connections from.
    pub addresses: BTreeSet<SocketAddr>,
    /// The address of each listener that has been seen to listen.
    #[serde(default)]
    pub bound: BTreeMap<String, Address>,
}

impl SavedState {
    pub fn parse(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let Versioned { version } = read(json, Bootstraps::new())?;
        ensure!(
            (VERSION - 1..=VERSION).contains(&version),
            "the saved state has version {version}, and this keeper reads {} and {VERSION}; \
             upgrade one release at a time, or restart the keeper",
            VERSION - 1
        );
        read(json, Bootstraps::new())
    }

    /// Every descriptor that the state names.
    pub fn descriptors(&self) -> Vec<i32> {
        let sockets = [Some(self.relay), self.listener, self.socket, self.abstract_socket];
        let mut all = Vec::from_iter(sockets.into_iter().flatten());
        all.extend(self.processes.iter().map(|process| process.lifeline));
        all.extend(self.cache.iter().map(|SavedResources(_, file, _)| *file));
        all.extend(self.bootstraps.values().filter_map(|document| match document {
            SavedDocument::Descriptor(file) => Some(*file),
            SavedDocument::Text(_) => None,
        }));
        all
    }
}

/// Returns `part` as JSON, and the bootstraps that it refers to.
pub fn write(part: &impl Serialize) -> serde_json::Result<(Box<RawValue>, Bootstraps)> {
    BOOTSTRAPS.set(Some(Bootstraps::new()));
    let json = serde_json::value::to_raw_value(part);
    let bootstraps = BOOTSTRAPS.take().unwrap_or_default();
    Ok((json?, bootstraps))
}

/// Reads what [`write()`] wrote. The error quotes none of the state, which holds tokens.
pub fn read<T: DeserializeOwned>(json: &[u8], bootstraps: Bootstraps) -> Result<T> {
    BOOTSTRAPS.set(Some(bootstraps));
    let part = serde_json::from_slice(json);
    BOOTSTRAPS.take();
    part.map_err(|_| anyhow!("the saved state is damaged"))
}

/// A token with its secret. [`Token`] itself cannot be serialised, so none leaks into other JSON by
/// mistake, and each field that is saved names this type.
#[derive(Serialize, Deserialize)]
pub struct SavedToken(#[serde(with = "As::<SavedToken>")] pub Token);

impl SerializeAs<Token> for SavedToken {
    fn serialize_as<S: Serializer>(token: &Token, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(token.expose())
    }
}

impl<'de> DeserializeAs<'de, Token> for SavedToken {
    fn deserialize_as<D: Deserializer<'de>>(deserializer: D) -> Result<Token, D::Error> {
        Token::new(&String::deserialize(deserializer)?).ok_or_else(|| de::Error::custom("no token"))
    }
}

impl Serialize for Bootstrap {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        BOOTSTRAPS.with_borrow_mut(|all| {
            if let Some(all) = all.as_mut().filter(|all| !all.contains_key(self.digest())) {
                all.insert(self.digest().to_owned(), self.clone());
            }
        });
        serializer.serialize_str(self.digest())
    }
}

impl<'de> Deserialize<'de> for Bootstrap {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let digest = String::deserialize(deserializer)?;
        let found = BOOTSTRAPS.with_borrow(|all| all.as_ref()?.get(&digest).cloned());
        found.ok_or_else(|| de::Error::custom("no such bootstrap"))
    }
}
