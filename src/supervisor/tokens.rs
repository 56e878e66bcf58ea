//! Which token is active: the best one that Consul accepts.

mod entry;
mod v1;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::entry::{SourceState, TokenEntry, TokenState};
use super::action::{Action, Routes};
use super::backoff::Failure;
use super::context::Context;
use super::settings::Settings;
use crate::model::consul::TokenLookup;
use crate::model::grpc::{Code, StreamError};
use crate::model::ids::{EnvoyId, Rank, RunId};
use crate::model::notice::Notice;
use crate::model::source::SourceKind;
use crate::model::time::Moment;
use crate::model::token::Token;
use crate::model::token_file::TokenFileError;

/// How long a source that has lost its token keeps offering the last one.
const FORGET_AFTER: Duration = Duration::from_secs(120);

/// A token, and the rank of the best source that has given it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Candidate {
    pub token: Token,
    pub rank: Rank,
}

/// Where the rotation stands. The first field of each state is the active token, which every
/// stream is opened with.
#[derive(Serialize, Deserialize)]
enum Rotation {
    /// No token is known to work, so there is nothing to lose: each is tried on Envoy's own stream.
    /// Consul answers -> `Steady`.
    Searching { trying: Option<Candidate>, last_accepted: Option<Candidate> },
    /// A better or newer token is due -> `Probing`. Consul refuses the token -> `Searching`.
    Steady { active: Candidate },
    /// `next` is tried on a second stream. Accepted -> `Switching`. Otherwise -> `Steady`.
    Probing { active: Candidate, next: Token, run: RunId },
    /// Envoy's stream resumes on `to`. Consul answers -> `Steady`, or refuses it -> `Searching`.
    Switching { to: Candidate, from: Candidate },
}

/// What Consul's answer on a token that was not yet steady amounts to.
pub enum Accepted {
    First,
    Rotated(SourceKind),
}

/// Every token that the sources offer, and the choice among them.
#[derive(Serialize, Deserialize)]
pub struct Tokens {
    /// In rank order.
    sources: Vec<SourceState>,
    entries: Vec<TokenEntry>,
    rotation: Rotation,
}

impl Tokens {
    pub fn new(settings: &Settings) -> Self {
        Self {
            sources: settings.sources.iter().map(|_| SourceState::default()).collect(),
            entries: Vec::new(),
            rotation: Rotation::Searching { trying: None, last_accepted: None },
        }
    }

    /// Takes what a source gives now.
    pub fn offer(&mut self, cx: &Context, rank: Rank, tokens: Vec<Token>) {
        for token in &tokens {
            match self.entry_mut(token) {
                Some(entry) => entry.rewritten = true,
                None => self.entries.push(TokenEntry::new(token.clone(), cx.now)),
            }
        }
        for held in self.rotation.held_mut().into_iter().flatten() {
            if tokens.contains(&held.token) {
                held.rank = held.rank.min(rank);
            }
        }
        self.sources[rank.0] = SourceState { tokens, empty_since: None, error: None };
    }

    /// As [`Self::offer`], for the login or the bootstrap, which give one token or none.
    pub fn offer_from(&mut self, cx: &Context, kind: SourceKind, token: Option<Token>) {
        let Some(rank) = cx.settings.sources.iter().position(|source| source.kind == kind) else {
            return;
        };
        match token {
            Some(token) => self.offer(cx, Rank(rank), vec![token]),
            None => _ = self.sources[rank].empty_since.get_or_insert(cx.now),
        }
    }

    pub fn on_file_error(&mut self, cx: &mut Context, rank: Rank, error: TokenFileError) {
        let (source, state) = (cx.settings.sources[rank.0].clone(), &mut self.sources[rank.0]);
        if source.kind == SourceKind::NomadFile && state.tokens.is_empty() {
            return;
        }
        state.empty_since.get_or_insert(cx.now);
        if state.error.replace(error.clone()).as_ref() != Some(&error) {
            cx.report(Notice::SourceFailed { source, error });
        }
    }

    /// While no token works, moves on to one that may, without a probe. Returns that token.
    pub fn fail_over(&mut self, cx: &Context) -> Option<Token> {
        let Rotation::Searching { trying, last_accepted } = &self.rotation else { return None };
        let state = trying.as_ref().and_then(|trying| self.entry(&trying.token));
        let next = match state.map(|entry| &entry.state) {
            None | Some(TokenState::Rejected { .. }) => self.untried()?,
            Some(TokenState::Accepted) => return None,
            Some(_) => self.candidates().find(|(_, entry)| entry.rewritten)?.0,
        };
        let (token, last_accepted) = (next.token.clone(), last_accepted.clone());
        self.rotation = Rotation::Searching { trying: Some(next), last_accepted };
        let entry = self.entry_mut(&token)?;
        entry.state = TokenState::Untried;
        entry.on_try(cx.now);
        Some(token)
    }

    /// While a token works, probes the best candidate that is due.
    pub fn probe(&mut self, cx: &mut Context, envoy: EnvoyId, routes: Routes) {
        // Consul can hold a probe for long, and a newer or better token must not wait for that.
        if let Rotation::Probing { active, next, run } = &self.rotation {
            let mut better =
                self.candidates().take_while(|(candidate, _)| candidate.token != *next);
            let is_wanted = self.candidates().any(|(candidate, _)| candidate.token == *next);
            if is_wanted && !better.any(|(_, entry)| entry.rewritten) {
                return;
            }
            drop(better);
            cx.act(Action::Cancel(*run));
            self.rotation = Rotation::Steady { active: active.clone() };
        }
        let Rotation::Steady { active } = &self.rotation else { return };
        let due = self.candidates().find(|(_, entry)| entry.rewritten || entry.backoff.is_due(cx));
        let Some((Candidate { token, .. }, _)) = due else { return };
        let run = cx.next_run();
        self.rotation = Rotation::Probing { active: active.clone(), next: token.clone(), run };
        if let Some(entry) = self.entry_mut(&token) {
            entry.on_try(cx.now);
        }
        cx.act(Action::ProbeToken { run, envoy, token, routes });
    }

    pub fn on_probed(&mut self, cx: &mut Context, done: RunId, result: Result<(), StreamError>) {
        let Rotation::Probing { active, next, run } = &self.rotation else { return };
        if *run != done {
            return;
        }
        // A newer value may have superseded it meanwhile.
        let next = self.candidates().map(|(candidate, _)| candidate).find(|it| it.token == *next);
        let active = active.clone();
        self.rotation = match (&next, &result) {
            (Some(to), Ok(())) => Rotation::Switching { to: to.clone(), from: active },
            _ => Rotation::Steady { active },
        };
        let Some(Candidate { token, rank }) = next else { return };
        let Some(entry) = self.entry_mut(&token) else { return };
        let Err(error) = result else { return entry.on_accepted() };
        entry.state = if error.is_auth_failure() {
            let while_active = entry.was_rejected_while_active();
            TokenState::Rejected { error: error.clone(), at: cx.now, while_active }
        } else {
            TokenState::Inconclusive(error.clone())
        };
        if entry.backoff.fail(cx, error.clone()) == Failure::New {
            let source = cx.settings.sources[rank.0].clone();
            cx.report(Notice::ProbeFailed { token, source, error });
        }
    }

    /// Consul has answered the serving Envoy on `token`. `None` if that is nothing new.
    pub fn on_stream_established(&mut self, cx: &mut Context, token: &Token) -> Option<Accepted> {
        if matches!(self.rotation, Rotation::Steady { .. } | Rotation::Probing { .. }) {
            return None;
        }
        let active = self.active_candidate().filter(|active| active.token == *token)?.clone();
        let (from, source) =
            (self.last_accepted().cloned(), cx.settings.sources[active.rank.0].clone());
        self.rotation = Rotation::Steady { active };
        let entry = self.entry_mut(token)?;
        entry.on_accepted();
        match from {
            Some(from) if from == *token => None,
            Some(from) => {
                let (kind, took) = (source.kind, cx.now - entry.last_tried);
                cx.report(Notice::Rotated { from, to: token.clone(), source, took });
                Some(Accepted::Rotated(kind))
            }
            None => {
                cx.report(Notice::TokenAccepted { token: token.clone(), source });
                Some(Accepted::First)
            }
        }
    }

    /// The serving Envoy's stream on `token` has failed, or a call that stands in for it.
    pub fn on_stream_error(&mut self, cx: &mut Context, token: &Token, error: &StreamError) {
        let Some(entry) = self.entry_mut(token) else { return };
        if error.code() == Some(Code::ABORTED) && entry.rejection().is_some() {
            // Consul let the token in, though it had nothing to send.
            entry.state = TokenState::Untried;
        }
        if !error.is_auth_failure() {
            return;
        }
        entry.state = TokenState::Rejected { error: error.clone(), at: cx.now, while_active: true };
        entry.rewritten = false;
        entry.backoff.fail(cx, error.clone());
        let [mut trying, last_accepted] = self.rotation.held().map(Option::<&Candidate>::cloned);
        if !self.has_untried() {
            // A refusal need not last, so each takes its turn at the next attempts.
            let longest_ago = self.choices().min_by_key(|(_, entry)| match entry.state {
                TokenState::Rejected { at, .. } => Some(at),
                _ => None,
            });
            trying = longest_ago.map(|(candidate, _)| candidate).or(trying);
        }
        self.rotation = Rotation::Searching { trying, last_accepted };
    }

    pub fn on_lookup(&mut self, cx: &Context, token: &Token, lookup: TokenLookup) {
        if let Some(entry) = self.entry_mut(token) {
            entry.lookup = Some((cx.now, lookup));
        }
    }

    /// Drops what no source has offered for long enough.
    pub fn prune(&mut self, cx: &mut Context) {
        for source in self.sources.iter_mut().filter(|source| !source.tokens.is_empty()) {
            if source.empty_since.is_some_and(|since| cx.due(since + FORGET_AFTER)) {
                source.tokens.clear();
            }
        }
        let mut entries = std::mem::take(&mut self.entries);
        entries.retain(|TokenEntry { token, .. }| {
            self.in_use(token) || self.sources.iter().any(|source| source.tokens.contains(token))
        });
        self.entries = entries;
    }

    /// Keeps the clock of each candidate that Consul has neither accepted nor refused.
    pub fn time_unproven(&mut self, now: Moment) {
        let unproven = self.candidates().filter(|(_, entry)| entry.rejection().is_none());
        let unproven: Vec<Token> = unproven.map(|(candidate, _)| candidate.token).collect();
        for entry in &mut self.entries {
            let since = entry.unproven_since.unwrap_or(now);
            entry.unproven_since = unproven.contains(&entry.token).then_some(since);
        }
    }

    pub fn active_candidate(&self) -> Option<&Candidate> {
        self.rotation.held()[0]
    }

    pub fn active(&self) -> Option<&Token> {
        self.active_candidate().map(|active| &active.token)
    }

    /// The last active token that Consul answered on.
    pub fn last_accepted(&self) -> Option<&Token> {
        self.rotation.held()[1].map(|accepted| &accepted.token)
    }

    /// The active token, unless Consul has refused it.
    pub fn usable(&self) -> Option<&Token> {
        let is_usable =
            |token: &&Token| self.entry(token).is_some_and(|it| it.rejection().is_none());
        self.active().filter(is_usable)
    }

    pub fn is_steady(&self) -> bool {
        matches!(self.rotation, Rotation::Steady { .. }) || self.active().is_none()
    }

    pub fn is_switching(&self) -> bool {
        matches!(self.rotation, Rotation::Switching { .. })
    }

    pub fn in_use(&self, token: &Token) -> bool {
        self.rotation.held().into_iter().flatten().any(|held| held.token == *token)
    }

    pub fn has_untried(&self) -> bool {
        self.untried().is_some()
    }

    pub fn sources(&self) -> &[SourceState] {
        &self.sources
    }

    pub fn entries(&self) -> &[TokenEntry] {
        &self.entries
    }

    pub fn entry(&self, token: &Token) -> Option<&TokenEntry> {
        self.entries.iter().find(|entry| entry.token == *token)
    }

    fn entry_mut(&mut self, token: &Token) -> Option<&mut TokenEntry> {
        self.entries.iter_mut().find(|entry| entry.token == *token)
    }

    /// What the sources offer, best first.
    pub fn offered(&self) -> impl Iterator<Item = (Candidate, &TokenEntry)> {
        self.sources.iter().enumerate().flat_map(move |(rank, source)| {
            let entries = source.tokens.iter().filter_map(|token| self.entry(token));
            entries.map(move |entry| {
                (Candidate { token: entry.token.clone(), rank: Rank(rank) }, entry)
            })
        })
    }

    /// Those that would displace the active token. A lesser source never does while it works.
    pub fn candidates(&self) -> impl Iterator<Item = (Candidate, &TokenEntry)> {
        self.offered().take_while(|(candidate, _)| match self.active_candidate() {
            Some(active) => candidate.token != active.token && candidate.rank <= active.rank,
            None => true,
        })
    }

    /// All that could be active, which includes the last accepted token if its source is gone.
    fn choices(&self) -> impl Iterator<Item = (Candidate, &TokenEntry)> {
        let last = self.rotation.held()[1];
        self.offered().chain(last.and_then(|last| Some((last.clone(), self.entry(&last.token)?))))
    }

    fn untried(&self) -> Option<Candidate> {
        let found =
            self.choices().find(|(_, entry)| entry.rewritten || entry.rejection().is_none());
        found.map(|(candidate, _)| candidate)
    }
}

impl Rotation {
    /// The active token, and the last that Consul answered on.
    fn held(&self) -> [Option<&Candidate>; 2] {
        match self {
            Self::Searching { trying, last_accepted } => [trying.as_ref(), last_accepted.as_ref()],
            Self::Steady { active } | Self::Probing { active, .. } => [Some(active), Some(active)],
            Self::Switching { to, from } => [Some(to), Some(from)],
        }
    }

    fn held_mut(&mut self) -> [Option<&mut Candidate>; 2] {
        match self {
            Self::Searching { trying, last_accepted } => [trying.as_mut(), last_accepted.as_mut()],
            Self::Steady { active } | Self::Probing { active, .. } => [Some(active), None],
            Self::Switching { to, from } => [Some(to), Some(from)],
        }
    }
}
