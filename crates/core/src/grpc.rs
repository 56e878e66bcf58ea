//! How a gRPC stream can fail.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A gRPC status code. Consul's xDS server gives 3, 8 and 10 the meanings below (Consul at 01ca6e2,
/// `agent/xds/delta.go`).
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Code(pub u8);

impl Code {
    pub const OK: Self = Self(0);
    pub const UNKNOWN: Self = Self(2);
    /// Consul does not support this version of Envoy, or cannot apply an extension.
    pub const INVALID_ARGUMENT: Self = Self(3);
    pub const PERMISSION_DENIED: Self = Self(7);
    /// A server sheds streams, to spread its load.
    pub const RESOURCE_EXHAUSTED: Self = Self(8);
    /// The agent's own watches for the proxy died.
    pub const ABORTED: Self = Self(10);
    pub const UNIMPLEMENTED: Self = Self(12);
    pub const UNAVAILABLE: Self = Self(14);
    pub const UNAUTHENTICATED: Self = Self(16);
}

/// How a stream ended, when neither Envoy nor the keeper ended it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum StreamError {
    /// Consul ended the stream with this status.
    Status(Code, String),
    /// The connection failed before Consul gave a status.
    Transport(String),
}

impl StreamError {
    /// Finds a refused token in Consul's text (Consul 1.8.7, `acl/errors.go`). Consul's HTTP API
    /// and commands give no gRPC code.
    pub fn from_acl_message(message: &str) -> Option<Self> {
        let lower = message.to_lowercase();
        let code = if lower.contains("acl not found") {
            Code::UNAUTHENTICATED
        } else if lower.contains("permission denied") {
            Code::PERMISSION_DENIED
        } else {
            return None;
        };
        Some(Self::Status(code, message.to_owned()))
    }

    pub fn code(&self) -> Option<Code> {
        match self {
            Self::Status(code, _) => Some(*code),
            Self::Transport(_) => None,
        }
    }

    pub fn message(&self) -> &str {
        let (Self::Status(_, message) | Self::Transport(message)) = self;
        message
    }

    /// Whether Consul cannot make a configuration from what it has been given. Consul has no code
    /// of its own for that: code 3 also turns away an old Envoy (Consul at 1aaa483,
    /// `envoyextensions/xdscommon/envoy_versioning.go`), and code 14 is also an outage.
    pub fn is_misconfiguration(&self) -> bool {
        let says = |words| self.message().contains(words);
        match self.code() {
            Some(Code::INVALID_ARGUMENT) => !says("too old") && !says("not supported by Consul"),
            Some(Code::UNAVAILABLE) => says("failed to generate") || says("failed to patch"),
            _ => false,
        }
    }

    /// Whether the token is at fault.
    pub fn is_auth_failure(&self) -> bool {
        matches!(self.code(), Some(Code::UNAUTHENTICATED | Code::PERMISSION_DENIED))
            && !self.is_down_policy()
    }

    /// Whether the agent denies every token, because it cannot ask its servers. Consul then gives
    /// these words as the token's accessor (Consul 1.8.7, `missingIdentity` in
    /// `agent/consul/acl.go`).
    pub fn is_down_policy(&self) -> bool {
        self.message().contains("primary-dc-down")
    }
}

impl fmt::Display for StreamError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status(Code(code), message) => write!(f, "{message} (code {code})"),
            Self::Transport(message) => f.write_str(message),
        }
    }
}
