//! The places that tokens come from.

use serde::{Deserialize, Serialize};

use crate::file::FileError;

/// One source of tokens.
#[derive(Debug, Clone, PartialEq)]
pub struct TokenSource {
    pub kind: SourceKind,
    /// The file, the variable or the auth method.
    pub name: String,
}

/// The kinds of token source. `config/sources.rs` sets their rank.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SourceKind {
    Login,
    TokenFile,
    /// A workload token that Nomad may have written. Nobody asked for this file, so nothing is
    /// wrong if it is absent or its token lacks rights.
    NomadFile,
    AgentTokenFile,
    Bootstrap,
    Environment,
}

impl SourceKind {
    /// The kind's name in `/status` and in the metrics.
    pub fn label(self) -> &'static str {
        match self {
            Self::Login => "login",
            Self::TokenFile | Self::NomadFile => "token_file",
            Self::AgentTokenFile => "agent_token_file",
            Self::Bootstrap => "bootstrap",
            Self::Environment => "environment",
        }
    }

    /// What an operator does about a dead token from this source, if Nomad supplies it.
    pub fn nomad_remedy(self) -> Option<&'static str> {
        match self {
            Self::Bootstrap => Some(
                "restart the Nomad client with a new token, or reschedule an allocation that has \
                 a workload token",
            ),
            Self::AgentTokenFile => {
                Some("write a new token to that file, and restart the Nomad client with it")
            }
            Self::NomadFile => {
                Some("reschedule the allocation, which gets it a new workload token")
            }
            Self::Login | Self::TokenFile | Self::Environment => None,
        }
    }
}

/// Why a file gives no token. The text follows the file's name, and never quotes its content.
#[derive(Debug, Clone, PartialEq, thiserror::Error, Serialize, Deserialize)]
pub enum TokenFileError {
    #[error(transparent)]
    Unreadable(#[from] FileError),
    #[error("is empty; write the token into it")]
    Empty,
    #[error("is cut off; write it again in full")]
    CutOff,
    #[error("is not valid HCL or JSON (line {0}); write it again")]
    BadJson(usize),
    #[error("leaves the token's value empty; give it one")]
    Unset,
    #[error("holds a placeholder; check the template that renders it")]
    Unrendered,
    #[error("has no token for Consul; add CONSUL_HTTP_TOKEN, CONSUL_TOKEN, SecretID or token")]
    Unnamed,
    #[error("has several lines that could be the token; leave one")]
    Ambiguous,
    #[error("holds a value that cannot be a token (spaces, not ASCII, or over 32 KiB); check it")]
    Malformed,
    #[error("holds a token of Vault's; give one of Consul's")]
    Vaults,
    #[error(
        "has more than 50,000 settings, or nests more than 64 deep; give a file that has only the token"
    )]
    PastLimit,
}
