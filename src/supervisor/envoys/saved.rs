//! Carries the Envoys across a crash or an upgrade of the keeper.

use super::Envoys;
use crate::model::envoy::RestartCause;
use crate::model::saved::{Clock, SavedEnvoys};
use crate::supervisor::context::Context;
use crate::supervisor::envoy::Envoy;
use crate::supervisor::restart::Restart;

impl Envoys {
    pub fn save(&self, clock: Clock) -> SavedEnvoys {
        let forced_by = self.forced_by();
        SavedEnvoys {
            spawned: self.spawned,
            serving: self.serving().map(|envoy| envoy.save(clock)),
            restart: self.restart.save(clock),
            is_restart_forced: forced_by.is_some(),
            forced_by,
        }
    }

    pub fn restore(&mut self, cx: &mut Context, saved: SavedEnvoys, clock: Clock) {
        self.spawned = saved.spawned;
        self.serving = saved.serving.map(|envoy| Envoy::restore(cx.now, envoy, clock));
        self.restart = Restart::restore(cx, saved.restart, clock);
        let forced = self.serving().filter(|_| saved.is_restart_forced);
        self.forced_restart =
            forced.map(|serving| (serving.id(), saved.forced_by.unwrap_or(RestartCause::Signal)));
    }
}
