//! Carries an Envoy across a crash or an upgrade of the keeper.

use std::time::Instant;

use super::{Envoy, State};
use crate::model::saved::{Clock, SavedBootstrap, SavedEnvoy, SavedToken};
use crate::supervisor::backoff::Poll;

impl Envoy {
    pub fn save(&self, clock: Clock) -> SavedEnvoy {
        SavedEnvoy {
            id: self.id,
            bootstrap: SavedBootstrap(self.bootstrap.clone()),
            token: self.token().map(SavedToken::from),
            started: clock.save(self.started),
            is_live: self.is_live(),
            version: self.version.clone(),
            listeners: self.listeners.open.clone(),
            got_listeners: self.listeners.are_given,
        }
    }

    /// Its pings start afresh, so the gap does not count against it.
    pub fn restore(now: Instant, saved: SavedEnvoy, clock: Clock) -> Self {
        let started = clock.restore(saved.started);
        let mut envoy = Self {
            started,
            state: if saved.is_live { State::Live { since: started } } else { State::Initializing },
            live_poll: Poll::at(now),
            version: saved.version,
            ..Self::new(now, saved.id, saved.bootstrap.0, saved.token.map(|token| token.0))
        };
        (envoy.listeners.open, envoy.listeners.are_given) = (saved.listeners, saved.got_listeners);
        envoy.pings.ping_workers_at(now);
        envoy
    }
}
