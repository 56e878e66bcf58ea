//! Saves the supervisor's state, and takes it up again after a crash or an upgrade.

use super::Supervisor;
use super::shutdown::Shutdown;
use crate::model::bootstrap::LoadedBootstrap;
use crate::model::saved::{Clock, SavedSupervisor};

impl Supervisor {
    pub fn save(&self) -> SavedSupervisor {
        let clock = Clock(self.started);
        let [active, last_accepted] = self.tokens.save(&self.cx);
        SavedSupervisor {
            envoys: self.envoys.save(clock),
            active,
            last_accepted,
            not_found: self.xds.not_found().map(str::to_owned),
            login: self.login.save(clock),
            registration: self.registration.save(),
            replay: self.replay.save(clock),
            gateway: self.gateway(),
            shutdown: self.shutdown.as_ref().map(|it| (clock.save(it.since()), it.status())),
        }
    }

    /// Comes straight after [`Self::new`]. `clock` is that of the keeper that saved it.
    pub fn restore(&mut self, saved: SavedSupervisor, clock: Clock) {
        let cx = &mut self.cx;
        self.started = clock.0;
        self.login.restore(cx, saved.login, clock, &mut self.tokens);
        self.tokens.restore(cx, saved.active, saved.last_accepted);
        self.envoys.restore(cx, saved.envoys, clock);
        self.registration.restore(saved.registration);
        self.agent.restore(saved.gateway);
        if let Some(replay) = saved.replay {
            self.replay.restore(replay, clock, cx.now);
        }
        if let (None, Some(serving)) = (self.bootstrap.current(), self.envoys.serving()) {
            self.bootstrap.restore(LoadedBootstrap::new(serving.bootstrap().clone(), None));
        }
        self.xds.restore(saved.not_found, cx.now);
        self.shutdown =
            saved.shutdown.map(|(since, status)| Shutdown::new(clock.restore(since), status));
    }

    pub fn is_stopping(&self) -> bool {
        self.shutdown.is_some()
    }
}
