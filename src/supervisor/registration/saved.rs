//! Carries the registration's owner across a crash or an upgrade of the keeper.

use super::{Checks, Owner, Registration, Resync};
use crate::model::saved::{SavedRegistration, SavedToken};

impl Registration {
    pub fn save(&self) -> SavedRegistration {
        let moved_to = match &self.owner {
            Owner::Keeper { moved_to, .. } => moved_to.as_ref(),
            Owner::Original => None,
        };
        SavedRegistration {
            takeover: self.takeover().cloned(),
            moved_to: moved_to.map(SavedToken::from),
            checks_token: self.checks_token().map(SavedToken::from),
            checks_are_stale: matches!(self.owner, Owner::Keeper { checks: Checks::Stale, .. }),
            awaits_nomad: !matches!(self.resync, Resync::Idle),
            tokens_in_use: self.tokens_in_use.iter().map(SavedToken::from).collect(),
        }
    }

    pub fn restore(&mut self, saved: SavedRegistration) {
        if let Some(takeover) = saved.takeover {
            let checks = match saved.checks_token {
                _ if saved.checks_are_stale => Checks::Stale,
                Some(SavedToken(token)) => Checks::On(token),
                None => Checks::Unknown,
            };
            self.owner =
                Owner::Keeper { moved_to: saved.moved_to.map(|moved| moved.0), takeover, checks };
        }
        self.resync = if saved.awaits_nomad { Resync::Due } else { Resync::Idle };
        self.tokens_in_use =
            saved.tokens_in_use.into_iter().map(|SavedToken(token)| token).collect();
    }
}
