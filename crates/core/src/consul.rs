//! What goes to and comes from Consul's HTTP API.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::grpc::StreamError;
use crate::proxy::Gateway;
use crate::token::Token;

/// Why a call to the HTTP API failed.
#[derive(Debug, Clone, PartialEq, thiserror::Error, Serialize, Deserialize)]
pub enum ConsulError {
    #[error("{0}")]
    Unreachable(String),
    #[error("Consul answered {status}: {message}")]
    Status { status: u16, message: String },
    #[error("the service is not registered")]
    NotRegistered,
    /// The keeper could not make the call, or would have done harm by it.
    #[error("{0}")]
    NotAttempted(String),
}

impl ConsulError {
    /// Whether the agent or its servers are at fault, and not the request.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::Status { status: 429 | 500.., .. })
    }

    pub fn has_status(&self, wanted: u16) -> bool {
        matches!(self, Self::Status { status, .. } if *status == wanted)
    }

    /// The status with which the same token would end a stream, if the token is at fault.
    pub fn auth_failure(&self) -> Option<StreamError> {
        match self {
            Self::Status { status: 403, message } => StreamError::from_acl_message(message),
            _ => None,
        }
    }
}

/// A token that a login made.
#[derive(Debug, Clone)]
pub struct LoginToken {
    pub token: Token,
    pub ttl: Option<Duration>,
}

/// What Consul says of a token.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum TokenLookup {
    Valid { expires: Option<SystemTime> },
    NotFound,
}

/// What the agent knows, and xDS never says.
#[derive(Debug, Clone, Default)]
pub struct AgentStatus {
    /// Consul's message, if the agent has no leader to work with.
    pub no_leader: Option<String>,
    pub lookups: Vec<(Token, TokenLookup)>,
    /// The proxy's kind, if it is registered as a gateway.
    pub gateway: Option<Gateway>,
    /// Whether a check of the service has another status in the catalog than on the agent.
    pub checks_differ: bool,
    /// `None` if the registration could not be read.
    pub sighting: Option<Sighting>,
}

/// What the agent has of the proxy.
#[derive(Debug, Clone, PartialEq)]
pub enum Sighting {
    Missing,
    Registered {
        /// Whether the proxy's `Meta` has the key of a takeover.
        is_taken_over: bool,
        /// The fingerprint of its token that the registration's owner gives.
        declared: Option<String>,
        catalog: InCatalog,
    },
}

/// What the catalog has of the proxy.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum InCatalog {
    /// The proxy as its owner registers it.
    Owners,
    TakenOver,
    Absent,
    /// The token does not see the node, or the proxy cannot be told from those of other nodes.
    Unknown,
}

/// Something to do about the proxy's registration.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum RegistrationOp {
    /// Mark the service, so that Nomad finds it changed and registers it again.
    RequestResync,
    /// See whether the mark is gone.
    PollResync,
    /// Register the proxy with the keeper's token. Only `force` does so if a part of the
    /// registration might be lost.
    TakeOver { force: bool },
    /// Deregister a sidecar that was taken over, if its service has gone.
    FollowService,
}

/// What a [`RegistrationOp`] came to.
#[derive(Debug, Clone)]
pub enum RegistrationResult {
    ResyncPending,
    Resynced,
    TookOver(Takeover),
    Followed { is_registered: bool },
}

/// What a takeover found.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Takeover {
    pub parent_id: Option<String>,
    /// Whether the service or its proxy has checks that stay on the old token.
    pub has_checks: bool,
    /// What may not have been written back whole.
    pub loss: Option<String>,
    /// Whether the proxy's `Meta` tells of the takeover, so that its end can be seen.
    #[serde(default)]
    pub is_in_meta: bool,
}
