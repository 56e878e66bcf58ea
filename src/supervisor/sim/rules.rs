//! The judge: the rules that the supervisor must keep, checked at every step of the simulation.
//!
//! It knows only what the world has done, and what a user could see: the actions, and health.

use std::time::Duration;

use super::super::action::{Action, ConsulRequest, Spawn};
use super::super::settings::{Reregister, Settings};
use super::secs;
use super::world::{Process, Wire, World};
use crate::model::consul::RegistrationOp;
use crate::model::envoy::EnvoyCommand;
use crate::model::grpc::{Code, StreamError};
use crate::model::health::{HealthStatus, Reason};
use crate::model::ids::EnvoyId;
use crate::model::time::Moment;
use crate::model::token::Token;

/// How long a stream must last, for the failures before it to be over.
const HOLDS_AFTER: Duration = Duration::from_secs(2);

/// The world's own record of what has happened.
#[derive(Default)]
pub struct Record {
    pub was_told_to_stop: bool,
    /// The exit status that five crashes in a minute allow.
    crash_status: Option<u8>,
    crashes: Vec<Moment>,
    /// The tokens whose latest verdict was an acceptance.
    accepted: Vec<Token>,
    /// The token of the last stream that fed the serving Envoy.
    last_fed: Option<Token>,
    fed_since: Option<Moment>,
    is_not_found: bool,
    /// The codes with which the serving Envoy's streams have ended since one last held.
    failures: Vec<Code>,
    /// The code of the latest of those, and since when there has been no other and no answer.
    failing_since: Option<(Code, Moment)>,
    /// Whether a stream ended with code 10 during a handover, which the keeper may count or not.
    has_aborted_in_handover: bool,
    /// Whether three streams in a row have ended with code 10, since Nomad last registered it.
    has_aborted_thrice: bool,
    /// Whether a replay is safe. `None` where the keeper cannot know.
    replay_is_sound: Option<bool>,
}

impl Record {
    pub fn on_verdict(&mut self, token: Option<&Token>, result: Result<(), &StreamError>) {
        if result.is_ok() || result.is_err_and(StreamError::is_auth_failure) {
            self.accepted.retain(|accepted| Some(accepted) != token);
            self.accepted.extend(token.filter(|_| result.is_ok()).cloned());
        }
    }

    pub fn on_fed(&mut self, now: Moment, token: Option<Token>) {
        (self.last_fed, self.is_not_found, self.failing_since) = (token, false, None);
        self.fed_since.get_or_insert(now);
    }

    pub fn on_stream_failed(&mut self, now: Moment, token: Option<&Token>, code: Code) {
        if self.fed_since.take().is_some_and(|since| now - since >= HOLDS_AFTER) {
            self.failures.clear();
            self.has_aborted_in_handover = false;
        }
        // An outage can look like code 7. That a spare token is dead too says nothing new then.
        let is_spare = self.last_fed.as_ref().is_some_and(|fed| Some(fed) != token);
        let is_excused = is_spare && self.failures.contains(&Code::PERMISSION_DENIED);
        self.is_not_found |= code == Code::UNAUTHENTICATED && !is_excused;
        self.failures.push(code);
        self.failing_since =
            self.failing_since.filter(|(last, _)| *last == code).or(Some((code, now)));
        self.has_aborted_thrice |= self.aborts() >= 3;
    }

    /// A stream that is cut while it waits for its answer might have ended the fault.
    pub fn on_cut(&mut self, wire: &Wire) {
        self.failing_since.take_if(|_| matches!(wire, Wire::Open(..)));
    }

    pub fn on_failed_in_handover(&mut self, code: Code) {
        self.has_aborted_in_handover |= code == Code::ABORTED;
    }

    pub fn on_resynced(&mut self) {
        self.has_aborted_thrice = self.aborts() >= 3;
    }

    fn aborts(&self) -> usize {
        let aborts = self.failures.iter().filter(|code| **code == Code::ABORTED).count();
        aborts + usize::from(self.has_aborted_in_handover)
    }

    pub fn on_cache_kept(&mut self) {
        self.replay_is_sound = Some(true);
    }

    /// `is_kept` says that its configuration is the one to replay.
    pub fn on_exit(&mut self, now: Moment, process: &Process, status: u8, is_kept: bool) {
        if process.was_replayed && !is_kept && !process.was_asked_to_end && status != 137 {
            self.replay_is_sound = (!process.is_live).then_some(false);
        }
        if process.parent.is_none() || process.is_live {
            // A stream that holds has to last for one Envoy.
            self.fed_since = None;
            self.crashes.retain(|at| now - *at < secs(60));
            self.crashes.extend((status != 0).then_some(now));
            self.crash_status = self.crash_status.or((self.crashes.len() >= 5).then_some(status));
        }
    }

    fn has_used_up_attempts(&self, settings: &Settings) -> bool {
        settings.retry_attempts > 0 && self.failures.len() >= settings.retry_attempts as usize
    }

    fn may_stop(&self, settings: &Settings) -> bool {
        self.was_told_to_stop || self.crash_status.is_some() || self.has_used_up_attempts(settings)
    }
}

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
                let had_token = self.connected.last().is_some_and(|(_, last)| last.is_some());
                assert!(token.is_some() || !had_token, "never from a token to none");
                let is_stranded = self.process_on(*stream).is_some_and(|it| {
                    it.parent.is_none() && !it.is_live && !it.was_replayed && it.has_failed_stream
                });
                assert!(
                    !is_stranded || record.replay_is_sound != Some(true) || self.leaf.is_some(),
                    "an Envoy that cannot start gets a replay"
                );
            }
            Action::ReplayStream(stream) => {
                assert!(self.kept.is_some(), "there is something to replay");
                assert!(record.replay_is_sound != Some(false), "what crashed is not replayed");
                let is_new = |it: &Process| it.parent.is_none() && !it.was_replayed;
                assert!(
                    self.process_on(*stream).is_some_and(is_new),
                    "one replay, for a cold start"
                );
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
                assert!(!record.was_told_to_stop, "nothing is registered while stopping");
                assert!(self.settings.reregister != Reregister::Never, "never means never");
                let has_evidence =
                    record.has_aborted_thrice || self.leaf.is_some() || self.checks_differ;
                let may_take_over = has_evidence || self.settings.reregister == Reregister::Always;
                let takes_over = matches!(op, RegistrationOp::TakeOver { .. });
                assert!(may_take_over || !takes_over, "a takeover needs evidence");
            }
            Action::Exit(status, _) => {
                assert!(self.processes.is_empty(), "no Envoy is left behind");
                let is_due = match status {
                    0 => record.was_told_to_stop,
                    69 => record.has_used_up_attempts(&self.settings),
                    78 => self.is_misconfigured,
                    _ => record.crash_status.is_some(),
                };
                assert!(is_due, "it exits only for a cause");
            }
            _ => {}
        }
    }

    fn check_end(&self, id: EnvoyId) {
        let Some(process) = self.processes.get(&id) else { return };
        // One that has only just gone live may still go, unless it has stopped a parent's listeners.
        let has_parent = process.parent.is_some_and(|parent| self.processes.contains_key(&parent));
        let serves = process.is_live && (process.was_seen_live || has_parent);
        let is_frozen = process.has_seemed_frozen
            || self.now - process.last_pong.unwrap_or(self.now) >= self.settings.hang_timeout;
        if !serves || is_frozen || self.record.may_stop(&self.settings) {
            return;
        }
        let Some(since) = process.replaced_at else { panic!("an Envoy that serves is left alone") };
        let has_clients = process.connections > 0 && self.now - since < self.settings.drain_timeout;
        assert!(!has_clients, "a replaced Envoy keeps its clients");
    }

    fn check_spawn(&self, Spawn { parent, token, .. }: &Spawn) {
        assert!(!self.record.was_told_to_stop, "no Envoy starts while stopping");
        assert!(self.processes.len() <= 1, "one restart at a time");
        assert!(self.processes.values().all(|process| process.is_live));
        if let Some(parent) = parent {
            assert!(self.processes.contains_key(parent), "a child has a parent");
            let is_accepted = token.as_ref().is_none_or(|it| self.record.accepted.contains(it));
            assert!(is_accepted, "a child starts only on a token that Consul accepts");
        }
    }

    /// Health is true both ways, and the loop never spins.
    pub fn check_state(&self, (status, reason): (HealthStatus, Reason)) {
        let deadline = self.supervisor.deadline();
        assert!(deadline.is_none_or(|deadline| deadline > self.now), "it never spins");
        assert_eq!(status == HealthStatus::Passing, reason == Reason::Ok);

        let (record, is_critical) = (&self.record, status == HealthStatus::Critical);
        let serves = self.processes.values().any(|process| process.is_live);
        let is_down = record.was_told_to_stop || record.is_not_found || !serves;
        assert!(is_critical || !is_down, "no false green");
        assert!(serves || self.supervisor.readiness().is_critical(), "ready only with an Envoy");
        let grace = |code| match code {
            Code::PERMISSION_DENIED | Code::INVALID_ARGUMENT => Some(self.settings.auth_grace),
            Code::UNAVAILABLE => Some(self.settings.outage_grace),
            _ => None,
        };
        // A stream that waits for its answer may be about to end the fault.
        let is_waiting = self.processes.values().any(|it| matches!(it.wire, Wire::Open(..)));
        if let Some((code, since)) = record.failing_since.filter(|_| !is_waiting) {
            let is_over = grace(code).is_some_and(|grace| self.now - since >= grace);
            assert!(is_critical || !is_over, "a grace ends");
        }
    }
}
