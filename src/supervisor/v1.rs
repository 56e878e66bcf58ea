//! Takes up what a keeper saved in version 1 of the state, which has no clocks of health.

use super::Supervisor;
use super::shutdown::Shutdown;
use crate::model::bootstrap::LoadedBootstrap;
use crate::model::saved::v1::{Clock, SavedSupervisor};

impl Supervisor {
    /// Comes straight after [`Self::new`].
    pub(super) fn migrate(&mut self, saved: SavedSupervisor, clock: Clock) {
        let cx = &mut self.cx;
        self.started = clock.0;
        self.login.migrate(cx, saved.login, clock, &mut self.tokens);
        self.tokens.migrate(cx, saved.active, saved.last_accepted);
        self.envoys.migrate(cx, saved.envoys, clock);
        self.registration.migrate(saved.registration);
        self.agent.restore(saved.gateway);
        if let Some(replay) = saved.replay {
            self.replay.migrate(replay, clock, cx.now);
        }
        if let (None, Some(serving)) = (self.bootstrap.current(), self.envoys.serving()) {
            self.bootstrap.restore(LoadedBootstrap::new(serving.bootstrap().clone(), None));
        }
        self.xds.restore(saved.not_found, cx.now);
        self.shutdown =
            saved.shutdown.map(|(since, status)| Shutdown::new(clock.restore(since), status));
    }
}
