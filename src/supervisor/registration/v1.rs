//! Takes the registration's owner from version 1 of the saved state.

use super::{Checks, Owner, Registration, Resync};
use crate::model::saved::v1::SavedRegistration;

impl Registration {
    pub fn migrate(&mut self, saved: SavedRegistration) {
        if let Some(takeover) = saved.takeover {
            let checks = match saved.checks_token {
                _ if saved.checks_are_stale => Checks::Stale,
                Some(token) => Checks::On(token),
                None => Checks::Unknown,
            };
            self.owner = Owner::Keeper { moved_to: saved.moved_to, takeover, checks };
        }
        self.resync = if saved.awaits_nomad { Resync::Due } else { Resync::Idle };
        self.tokens_in_use = saved.tokens_in_use;
    }
}
