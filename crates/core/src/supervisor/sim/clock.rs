//! Lets time pass in the simulated world.

use std::time::Duration;

use super::fixtures::secs;
use super::world::{Kind, NOTHING, World};
use crate::ids::EnvoyId;
use crate::supervisor::action::Action;
use crate::supervisor::event::Event;
use crate::supervisor::settings::BootstrapKind;

/// A supervisor that takes more steps than this within one second is spinning.
const MOST_STEPS_IN_A_SECOND: u32 = 2000;
/// How long the agent holds a blocking query.
const QUERY_WAIT: Duration = Duration::from_secs(3);

impl World {
    /// Moves the clock on with nothing done meanwhile, as if the whole machine had stood still.
    pub fn stall(&mut self, span: Duration) {
        self.now += span;
        self.send(Event::Tick);
    }

    /// Lets `span` pass, while all that the supervisor asks for is done at once.
    pub fn run(&mut self, span: Duration) {
        self.run_unless(span, NOTHING);
    }

    /// Does all that can be done without any time passing.
    pub fn settle(&mut self) {
        self.run(Duration::ZERO);
    }

    /// Runs until the supervisor next asks for an action of this kind. Returns how long that took.
    #[track_caller]
    pub fn run_until(&mut self, kind: Kind) -> Duration {
        let began = self.now;
        assert!(self.run_unless(secs(1000), kind), "the action never came");
        self.now - began
    }

    /// Returns whether an action of the kind `stops` has cut the run short.
    fn run_unless(&mut self, span: Duration, stops: Kind) -> bool {
        let (end, mut next_return) = (self.now + span, self.now);
        let (mut second, mut steps) = (self.now, 0);
        while self.exit.is_none() {
            if self.now - second >= secs(1) {
                (second, steps) = (self.now, 0);
            }
            steps += 1;
            assert!(steps < MOST_STEPS_IN_A_SECOND, "the supervisor comes to rest");
            let known = self.actions.len();
            if self.work_once(self.now >= next_return) {
                // More may be left to do at this moment.
            } else if self.now >= next_return {
                next_return = self.now + QUERY_WAIT;
            } else if self.now == end {
                break;
            } else {
                let tick = self.supervisor.deadline().map_or(end, |at| at.min(end));
                self.now = tick.min(next_return);
                if self.now == tick {
                    self.send(Event::Tick);
                }
            }
            if self.actions[known..].iter().any(|(_, action)| stops(action)) {
                return true;
            }
        }
        false
    }

    /// Carries out the oldest action, or else lets an Envoy take a step. Returns whether there was
    /// anything to do. The agent's blocking query returns only with `query_returns`.
    fn work_once(&mut self, query_returns: bool) -> bool {
        let blocks = self.settings.bootstrap_kind == BootstrapKind::Agent && !query_returns;
        let waits = |action: &Action| {
            (self.holds)(action) || blocks && matches!(action, Action::FetchBootstrap { .. })
        };
        if let Some(index) = self.backlog.iter().position(|action| !waits(action)) {
            let action = self.backlog.remove(index);
            let succeeds = !(self.fails)(&action);
            self.carry_out(action, succeeds);
            return true;
        }
        self.envoy_ids().into_iter().any(|id| self.step_envoy(id))
    }

    /// The Envoys that run, oldest first.
    pub fn envoy_ids(&self) -> Vec<EnvoyId> {
        self.processes.keys().copied().collect()
    }
}
