//! The records that the choice of a token is made from.

use serde::{Deserialize, Serialize};

use crate::model::consul::TokenLookup;
use crate::model::grpc::StreamError;
use crate::model::time::Moment;
use crate::model::token::Token;
use crate::model::token_file::TokenFileError;
use crate::supervisor::backoff::Backoff;
use crate::supervisor::context::Context;

/// What Consul last made of a token.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum TokenState {
    Untried,
    Accepted,
    /// Its probe failed for a reason that was not the token's.
    Inconclusive(StreamError),
    Rejected {
        error: StreamError,
        at: Moment,
        while_active: bool,
    },
}

/// What is known of one token, whichever sources hold it.
#[derive(Serialize, Deserialize)]
pub struct TokenEntry {
    pub(super) token: Token,
    pub(super) state: TokenState,
    first_seen: Moment,
    pub(super) lookup: Option<(Moment, TokenLookup)>,
    ever_accepted: bool,
    /// A source has given it since it was last tried, so it is tried at once.
    pub(super) rewritten: bool,
    /// Since when it would displace the active token, with no verdict from Consul.
    pub(super) unproven_since: Option<Moment>,
    pub(super) last_tried: Moment,
    pub(super) backoff: Backoff<StreamError>,
}

/// What one source gives.
#[derive(Default, Serialize, Deserialize)]
pub struct SourceState {
    pub(super) tokens: Vec<Token>,
    /// Since when it has given no token. It offers its last ones a while longer.
    pub(super) empty_since: Option<Moment>,
    pub(super) error: Option<TokenFileError>,
}

impl TokenEntry {
    pub(super) fn new(token: Token, now: Moment) -> Self {
        Self {
            token,
            state: TokenState::Untried,
            first_seen: now,
            lookup: None,
            ever_accepted: false,
            rewritten: true,
            unproven_since: None,
            last_tried: now,
            backoff: Backoff::default(),
        }
    }

    pub(super) fn on_try(&mut self, now: Moment) {
        self.rewritten = false;
        self.last_tried = now;
    }

    pub(super) fn on_accepted(&mut self) {
        self.state = TokenState::Accepted;
        self.ever_accepted = true;
        self.rewritten = false;
        self.backoff.reset();
        self.lookup.take_if(|(_, lookup)| *lookup == TokenLookup::NotFound);
    }

    pub fn token(&self) -> &Token {
        &self.token
    }

    pub fn state(&self) -> &TokenState {
        &self.state
    }

    pub fn first_seen(&self) -> Moment {
        self.first_seen
    }

    pub fn unproven_since(&self) -> Option<Moment> {
        self.unproven_since
    }

    pub fn ever_accepted(&self) -> bool {
        self.ever_accepted
    }

    pub fn lookup(&self) -> Option<TokenLookup> {
        self.lookup.map(|(_, lookup)| lookup)
    }

    /// A new token is "not found" until it has replicated, and any token can be deleted later.
    pub fn needs_lookup(&self, cx: &Context) -> bool {
        let slowly = cx.settings.slow_poll_interval();
        match self.lookup {
            None => true,
            Some((_, TokenLookup::NotFound)) if cx.now - self.first_seen < slowly => true,
            Some((at, _)) => cx.now - at >= slowly,
        }
    }

    pub fn rejection(&self) -> Option<&StreamError> {
        match &self.state {
            TokenState::Rejected { error, .. } => Some(error),
            _ => None,
        }
    }

    pub fn was_rejected_while_active(&self) -> bool {
        matches!(self.state, TokenState::Rejected { while_active: true, .. })
    }
}

impl SourceState {
    pub fn tokens(&self) -> &[Token] {
        &self.tokens
    }

    pub fn is_empty_now(&self) -> bool {
        self.empty_since.is_some()
    }

    pub fn error(&self) -> Option<&TokenFileError> {
        self.error.as_ref()
    }
}
