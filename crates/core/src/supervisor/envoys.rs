//! The Envoy processes: one serves, and at most one other starts or drains beside it.
//!
//! This file decides when an Envoy starts: cold if none serves, or hot to replace the serving one.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::action::{Action, Spawn};
use super::backoff::Backoff;
use super::bootstrap::Desired;
use super::context::Context;
use super::envoy::Envoy;
use super::restart::{Restart, Validation};
use super::restart_schedule::RestartSchedule;
use super::session::FailedStream;
use super::termination::Termination;
use crate::bootstrap::Bootstrap;
use crate::envoy::{EnvoyCommand, EnvoyEvent, ExitInfo, RestartCause, RestartError};
use crate::exit::{self, Exit};
use crate::ids::{EnvoyId, RunId, StreamId};
use crate::notice::Notice;
use crate::policy::CRASH_WINDOW;
use crate::time::Moment;
use crate::token::Token;
use crate::xds::StreamEvent;

/// The keeper exits once Envoy has crashed this often within [`CRASH_WINDOW`].
const MAX_CRASHES: usize = 5;

/// The serving Envoy, the restart beside it, and how earlier Envoys have fared.
#[derive(Default, Serialize, Deserialize)]
pub struct Envoys {
    /// The Envoy that serves, or that will once its cold start is over.
    serving: Option<Envoy>,
    restart: Restart,
    schedule: RestartSchedule,
    /// How many Envoys have been started.
    spawned: u64,
    /// The last bootstrap that an Envoy served on.
    last_known_good: Option<Arc<Bootstrap>>,
    /// The last bootstrap that an Envoy could not start on.
    last_failed: Option<Arc<Bootstrap>>,
    /// The pause before the next cold start. Its error is how the last serving Envoy ended.
    cold_start_backoff: Backoff<ExitInfo>,
    crashes: Vec<Moment>,
}

impl Envoys {
    /// Starts an Envoy if none serves, or if the serving one should be replaced.
    pub fn start(&mut self, cx: &mut Context, desired: &Desired) {
        let cold = self.bootstrap_for_cold_start(desired.bootstrap);
        match &mut self.serving {
            // A child that is dying still holds the admin port.
            None if self.restart.child().is_none() && self.cold_start_backoff.is_due(cx) => {
                self.serving = Some(self.spawn(cx, None, cold, desired.token));
            }
            None => {}
            Some(serving) if serving.is_live() => return self.start_hot_restart(cx, desired),
            Some(serving) if *serving.bootstrap() != cold => {
                serving.terminate(cx, Termination::Superseded);
            }
            Some(serving) => {
                // Consul is silent on a wrong proxy ID, so the other bootstrap gets its turn.
                let is_alone = self.last_known_good.iter().all(|good| good == desired.bootstrap);
                let gets_nothing = !is_alone && !serving.session().is_established();
                if gets_nothing && cx.due(serving.started() + cx.settings.restart_timeout) {
                    self.last_failed = Some(cold);
                    serving.terminate(cx, Termination::Superseded);
                }
            }
        }
        // A validation counts only in the step that brings its result.
        self.restart.take_validated();
    }

    /// The newest bootstrap, unless it has failed and an older one has served.
    fn bootstrap_for_cold_start(&self, newest: &Arc<Bootstrap>) -> Arc<Bootstrap> {
        let has_failed = self.last_failed.as_ref() == Some(newest);
        self.last_known_good.as_ref().filter(|_| has_failed).unwrap_or(newest).clone()
    }

    fn start_hot_restart(&mut self, cx: &mut Context, desired: &Desired) {
        let is_validated = self.restart.take_validated().as_ref() == Some(desired.bootstrap);
        let cause = self.restart_cause(cx, desired);
        self.restart.set_awaited(cx.now, cause.is_some_and(|cause| !cause.is_optional()));
        if cause == Some(RestartCause::TokenIfFree) && !self.may_be_free(cx, desired)
            || !self.restart.can_begin()
        {
            return;
        }
        let Some((parent, cause)) = self.serving().zip(cause) else {
            return self.schedule.reset();
        };
        if desired.is_outdated || self.restart_obstacle(cx, desired, cause).is_some() {
            return;
        }
        let age = cx.now - parent.started();
        let parent = parent.running();
        let bootstrap = desired.bootstrap.clone();
        if is_validated {
            let child = self.spawn(cx, Some(parent.id), bootstrap, desired.token);
            self.restart.begin(cx, child, cause);
        } else if self.schedule.is_due(cx) {
            let validation = Validation { bootstrap, cause, token: desired.token.cloned() };
            self.restart.validate(cx, parent, age, validation);
        }
    }

    /// Whether `--rotation auto` goes on towards a hot restart now. It waits for the stream to move,
    /// and for a restart that is just ending. With any obstacle, the token stays in place.
    fn may_be_free(&mut self, cx: &mut Context, desired: &Desired) -> bool {
        let has_moved = self.serving().is_some_and(|serving| {
            let session = serving.session();
            session.is_established()
                && session.established_token() == desired.token
                && !serving.has_unseen_resources()
        });
        let is_ending = self.restart.replaced().is_some()
            && self.serving().is_some_and(|serving| !serving.has_settled(cx));
        if !has_moved || is_ending || self.restart.child().is_some() {
            return false;
        }
        let obstacle = self.restart_obstacle(cx, desired, RestartCause::TokenIfFree);
        obstacle.map(|because| self.stay_in_place(cx, desired.token.cloned(), because)).is_none()
    }

    fn stay_in_place(&mut self, cx: &mut Context, token: Option<Token>, because: String) {
        if let Some(serving) = &mut self.serving {
            serving.stay_in_place(token, because.clone());
        }
        cx.report(Notice::InPlace { because });
    }

    fn spawn(
        &mut self,
        cx: &mut Context,
        parent: Option<EnvoyId>,
        bootstrap: Arc<Bootstrap>,
        token: Option<&Token>,
    ) -> Envoy {
        self.spawned += 1;
        let id = EnvoyId(self.spawned);
        Envoy::spawn(cx, Spawn { id, parent, bootstrap, token: token.cloned() })
    }

    /// Why the serving Envoy should be replaced.
    pub fn restart_cause(&self, cx: &Context, desired: &Desired) -> Option<RestartCause> {
        self.schedule.cause(cx, self.serving()?, desired)
    }

    /// Why the serving Envoy cannot be hot-restarted at all.
    pub fn no_hot_restart<'a>(&'a self, cx: &'a Context) -> Option<&'a String> {
        self.schedule.no_hot_restart(cx, self.serving())
    }

    /// Why a restart that is wanted cannot begin.
    pub fn restart_obstacle(
        &self,
        cx: &Context,
        desired: &Desired,
        cause: RestartCause,
    ) -> Option<String> {
        self.schedule.obstacle(cx, self.serving()?, self.restart.replaced(), desired, cause)
    }

    /// Checks on each running Envoy, and moves a hot restart on.
    pub fn supervise(&mut self, cx: &mut Context) {
        self.remember_success(cx);
        self.all_mut().for_each(|envoy| envoy.check_liveness(cx));
        self.restart.reconcile(cx, self.serving.as_ref());
        if let Some(serving) = &mut self.serving {
            serving.poll(cx);
        }
    }

    /// Puts every stream on `token`. With `token_is_coming`, no stream goes to Consul.
    pub fn reconcile_streams(
        &mut self,
        cx: &mut Context,
        token: Option<&Token>,
        newest: Option<&Arc<Bootstrap>>,
        token_is_coming: bool,
    ) {
        let consul_answers = self.serving().is_some_and(|envoy| envoy.session().is_established());
        let child = self.restart.child().map(Envoy::id);
        let parent = self.restart.replaced().map(Envoy::id);
        for envoy in self.all_mut() {
            envoy.session_mut().reconcile(cx, token);
            // Through an outage, only the serving Envoy keeps trying.
            if token_is_coming || parent == Some(envoy.id()) && !consul_answers {
                continue;
            }
            // A child must show that its own bootstrap's address works.
            let addresses = envoy.stream_bootstraps(newest.filter(|_| child != Some(envoy.id())));
            envoy.session_mut().connect(cx, token, addresses);
        }
        if let Some(serving) = &mut self.serving {
            serving.end_waiting_stream(cx);
        }
    }

    pub fn on_stream(
        &mut self,
        cx: &mut Context,
        from: EnvoyId,
        stream: StreamId,
        event: StreamEvent,
    ) -> Option<FailedStream> {
        if let StreamEvent::Ack(_) = event {
            self.restart.on_ack(cx.now, from);
        }
        let Some(envoy) = self.all_mut().find(|envoy| envoy.id() == from) else {
            cx.act(Action::EndStream(stream));
            return None;
        };
        envoy.on_stream(cx, stream, event)
    }

    /// Returns why the keeper must exit, if it must.
    pub fn on_event(
        &mut self,
        cx: &mut Context,
        id: EnvoyId,
        mut event: EnvoyEvent,
    ) -> Option<Exit> {
        let is_serving = self.serving().is_some_and(|envoy| envoy.id() == id);
        let is_child = self.restart.child().is_some_and(|envoy| envoy.id() == id);
        let is_handing_over = !is_serving || self.restart.may_have_drained_parent();
        let envoy = self.all_mut().find(|envoy| envoy.id() == id)?;
        // A drain that the child has asked for is nobody's fault.
        if is_handing_over && let EnvoyEvent::Looked(Some(look)) = &mut event {
            look.closed.clear();
        }
        envoy.on_event(cx, &event);
        let is_starting = !envoy.is_live() && envoy.termination().is_none();
        match event {
            EnvoyEvent::Live(Some(_)) if is_child => {
                self.restart.on_child_live(cx, &mut self.serving);
            }
            EnvoyEvent::Live(Some(_)) if is_starting => {
                envoy.become_live(cx.now, None);
                cx.report(Notice::Serving(id));
            }
            EnvoyEvent::Handover(seen) => {
                self.restart.on_parent_observed(cx, &mut self.serving, seen);
            }
            // The keeper would signal the wrapper, and count the wrapper's connections.
            EnvoyEvent::Wrapped if is_starting => {
                envoy.terminate(cx, Termination::Wrapped);
                let cause = format!("Envoy {}", Termination::Wrapped);
                return is_serving.then_some(Exit { status: exit::CONFIG, cause });
            }
            EnvoyEvent::Exited(info) if is_serving => return self.on_serving_exit(cx, info),
            EnvoyEvent::Exited(info) => return self.on_other_exit(cx, info),
            _ => {}
        }
        None
    }

    fn remember_success(&mut self, cx: &mut Context) {
        let Some(serving) = self.serving.as_ref().filter(|envoy| envoy.is_live()) else { return };
        if self.last_known_good.is_none() || serving.has_settled(cx) {
            self.last_known_good = Some(serving.bootstrap().clone());
            self.last_failed.take_if(|failed| failed == serving.bootstrap());
        }
        self.cold_start_backoff.reset();
        if self.restart.replaced().is_some() {
            self.schedule.reset();
        }
    }

    fn on_serving_exit(&mut self, cx: &mut Context, mut info: ExitInfo) -> Option<Exit> {
        let envoy = self.serving.take()?;
        self.restart.abort(cx, Termination::LostParent);
        match envoy.termination() {
            Some(reason @ Termination::Frozen) => {
                info.message = format!("{reason}, and {}", info.message);
            }
            Some(_) => return None,
            // A parent whose SIGTERM is not blocked obeys its child's order to end.
            None if info.status == 0 && matches!(self.restart, Restart::HandingOver { .. }) => {
                return None;
            }
            None if info.status == 0 => return Some(told_to_quit()),
            None => {}
        }
        self.cold_start_backoff.fail(cx, info.clone());
        if envoy.is_live() {
            self.cold_start_backoff.retry_now();
        }
        if !envoy.is_live() || self.last_known_good.as_ref() != Some(envoy.bootstrap()) {
            self.last_failed = Some(envoy.bootstrap().clone());
        }
        cx.report(Notice::Crashed { envoy: envoy.id(), message: info.message.clone() });
        self.crashes.retain(|at| cx.now - *at < CRASH_WINDOW);
        self.crashes.push(cx.now);
        let cause = format!("Envoy crashed five times in a minute; the last one {}", info.message);
        (self.crashes.len() >= MAX_CRASHES).then_some(Exit { status: info.status, cause })
    }

    fn on_other_exit(&mut self, cx: &mut Context, info: ExitInfo) -> Option<Exit> {
        let (envoy, reason) = self.restart.on_exit(cx.now)?;
        let message = reason.as_ref().map_or(info.message, ToString::to_string);
        if envoy.is_live() {
            cx.report(Notice::Ended { envoy: envoy.id(), message });
            return None;
        }
        // The child had the admin port, so a request to /quitquitquit went to the child.
        if reason.is_none() && info.status == 0 {
            return Some(told_to_quit());
        }
        self.schedule.on_child_failed(cx, self.serving.as_ref(), &envoy, &message);
        if !matches!(reason, Some(Termination::LostParent | Termination::Interrupted)) {
            self.last_failed = Some(envoy.bootstrap().clone());
        }
        None
    }

    pub fn on_validated(&mut self, cx: &mut Context, run: RunId, result: Result<(), RestartError>) {
        let validation = self.restart.on_validated(run, result.is_ok());
        let (Some(validation), Err(error)) = (validation, result) else { return };
        let stays_in_place = validation.cause == RestartCause::TokenIfFree
            || validation.cause == RestartCause::Token
                && matches!(error, RestartError::WouldLose(_));
        if stays_in_place {
            return self.stay_in_place(cx, validation.token, error.to_string());
        }
        match (&error, &self.serving) {
            (RestartError::Invalid(_), _) => self.last_failed = Some(validation.bootstrap),
            (RestartError::Unsupported(cause), Some(serving)) => {
                self.schedule.on_unsupported(serving.id(), cause.clone());
            }
            _ => {}
        }
        self.schedule.on_failed(cx, error);
    }

    pub fn on_compared(&mut self, cx: &mut Context, child: EnvoyId, missing: Option<String>) {
        self.restart.on_compared(cx, child, missing, self.serving.as_mut());
    }

    /// SIGHUP asks for a fresh stream, and for a hot restart where Envoy can do one.
    pub fn on_reload(&mut self, cx: &mut Context) {
        self.schedule.on_signal(EnvoyId(self.spawned));
        if let Some(serving) = &mut self.serving {
            serving.session_mut().end(cx);
            serving.session_mut().retry_now();
        }
    }

    /// There is a new bootstrap or a new token, with which a restart may succeed.
    pub fn on_desired_changed(&mut self) {
        self.schedule.retry_now();
    }

    pub fn on_failed_over(&mut self) {
        self.all_mut().for_each(|envoy| envoy.session_mut().retry_now());
    }

    pub fn reopen_logs(&self, cx: &mut Context) {
        // The signal would kill an Envoy that has not installed its handler yet.
        for envoy in self.all().filter(|envoy| envoy.is_live()) {
            envoy.command(cx, EnvoyCommand::ReopenLogs);
        }
    }

    pub fn serving(&self) -> Option<&Envoy> {
        self.serving.as_ref()
    }

    pub fn serving_mut(&mut self) -> Option<&mut Envoy> {
        self.serving.as_mut()
    }

    pub fn restart(&self) -> &Restart {
        &self.restart
    }

    pub fn all(&self) -> impl Iterator<Item = &Envoy> {
        self.serving.iter().chain(self.restart.child()).chain(self.restart.replaced())
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut Envoy> {
        self.serving.iter_mut().chain(self.restart.envoy_mut())
    }

    pub fn restart_error(&self) -> Option<&RestartError> {
        self.schedule.error()
    }

    /// How the last serving Envoy crashed, until another serves.
    pub fn last_crash(&self) -> Option<&ExitInfo> {
        self.cold_start_backoff.error()
    }
}

/// Envoy has exited by itself with status 0, as it does after `/quitquitquit`.
fn told_to_quit() -> Exit {
    Exit { status: 0, cause: "Envoy was told to quit".into() }
}
