//! The supervisor's part in version 1 of the saved state, which is only ever read.

use std::sync::Arc;
use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::model::bootstrap::Bootstrap;
use crate::model::consul::Takeover;
use crate::model::ids::EnvoyId;
use crate::model::proxy::{Gateway, ProxyId};
use crate::model::time::Moment;
use crate::model::token::Token;

/// Milliseconds since the keeper first started.
pub type Millis = u64;

/// The supervisor's part.
#[derive(Deserialize)]
pub struct SavedSupervisor {
    pub envoys: SavedEnvoys,
    /// The active token, and the last that Consul answered on.
    pub active: Option<SavedCandidate>,
    pub last_accepted: Option<SavedCandidate>,
    /// Consul's message, while Consul does not know the token.
    pub not_found: Option<String>,
    pub login: SavedLogin,
    pub registration: SavedRegistration,
    pub replay: Option<SavedReplay>,
    pub gateway: Option<Gateway>,
    /// When a stop began, and its exit status.
    pub shutdown: Option<(Millis, u8)>,
}

/// The Envoys, and where a restart stands.
#[derive(Deserialize)]
pub struct SavedEnvoys {
    pub spawned: u64,
    pub serving: Option<SavedEnvoy>,
    pub restart: SavedRestart,
    /// Whether a restart is owed that bootstrap and token do not show.
    pub is_restart_forced: bool,
}

/// The states of a hot restart that leave something behind.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SavedRestart {
    Idle,
    Starting(SavedEnvoy),
    TakingOver(SavedEnvoy),
    Detaching(SavedEnvoy),
    Draining(SavedEnvoy, Millis),
    Failed,
}

/// One Envoy, as the supervisor knows it.
#[derive(Deserialize)]
pub struct SavedEnvoy {
    pub id: EnvoyId,
    pub bootstrap: SavedBootstrap,
    pub token: Option<Token>,
    pub started: Millis,
    pub is_live: bool,
    pub version: Option<String>,
    pub listeners: Arc<Vec<String>>,
    pub got_listeners: bool,
}

/// A token, and the name of the source that gave it.
#[derive(Deserialize)]
pub struct SavedCandidate {
    pub token: Token,
    pub source: String,
}

/// The keeper's own tokens.
#[derive(Deserialize)]
pub struct SavedLogin {
    pub owned: Vec<Token>,
    pub current: Option<Token>,
    pub expires: Option<Millis>,
    pub renew_at: Option<Millis>,
}

/// Who has the registration.
#[derive(Deserialize)]
pub struct SavedRegistration {
    /// Present if the keeper has taken the registration over.
    pub takeover: Option<Takeover>,
    pub moved_to: Option<Token>,
    pub checks_token: Option<Token>,
    pub checks_are_stale: bool,
    pub awaits_nomad: bool,
    pub tokens_in_use: Vec<Token>,
}

/// Whose configuration the replay cache holds.
#[derive(Deserialize)]
pub struct SavedReplay {
    pub envoy: EnvoyId,
    pub proxy: ProxyId,
    pub leaf_expires: Option<Millis>,
}

/// A bootstrap, given as its JSON text.
pub struct SavedBootstrap(pub Arc<Bootstrap>);

/// The keeper's first start, from which version 1 counts time.
#[derive(Clone, Copy)]
pub struct Clock(pub Moment);

impl Clock {
    /// `started` is in milliseconds of `CLOCK_MONOTONIC`.
    pub fn since(started: u64) -> Self {
        Self(Moment::ZERO + Duration::from_millis(started))
    }

    pub fn restore(self, at: Millis) -> Moment {
        self.0 + Duration::from_millis(at)
    }
}

impl<'de> Deserialize<'de> for SavedBootstrap {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let loaded = Bootstrap::parse(String::deserialize(deserializer)?.as_bytes());
        loaded.map(|loaded| Self(loaded.bootstrap)).map_err(D::Error::custom)
    }
}
