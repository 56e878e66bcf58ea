//! What the keeper can tell an Envoy process, and learn of it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::address::Address;
use crate::look::{Look, NoStatistics, Statistics};

/// The major and minor version of the oldest Envoy that knows every field which the keeper renders.
pub const OLDEST_ENVOY: [u32; 2] = [1, 26];
/// The listener on which a sidecar takes its service's traffic.
pub const PUBLIC_LISTENER: &str = "public_listener";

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
    /// Ping Envoy's main thread, unless it has yet to answer the last ping.
    Ping,
    /// Look at Envoy in `/proc`. The aliases are what 0.2.0 may have saved in its place.
    #[serde(alias = "CheckProgress", alias = "PingWorkers")]
    Look,
    ReadStatistics,
    ObserveHandover,
    ListListeners,
    ReadLeaf,
    CountConnections,
    /// Leave out the clients that have closed their end, which a stuck worker never notices.
    CountEstablishedConnections,
}

impl EnvoyCommand {
    /// The answer to a question about an Envoy that has no process.
    pub fn unanswered(self) -> Option<EnvoyEvent> {
        match self {
            Self::CheckLive => Some(EnvoyEvent::Live(None)),
            Self::Look => Some(EnvoyEvent::Looked(None)),
            Self::ReadStatistics => Some(EnvoyEvent::Statistics(Err(NoStatistics::Unanswered))),
            Self::ObserveHandover => Some(EnvoyEvent::Handover(ParentObservation::default())),
            Self::ListListeners => Some(EnvoyEvent::Listeners(None)),
            Self::ReadLeaf => Some(EnvoyEvent::Leaf(None)),
            Self::CountConnections | Self::CountEstablishedConnections => {
                Some(EnvoyEvent::Connections(None))
            }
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
    Looked(Option<Look>),
    Statistics(Result<Statistics, NoStatistics>),
    /// The configuration that Consul has given to Envoy has changed.
    Configured(Configuration),
    Handover(ParentObservation),
    Listeners(Option<Vec<String>>),
    Leaf(Option<Certificates>),
    Connections(Option<ClientCount>),
    /// This Envoy is not among the processes that the last keeper saved. `Exited` follows.
    Lost,
    Exited(ExitInfo),
}

/// How many clients an Envoy has, and where.
#[derive(Debug, Clone, Default)]
pub struct ClientCount {
    pub total: usize,
    /// The listeners that have a client, or `None` if some client's listener is not known.
    pub listeners: Option<BTreeSet<String>>,
}

/// The facts that decisions need about the configuration that Consul has given to an Envoy.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Configuration {
    /// Consul's version of each listener, where it is known. `None` until Envoy has asked for them.
    pub listeners: Option<BTreeMap<String, Option<String>>>,
    /// Whether a listener has a limit on connections.
    pub limits_connections: bool,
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

/// What the certificates that Consul has given to an Envoy are worth now.
#[derive(Debug, Clone, Copy, Default)]
pub struct Certificates {
    /// The leaf of the mesh that runs out first. A terminating gateway has one for each service.
    pub leaf: Option<Leaf>,
    pub fault: Option<ChainFault>,
}

/// Why a chain of certificates cannot complete a handshake. The worst comes last.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ChainFault {
    /// A certificate that is not the mesh's, such as a gateway's own, is out of date.
    OutsideMesh,
    /// A listener's leaf does not lead to the roots that the listener trusts.
    Untrusted,
    NotYetValid,
    /// The leaf, an intermediate or the root has expired.
    Expired,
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
    /// The token has changed under `--rotation auto`, so the restart must cost nothing.
    TokenIfFree,
}

impl RestartCause {
    /// Whether Envoy serves just as well without the restart. The keeper skips such a restart if
    /// a client's request could fail by it.
    pub fn is_optional(self) -> bool {
        matches!(self, Self::LostAdmin | Self::Token | Self::TokenIfFree)
    }

    pub fn text(self) -> &'static str {
        match self {
            Self::Bootstrap => "the bootstrap changed",
            Self::Signal => "SIGHUP asked for it",
            Self::StuckWorker => "a worker is stuck",
            Self::LostAdmin => "a failed restart took the admin port",
            Self::Token | Self::TokenIfFree | Self::TemplateToken => "the token changed",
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
