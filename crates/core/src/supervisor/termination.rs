//! The reasons for which the keeper ends an Envoy.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Why the keeper ends an Envoy. The text follows "Envoy", as in "Envoy lost its parent".
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Termination {
    #[serde(alias = "HangTimeout")]
    Frozen,
    Wrapped,
    Superseded,
    LostParent,
    Interrupted,
    Nack(String),
    /// The child's configuration has this part, which cannot be compared with its parent's.
    Unknown(String),
    RestartTimeout {
        missing: Option<String>,
    },
    Drained,
    DrainTimeout,
    ListenerChanged,
    Shutdown,
}

impl fmt::Display for Termination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Frozen => "had no worker that served",
            Self::Wrapped => "was started by a wrapper that does not exec it; correct --envoy",
            Self::Superseded => "never served, and another bootstrap is to be tried",
            Self::Interrupted => "was still starting when the keeper started again",
            Self::LostParent => "lost its parent",
            Self::Nack(error) => return write!(f, "refused its configuration: {error}"),
            Self::Unknown(what) => return write!(f, "got {what} while it started"),
            Self::RestartTimeout { missing: Some(missing) } => {
                return write!(f, "was not ready within --restart-timeout: it lacked {missing}");
            }
            Self::RestartTimeout { missing: None } => "was not ready within --restart-timeout",
            Self::Drained => "had no connection left",
            Self::DrainTimeout => "reached --drain-timeout",
            Self::ListenerChanged => "had a client on a listener that Consul has changed",
            Self::Shutdown => "was stopped with the keeper",
        })
    }
}
