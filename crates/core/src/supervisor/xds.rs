//! How Consul has treated the serving Envoy's streams, and what that means for health.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::backoff::Ongoing;
use super::context::Context;
use super::session::{AdsSession, Phase, STABLE_AFTER};
use crate::grpc::{Code, StreamError};
use crate::health::{Condition, Reason};
use crate::policy::{STREAM_SHEDDING, STREAM_SILENCE};
use crate::time::Moment;

/// How many streams in a row must end with ABORTED (code 10) to show that the registration's token
/// is dead. Any edit of the ACLs ends one stream in that way.
const ABORTS_AS_EVIDENCE: u32 = 3;

/// What has gone wrong since a stream last held.
///
/// Each kind of fault has a clock of its own, which only a stream that lasts resets. So neither
/// another fault nor a stream that is answered and dropped can keep a grace from ending.
#[derive(Default, Serialize, Deserialize)]
pub struct XdsStatus {
    /// Consul's message for code 16.
    not_found: Option<String>,
    /// Consul denies permission, with code 7.
    denied: Option<Ongoing>,
    /// Consul does not support this Envoy, with code 3.
    unsupported: Option<Ongoing>,
    /// Consul cannot make a configuration from what it has been given.
    #[serde(default)]
    misconfigured: Option<Ongoing>,
    /// A server sheds streams, with code 8.
    shedding: Option<Ongoing>,
    /// Streams fail in any other way.
    outage: Option<Ongoing>,
    last_error: Option<(Moment, StreamError)>,
    /// Since when nothing has come, although nothing has failed.
    silent_since: Option<Moment>,
    /// Since when streams have been answered, with no failure.
    established_since: Option<Moment>,
    /// How many attempts in a row to get configuration have failed.
    failures: u32,
    /// How many of those attempts have ended with code 10.
    aborts: u32,
}

impl XdsStatus {
    pub fn observe(&mut self, cx: &mut Context, serving: Option<&AdsSession>) {
        let is_silent = match serving.map(|session| (session.phase(), session.error())) {
            None => {
                self.established_since = None;
                self.silent_since.is_some()
            }
            Some((Phase::Established { .. }, _)) => {
                self.on_established(cx);
                false
            }
            Some((Phase::AwaitingResponse, _)) => true,
            // An Envoy that has not connected yet counts as unanswered only if no earlier fault is known.
            Some((Phase::Closed | Phase::Waiting, None)) if !self.has_fault() => true,
            Some(_) => self.silent_since.is_some(),
        };
        self.silent_since = is_silent.then(|| self.silent_since.unwrap_or(cx.now));
    }

    fn has_fault(&self) -> bool {
        [&self.denied, &self.unsupported, &self.misconfigured, &self.outage]
            .iter()
            .any(|fault| fault.is_some())
    }

    fn on_established(&mut self, cx: &mut Context) {
        self.not_found = None;
        let since = *self.established_since.get_or_insert(cx.now);
        if cx.due(since + STABLE_AFTER) {
            let last_error = self.last_error.take();
            *self = Self { last_error, established_since: Some(since), ..Self::default() };
        }
    }

    /// Consul accepts a new token, so its denial of the last token no longer counts.
    pub fn on_token_accepted(&mut self) {
        self.denied = None;
    }

    /// `is_fallback` marks a token that was tried only because the last accepted one was refused.
    pub fn on_error(&mut self, now: Moment, error: &StreamError, is_fallback: bool) {
        self.established_since = None;
        self.silent_since = None;
        let message = Some(error.to_string());
        match error.code() {
            // An outage can look like code 7, which has a grace. A fallback token that was deleted
            // long ago is no news, and must not turn health critical at once.
            Some(Code::UNAUTHENTICATED) if is_fallback && self.denied.is_some() => {
                let denied = self.denied.as_ref().map(|denied| denied.cause.clone());
                Ongoing::update(&mut self.denied, now, denied);
            }
            Some(Code::UNAUTHENTICATED) => self.not_found = message,
            Some(Code::PERMISSION_DENIED) if !error.is_down_policy() => {
                Ongoing::update(&mut self.denied, now, message);
            }
            _ if error.is_misconfiguration() => {
                Ongoing::update(&mut self.misconfigured, now, message);
            }
            Some(Code::INVALID_ARGUMENT) => Ongoing::update(&mut self.unsupported, now, message),
            Some(Code::RESOURCE_EXHAUSTED) => Ongoing::update(&mut self.shedding, now, message),
            _ => Ongoing::update(&mut self.outage, now, message),
        }
        if error.code() == Some(Code::ABORTED) {
            self.aborts = self.aborts.saturating_add(1);
        }
        self.last_error = Some((now, error.clone()));
    }

    /// Envoy serves without having heard from Consul. Until Consul answers, health must not be green.
    pub fn expect_answer(&mut self, now: Moment) {
        if self.failures == 0 && self.not_found.is_none() {
            let long_enough = now - STREAM_SILENCE;
            self.silent_since =
                Some(self.silent_since.map_or(long_enough, |since| since.min(long_enough)));
        }
    }

    /// Whether Consul was failing or silent when it was last tried.
    pub fn is_failing(&self, cx: &Context) -> bool {
        self.failures > 0 || self.not_found.is_some() || self.is_silent(cx)
    }

    pub fn count_failure(&mut self) {
        self.failures = self.failures.saturating_add(1);
    }

    pub fn failures(&self) -> u32 {
        self.failures
    }

    pub fn keeps_aborting(&self) -> bool {
        self.aborts >= ABORTS_AS_EVIDENCE
    }

    pub fn not_found(&self) -> Option<&str> {
        self.not_found.as_deref()
    }

    pub fn last_error(&self) -> Option<&(Moment, StreamError)> {
        self.last_error.as_ref()
    }

    pub fn established_since(&self) -> Option<Moment> {
        self.established_since
    }

    /// When the stream will have been unanswered for too long, if it is unanswered.
    pub fn silent_at(&self) -> Option<Moment> {
        self.silent_since.map(|since| since + STREAM_SILENCE)
    }

    pub fn is_silent(&self, cx: &Context) -> bool {
        self.silent_at().is_some_and(|at| at <= cx.now)
    }

    /// What is wrong with the stream, apart from a token that is not found.
    pub fn condition(
        &self,
        cx: &Context,
        silence_remedy: &str,
        is_through_nomad: bool,
    ) -> Option<Condition> {
        let graces = &cx.settings;
        // Once Consul holds a stream open in silence, the last one's error is out of date.
        if let Some(since) = self.silent_since.filter(|_| self.is_silent(cx)) {
            let since = self.outage.as_ref().map_or(since, |outage| outage.since);
            let detail = format!("Consul does not answer; {silence_remedy}.");
            return Some(graced(cx.now - since, graces.outage_grace, Reason::NoConfig, detail));
        }
        if let Some(denied) = &self.denied {
            // While something else fails, a denial counts only for as long as it was seen.
            let is_latest = self.is_latest(denied);
            let lasted = if is_latest { cx.now } else { denied.last_seen } - denied.since;
            if is_latest || lasted >= graces.auth_grace {
                let detail =
                    format!("Consul says: {}. Supply a token with service:write.", denied.cause);
                return Some(graced(lasted, graces.auth_grace, Reason::PermissionDenied, detail));
            }
        }
        // A new Envoy would get nothing at all, so these never turn critical.
        let refusals = [
            (&self.unsupported, Reason::EnvoyUnsupported, "Run an Envoy that this Consul supports"),
            (
                &self.misconfigured,
                Reason::NoConfig,
                "Correct that in Consul; Envoy keeps what it has",
            ),
        ];
        for (fault, reason, remedy) in refusals {
            if let Some(fault) = fault.as_ref().filter(|fault| self.is_latest(fault)) {
                return Some(Condition::warning(
                    reason,
                    format!("Consul says: {}. {remedy}.", fault.cause),
                ));
            }
        }
        let shedding =
            self.shedding.as_ref().filter(|fault| cx.now - fault.since >= STREAM_SHEDDING);
        let has_no_status =
            self.last_error.as_ref().is_some_and(|(_, error)| error.code().is_none());
        let suspects = if is_through_nomad && has_no_status {
            "Nomad, whose socket that is, and then Consul"
        } else {
            "Consul"
        };
        self.outage.as_ref().or(shedding).map(|outage| unreachable(cx, outage, suspects))
    }

    fn is_latest(&self, fault: &Ongoing) -> bool {
        self.last_error.as_ref().is_some_and(|(at, _)| *at == fault.last_seen)
    }
}

pub fn unreachable(cx: &Context, outage: &Ongoing, suspects: &str) -> Condition {
    let detail = format!("{}. Envoy keeps its last configuration; check {suspects}.", outage.cause);
    graced(cx.now - outage.since, cx.settings.outage_grace, Reason::ConsulUnreachable, detail)
}

/// A warning that turns critical once it has lasted for `grace`.
pub fn graced(lasted: Duration, grace: Duration, reason: Reason, detail: String) -> Condition {
    if lasted >= grace {
        Condition::critical(reason, detail)
    } else {
        Condition::warning(reason, detail)
    }
}
