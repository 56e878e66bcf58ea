//! Everything that the supervisor can ask for.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_with::As;

use crate::bootstrap::{Bootstrap, QueryCursor};
use crate::consul::RegistrationOp;
use crate::envoy::{EnvoyCommand, RestartCause};
use crate::ids::{EnvoyId, RunId, StreamId};
use crate::notice::Notice;
use crate::proxy::ProxyId;
use crate::saved::SavedToken;
use crate::token::Token;

/// Something for the runtime to do. An action with a [`RunId`] ends in an event with that ID.
#[derive(Debug, Serialize, Deserialize, Clone)]
pub enum Action {
    /// Connect a waiting stream to Consul.
    ConnectStream {
        stream: StreamId,
        #[serde(with = "As::<Option<SavedToken>>")]
        token: Option<Token>,
        addresses: StreamBootstraps,
    },
    /// Answer a waiting stream from the cache that is kept.
    ReplayStream(StreamId),
    EndStream(StreamId),
    /// Keep this Envoy's cache in place of the last one, even after this Envoy has ended.
    KeepCache(EnvoyId),
    /// Try a token on a stream of its own, which is opened as `envoy` opens its own.
    ProbeToken {
        run: RunId,
        envoy: EnvoyId,
        #[serde(with = "As::<SavedToken>")]
        token: Token,
        addresses: StreamBootstraps,
    },
    /// Run the bootstrap command, or ask the agent.
    FetchBootstrap {
        run: RunId,
        #[serde(with = "As::<Option<SavedToken>>")]
        token: Option<Token>,
        after: Option<QueryCursor>,
    },
    /// See if a second Envoy fits beside `parent`, would start on `bootstrap`, and would lose
    /// nothing of what `parent` has learnt in its `age`.
    Validate {
        run: RunId,
        parent: RunningEnvoy,
        bootstrap: Arc<Bootstrap>,
        age: Duration,
        cause: RestartCause,
    },
    #[serde(skip)]
    Spawn(Spawn),
    /// Find out what `child` is still missing: something that `parent` has, or room.
    Compare {
        child: RunningEnvoy,
        parent: RunningEnvoy,
        cause: RestartCause,
    },
    /// Let this child take over.
    AllowHandover(EnvoyId),
    Envoy(EnvoyId, EnvoyCommand),
    Consul(RunId, ConsulRequest),
    /// Abandon a run, whose result is no longer wanted.
    Cancel(RunId),
    #[serde(skip)]
    Report(Notice),
    /// No Envoy is left. Clean up, and exit with this status.
    #[serde(skip)]
    Exit(u8, Cleanup),
}

impl Action {
    /// The run that this action begins, if any.
    pub fn run(&self) -> Option<RunId> {
        match self {
            Self::ProbeToken { run, .. }
            | Self::FetchBootstrap { run, .. }
            | Self::Validate { run, .. }
            | Self::Consul(run, _) => Some(*run),
            _ => None,
        }
    }

    /// The Envoy that this action is an order or a question for.
    pub fn envoy(&self) -> Option<EnvoyId> {
        match self {
            Self::Envoy(id, _) | Self::AllowHandover(id) => Some(*id),
            _ => None,
        }
    }

    /// Whether the next keeper repeats this action, unless its result has come or its Envoy has ended.
    pub fn is_awaited(&self) -> bool {
        match self {
            // The kill and the ping are repeated anyway, and reopening the logs has no result.
            Self::Envoy(
                _,
                EnvoyCommand::KillUnlessServing | EnvoyCommand::Ping | EnvoyCommand::ReopenLogs,
            ) => false,
            Self::Compare { .. } => true,
            _ => self.run().is_some() || self.envoy().is_some(),
        }
    }
}

/// The bootstraps whose addresses lead to Consul.
#[derive(Debug, Serialize, Deserialize, Clone)]
pub struct StreamBootstraps {
    /// The bootstrap of the Envoy whose stream this is.
    pub own: Arc<Bootstrap>,
    /// The newest bootstrap, in case Consul has moved.
    pub newest: Arc<Bootstrap>,
}

/// An Envoy that has been started, and its bootstrap.
#[derive(Debug, Serialize, Deserialize, Clone)]
pub struct RunningEnvoy {
    pub id: EnvoyId,
    pub bootstrap: Arc<Bootstrap>,
}

/// An Envoy to start: cold, or as the child of a hot restart.
#[derive(Debug, Clone)]
pub struct Spawn {
    pub id: EnvoyId,
    pub parent: Option<EnvoyId>,
    pub bootstrap: Arc<Bootstrap>,
    pub token: Option<Token>,
}

/// Work for Consul's HTTP API.
#[derive(Debug, Serialize, Deserialize, Clone)]
pub enum ConsulRequest {
    LogIn,
    LogOut(#[serde(with = "As::<SavedToken>")] Token),
    Registration {
        op: RegistrationOp,
        proxy: ProxyId,
        #[serde(with = "As::<SavedToken>")]
        token: Token,
    },
    /// Ask for the leader, look up `tokens`, and read the registration of `proxy` with `token`.
    AskAgent {
        #[serde(with = "As::<Vec<SavedToken>>")]
        tokens: Vec<Token>,
        proxy: Option<ProxyId>,
        #[serde(with = "As::<Option<SavedToken>>")]
        token: Option<Token>,
        /// Whether Consul leaves Envoy's stream unanswered.
        #[serde(default)]
        is_silent: bool,
    },
}

/// What to clear up in Consul on the way out.
#[derive(Debug, Default, Clone)]
pub struct Cleanup {
    pub log_out: Vec<Token>,
    pub registration: Option<OwnedRegistration>,
}

/// A registration that the keeper has written to.
#[derive(Debug, Clone)]
pub struct OwnedRegistration {
    pub proxy: ProxyId,
    pub parent_id: Option<String>,
    pub token: Token,
    /// The keeper's own tokens that the registration may be on. While it exists, none is logged out.
    pub holds: Vec<Token>,
}
