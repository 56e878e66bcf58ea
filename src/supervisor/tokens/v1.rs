//! Takes the active token from version 1 of the saved state.

use super::{Candidate, Rotation, TokenEntry, Tokens};
use crate::model::ids::Rank;
use crate::model::saved::v1::SavedCandidate;
use crate::supervisor::context::Context;

impl Tokens {
    pub fn migrate(
        &mut self,
        cx: &Context,
        active: Option<SavedCandidate>,
        accepted: Option<SavedCandidate>,
    ) {
        let [trying, last_accepted] = [active, accepted].map(|saved| {
            let SavedCandidate { token, source } = saved?;
            let rank = Rank(cx.settings.sources.iter().position(|it| it.name == source)?);
            if self.entry(&token).is_none() {
                self.entries.push(TokenEntry::new(token.clone(), cx.now));
            }
            Some(Candidate { token, rank })
        });
        // It goes on as it was, so a candidate that is waiting is probed, and not tried blindly.
        if let Some(entry) = last_accepted.as_ref().and_then(|last| self.entry_mut(&last.token)) {
            entry.on_accepted();
        }
        self.rotation = match (trying, last_accepted) {
            (Some(active), Some(last)) if active.token == last.token => Rotation::Steady { active },
            // This version does not say whether Consul has accepted the active one.
            (trying, last_accepted) => Rotation::Searching { trying, last_accepted },
        };
    }
}
