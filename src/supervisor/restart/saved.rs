//! Carries a handover across a crash or an upgrade of the keeper.

use super::{Restart, Watch};
use crate::model::envoy::RestartCause;
use crate::model::saved::{Clock, SavedRestart};
use crate::supervisor::action::Action;
use crate::supervisor::context::Context;
use crate::supervisor::envoy::{Envoy, Termination};

impl Restart {
    pub fn save(&self, clock: Clock) -> SavedRestart {
        match self {
            Self::Idle | Self::Validating { .. } | Self::Validated { .. } => SavedRestart::Idle,
            Self::Starting { child, .. } => SavedRestart::Starting(child.save(clock)),
            Self::TakingOver { child, .. } => SavedRestart::TakingOver(child.save(clock)),
            Self::Detaching { parent, .. } => SavedRestart::Detaching(parent.save(clock)),
            Self::Draining { parent, since } => {
                SavedRestart::Draining(parent.save(clock), clock.save(*since))
            }
            Self::Failed { .. } => SavedRestart::Failed,
        }
    }

    pub fn restore(cx: &mut Context, saved: SavedRestart, clock: Clock) -> Self {
        let (now, watch) = (cx.now, Watch::new(cx.now));
        let envoy = |saved| Envoy::restore(now, saved, clock);
        match saved {
            SavedRestart::Idle => Self::Idle,
            SavedRestart::Starting(child) => {
                // What it has refused is forgotten, and it is harmless to kill.
                let mut child = envoy(child);
                child.terminate(cx, Termination::Interrupted);
                Self::starting(child, RestartCause::Signal)
            }
            SavedRestart::TakingOver(child) => {
                cx.act(Action::AllowHandover(child.id));
                Self::TakingOver { child: envoy(child), watch, abort: None }
            }
            SavedRestart::Detaching(parent) => Self::Detaching { parent: envoy(parent), watch },
            SavedRestart::Draining(parent, since) => {
                Self::Draining { parent: envoy(parent), since: clock.restore(since) }
            }
            SavedRestart::Failed => Self::Failed { watch },
        }
    }
}
