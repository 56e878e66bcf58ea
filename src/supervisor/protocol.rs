//! What the edges tell the state machine, and what it asks of them.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use nix::unistd::Pid;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use crate::consul::ProxyId;
use crate::http::metrics::Count;
use crate::model::bootstrap::{Adopted, Bootstrap};
use crate::model::token::Token;
use crate::xds::StreamError;

/// How often each Envoy is asked for a sign of life.
pub const PULSE: Duration = Duration::from_secs(3);

/// Counts the Envoys that this keeper has started, from 1.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct EnvoyId(pub u64);

impl fmt::Display for EnvoyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Envoy #{}", self.0)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct StreamId(pub u64);

/// A source's place in the list of token sources. Lower is better.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank(pub usize);

#[derive(Clone)]
pub struct Events(pub mpsc::UnboundedSender<Event>);

impl Events {
    pub fn send(&self, event: Event) {
        // Nobody listens once the keeper is on its way out.
        let _ = self.0.send(event);
    }

    /// Runs `work` as a task of its own, and sends the event that it ends in.
    pub fn send_later(&self, work: impl Future<Output = Event> + Send + 'static) -> AbortHandle {
        let events = self.clone();
        tokio::spawn(async move { events.send(work.await) }).abort_handle()
    }
}

#[derive(Debug, Clone)]
pub enum Event {
    /// The deadline has come.
    Tick,
    Stop,
    Reload,
    ReopenLogs,
    /// A source was written. The error is in words that follow the file's name.
    Source(Rank, Result<Vec<Token>, String>),
    JwtWritten,
    Bootstrap(Result<LoadedBootstrap, BootstrapError>),
    Stream(EnvoyId, StreamId, StreamEvent),
    Proved(Token, Result<(), StreamError>),
    Vetted(Result<(), String>),
    Envoy(EnvoyId, EnvoyEvent),
    Leaf {
        expiring: bool,
    },
    LoggedIn(Result<LoginToken, String>),
    LoggedOut(Result<(), String>),
    Registration(Result<Outcome, String>),
    Agent(Result<AgentStatus, String>),
}

#[derive(Debug, Clone)]
pub struct LoadedBootstrap {
    pub bootstrap: Arc<Bootstrap>,
    pub token: Option<Token>,
    pub version: Option<Version>,
}

impl From<Adopted> for LoadedBootstrap {
    fn from((bootstrap, token): Adopted) -> Self {
        Self { bootstrap: Arc::new(bootstrap), token, version: None }
    }
}

/// What a blocking query waits to see changed.
#[derive(Debug, Clone)]
pub struct Version {
    pub id: String,
    pub hash: String,
}

#[derive(Debug, Clone, thiserror::Error)]
pub enum BootstrapError {
    /// Not written yet, not registered yet, or Consul is away.
    #[error("{0}")]
    Passing(String),
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Refused(StreamError),
}

#[derive(Debug, Clone)]
pub enum StreamEvent {
    Opened,
    Connected,
    Answered,
    /// Envoy took, or refused, an update of this kind of resource.
    Verdict {
        kind: String,
        error: Option<String>,
    },
    /// With no ending if Envoy or the keeper closed it.
    Closed(Option<StreamError>),
}

#[derive(Debug, Clone)]
pub enum EnvoyEvent {
    Spawned {
        pid: Pid,
        epoch: u32,
    },
    Pulse,
    /// The process is a wrapper, and Envoy is its child.
    Wrapped,
    /// It serves, and no longer needs its parent.
    Live,
    Listeners(Vec<String>),
    /// `None` if they cannot be counted.
    Connections(Option<usize>),
    /// It gave up its listeners to a child that then died.
    Displaced,
    Exited(ExitInfo),
}

#[derive(Debug, Clone)]
pub struct ExitInfo {
    pub status: u8,
    pub words: String,
}

#[derive(Debug, Clone)]
pub struct LoginToken {
    pub token: Token,
    pub life: Option<Duration>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum TokenLookup {
    Alive { expires: Option<SystemTime> },
    Dead,
}

#[derive(Debug, Clone)]
pub struct AgentStatus {
    pub servers_lost: Option<String>,
    pub standings: Vec<(Token, TokenLookup)>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum RegistrationOp {
    AskNomad,
    LookForReceipt,
    TakeOver,
}

#[derive(Debug, Clone)]
pub enum Outcome {
    Asked,
    NoReceipt,
    Receipt,
    TookOver { parent_id: Option<String>, has_checks: bool },
}

#[derive(Debug)]
pub enum Action {
    /// Connect a waiting stream to the Consul that these bootstraps name.
    Admit {
        stream: StreamId,
        token: Option<Token>,
        via: Vec<Arc<Bootstrap>>,
    },
    EndStream(StreamId),
    Prove {
        token: Token,
        via: Vec<Arc<Bootstrap>>,
    },
    /// Run the command, or ask Consul, in place of any such call that is under way.
    FetchBootstrap {
        token: Option<Token>,
        after: Option<Version>,
    },
    /// See if a second Envoy fits beside `serving`, and would start on `bootstrap`.
    Vet {
        serving: EnvoyId,
        bootstrap: Arc<Bootstrap>,
        /// `serving` runs on this very bootstrap, and only its token is old.
        token_only: bool,
    },
    Spawn(Spawn),
    Envoy(EnvoyId, EnvoyCommand),
    Consul(ConsulRequest),
    Note(Level, String),
    Count(Count),
    /// No Envoy is left.
    Exit(u8, Cleanup),
}

/// Work for Consul's HTTP API.
#[derive(Debug)]
pub enum ConsulRequest {
    LogIn,
    LogOut(Token),
    Register { chore: RegistrationOp, proxy: ProxyId, token: Token },
    CancelRegistration,
    AskAgent { about: Vec<Token> },
}

#[derive(Debug)]
pub struct Spawn {
    pub id: EnvoyId,
    pub parent: Option<EnvoyId>,
    pub bootstrap: Arc<Bootstrap>,
    pub token: Option<Token>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum EnvoyCommand {
    /// Let it flush its logs and exit.
    End,
    Kill,
    DrainInbound,
    ReopenLogs,
    ListListeners,
    ReadLeaf,
    CountConnections,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Level {
    Info,
    Warn,
    Error,
}

/// What to clear up in Consul on the way out.
#[derive(Debug, Default)]
pub struct Cleanup {
    pub log_out: Vec<Token>,
    pub registration: Option<Written>,
}

/// A registration that the keeper has written to.
#[derive(Debug)]
pub struct Written {
    pub proxy: ProxyId,
    pub parent_id: Option<String>,
    pub token: Token,
    /// The keeper's own tokens that it may hold. They stay for as long as it does.
    pub holds: Vec<Token>,
}
