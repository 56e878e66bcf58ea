//! The judge: the rules that the supervisor must keep, checked at every step of the simulation.
//!
//! The judge knows only what the world has done, and what a user could see: the actions and health.

use super::process::{Process, Stream};
use super::world::World;
use crate::consul::RegistrationOp;
use crate::envoy::EnvoyCommand;
use crate::grpc::Code;
use crate::health::{HealthStatus, Reason};
use crate::ids::{EnvoyId, StreamId};
use crate::supervisor::action::{Action, ConsulRequest, Spawn};
use crate::supervisor::settings::Reregister;

impl World {
    /// Never worse than bare Envoy: no Envoy is ended, and nothing is written, without evidence.
    pub fn check_action(&self, action: &Action) {
        let record = &self.record;
        match action {
            Action::Envoy(id, EnvoyCommand::Kill | EnvoyCommand::Terminate) => self.check_end(*id),
            Action::Spawn(spawn) => self.check_spawn(spawn),
            Action::AllowHandover(child) => {
                let is_whole = |child: &Process| child.is_configured && !child.has_refused;
                assert!(self.processes.get(child).is_none_or(is_whole), "a child takes over whole");
            }
            Action::ConnectStream { stream, token, .. } => {
                assert!(token.is_some() || !record.has_sent_token, "never from a token to none");
                let is_stranded = self.process_on(*stream).is_some_and(|process| {
                    process.parent.is_none()
                        && !process.is_live
                        && !process.was_replayed
                        && process.has_failed_stream
                });
                assert!(
                    !is_stranded
                        || record.replay_is_sound != Some(true)
                        || self.leaf_expires.is_some(),
                    "an Envoy that cannot start gets a replay"
                );
            }
            Action::ReplayStream(stream) => {
                assert!(self.kept.is_some(), "there is something to replay");
                assert!(record.replay_is_sound != Some(false), "what crashed is not replayed");
                let is_new = |process: &Process| process.parent.is_none() && !process.was_replayed;
                assert!(
                    self.process_on(*stream).is_some_and(is_new),
                    "one replay, for a cold start"
                );
            }
            Action::Consul(_, ConsulRequest::LogOut(token)) => {
                assert!(token.expose().starts_with("login"), "only its own tokens are logged out");
                let uses = |process: &Process| matches!(&process.stream, Stream::Open(_, Some(used), _) if used == token);
                assert!(
                    !self.processes.values().any(uses),
                    "no token is logged out under a stream"
                );
            }
            Action::Consul(_, ConsulRequest::Registration { op, proxy, .. }) => {
                assert!(!record.was_told_to_stop, "nothing is registered while stopping");
                assert!(self.settings.reregister != Reregister::Never, "never means never");
                let has_evidence = record.has_aborted_thrice
                    || self.leaf_expires.is_some()
                    || record.have_checks_differed
                    || !proxy.is_registered_by_nomad() && self.consul.has_lost_a_token;
                let may_take_over = has_evidence || self.settings.reregister == Reregister::Always;
                let takes_over = matches!(op, RegistrationOp::TakeOver { .. });
                assert!(may_take_over || !takes_over, "a takeover needs evidence");
            }
            Action::Exit(status, _) => {
                assert!(self.processes.is_empty(), "no Envoy is left behind");
                let is_due = match status {
                    0 => record.was_told_to_stop || record.has_envoy_quit,
                    69 => record.has_used_up_attempts(&self.settings),
                    78 => record.is_misconfigured,
                    _ => record.has_crashed_too_often,
                };
                assert!(is_due, "the keeper exits only for a cause");
            }
            _ => {}
        }
    }

    fn process_on(&self, stream: StreamId) -> Option<&Process> {
        self.processes.values().find(|process| process.stream.id() == Some(stream))
    }

    fn check_end(&self, id: EnvoyId) {
        let Some(process) = self.processes.get(&id) else { return };
        // An Envoy that has only just gone live may be ended, unless its parent has stopped listening.
        let has_parent = process.parent.is_some_and(|parent| self.processes.contains_key(&parent));
        let serves = process.is_live && (process.was_seen_live || has_parent);
        if !serves || process.has_seemed_frozen || self.record.may_stop(&self.settings) {
            return;
        }
        let Some(since) = process.replaced_at else { panic!("an Envoy that serves is left alone") };
        let has_clients = process.connections > 0 && self.now - since < self.settings.drain_timeout;
        assert!(
            !has_clients || process.has_outdated_listener,
            "a replaced Envoy keeps its clients"
        );
    }

    fn check_spawn(&self, Spawn { parent, token, .. }: &Spawn) {
        assert!(!self.record.was_told_to_stop, "no Envoy starts while stopping");
        assert!(self.processes.len() <= 1, "one restart at a time");
        assert!(self.processes.values().all(|process| process.is_live));
        if let Some(parent) = parent {
            assert!(self.processes.contains_key(parent), "a child has a parent");
            let is_accepted =
                token.as_ref().is_none_or(|token| self.record.accepted.contains(token));
            assert!(is_accepted, "a child starts only on a token that Consul accepts");
        }
    }

    /// Health is true both ways, and the loop never spins.
    pub fn check_state(&self, status: HealthStatus, reason: Reason) {
        let deadline = self.supervisor.deadline();
        assert!(deadline.is_none_or(|deadline| deadline > self.now), "the keeper never spins");
        assert_eq!(status == HealthStatus::Passing, reason == Reason::Ok);

        let (record, is_critical) = (&self.record, status == HealthStatus::Critical);
        let serves = self.processes.values().any(|process| process.is_live);
        let is_down = record.was_told_to_stop || record.is_not_found || !serves;
        assert!(is_critical || !is_down, "no false green");
        assert!(serves || !self.is_ready(), "ready only with an Envoy");
        let grace = |code| match code {
            Code::PERMISSION_DENIED => Some(self.settings.auth_grace),
            Code::UNAVAILABLE => Some(self.settings.outage_grace),
            _ => None,
        };
        // A stream that waits for its answer may be about to end the fault.
        let is_waiting = self.processes.values().any(|process| process.stream.is_open());
        if let Some((code, since)) = record.failing_since.filter(|_| !is_waiting) {
            let is_over = grace(code).is_some_and(|grace| self.now - since >= grace);
            assert!(is_critical || !is_over, "a grace ends");
        }
    }
}
