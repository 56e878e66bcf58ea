//! The judge's own record of what has happened in the world. Nothing here comes from the supervisor.

use std::time::Duration;

use super::fixtures::secs;
use super::process::{Process, Stream};
use crate::grpc::{Code, StreamError};
use crate::supervisor::settings::Settings;
use crate::time::Moment;
use crate::token::Token;

/// How long a stream must last, for the failures before it to be over.
const HOLDS_AFTER: Duration = Duration::from_secs(2);

/// The facts that the rules need.
#[derive(Default)]
pub struct Record {
    pub was_told_to_stop: bool,
    /// Whether an Envoy has exited with status 0 by itself, as after `/quitquitquit`.
    pub has_envoy_quit: bool,
    /// Whether the keeper has been given something that it must refuse to run with.
    pub is_misconfigured: bool,
    /// Whether Envoy has crashed five times within a minute.
    pub has_crashed_too_often: bool,
    crashes: Vec<Moment>,
    /// Whether any stream has gone to Consul with a token.
    pub has_sent_token: bool,
    /// The tokens whose latest verdict was an acceptance.
    pub accepted: Vec<Token>,
    /// The token of the last stream that Consul answered.
    last_answered: Option<Token>,
    answered_since: Option<Moment>,
    /// Whether Consul has ended a stream with code 16, and has answered none since.
    pub is_not_found: bool,
    /// The codes with which the serving Envoy's streams have ended since a stream last held.
    failures: Vec<Code>,
    /// The code of the latest failure, and since when there has been no other code and no answer.
    pub failing_since: Option<(Code, Moment)>,
    pub failed_fetches: usize,
    /// Whether a stream ended with code 10 during a handover, which the keeper may count or not.
    has_aborted_in_handover: bool,
    /// Whether three streams in a row have ended with code 10, since Nomad last registered the proxy.
    pub has_aborted_thrice: bool,
    /// Whether the agent has ever told the keeper that the checks differ from the catalog's.
    pub have_checks_differed: bool,
    /// Whether a replay is safe. The value is `None` where the keeper cannot know.
    pub replay_is_sound: Option<bool>,
}

impl Record {
    pub fn on_verdict(&mut self, token: Option<&Token>, result: Result<(), &StreamError>) {
        if result.is_ok() || result.is_err_and(StreamError::is_auth_failure) {
            self.accepted.retain(|accepted| Some(accepted) != token);
            self.accepted.extend(token.filter(|_| result.is_ok()).cloned());
        }
    }

    pub fn on_answered(&mut self, now: Moment, token: Option<Token>) {
        (self.last_answered, self.is_not_found, self.failing_since) = (token, false, None);
        self.answered_since.get_or_insert(now);
    }

    pub fn on_stream_failed(&mut self, now: Moment, token: Option<&Token>, code: Code) {
        if self.answered_since.take().is_some_and(|since| now - since >= HOLDS_AFTER) {
            self.failures.clear();
            self.has_aborted_in_handover = false;
        }
        // An outage can look like code 7. A dead token from a lesser source then says nothing new.
        let is_fallback = self.last_answered.as_ref().is_some_and(|last| Some(last) != token);
        let is_excused = is_fallback && self.failures.contains(&Code::PERMISSION_DENIED);
        self.is_not_found |= code == Code::UNAUTHENTICATED && !is_excused;
        self.failures.push(code);
        self.failing_since =
            self.failing_since.filter(|(last, _)| *last == code).or(Some((code, now)));
        self.has_aborted_thrice |= self.aborts() >= 3;
    }

    /// A stream that is cut while it waits for its answer might have ended the fault.
    pub fn on_cut(&mut self, stream: &Stream) {
        self.failing_since.take_if(|_| stream.is_open());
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

    /// `is_kept` says that the configuration of `process` is the one to replay.
    pub fn on_exit(&mut self, now: Moment, process: &Process, status: u8, is_kept: bool) {
        self.has_envoy_quit |= status == 0 && !process.was_asked_to_end;
        if process.was_replayed && !is_kept && !process.was_asked_to_end && status != 137 {
            self.replay_is_sound = (!process.is_live).then_some(false);
        }
        if process.parent.is_none() || process.is_live {
            // A stream that holds has to last for one Envoy.
            self.answered_since = None;
            self.crashes.retain(|at| now - *at < secs(60));
            self.crashes.extend((status != 0).then_some(now));
            self.has_crashed_too_often |= self.crashes.len() >= 5;
        }
    }

    pub fn has_used_up_attempts(&self, settings: &Settings) -> bool {
        let failures = self.failures.len() + self.failed_fetches;
        settings.retry_attempts > 0 && failures >= settings.retry_attempts as usize
    }

    pub fn may_stop(&self, settings: &Settings) -> bool {
        self.was_told_to_stop
            || self.has_envoy_quit
            || self.is_misconfigured
            || self.has_crashed_too_often
            || self.has_used_up_attempts(settings)
    }
}
