//! Everything that the supervisor can be told.

use std::mem::discriminant;

use super::action::Action;
use crate::bootstrap::{BootstrapError, LoadedBootstrap};
use crate::consul::{AgentStatus, ConsulError, LoginToken, RegistrationResult};
use crate::envoy::{EnvoyEvent, RestartError};
use crate::grpc::StreamError;
use crate::ids::{EnvoyId, Rank, RunId, StreamId};
use crate::source::TokenFileError;
use crate::token::Token;
use crate::xds::{CacheState, StreamEvent};

/// Something that has happened. An event with a [`RunId`] is the result of the action with that ID.
#[derive(Debug, Clone)]
pub enum Event {
    /// The deadline has come.
    Tick,
    /// SIGTERM or SIGINT.
    Stop,
    /// SIGHUP.
    Reload,
    /// SIGUSR1.
    ReopenLogs,
    SourceRead(Rank, Result<Vec<Token>, TokenFileError>),
    JwtWritten,
    BootstrapRead(Result<LoadedBootstrap, BootstrapError>),
    BootstrapFetched(RunId, Result<LoadedBootstrap, BootstrapError>),
    Stream(EnvoyId, StreamId, StreamEvent),
    /// The size or the usability of the replay cache has changed.
    CacheChanged(CacheState),
    TokenProbed(RunId, Result<(), StreamError>),
    Validated(RunId, Result<(), RestartError>),
    /// What this child is still missing before it may take over, if anything.
    Compared(EnvoyId, Option<String>),
    Envoy(EnvoyId, EnvoyEvent),
    LoggedIn(RunId, Result<LoginToken, ConsulError>),
    LoggedOut(RunId, Result<(), ConsulError>),
    RegistrationDone(RunId, Result<RegistrationResult, ConsulError>),
    AgentAnswered(RunId, Result<AgentStatus, ConsulError>),
}

impl Event {
    /// Whether this event is the result of `action`.
    pub fn answers(&self, action: &Action) -> bool {
        match (self, action) {
            (
                Self::BootstrapFetched(run, _)
                | Self::TokenProbed(run, _)
                | Self::Validated(run, _)
                | Self::LoggedIn(run, _)
                | Self::LoggedOut(run, _)
                | Self::RegistrationDone(run, _)
                | Self::AgentAnswered(run, _),
                _,
            ) => action.run() == Some(*run),
            (Self::Compared(id, _), Action::Compare { child, .. }) => *id == child.id,
            (Self::Envoy(from, answer), Action::Envoy(to, question)) if from == to => question
                .unanswered()
                .is_some_and(|kind| discriminant(&kind) == discriminant(answer)),
            _ => false,
        }
    }
}
