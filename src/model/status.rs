//! The JSON of `/status`. Tokens appear only as the first 8 hex digits of their SHA-256.

use serde::{Deserialize, Serialize};

use crate::model::health::Condition;

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    #[serde(flatten)]
    pub health: Condition,
    pub conditions: Vec<Condition>,
    pub ready: bool,
    pub version: String,
    pub uptime_seconds: u64,
    pub proxy_id: Option<String>,
    pub rotation: String,
    pub active_token: Option<ActiveToken>,
    pub sources: Vec<Source>,
    pub stream: Stream,
    pub registration: Registration,
    pub generations: Vec<Generation>,
    pub events: Vec<Entry>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ActiveToken {
    pub source: String,
    pub sha256: String,
    pub expires_in_seconds: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Source {
    pub kind: String,
    pub name: String,
    pub tokens: Vec<Token>,
    /// Why the source gives no new token.
    pub problem: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Token {
    pub sha256: String,
    pub age_seconds: u64,
    pub expires_in_seconds: Option<u64>,
    /// `active`, `spare`, `refused` or `inconclusive`.
    pub fate: String,
    pub detail: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Stream {
    /// `answered`, `unanswered`, `retrying` or `closed`.
    pub state: String,
    pub failures: u32,
    pub last_ending: Option<StreamError>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct StreamError {
    pub code: Option<u8>,
    pub message: String,
    pub seconds_ago: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Registration {
    /// `untouched`, `asked_nomad`, `taken_over`, `off` or `no_http_address`.
    pub state: String,
    pub problem: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Generation {
    pub id: u64,
    /// `starting`, `serving` or `draining`.
    pub state: String,
    pub pid: Option<i32>,
    pub epoch: Option<u32>,
    pub age_seconds: u64,
    pub connections: Option<usize>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Entry {
    pub time: String,
    pub message: String,
}
