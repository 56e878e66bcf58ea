//! Takes a handover from version 1 of the saved state.

use super::{Restart, Watch};
use crate::model::envoy::RestartCause;
use crate::model::saved::v1::{Clock, SavedRestart};
use crate::supervisor::action::Action;
use crate::supervisor::context::Context;
use crate::supervisor::envoy::{Envoy, Termination};

impl Restart {
    pub fn migrate(cx: &mut Context, saved: SavedRestart, clock: Clock) -> Self {
        let (now, watch) = (cx.now, Watch::new(cx.now));
        let envoy = |saved| Envoy::migrate(now, saved, clock);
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
