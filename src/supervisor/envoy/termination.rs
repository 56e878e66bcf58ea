//! The reasons for which the keeper ends an Envoy.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Why the keeper ends an Envoy. It prints as a predicate.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Termination {
    Frozen,
    HangTimeout,
    Wrapped,
    Superseded,
    LostParent,
    Interrupted,
    Nack(String),
    /// Its configuration has this, which cannot be compared with its parent's.
    Unknown(String),
    RestartTimeout {
        lacks: Option<String>,
    },
    Drained,
    DrainTimeout,
    Shutdown,
}

impl fmt::Display for Termination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Frozen => "stopped answering",
            Self::HangTimeout => "was busy for longer than --hang-timeout",
            Self::Wrapped => "was started by a wrapper that does not exec it; correct --envoy",
            Self::Superseded => "never served, and another bootstrap is to be tried",
            Self::Interrupted => "was still starting when the keeper started again",
            Self::LostParent => "lost its parent",
            Self::Nack(error) => return write!(f, "refused its configuration: {error}"),
            Self::Unknown(what) => return write!(f, "got {what} while it started"),
            Self::RestartTimeout { lacks: Some(lacks) } => {
                return write!(f, "was not ready within --restart-timeout: it lacked {lacks}");
            }
            Self::RestartTimeout { lacks: None } => "was not ready within --restart-timeout",
            Self::Drained => "had no connection left",
            Self::DrainTimeout => "reached --drain-timeout",
            Self::Shutdown => "was stopped with the keeper",
        })
    }
}
