//! Keeps the proxy's registration on a live token: by asking Nomad, or by taking it over.

use std::time::{Duration, Instant};

use super::context::{Backoff, Context};
use super::protocol::{Action, ConsulRequest, Outcome, RegistrationOp};
use super::settings::Reregister;
use super::xds::Ongoing;
use crate::config::nomad;
use crate::consul::ProxyId;
use crate::model::token::Token;

/// Nomad syncs every 30 s, so this allows for two misses.
const NOMAD_DEADLINE: Duration = Duration::from_secs(75);
const RECEIPT_POLL: Duration = Duration::from_secs(2);
/// A Nomad that was only held up should get its service back.
const ASK_AGAIN: Duration = Duration::from_secs(600);

#[derive(Debug, Clone, Copy, Default)]
pub enum Ask {
    #[default]
    No,
    From(Instant),
    Asked {
        since: Instant,
    },
}

/// The token that a takeover leaves the service's checks on.
#[derive(Debug, Default, PartialEq)]
pub enum ChecksToken {
    #[default]
    Unknown,
    Alive(Token),
    Dead,
}

impl ChecksToken {
    pub fn alive(&self) -> Option<&Token> {
        match self {
            Self::Alive(token) => Some(token),
            Self::Unknown | Self::Dead => None,
        }
    }
}

/// What the rest of the machine knows.
pub struct Situation<'a> {
    pub proxy: &'a ProxyId,
    /// The active token, unless it is refused.
    pub token: Option<&'a Token>,
    /// Consul feeds Envoy, and no rotation is under way.
    pub calm: bool,
    pub evidence: Option<&'static str>,
}

#[derive(Default)]
pub struct Registration {
    pub ask: Ask,
    /// It follows the active token.
    pub taken_over: bool,
    /// The token that it was last moved to.
    moved_to: Option<Token>,
    /// Every token that a write may have left it on.
    pub holders: Vec<Token>,
    pub parent_id: Option<String>,
    /// Evidence that it is dead.
    pub stale: Option<Ongoing>,
    nomad_silent: bool,
    /// Nomad is to be asked at the next calm moment, even if it has been already.
    ask_afresh: bool,
    has_checks: bool,
    pub checks_token: ChecksToken,
    busy: Option<(RegistrationOp, Token)>,
    pub retry: Backoff,
}

impl Registration {
    pub fn new(mode: Reregister) -> Self {
        Self { taken_over: mode == Reregister::Always, ..Self::default() }
    }

    pub fn checks_are_stale(&self) -> bool {
        self.taken_over && self.has_checks && self.checks_token == ChecksToken::Dead
    }

    /// The token or the bootstrap is new, so Nomad may hold a better token than it registered with.
    pub fn want_nomad(&mut self) {
        self.ask_afresh = true;
    }

    pub fn done(&mut self, cx: &mut Context, result: Result<Outcome, String>) {
        let Some((chore, token)) = self.busy.take() else { return };
        let outcome = match result {
            Ok(outcome) => outcome,
            Err(cause) => {
                self.ask_afresh |= chore == RegistrationOp::AskNomad;
                // While the agent is away Nomad cannot answer either.
                if let Ask::Asked { since } = &mut self.ask {
                    *since = cx.now;
                }
                return self.retry.fail_aloud(cx, "cannot renew the registration yet", &cause);
            }
        };
        self.retry.reset();
        match (outcome, self.ask) {
            (Outcome::Asked, Ask::Asked { .. }) => {}
            (Outcome::Asked, _) => {
                cx.info("asked Nomad to register the service again with its current token".into());
                self.ask = Ask::Asked { since: cx.now };
            }
            (Outcome::NoReceipt, Ask::Asked { since }) if cx.now - since >= NOMAD_DEADLINE => {
                self.nomad_silent = true;
                self.ask = Ask::From(cx.now + ASK_AGAIN);
                self.take_over();
            }
            (Outcome::NoReceipt, _) => self.retry.delay_until(cx.now + RECEIPT_POLL),
            (Outcome::Receipt, _) => {
                cx.info("Nomad has registered the service again".into());
                let (stale, ask_afresh) = (self.stale.take(), self.ask_afresh);
                *self = Self { stale, ask_afresh, ..Self::default() };
            }
            (Outcome::TookOver { parent_id, has_checks }, ask) => {
                cx.info(format!("moved the registration to token {token}"));
                // That write took the request to Nomad away.
                self.ask_afresh |= matches!(ask, Ask::Asked { .. });
                self.parent_id = parent_id;
                self.has_checks = has_checks;
                self.nomad_silent = false;
                self.holders = vec![token.clone()];
                self.moved_to = Some(token);
            }
        }
    }

    fn take_over(&mut self) {
        self.taken_over = true;
        self.moved_to = None;
        self.checks_token = ChecksToken::Dead;
    }

    pub fn advance(&mut self, cx: &mut Context, now: &Situation) {
        let allowed = cx.settings.has_http && cx.settings.reregister != Reregister::Never;
        if now.evidence.is_some() && self.stale.is_none() && allowed {
            self.take_over();
            // Only Nomad can move the checks.
            self.want_nomad();
        }
        let evidence =
            now.evidence.or(self.nomad_silent.then_some("Nomad did not register it again"));
        self.stale =
            evidence.and_then(|words| Ongoing::go_on(self.stale.take(), cx.now, words.into()));

        let Some(token) = now.token.filter(|_| allowed && self.busy.is_none()) else { return };
        let Some(chore) = self.next_chore(cx, now, token).filter(|_| self.retry.due(cx)) else {
            return;
        };
        self.ask_afresh &= chore != RegistrationOp::AskNomad;
        if chore != RegistrationOp::LookForReceipt && !self.holders.contains(token) {
            self.holders.push(token.clone());
        }
        self.busy = Some((chore, token.clone()));
        cx.act(Action::Consul(ConsulRequest::Register {
            chore,
            proxy: now.proxy.clone(),
            token: token.clone(),
        }));
    }

    fn next_chore(
        &self,
        cx: &mut Context,
        now: &Situation,
        token: &Token,
    ) -> Option<RegistrationOp> {
        if self.taken_over && self.moved_to.as_ref() != Some(token) {
            return Some(RegistrationOp::TakeOver);
        }
        if cx.settings.reregister != Reregister::Auto || !nomad::registered(&now.proxy.id) {
            return None;
        }
        match self.ask {
            _ if self.ask_afresh => now.calm.then_some(RegistrationOp::AskNomad),
            Ask::From(at) => (now.calm && cx.due(at)).then_some(RegistrationOp::AskNomad),
            Ask::Asked { .. } => Some(RegistrationOp::LookForReceipt),
            Ask::No => None,
        }
    }

    pub fn stop(&mut self, cx: &mut Context) {
        if self.busy.take().is_some() {
            cx.act(Action::Consul(ConsulRequest::CancelRegistration));
        }
    }
}
