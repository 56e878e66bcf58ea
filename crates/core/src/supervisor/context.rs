//! What every part of the supervisor shares during one step.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::action::Action;
use super::event::Event;
use super::settings::Settings;
use crate::envoy::EnvoyEvent;
use crate::ids::RunId;
use crate::notice::Notice;
use crate::time::Moment;

/// The time and the settings, and what the step has asked for so far.
#[derive(Serialize, Deserialize)]
pub struct Context {
    pub now: Moment,
    #[serde(skip)]
    pub settings: Settings,
    seed: u64,
    #[serde(skip)]
    actions: Vec<Action>,
    /// The actions that are not known to be done, oldest first.
    awaited: Vec<Action>,
    deadline: Option<Moment>,
    runs: u64,
}

impl Context {
    pub fn new(settings: Settings, now: Moment, seed: u64) -> Self {
        Self {
            now,
            settings,
            seed,
            actions: Vec::new(),
            awaited: Vec::new(),
            deadline: Some(now),
            runs: 0,
        }
    }

    pub fn begin_step(&mut self, now: Moment, event: &Event) {
        if let Event::Envoy(id, EnvoyEvent::Exited(_)) = event {
            self.awaited.retain(|action| action.envoy() != Some(*id));
        } else if let Some(index) = self.awaited.iter().position(|action| event.answers(action)) {
            self.awaited.remove(index);
        }
        self.now = now;
        self.deadline = None;
    }

    pub fn end_step(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    /// The actions to carry out again after an exec, which ended all work.
    pub fn awaited_actions(&mut self) -> Vec<Action> {
        self.actions.retain(|action| !action.is_awaited());
        self.awaited.clone()
    }

    pub fn deadline(&self) -> Option<Moment> {
        self.deadline
    }

    /// Whether `at` has come. If not, the supervisor is woken then, so no timer can be forgotten.
    pub fn due(&mut self, at: Moment) -> bool {
        if at > self.now {
            self.deadline = Some(self.deadline.map_or(at, |deadline| deadline.min(at)));
        }
        at <= self.now
    }

    /// Whether `next` has come, in which case `next` moves on by `period`.
    pub fn every(&mut self, next: &mut Moment, period: Duration) -> bool {
        let due = self.due(*next);
        if due {
            *next = self.now + period;
            self.due(*next);
        }
        due
    }

    /// Returns a random number from 0 to 1.
    pub fn random(&mut self) -> f64 {
        let mut rng = fastrand::Rng::with_seed(self.seed);
        let number = rng.f64();
        self.seed = rng.get_seed();
        number
    }

    pub fn next_run(&mut self) -> RunId {
        self.runs += 1;
        RunId(self.runs)
    }

    pub fn act(&mut self, action: Action) {
        match &action {
            Action::Cancel(run) => self.awaited.retain(|awaited| awaited.run() != Some(*run)),
            action if action.is_awaited() => self.awaited.push(action.clone()),
            _ => {}
        }
        self.actions.push(action);
    }

    pub fn report(&mut self, notice: Notice) {
        self.act(Action::Report(notice));
    }
}
