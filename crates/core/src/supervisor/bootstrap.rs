//! The newest bootstrap, and when to ask for another.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_with::As;

use super::action::Action;
use super::backoff::{Backoff, Failure, Request};
use super::context::Context;
use super::settings::BootstrapKind;
use super::tokens::Tokens;
use super::xds::XdsStatus;
use crate::bootstrap::{Bootstrap, BootstrapError, LoadedBootstrap, QueryCursor};
use crate::ids::RunId;
use crate::notice::Notice;
use crate::proxy::Gateway;
use crate::saved::SavedToken;
use crate::token::Token;

/// Where bootstraps come from, and what each way has to remember.
#[derive(Serialize, Deserialize)]
enum BootstrapSource {
    /// The runtime watches the file, so there is nothing to ask for.
    File,
    /// The command runs whenever its last output is outdated: by a new token, by SIGHUP, or by a
    /// stream that stays unanswered. `own_token` is a token that the command made itself.
    Command {
        is_outdated: bool,
        #[serde(with = "As::<Option<SavedToken>>")]
        own_token: Option<Token>,
        silence: Backoff<()>,
    },
    /// A blocking query follows the registration without end. A failed query starts afresh.
    Agent { cursor: Option<QueryCursor> },
}

/// What a new Envoy would start with.
pub struct Desired<'a> {
    pub bootstrap: &'a Arc<Bootstrap>,
    pub token: Option<&'a Token>,
    /// The bootstrap is about to be replaced, so a restart should wait.
    pub is_outdated: bool,
}

/// The newest bootstrap and its source.
#[derive(Serialize, Deserialize)]
pub struct BootstrapState {
    source: BootstrapSource,
    current: Option<LoadedBootstrap>,
    /// The token of the latest query, or of the latest run of the command.
    #[serde(with = "As::<Option<SavedToken>>")]
    asked_with: Option<Token>,
    request: Request<(), BootstrapError>,
}

impl BootstrapState {
    pub fn new(kind: BootstrapKind) -> Self {
        let source = match kind {
            BootstrapKind::File => BootstrapSource::File,
            BootstrapKind::Command => BootstrapSource::Command {
                is_outdated: true,
                own_token: None,
                silence: Backoff::default(),
            },
            BootstrapKind::Agent => BootstrapSource::Agent { cursor: None },
        };
        Self { source, current: None, asked_with: None, request: Request::default() }
    }

    pub fn reconcile(&mut self, cx: &mut Context, tokens: &Tokens, xds: &XdsStatus) {
        let (token, after) = match &mut self.source {
            BootstrapSource::File => return,
            BootstrapSource::Agent { cursor } => {
                if self.asked_with.as_ref() != tokens.active() {
                    self.request.cancel(cx);
                }
                (tokens.active().cloned(), cursor.clone())
            }
            BootstrapSource::Command { is_outdated, own_token, silence } => {
                // A command is costly, so it runs only for a token that works, once there is one.
                let token = match tokens.last_accepted() {
                    Some(accepted) => Some(accepted.clone()),
                    None if self.current.is_none() => tokens.active().cloned(),
                    None => self.asked_with.clone(),
                };
                // A command that makes its own token would otherwise run again without end.
                if token != self.asked_with && (token.is_none() || token != *own_token) {
                    *is_outdated = true;
                    self.request.cancel(cx);
                }
                // The agent may have lost a registration that the command makes.
                match xds.silent_at() {
                    Some(at) if !*is_outdated && cx.due(at) && silence.is_due(cx) => {
                        silence.fail(cx, ());
                        *is_outdated = true;
                    }
                    Some(_) => {}
                    None => silence.reset(),
                }
                (token, None)
            }
        };
        self.asked_with.clone_from(&token);
        let is_wanted = !matches!(self.source, BootstrapSource::Command { is_outdated: false, .. });
        if is_wanted && self.request.is_due(cx) {
            let run = self.request.start(cx, ());
            cx.act(Action::FetchBootstrap { run, token, after });
        }
    }

    /// Returns `None` for the result of a run that was cancelled.
    pub fn finish(&mut self, run: RunId) -> Option<()> {
        self.request.finish(run)
    }

    pub fn on_loaded(&mut self, cx: &mut Context, mut loaded: LoadedBootstrap) {
        self.request.backoff.reset();
        match &mut self.source {
            BootstrapSource::File => {}
            BootstrapSource::Command { is_outdated, own_token, .. } => {
                *is_outdated = false;
                own_token.clone_from(&loaded.token);
            }
            BootstrapSource::Agent { cursor } => {
                cursor.clone_from(&loaded.cursor);
                // A query that does not block must not spin.
                self.request.backoff.delay_until(cx.now + cx.settings.retry_backoff);
            }
        }
        let old = self.current.take();
        let was_ignored = old.as_ref().and_then(|old| old.ignored.as_ref());
        if let Some(message) = loaded.ignored.clone().filter(|now| Some(now) != was_ignored) {
            cx.report(Notice::SettingsIgnored { message });
        }
        if let Some(old) = old.filter(|old| old.bootstrap == loaded.bootstrap) {
            // Sharing the running Envoy's copy saves memory, and makes comparing them free.
            loaded.bootstrap = old.bootstrap;
        }
        self.current = Some(loaded);
    }

    pub fn on_failed(&mut self, cx: &mut Context, error: BootstrapError) {
        if let BootstrapSource::Agent { cursor } = &mut self.source {
            *cursor = None;
        }
        if self.request.backoff.fail(cx, error.clone()) == Failure::New {
            cx.report(Notice::BootstrapFailed { error, has_older: self.current.is_some() });
        }
    }

    pub fn on_reload(&mut self, cx: &mut Context) {
        if let BootstrapSource::Command { is_outdated, .. } = &mut self.source {
            // A run that is under way may have read its input before the operator changed it.
            *is_outdated = true;
            self.request.cancel(cx);
        }
        self.request.backoff.retry_now();
    }

    /// Whether `read` is what the file held when it was last read.
    pub fn has_read(&self, read: &Result<LoadedBootstrap, BootstrapError>) -> bool {
        match (read, &self.current, self.error()) {
            (Ok(now), Some(last), None) => {
                now.bootstrap == last.bootstrap && now.token == last.token
            }
            (now, _, last) => now.as_ref().err().is_some_and(|now| Some(now) == last),
        }
    }

    pub fn on_token_changed(&mut self) {
        self.request.backoff.retry_now();
    }

    /// What a new Envoy would start with. The token is the last accepted one, or else the active one.
    pub fn desired<'a>(&'a self, tokens: &'a Tokens) -> Option<Desired<'a>> {
        let token = tokens.last_accepted().or(tokens.active());
        Some(Desired { bootstrap: self.current()?, token, is_outdated: self.is_outdated() })
    }

    fn is_outdated(&self) -> bool {
        matches!(self.source, BootstrapSource::Command { is_outdated: true, .. })
    }

    pub fn current(&self) -> Option<&Arc<Bootstrap>> {
        self.current.as_ref().map(|loaded| &loaded.bootstrap)
    }

    pub fn gateway(&self) -> Option<Gateway> {
        self.current.as_ref()?.gateway
    }

    pub fn asked_with(&self) -> Option<&Token> {
        self.asked_with.as_ref()
    }

    pub fn error(&self) -> Option<&BootstrapError> {
        self.request.backoff.error()
    }

    /// An error that keeps a changed bootstrap from reaching Envoy.
    pub fn blocking_error(&self) -> Option<&BootstrapError> {
        let error = self.error().filter(|_| self.current.is_some())?;
        (self.is_outdated() || matches!(error, BootstrapError::Invalid(_))).then_some(error)
    }
}
