//! What every part of the supervisor shares during one step.

use std::time::{Duration, Instant};

use super::action::Action;
use super::settings::Settings;
use crate::model::ids::RunId;
use crate::model::notice::Notice;

/// The time and the settings, and what the step has asked for so far.
pub struct Context {
    pub now: Instant,
    pub settings: Settings,
    rng: fastrand::Rng,
    actions: Vec<Action>,
    deadline: Option<Instant>,
    runs: u64,
}

impl Context {
    pub fn new(settings: Settings, now: Instant, seed: u64) -> Self {
        let rng = fastrand::Rng::with_seed(seed);
        Self { now, settings, rng, actions: Vec::new(), deadline: Some(now), runs: 0 }
    }

    pub fn begin_step(&mut self, now: Instant) {
        self.now = now;
        self.deadline = None;
    }

    pub fn end_step(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Whether `at` has come. If not, the supervisor is woken then, so no timer can be forgotten.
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

    /// A number from 0 to 1.
    pub fn random(&mut self) -> f64 {
        self.rng.f64()
    }

    pub fn next_run(&mut self) -> RunId {
        self.runs += 1;
        RunId(self.runs)
    }

    pub fn act(&mut self, action: Action) {
        self.actions.push(action);
    }

    pub fn report(&mut self, notice: Notice) {
        self.act(Action::Report(notice));
    }
}
