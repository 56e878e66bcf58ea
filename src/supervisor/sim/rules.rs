//! The rules that the supervisor must keep, checked at every step of the simulation.

use super::super::action::{Action, ConsulRequest};
use super::super::restart::Restart;
use super::super::settings::Reregister;
use super::world::{Process, Threads, Weather, Wire, World};
use crate::model::consul::RegistrationOp;
use crate::model::envoy::EnvoyCommand;
use crate::model::health::{HealthStatus, Reason};
use crate::model::notice::Notice;

impl World {
    /// Never worse than bare Envoy: no Envoy is ended, and nothing is written, without evidence.
    pub fn check_action(&mut self, action: &Action) {
        let is_stopping = self.supervisor.shutdown.is_some();
        match action {
            Action::Envoy(id, EnvoyCommand::Kill | EnvoyCommand::Terminate) if !is_stopping => {
                let Some(process) = self.processes.get(id) else { return };
                let envoy = self.supervisor.envoys.all().find(|envoy| envoy.id() == *id).unwrap();
                // One that has only just gone live, on a bootstrap that is outdated, may still go.
                let serves = process.is_live
                    && !process.is_replaced
                    && (envoy.is_live() || process.parent.is_some());
                assert!(
                    !serves || process.threads != Threads::Running || self.was_silent(*id),
                    "{id} serves"
                );
            }
            Action::Spawn(spawn) => {
                assert!(!self.is_stopping, "no Envoy starts while stopping");
                assert!(self.processes.len() <= 1, "one restart at a time");
                assert!(self.processes.values().all(|process| process.is_live));
                assert!(spawn.parent.is_none_or(|parent| self.processes.contains_key(&parent)));
            }
            Action::AllowHandover(child) => {
                assert!(self.processes.get(child).is_none_or(|child| child.is_configured));
            }
            Action::ConnectStream { token, .. } => {
                let had_token = self.connected.last().is_some_and(|(_, last)| last.is_some());
                assert!(token.is_some() || !had_token, "never from a token to none");
            }
            Action::Consul(_, ConsulRequest::LogOut(token)) => {
                assert!(token.expose().starts_with("login"), "only its own tokens are logged out");
                let uses = |it: &Process| matches!(&it.wire, Wire::Open(_, Some(used), _) if used == token);
                assert!(
                    !self.processes.values().any(uses),
                    "no token is logged out under a stream"
                );
            }
            Action::Consul(_, ConsulRequest::Registration { op, .. }) => {
                assert!(!self.is_stopping, "nothing is registered while stopping");
                let mode = self.supervisor.cx.settings.reregister;
                let has_evidence = self.gave_evidence || self.leaf.is_some() || self.checks_differ;
                let takes_over = matches!(op, RegistrationOp::TakeOver { .. });
                assert!(
                    mode == Reregister::Always || has_evidence || !takes_over,
                    "a takeover needs evidence"
                );
            }
            Action::Report(Notice::ChildDiedAfterHandover(_)) => {
                _ = self.visited.insert("displaced parent");
            }
            Action::Exit(..) => assert!(self.processes.is_empty(), "no Envoy is left behind"),
            _ => {}
        }
    }

    /// An Envoy that was stopped may have been woken since the look that condemned it.
    fn was_silent(&self, id: crate::model::ids::EnvoyId) -> bool {
        use super::super::envoy::Termination::{Frozen, HangTimeout};
        let envoy = self.supervisor.envoys.all().find(|envoy| envoy.id() == id);
        matches!(envoy.and_then(|envoy| envoy.termination()), Some(Frozen | HangTimeout))
    }

    pub fn check_state(&mut self) {
        // The loop never waits, nor spins, and every list has a bound.
        assert!(
            self.supervisor.deadline().is_none_or(|deadline| deadline > self.now),
            "it never spins"
        );
        assert!(
            self.supervisor.login.owned().len() <= 17
                && self.supervisor.tokens.entries().len() <= 6
        );

        // Health is true both ways.
        let (status, reason) = self.verdict();
        let serves = self.processes.values().any(|process| process.is_live);
        if self.is_stopping || self.not_found || !serves {
            assert_eq!(status, HealthStatus::Critical, "no false green");
        }
        assert_eq!(status == HealthStatus::Passing, reason == Reason::Ok);
        assert!(serves || self.supervisor.readiness().is_critical());
        if matches!(self.weather, Weather::Flaps(_)) && self.supervisor.xds.failures() > 1 {
            self.visited.insert("stream fails late");
        }

        self.visited.insert(match self.supervisor.envoys.restart() {
            Restart::Idle => "Idle",
            Restart::Validating { .. } => "Validating",
            Restart::Validated { .. } => "Validated",
            Restart::Starting { .. } => "Starting",
            Restart::TakingOver { .. } => "TakingOver",
            Restart::Detaching { .. } => "Detaching",
            Restart::Draining { .. } => "Draining",
            Restart::Failed { .. } => "Failed",
        });
        self.visited.insert(self.supervisor.tokens.state_name());
        self.visited.extend(self.supervisor.registration.state_names());
        if reason == Reason::ConfigRejected {
            self.visited.insert("NACK");
        }
    }
}
