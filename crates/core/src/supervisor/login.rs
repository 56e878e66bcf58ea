//! When to log in, and which of the keeper's own tokens to log out.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_with::As;

use super::action::{Action, ConsulRequest};
use super::backoff::{Failure, Request};
use super::context::Context;
use super::tokens::Tokens;
use crate::consul::{ConsulError, LoginToken};
use crate::grpc::Code;
use crate::ids::RunId;
use crate::notice::Notice;
use crate::policy::TOKEN_REPLICATION;
use crate::saved::SavedToken;
use crate::source::SourceKind;
use crate::time::Moment;
use crate::token::Token;

/// The shortest time between logins, so that tokens which die at once cause no storm of them.
const LEAST_GAP: Duration = Duration::from_millis(500);
/// How many tokens the keeper remembers while logouts fail. Older ones are left to expire.
const MAX_OWNED: usize = 16;

/// The token of the latest login.
#[derive(Serialize, Deserialize)]
struct CurrentLogin {
    #[serde(with = "As::<SavedToken>")]
    token: Token,
    began: Moment,
    expires: Option<Moment>,
    renew_at: Option<Moment>,
}

/// The keeper's own logins.
#[derive(Default, Serialize, Deserialize)]
pub struct Login {
    current: Option<CurrentLogin>,
    is_wanted: bool,
    logging_in: Request<(), ConsulError>,
    /// Every token that the keeper made and has not logged out, oldest first.
    #[serde(with = "As::<Vec<SavedToken>>")]
    owned: Vec<Token>,
    logging_out: Request<SavedToken, ConsulError>,
}

impl Login {
    /// Logs in at the start, at about two thirds of a token's life, and when the token has died.
    pub fn renew(&mut self, cx: &mut Context, tokens: &Tokens, stopping: bool) {
        let is_configured =
            cx.settings.sources.iter().any(|source| source.kind == SourceKind::Login);
        if !is_configured || stopping && self.current.is_none() {
            return;
        }
        self.is_wanted = self.is_logging_in() || self.needs_token(cx, tokens);
        if self.is_wanted && self.logging_in.is_due(cx) {
            let run = self.logging_in.start(cx, ());
            cx.act(Action::Consul(run, ConsulRequest::LogIn));
        }
    }

    fn needs_token(&self, cx: &mut Context, tokens: &Tokens) -> bool {
        let Some(current) = &self.current else { return true };
        let is_dead =
            tokens.sources().entry(&current.token).is_some_and(|entry| match entry.rejection() {
                // PERMISSION_DENIED on a token that has worked means an outage or a changed policy,
                // so only UNAUTHENTICATED calls for a new login.
                Some(error) if entry.ever_accepted() => error.code() == Some(Code::UNAUTHENTICATED),
                Some(_) => cx.due(current.began + TOKEN_REPLICATION),
                None => false,
            });
        is_dead || current.renew_at.is_some_and(|at| cx.due(at))
    }

    /// Returns the new token.
    pub fn on_logged_in(
        &mut self,
        cx: &mut Context,
        run: RunId,
        result: Result<LoginToken, ConsulError>,
    ) -> Option<Token> {
        self.logging_in.finish(run)?;
        self.is_wanted = false;
        let backoff = &mut self.logging_in.backoff;
        let LoginToken { token, ttl } = match result {
            Ok(made) => made,
            Err(error) => {
                let repeated = backoff.fail(cx, error.clone()) == Failure::Repeated;
                cx.report(Notice::LoginFailed { error, repeated });
                return None;
            }
        };
        cx.report(Notice::LoggedIn(token.clone()));
        backoff.reset();
        backoff.delay_until(cx.now + LEAST_GAP);
        let share = 0.62 + cx.random() / 10.0;
        self.current = Some(CurrentLogin {
            token: token.clone(),
            began: cx.now,
            expires: ttl.map(|ttl| cx.now + ttl),
            renew_at: ttl.map(|ttl| cx.now + ttl.mul_f64(share)),
        });
        self.owned.push(token.clone());
        Some(token)
    }

    pub fn on_jwt_written(&mut self) {
        self.logging_in.backoff.retry_now();
    }

    pub fn log_out_unused(&mut self, cx: &mut Context, in_use: impl Fn(&Token) -> bool) {
        let current = self.current.as_ref().map(|current| &current.token);
        let unused = self.owned.iter().position(|token| Some(token) != current && !in_use(token));
        let Some(oldest) = unused else { return };
        if self.owned.len() > MAX_OWNED {
            cx.report(Notice::TokenLeft(self.owned.remove(oldest)));
        } else if self.logging_out.is_due(cx) {
            let token = self.owned[oldest].clone();
            let run = self.logging_out.start(cx, SavedToken(token.clone()));
            cx.act(Action::Consul(run, ConsulRequest::LogOut(token)));
        }
    }

    pub fn on_logged_out(&mut self, cx: &mut Context, run: RunId, result: Result<(), ConsulError>) {
        let Some(SavedToken(token)) = self.logging_out.finish(run) else { return };
        match result {
            Ok(()) => {
                self.owned.retain(|owned| *owned != token);
                self.logging_out.backoff.reset();
                cx.report(Notice::LoggedOut(token));
            }
            Err(error) => {
                if self.logging_out.backoff.fail(cx, error.clone()) == Failure::New {
                    cx.report(Notice::LogoutFailed(error));
                }
            }
        }
    }

    /// Whether a login is due or under way, and has not failed yet. Such a login is worth a wait.
    pub fn is_pending(&self) -> bool {
        self.is_wanted && self.error().is_none()
    }

    pub fn is_logging_in(&self) -> bool {
        self.logging_in.is_running()
    }

    pub fn error(&self) -> Option<&ConsulError> {
        self.logging_in.backoff.error()
    }

    pub fn owned(&self) -> &[Token] {
        &self.owned
    }

    pub fn owns(&self, token: &Token) -> bool {
        self.owned.contains(token)
    }

    /// When `token` expires, if the latest login made it.
    pub fn expiry_of(&self, token: &Token) -> Option<Moment> {
        self.current.as_ref().filter(|current| current.token == *token)?.expires
    }
}
