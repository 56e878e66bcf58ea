//! Whether the serving Envoy should be hot-restarted, what stands in the way, and when to try.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::backoff::{Backoff, Failure};
use super::bootstrap::Desired;
use super::context::Context;
use super::envoy::Envoy;
use super::liveness::Liveness;
use super::settings::Rotation;
use super::termination::Termination;
use crate::envoy::{RestartCause, RestartError};
use crate::ids::EnvoyId;
use crate::notice::Notice;
use crate::policy::LONGEST_RESTART_PAUSE;
use crate::time::Moment;

/// A parent sends a lost reply again after a second, and the next child must not get that reply.
const AFTER_FAILED_CHILD: Duration = Duration::from_millis(1500);

/// What earlier hot restarts and signals mean for the next one.
#[derive(Default, Serialize, Deserialize)]
pub struct RestartSchedule {
    /// A cause for a restart that neither the bootstrap nor the token shows, such as SIGHUP. The
    /// cause applies to every Envoy with this ID or a lower one.
    forced: Option<(EnvoyId, RestartCause)>,
    /// An Envoy that cannot be hot-restarted, and why.
    unsupported: Option<(EnvoyId, String)>,
    backoff: Backoff<RestartError>,
    /// No child starts before this moment, whatever has changed.
    not_before: Option<Moment>,
}

impl RestartSchedule {
    /// Why `serving` should be replaced. The cause is derived, so restarts that wait merge into one.
    pub fn cause(&self, cx: &Context, serving: &Envoy, desired: &Desired) -> Option<RestartCause> {
        let has_old_token =
            cx.settings.rotation != Rotation::InPlace && serving.token() != desired.token;
        let may_restart = || serving.in_place_because(cx, desired.token).is_none();
        match self.forced_cause(serving) {
            _ if !serving.is_live() => None,
            Some(RestartCause::Signal) => Some(RestartCause::Signal),
            _ if serving.bootstrap() != desired.bootstrap => Some(RestartCause::Bootstrap),
            _ if serving.has_stuck_worker() => Some(RestartCause::StuckWorker),
            _ if has_old_token && desired.bootstrap.repeats_token => {
                Some(RestartCause::TemplateToken)
            }
            Some(cause) => Some(cause),
            None if !has_old_token || !may_restart() => None,
            None if cx.settings.rotation == Rotation::Auto => Some(RestartCause::TokenIfFree),
            None => Some(RestartCause::Token),
        }
    }

    fn forced_cause(&self, serving: &Envoy) -> Option<RestartCause> {
        let (last, cause) = self.forced?;
        (serving.id() <= last).then_some(cause)
    }

    /// Why `serving` cannot be hot-restarted at all.
    pub fn no_hot_restart<'a>(
        &'a self,
        cx: &'a Context,
        serving: Option<&Envoy>,
    ) -> Option<&'a String> {
        let own = self.unsupported.as_ref().filter(|(id, _)| Some(*id) == serving.map(Envoy::id));
        cx.settings.no_hot_restart.as_ref().or(own.map(|(_, cause)| cause))
    }

    /// Why a restart for `cause` cannot begin. `draining` is the Envoy that the last one replaced.
    pub fn obstacle(
        &self,
        cx: &Context,
        serving: &Envoy,
        draining: Option<&Envoy>,
        desired: &Desired,
        cause: RestartCause,
    ) -> Option<String> {
        let session = serving.session();
        // What Consul says of one proxy tells nothing about another.
        let same_proxy = serving.bootstrap().proxy == desired.bootstrap.proxy;

        if let Some(cause) = self.no_hot_restart(cx, Some(serving)) {
            Some(cause.clone())
        } else if let Some(parent) = draining {
            Some(format!("{} is still draining", parent.id()))
        } else if serving.listeners().are_drained() && cause != RestartCause::Signal {
            Some(
                "a new Envoy would undo the drain of Envoy's listeners; send SIGHUP if you want that".into(),
            )
        } else if let Some(what) = serving.unknown_parts(cx).next().filter(|_| cause.is_optional())
        {
            Some(format!("a new Envoy may lack what {what} holds; send SIGHUP to restart anyway"))
        } else if serving.liveness() != Liveness::Responsive {
            Some("Envoy is busy".into())
        } else if same_proxy && !session.is_established() {
            Some("Consul does not answer".into())
        } else if cause.is_optional() && serving.has_unseen_resources() {
            Some("Consul has yet to send Envoy's configuration again".into())
        } else if serving.bootstrap() == desired.bootstrap && !session.nacks().is_empty() {
            Some("a new Envoy would lack what this one refused; mend that first".into())
        } else {
            None
        }
    }

    /// Whether the pause after the last failure is over.
    pub fn is_due(&self, cx: &mut Context) -> bool {
        self.backoff.is_due(cx) && self.not_before.is_none_or(|at| cx.due(at))
    }

    /// SIGHUP asks for every Envoy up to `newest` to be replaced.
    pub fn on_signal(&mut self, newest: EnvoyId) {
        self.forced = Some((newest, RestartCause::Signal));
        self.retry_now();
    }

    pub fn on_unsupported(&mut self, serving: EnvoyId, cause: String) {
        self.unsupported = Some((serving, cause));
    }

    pub fn on_failed(&mut self, cx: &mut Context, error: RestartError) {
        let first = cx.settings.retry_backoff;
        let usual = cx.settings.retry_max_backoff;
        let (first, longest) = match error {
            // These two errors are found without starting an Envoy, so another try is cheap.
            RestartError::NoRoom(_) | RestartError::WouldLose(_) => (first, usual),
            _ => (first.max(AFTER_FAILED_CHILD), usual.max(LONGEST_RESTART_PAUSE)),
        };
        let failure = self.backoff.fail_within(cx, error.clone(), first, longest);
        cx.report(Notice::RestartFailed { error, repeated: failure == Failure::Repeated });
    }

    /// `child` has ended without taking over, so `serving` has lost its admin port.
    pub fn on_child_failed(
        &mut self,
        cx: &mut Context,
        serving: Option<&Envoy>,
        child: &Envoy,
        message: &str,
    ) {
        let stream = child.session().error().map(|error| format!(" ({error})")).unwrap_or_default();
        self.on_failed(cx, RestartError::Child(format!("{message}{stream}")));
        if let Some(Termination::Nack(_)) = child.termination() {
            // The next child would refuse the same update, unless something changes.
            self.backoff.delay_until(cx.now + LONGEST_RESTART_PAUSE / 2);
        }
        self.not_before = Some(cx.now + AFTER_FAILED_CHILD);
        let cause = serving.and_then(|serving| self.forced_cause(serving));
        self.forced = Some((child.id(), cause.unwrap_or(RestartCause::LostAdmin)));
    }

    /// Allows one attempt now, because something has changed.
    pub fn retry_now(&mut self) {
        self.backoff.retry_now();
    }

    /// Forgets the failures, because a restart has succeeded or none is wanted.
    pub fn reset(&mut self) {
        self.backoff.reset();
    }

    pub fn error(&self) -> Option<&RestartError> {
        self.backoff.error()
    }
}
