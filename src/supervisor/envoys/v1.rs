//! Takes the Envoys from version 1 of the saved state.

use super::Envoys;
use crate::model::envoy::RestartCause;
use crate::model::saved::v1::{Clock, SavedEnvoys};
use crate::supervisor::context::Context;
use crate::supervisor::envoy::Envoy;
use crate::supervisor::restart::Restart;

impl Envoys {
    pub fn migrate(&mut self, cx: &mut Context, saved: SavedEnvoys, clock: Clock) {
        self.spawned = saved.spawned;
        self.serving = saved.serving.map(|envoy| Envoy::migrate(cx.now, envoy, clock));
        self.restart = Restart::migrate(cx, saved.restart, clock);
        // This version does not say why a restart is owed.
        let forced = self.serving().filter(|_| saved.is_restart_forced);
        self.forced_restart = forced.map(|serving| (serving.id(), RestartCause::Signal));
    }
}
