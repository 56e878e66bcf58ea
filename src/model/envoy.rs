//! What the keeper can tell an Envoy process, and learn of it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::address::Address;

/// The major and minor version of the oldest Envoy that knows every field which the keeper renders.
pub const OLDEST_ENVOY: [u32; 2] = [1, 26];
/// How often Envoy's main thread and its workers are pinged.
pub const PING_INTERVAL: Duration = Duration::from_secs(3);
/// A worker that misses this many rounds of pings in a row is stuck, and not only saturated.
pub const MISSED_UNTIL_STUCK: u32 = 5;

/// Something to do to one Envoy, or to find out about it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum EnvoyCommand {
    /// Let Envoy flush its logs and exit.
    Terminate,
    Kill,
    /// Kill a child, unless it has begun to take over.
    KillUnlessServing,
    /// Ask the clients of Envoy's inbound listeners to leave.
    DrainInbound,
    /// Ask all of Envoy's clients to leave.
    DrainAll,
    ReopenLogs,
    CheckLive,
    CheckProgress,
    PingWorkers,
    ObserveHandover,
    ListListeners,
    ReadLeaf,
    CountConnections,
}

impl EnvoyCommand {
    /// The answer to a question about an Envoy that has no process.
    pub fn unanswered(self) -> Option<EnvoyEvent> {
        match self {
            Self::CheckLive => Some(EnvoyEvent::Live(None)),
            Self::CheckProgress => Some(EnvoyEvent::Progress(None)),
            Self::PingWorkers => Some(EnvoyEvent::Workers(None)),
            Self::ObserveHandover => Some(EnvoyEvent::Handover(ParentObservation::default())),
            Self::ListListeners => Some(EnvoyEvent::Listeners(None)),
            Self::ReadLeaf => Some(EnvoyEvent::Leaf(None)),
            Self::CountConnections => Some(EnvoyEvent::Connections(None)),
            _ => None,
        }
    }
}

/// What became of one Envoy, or the answer to an [`EnvoyCommand`]. An answer of `None` means
/// that the keeper cannot tell.
#[derive(Debug, Clone)]
pub enum EnvoyEvent {
    Spawned(ProcessInfo),
    /// Envoy's main thread has answered a ping.
    Pong,
    /// The process is a wrapper, and Envoy is its child.
    Wrapped,
    /// Envoy's version, if its admin port says that it serves.
    Live(Option<String>),
    /// Whether Envoy's workers run. Before Envoy has workers, this says whether its start advances.
    Progress(Option<bool>),
    Workers(Option<WorkersReport>),
    /// The configuration that Consul has given to Envoy has changed.
    Configured(Configuration),
    Handover(ParentObservation),
    Listeners(Option<Vec<String>>),
    /// The certificate of the proxy's service, if Envoy has one.
    Leaf(Option<Option<Leaf>>),
    Connections(Option<usize>),
    /// This Envoy is not among the processes that the last keeper saved. `Exited` follows.
    Lost,
    Exited(ExitInfo),
}

/// How a round of pings to Envoy's workers went.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum WorkersReport {
    /// How many rounds in a row the quickest worker has missed, and the slowest.
    Missed { least: u32, most: u32 },
    /// The workers take no new connection, although they are not busy.
    NotAccepting,
    /// The workers' answers ask clients to leave.
    Draining,
    /// The listener for the pings does not listen.
    Closed,
}

/// The facts that decisions need about the configuration that Consul has given to an Envoy.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Configuration {
    pub listeners: Vec<String>,
    /// The parts that may hold something which a child would lack, each as a noun phrase.
    pub unknown: Vec<String>,
    /// Whether Envoy has something that the keeper has yet to see, as after the keeper's crash.
    pub has_unseen_resources: bool,
}

/// A running Envoy process.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ProcessInfo {
    pub pid: u32,
    pub epoch: u32,
    pub admin: Address,
}

/// How far the parent of a hot restart has got.
#[derive(Debug, Clone, Copy, Default)]
pub struct ParentObservation {
    /// Whether the child has told the parent to end, which is the last step of a handover.
    pub terminate_pending: Option<bool>,
    /// Whether the parent has closed every listener that it had.
    pub stopped_listening: bool,
}

/// The validity of a leaf certificate, as of now.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Leaf {
    pub life: Duration,
    pub left: Duration,
}

/// How a process ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ExitInfo {
    /// The exit status, as a shell would report it.
    pub status: u8,
    /// The rest of a sentence about the process, such as "was killed by SIGKILL".
    pub message: String,
}

/// Why the serving Envoy should be replaced.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RestartCause {
    Bootstrap,
    Signal,
    StuckWorker,
    /// The token has changed, and a custom template uses it outside the xDS stream.
    TemplateToken,
    LostAdmin,
    Token,
}

impl RestartCause {
    /// Whether Envoy serves just as well without the restart. The keeper skips such a restart if
    /// a client's request could fail by it.
    pub fn is_optional(self) -> bool {
        matches!(self, Self::LostAdmin | Self::Token)
    }

    pub fn text(self) -> &'static str {
        match self {
            Self::Bootstrap => "the bootstrap changed",
            Self::Signal => "SIGHUP asked for it",
            Self::StuckWorker => "a worker is stuck",
            Self::LostAdmin => "a failed restart took the admin port",
            Self::Token | Self::TemplateToken => "the token changed",
        }
    }
}

/// Why a hot restart failed. The serving Envoy serves on.
#[derive(Debug, Clone, PartialEq, thiserror::Error, Serialize, Deserialize)]
pub enum RestartError {
    /// A second Envoy does not fit. Nothing was started.
    #[error("{0}")]
    NoRoom(String),
    /// A new Envoy would lack something that the serving one has, or might. Nothing was started.
    #[error("{0}")]
    WouldLose(String),
    /// This Envoy hot-restarts in a way that the keeper does not know.
    #[error("{0}")]
    Unsupported(String),
    /// Envoy's own check refused the bootstrap, or could not be run.
    #[error("{0}")]
    Invalid(String),
    #[error("the new Envoy {0}")]
    Child(String),
}
