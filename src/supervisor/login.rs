//! When to log in, and which of the keeper's own tokens to log out.

use std::time::{Duration, Instant};

use super::context::{Backoff, Context};
use super::protocol::{Action, ConsulRequest, LoginToken};
use super::tokens::Tokens;
use crate::http::metrics::Count;
use crate::model::token::Token;
use crate::xds::Code;

/// How long Consul's followers may go on refusing a token that was just made.
const REPLICATION: Duration = Duration::from_secs(30);

/// Between logins, so that tokens which die at once cause no storm.
const LEAST_GAP: Duration = Duration::from_millis(500);

pub struct Session {
    pub token: Token,
    began: Instant,
    pub expires: Option<Instant>,
    pub renew_at: Option<Instant>,
}

#[derive(Default)]
pub struct Login {
    pub session: Option<Session>,
    pub retry: Backoff,
    pub busy: bool,
    wanted: bool,
    /// Every token that the keeper made and has not logged out.
    pub owned: Vec<Token>,
    leaving: Option<Token>,
    logout: Backoff,
}

impl Login {
    /// A first attempt is due or under way, and is worth waiting for before a lesser token is used.
    pub fn is_promising(&self) -> bool {
        self.wanted && self.retry.failures == 0
    }

    pub fn logged_in(
        &mut self,
        cx: &mut Context,
        result: Result<LoginToken, String>,
    ) -> Option<Token> {
        self.busy = false;
        self.wanted = false;
        cx.count(Count::Login { succeeded: result.is_ok() });
        let LoginToken { token, life } =
            result.inspect_err(|cause| self.retry.fail_aloud(cx, "cannot log in", cause)).ok()?;
        cx.info(format!("logged in, and got token {token}"));
        self.retry.reset();
        self.retry.delay_until(cx.now + LEAST_GAP);
        let share = 0.62 + cx.rng.f64() / 10.0;
        self.session = Some(Session {
            token: token.clone(),
            began: cx.now,
            expires: life.map(|life| cx.now + life),
            renew_at: life.map(|life| cx.now + life.mul_f64(share)),
        });
        self.owned.push(token.clone());
        Some(token)
    }

    pub fn renew(&mut self, cx: &mut Context, tokens: &Tokens) {
        self.wanted = self.busy || self.needs_token(cx, tokens);
        if self.wanted && !self.busy && self.retry.due(cx) {
            self.busy = true;
            cx.act(Action::Consul(ConsulRequest::LogIn));
        }
    }

    fn needs_token(&self, cx: &mut Context, tokens: &Tokens) -> bool {
        let Some(session) = &self.session else { return true };
        let dead = tokens.record(&session.token).is_some_and(|record| match record.refusal() {
            // Code 7 for a token that has worked is an outage, or an edit that a new one would share.
            Some(ending) if record.worked => ending.code == Some(Code::UNAUTHENTICATED),
            Some(_) => cx.due(session.began + REPLICATION),
            None => false,
        });
        dead || session.renew_at.is_some_and(|at| cx.due(at))
    }

    pub fn logged_out(&mut self, cx: &mut Context, result: Result<(), String>) {
        let Some(token) = self.leaving.take() else { return };
        match result {
            Ok(()) => {
                cx.info(format!("logged out token {token}"));
                self.owned.retain(|owned| *owned != token);
                self.logout.reset();
            }
            Err(cause) => self.logout.fail_aloud(cx, "cannot log out an old token yet", &cause),
        }
    }

    pub fn retire(&mut self, cx: &mut Context, needed: impl Fn(&Token) -> bool) {
        let current = self.session.as_ref().map(|session| &session.token);
        let spent = self.owned.iter().find(|token| Some(*token) != current && !needed(token));
        if let Some(token) = spent.filter(|_| self.leaving.is_none() && self.logout.due(cx)) {
            self.leaving = Some(token.clone());
            cx.act(Action::Consul(ConsulRequest::LogOut(token.clone())));
        }
    }
}
