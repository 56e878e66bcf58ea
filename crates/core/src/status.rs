//! The JSON of `/status`. Tokens appear only as the first 8 hex digits of their SHA-256.
//!
//! `docs/reference.md` describes each field. A field that a released keeper lacks must be optional.
//! `Unknown` stands for a name that only a later keeper has.

use serde::{Deserialize, Serialize};

use crate::health::Condition;

/// All that the keeper knows.
#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    #[serde(flatten)]
    pub health: Condition,
    pub conditions: Vec<Condition>,
    pub ready: bool,
    pub version: String,
    pub envoy_version: Option<String>,
    pub uptime_seconds: u64,
    pub proxy_id: Option<String>,
    pub gateway: Option<String>,
    pub rotation: RotationMode,
    pub in_place_because: Option<String>,
    pub workers_unjudged_because: Option<String>,
    pub leaf_expires_in_seconds: Option<u64>,
    pub active_token: Option<ActiveToken>,
    pub sources: Vec<SourceStatus>,
    pub stream: StreamStatus,
    pub registration: RegistrationStatus,
    pub replay: Option<ReplayStatus>,
    pub generations: Vec<Generation>,
    pub events: Vec<LogEntry>,
}

/// How Envoy gets a new token.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RotationMode {
    HotRestart,
    InPlace,
    #[serde(other)]
    Unknown,
}

/// The token that streams are opened with.
#[derive(Debug, Serialize, Deserialize)]
pub struct ActiveToken {
    pub source: String,
    pub sha256: String,
    pub expires_in_seconds: Option<u64>,
}

/// One token source.
#[derive(Debug, Serialize, Deserialize)]
pub struct SourceStatus {
    pub kind: String,
    pub name: String,
    pub tokens: Vec<TokenStatus>,
    pub problem: Option<SourceProblem>,
    /// Whether the source is a file that Nomad may write, and that no option has named.
    #[serde(default = "may_be_implied")]
    pub implied: bool,
}

/// 0.2.0 does not say.
fn may_be_implied() -> bool {
    true
}

/// Why a source gives no new token.
#[derive(Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
pub enum SourceProblem {
    #[error("has no token")]
    #[serde(rename = "has no token")]
    NoToken,
    #[error("{0}")]
    #[serde(untagged)]
    Other(String),
}

/// One token of a source.
#[derive(Debug, Serialize, Deserialize)]
pub struct TokenStatus {
    pub sha256: String,
    pub age_seconds: u64,
    pub expires_in_seconds: Option<u64>,
    pub fate: Fate,
    pub detail: Option<String>,
}

/// What has become of a token.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    Active,
    Spare,
    Refused,
    Inconclusive,
    #[serde(other)]
    Unknown,
}

/// The serving Envoy's xDS stream.
#[derive(Debug, Serialize, Deserialize)]
pub struct StreamStatus {
    pub state: StreamState,
    pub failures: u32,
    pub last_ending: Option<LastEnding>,
}

/// How far a stream has got.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StreamState {
    Answered,
    Unanswered,
    Retrying,
    Closed,
    #[serde(other)]
    Unknown,
}

/// How the last failed stream ended.
#[derive(Debug, Serialize, Deserialize)]
pub struct LastEnding {
    pub code: Option<u8>,
    pub message: String,
    pub seconds_ago: u64,
}

/// What the keeper has done about the proxy's registration.
#[derive(Debug, Serialize, Deserialize)]
pub struct RegistrationStatus {
    pub state: RegistrationState,
    pub problem: Option<String>,
    /// When Nomad or the keeper last finished registering the proxy again. Absent if neither has.
    pub renewed_seconds_ago: Option<u64>,
}

/// Who has the registration.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RegistrationState {
    Untouched,
    AskedNomad,
    TakenOver,
    Off,
    NoHttpAddress,
    #[serde(other)]
    Unknown,
}

/// The configuration that a new Envoy would get if Consul were away.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReplayStatus {
    pub usable: bool,
    pub problem: Option<String>,
    pub size_bytes: usize,
    /// The time since Consul last answered the stream that this configuration came from.
    pub age_seconds: Option<u64>,
}

/// One Envoy process.
#[derive(Debug, Serialize, Deserialize)]
pub struct Generation {
    pub id: u64,
    pub state: GenerationState,
    pub pid: Option<u32>,
    pub epoch: Option<u32>,
    pub admin: Option<String>,
    pub age_seconds: u64,
    pub connections: Option<usize>,
    /// The token that a custom template has this Envoy use outside the xDS stream.
    pub token: Option<String>,
}

/// An Envoy's part in serving.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GenerationState {
    Starting,
    Serving,
    Draining,
    #[serde(other)]
    Unknown,
}

/// One recent line of the log.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LogEntry {
    pub time: String,
    pub message: String,
}
