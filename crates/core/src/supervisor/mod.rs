//! The running keeper's decisions, as a state machine without I/O. `docs/architecture.md` lists
//! the few that are made elsewhere.
//!
//! A step has two halves. `apply` hands an event to the part that it concerns. Then
//! `reconcile` compares what is with what should be, and asks for whatever is missing
//! and due. Health is derived from the same state.

pub mod action;
mod agent;
mod backoff;
mod bootstrap;
mod context;
mod drain;
mod envoy;
mod envoy_health;
mod envoys;
pub mod event;
mod health;
mod holder;
mod leaf;
mod listeners;
mod liveness;
mod load;
mod login;
mod nack;
mod registration;
mod replay;
mod restart;
mod restart_schedule;
mod saved;
mod session;
pub mod settings;
mod shutdown;
#[cfg(test)]
mod sim;
mod sources;
mod status;
mod termination;
mod tokens;
pub mod urgency;
mod workers;
mod xds;

use serde::{Deserialize, Serialize};

use self::action::{Action, Cleanup, OwnedRegistration};
use self::agent::Agent;
use self::bootstrap::BootstrapState;
use self::context::Context;
use self::envoy::Envoy;
use self::envoys::Envoys;
use self::event::Event;
use self::login::Login;
use self::registration::{Inputs, Registration};
use self::replay::Replay;
use self::settings::{BootstrapKind, Settings};
use self::shutdown::Shutdown;
use self::tokens::{Accepted, Circumstances, Tokens};
use self::xds::XdsStatus;
use crate::bootstrap::{BootstrapError, LoadedBootstrap};
use crate::consul::RegistrationResult;
use crate::envoy::EnvoyEvent;
use crate::exit::{self, Exit};
use crate::grpc::{Code, StreamError};
use crate::ids::{EnvoyId, StreamId};
use crate::notice::Notice;
use crate::proxy::Gateway;
use crate::source::SourceKind;
use crate::time::Moment;
use crate::token::Token;
use crate::xds::StreamEvent;

/// The state of one proxy: its tokens, its Envoys and its standing with Consul.
#[derive(Serialize, Deserialize)]
pub struct Supervisor {
    cx: Context,
    started: Moment,
    tokens: Tokens,
    login: Login,
    bootstrap: BootstrapState,
    envoys: Envoys,
    xds: XdsStatus,
    replay: Replay,
    agent: Agent,
    registration: Registration,
    shutdown: Option<Shutdown>,
}

impl Supervisor {
    /// `first` is what the sources hold at the start, so that the first choice knows them all.
    pub fn new(settings: Settings, now: Moment, seed: u64, first: Vec<Event>) -> Self {
        let mut supervisor = Self {
            started: now,
            tokens: Tokens::new(settings.sources.len()),
            login: Login::default(),
            bootstrap: BootstrapState::new(settings.bootstrap_kind),
            envoys: Envoys::default(),
            xds: XdsStatus::default(),
            replay: Replay::new(),
            agent: Agent::default(),
            registration: Registration::new(settings.reregister),
            shutdown: None,
            cx: Context::new(settings, now, seed),
        };
        for event in first {
            supervisor.apply(event);
        }
        supervisor
    }

    pub fn handle(&mut self, now: Moment, event: Event) -> Vec<Action> {
        self.cx.begin_step(now, &event);
        self.apply(event);
        self.reconcile();
        self.cx.end_step()
    }

    /// When to send [`Event::Tick`] if nothing else happens.
    pub fn deadline(&self) -> Option<Moment> {
        self.cx.deadline()
    }

    /// Every token that some source has offered, and that is still of use.
    pub fn known_tokens(&self) -> impl Iterator<Item = &Token> {
        self.tokens.sources().entries().iter().map(|entry| entry.token())
    }

    fn apply(&mut self, event: Event) {
        let cx = &mut self.cx;
        match event {
            Event::Tick => {}
            Event::Stop => match &mut self.shutdown {
                Some(shutdown) => shutdown.hurry(),
                None => self.stop(Exit { status: 0, cause: "a signal asked for it".into() }),
            },
            Event::Reload => {
                self.bootstrap.on_reload(cx);
                self.envoys.on_reload(cx);
                self.registration.holder_mut().on_reload();
            }
            Event::ReopenLogs => self.envoys.reopen_logs(cx),
            Event::SourceRead(rank, Ok(tokens)) => self.tokens.offer(cx, rank, tokens),
            Event::SourceRead(rank, Err(error)) => self.tokens.on_file_error(cx, rank, error),
            Event::JwtWritten => self.login.on_jwt_written(),
            Event::BootstrapRead(result) => self.on_bootstrap(result),
            Event::BootstrapFetched(run, result) => {
                if self.bootstrap.finish(run).is_some() {
                    self.on_bootstrap(result);
                }
            }
            Event::Stream(envoy, stream, event) => self.on_stream(envoy, stream, event),
            Event::CacheChanged(cache) => self.replay.on_cache_changed(cache),
            Event::TokenProbed(run, result) => self.tokens.on_probed(cx, run, result),
            Event::Validated(run, result) => self.envoys.on_validated(cx, run, result),
            Event::Compared(child, missing) => self.envoys.on_compared(cx, child, missing),
            Event::Envoy(id, event) => {
                if let EnvoyEvent::Exited(info) = &event {
                    self.replay.on_exit(id, info);
                }
                if let Some(exit) = self.envoys.on_event(cx, id, event) {
                    self.stop(exit);
                }
            }
            Event::LoggedIn(run, result) => {
                if let Some(token) = self.login.on_logged_in(cx, run, result) {
                    self.tokens.offer_from(cx, SourceKind::Login, Some(token));
                }
            }
            Event::LoggedOut(run, result) => self.login.on_logged_out(cx, run, result),
            Event::RegistrationDone(run, result) => {
                if matches!(result, Ok(RegistrationResult::TookOver(_))) {
                    self.agent.on_change();
                }
                let is_nomads = self.is_registered_by_nomad();
                self.registration.on_done(&mut self.cx, run, result, is_nomads);
            }
            Event::AgentAnswered(run, result) => {
                let answer = self.agent.on_answer(cx, run, result);
                self.registration.on_answer(cx, &answer);
                for (token, lookup) in answer.lookups {
                    self.tokens.on_lookup(cx, &token, lookup);
                }
            }
        }
    }

    /// The order matters: each phase works with what the ones before it have settled.
    fn reconcile(&mut self) {
        let stopping = self.shutdown.is_some();

        // 1. Learn from the serving Envoy's stream, which a child may just have brought along.
        self.learn_from_stream();

        // 2. Choose the token. A login that is under way is worth waiting for.
        self.login.renew(&mut self.cx, &self.tokens, stopping);
        self.choose_token();
        let token_is_coming = self.login.is_pending() && self.tokens.usable().is_none();

        // 3. Get a bootstrap for the active token, and an Envoy for both. A replay needs no token.
        let can_replay = self
            .bootstrap
            .current()
            .is_some_and(|bootstrap| self.replay.problem(&self.cx, &bootstrap.proxy).is_none());
        if !stopping && (!token_is_coming || can_replay) {
            self.bootstrap.reconcile(&mut self.cx, &self.tokens, &self.xds);
            if let Some(desired) = self.bootstrap.desired(&self.tokens) {
                self.envoys.start(&mut self.cx, &desired);
            }
        }
        self.envoys.supervise(&mut self.cx);

        // 4. Put every stream on the active token, unless a replay answers it first.
        if let Some(serving) = self.envoys.serving_mut() {
            self.replay.reconcile(&mut self.cx, serving, &mut self.xds, token_is_coming);
        }
        let newest = self.bootstrap.current();
        self.envoys.reconcile_streams(&mut self.cx, self.tokens.active(), newest, token_is_coming);
        self.xds.observe(&mut self.cx, self.envoys.serving().map(Envoy::session));

        // 5. Once the streams have moved, move the registration, and log out what nothing uses any more.
        if !stopping {
            self.reconcile_registration();
        }
        let in_use = |token: &Token| self.tokens.in_use(token) || self.registration.holds(token);
        self.login.log_out_unused(&mut self.cx, in_use);

        // 6. Exit, if the keeper is stopping and every Envoy has ended.
        self.reconcile_shutdown();
    }

    fn learn_from_stream(&mut self) {
        let session = self.envoys.serving().map(Envoy::session);
        let Some(token) = session.and_then(|session| session.established_token()) else { return };
        self.registration.holder_mut().on_accepted(token);
        let Some(accepted) = self.tokens.on_stream_established(&mut self.cx, token) else { return };
        self.xds.on_token_accepted();
        match accepted {
            Accepted::First => {}
            Accepted::Rotated(source) => {
                self.registration.on_rotated(source);
                self.bootstrap.on_token_changed();
                self.envoys.on_desired_changed();
                self.agent.on_change();
                let serving = self.envoys.serving().filter(|_| self.restarts_for_token_alone());
                if let Some(because) =
                    serving.and_then(|envoy| envoy.in_place_because(&self.cx, None))
                {
                    self.cx.report(Notice::InPlace { because });
                }
            }
        }
    }

    fn choose_token(&mut self) {
        let serving = self.envoys.serving().filter(|envoy| envoy.session().is_established());
        let newest = self.bootstrap.current();
        let circumstances = Circumstances {
            login_is_pending: self.login.is_pending(),
            established: serving.map(|envoy| (envoy.id(), envoy.stream_bootstraps(newest))),
        };
        if self.tokens.reconcile(&mut self.cx, circumstances) {
            self.envoys.on_failed_over();
            self.agent.on_change();
            self.bootstrap.on_token_changed();
        }
    }

    fn reconcile_registration(&mut self) {
        if let Some(token) = self.tokens.usable().filter(|token| !self.login.owns(token)) {
            self.registration.on_token(&self.cx, token, self.is_registered_by_nomad());
        }
        let serving = self.envoys.serving();
        let proxy = serving.map(Envoy::bootstrap).or(self.bootstrap.current());
        let proxy = proxy.map(|bootstrap| &bootstrap.proxy);
        let watched = self.registration.holder().watched();
        let is_silent = self.xds.is_silent(&self.cx);
        self.agent.reconcile(&mut self.cx, &self.tokens, watched, proxy, is_silent);
        let Some(serving) = serving else { return };
        let inputs = Inputs {
            proxy: &serving.bootstrap().proxy,
            is_gateway: self.gateway().is_some(),
            token: self.tokens.usable(),
            token_is_login: self.tokens.active().is_some_and(|token| self.login.owns(token)),
            stream_stable: serving.session().is_established() && self.tokens.is_steady(),
            keeps_aborting: self.xds.keeps_aborting(),
            checks_differ: self.agent.checks_have_differed_for_long(),
            leaf: serving.leaf(),
            reachable_since: self.agent.with_leader_since(self.xds.established_since()),
        };
        self.registration.reconcile(&mut self.cx, &inputs);
    }

    fn reconcile_shutdown(&mut self) {
        let is_gateway = self.gateway().is_some();
        let Some(shutdown) = &mut self.shutdown else { return };
        shutdown.reconcile(&mut self.cx, &mut self.envoys, is_gateway);
        // Leaving during a login would leave its token behind.
        let login_settled = !self.login.is_logging_in() || shutdown.is_out_of_time(&mut self.cx);
        if self.envoys.all().next().is_none() && login_settled {
            let exit = Action::Exit(shutdown.status(), self.cleanup());
            self.cx.act(exit);
        }
    }

    fn on_bootstrap(&mut self, result: Result<LoadedBootstrap, BootstrapError>) {
        let cx = &mut self.cx;
        let is_first = self.bootstrap.current().is_none();
        let from_file = cx.settings.bootstrap_kind == BootstrapKind::File;
        // The query for the bootstrap is the first to hear of a change in the registration.
        let from_agent = cx.settings.bootstrap_kind == BootstrapKind::Agent;
        if from_agent || is_first && result.is_ok() {
            self.agent.on_change();
        }
        if from_agent && result.is_ok() {
            self.registration.holder_mut().on_registered();
        }
        let error = match result {
            Ok(loaded) => {
                self.tokens.offer_from(cx, SourceKind::Bootstrap, loaded.token.clone());
                if is_first {
                    self.xds = XdsStatus::default();
                } else if from_file {
                    self.registration.on_bootstrap_rewritten();
                }
                if self.bootstrap.current() != Some(&loaded.bootstrap) {
                    self.envoys.on_desired_changed();
                }
                return self.bootstrap.on_loaded(cx, loaded);
            }
            Err(error) => error,
        };
        self.bootstrap.on_failed(cx, error.clone());
        if from_file {
            return self.tokens.offer_from(cx, SourceKind::Bootstrap, None);
        }
        // Until an Envoy runs, the requests for a bootstrap are what tries each token.
        match error {
            _ if !is_first => {}
            BootstrapError::Invalid(cause)
                if cx.settings.bootstrap_kind == BootstrapKind::Agent =>
            {
                self.stop(Exit { status: exit::CONFIG, cause });
            }
            BootstrapError::Unauthorized(error) => {
                self.on_attempt_failed(self.bootstrap.asked_with().cloned(), &error);
            }
            error => self.count_failure(&error.to_string()),
        }
    }

    fn on_stream(&mut self, from: EnvoyId, stream: StreamId, event: StreamEvent) {
        let is_serving = self.envoys.serving().is_some_and(|envoy| envoy.id() == from);
        let failed = self.envoys.on_stream(&mut self.cx, from, stream, event);
        if let Some(failed) = failed.filter(|_| is_serving) {
            self.cx.report(Notice::StreamFailed(failed.error.clone()));
            self.on_attempt_failed(failed.token, &failed.error);
        }
    }

    /// An attempt to get configuration with `token` came to nothing.
    fn on_attempt_failed(&mut self, token: Option<Token>, error: &StreamError) {
        let last_accepted = self.tokens.last_accepted();
        let is_fallback = last_accepted.is_some() && last_accepted != token.as_ref();
        self.xds.on_error(self.cx.now, error, is_fallback);
        if let Some(token) = &token {
            self.tokens.on_stream_error(&mut self.cx, token, error);
        }
        let another_token_is_next = error.is_auth_failure() && self.tokens.any_may_work();
        let another_server_is_next = error.code() == Some(Code::RESOURCE_EXHAUSTED);
        if !another_token_is_next && !another_server_is_next {
            self.count_failure(&error.to_string());
        }
    }

    fn count_failure(&mut self, last: &str) {
        self.xds.count_failure();
        let allowed = self.cx.settings.retry_attempts;
        if allowed > 0 && self.xds.failures() >= allowed {
            let cause = format!("--retry-attempts {allowed} is used up; the last failure: {last}");
            self.stop(Exit { status: exit::UNAVAILABLE, cause });
        }
    }

    fn stop(&mut self, Exit { status, cause }: Exit) {
        if self.shutdown.is_none() {
            self.cx.report(Notice::Stopping { cause, status });
            self.shutdown = Some(Shutdown::new(self.cx.now, status));
        }
    }

    fn cleanup(&self) -> Cleanup {
        let owned = self.login.owned().iter().cloned();
        let (holds, log_out) = owned.partition(|token| self.registration.holds(token));
        let written = self.bootstrap.current().filter(|_| self.registration.was_written());
        let registration =
            written.zip(self.tokens.active()).map(|(bootstrap, token)| OwnedRegistration {
                proxy: bootstrap.proxy.clone(),
                parent_id: self.registration.parent_id().cloned(),
                token: token.clone(),
                holds,
            });
        Cleanup { log_out, registration }
    }

    /// Whether a new token would get a hot restart that Envoy can do without.
    fn restarts_for_token_alone(&self) -> bool {
        let repeats_token =
            self.bootstrap.current().is_some_and(|bootstrap| bootstrap.repeats_token);
        self.rotates_by_restart() && !repeats_token
    }

    /// Whether new tokens get a hot restart: `--rotation` allows one, and Envoy can do it.
    fn rotates_by_restart(&self) -> bool {
        self.cx.settings.allows_restart_for_tokens()
            && self.envoys.no_hot_restart(&self.cx).is_none()
    }

    /// The proxy's kind: as the options say, or else as its registration does.
    fn gateway(&self) -> Option<Gateway> {
        self.cx.settings.gateway.or(self.bootstrap.gateway()).or(self.agent.gateway())
    }
}
