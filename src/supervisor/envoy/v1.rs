//! Takes an Envoy from version 1 of the saved state.

use super::{Envoy, State};
use crate::model::saved::v1::{Clock, SavedEnvoy};
use crate::model::time::Moment;
use crate::supervisor::backoff::Poll;

impl Envoy {
    /// Its pings start afresh, so the gap does not count against it.
    pub fn migrate(now: Moment, saved: SavedEnvoy, clock: Clock) -> Self {
        let started = clock.restore(saved.started);
        let mut envoy = Self {
            started,
            state: if saved.is_live { State::Live { since: started } } else { State::Initializing },
            live_poll: Poll::at(now),
            version: saved.version,
            ..Self::new(now, saved.id, saved.bootstrap.0, saved.token)
        };
        (envoy.listeners.open, envoy.listeners.are_given) = (saved.listeners, saved.got_listeners);
        envoy.pings.ping_workers_at(now);
        envoy
    }
}
