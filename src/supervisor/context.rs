//! What every part of the machine shares: the time, the retry schedule and the way out.

use std::time::{Duration, Instant};

use super::protocol::{Action, Level};
use super::settings::Settings;
use crate::http::metrics::Count;

pub struct Context {
    pub now: Instant,
    pub settings: Settings,
    pub rng: fastrand::Rng,
    pub actions: Vec<Action>,
    pub deadline: Option<Instant>,
}

impl Context {
    /// Whether `at` has come. If not, the machine is woken then, so no timer can be forgotten.
    pub fn due(&mut self, at: Instant) -> bool {
        if at > self.now {
            self.deadline = Some(self.deadline.map_or(at, |deadline| deadline.min(at)));
        }
        at <= self.now
    }

    /// Whether `next` has come, in which case it moves on by `period`.
    pub fn every(&mut self, next: &mut Instant, period: Duration) -> bool {
        let due = self.due(*next);
        if due {
            *next = self.now + period;
            self.due(*next);
        }
        due
    }

    pub fn act(&mut self, action: Action) {
        self.actions.push(action);
    }

    pub fn count(&mut self, count: Count) {
        self.act(Action::Count(count));
    }

    pub fn info(&mut self, text: String) {
        self.act(Action::Note(Level::Info, text));
    }

    pub fn warn(&mut self, text: String) {
        self.act(Action::Note(Level::Warn, text));
    }
}

/// One activity's place on the retry schedule.
#[derive(Debug, Default, Clone)]
pub struct Backoff {
    pub failures: u32,
    not_before: Option<Instant>,
    /// Why it last failed.
    pub cause: Option<String>,
}

impl Backoff {
    /// Doubles the pause up to the cap, and takes off up to half, so that keepers spread out.
    /// Tells whether `cause` is news.
    pub fn fail(&mut self, cx: &mut Context, cause: impl ToString) -> bool {
        let doubled = cx.settings.retry_backoff.saturating_mul(1 << self.failures.min(31));
        let pause = doubled.min(cx.settings.retry_max_backoff).mul_f64(1.0 - cx.rng.f64() / 2.0);
        self.failures = self.failures.saturating_add(1);
        self.not_before = Some(cx.now + pause);
        let cause = Some(cause.to_string());
        std::mem::replace(&mut self.cause, cause) != self.cause
    }

    /// Fails, and warns once for each new cause rather than for each attempt.
    pub fn fail_aloud(&mut self, cx: &mut Context, what: &str, cause: &str) {
        if self.fail(cx, cause) {
            cx.warn(format!("{what}: {cause}"));
        }
    }

    pub fn due(&self, cx: &mut Context) -> bool {
        self.not_before.is_none_or(|at| cx.due(at))
    }

    /// Allows one attempt now, because something has changed.
    pub fn retry_now(&mut self) {
        self.not_before = None;
    }

    pub fn delay_until(&mut self, at: Instant) {
        self.not_before = self.not_before.max(Some(at));
    }

    pub fn reset(&mut self) {
        *self = Self::default();
    }
}
