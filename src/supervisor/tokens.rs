//! Which token is active: the best one that Consul accepts.

use std::time::{Duration, Instant};

use super::context::{Backoff, Context};
use super::protocol::{Rank, TokenLookup};
use super::settings::SourceKind;
use crate::http::metrics::Count;
use crate::model::token::Token;
use crate::xds::{Code, StreamError};

/// How long a source that has lost its token keeps offering the last one.
const FORGET_AFTER: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Offer {
    pub tokens: Vec<Token>,
    pub problem: Option<(Instant, String)>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Candidate {
    pub token: Token,
    pub rank: Rank,
}

#[derive(Debug, Clone, PartialEq)]
pub enum TokenState {
    Untried,
    Accepted,
    Refused { ending: StreamError, at: Instant },
    Inconclusive(StreamError),
}

/// What is known of one token, whichever sources hold it.
pub struct TokenEntry {
    pub token: Token,
    pub fate: TokenState,
    pub first_seen: Instant,
    pub standing: Option<TokenLookup>,
    /// Consul has accepted it at some time.
    pub worked: bool,
    /// It was refused while it was active.
    pub died: bool,
    /// It has been written since it was last tried.
    fresh: bool,
    /// When the attempt began that would make it the working token.
    attempt_began: Instant,
    retry: Backoff,
}

impl TokenEntry {
    pub fn refusal(&self) -> Option<&StreamError> {
        match &self.fate {
            TokenState::Refused { ending, .. } => Some(ending),
            _ => None,
        }
    }
}

pub struct Tokens {
    /// One for each source, in rank order.
    pub offers: Vec<Offer>,
    records: Vec<TokenEntry>,
    /// The token that streams are opened with. It keeps its rank when its source moves on.
    pub active: Option<Candidate>,
    /// The last active token that Consul answered on.
    pub working: Option<Candidate>,
    proving: Option<Token>,
}

impl Tokens {
    pub fn new(sources: usize) -> Self {
        let offers = (0..sources).map(|_| Offer::default()).collect();
        Self { offers, records: Vec::new(), active: None, working: None, proving: None }
    }

    pub fn active(&self) -> Option<&Token> {
        self.active.as_ref().map(|active| &active.token)
    }

    /// The active token, unless Consul has refused it.
    pub fn usable(&self) -> Option<&Token> {
        self.active().filter(|token| self.record(token).is_some_and(|it| it.refusal().is_none()))
    }

    /// No rotation is under way.
    pub fn settled(&self) -> bool {
        self.proving.is_none() && self.active() == self.working.as_ref().map(|it| &it.token)
    }

    pub fn in_use(&self, token: &Token) -> bool {
        self.active.iter().chain(&self.working).any(|held| held.token == *token)
    }

    pub fn records(&self) -> &[TokenEntry] {
        &self.records
    }

    pub fn record(&self, token: &Token) -> Option<&TokenEntry> {
        self.records.iter().find(|record| record.token == *token)
    }

    pub fn record_mut(&mut self, token: &Token) -> Option<&mut TokenEntry> {
        self.records.iter_mut().find(|record| record.token == *token)
    }

    /// What the sources offer, best first, each with its record.
    fn offered(&self) -> impl Iterator<Item = (Candidate, &TokenEntry)> {
        let all = self.offers.iter().enumerate().flat_map(|(rank, offer)| {
            offer
                .tokens
                .iter()
                .map(move |token| Candidate { token: token.clone(), rank: Rank(rank) })
        });
        all.filter_map(|candidate| Some((candidate.clone(), self.record(&candidate.token)?)))
    }

    /// Those that would displace the active token. A lesser source never does while it works.
    pub fn contenders(&self) -> impl Iterator<Item = (Candidate, &TokenEntry)> {
        self.offered().take_while(|(candidate, _)| {
            self.active
                .as_ref()
                .is_none_or(|it| candidate.token != it.token && candidate.rank <= it.rank)
        })
    }

    pub fn offer(&mut self, cx: &mut Context, rank: Rank, tokens: Vec<Token>) {
        for token in &tokens {
            let now = cx.now;
            match self.record_mut(token) {
                Some(record) => record.fresh = true,
                None => self.records.push(TokenEntry {
                    token: token.clone(),
                    fate: TokenState::Untried,
                    first_seen: now,
                    standing: None,
                    worked: false,
                    died: false,
                    fresh: true,
                    attempt_began: now,
                    retry: Backoff::default(),
                }),
            }
        }
        for held in self.active.iter_mut().chain(&mut self.working) {
            if tokens.contains(&held.token) {
                held.rank = held.rank.min(rank);
            }
        }
        self.offers[rank.0] = Offer { tokens, problem: None };
    }

    /// Notes that a source gives no token now. Tells whether that is news.
    pub fn withhold(&mut self, now: Instant, rank: Rank, cause: String) -> bool {
        let problem = &mut self.offers[rank.0].problem;
        let news = problem.as_ref().is_none_or(|(_, known)| *known != cause);
        *problem = Some((problem.as_ref().map_or(now, |(since, _)| *since), cause));
        news
    }

    /// Consul answered a stream of the serving Envoy. Tells whether that completes a rotation.
    pub fn answered(&mut self, cx: &mut Context, token: &Token) -> bool {
        let Some(active) = self.active.clone().filter(|active| active.token == *token) else {
            return false;
        };
        let Some(record) = self.record_mut(token) else { return false };
        record.fate = TokenState::Accepted;
        record.worked = true;
        record.died = false;
        record.fresh = false;
        record.retry.reset();
        let took = cx.now - record.attempt_began;
        let source = cx.settings.sources[active.rank.0].clone();
        match self.working.replace(active) {
            Some(old) if old.token == *token => false,
            Some(old) => {
                let (name, old) = (&source.name, old.token);
                cx.info(format!("rotated from token {old} to token {token}, given by {name}"));
                cx.count(Count::Rotation { source: source.kind, outcome: "succeeded" });
                cx.count(Count::RotationTime(took));
                true
            }
            None => {
                cx.info(format!("Consul accepts token {token}, given by {}", source.name));
                false
            }
        }
    }

    /// Consul refused `token` on the serving Envoy's stream, or on a call that stands in for it.
    /// Tells whether another token is still to be tried at once.
    pub fn refused(&mut self, cx: &mut Context, token: &Token, ending: &StreamError) -> bool {
        let Some(record) = self.record_mut(token) else { return false };
        record.died = true;
        record.fresh = false;
        record.fate = TokenState::Refused { ending: ending.clone(), at: cx.now };
        record.retry.fail(cx, ending);
        if self.untried().is_some() {
            return true;
        }
        // A refusal need not last, so each takes its turn at the next attempts.
        let turn = self.choices().min_by_key(|(_, record)| match record.fate {
            TokenState::Refused { at, .. } => Some(at),
            _ => None,
        });
        self.active = turn.map(|(candidate, _)| candidate).or(self.active.take());
        false
    }

    /// Consul let `token` in, though it had nothing to send.
    pub fn admitted(&mut self, token: &Token) {
        if let Some(record) = self.record_mut(token).filter(|record| record.refusal().is_some()) {
            record.fate = TokenState::Untried;
        }
    }

    pub fn proved(&mut self, cx: &mut Context, token: &Token, result: Result<(), StreamError>) {
        self.proving = None;
        // A newer value may have superseded it meanwhile.
        let Some((candidate, _)) = self.contenders().find(|(it, _)| it.token == *token) else {
            return;
        };
        let source = cx.settings.sources[candidate.rank.0].clone();
        let Some(record) = self.record_mut(token) else { return };
        let Err(ending) = result else {
            record.fate = TokenState::Accepted;
            record.worked = true;
            self.active = Some(candidate);
            return;
        };
        let (fate, outcome) = if ending.is_auth_failure() {
            (TokenState::Refused { ending: ending.clone(), at: cx.now }, "refused")
        } else {
            (TokenState::Inconclusive(ending.clone()), "inconclusive")
        };
        record.fate = fate;
        if record.retry.fail(cx, &ending) {
            let name = &source.name;
            cx.warn(format!(
                "token {token} from {name} is not taken, as its proof was {outcome}: {ending}"
            ));
            cx.count(Count::Rotation { source: source.kind, outcome });
        }
    }

    /// Drops what no source has offered for long enough.
    pub fn forget(&mut self, cx: &mut Context) {
        for offer in self.offers.iter_mut().filter(|offer| !offer.tokens.is_empty()) {
            if offer.problem.as_ref().is_some_and(|(since, _)| cx.due(*since + FORGET_AFTER)) {
                offer.tokens.clear();
            }
        }
        let mut records = std::mem::take(&mut self.records);
        records.retain(|TokenEntry { token, .. }| {
            self.in_use(token) || self.offers.iter().any(|offer| offer.tokens.contains(token))
        });
        self.records = records;
    }

    /// Switches without a proof where there is nothing to lose. Tells whether to try at once.
    pub fn switch_blind(&mut self, now: Instant) -> bool {
        let next = match self.active().and_then(|token| self.record(token)).map(|it| &it.fate) {
            Some(TokenState::Accepted) => None,
            Some(TokenState::Refused { .. }) | None => self.untried(),
            Some(_) => self.contenders().find(|(_, it)| it.fresh).map(|(it, _)| it),
        };
        let Some(next) = next else { return false };
        if let Some(record) = self.record_mut(&next.token) {
            record.fate = TokenState::Untried;
            record.fresh = false;
            record.attempt_began = now;
        }
        self.active = Some(next);
        true
    }

    /// The contender to prove now, if any is due.
    pub fn next_proof(&mut self, cx: &mut Context) -> Option<Token> {
        if self.proving.is_some() {
            return None;
        }
        let (due, _) = self.contenders().find(|(_, it)| it.fresh || it.retry.due(cx))?;
        let record = self.record_mut(&due.token)?;
        record.fresh = false;
        record.attempt_began = cx.now;
        self.proving = Some(due.token);
        self.proving.clone()
    }

    /// The refused contenders that are worth a warning.
    pub fn rejected(
        &self,
        cx: &Context,
    ) -> impl Iterator<Item = (Candidate, &TokenEntry, &StreamError)> {
        self.contenders().filter_map(|(candidate, record)| {
            let ending = record.refusal()?;
            let unasked = cx.settings.sources[candidate.rank.0].kind == SourceKind::NomadFile;
            let harmless =
                unasked && !record.worked && ending.code == Some(Code::PERMISSION_DENIED);
            (!harmless).then_some((candidate, record, ending))
        })
    }

    /// All that could be active, which includes a working token whose source is gone.
    fn choices(&self) -> impl Iterator<Item = (Candidate, &TokenEntry)> {
        let working =
            self.working.iter().filter_map(|it| Some((it.clone(), self.record(&it.token)?)));
        self.offered().chain(working)
    }

    fn untried(&self) -> Option<Candidate> {
        let mut choices = self.choices();
        choices.find(|(_, it)| it.fresh || it.refusal().is_none()).map(|(it, _)| it)
    }
}
