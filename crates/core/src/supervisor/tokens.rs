//! Chooses the active token, which every stream is opened with. [`Tokens::next_step`] is the rule.

use serde::{Deserialize, Serialize};
use serde_with::As;

use super::action::{Action, StreamBootstraps};
use super::backoff::Failure;
use super::context::Context;
use super::sources::{RankedToken, Sources, TokenEntry, TokenState};
use crate::consul::TokenLookup;
use crate::grpc::StreamError;
use crate::ids::{EnvoyId, Rank, RunId};
use crate::notice::Notice;
use crate::saved::SavedToken;
use crate::source::{SourceKind, TokenFileError};
use crate::token::Token;

/// The tokens on offer, and the choice among them.
#[derive(Serialize, Deserialize)]
pub struct Tokens {
    sources: Sources,
    rotation: Rotation,
}

/// Where the rotation stands. The first field of each state is the active token.
#[derive(Serialize, Deserialize)]
enum Rotation {
    /// No token is known to work. Consul answers on the one that is being tried -> `Steady`.
    Searching { trying: Option<RankedToken>, last_accepted: Option<RankedToken> },
    /// A better or newer token is due -> `Probing`. Consul refuses the token -> `Searching`.
    Steady { active: RankedToken },
    /// `next` is tried on a second stream. Accepted -> `Switching`. Otherwise -> `Steady`.
    Probing {
        active: RankedToken,
        #[serde(with = "As::<SavedToken>")]
        next: Token,
        run: RunId,
    },
    /// Envoy's stream resumes on `to`. Consul answers -> `Steady`, or refuses it -> `Searching`.
    Switching { to: RankedToken, from: RankedToken },
}

/// What should happen to the active token.
enum Step {
    /// The active token stays, and no probe runs.
    Keep,
    /// The active token stays, while this candidate is tried on a second stream.
    Probe(RankedToken),
    /// This candidate becomes the active token, without a probe.
    FailOver(RankedToken),
}

/// What the choice needs to know of the rest of the supervisor.
pub struct Circumstances {
    /// Whether the keeper's own login is about to bring a token.
    pub login_is_pending: bool,
    /// The serving Envoy, if Consul answers its stream. A probe copies that stream.
    pub established: Option<(EnvoyId, StreamBootstraps)>,
}

/// What it means that Consul has answered Envoy's stream on a new token.
pub enum Accepted {
    First,
    Rotated(SourceKind),
}

impl Tokens {
    pub fn new(source_count: usize) -> Self {
        let rotation = Rotation::Searching { trying: None, last_accepted: None };
        Self { sources: Sources::new(source_count), rotation }
    }

    /// Takes the next step. Returns whether a token that may work has become active without a
    /// probe, in which case whatever failed on the last token should be tried again at once.
    pub fn reconcile(&mut self, cx: &mut Context, circumstances: Circumstances) -> bool {
        let mut may_work = false;
        match self.next_step(cx, &circumstances) {
            Step::Keep => self.cancel_probe(cx),
            Step::Probe(candidate) => self.probe(cx, candidate.token, circumstances),
            Step::FailOver(candidate) => may_work = self.fail_over(cx, candidate),
        }
        self.sources.prune(cx, |token| self.rotation.holds(token));
        let candidates: Vec<Token> = self.candidates().map(|(next, _)| next.token).collect();
        self.sources.time_unproven(cx.now, &candidates);
        may_work
    }

    /// The active token is the best one that Consul accepts. "Choosing the token" in `docs/tokens.md`
    /// has the four rules that the comments here name.
    fn next_step(&self, cx: &mut Context, circumstances: &Circumstances) -> Step {
        let chosen = match &self.rotation {
            Rotation::Switching { .. } => None,
            // Rules 1 and 2.
            Rotation::Steady { .. } | Rotation::Probing { .. } => {
                let is_probed = |next: &RankedToken| self.rotation.probed() == Some(&next.token);
                let is_busy = self.candidates().any(|(next, _)| is_probed(&next));
                let can_probe = circumstances.established.is_some();
                let due = self.candidates().find(|(next, entry)| {
                    is_probed(next)
                        || can_probe && (entry.is_new() || !is_busy && entry.is_retry_due(cx))
                });
                due.map(|(next, _)| Step::Probe(next))
            }
            // Rules 3 and 4.
            Rotation::Searching { .. } if circumstances.login_is_pending => None,
            Rotation::Searching { trying, .. } => {
                let entry = trying.as_ref().and_then(|trying| self.sources.entry(&trying.token));
                let next = match entry.map(TokenEntry::state) {
                    Some(TokenState::Accepted) => None,
                    Some(TokenState::Untried | TokenState::Inconclusive(_)) => {
                        self.candidates().find(|(_, entry)| entry.is_new())
                    }
                    Some(TokenState::Rejected { .. }) | None => {
                        let best = self.known().find(|(_, entry)| entry.may_work());
                        best.or_else(|| self.known().min_by_key(|(_, entry)| entry.rejected_at()))
                    }
                };
                next.map(|(next, _)| Step::FailOver(next))
            }
        };
        chosen.unwrap_or(Step::Keep)
    }

    fn probe(&mut self, cx: &mut Context, token: Token, circumstances: Circumstances) {
        if self.rotation.probed() == Some(&token) {
            return;
        }
        self.cancel_probe(cx);
        if let Rotation::Steady { active } = &self.rotation
            && let Some((envoy, addresses)) = circumstances.established
            && let Some(entry) = self.sources.entry_mut(&token)
        {
            entry.on_probe_started(cx.now);
            let run = cx.next_run();
            self.rotation = Rotation::Probing { active: active.clone(), next: token.clone(), run };
            cx.act(Action::ProbeToken { run, envoy, token, addresses });
        }
    }

    fn cancel_probe(&mut self, cx: &mut Context) {
        if let Rotation::Probing { active, run, .. } = &self.rotation {
            cx.act(Action::Cancel(*run));
            self.rotation = Rotation::Steady { active: active.clone() };
        }
    }

    /// Returns whether the token may work. A refused token stays refused while it takes its turn.
    fn fail_over(&mut self, cx: &Context, next: RankedToken) -> bool {
        let entry = self.sources.entry_mut(&next.token).filter(|entry| entry.may_work());
        let may_work = entry.map(|entry| entry.on_failed_over(cx.now)).is_some();
        let last_accepted = self.rotation.last_accepted().cloned();
        self.rotation = Rotation::Searching { trying: Some(next), last_accepted };
        may_work
    }

    /// Takes the tokens that the source at `rank` gives now.
    pub fn offer(&mut self, cx: &Context, rank: Rank, tokens: Vec<Token>) {
        for held in self.rotation.held_mut().filter(|held| tokens.contains(&held.token)) {
            held.rank = held.rank.min(rank);
        }
        self.sources.on_read(cx.now, rank, tokens);
    }

    /// Takes what the login or the bootstrap gives now, which is one token or none.
    pub fn offer_from(&mut self, cx: &Context, kind: SourceKind, token: Option<Token>) {
        let Some(rank) = cx.settings.sources.iter().position(|source| source.kind == kind) else {
            return;
        };
        match token {
            Some(token) => self.offer(cx, Rank(rank), vec![token]),
            None => self.sources.on_empty(cx.now, Rank(rank)),
        }
    }

    pub fn on_file_error(&mut self, cx: &mut Context, rank: Rank, error: TokenFileError) {
        self.sources.on_file_error(cx, rank, error);
    }

    pub fn on_lookup(&mut self, cx: &Context, token: &Token, lookup: TokenLookup) {
        self.sources.on_lookup(cx.now, token, lookup);
    }

    pub fn on_probed(&mut self, cx: &mut Context, done: RunId, result: Result<(), StreamError>) {
        let Rotation::Probing { active, next, run } = &self.rotation else { return };
        if *run != done {
            return;
        }
        // The source may have replaced the token meanwhile.
        let next = self.candidates().find(|(candidate, _)| candidate.token == *next);
        let next = next.map(|(candidate, _)| candidate);
        let active = active.clone();
        self.rotation = match (&next, &result) {
            (Some(to), Ok(())) => Rotation::Switching { to: to.clone(), from: active },
            _ => Rotation::Steady { active },
        };
        let Some(RankedToken { token, rank }) = next else { return };
        let Some(entry) = self.sources.entry_mut(&token) else { return };
        let Err(error) = result else { return entry.on_accepted() };
        if entry.on_probe_failed(cx, &error) == Failure::New {
            let source = cx.settings.sources[rank.0].clone();
            cx.report(Notice::ProbeFailed { token, source, error });
        }
    }

    /// Consul has answered the serving Envoy on `token`. Returns `None` if that is nothing new.
    pub fn on_stream_established(&mut self, cx: &mut Context, token: &Token) -> Option<Accepted> {
        if matches!(self.rotation, Rotation::Steady { .. } | Rotation::Probing { .. }) {
            return None;
        }
        let active = self.active_candidate().filter(|active| active.token == *token)?.clone();
        let from = self.last_accepted().cloned();
        let source = cx.settings.sources[active.rank.0].clone();
        self.rotation = Rotation::Steady { active };
        let entry = self.sources.entry_mut(token)?;
        entry.on_accepted();
        match from {
            Some(from) if from == *token => None,
            Some(from) => {
                let kind = source.kind;
                let took = cx.now - entry.last_tried();
                cx.report(Notice::Rotated { from, to: token.clone(), source, took });
                Some(Accepted::Rotated(kind))
            }
            None => {
                cx.report(Notice::TokenAccepted { token: token.clone(), source });
                Some(Accepted::First)
            }
        }
    }

    /// The serving Envoy's stream on `token` has failed, or a request for the first bootstrap has.
    pub fn on_stream_error(&mut self, cx: &mut Context, token: &Token, error: &StreamError) {
        let Some(entry) = self.sources.entry_mut(token) else { return };
        entry.on_stream_error(cx, error);
        if error.is_auth_failure() {
            let trying = self.rotation.active().cloned();
            let last_accepted = self.rotation.last_accepted().cloned();
            self.rotation = Rotation::Searching { trying, last_accepted };
        }
    }

    pub fn active_candidate(&self) -> Option<&RankedToken> {
        self.rotation.active()
    }

    pub fn active(&self) -> Option<&Token> {
        self.rotation.active().map(|active| &active.token)
    }

    /// The last active token that Consul answered on.
    pub fn last_accepted(&self) -> Option<&Token> {
        self.rotation.last_accepted().map(|accepted| &accepted.token)
    }

    /// The active token, unless Consul has refused it.
    pub fn usable(&self) -> Option<&Token> {
        let entry = self.sources.entry(self.active()?)?;
        entry.rejection().is_none().then(|| entry.token())
    }

    pub fn is_steady(&self) -> bool {
        matches!(self.rotation, Rotation::Steady { .. }) || self.active().is_none()
    }

    pub fn in_use(&self, token: &Token) -> bool {
        self.rotation.holds(token)
    }

    /// Whether a token is left that Consul has not refused.
    pub fn any_may_work(&self) -> bool {
        self.known().any(|(_, entry)| entry.may_work())
    }

    pub fn sources(&self) -> &Sources {
        &self.sources
    }

    /// The tokens that would replace the active one, best first. None is from a lesser source.
    pub fn candidates(&self) -> impl Iterator<Item = (RankedToken, &TokenEntry)> {
        self.sources.offered().take_while(|(candidate, _)| match self.rotation.active() {
            Some(active) => candidate.token != active.token && candidate.rank <= active.rank,
            None => true,
        })
    }

    /// The tokens on offer, best first, and then the last accepted one.
    fn known(&self) -> impl Iterator<Item = (RankedToken, &TokenEntry)> {
        let last = self.rotation.last_accepted();
        let last = last.and_then(|last| Some((last.clone(), self.sources.entry(&last.token)?)));
        self.sources.offered().chain(last)
    }
}

impl Rotation {
    fn active(&self) -> Option<&RankedToken> {
        match self {
            Self::Searching { trying, .. } => trying.as_ref(),
            Self::Steady { active } | Self::Probing { active, .. } => Some(active),
            Self::Switching { to, .. } => Some(to),
        }
    }

    fn last_accepted(&self) -> Option<&RankedToken> {
        match self {
            Self::Searching { last_accepted, .. } => last_accepted.as_ref(),
            Self::Steady { active } | Self::Probing { active, .. } => Some(active),
            Self::Switching { from, .. } => Some(from),
        }
    }

    fn probed(&self) -> Option<&Token> {
        match self {
            Self::Probing { next, .. } => Some(next),
            _ => None,
        }
    }

    /// Whether `token` is the active token or the last accepted one.
    fn holds(&self, token: &Token) -> bool {
        self.active().into_iter().chain(self.last_accepted()).any(|held| held.token == *token)
    }

    /// The active token and the last accepted one.
    fn held_mut(&mut self) -> impl Iterator<Item = &mut RankedToken> {
        let (active, last_accepted) = match self {
            Self::Searching { trying, last_accepted } => (trying.as_mut(), last_accepted.as_mut()),
            Self::Steady { active } | Self::Probing { active, .. } => (Some(active), None),
            Self::Switching { to, from } => (Some(to), Some(from)),
        };
        active.into_iter().chain(last_accepted)
    }
}
