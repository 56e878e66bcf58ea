//! Derives health from the machine's state. Nothing here is stored, so nothing can go stale.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use super::Supervisor;
use super::generations::Restart;
use super::protocol::Rank;
use super::settings::Reregister;
use super::xds::Ongoing;
use crate::model::health::{Condition, Reason, Status};

/// How long a stream may go unanswered, or a restart may take, before that is worth a word.
const PATIENCE: Duration = Duration::from_secs(3);

fn warning(reason: Reason, detail: impl Into<String>) -> Condition {
    Condition { status: Status::Warning, reason, detail: detail.into() }
}

fn critical(reason: Reason, detail: impl Into<String>) -> Condition {
    Condition { status: Status::Critical, reason, detail: detail.into() }
}

impl Supervisor {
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
            self.acl_not_found(),
            self.no_config().or_else(|| self.stream_fault()),
            self.servers_lost(),
            self.registration_stale(),
            self.checks_stale(),
            self.restart_pending(),
        ];
        let mut all: Vec<_> = single
            .into_iter()
            .flatten()
            .chain(self.refused_tokens())
            .chain(self.refused_updates())
            .collect();
        all.sort_by_key(|condition| (Reverse(condition.status), condition.reason));
        all
    }

    /// A warning that turns critical once it has lasted for `grace`.
    fn graced(&self, since: Instant, grace: Duration, reason: Reason, detail: String) -> Condition {
        if self.cx.now - since >= grace {
            critical(reason, detail)
        } else {
            warning(reason, detail)
        }
    }

    fn not_ready(&self) -> Option<Condition> {
        let (reason, detail) = match (&self.generations.serving, &self.generations.cold_start.cause)
        {
            _ if self.stop.is_some() => {
                (Reason::Stopping, "The keeper is stopping; send traffic elsewhere.".into())
            }
            (Some(envoy), _) if envoy.is_frozen() => {
                (Reason::EnvoyDown, "Envoy does not answer, and will be replaced.".into())
            }
            (Some(envoy), _) if envoy.live => {
                let required = &self.cx.settings.required_listeners;
                let name = required.iter().find(|name| !envoy.has_listener(name))?;
                let remedy = "check that this node and the registration support it";
                (Reason::MissingListener, format!("Envoy has no listener {name}; {remedy}."))
            }
            (_, Some(cause)) => {
                (Reason::EnvoyDown, format!("{cause}; another is starting. Read its log."))
            }
            _ => (Reason::Starting, format!("Waiting for {}.", self.awaited())),
        };
        Some(critical(reason, detail))
    }

    fn awaited(&self) -> String {
        if let Some(cause) = self.login_fault() {
            return format!("a login: {cause}");
        }
        let Some(bootstrap) = &self.supply.current else {
            let cause = self.supply.fault.as_ref();
            return cause.map_or("a bootstrap".into(), |cause| format!("a bootstrap: {cause}"));
        };
        let link = self.generations.serving.as_ref().map(|envoy| &envoy.link);
        match link.and_then(|link| link.retry.cause.as_ref()).filter(|_| self.no_config().is_none())
        {
            Some(cause) => format!("Consul: {cause}"),
            None => {
                format!("Consul to configure {}; check that it is registered", bootstrap.proxy.id)
            }
        }
    }

    /// Why there is no token to be had, if the keeper's own login should supply it.
    fn login_fault(&self) -> Option<&String> {
        self.login.retry.cause.as_ref().filter(|_| self.tokens.usable().is_none())
    }

    fn acl_not_found(&self) -> Option<Condition> {
        let words = self.feed.not_found.as_ref()?;
        // Code 10 shows that a later token got in, so the registration is then the fault to name.
        let stale = self.registration_stale().is_some_and(|it| it.status == Status::Critical);
        if stale && self.tokens.usable().is_some() {
            return None;
        }
        let remedy = match self.login_fault() {
            Some(cause) => format!("the login works: {cause}"),
            None => "a valid token is supplied".into(),
        };
        let detail = format!("Consul says: {words}. Envoy gets no updates until {remedy}.");
        Some(critical(Reason::AclNotFound, detail))
    }

    /// Once Consul holds a stream open in silence, the last one's ending is out of date.
    fn no_config(&self) -> Option<Condition> {
        let since = self.feed.silent_since.filter(|since| self.cx.now - *since >= PATIENCE)?;
        let since = self.feed.outage.as_ref().map_or(since, |outage| outage.since);
        let detail = "Consul does not answer; check that the proxy is registered with this agent.";
        Some(self.graced(since, self.cx.settings.outage_grace, Reason::NoConfig, detail.into()))
    }

    fn stream_fault(&self) -> Option<Condition> {
        let Some(Ongoing { since, words }) = &self.feed.denied else {
            return self.feed.outage.as_ref().map(|outage| self.unreachable(outage));
        };
        let detail = format!("Consul says: {words}. Supply a token with service:write.");
        Some(self.graced(*since, self.cx.settings.auth_grace, Reason::PermissionDenied, detail))
    }

    fn servers_lost(&self) -> Option<Condition> {
        self.agent.servers_lost.as_ref().map(|outage| self.unreachable(outage))
    }

    fn unreachable(&self, Ongoing { since, words }: &Ongoing) -> Condition {
        let detail = format!("{words}. Envoy keeps its last configuration; check Consul.");
        self.graced(*since, self.cx.settings.outage_grace, Reason::ConsulUnreachable, detail)
    }

    fn registration_stale(&self) -> Option<Condition> {
        let Ongoing { since, words } = self.registration.stale.as_ref()?;
        let settings = &self.cx.settings;
        let remedy = match &self.registration.retry.cause {
            _ if settings.reregister == Reregister::Never => "Register it again".into(),
            _ if !settings.has_http => "Register it again, or set --http-addr".into(),
            Some(cause) => format!("Register it again, as the keeper cannot: {cause}"),
            None => "The keeper is registering it again".into(),
        };
        let detail = format!("The service's registration token seems dead: {words}. {remedy}.");
        Some(self.graced(*since, settings.auth_grace, Reason::RegistrationStale, detail))
    }

    fn checks_stale(&self) -> Option<Condition> {
        let detail = "The service's checks are still on a dead token; register them again.";
        self.registration.checks_are_stale().then(|| warning(Reason::ChecksStale, detail))
    }

    fn refused_tokens(&self) -> Vec<Condition> {
        let active = self.tokens.active.as_ref().filter(|_| self.tokens.usable().is_some());
        let Some(active) = active else { return Vec::new() };
        let name = |rank: Rank| &self.cx.settings.sources[rank.0].name;
        let conditions = self.tokens.rejected(&self.cx).map(|(candidate, record, ending)| {
            let (token, source, used) = (&candidate.token, name(candidate.rank), name(active.rank));
            let refusal = format!("Consul refuses token {token} from {source}: {ending}");
            if record.died && candidate.rank < active.rank {
                warning(Reason::TokenFallback, format!("{refusal}. Replace it; {used} stands in."))
            } else {
                warning(
                    Reason::CandidateRejected,
                    format!("{refusal}. Replace it; the working one stays."),
                )
            }
        });
        conditions.collect()
    }

    fn restart_pending(&self) -> Option<Condition> {
        if let Some(fault) = self.supply.blocking_fault(&self.cx) {
            let detail = format!("Envoy keeps its last bootstrap: {fault}.");
            return Some(warning(Reason::RestartPending, detail));
        }
        let generations = &self.generations;
        let wanted = self.supply.wanted(&self.cx, &self.tokens).filter(|_| self.stop.is_none())?;
        let why = generations.why_restart(&self.cx, &wanted)?;
        let obstacle = match &generations.beside {
            Restart::Newcomer(envoy) if self.cx.now - envoy.started < PATIENCE => None,
            Restart::Newcomer(_) => Some("the new Envoy is slow to start".into()),
            // The stream is only resuming with a new token.
            _ if self.feed.failures == 0 && !generations.is_established() => None,
            _ => generations.obstacle(&self.cx, &wanted),
        };
        let cause = obstacle.or_else(|| generations.restart.cause.clone())?;
        let detail = format!("A hot restart is due, because {why}, but {cause}.");
        Some(warning(Reason::RestartPending, detail))
    }

    fn refused_updates(&self) -> impl Iterator<Item = Condition> {
        let rejections =
            self.generations.serving.iter().flat_map(|envoy| &envoy.link.rejections.reasons);
        rejections.map(|(kind, error)| {
            let detail = format!("Envoy refused a {kind} update: {error}. Correct it in Consul.");
            warning(Reason::ConfigRejected, detail)
        })
    }
}
