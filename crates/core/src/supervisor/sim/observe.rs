//! What a test can see of the supervisor: its health, its status, its actions and its log.

use std::time::{Duration, UNIX_EPOCH};

use super::world::{Kind, World};
use crate::health::{HealthStatus, Reason};
use crate::notice::Level;
use crate::status::Status;
use crate::supervisor::action::{Action, Spawn};
use crate::time::Moment;

impl World {
    pub fn verdict(&self) -> (HealthStatus, Reason) {
        let health = self.supervisor.health();
        (health.status, health.reason)
    }

    /// `/status`, with a wall clock that stands at the Unix epoch.
    pub fn status(&self) -> Status {
        self.supervisor.status(UNIX_EPOCH)
    }

    #[track_caller]
    pub fn expect_ok(&self) {
        self.expect(HealthStatus::Passing, Reason::Ok, "");
    }

    /// Asserts the verdict of `/health`, and that its detail has `words`.
    #[track_caller]
    pub fn expect(&self, status: HealthStatus, reason: Reason, words: &str) {
        let health = self.supervisor.health();
        let is_expected = (health.status, health.reason) == (status, reason);
        assert!(is_expected && health.detail.contains(words), "health is {health}");
    }

    /// Asserts that some condition has this reason, and that its detail has `words`.
    #[track_caller]
    pub fn expect_condition(&self, reason: Reason, words: &str) {
        let conditions = self.supervisor.conditions();
        let mut found = conditions.iter().filter(|condition| condition.reason == reason);
        assert!(found.any(|condition| condition.detail.contains(words)), "{conditions:?}");
    }

    /// The reasons of all conditions, worst first.
    pub fn reasons(&self) -> Vec<Reason> {
        self.supervisor.conditions().iter().map(|condition| condition.reason).collect()
    }

    pub fn is_ready(&self) -> bool {
        !self.supervisor.readiness().is_critical()
    }

    /// When the supervisor asked for each action of this kind.
    pub fn times(&self, kind: Kind) -> Vec<Moment> {
        self.actions.iter().filter(|(_, action)| kind(action)).map(|(at, _)| *at).collect()
    }

    pub fn count(&self, kind: Kind) -> usize {
        self.times(kind).len()
    }

    /// Asserts how many actions of this kind the supervisor has asked for.
    #[track_caller]
    pub fn expect_count(&self, kind: Kind, count: usize) {
        assert_eq!(self.count(kind), count);
    }

    /// The time from each action of this kind to the next.
    pub fn pauses(&self, kind: Kind) -> Vec<Duration> {
        self.times(kind).windows(2).map(|pair| pair[1] - pair[0]).collect()
    }

    /// The latest action of this kind.
    #[track_caller]
    pub fn last(&self, kind: Kind) -> &Action {
        &self.actions.iter().rfind(|(_, action)| kind(action)).expect("there is such an action").1
    }

    /// What the youngest Envoy was started with.
    pub fn last_spawn(&self) -> &Spawn {
        match self.last(|action| matches!(action, Action::Spawn(_))) {
            Action::Spawn(spawn) => spawn,
            _ => unreachable!(),
        }
    }

    /// The token of each stream that has gone to Consul. A stream without one gives `""`.
    pub fn stream_tokens(&self) -> Vec<&str> {
        let tokens = self.actions.iter().filter_map(|(_, action)| match action {
            Action::ConnectStream { token, .. } => Some(token.as_ref()),
            _ => None,
        });
        tokens.map(|token| token.map_or("", |token| token.expose())).collect()
    }

    /// Asserts which Envoys run, by their numbers.
    #[track_caller]
    pub fn expect_envoys(&self, numbers: &[u64]) {
        assert_eq!(Vec::from_iter(self.processes.keys().map(|id| id.0)), numbers);
    }

    /// Asserts how many lines above the debug level have this `event`, and have `words`.
    #[track_caller]
    pub fn expect_logged(&self, event: &str, words: &str, count: usize) {
        let lines =
            self.log.iter().filter(|line| line.level != Level::Debug && line.event == event);
        let messages: Vec<&String> = lines.map(|line| &line.message).collect();
        let found = messages.iter().filter(|message| message.contains(words)).count();
        assert_eq!(found, count, "{messages:?}");
    }
}
