//! The schedules on which failed work is tried again, and on which Envoy is polled.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::action::Action;
use super::context::Context;
use crate::ids::RunId;
use crate::time::Moment;

/// One activity's place on the retry schedule, and the error that put it there.
#[derive(Debug, Serialize, Deserialize)]
pub struct Backoff<E> {
    failures: u32,
    not_before: Option<Moment>,
    error: Option<E>,
}

/// Whether a failure differs from the one before it. Only a new failure is worth a warning.
#[derive(PartialEq)]
pub enum Failure {
    New,
    Repeated,
}

impl<E> Default for Backoff<E> {
    fn default() -> Self {
        Self { failures: 0, not_before: None, error: None }
    }
}

impl<E: PartialEq> Backoff<E> {
    /// Counts a failure, and pauses as `--retry-backoff` and `--retry-max-backoff` say.
    pub fn fail(&mut self, cx: &mut Context, error: E) -> Failure {
        let first = cx.settings.retry_backoff;
        let longest = cx.settings.retry_max_backoff;
        self.fail_within(cx, error, first, longest)
    }

    /// Doubles the pause up to `longest`, and takes off up to half, so that keepers spread out.
    pub fn fail_within(
        &mut self,
        cx: &mut Context,
        error: E,
        first: Duration,
        longest: Duration,
    ) -> Failure {
        let doubled = first.saturating_mul(1 << self.failures.min(31));
        self.not_before = Some(cx.now + doubled.min(longest).mul_f64(1.0 - cx.random() / 2.0));
        self.failures = self.failures.saturating_add(1);
        let repeated = self.error.as_ref() == Some(&error);
        self.error = Some(error);
        if repeated { Failure::Repeated } else { Failure::New }
    }

    pub fn error(&self) -> Option<&E> {
        self.error.as_ref()
    }

    pub fn is_due(&self, cx: &mut Context) -> bool {
        self.not_before.is_none_or(|at| cx.due(at))
    }

    /// Allows one attempt now, because something has changed.
    pub fn retry_now(&mut self) {
        self.not_before = None;
    }

    pub fn delay_until(&mut self, at: Moment) {
        self.not_before = self.not_before.max(Some(at));
    }

    pub fn reset(&mut self) {
        *self = Self::default();
    }
}

/// A request of which one at most is in flight. `T` is remembered until the result comes.
#[derive(Serialize, Deserialize)]
pub struct Request<T, E> {
    running: Option<(RunId, T)>,
    pub backoff: Backoff<E>,
}

impl<T, E> Default for Request<T, E> {
    fn default() -> Self {
        Self { running: None, backoff: Backoff::default() }
    }
}

impl<T, E: PartialEq> Request<T, E> {
    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub fn running(&self) -> Option<&T> {
        self.running.as_ref().map(|(_, about)| about)
    }

    pub fn is_due(&self, cx: &mut Context) -> bool {
        !self.is_running() && self.backoff.is_due(cx)
    }

    pub fn start(&mut self, cx: &mut Context, about: T) -> RunId {
        let run = cx.next_run();
        self.running = Some((run, about));
        run
    }

    /// Returns `None` for the result of a run that was cancelled.
    pub fn finish(&mut self, run: RunId) -> Option<T> {
        self.running.take_if(|(running, _)| *running == run).map(|(_, about)| about)
    }

    pub fn cancel(&mut self, cx: &mut Context) {
        if let Some((run, _)) = self.running.take() {
            cx.act(Action::Cancel(run));
        }
    }
}

/// A question to an Envoy that is asked again and again, but never twice at once.
#[derive(Default, Serialize, Deserialize)]
pub struct Poll {
    next: Option<Moment>,
    running: bool,
}

impl Poll {
    pub fn at(next: Moment) -> Self {
        Self { next: Some(next), running: false }
    }

    /// Schedules the question for `at`, unless it is due sooner.
    pub fn schedule(&mut self, at: Moment) {
        self.next = Some(self.next.map_or(at, |next| next.min(at)));
    }

    /// Whether to ask now. If so, the question counts as asked.
    pub fn start(&mut self, cx: &mut Context) -> bool {
        let due = !self.running && self.next.is_some_and(|at| cx.due(at));
        if due {
            *self = Self { next: None, running: true };
        }
        due
    }

    pub fn finish(&mut self, next: Option<Moment>) {
        self.running = false;
        if let Some(next) = next {
            self.schedule(next);
        }
    }

    /// Finishes, and asks again after a pause that grows with the time `since` anything happened.
    pub fn finish_and_slow_down(&mut self, now: Moment, since: Moment) {
        const QUICKEST: Duration = Duration::from_millis(2);
        const SLOWEST: Duration = Duration::from_secs(1);
        self.finish(Some(now + ((now - since) / 2).clamp(QUICKEST, SLOWEST)));
    }
}

/// A fault that lasts. The cause can change meanwhile, and `since` stays.
#[derive(Serialize, Deserialize)]
pub struct Ongoing<T = String> {
    pub since: Moment,
    pub last_seen: Moment,
    pub cause: T,
}

impl<T> Ongoing<T> {
    /// Notes that the fault in `slot` goes on, begins, or with no `cause` is over.
    pub fn update(slot: &mut Option<Self>, now: Moment, cause: Option<T>) {
        let since = slot.as_ref().map_or(now, |fault| fault.since);
        *slot = cause.map(|cause| Self { since, last_seen: now, cause });
    }
}
