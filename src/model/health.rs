//! The verdict that `/health` gives.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Passing,
    Warning,
    Critical,
}

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Self::Passing => "passing",
            Self::Warning => "warning",
            Self::Critical => "critical",
        }
    }
}

/// Of two conditions with the same status, the earlier here gives the verdict.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Ok,
    AclNotFound,
    Starting,
    Stopping,
    EnvoyDown,
    MissingListener,
    PermissionDenied,
    RegistrationStale,
    ConsulUnreachable,
    NoConfig,
    ChecksStale,
    CandidateRejected,
    TokenFallback,
    RestartPending,
    ConfigRejected,
}

impl Reason {
    pub fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().to_owned()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Condition {
    pub status: Status,
    pub reason: Reason,
    /// A sentence that says what to do.
    pub detail: String,
}

impl Condition {
    pub fn ok(detail: &str) -> Self {
        Self { status: Status::Passing, reason: Reason::Ok, detail: detail.into() }
    }
}

impl std::fmt::Display for Condition {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}: {}", self.status.name(), self.reason.name(), self.detail)
    }
}
