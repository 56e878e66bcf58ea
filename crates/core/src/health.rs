//! The verdict that `/health` gives.

use std::fmt;

use serde::{Deserialize, Serialize};
use strum::EnumIter;

use crate::json::label;

/// What health and `doctor` say of [`Reason::Redirected`].
pub const REDIRECTED: &str = "A transparent proxy's rules redirect the connections of the keeper \
    and of Envoy. Run both as the uid that the rules exempt, which is 101 under Nomad.";

/// The status of a check, as Consul names it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HealthStatus {
    Passing,
    Warning,
    Critical,
}

/// What is wrong. Of two conditions with the same status, the one listed first gives the verdict.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, EnumIter)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Ok,
    AclNotFound,
    Redirected,
    Starting,
    Stopping,
    EnvoyDown,
    MissingListener,
    EnvoyUnsupported,
    PermissionDenied,
    RegistrationStale,
    LeafExpired,
    WorkerStuck,
    EnvoyBusy,
    Overloaded,
    ConsulUnreachable,
    NoConfig,
    ChecksStale,
    NomadSilent,
    CandidateRejected,
    CandidateUnproven,
    TokenFallback,
    RestartPending,
    ConfigRejected,
    /// A reason that only a later keeper has.
    #[serde(other)]
    #[strum(disabled)]
    Unknown,
}

/// One finding about the health of a proxy, or with its own reasons of a node.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Condition<R = Reason> {
    pub status: HealthStatus,
    pub reason: R,
    /// A sentence that says what to do.
    pub detail: String,
}

impl Condition {
    pub fn ok(detail: &str) -> Self {
        Self { status: HealthStatus::Passing, reason: Reason::Ok, detail: detail.into() }
    }

    pub fn warning(reason: Reason, detail: impl Into<String>) -> Self {
        Self { status: HealthStatus::Warning, reason, detail: detail.into() }
    }

    pub fn critical(reason: Reason, detail: impl Into<String>) -> Self {
        Self { status: HealthStatus::Critical, reason, detail: detail.into() }
    }
}

impl<R> Condition<R> {
    pub fn is_critical(&self) -> bool {
        self.status == HealthStatus::Critical
    }
}

impl<R: Serialize> fmt::Display for Condition<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}: {}", label(self.status), label(&self.reason), self.detail)
    }
}
