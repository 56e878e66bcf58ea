//! The Envoy processes: one serves, and at most one other starts or drains beside it.
//!
//! This decides when to start one: cold if none serves, hot if the serving one should be replaced.

mod v1;

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::action::{Action, Spawn};
use super::backoff::{Backoff, Failure};
use super::context::Context;
use super::envoy::{Envoy, Termination};
use super::listeners::Stopped;
use super::liveness::Liveness;
use super::restart::Restart;
use super::session::FailedStream;
use super::shutdown::Exit;
use crate::model::bootstrap::Bootstrap;
use crate::model::envoy::{EnvoyCommand, EnvoyEvent, ExitInfo, RestartCause, RestartError};
use crate::model::exit;
use crate::model::ids::{EnvoyId, RunId, StreamId};
use crate::model::notice::Notice;
use crate::model::status::RotationMode;
use crate::model::time::Moment;
use crate::model::token::Token;
use crate::model::xds::StreamEvent;

const CRASH_WINDOW: Duration = Duration::from_secs(60);
const MAX_CRASHES: usize = 5;
/// A parent sends a lost reply again after a second, and the next child must not get it.
const AFTER_FAILED_CHILD: Duration = Duration::from_millis(1500);
/// Each attempt costs a whole Envoy's start. Jitter takes off up to half, which leaves five minutes.
const LONGEST_RESTART_PAUSE: Duration = Duration::from_secs(600);

/// What a new Envoy would start with.
pub struct Desired<'a> {
    pub bootstrap: &'a Arc<Bootstrap>,
    pub token: Option<&'a Token>,
    /// The bootstrap is about to be replaced, so a restart should wait.
    pub is_outdated: bool,
    /// Consul has just accepted the token in a probe, so a restart need not wait for the stream.
    pub is_probed: bool,
}

/// The serving Envoy, the restart beside it, and what earlier ones have taught.
#[derive(Default, Serialize, Deserialize)]
pub struct Envoys {
    serving: Option<Envoy>,
    restart: Restart,
    spawned: u64,
    /// The last bootstrap that an Envoy served on.
    last_known_good: Option<Arc<Bootstrap>>,
    /// The last bootstrap that an Envoy could not start on.
    last_failed: Option<Arc<Bootstrap>>,
    /// A cause to replace every Envoy up to this one, which bootstrap and token do not show.
    forced_restart: Option<(EnvoyId, RestartCause)>,
    /// An Envoy that cannot be hot-restarted, and why.
    unsupported: Option<(EnvoyId, String)>,
    restart_backoff: Backoff<RestartError>,
    /// No child starts before this, whatever has changed.
    not_before: Option<Moment>,
    /// Holds how the last serving Envoy ended, until another serves.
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
        if let Restart::Validated { .. } = self.restart {
            self.restart = Restart::Idle;
        }
    }

    /// The newest bootstrap, unless it has failed and an older one has served.
    fn bootstrap_for_cold_start(&self, newest: &Arc<Bootstrap>) -> Arc<Bootstrap> {
        let has_failed = self.last_failed.as_ref() == Some(newest);
        self.last_known_good.as_ref().filter(|_| has_failed).unwrap_or(newest).clone()
    }

    fn start_hot_restart(&mut self, cx: &mut Context, desired: &Desired) {
        let is_validated = match &self.restart {
            Restart::Idle | Restart::Failed { .. } => false,
            Restart::Validated { bootstrap } => {
                let is_current = bootstrap == desired.bootstrap;
                self.restart = Restart::Idle;
                is_current
            }
            _ => return,
        };
        let Some((parent, cause)) = self.serving().zip(self.restart_cause(cx, desired)) else {
            return self.restart_backoff.reset();
        };
        let (parent, age) = (parent.running(), cx.now - parent.started());
        if desired.is_outdated || self.blocked_by(cx, desired, cause).is_some() {
            return;
        }
        let bootstrap = desired.bootstrap.clone();
        if is_validated {
            let child = self.spawn(cx, Some(parent.id), bootstrap, desired.token);
            cx.report(Notice::RestartBegun { child: child.id(), cause: cause.text() });
            self.restart = Restart::starting(child, cause);
        } else if self.restart_backoff.is_due(cx) && self.not_before.is_none_or(|at| cx.due(at)) {
            let (run, token) = (cx.next_run(), desired.token.cloned());
            self.restart = Restart::Validating { run, bootstrap: bootstrap.clone(), cause, token };
            cx.act(Action::Validate { run, parent, bootstrap, age, cause });
        }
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

    /// Why the serving Envoy should be replaced. Waiting restarts merge because this is derived.
    pub fn restart_cause(&self, cx: &Context, desired: &Desired) -> Option<RestartCause> {
        let serving = self.serving().filter(|envoy| envoy.is_live())?;
        let has_old_token =
            cx.settings.rotation == RotationMode::HotRestart && serving.token() != desired.token;
        let may_restart = || serving.in_place_because(cx, desired.token).is_none();
        match self.forced_by() {
            Some(RestartCause::Signal) => Some(RestartCause::Signal),
            _ if serving.bootstrap() != desired.bootstrap => Some(RestartCause::Bootstrap),
            _ if serving.has_stuck_worker() => Some(RestartCause::StuckWorker),
            _ if has_old_token && desired.bootstrap.repeats_token => {
                Some(RestartCause::TemplateToken)
            }
            Some(cause) => Some(cause),
            None => (has_old_token && may_restart()).then_some(RestartCause::Token),
        }
    }

    /// A cause to replace the serving Envoy, which its bootstrap and its token do not show.
    fn forced_by(&self) -> Option<RestartCause> {
        let (last, cause) = self.forced_restart?;
        (self.serving()?.id() <= last).then_some(cause)
    }

    /// Why the serving Envoy cannot be hot-restarted at all.
    pub fn no_hot_restart<'a>(&'a self, cx: &'a Context) -> Option<&'a String> {
        let serving = self.serving().map(Envoy::id);
        let own = self.unsupported.as_ref().filter(|(envoy, _)| Some(*envoy) == serving);
        cx.settings.no_hot_restart.as_ref().or(own.map(|(_, cause)| cause))
    }

    /// Why a restart that is wanted cannot begin.
    pub fn blocked_by(
        &self,
        cx: &Context,
        desired: &Desired,
        cause: RestartCause,
    ) -> Option<String> {
        let serving = self.serving()?;
        // What Consul says of one proxy tells nothing about another.
        let same_proxy = serving.bootstrap().proxy == desired.bootstrap.proxy;
        let is_resuming = desired.is_probed && serving.session().error().is_none();
        if let Some(cause) = self.no_hot_restart(cx) {
            Some(cause.clone())
        } else if let Some(parent) = self.restart.parent() {
            Some(format!("{} is still draining; it starts once that has ended", parent.id()))
        } else if serving.listeners().stopped() == Some(Stopped::Drained)
            && cause != RestartCause::Signal
        {
            Some(
                "it would undo the drain of Envoy's listeners; send SIGHUP if you want that".into(),
            )
        } else if let Some(what) = serving.unknown(cx).next().filter(|_| cause.is_optional()) {
            Some(format!("a new Envoy may lack what {what} holds; send SIGHUP to restart anyway"))
        } else if serving.liveness() != Liveness::Responsive {
            Some("Envoy is busy; it starts once Envoy answers".into())
        } else if same_proxy && !serving.session().is_established() && !is_resuming {
            Some("Consul does not answer; it starts once Consul does".into())
        } else if cause.is_optional() && serving.has_unseen() {
            Some("Consul has yet to send Envoy's configuration again".into())
        } else if serving.bootstrap() == desired.bootstrap && !serving.session().nacks().is_empty()
        {
            Some("a new Envoy would lack what this one refused; mend that first".into())
        } else {
            None
        }
    }

    /// Keeps an eye on the Envoys that exist.
    pub fn supervise(&mut self, cx: &mut Context) {
        self.remember_success(cx);
        self.all_mut().for_each(|envoy| envoy.check_liveness(cx));
        self.restart.reconcile(cx, self.serving.as_ref());
        if let Some(serving) = &mut self.serving {
            serving.poll(cx);
        }
    }

    /// Puts every stream on `token`. With `hold`, waiting streams go on waiting.
    pub fn reconcile_streams(
        &mut self,
        cx: &mut Context,
        token: Option<&Token>,
        newest: Option<&Arc<Bootstrap>>,
        hold: bool,
    ) {
        let is_fed = self.serving().is_some_and(|envoy| envoy.session().is_established());
        let (child, parent) =
            (self.restart.child().map(Envoy::id), self.restart.parent().map(Envoy::id));
        for envoy in self.all_mut() {
            envoy.session_mut().reconcile(cx, token);
            // Through an outage, only the serving Envoy keeps trying.
            if hold || parent == Some(envoy.id()) && !is_fed {
                continue;
            }
            // A child must show that its own bootstrap's address works.
            let routes = envoy.routes(newest.filter(|_| child != Some(envoy.id())));
            envoy.session_mut().connect(cx, token, routes);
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
    pub fn on_event(&mut self, cx: &mut Context, id: EnvoyId, event: EnvoyEvent) -> Option<Exit> {
        let is_serving = self.serving().is_some_and(|envoy| envoy.id() == id);
        let is_child = self.restart.child().is_some_and(|envoy| envoy.id() == id);
        let is_handing_over = !is_serving || self.restart.may_have_drained_parent();
        let envoy = self.all_mut().find(|envoy| envoy.id() == id)?;
        match event {
            // A drain that the child has asked for is nobody's fault.
            EnvoyEvent::Workers(_) if is_handing_over => {
                envoy.on_event(cx, &EnvoyEvent::Workers(None));
            }
            _ => envoy.on_event(cx, &event),
        }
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
            // Its signals and its count of connections would be the wrapper's.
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
        if self.last_known_good.is_none() || serving.is_proven(cx) {
            self.last_known_good = Some(serving.bootstrap().clone());
            self.last_failed.take_if(|failed| failed == serving.bootstrap());
        }
        self.cold_start_backoff.reset();
        if self.restart.parent().is_some() {
            self.restart_backoff.reset();
        }
    }

    fn on_serving_exit(&mut self, cx: &mut Context, mut info: ExitInfo) -> Option<Exit> {
        let envoy = self.serving.take()?;
        self.restart.abort(cx, Termination::LostParent);
        match envoy.termination() {
            Some(reason @ (Termination::Frozen | Termination::HangTimeout)) => {
                info.message = format!("{reason}, and {}", info.message);
            }
            Some(_) => return None,
            None if info.status == 0 => return Some(Exit::quit()),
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
        // The child had the admin port, so an order to quit went to it.
        if reason.is_none() && info.status == 0 {
            return Some(Exit::quit());
        }
        let stream = envoy.session().error().map(|error| format!(" ({error})")).unwrap_or_default();
        self.on_restart_failed(cx, RestartError::Child(message + &stream));
        if !matches!(reason, Some(Termination::LostParent | Termination::Interrupted)) {
            self.last_failed = Some(envoy.bootstrap().clone());
        }
        if let Some(Termination::Nack(_)) = reason {
            // The next one would refuse the same, unless something changes.
            self.restart_backoff.delay_until(cx.now + LONGEST_RESTART_PAUSE / 2);
        }
        self.not_before = Some(cx.now + AFTER_FAILED_CHILD);
        let cause = self.forced_by().unwrap_or(RestartCause::LostAdmin);
        self.forced_restart = Some((envoy.id(), cause));
        None
    }

    pub fn on_validated(
        &mut self,
        cx: &mut Context,
        done: RunId,
        result: Result<(), RestartError>,
    ) {
        let Restart::Validating { run, bootstrap, cause, token } = &self.restart else { return };
        let (bootstrap, token) = (bootstrap.clone(), token.clone());
        match result {
            _ if *run != done => {}
            Ok(()) => self.restart = Restart::Validated { bootstrap },
            Err(RestartError::WouldLose(loss)) if *cause == RestartCause::Token => {
                self.restart = Restart::Idle;
                cx.report(Notice::InPlace { because: loss.clone() });
                if let Some(serving) = &mut self.serving {
                    serving.keep_for(token, loss);
                }
            }
            Err(error) => {
                match &error {
                    RestartError::Invalid(_) => self.last_failed = Some(bootstrap),
                    RestartError::Unsupported(cause) => {
                        self.unsupported = self.serving().map(|it| (it.id(), cause.clone()));
                    }
                    _ => {}
                }
                self.restart = Restart::Idle;
                self.on_restart_failed(cx, error);
            }
        }
    }

    fn on_restart_failed(&mut self, cx: &mut Context, error: RestartError) {
        let (first, usual) = (cx.settings.retry_backoff, cx.settings.retry_max_backoff);
        let (first, longest) = match error {
            // These are found without starting an Envoy.
            RestartError::NoRoom(_) | RestartError::WouldLose(_) => (first, usual),
            _ => (first.max(AFTER_FAILED_CHILD), usual.max(LONGEST_RESTART_PAUSE)),
        };
        let failure = self.restart_backoff.fail_within(cx, error.clone(), first, longest);
        cx.report(Notice::RestartFailed { error, repeated: failure == Failure::Repeated });
    }

    pub fn on_compared(&mut self, cx: &mut Context, child: EnvoyId, lacks: Option<String>) {
        self.restart.on_compared(cx, child, lacks);
    }

    /// SIGHUP: a fresh stream, and a hot restart where Envoy can do one.
    pub fn on_reload(&mut self, cx: &mut Context) {
        self.forced_restart = Some((EnvoyId(self.spawned), RestartCause::Signal));
        self.restart_backoff.retry_now();
        if let Some(serving) = &mut self.serving {
            serving.session_mut().end(cx);
            serving.session_mut().retry_now();
        }
    }

    /// There is a new bootstrap or a new token, with which a restart may succeed.
    pub fn on_desired_changed(&mut self) {
        self.restart_backoff.retry_now();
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
        self.serving.iter().chain(self.restart.child()).chain(self.restart.parent())
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut Envoy> {
        self.serving.iter_mut().chain(self.restart.envoy_mut())
    }

    pub fn restart_error(&self) -> Option<&RestartError> {
        self.restart_backoff.error()
    }

    /// How the last serving Envoy crashed, until another serves.
    pub fn last_crash(&self) -> Option<&ExitInfo> {
        self.cold_start_backoff.error()
    }
}
