//! Shows the supervisor's state as `/status` gives it.

use std::time::SystemTime;

use super::Supervisor;
use super::envoy::Envoy;
use super::session::Phase;
use super::settings::Rotation;
use super::sources::{TokenEntry, TokenState};
use crate::address::Address;
use crate::consul::TokenLookup;
use crate::json::label;
use crate::source::SourceKind;
use crate::status::{
    ActiveToken, Fate, Generation, GenerationState, LastEnding, RegistrationStatus, RotationMode,
    SourceProblem, SourceStatus, Status, StreamState, StreamStatus, TokenStatus,
};
use crate::time::Moment;
use crate::token::Token;

impl Supervisor {
    /// The caller adds the events and the connections, which the supervisor does not know.
    pub fn status(&self, clock: SystemTime) -> Status {
        let settings = &self.cx.settings;
        let serving = self.envoys.serving();
        let is_auto = settings.rotation == Rotation::Auto;
        let in_place_because = (serving.filter(|_| self.restarts_for_token_alone()))
            .and_then(|envoy| envoy.in_place_because(&self.cx, self.tokens.active()))
            .or(self.envoys.no_hot_restart(&self.cx).filter(|_| is_auto).cloned());
        let by_restart = self.rotates_by_restart() && in_place_because.is_none();
        let leaf = serving.and_then(|envoy| envoy.leaf().reading);
        Status {
            health: self.health(),
            conditions: self.conditions(),
            ready: !self.readiness().is_critical(),
            version: env!("CARGO_PKG_VERSION").into(),
            envoy_version: serving.and_then(Envoy::version).cloned(),
            uptime_seconds: self.seconds_since(self.started),
            proxy_id: self.bootstrap.current().map(|bootstrap| bootstrap.proxy.id.clone()),
            gateway: self.gateway().map(label),
            rotation: if by_restart { RotationMode::HotRestart } else { RotationMode::InPlace },
            in_place_because,
            workers_unjudged_because: (serving.filter(|envoy| envoy.rounds().lacks_statistics()))
                .map(|_| "server.uptime or server.*.watchdog_mega_miss is switched off".into()),
            leaf_expires_in_seconds: leaf.map(|leaf| (leaf.expires() - self.cx.now).as_secs()),
            active_token: self.tokens.active_candidate().map(|active| ActiveToken {
                source: settings.sources[active.rank.0].name.clone(),
                sha256: active.token.to_string(),
                expires_in_seconds: self.expires_in(&active.token, clock),
            }),
            sources: self.sources_status(clock),
            stream: self.stream_status(),
            registration: self.registration_status(),
            replay: Some(
                self.replay
                    .status(&self.cx, self.bootstrap.current().map(|bootstrap| &bootstrap.proxy)),
            ),
            generations: self.envoys.all().map(|envoy| self.generation(envoy)).collect(),
            events: Vec::new(),
        }
    }

    /// The admin address of the youngest Envoy, which is the one that has the port.
    pub fn admin_address(&self) -> Option<Address> {
        Some(self.envoys.restart().child().or(self.envoys.serving())?.process()?.admin.clone())
    }

    fn seconds_since(&self, then: Moment) -> u64 {
        (self.cx.now - then).as_secs()
    }

    fn expires_in(&self, token: &Token, clock: SystemTime) -> Option<u64> {
        if let Some(expiry) = self.login.expiry_of(token) {
            return Some((expiry - self.cx.now).as_secs());
        }
        let TokenLookup::Valid { expires } = self.tokens.sources().entry(token)?.lookup()? else {
            return None;
        };
        Some(expires?.duration_since(clock).unwrap_or_default().as_secs())
    }

    fn sources_status(&self, clock: SystemTime) -> Vec<SourceStatus> {
        let sources = self.cx.settings.sources.iter().zip(self.tokens.sources().states());
        let shown = sources.map(|(source, state)| {
            let entries =
                state.tokens().iter().filter_map(|token| self.tokens.sources().entry(token));
            let error = match source.kind {
                SourceKind::Login => self.login.error().map(ToString::to_string),
                SourceKind::Bootstrap => self.bootstrap.error().map(ToString::to_string),
                _ => state.error().map(ToString::to_string),
            };
            let has_none = source.kind == SourceKind::Bootstrap && state.is_empty_now();
            SourceStatus {
                kind: source.kind.label().into(),
                name: source.name.clone(),
                tokens: entries.map(|entry| self.token_status(entry, clock)).collect(),
                problem: error
                    .map(SourceProblem::Other)
                    .or(has_none.then_some(SourceProblem::NoToken)),
                implied: source.kind == SourceKind::NomadFile,
            }
        });
        shown.collect()
    }

    fn token_status(&self, entry: &TokenEntry, clock: SystemTime) -> TokenStatus {
        let (fate, detail) = match entry.state() {
            TokenState::Rejected { error, .. } => (Fate::Refused, Some(error.to_string())),
            _ if self.tokens.active() == Some(entry.token()) => (Fate::Active, None),
            _ if entry.lookup() == Some(TokenLookup::NotFound) => {
                (Fate::Refused, Some("Consul does not know it".into()))
            }
            TokenState::Inconclusive(error) => (Fate::Inconclusive, Some(error.to_string())),
            TokenState::Untried | TokenState::Accepted => (Fate::Spare, None),
        };
        TokenStatus {
            sha256: entry.token().to_string(),
            age_seconds: self.seconds_since(entry.first_seen()),
            expires_in_seconds: self.expires_in(entry.token(), clock),
            fate,
            detail,
        }
    }

    fn stream_status(&self) -> StreamStatus {
        let state = match self.envoys.serving().map(|envoy| envoy.session().phase()) {
            Some(Phase::Established { .. }) => StreamState::Answered,
            Some(Phase::Connecting | Phase::AwaitingResponse) => StreamState::Unanswered,
            Some(Phase::Waiting | Phase::Replaying) => StreamState::Retrying,
            Some(Phase::Closed) if self.xds.is_failing(&self.cx) => StreamState::Retrying,
            Some(Phase::Closed) | None => StreamState::Closed,
        };
        let last_ending = self.xds.last_error().map(|(at, error)| LastEnding {
            code: error.code().map(|code| code.0),
            message: error.message().to_owned(),
            seconds_ago: self.seconds_since(*at),
        });
        StreamStatus { state, failures: self.xds.failures(), last_ending }
    }

    fn registration_status(&self) -> RegistrationStatus {
        let error = self.registration.error().or(self.agent.error()).map(ToString::to_string);
        RegistrationStatus {
            state: self.registration.state(&self.cx),
            problem: error.or(self.registration.loss().cloned()),
            renewed_seconds_ago: self.registration.renewed_at().map(|at| self.seconds_since(at)),
        }
    }

    fn generation(&self, envoy: &Envoy) -> Generation {
        let is_replaced =
            self.envoys.restart().replaced().is_some_and(|parent| parent.id() == envoy.id());
        let process = envoy.process();
        Generation {
            id: envoy.id().0,
            state: match (envoy.is_live(), is_replaced) {
                (false, _) => GenerationState::Starting,
                (true, false) => GenerationState::Serving,
                (true, true) => GenerationState::Draining,
            },
            pid: process.map(|process| process.pid),
            epoch: process.map(|process| process.epoch),
            admin: process.map(|process| process.admin.to_string()),
            age_seconds: self.seconds_since(envoy.started()),
            connections: None,
            token: envoy
                .token()
                .filter(|_| envoy.bootstrap().repeats_token)
                .map(ToString::to_string),
        }
    }
}
