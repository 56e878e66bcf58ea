//! The handover of a hot restart, from the serving Envoy (the parent) to a new one (the child).
//!
//! A child cannot take over until the keeper allows it. Until then the child can be killed at any
//! moment, and the parent loses nothing but its admin port and its flushes of statistics
//! (Envoy at 0035e40, `shutdownAdmin` in `source/server/server.cc`).

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_with::As;

use super::action::{Action, RunningEnvoy};
use super::backoff::Poll;
use super::context::Context;
use super::drain::Drain;
use super::envoy::{Envoy, WORKERS_START};
use super::liveness::Liveness;
use super::settings::Rotation;
use super::termination::Termination;
use crate::bootstrap::Bootstrap;
use crate::envoy::{EnvoyCommand, ParentObservation, RestartCause};
use crate::ids::{EnvoyId, RunId};
use crate::notice::Notice;
use crate::saved::SavedToken;
use crate::time::Moment;
use crate::token::Token;

/// How long a child takes to detach at most, if the keeper cannot see it do so.
const DETACH_UNSEEN: Duration = Duration::from_secs(2);
/// After a child has died, how long its order to drain may take to reach a parent that answers pings.
const LAST_ORDER: Duration = Duration::from_secs(15);
/// How long a child may take to say that it is live, once its parent has died.
const WITHOUT_PARENT: Duration = Duration::from_secs(5);
/// How often the keeper tries to kill a child that is taking over and has to go.
const KILL_RETRY: Duration = Duration::from_secs(1);

/// What goes on beside the serving Envoy. A child that exits leads to `Failed` or `Idle`.
#[derive(Default, Serialize, Deserialize)]
pub enum Restart {
    /// A restart is wanted and due -> `Validating`.
    #[default]
    Idle,
    /// The room, the bootstrap and the parent are checked. Passed -> `Validated`. Failed -> `Idle`.
    Validating { run: RunId, validation: Validation },
    /// The validated bootstrap is still wanted -> `Starting`, in the same step. Otherwise -> `Idle`.
    Validated { bootstrap: Arc<Bootstrap> },
    /// The child gets its configuration. The child has all that the parent has -> `HandingOver`.
    /// The child refuses an update, or `--restart-timeout` passes -> the child is killed.
    Starting { child: Envoy, cause: RestartCause, missing: Option<String>, compare: Polling },
    /// The child may take over. The child is live, or has told the parent to end -> `Detaching`.
    /// With `abort`, the child is killed, but only before it serves or after its parent has died.
    HandingOver { child: Envoy, polling: Polling, abort: Option<(Termination, Moment)> },
    /// The child serves, but would abort without its parent. The child has told the parent to
    /// end, which is its last message -> `Draining`.
    Detaching { parent: Envoy, polling: Polling },
    /// The parent has no connection left, or its [`Drain`] is over -> the parent ends -> `Idle`.
    Draining { parent: Envoy, since: Moment },
    /// The child died while `HandingOver`, and may have told the parent to drain first.
    /// The parent stops listening -> `Draining`, and a cold start. Otherwise -> `Idle`.
    Failed { polling: Polling },
}

/// What a hot restart is being validated for.
#[derive(Serialize, Deserialize)]
pub struct Validation {
    pub bootstrap: Arc<Bootstrap>,
    pub cause: RestartCause,
    #[serde(with = "As::<Option<SavedToken>>")]
    pub token: Option<Token>,
}

/// A check that is repeated, less often the longer nothing happens.
#[derive(Serialize, Deserialize)]
pub struct Polling {
    since: Moment,
    poll: Poll,
}

impl Polling {
    fn new(now: Moment) -> Self {
        Self { since: now, poll: Poll::at(now + WORKERS_START) }
    }

    fn observe(&mut self, cx: &mut Context, parent: &Envoy) {
        if self.poll.start(cx) {
            parent.command(cx, EnvoyCommand::ObserveHandover);
        }
    }
}

impl Restart {
    /// Whether no validation is under way, and no other Envoy runs beside the serving one.
    pub fn can_begin(&self) -> bool {
        matches!(self, Self::Idle | Self::Failed { .. })
    }

    /// Asks whether `parent`, which has run for `age`, can be replaced.
    pub fn validate(
        &mut self,
        cx: &mut Context,
        parent: RunningEnvoy,
        age: Duration,
        validation: Validation,
    ) {
        let run = cx.next_run();
        let bootstrap = validation.bootstrap.clone();
        cx.act(Action::Validate { run, parent, bootstrap, age, cause: validation.cause });
        *self = Self::Validating { run, validation };
    }

    /// Returns what was validated, or `None` for the result of another run.
    pub fn on_validated(&mut self, done: RunId, has_passed: bool) -> Option<Validation> {
        match std::mem::take(self) {
            Self::Validating { run, validation } if run == done => {
                if has_passed {
                    *self = Self::Validated { bootstrap: validation.bootstrap.clone() };
                }
                Some(validation)
            }
            other => {
                *self = other;
                None
            }
        }
    }

    /// Returns the bootstrap that has just passed its validation, and goes back to `Idle`.
    pub fn take_validated(&mut self) -> Option<Arc<Bootstrap>> {
        let Self::Validated { bootstrap } = self else { return None };
        let bootstrap = bootstrap.clone();
        *self = Self::Idle;
        Some(bootstrap)
    }

    /// `child` has been started.
    pub fn begin(&mut self, cx: &mut Context, child: Envoy, cause: RestartCause) {
        cx.report(Notice::RestartBegun { child: child.id(), cause: cause.text() });
        *self = Self::starting(child, cause);
    }

    fn starting(child: Envoy, cause: RestartCause) -> Self {
        let compare = Polling { since: child.started(), poll: Poll::default() };
        Self::Starting { child, cause, missing: Some("an answer from Consul".into()), compare }
    }

    /// Asks for what the handover needs next, and enforces its time limits.
    pub fn reconcile(&mut self, cx: &mut Context, serving: Option<&Envoy>) {
        match self {
            Self::Idle | Self::Validating { .. } | Self::Validated { .. } => {}
            Self::Starting { child, cause, missing, compare } => {
                if let Some(reason) = Self::fault(cx, child, *cause) {
                    child.terminate(cx, reason);
                } else if cx.due(child.started() + cx.settings.restart_timeout) {
                    child.terminate(cx, Termination::RestartTimeout { missing: missing.clone() });
                } else if let Some(parent) = serving
                    && compare.poll.start(cx)
                {
                    let child = child.running();
                    let parent = parent.running();
                    let cause = *cause;
                    cx.act(Action::Compare { child, parent, cause });
                }
            }
            Self::HandingOver { child, polling, abort } => {
                child.poll(cx);
                if let Some(parent) = serving {
                    polling.observe(cx, parent);
                } else if cx.due(polling.since + WITHOUT_PARENT) {
                    // The child's workers run, but its main thread waits for ever for a reply.
                    child.terminate(cx, Termination::LostParent);
                }
                if abort.is_none() && cx.due(child.started() + cx.settings.restart_timeout) {
                    *abort = Some((Termination::RestartTimeout { missing: None }, cx.now));
                }
                if abort.as_mut().is_some_and(|(_, next)| cx.every(next, KILL_RETRY)) {
                    child.command(cx, EnvoyCommand::KillUnlessServing);
                }
            }
            Self::Detaching { parent, polling } => {
                polling.observe(cx, parent);
                if serving.is_none()
                    || cx.due(polling.since + cx.settings.drain_timeout.max(LAST_ORDER))
                {
                    self.drain_parent(cx);
                }
            }
            Self::Draining { parent, since } => parent.end_if_drained(cx, *since),
            Self::Failed { polling } => {
                let is_pending = |parent: &&Envoy| {
                    parent.liveness() != Liveness::Responsive || cx.now < polling.since + LAST_ORDER
                };
                match serving.filter(is_pending) {
                    Some(parent) => polling.observe(cx, parent),
                    None => *self = Self::Idle,
                }
            }
        }
    }

    /// Why `child` can never take over, if its configuration shows that.
    fn fault(cx: &Context, child: &Envoy, cause: RestartCause) -> Option<Termination> {
        let unknown = child.unknown_parts(cx).next().filter(|_| cause.is_optional());
        let nack = child.session().nacks().values().next().cloned().map(Termination::Nack);
        nack.or(unknown.map(|what| Termination::Unknown(what.into())))
    }

    /// The child has accepted an update, which may have been the last that it needed.
    pub fn on_ack(&mut self, now: Moment, from: EnvoyId) {
        if let Self::Starting { child, compare, .. } = self
            && child.id() == from
        {
            compare.since = now;
            compare.poll.schedule(now);
        }
    }

    pub fn on_compared(
        &mut self,
        cx: &mut Context,
        id: EnvoyId,
        missing: Option<String>,
        parent: Option<&mut Envoy>,
    ) {
        *self = match std::mem::take(self) {
            Self::Starting { mut child, cause, mut compare, .. } if child.id() == id => {
                let fault = Self::fault(cx, &child, cause);
                if missing.is_none() && fault.is_none() && child.termination().is_none() {
                    cx.act(Action::AllowHandover(id));
                    if let Some(parent) = parent {
                        let is_spared =
                            cause.is_optional() && cx.settings.rotation == Rotation::Auto;
                        *parent.drain_mut() = Drain::new(is_spared);
                    }
                    let unknown: Vec<&str> = child.unknown_parts(cx).collect();
                    if !unknown.is_empty() {
                        cx.report(Notice::NotCompared { child: id, parts: unknown.join(", ") });
                    }
                    child.expect_live(cx.now);
                    Self::HandingOver { child, polling: Polling::new(cx.now), abort: None }
                } else {
                    // An answer from DNS, or room, can come with no ACK to prompt a comparison.
                    compare.poll.finish_and_slow_down(cx.now, compare.since);
                    Self::Starting { child, cause, missing, compare }
                }
            }
            other => other,
        };
    }

    /// The child serves, so it takes the place of the serving Envoy.
    pub fn on_child_live(&mut self, cx: &mut Context, serving: &mut Option<Envoy>) {
        *self = match std::mem::take(self) {
            Self::HandingOver { mut child, .. } if child.termination().is_none() => {
                child.become_live(cx.now, serving.as_ref());
                let id = child.id();
                match serving.replace(child) {
                    Some(parent) => {
                        cx.report(Notice::TookOver { child: id, parent: parent.id() });
                        Self::Detaching { parent, polling: Polling::new(cx.now) }
                    }
                    None => Self::Idle,
                }
            }
            other => other,
        };
    }

    pub fn on_parent_observed(
        &mut self,
        cx: &mut Context,
        serving: &mut Option<Envoy>,
        seen: ParentObservation,
    ) {
        let (Self::HandingOver { polling, .. }
        | Self::Detaching { polling, .. }
        | Self::Failed { polling }) = self
        else {
            return;
        };
        polling.poll.finish_and_slow_down(cx.now, polling.since);
        let waited = cx.now - polling.since;
        let told_to_end = seen.terminate_pending == Some(true);
        match self {
            // Whatever its admin port says, a child that has got this far is serving.
            Self::HandingOver { .. } if told_to_end => self.on_child_live(cx, serving),
            Self::Detaching { parent, .. } => {
                let unseen = seen.terminate_pending.is_none()
                    && waited >= DETACH_UNSEEN
                    && parent.liveness() == Liveness::Responsive;
                if told_to_end || unseen {
                    self.drain_parent(cx);
                }
            }
            Self::Failed { .. } if seen.stopped_listening => {
                if let Some(parent) = serving.take() {
                    cx.report(Notice::ChildDiedAfterHandover(parent.id()));
                    *self = Self::Draining { parent, since: cx.now };
                }
            }
            _ => {}
        }
    }

    fn drain_parent(&mut self, cx: &mut Context) {
        if let Self::Detaching { parent, polling } = std::mem::take(self) {
            *self = Self::Draining { parent, since: polling.since };
            self.reconcile(cx, None);
        }
    }

    /// Ends the child, if there is one and that costs no request.
    pub fn abort(&mut self, cx: &mut Context, reason: Termination) {
        match self {
            Self::Starting { child, .. } => child.terminate(cx, reason),
            Self::HandingOver { abort, polling, .. } => {
                if matches!(reason, Termination::LostParent) {
                    *polling = Polling::new(cx.now);
                }
                abort.get_or_insert((reason, cx.now));
            }
            _ => {}
        }
    }

    /// The Envoy beside the serving one has exited. Returns that Envoy, and why the keeper ended it.
    pub fn on_exit(&mut self, now: Moment) -> Option<(Envoy, Option<Termination>)> {
        let (envoy, aborted) = match std::mem::take(self) {
            Self::HandingOver { child, abort, .. } => {
                *self = Self::Failed { polling: Polling::new(now) };
                (child, abort.map(|(reason, _)| reason))
            }
            Self::Starting { child: envoy, .. }
            | Self::Detaching { parent: envoy, .. }
            | Self::Draining { parent: envoy, .. } => (envoy, None),
            other => {
                *self = other;
                return None;
            }
        };
        let reason = envoy.termination().cloned().or(aborted);
        Some((envoy, reason))
    }

    /// Whether a child may have told the serving Envoy to drain.
    pub fn may_have_drained_parent(&self) -> bool {
        matches!(self, Self::HandingOver { .. } | Self::Failed { .. })
    }

    pub fn child(&self) -> Option<&Envoy> {
        match self {
            Self::Starting { child, .. } | Self::HandingOver { child, .. } => Some(child),
            _ => None,
        }
    }

    /// The Envoy that has been replaced.
    pub fn replaced(&self) -> Option<&Envoy> {
        match self {
            Self::Detaching { parent, .. } | Self::Draining { parent, .. } => Some(parent),
            _ => None,
        }
    }

    /// Notes whether a restart that is really needed waits for the replaced Envoy.
    pub fn set_awaited(&mut self, now: Moment, is_awaited: bool) {
        if let Self::Detaching { parent, .. } | Self::Draining { parent, .. } = self {
            parent.drain_mut().set_awaited(now, is_awaited);
        }
    }

    pub fn envoy_mut(&mut self) -> Option<&mut Envoy> {
        match self {
            Self::Starting { child: envoy, .. }
            | Self::HandingOver { child: envoy, .. }
            | Self::Detaching { parent: envoy, .. }
            | Self::Draining { parent: envoy, .. } => Some(envoy),
            _ => None,
        }
    }
}
