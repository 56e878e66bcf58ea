//! The state that the keeper hands to itself across a crash or an upgrade.
//!
//! It holds only what cannot be derived again. It lives in a memfd, and holds tokens. A later
//! keeper must read every earlier version: add optional fields, or raise [`VERSION`] and migrate.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::bootstrap::Bootstrap;
use super::consul::Takeover;
use super::envoy::{ProcessInfo, RestartCause};
use super::ids::EnvoyId;
use super::proxy::{Gateway, ProxyId};
use super::token::Token;
use super::xds::TypeUrl;

pub const VERSION: u32 = 1;

/// Milliseconds since the keeper first started.
pub type Moment = u64;

/// All that is saved. Descriptors are given by their numbers, which an exec keeps.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct SavedState {
    pub version: u32,
    /// When the keeper first started, in milliseconds of `CLOCK_MONOTONIC`.
    pub started: u64,
    pub relay: i32,
    pub relay_name: String,
    pub listener: Option<i32>,
    pub socket: Option<i32>,
    pub processes: Vec<SavedProcess>,
    /// The replay cache: a `DeltaDiscoveryResponse` in a memfd for each type.
    pub cache: Vec<(TypeUrl, i32)>,
    pub supervisor: SavedSupervisor,
}

/// What it takes to go on controlling one Envoy process.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct SavedProcess {
    pub id: EnvoyId,
    pub info: ProcessInfo,
    pub base_id: u32,
    /// The pipe whose closing kills it.
    pub lifeline: i32,
    pub listeners: Arc<NotedListeners>,
}

/// The sockets that an Envoy has been seen to listen on.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NotedListeners {
    /// All that it ever had, and may still have connections from.
    pub addresses: BTreeSet<SocketAddr>,
    /// Those that it had at the last look.
    pub inodes: BTreeSet<u64>,
}

/// The supervisor's part.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct SavedSupervisor {
    pub envoys: SavedEnvoys,
    /// The active token, and the last that Consul answered on.
    pub active: Option<SavedCandidate>,
    pub last_accepted: Option<SavedCandidate>,
    /// Consul's message, while it does not know the token.
    pub not_found: Option<String>,
    pub login: SavedLogin,
    pub registration: SavedRegistration,
    pub replay: Option<SavedReplay>,
    pub gateway: Option<Gateway>,
    /// When a stop began, and its exit status.
    pub shutdown: Option<(Moment, u8)>,
}

/// The Envoys, and where a restart stands.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct SavedEnvoys {
    pub spawned: u64,
    pub serving: Option<SavedEnvoy>,
    pub restart: SavedRestart,
    /// Whether a restart is owed that bootstrap and token do not show.
    pub is_restart_forced: bool,
    /// Why it is owed. Where this is absent, it counts as a SIGHUP's.
    pub forced_by: Option<RestartCause>,
}

/// The states of a hot restart that leave something behind.
#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SavedRestart {
    Idle,
    Starting(SavedEnvoy),
    TakingOver(SavedEnvoy),
    Detaching(SavedEnvoy),
    Draining(SavedEnvoy, Moment),
    Failed,
}

/// One Envoy, as the supervisor knows it.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct SavedEnvoy {
    pub id: EnvoyId,
    pub bootstrap: SavedBootstrap,
    pub token: Option<SavedToken>,
    pub started: Moment,
    pub is_live: bool,
    pub version: Option<String>,
    pub listeners: Arc<Vec<String>>,
    pub got_listeners: bool,
}

/// A token, and the name of the source that gave it.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct SavedCandidate {
    pub token: SavedToken,
    pub source: String,
}

/// The keeper's own tokens.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct SavedLogin {
    pub owned: Vec<SavedToken>,
    pub current: Option<SavedToken>,
    pub expires: Option<Moment>,
    pub renew_at: Option<Moment>,
}

/// Who has the registration.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct SavedRegistration {
    /// Present if the keeper has taken it over.
    pub takeover: Option<Takeover>,
    pub moved_to: Option<SavedToken>,
    pub checks_token: Option<SavedToken>,
    pub checks_are_stale: bool,
    pub awaits_nomad: bool,
    pub tokens_in_use: Vec<SavedToken>,
}

/// Whose configuration the replay cache holds.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct SavedReplay {
    pub envoy: EnvoyId,
    pub proxy: ProxyId,
    pub leaf_expires: Option<Moment>,
}

/// A token that serializes as its secret. [`Token`] itself does not, so that none leaks by mistake.
#[derive(PartialEq)]
pub struct SavedToken(pub Token);

/// A bootstrap that serializes as its JSON text.
#[derive(PartialEq)]
pub struct SavedBootstrap(pub Arc<Bootstrap>);

/// Turns instants into moments and back. It is made of the keeper's first start.
#[derive(Clone, Copy)]
pub struct Clock(pub Instant);

impl Clock {
    pub fn save(self, at: Instant) -> Moment {
        (at - self.0).as_millis() as Moment
    }

    pub fn restore(self, at: Moment) -> Instant {
        self.0 + Duration::from_millis(at)
    }
}

impl SavedState {
    /// The error quotes none of the state.
    pub fn parse(json: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let damaged = |_| "the saved state is damaged".to_owned();
        match serde_json::from_slice(json).map_err(damaged)? {
            Versioned { version: VERSION } => serde_json::from_slice(json).map_err(damaged),
            Versioned { version } => Err(format!(
                "the saved state has version {version}, and this keeper reads {VERSION}"
            )),
        }
    }

    /// Every descriptor that it names.
    pub fn descriptors(&self) -> Vec<i32> {
        let sockets = [Some(self.relay), self.listener, self.socket].into_iter().flatten();
        let lifelines = self.processes.iter().map(|process| process.lifeline);
        sockets.chain(lifelines).chain(self.cache.iter().map(|(_, file)| *file)).collect()
    }
}

impl SavedEnvoys {
    pub fn ids(&self) -> Vec<EnvoyId> {
        let other = match &self.restart {
            SavedRestart::Starting(envoy)
            | SavedRestart::TakingOver(envoy)
            | SavedRestart::Detaching(envoy)
            | SavedRestart::Draining(envoy, _) => Some(envoy),
            SavedRestart::Idle | SavedRestart::Failed => None,
        };
        self.serving.iter().chain(other).map(|envoy| envoy.id).collect()
    }
}

impl From<&Token> for SavedToken {
    fn from(token: &Token) -> Self {
        Self(token.clone())
    }
}

impl Serialize for SavedToken {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.0.expose())
    }
}

impl<'de> Deserialize<'de> for SavedToken {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Token::new(&String::deserialize(deserializer)?)
            .map(Self)
            .ok_or_else(|| D::Error::custom("no token"))
    }
}

impl Serialize for SavedBootstrap {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.0.document())
    }
}

impl<'de> Deserialize<'de> for SavedBootstrap {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let loaded = Bootstrap::parse(String::deserialize(deserializer)?.as_bytes());
        loaded.map(|loaded| Self(loaded.bootstrap)).map_err(D::Error::custom)
    }
}
