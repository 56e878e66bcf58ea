//! When to start an Envoy: cold if none serves, hot if the serving one should be replaced.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{Generations, Restart};
use crate::http::metrics::Count;
use crate::model::bootstrap::Bootstrap;
use crate::model::token::Token;
use crate::supervisor::context::Context;
use crate::supervisor::envoy::Envoy;
use crate::supervisor::protocol::{Action, EnvoyCommand, EnvoyId, ExitInfo, Spawn};
use crate::supervisor::settings::Rotation;

/// A parent sends a lost reply again after a second, and the next child must not get it.
const AFTER_FAILED_NEWCOMER: Duration = Duration::from_millis(1500);
/// The kill of a newcomer that refuses its configuration can lose the race with its handover, so
/// it is not risked again soon unless something changes.
const AFTER_REFUSAL: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Cause {
    Bootstrap,
    Signal,
    LostAdmin,
    Token,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bootstrap => "the bootstrap changed",
            Self::Signal => "SIGHUP asked for it",
            Self::LostAdmin => "a failed restart took the admin port",
            Self::Token => "the token changed",
        })
    }
}

/// What a new Envoy would start with.
pub struct Wanted<'a> {
    pub bootstrap: &'a Arc<Bootstrap>,
    pub token: Option<&'a Token>,
    /// The bootstrap is about to be replaced, so a restart should wait.
    pub outdated: bool,
}

impl Generations {
    /// Starts an Envoy if none serves, or if the serving one should be replaced.
    pub fn start(&mut self, cx: &mut Context, wanted: &Wanted) {
        let vetted = match std::mem::take(&mut self.beside) {
            Restart::Vetted(bootstrap) => Some(bootstrap),
            beside => {
                self.beside = beside;
                None
            }
        };
        // After a crash is no time to try a bootstrap that has never served.
        let good = self.good.clone().filter(|good| good.proxy == wanted.bootstrap.proxy);
        let cold = good.as_ref().unwrap_or(wanted.bootstrap);
        let Some(serving) = &mut self.serving else {
            return self.start_cold(cx, cold, wanted.token);
        };
        if !serving.live && serving.bootstrap != *cold {
            return serving.dismiss(
                cx,
                EnvoyCommand::Kill,
                "never served, and has a newer bootstrap",
            );
        }
        let serving = serving.id;
        let Some(why) = self.why_restart(cx, wanted) else { return self.restart.reset() };
        if !matches!(self.beside, Restart::Nothing)
            || wanted.outdated
            || self.obstacle(cx, wanted).is_some()
        {
            return;
        }
        if vetted.as_ref() == Some(wanted.bootstrap) {
            let newcomer = self.spawn(cx, Some(serving), wanted.bootstrap, wanted.token);
            cx.info(format!("hot-restarting into {}, because {why}", newcomer.id));
            self.beside = Restart::Newcomer(newcomer);
        } else if self.restart.due(cx) && cx.due(self.calm_at) {
            let bootstrap = wanted.bootstrap.clone();
            self.beside = Restart::Vetting(bootstrap.clone());
            cx.act(Action::Vet { serving, bootstrap, token_only: why == Cause::Token });
        }
    }

    fn start_cold(&mut self, cx: &mut Context, bootstrap: &Arc<Bootstrap>, token: Option<&Token>) {
        // A dying newcomer still holds the admin port.
        if !matches!(self.beside, Restart::Newcomer(_)) && self.cold_start.due(cx) {
            self.serving = Some(self.spawn(cx, None, bootstrap, token));
        }
    }

    fn spawn(
        &mut self,
        cx: &mut Context,
        parent: Option<EnvoyId>,
        bootstrap: &Arc<Bootstrap>,
        token: Option<&Token>,
    ) -> Envoy {
        self.spawned += 1;
        let (id, token) = (EnvoyId(self.spawned), token.cloned());
        cx.act(Action::Spawn(Spawn {
            id,
            parent,
            bootstrap: bootstrap.clone(),
            token: token.clone(),
        }));
        Envoy::new(cx.now, id, bootstrap.clone(), token)
    }

    pub fn reload(&mut self) {
        self.owed = Some((EnvoyId(self.spawned), Cause::Signal));
        self.restart.retry_now();
    }

    /// Why the serving Envoy should be replaced. Waiting restarts merge because this is derived.
    pub fn why_restart(&self, cx: &Context, wanted: &Wanted) -> Option<Cause> {
        let serving = self.serving.as_ref().filter(|envoy| envoy.live)?;
        let owed = self.owed.filter(|(last, _)| serving.id <= *last).map(|(_, cause)| cause);
        let restarts_for_tokens = cx.settings.rotation == Rotation::HotRestart;
        if serving.bootstrap != *wanted.bootstrap {
            return Some(Cause::Bootstrap);
        }
        owed.or(
            (restarts_for_tokens && serving.token.as_ref() != wanted.token).then_some(Cause::Token)
        )
    }

    /// Why a restart that is wanted cannot begin.
    pub fn obstacle(&self, cx: &Context, wanted: &Wanted) -> Option<String> {
        let serving = self.serving.as_ref()?;
        if let Some(cause) = &cx.settings.no_hot_restart {
            return Some(cause.clone());
        }
        if let Restart::Draining { envoy, .. } = &self.beside {
            return Some(format!("{} is still draining; it starts once that has ended", envoy.id));
        }
        // What Consul says of one proxy tells nothing about another.
        if serving.bootstrap.proxy == wanted.bootstrap.proxy {
            if !serving.link.is_established() {
                return Some("Consul does not answer; it starts once Consul does".into());
            }
            // The serving Envoy still has the last good version of what it refused.
            if !serving.link.rejections.is_empty() && serving.bootstrap == *wanted.bootstrap {
                return Some(
                    "a new Envoy would lack what this one refused; mend that first".into(),
                );
            }
        }
        None
    }

    pub fn vetted(&mut self, cx: &mut Context, result: Result<(), String>) {
        let Restart::Vetting(bootstrap) = &self.beside else { return };
        self.beside = match result {
            Ok(()) => Restart::Vetted(bootstrap.clone()),
            Err(cause) => {
                self.restart_failed(cx, &cause);
                Restart::Nothing
            }
        };
    }

    fn restart_failed(&mut self, cx: &mut Context, cause: &str) {
        self.restart.fail_aloud(cx, "Envoy was not hot-restarted, and serves on", cause);
        cx.count(Count::Restart { succeeded: false });
    }

    pub(super) fn newcomer_failed(&mut self, cx: &mut Context, newcomer: Envoy, death: ExitInfo) {
        let why = newcomer.doom.unwrap_or(death.words);
        let consul = newcomer.link.retry.cause.map(|it| format!(" ({it})")).unwrap_or_default();
        self.restart_failed(cx, &format!("the new Envoy {why}{consul}"));
        self.calm_at = cx.now + AFTER_FAILED_NEWCOMER;
        if !newcomer.link.rejections.is_empty() {
            self.restart.delay_until(cx.now + AFTER_REFUSAL);
        }
        self.owed = Some((newcomer.id, Cause::LostAdmin));
    }
}
