//! Derives health from the supervisor's state. Nothing here is stored, so nothing can go stale.

use std::cmp::Reverse;
use std::time::Duration;

use super::Supervisor;
use super::envoy::Envoy;
use super::listeners::Stopped;
use super::liveness::Liveness;
use super::restart::Restart;
use super::settings::Reregister;
use super::sources::TokenState;
use super::xds::{graced, unreachable};
use crate::model::consul::{ConsulError, TokenLookup};
use crate::model::grpc::Code;
use crate::model::health::{Condition, REDIRECTED, Reason};
use crate::model::ids::Rank;
use crate::model::nack;
use crate::model::source::{SourceKind, TokenSource};
use crate::model::text::one_line;
use crate::model::xds::TypeUrl;

/// How long a restart may take before health warns of it.
const SLOW_RESTART: Duration = Duration::from_secs(3);
/// How long a new token may go without a verdict. Consul can hold a probe for 30 s.
const SLOW_PROOF: Duration = Duration::from_secs(40);

impl Supervisor {
    /// The worst condition, or `ok` if there is none.
    pub fn health(&self) -> Condition {
        let worst = self.conditions().into_iter().next();
        worst.unwrap_or_else(|| Condition::ok("Envoy serves, and Consul feeds it."))
    }

    /// Whether Envoy can carry traffic, whatever Consul says.
    pub fn readiness(&self) -> Condition {
        self.not_ready().unwrap_or_else(|| Condition::ok("Envoy can carry traffic."))
    }

    /// All that is wrong, worst first.
    pub fn conditions(&self) -> Vec<Condition> {
        let single = [
            self.not_ready(),
            self.redirected(),
            self.envoy_busy(),
            self.worker_stuck(),
            self.listener_not_open(),
            self.leaf_expired(),
            self.unproven_token(),
            self.acl_not_found(),
            self.xds.condition(&self.cx),
            self.agent.no_leader().map(|outage| unreachable(&self.cx, outage)),
            self.registration_stale(),
            self.checks_stale(),
            self.nomad_silent(),
            self.restart_pending(),
        ];
        let mut all: Vec<Condition> = single.into_iter().flatten().collect();
        all.extend(self.rejected_tokens());
        all.extend(self.dead_nomad_tokens());
        all.extend(self.rejected_updates());
        all.sort_by_key(|condition| (Reverse(condition.status), condition.reason));
        all
    }

    fn not_ready(&self) -> Option<Condition> {
        let (reason, detail) = match (self.envoys.serving(), self.envoys.last_crash()) {
            _ if self.shutdown.is_some() => {
                (Reason::Stopping, "The keeper is stopping; send traffic elsewhere.".into())
            }
            (Some(envoy), _) if envoy.liveness() == Liveness::Frozen => (
                Reason::EnvoyDown,
                "Envoy's workers do not answer, and it will be replaced.".into(),
            ),
            (Some(envoy), _) if envoy.is_live() => return self.not_listening(envoy),
            (_, Some(crash)) => {
                let detail = format!("Envoy {}; another is starting. Read its log.", crash.message);
                (Reason::EnvoyDown, detail)
            }
            _ => (Reason::Starting, format!("Waiting for {}.", self.awaited())),
        };
        Some(Condition::critical(reason, detail))
    }

    /// Envoy calls itself live once it has given up waiting, even with no listener at all.
    fn not_listening(&self, envoy: &Envoy) -> Option<Condition> {
        let listeners = envoy.listeners();
        let refused = envoy.session().nacks().iter().find(|(kind, _)| kind.is(TypeUrl::LISTENER));
        // Consul sends an empty list of listeners only to a gateway. The list also looks empty
        // after an update that the keeper could not read.
        let is_gateway = self.gateway().is_some()
            || listeners.has_empty_list()
                && !envoy.bootstrap().proxy.is_sidecar()
                && envoy.unknown_parts(&self.cx).next().is_none();
        let may_have_none = is_gateway && listeners.are_given && refused.is_none();
        let has_some = listeners.has_dynamic(envoy.bootstrap()) || may_have_none;
        let detail = if let Some(stopped) = listeners.stopped() {
            match stopped {
                Stopped::Drained => "Envoy's listeners were drained through its admin port. \
                                     To have them serve again, send SIGHUP or restart the task."
                    .into(),
                Stopped::NotAccepting => "Envoy accepts no new connection. Look at its limits on \
                                          open files and connections, and at its overload manager."
                    .into(),
            }
        } else if has_some && !listeners.is_public_missing() {
            let required = &self.cx.settings.required_listeners;
            let name = required.iter().find(|name| !listeners.has(name))?;
            let remedy = "check that this node and the registration support it";
            format!("Envoy has no listener {name}; {remedy}.")
        } else if let Some((_, error)) = refused {
            format!("Envoy has no listener for its traffic: {error}. {}.", nack::remedy(error))
        } else if let Some(name) = listeners.missing() {
            not_open(name)
        } else {
            return Some(Condition::critical(
                Reason::Starting,
                format!("Waiting for {}.", self.awaited()),
            ));
        };
        Some(Condition::critical(Reason::MissingListener, detail))
    }

    /// Names a token file that gives no token while there is no other. Consul then hides the
    /// proxy's registration, which looks as if the proxy were not registered.
    fn missing_token_file(&self) -> Option<String> {
        let mut sources = self.cx.settings.sources.iter().zip(self.tokens.sources().states());
        let (source, state) = sources.find(|(source, _)| source.kind == SourceKind::TokenFile)?;
        let error = state.error().filter(|_| self.tokens.active().is_none())?;
        Some(format!(". There is no token from {}: it {error}", source.name))
    }

    fn awaited(&self) -> String {
        if let Some(error) = self.login_error() {
            return format!("a login: {error}");
        }
        let Some(bootstrap) = self.bootstrap.current() else {
            let error = self.bootstrap.error();
            let awaited =
                error.map_or("a bootstrap".into(), |error| format!("a bootstrap: {error}"));
            return awaited + &self.missing_token_file().unwrap_or_default();
        };
        let id = &bootstrap.proxy.id;
        let has_empty_list =
            self.envoys.serving().is_some_and(|envoy| envoy.listeners().has_empty_list());
        match self.envoys.serving().map(Envoy::session) {
            Some(_) if has_empty_list && self.gateway().is_none() => format!(
                "a listener, as Consul has none for {id}. If that is a gateway with no route yet, \
                 add --gateway api, or set ENVOY_KEEPER_GATEWAY=api"
            ),
            Some(session) if session.is_established() => {
                format!("Envoy to open the listeners of {id}")
            }
            Some(session)
                if !self.xds.is_silent(&self.cx)
                    && let Some(error) = session.error() =>
            {
                format!("Consul: {error}")
            }
            _ => format!("Consul to configure {id}; check that it is registered"),
        }
    }

    /// The redirection may well be why Envoy does not get ready, and is then critical too.
    fn redirected(&self) -> Option<Condition> {
        let condition = match self.not_ready() {
            _ if !self.cx.settings.is_redirected || self.shutdown.is_some() => return None,
            Some(_) => Condition::critical,
            None => Condition::warning,
        };
        Some(condition(Reason::Redirected, REDIRECTED))
    }

    fn envoy_busy(&self) -> Option<Condition> {
        self.envoys.serving().filter(|envoy| envoy.liveness() == Liveness::Busy)?;
        let detail = "Envoy's main thread is busy, so updates wait, but its workers serve. \
                      Look for a large update, a blocked file or too little CPU.";
        Some(Condition::warning(Reason::EnvoyBusy, detail))
    }

    fn worker_stuck(&self) -> Option<Condition> {
        self.envoys.serving().filter(|envoy| envoy.has_stuck_worker())?;
        let detail = "One of Envoy's workers is stuck, and the connections that it has hang. \
                      Look for a filter that loops or blocks.";
        Some(Condition::warning(Reason::WorkerStuck, detail))
    }

    /// Warns of a listener that Envoy can serve without. A refused listener has its own condition.
    fn listener_not_open(&self) -> Option<Condition> {
        let serving = self.envoys.serving().filter(|envoy| envoy.session().nacks().is_empty())?;
        let name = serving.listeners().missing().filter(|_| self.not_ready().is_none())?;
        Some(Condition::warning(Reason::MissingListener, not_open(name)))
    }

    fn leaf_expired(&self) -> Option<Condition> {
        self.envoys.serving()?.leaf().reading.filter(|leaf| leaf.expires() <= self.cx.now)?;
        let detail = "Envoy's leaf certificate has expired, so no new connection in the mesh \
                      succeeds. Check Consul, its CA, and the token that registered the service.";
        Some(Condition::critical(Reason::LeafExpired, detail))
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
        let (token, source) = (&candidate.token, &self.source(candidate.rank).name);
        let detail = format!(
            "Token {token} from {source} is still unproven: {cause}. Do not delete the old one yet."
        );
        Some(Condition::warning(Reason::CandidateUnproven, detail))
    }

    /// Why there is no token to be had, if the keeper's own login should supply it.
    fn login_error(&self) -> Option<&ConsulError> {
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

    fn registration_stale(&self) -> Option<Condition> {
        let (stale, settings) = (self.registration.stale()?, &self.cx.settings);
        let again = if self.is_registered_by_nomad() {
            "Restart the Nomad client with a valid token, and run `envoy-keeper node release`"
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
        Some(graced(
            self.cx.now - stale.since,
            settings.auth_grace,
            Reason::RegistrationStale,
            detail,
        ))
    }

    fn checks_stale(&self) -> Option<Condition> {
        let remedy = if self.is_registered_by_nomad() {
            "restart the Nomad client with a valid token"
        } else {
            "register them again"
        };
        let detail = format!("The service's checks are still on a dead token; {remedy}.");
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
            let (error, source) = (entry.rejection()?, self.source(candidate.rank));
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
        let cause = self.envoys.restart_cause(&self.cx, &desired)?;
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

    fn is_registered_by_nomad(&self) -> bool {
        self.bootstrap.current().is_some_and(|bootstrap| bootstrap.proxy.is_registered_by_nomad())
    }

    fn nomad_remedy(&self, rank: Rank) -> Option<&'static str> {
        self.source(rank).kind.nomad_remedy().filter(|_| self.is_registered_by_nomad())
    }
}

fn not_open(listener: &str) -> String {
    let remedy = "Find out why its routes or its secrets do not arrive";
    format!("Envoy has not opened the listener {}. {remedy}.", one_line(listener))
}
