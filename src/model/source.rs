//! The places that tokens come from.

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
