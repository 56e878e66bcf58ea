//! What each token source offers, and what Consul has said of each token.

use serde::{Deserialize, Serialize};
use serde_with::As;

use super::backoff::{Backoff, Failure};
use super::context::Context;
use crate::consul::TokenLookup;
use crate::grpc::{Code, StreamError};
use crate::ids::Rank;
use crate::notice::Notice;
use crate::policy::FORGET_TOKEN_AFTER;
use crate::saved::SavedToken;
use crate::source::{SourceKind, TokenFileError};
use crate::time::Moment;
use crate::token::Token;

/// A token, and the rank of the best source that has given it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RankedToken {
    #[serde(with = "As::<SavedToken>")]
    pub token: Token,
    pub rank: Rank,
}

/// The token sources, and one entry for each token that is offered or in use.
#[derive(Serialize, Deserialize)]
pub struct Sources {
    /// The state of each source, best first.
    states: Vec<SourceState>,
    entries: Vec<TokenEntry>,
}

/// What one source gives.
#[derive(Default, Serialize, Deserialize)]
pub struct SourceState {
    #[serde(with = "As::<Vec<SavedToken>>")]
    tokens: Vec<Token>,
    /// Since when the source has given no token. Its last tokens stay on offer for a while.
    empty_since: Option<Moment>,
    error: Option<TokenFileError>,
}

/// What is known of one token, whichever sources hold it.
#[derive(Serialize, Deserialize)]
pub struct TokenEntry {
    #[serde(with = "As::<SavedToken>")]
    token: Token,
    state: TokenState,
    first_seen: Moment,
    lookup: Option<(Moment, TokenLookup)>,
    ever_accepted: bool,
    /// Whether a source has given the token since it was last tried.
    is_new: bool,
    /// Since when the token has waited to replace the active one, with no verdict from Consul.
    unproven_since: Option<Moment>,
    last_tried: Moment,
    backoff: Backoff<StreamError>,
}

/// What Consul last said of a token.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum TokenState {
    Untried,
    Accepted,
    /// The probe failed, and the token was not the cause.
    Inconclusive(StreamError),
    Rejected {
        error: StreamError,
        at: Moment,
        while_active: bool,
    },
}

impl Sources {
    pub fn new(count: usize) -> Self {
        Self { states: (0..count).map(|_| SourceState::default()).collect(), entries: Vec::new() }
    }

    /// Takes the tokens that the source at `rank` gives now.
    pub fn on_read(&mut self, now: Moment, rank: Rank, tokens: Vec<Token>) {
        for token in &tokens {
            self.add(now, token).is_new = true;
        }
        self.states[rank.0] = SourceState { tokens, empty_since: None, error: None };
    }

    /// The source at `rank` gives no token now.
    pub fn on_empty(&mut self, now: Moment, rank: Rank) {
        self.states[rank.0].empty_since.get_or_insert(now);
    }

    pub fn on_file_error(&mut self, cx: &mut Context, rank: Rank, error: TokenFileError) {
        let source = cx.settings.sources[rank.0].clone();
        let state = &mut self.states[rank.0];
        if source.kind == SourceKind::NomadFile && state.tokens.is_empty() {
            return;
        }
        state.empty_since.get_or_insert(cx.now);
        if state.error.replace(error.clone()).as_ref() != Some(&error) {
            cx.report(Notice::SourceFailed { source, error });
        }
    }

    pub fn on_lookup(&mut self, now: Moment, token: &Token, lookup: TokenLookup) {
        if let Some(entry) = self.entry_mut(token) {
            entry.lookup = Some((now, lookup));
        }
    }

    /// Returns the entry for `token`, which is made if there is none.
    pub fn add(&mut self, now: Moment, token: &Token) -> &mut TokenEntry {
        let index = self.entries.iter().position(|entry| entry.token == *token);
        let index = index.unwrap_or_else(|| {
            self.entries.push(TokenEntry::new(token.clone(), now));
            self.entries.len() - 1
        });
        &mut self.entries[index]
    }

    /// Forgets each token that is neither in use nor on offer. An empty source still offers its
    /// last tokens for `FORGET_TOKEN_AFTER`.
    pub fn prune(&mut self, cx: &mut Context, in_use: impl Fn(&Token) -> bool) {
        for source in self.states.iter_mut().filter(|source| !source.tokens.is_empty()) {
            if source.empty_since.is_some_and(|since| cx.due(since + FORGET_TOKEN_AFTER)) {
                source.tokens.clear();
            }
        }
        self.entries.retain(|TokenEntry { token, .. }| {
            in_use(token) || self.states.iter().any(|source| source.tokens.contains(token))
        });
    }

    /// Keeps a clock running for each of `candidates` that Consul has not refused.
    pub fn time_unproven(&mut self, now: Moment, candidates: &[Token]) {
        for entry in &mut self.entries {
            let is_unproven = candidates.contains(&entry.token) && entry.rejection().is_none();
            entry.unproven_since = is_unproven.then(|| entry.unproven_since.unwrap_or(now));
        }
    }

    /// The tokens on offer, best first.
    pub fn offered(&self) -> impl Iterator<Item = (RankedToken, &TokenEntry)> {
        self.states.iter().enumerate().flat_map(move |(rank, source)| {
            let entries = source.tokens.iter().filter_map(|token| self.entry(token));
            entries.map(move |entry| {
                (RankedToken { token: entry.token.clone(), rank: Rank(rank) }, entry)
            })
        })
    }

    pub fn states(&self) -> &[SourceState] {
        &self.states
    }

    pub fn entries(&self) -> &[TokenEntry] {
        &self.entries
    }

    pub fn entry(&self, token: &Token) -> Option<&TokenEntry> {
        self.entries.iter().find(|entry| entry.token == *token)
    }

    pub fn entry_mut(&mut self, token: &Token) -> Option<&mut TokenEntry> {
        self.entries.iter_mut().find(|entry| entry.token == *token)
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

impl TokenEntry {
    fn new(token: Token, now: Moment) -> Self {
        Self {
            token,
            state: TokenState::Untried,
            first_seen: now,
            lookup: None,
            ever_accepted: false,
            is_new: true,
            unproven_since: None,
            last_tried: now,
            backoff: Backoff::default(),
        }
    }

    pub fn on_probe_started(&mut self, now: Moment) {
        self.is_new = false;
        self.last_tried = now;
    }

    /// The token has become active without a probe, so Consul's last verdict no longer counts.
    pub fn on_failed_over(&mut self, now: Moment) {
        self.state = TokenState::Untried;
        self.is_new = false;
        self.last_tried = now;
    }

    pub fn on_accepted(&mut self) {
        self.state = TokenState::Accepted;
        self.ever_accepted = true;
        self.is_new = false;
        self.backoff.reset();
        self.lookup.take_if(|(_, lookup)| *lookup == TokenLookup::NotFound);
    }

    pub fn on_probe_failed(&mut self, cx: &mut Context, error: &StreamError) -> Failure {
        self.state = if error.is_auth_failure() {
            let while_active = self.was_rejected_while_active();
            TokenState::Rejected { error: error.clone(), at: cx.now, while_active }
        } else {
            TokenState::Inconclusive(error.clone())
        };
        self.backoff.fail(cx, error.clone())
    }

    /// Envoy's own stream on this token has failed.
    pub fn on_stream_error(&mut self, cx: &mut Context, error: &StreamError) {
        if error.is_auth_failure() {
            self.state =
                TokenState::Rejected { error: error.clone(), at: cx.now, while_active: true };
            self.is_new = false;
            self.backoff.fail(cx, error.clone());
        } else if error.code() == Some(Code::ABORTED) && self.rejection().is_some() {
            // Consul let the token in, although it had nothing to send.
            self.state = TokenState::Untried;
        }
    }

    pub fn token(&self) -> &Token {
        &self.token
    }

    pub fn state(&self) -> &TokenState {
        &self.state
    }

    pub fn is_new(&self) -> bool {
        self.is_new
    }

    /// Whether Consul may accept the token: it has not been refused since a source last gave it.
    pub fn may_work(&self) -> bool {
        self.is_new || self.rejection().is_none()
    }

    /// Whether the retry schedule allows another probe.
    pub fn is_retry_due(&self, cx: &mut Context) -> bool {
        self.backoff.is_due(cx)
    }

    pub fn first_seen(&self) -> Moment {
        self.first_seen
    }

    pub fn last_tried(&self) -> Moment {
        self.last_tried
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
        let interval = cx.settings.slow_poll_interval();
        match self.lookup {
            None => true,
            Some((_, TokenLookup::NotFound)) if cx.now - self.first_seen < interval => true,
            Some((at, _)) => cx.now - at >= interval,
        }
    }

    pub fn rejection(&self) -> Option<&StreamError> {
        match &self.state {
            TokenState::Rejected { error, .. } => Some(error),
            _ => None,
        }
    }

    pub fn rejected_at(&self) -> Option<Moment> {
        match self.state {
            TokenState::Rejected { at, .. } => Some(at),
            _ => None,
        }
    }

    pub fn was_rejected_while_active(&self) -> bool {
        matches!(self.state, TokenState::Rejected { while_active: true, .. })
    }
}
