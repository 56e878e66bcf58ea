//! Shows the machine's state as `/status` gives it.

use std::time::SystemTime;

use super::Supervisor;
use super::envoy::Envoy;
use super::protocol::TokenLookup;
use super::registration::Ask;
use super::settings::{Reregister, SourceKind};
use super::tokens::{TokenEntry, TokenState};
use super::xds::{Progress, Stream};
use crate::model::health::Status;
use crate::model::status::{self as report, Report};
use crate::model::token::Token;

impl Supervisor {
    /// The caller adds the events and the connections, which it knows better.
    pub fn report(&self, clock: SystemTime) -> Report {
        let settings = &self.cx.settings;
        let serving = self.generations.serving.as_ref().map(|it| self.generation(it, "serving"));
        let other = self.generations.other().map(|it| self.generation(it, "draining"));
        Report {
            health: self.health(),
            conditions: self.conditions(),
            ready: self.readiness().status == Status::Passing,
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_seconds: (self.cx.now - self.started).as_secs(),
            proxy_id: self.supply.current.as_ref().map(|bootstrap| bootstrap.proxy.id.clone()),
            rotation: if settings.rotates_by_restart() { "hot-restart" } else { "in-place" }.into(),
            active_token: self.tokens.active.as_ref().map(|active| report::ActiveToken {
                source: settings.sources[active.rank.0].name.clone(),
                sha256: active.token.to_string(),
                expires_in_seconds: self.expires_in(&active.token, clock),
            }),
            sources: self.sources(clock),
            stream: self.stream_report(),
            registration: self.registration_report(),
            generations: serving.into_iter().chain(other).collect(),
            events: Vec::new(),
        }
    }

    fn expires_in(&self, token: &Token, clock: SystemTime) -> Option<u64> {
        if let Some(session) = self.login.session.as_ref().filter(|session| session.token == *token)
        {
            return Some(session.expires?.saturating_duration_since(self.cx.now).as_secs());
        }
        let TokenLookup::Alive { expires } = self.tokens.record(token)?.standing? else {
            return None;
        };
        Some(expires?.duration_since(clock).unwrap_or_default().as_secs())
    }

    fn sources(&self, clock: SystemTime) -> Vec<report::Source> {
        let sources = self.cx.settings.sources.iter().zip(&self.tokens.offers);
        let shown = sources.map(|(source, offer)| report::Source {
            kind: source.kind.label().into(),
            name: source.name.clone(),
            tokens: (offer.tokens.iter().filter_map(|token| self.tokens.record(token)))
                .map(|record| self.token(record, clock))
                .collect(),
            problem: match (source.kind, &self.supply.fault) {
                (SourceKind::Login, _) => self.login.retry.cause.clone(),
                (SourceKind::Bootstrap, Some(fault)) => Some(fault.to_string()),
                _ => offer.problem.as_ref().map(|(_, cause)| cause.clone()),
            },
        });
        shown.collect()
    }

    fn token(&self, record: &TokenEntry, clock: SystemTime) -> report::Token {
        let (fate, ending) = match &record.fate {
            TokenState::Refused { ending, .. } => ("refused", Some(ending)),
            _ if self.tokens.active() == Some(&record.token) => ("active", None),
            TokenState::Inconclusive(ending) => ("inconclusive", Some(ending)),
            TokenState::Untried | TokenState::Accepted => ("spare", None),
        };
        report::Token {
            sha256: record.token.to_string(),
            age_seconds: (self.cx.now - record.first_seen).as_secs(),
            expires_in_seconds: self.expires_in(&record.token, clock),
            fate: fate.into(),
            detail: ending.map(ToString::to_string),
        }
    }

    fn stream_report(&self) -> report::Stream {
        let state = match self.generations.serving.as_ref().map(|envoy| &envoy.link.stream) {
            Some(Stream::Open { progress: Progress::Answered, .. }) => "answered",
            Some(Stream::Open { .. }) => "unanswered",
            Some(Stream::Waiting(_)) => "retrying",
            Some(Stream::Closed) | None => "closed",
        };
        let last_ending = self.feed.last_ending.as_ref().map(|(at, ending)| report::StreamError {
            code: ending.code.map(|code| code.0),
            message: ending.words.clone(),
            seconds_ago: (self.cx.now - *at).as_secs(),
        });
        report::Stream { state: state.into(), failures: self.feed.failures, last_ending }
    }

    fn registration_report(&self) -> report::Registration {
        let state = match self.registration.ask {
            _ if self.cx.settings.reregister == Reregister::Never => "off",
            _ if !self.cx.settings.has_http => "no_http_address",
            Ask::Asked { .. } => "asked_nomad",
            _ if self.registration.taken_over => "taken_over",
            _ => "untouched",
        };
        let problem =
            self.registration.retry.cause.clone().or_else(|| self.agent.retry.cause.clone());
        report::Registration { state: state.into(), problem }
    }

    fn generation(&self, envoy: &Envoy, once_live: &str) -> report::Generation {
        report::Generation {
            id: envoy.id.0,
            state: if envoy.live { once_live } else { "starting" }.into(),
            pid: envoy.process.map(|(pid, _)| pid.as_raw()),
            epoch: envoy.process.map(|(_, epoch)| epoch),
            age_seconds: (self.cx.now - envoy.started).as_secs(),
            connections: None,
        }
    }
}
