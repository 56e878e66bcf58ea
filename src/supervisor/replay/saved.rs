//! Carries what is known of the cache across a crash or an upgrade of the keeper.

use std::time::Instant;

use super::{Replay, ReplaySource};
use crate::model::saved::{Clock, SavedReplay};

impl Replay {
    pub fn save(&self, clock: Clock) -> Option<SavedReplay> {
        let source = self.source.as_ref().filter(|source| !source.has_crashed)?;
        // Each reading of the leaf gives a slightly different moment, which is no change to save.
        let leaf_expires = source.leaf_expires.map(|at| clock.save(at) / 1000 * 1000);
        Some(SavedReplay { envoy: source.envoy, proxy: source.proxy.clone(), leaf_expires })
    }

    pub fn restore(&mut self, saved: SavedReplay, clock: Clock, now: Instant) {
        let SavedReplay { envoy, proxy, leaf_expires } = saved;
        let leaf_expires = leaf_expires.map(|at| clock.restore(at));
        self.source =
            Some(ReplaySource { envoy, proxy, leaf_expires, confirmed: now, has_crashed: false });
    }
}
