//! Derives health from the machine's state. Nothing here is stored, so nothing can go stale.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use super::Machine;
use super::advance::wanted;
use super::generations::{Beside, Wanted};
use super::settings::Reregister;
use crate::health::Status::{Critical, Warning};
use crate::health::{Condition, Reason, Status};

/// How long a stream may go unanswered before that is worth a word.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Default)]
struct Found(Vec<Condition>);

impl Found {
    fn add(&mut self, status: Status, reason: Reason, detail: impl Into<String>) {
        self.0.push(Condition { status, reason, detail: detail.into() });
    }
}

impl Machine {
    pub fn health(&self) -> Condition {
        let worst = self.conditions().into_iter().next();
        worst.unwrap_or_else(|| Condition::ok("Envoy serves, and Consul feeds it."))
    }

    /// Whether Envoy can carry traffic, whatever Consul says.
    pub fn readiness(&self) -> Condition {
        let mut found = Found::default();
        self.process_conditions(&mut found);
        found.0.into_iter().next().unwrap_or_else(|| Condition::ok("Envoy can carry traffic."))
    }

    /// All that is wrong, worst first.
    pub fn conditions(&self) -> Vec<Condition> {
        let mut found = Found::default();
        self.process_conditions(&mut found);
        self.stream_conditions(&mut found);
        self.token_conditions(&mut found);
        self.restart_conditions(&mut found);
        found.0.sort_by_key(|condition| (Reverse(condition.status), condition.reason));
        found.0
    }

    fn after(&self, since: Instant, grace: Duration) -> Status {
        if self.cx.now - since >= grace { Critical } else { Warning }
    }

    fn process_conditions(&self, found: &mut Found) {
        if self.stop.is_some() {
            return found.add(
                Critical,
                Reason::Stopping,
                "The keeper is stopping; send traffic elsewhere.",
            );
        }
        match (&self.generations.serving, &self.generations.cold_start.cause) {
            (Some(envoy), _) if envoy.is_frozen() => {
                let detail = "Envoy does not answer; it is replaced unless it recovers.";
                found.add(Critical, Reason::EnvoyDown, detail);
            }
            (Some(envoy), _) if envoy.live => {
                let required = self.cx.settings.required_listeners.iter();
                for name in required.filter(|name| !envoy.has_listener(name)) {
                    let detail = format!(
                        "Envoy has no listener {name}; check that this node and the registration support it."
                    );
                    found.add(Critical, Reason::MissingListener, detail);
                }
            }
            (_, Some(cause)) => {
                found.add(
                    Critical,
                    Reason::EnvoyDown,
                    format!("{cause}; another is starting. Read its log."),
                );
            }
            _ => found.add(Critical, Reason::Starting, format!("Waiting for {}.", self.awaited())),
        }
    }

    /// Why there is no token to be had, if the keeper's own login should supply it.
    fn login_fault(&self) -> Option<&String> {
        self.login.retry.cause.as_ref().filter(|_| self.tokens.usable().is_none())
    }

    fn awaited(&self) -> String {
        if let Some(cause) = self.login_fault() {
            return format!("a login: {cause}");
        }
        let link = self.generations.serving.as_ref().map(|envoy| &envoy.link);
        match (
            &self.supply.current,
            &self.supply.fault,
            link.and_then(|it| it.retry.cause.as_ref()),
        ) {
            (None, Some(fault), _) => format!("a bootstrap: {fault}"),
            (None, None, _) => "a bootstrap".into(),
            (_, _, Some(cause)) => format!("Consul: {cause}"),
            (Some(bootstrap), ..) => {
                format!("Consul to configure {}; check that it is registered", bootstrap.proxy.id)
            }
        }
    }

    fn stream_conditions(&self, found: &mut Found) {
        let (feed, settings) = (&self.feed, &self.cx.settings);
        let stale = self
            .registration
            .stale
            .as_ref()
            .map(|it| (self.after(it.since, settings.auth_grace), it));
        // Code 10 shows that a later token got in, so the registration is then the fault to name.
        let outlived = matches!(stale, Some((Critical, _))) && self.tokens.usable().is_some();
        if let Some(words) = feed.not_found.as_ref().filter(|_| !outlived) {
            let remedy = self.login_fault().map_or("a valid token is supplied".into(), |cause| {
                format!("the login works: {cause}")
            });
            let detail = format!("Consul says: {words}. Envoy gets no updates until {remedy}.");
            found.add(Critical, Reason::AclNotFound, detail);
        }
        // Once Consul holds a stream open in silence, the last one's ending is out of date.
        let silent_since = feed.silent_since.filter(|since| self.cx.now - *since >= PATIENCE);
        if let Some(denied) = feed.denied.as_ref().filter(|_| silent_since.is_none()) {
            let detail =
                format!("Consul says: {}. Supply a token with service:write.", denied.words);
            found.add(
                self.after(denied.since, settings.auth_grace),
                Reason::PermissionDenied,
                detail,
            );
        }
        if let Some((status, evidence)) = stale {
            let remedy = match &self.registration.retry.cause {
                _ if !settings.has_http => {
                    "Register the service again, or set --http-addr so that the keeper can".into()
                }
                _ if settings.reregister == Reregister::Never => {
                    "Register the service again".into()
                }
                Some(cause) => {
                    format!("Register the service again, since the keeper cannot: {cause}")
                }
                None => "The keeper is registering it again".into(),
            };
            let detail = format!(
                "The token that registered the service seems dead: {}. {remedy}.",
                evidence.words
            );
            found.add(status, Reason::RegistrationStale, detail);
        }
        for outage in
            feed.outage.iter().filter(|_| silent_since.is_none()).chain(&self.agent.servers_lost)
        {
            let detail = format!(
                "{}. Envoy keeps its last configuration; check Consul and the way to it.",
                outage.words
            );
            found.add(
                self.after(outage.since, settings.outage_grace),
                Reason::ConsulUnreachable,
                detail,
            );
        }
        if let Some(since) = silent_since {
            let since = feed.outage.as_ref().map_or(since, |outage| outage.since);
            let detail = "Consul does not answer the stream; check that the proxy is registered with this agent.";
            found.add(self.after(since, settings.outage_grace), Reason::NoConfig, detail);
        }
    }

    fn token_conditions(&self, found: &mut Found) {
        if self.registration.checks_are_stale() {
            let detail = "The service's checks are still on a dead token; register them again, or restart the allocation.";
            found.add(Warning, Reason::ChecksStale, detail);
        }
        let Some(active) = self.tokens.active.as_ref().filter(|_| self.tokens.usable().is_some())
        else {
            return;
        };
        let name = |rank: super::Rank| &self.cx.settings.sources[rank.0].name;
        for (candidate, record, ending) in self.tokens.rejected(&self.cx) {
            let (reason, lead) = match record.died && candidate.rank < active.rank {
                true => (
                    Reason::TokenFallback,
                    format!("The token from {} stands in", name(active.rank)),
                ),
                false => (Reason::CandidateRejected, "The working token stays".into()),
            };
            let (token, source) = (&candidate.token, name(candidate.rank));
            let detail = format!(
                "{lead}, as Consul refuses token {token} from {source}: {ending}. Replace it."
            );
            found.add(Warning, reason, detail);
        }
    }

    fn restart_conditions(&self, found: &mut Found) {
        let generations = &self.generations;
        let token = self.settled_token();
        if let Some(fault) = self.supply.blocking_fault(&self.cx) {
            found.add(
                Warning,
                Reason::RestartPending,
                format!("Envoy keeps its last bootstrap: {fault}."),
            );
        } else if let Some(wanted) =
            wanted(&self.cx, &self.supply, token.as_ref()).filter(|_| self.stop.is_none())
            && let Some(why) = generations.why_restart(&self.cx, &wanted)
        {
            let hindered = match &generations.beside {
                // An ordinary restart takes a moment, and is no news.
                Beside::Newcomer(envoy) => (self.cx.now - envoy.started >= PATIENCE)
                    .then(|| "the new Envoy is slow to start".into()),
                // The stream is only resuming with a new token.
                _ if self.feed.failures == 0 && !generations.is_fed() => None,
                _ => generations.obstacle(&self.cx, &Wanted { hindrance: None, ..wanted }),
            };
            if let Some(cause) = hindered.or_else(|| generations.restart.cause.clone()) {
                found.add(
                    Warning,
                    Reason::RestartPending,
                    format!("A hot restart is due, because {why}, but {cause}."),
                );
            }
        }
        for (kind, error) in generations.serving.iter().flat_map(|envoy| &envoy.link.rejections) {
            let detail = format!(
                "Envoy refused a {kind} update: {error}. Correct the configuration in Consul."
            );
            found.add(Warning, Reason::ConfigRejected, detail);
        }
    }
}
