//! Takes what is known of the cache from version 1 of the saved state.

use super::{Replay, ReplaySource};
use crate::model::saved::v1::{Clock, SavedReplay};
use crate::model::time::Moment;

impl Replay {
    pub fn migrate(&mut self, saved: SavedReplay, clock: Clock, now: Moment) {
        let SavedReplay { envoy, proxy, leaf_expires } = saved;
        let leaf_expires = leaf_expires.map(|at| clock.restore(at));
        self.source =
            Some(ReplaySource { envoy, proxy, leaf_expires, confirmed: now, has_crashed: false });
    }
}
