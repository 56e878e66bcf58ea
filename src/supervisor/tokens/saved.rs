//! Carries the active token across a crash or an upgrade of the keeper.

use super::{Candidate, Rotation, TokenEntry, Tokens};
use crate::model::ids::Rank;
use crate::model::saved::{SavedCandidate, SavedToken};
use crate::supervisor::context::Context;

impl Tokens {
    /// The active token, and the last accepted one.
    pub fn save(&self, cx: &Context) -> [Option<SavedCandidate>; 2] {
        self.rotation.held().map(|held| {
            let Candidate { token, rank } = held?;
            Some(SavedCandidate {
                token: token.into(),
                source: cx.settings.sources[rank.0].name.clone(),
            })
        })
    }

    pub fn restore(
        &mut self,
        cx: &Context,
        active: Option<SavedCandidate>,
        accepted: Option<SavedCandidate>,
    ) {
        let [trying, last_accepted] = [active, accepted].map(|saved| {
            let SavedCandidate { token: SavedToken(token), source } = saved?;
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
            (Some(to), Some(from)) => Rotation::Switching { to, from },
            (trying, last_accepted) => Rotation::Searching { trying, last_accepted },
        };
    }
}
