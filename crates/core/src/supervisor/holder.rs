//! What the keeper can tell of the token that holds the proxy's registration. No API shows it.
//!
//! An older agent goes on serving stale data on a dead token, with no error at all. So outside
//! Nomad, every token that the keeper has been on counts as one that may have registered the service.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_with::As;

use super::backoff::Ongoing;
use crate::consul::{InCatalog, Sighting, TokenLookup};
use crate::saved::SavedToken;
use crate::time::Moment;
use crate::token::Token;

/// The keeper watches the first token that it was on and the latest ones, up to this many in all.
const MAX_WATCHED: usize = 4;
/// An agent passes a registration on to the catalog at once, if the registration's token lets it.
const SYNC_TIME: Duration = Duration::from_secs(5);

/// The signs of who holds the registration.
#[derive(Default, Serialize, Deserialize)]
pub struct Holder {
    /// The tokens that the keeper has been on, until Consul no longer knows them.
    #[serde(with = "As::<Vec<SavedToken>>")]
    watched: Vec<Token>,
    /// One of them that has died, and that the proxy may be on.
    #[serde(with = "As::<Option<SavedToken>>")]
    dead: Option<Token>,
    /// The fingerprint of its token that the registration's owner gives.
    declared: Option<String>,
    /// Whether the agent shows the proxy as a keeper has left it.
    is_taken_over: bool,
    /// The agent has lost a takeover, and what it has instead does not reach the catalog. That is
    /// how a service from a file with a dead token comes back, when the agent reloads or restarts.
    undone: Option<Ongoing<()>>,
    presence: Presence,
}

/// Whether the agent has the proxy.
#[derive(Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Presence {
    /// The agent has never shown it. The stream may lead to another agent, or to a server.
    #[default]
    Unknown,
    Registered,
    Deregistered {
        since: Moment,
    },
}

impl Holder {
    pub fn watch(&mut self, token: &Token) {
        if !self.watched.contains(token) {
            if self.watched.len() == MAX_WATCHED {
                self.watched.remove(1);
            }
            self.watched.push(token.clone());
        }
    }

    pub fn forget_tokens(&mut self) {
        self.watched.clear();
        self.dead = None;
    }

    /// The operator says that the service has been registered again.
    pub fn on_reload(&mut self) {
        self.dead = None;
    }

    pub fn watched(&self) -> &[Token] {
        &self.watched
    }

    pub fn on_lookup(&mut self, token: &Token, lookup: TokenLookup) {
        if lookup == TokenLookup::NotFound && self.watched.contains(token) {
            self.watched.retain(|watched| watched != token);
            if self.may_be_on(token) {
                self.dead = Some(token.clone());
            }
        }
    }

    /// Consul answers a stream on `token`. A new token can seem dead until every server has it.
    pub fn on_accepted(&mut self, token: &Token) {
        self.dead.take_if(|dead| dead == token);
    }

    /// `was_taken_over` tells whether the proxy should have the takeover in its `Meta`.
    pub fn on_sighting(&mut self, now: Moment, sighting: &Sighting, was_taken_over: bool) {
        self.is_taken_over = matches!(sighting, Sighting::Registered { is_taken_over: true, .. });
        let Sighting::Registered { is_taken_over, declared, catalog } = sighting else {
            self.dead = None;
            self.undone = None;
            if self.presence == Presence::Registered {
                self.presence = Presence::Deregistered { since: now };
            }
            return;
        };
        self.presence = Presence::Registered;
        self.declared.clone_from(declared);
        self.dead = self.dead.take().filter(|token| self.may_be_on(token));
        let is_undone = match catalog {
            _ if *is_taken_over => false,
            InCatalog::Owners => false,
            InCatalog::TakenOver => true,
            InCatalog::Absent | InCatalog::Unknown => was_taken_over || self.undone.is_some(),
        };
        Ongoing::update(&mut self.undone, now, is_undone.then_some(()));
    }

    /// The agent has built a bootstrap from the proxy's registration.
    pub fn on_registered(&mut self) {
        self.presence = Presence::Registered;
    }

    fn may_be_on(&self, token: &Token) -> bool {
        self.declared.as_ref().is_none_or(|declared| declared.starts_with(&token.to_string()))
    }

    /// Whether a token has died that the proxy may be on, and the keeper has another, `active`.
    pub fn has_died(&self, active: Option<&Token>) -> bool {
        self.dead.is_some() && active.is_some() && self.dead.as_ref() != active
    }

    pub fn is_taken_over(&self) -> bool {
        self.is_taken_over
    }

    pub fn is_undone(&self) -> bool {
        self.undone.as_ref().is_some_and(|undone| undone.last_seen - undone.since >= SYNC_TIME)
    }

    /// The proxy is on a live token. Tells whether a token had died that the service may still be on.
    pub fn on_moved(&mut self) -> bool {
        self.undone = None;
        self.dead.take().is_some()
    }

    pub fn presence(&self) -> Presence {
        self.presence
    }
}
