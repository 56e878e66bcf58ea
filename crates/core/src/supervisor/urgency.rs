//! How soon the state must be saved after an event, or for an action.

use super::action::{Action, ConsulRequest};
use super::event::Event;
use crate::consul::{RegistrationOp, RegistrationResult};
use crate::envoy::{EnvoyCommand, EnvoyEvent};

/// When the state must be saved.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// The step only looks, so the next keeper can look again. A change of health is saved anyway.
    Never,
    /// The save can wait. The step starts nothing that outlasts an exec, so the next keeper can repeat it.
    Soon,
    /// The save comes before any action, so that the next keeper knows all that was done.
    Now,
}

impl Urgency {
    pub fn of_event(event: &Event) -> Self {
        use EnvoyEvent::{Exited, Leaf, Looked, Pong, Spawned, Statistics};
        match event {
            Event::Tick
            | Event::AgentAnswered(..)
            | Event::RegistrationDone(_, Ok(RegistrationResult::Followed { .. }))
            | Event::Envoy(_, Pong | Looked(_) | Statistics(_) | Leaf(_)) => Self::Never,
            Event::Envoy(_, Spawned(_) | Exited(_)) => Self::Now,
            Event::SourceRead(..)
            | Event::Stream(..)
            | Event::TokenProbed(..)
            | Event::Validated(..)
            | Event::Compared(..)
            | Event::Envoy(..) => Self::Soon,
            _ => Self::Now,
        }
    }

    pub fn of_action(action: &Action) -> Self {
        match action {
            Action::Envoy(
                _,
                EnvoyCommand::Ping
                | EnvoyCommand::Look
                | EnvoyCommand::ReadStatistics
                | EnvoyCommand::ReadLeaf,
            ) => Self::Never,
            Action::Consul(
                _,
                ConsulRequest::AskAgent { .. }
                | ConsulRequest::Registration { op: RegistrationOp::FollowService, .. },
            ) => Self::Never,
            Action::Envoy(_, question) if question.unanswered().is_some() => Self::Soon,
            Action::ConnectStream { .. }
            | Action::EndStream(_)
            | Action::ProbeToken { .. }
            | Action::Validate { .. }
            | Action::Compare { .. }
            | Action::Report(_) => Self::Soon,
            _ => Self::Now,
        }
    }
}
