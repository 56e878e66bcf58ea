//! Derives health from the supervisor's state. Nothing here is stored, so nothing can go stale.

use std::cmp::Reverse;
use std::time::Duration;

use super::holder::Presence;
use super::registration::StaleCause;
use super::restart::Restart;
use super::settings::Reregister;
use super::sources::TokenState;
use super::xds::{graced, unreachable};
use super::{Supervisor, nack};
use crate::address::Address;
use crate::consul::{ConsulError, TokenLookup};
use crate::envoy::RestartCause;
use crate::grpc::Code;
use crate::health::{Condition, Reason};
use crate::ids::Rank;
use crate::policy::{SLOW_PROOF, SLOW_RESTART};
use crate::source::{SourceKind, TokenSource};

impl Supervisor {
    /// The worst condition, or `ok` if there is none.
    pub fn health(&self) -> Condition {
        let worst = self.conditions().into_iter().next();
        worst.unwrap_or_else(|| Condition::ok("Envoy serves, and Consul feeds it."))
    }

    /// All that is wrong, worst first.
    pub fn conditions(&self) -> Vec<Condition> {
        let single = [
            self.unproven_token(),
            self.acl_not_found(),
            self.deregistered(),
            self.xds.condition(&self.cx, self.silence_remedy(), self.is_through_nomad()),
            self.agent.no_leader().map(|outage| unreachable(&self.cx, outage, "Consul")),
            self.registration_stale().or_else(|| self.registration_left_behind()),
            self.checks_stale(),
            self.nomad_silent(),
            self.restart_pending(),
        ];
        let mut all: Vec<Condition> =
            self.envoy_conditions().into_iter().chain(single).flatten().collect();
        all.extend(self.rejected_tokens());
        all.extend(self.dead_nomad_tokens());
        all.extend(self.rejected_updates());
        all.sort_by_key(|condition| (Reverse(condition.status), condition.reason));
        all
    }

    fn unproven_token(&self) -> Option<Condition> {
        self.tokens.usable()?;
        let (candidate, entry) = self.tokens.candidates().find(|(_, entry)| {
            entry.unproven_since().is_some_and(|since| self.cx.now - since >= SLOW_PROOF)
        })?;
        let cause = match entry.state() {
            TokenState::Inconclusive(error) => error.to_string(),
            _ => "Consul has not answered".into(),
        };
        let token = &candidate.token;
        let source = &self.source(candidate.rank).name;
        let detail = format!(
            "Token {token} from {source} is still unproven: {cause}. Do not delete the old one yet."
        );
        Some(Condition::warning(Reason::CandidateUnproven, detail))
    }

    /// Why there is no token to be had, if the keeper's own login should supply it.
    pub(super) fn login_error(&self) -> Option<&ConsulError> {
        self.login.error().filter(|_| self.tokens.usable().is_none())
    }

    fn acl_not_found(&self) -> Option<Condition> {
        let message = self.xds.not_found()?;
        // If the registration is stale and the active token is not refused, the registration is at fault.
        let is_stale = self.registration_stale().is_some_and(|stale| stale.is_critical());
        if is_stale && self.tokens.usable().is_some() {
            return None;
        }
        let remedy = self
            .tokens
            .sources()
            .offered()
            .find_map(|(candidate, _)| self.nomad_remedy(candidate.rank));
        let until = match (self.login_error(), remedy) {
            (Some(error), _) => format!("the login works: {error}"),
            (None, Some(remedy)) => format!("a valid token is supplied: {remedy}"),
            (None, None) => "a valid token is supplied".into(),
        };
        let detail = format!("Consul says: {message}. Envoy gets no updates until {until}.");
        Some(Condition::critical(Reason::AclNotFound, detail))
    }

    /// Consul is silent about a proxy that it does not have, or cannot fetch anything for.
    pub(super) fn silence_remedy(&self) -> &'static str {
        if self.registration.holder().presence() == Presence::Registered {
            "the proxy is registered, so the registration's token may be missing, dead or short \
             of rights. Register the service again with a token that has service:write"
        } else {
            "check that the proxy is registered with this agent"
        }
    }

    /// Consul leaves the stream of a deregistered proxy open, and sends nothing more (Consul 1.8.7,
    /// `agent/proxycfg/manager.go`).
    fn deregistered(&self) -> Option<Condition> {
        let Presence::Deregistered { since } = self.registration.holder().presence() else {
            return None;
        };
        let detail = "The proxy is no longer registered with the agent, so Envoy gets no updates. \
                      Register it again, or stop the keeper.";
        let grace = self.cx.settings.outage_grace;
        Some(graced(self.cx.now - since, grace, Reason::NoConfig, detail.into()))
    }

    fn registration_stale(&self) -> Option<Condition> {
        let stale = self.registration.stale()?;
        let settings = &self.cx.settings;
        let again = if self.is_registered_by_nomad() {
            "Restart the Nomad client with a valid token, and run `envoy-keeper node release`"
        } else if stale.cause == StaleCause::TokenDied {
            "Register it again with a live token, and then send the keeper SIGHUP"
        } else {
            "Register it again"
        };
        let remedy = match self.registration.error() {
            _ if settings.reregister == Reregister::Never => again.into(),
            _ if !settings.has_http => format!("{again}, or set --http-addr"),
            Some(error) => format!("{again}, as the keeper cannot: {error}"),
            None if self.registration.is_being_renewed() => "The keeper is renewing it".into(),
            None => again.into(),
        };
        let detail =
            format!("The service's registration token seems dead: {}. {remedy}.", stale.cause);
        // The service may never have been on the token that died.
        let is_certain = stale.cause != StaleCause::TokenDied;
        let grace = if is_certain { settings.auth_grace } else { Duration::MAX };
        Some(graced(self.cx.now - stale.since, grace, Reason::RegistrationStale, detail))
    }

    fn registration_left_behind(&self) -> Option<Condition> {
        let error = self.registration.cannot_move_to(self.tokens.usable()?)?;
        let detail = format!(
            "The proxy may be on an earlier token. Register it again, as the keeper cannot: {error}."
        );
        Some(Condition::warning(Reason::RegistrationStale, detail))
    }

    fn checks_stale(&self) -> Option<Condition> {
        let remedy = if self.is_registered_by_nomad() {
            "restart the Nomad client with a valid token"
        } else {
            "register the service again with a live token"
        };
        let detail = format!(
            "The registration's token seems dead. The proxy has moved, but not the checks that \
             its owner defined, so their results may not reach DNS or the mesh; {remedy}."
        );
        self.registration
            .checks_are_stale()
            .then(|| Condition::warning(Reason::ChecksStale, detail))
    }

    fn nomad_silent(&self) -> Option<Condition> {
        let detail = "Nomad has not registered the service again. Its own token may be dead: \
                      restart the Nomad client with a new token.";
        let is_silent = self.registration.nomad_is_silent(&self.cx);
        is_silent.then(|| Condition::warning(Reason::NomadSilent, detail))
    }

    /// Warns of each candidate that Consul refuses while another token works.
    fn rejected_tokens(&self) -> Vec<Condition> {
        let active = self.tokens.active_candidate().filter(|_| self.tokens.usable().is_some());
        let Some(active) = active else { return Vec::new() };
        let rejected = self.tokens.candidates().filter_map(|(candidate, entry)| {
            let error = entry.rejection()?;
            let source = self.source(candidate.rank);
            // Nomad's token for templates often lacks service:write, and was never meant for this.
            let is_unasked = source.kind == SourceKind::NomadFile && !entry.ever_accepted();
            if is_unasked && error.code() == Some(Code::PERMISSION_DENIED) {
                return None;
            }
            let refusal =
                format!("Consul refuses token {} from {}: {error}", entry.token(), source.name);
            let remedy = self.nomad_remedy(candidate.rank).map(|remedy| format!(": {remedy}"));
            let remedy = format!("Replace it{}", remedy.unwrap_or_default());
            Some(if entry.was_rejected_while_active() && candidate.rank < active.rank {
                let detail =
                    format!("{refusal}. {remedy}; {} stands in.", self.source(active.rank).name);
                Condition::warning(Reason::TokenFallback, detail)
            } else {
                let detail = format!("{refusal}. {remedy}; the working one stays.");
                Condition::warning(Reason::CandidateRejected, detail)
            })
        });
        rejected.collect()
    }

    /// Warns if Nomad's own token has died while the stream runs on a better one.
    fn dead_nomad_tokens(&self) -> Option<Condition> {
        let active = self.tokens.active_candidate().filter(|_| self.tokens.usable().is_some())?;
        self.tokens.sources().offered().find_map(|(lesser, entry)| {
            let source = self.source(lesser.rank);
            let is_dead =
                entry.lookup() == Some(TokenLookup::NotFound) && lesser.rank > active.rank;
            let remedy = self.nomad_remedy(lesser.rank).filter(|_| is_dead)?;
            let detail =
                format!("Nomad's token {} from {} is dead; {remedy}.", lesser.token, source.name);
            Some(Condition::warning(Reason::CandidateRejected, detail))
        })
    }

    fn restart_pending(&self) -> Option<Condition> {
        if let Some(error) = self.bootstrap.blocking_error() {
            let detail = format!("Envoy keeps its last bootstrap: {error}.");
            return Some(Condition::warning(Reason::RestartPending, detail));
        }
        let desired = self.bootstrap.desired(&self.tokens).filter(|_| self.shutdown.is_none())?;
        let cause = self
            .envoys
            .restart_cause(&self.cx, &desired)
            .filter(|cause| *cause != RestartCause::TokenIfFree)?;
        let is_established =
            self.envoys.serving().is_some_and(|envoy| envoy.session().is_established());
        let obstacle = match (self.envoys.restart(), self.envoys.restart().child()) {
            (_, Some(child)) if self.cx.now - child.started() < SLOW_RESTART => None,
            (Restart::Starting { missing: Some(missing), .. }, _) => {
                Some(format!("the new Envoy is slow to start: it lacks {missing}"))
            }
            (_, Some(_)) => Some("the new Envoy is slow to start".into()),
            // The stream is only resuming.
            _ if self.xds.failures() == 0 && !is_established => {
                self.envoys.no_hot_restart(&self.cx).cloned()
            }
            _ => self.envoys.restart_obstacle(&self.cx, &desired, cause),
        };
        let obstacle = obstacle.or_else(|| self.envoys.restart_error().map(ToString::to_string))?;
        let detail = format!("A hot restart is due, because {}, but {obstacle}.", cause.text());
        Some(Condition::warning(Reason::RestartPending, detail))
    }

    fn rejected_updates(&self) -> impl Iterator<Item = Condition> {
        let nacks = self.envoys.serving().into_iter().flat_map(|envoy| envoy.session().nacks());
        nacks.map(|(kind, error)| {
            let detail =
                format!("Envoy refused a {kind} update: {error}. {}.", nack::remedy(error));
            Condition::warning(Reason::ConfigRejected, detail)
        })
    }

    fn source(&self, rank: Rank) -> &TokenSource {
        &self.cx.settings.sources[rank.0]
    }

    pub(super) fn is_registered_by_nomad(&self) -> bool {
        self.bootstrap.current().is_some_and(|bootstrap| bootstrap.proxy.is_registered_by_nomad())
    }

    /// Whether the stream goes through the socket on which Nomad forwards it to Consul.
    fn is_through_nomad(&self) -> bool {
        let mut addresses =
            self.bootstrap.current().into_iter().flat_map(|bootstrap| &bootstrap.consul);
        addresses.any(|address| matches!(address, Address::Unix(path) if path.ends_with("alloc/tmp/consul_grpc.sock")))
    }

    fn nomad_remedy(&self, rank: Rank) -> Option<&'static str> {
        self.source(rank).kind.nomad_remedy().filter(|_| self.is_registered_by_nomad())
    }
}
