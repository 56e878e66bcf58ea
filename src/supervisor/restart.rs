//! The handover of a hot restart, from the serving Envoy (the parent) to a new one (the child).
//!
//! A child cannot take over until the keeper allows it. Before that it can be killed at any
//! moment, and the parent loses nothing but its admin port.

mod v1;

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::action::Action;
use super::backoff::Poll;
use super::context::Context;
use super::envoy::{Envoy, Termination, WORKERS_START};
use super::liveness::Liveness;
use crate::model::bootstrap::Bootstrap;
use crate::model::envoy::{EnvoyCommand, ParentObservation, RestartCause};
use crate::model::ids::{EnvoyId, RunId};
use crate::model::notice::Notice;
use crate::model::time::Moment;
use crate::model::token::Token;

/// How long a child takes to detach at most, where nothing shows that it has.
const DETACH_UNSEEN: Duration = Duration::from_secs(2);
/// How long the order of a child that died may take to reach a parent that answers pings.
const LAST_ORDER: Duration = Duration::from_secs(15);
/// How long a child may take to say that it is live, once its parent has died.
const WITHOUT_PARENT: Duration = Duration::from_secs(5);
const KILL_RETRY: Duration = Duration::from_secs(1);

/// What goes on beside the serving Envoy. A child that exits leads to `Failed` or `Idle`.
#[derive(Default, Serialize, Deserialize)]
pub enum Restart {
    /// A restart is wanted and due -> `Validating`.
    #[default]
    Idle,
    /// The room, the bootstrap and the parent are checked. Passed -> `Validated`. Failed -> `Idle`.
    Validating { run: RunId, bootstrap: Arc<Bootstrap>, cause: RestartCause, token: Option<Token> },
    /// That bootstrap is still wanted -> `Starting`, in the same step. Otherwise -> `Idle`.
    Validated { bootstrap: Arc<Bootstrap> },
    /// The child gets its configuration. It has all that the parent has -> `TakingOver`.
    /// It refuses an update, or `--restart-timeout` passes -> it is killed.
    Starting { child: Envoy, cause: RestartCause, lacks: Option<String>, compare: Watch },
    /// The child may take over. It is live, or has told the parent to end -> `Detaching`.
    /// If it has to go, it is killed only while it has not begun to serve, or once its parent is dead.
    TakingOver { child: Envoy, watch: Watch, abort: Option<(Termination, Moment)> },
    /// The child serves, but would abort without its parent. It has told the parent to end, which
    /// is its last message -> `Draining`.
    Detaching { parent: Envoy, watch: Watch },
    /// The parent has no connection left, or `--drain-timeout` passes -> it is ended -> `Idle`.
    Draining { parent: Envoy, since: Moment },
    /// The child died while `TakingOver`, and may have told the parent to drain first.
    /// The parent stops listening -> `Draining`, and a cold start. Otherwise -> `Idle`.
    Failed { watch: Watch },
}

/// Repeated looks, which come less often the longer nothing happens.
#[derive(Serialize, Deserialize)]
pub struct Watch {
    since: Moment,
    poll: Poll,
}

impl Watch {
    fn new(now: Moment) -> Self {
        Self { since: now, poll: Poll::at(now + WORKERS_START) }
    }

    fn look(&mut self, cx: &mut Context, parent: &Envoy) {
        if self.poll.start(cx) {
            parent.command(cx, EnvoyCommand::ObserveHandover);
        }
    }
}

impl Restart {
    pub fn starting(child: Envoy, cause: RestartCause) -> Self {
        let compare = Watch { since: child.started(), poll: Poll::default() };
        Self::Starting { child, cause, lacks: Some("an answer from Consul".into()), compare }
    }

    /// Asks for what the handover needs next, and enforces its time limits.
    pub fn reconcile(&mut self, cx: &mut Context, serving: Option<&Envoy>) {
        match self {
            Self::Idle | Self::Validating { .. } | Self::Validated { .. } => {}
            Self::Starting { child, cause, lacks, compare } => {
                if let Some(reason) = Self::fault(cx, child, *cause) {
                    child.terminate(cx, reason);
                } else if cx.due(child.started() + cx.settings.restart_timeout) {
                    child.terminate(cx, Termination::RestartTimeout { lacks: lacks.clone() });
                } else if let Some(parent) = serving
                    && compare.poll.start(cx)
                {
                    let (child, parent, cause) = (child.running(), parent.running(), *cause);
                    cx.act(Action::Compare { child, parent, cause });
                }
            }
            Self::TakingOver { child, watch, abort } => {
                child.poll(cx);
                if let Some(parent) = serving {
                    watch.look(cx, parent);
                } else if cx.due(watch.since + WITHOUT_PARENT) {
                    // Its workers run, but its main thread waits for ever for the parent's reply.
                    child.terminate(cx, Termination::LostParent);
                }
                if abort.is_none() && cx.due(child.started() + cx.settings.restart_timeout) {
                    *abort = Some((Termination::RestartTimeout { lacks: None }, cx.now));
                }
                if abort.as_mut().is_some_and(|(_, next)| cx.every(next, KILL_RETRY)) {
                    child.command(cx, EnvoyCommand::KillUnlessServing);
                }
            }
            Self::Detaching { parent, watch } => {
                watch.look(cx, parent);
                if serving.is_none()
                    || cx.due(watch.since + cx.settings.drain_timeout.max(LAST_ORDER))
                {
                    self.drain_parent(cx);
                }
            }
            Self::Draining { parent, since } => {
                if cx.due(*since + cx.settings.drain_timeout) {
                    parent.terminate(cx, Termination::DrainTimeout);
                } else if parent.is_drained(cx) {
                    parent.terminate(cx, Termination::Drained);
                }
            }
            Self::Failed { watch } => {
                let is_pending = |parent: &&Envoy| {
                    parent.liveness() != Liveness::Responsive || cx.now < watch.since + LAST_ORDER
                };
                match serving.filter(is_pending) {
                    Some(parent) => watch.look(cx, parent),
                    None => *self = Self::Idle,
                }
            }
        }
    }

    /// Why `child` can never take over, if its configuration shows that.
    fn fault(cx: &Context, child: &Envoy, cause: RestartCause) -> Option<Termination> {
        let unknown = child.unknown(cx).next().filter(|_| cause.is_optional());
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

    pub fn on_compared(&mut self, cx: &mut Context, id: EnvoyId, lacks: Option<String>) {
        *self = match std::mem::take(self) {
            Self::Starting { mut child, cause, mut compare, .. } if child.id() == id => {
                let fault = Self::fault(cx, &child, cause);
                if lacks.is_none() && fault.is_none() && child.termination().is_none() {
                    cx.act(Action::AllowHandover(id));
                    let unknown: Vec<&str> = child.unknown(cx).collect();
                    if !unknown.is_empty() {
                        cx.report(Notice::NotCompared { child: id, parts: unknown.join(", ") });
                    }
                    child.expect_live(cx.now);
                    Self::TakingOver { child, watch: Watch::new(cx.now), abort: None }
                } else {
                    // An answer from DNS, or room, can come with no ACK to prompt a comparison.
                    compare.poll.finish_and_slow_down(cx.now, compare.since);
                    Self::Starting { child, cause, lacks, compare }
                }
            }
            other => other,
        };
    }

    /// The child serves. It becomes the serving Envoy, and that one its parent.
    pub fn on_child_live(&mut self, cx: &mut Context, serving: &mut Option<Envoy>) {
        *self = match std::mem::take(self) {
            Self::TakingOver { mut child, .. } if child.termination().is_none() => {
                child.become_live(cx.now, serving.as_mut());
                let id = child.id();
                match serving.replace(child) {
                    Some(parent) => {
                        cx.report(Notice::TookOver { child: id, parent: parent.id() });
                        Self::Detaching { parent, watch: Watch::new(cx.now) }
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
        let (Self::TakingOver { watch, .. }
        | Self::Detaching { watch, .. }
        | Self::Failed { watch }) = self
        else {
            return;
        };
        watch.poll.finish_and_slow_down(cx.now, watch.since);
        let waited = cx.now - watch.since;
        let told_to_end = seen.terminate_pending == Some(true);
        match self {
            // Whatever its admin port says, a child that has got this far is serving.
            Self::TakingOver { .. } if told_to_end => self.on_child_live(cx, serving),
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
        if let Self::Detaching { parent, watch } = std::mem::take(self) {
            *self = Self::Draining { parent, since: watch.since };
            self.reconcile(cx, None);
        }
    }

    /// Ends the child, if there is one and that costs no request.
    pub fn abort(&mut self, cx: &mut Context, reason: Termination) {
        match self {
            Self::Starting { child, .. } => child.terminate(cx, reason),
            Self::TakingOver { abort, watch, .. } => {
                if matches!(reason, Termination::LostParent) {
                    *watch = Watch::new(cx.now);
                }
                abort.get_or_insert((reason, cx.now));
            }
            _ => {}
        }
    }

    /// The Envoy beside the serving one has exited. Returns it, and why the keeper ended it.
    pub fn on_exit(&mut self, now: Moment) -> Option<(Envoy, Option<Termination>)> {
        let (envoy, aborted) = match std::mem::take(self) {
            Self::TakingOver { child, abort, .. } => {
                *self = Self::Failed { watch: Watch::new(now) };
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
        matches!(self, Self::TakingOver { .. } | Self::Failed { .. })
    }

    pub fn child(&self) -> Option<&Envoy> {
        match self {
            Self::Starting { child, .. } | Self::TakingOver { child, .. } => Some(child),
            _ => None,
        }
    }

    /// The Envoy that has been replaced.
    pub fn parent(&self) -> Option<&Envoy> {
        match self {
            Self::Detaching { parent, .. } | Self::Draining { parent, .. } => Some(parent),
            _ => None,
        }
    }

    pub fn envoy_mut(&mut self) -> Option<&mut Envoy> {
        match self {
            Self::Starting { child: envoy, .. }
            | Self::TakingOver { child: envoy, .. }
            | Self::Detaching { parent: envoy, .. }
            | Self::Draining { parent: envoy, .. } => Some(envoy),
            _ => None,
        }
    }
}
