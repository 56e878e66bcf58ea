//! All that was seen of the node at one look, and which kind of token each registration is on.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use keeper_core::consul::ConsulError;
use keeper_core::proxy::{nomad_allocation, nomad_service};
use keeper_core::source::TokenFileError;
use keeper_core::text::one_line;
use keeper_core::token::Token;
use keeper_host::consul::acl::TokenInfo;
use keeper_host::consul::mark::loss_of;
use keeper_host::nomad::is_nomads;
use serde::Serialize;
use strum::EnumIter;

use crate::agents::{Agent, Nomad};
use crate::allocations::TaskBootstrap;
use crate::data_dir::{Key, Registrations, SavedService};
use crate::keepers::Keeper;
use crate::listing::Listing;
use crate::lookups::Lookups;
use crate::place::short;
use crate::processes::Tasks;

/// What one look at the node has shown. Whatever was not looked at is `None` or empty here, and so
/// proves nothing.
#[derive(Default)]
pub struct Inventory {
    pub taken: Option<SystemTime>,
    /// The token that the command reads with.
    pub token: Option<Token>,
    /// The token that Nomad is about to start on, if it is down and the token file is its own.
    pub next_token: Option<Token>,
    pub token_file: Option<TokenFile>,
    /// When a command that keeps running first saw that Nomad is not on that file's token.
    pub not_loaded_since: Option<SystemTime>,
    /// Tokens that the client was seen to run on, and that something still holds.
    pub nomads_tokens: Vec<Token>,
    pub lookups: Lookups,
    pub problems: Vec<Problem>,

    /// The Nomad client whose allocations these are.
    pub client: Option<Nomad>,
    /// Nomad's other agents on this machine, such as a server.
    pub other_nomads: Vec<Nomad>,
    /// Whether Nomad has ever used its data folder.
    pub has_nomad_state: bool,
    /// When the client last wrote its state.
    pub state_written: Option<SystemTime>,

    pub consul_data_dir: Option<PathBuf>,
    pub registrations: Registrations,
    pub listing: Option<Listing>,
    pub consul: Option<Agent>,
    /// The tokens that the agent has saved in `acl-tokens.json`.
    pub consuls_tokens: Vec<Token>,
    /// The token that the agent uses for requests that have none.
    pub default_token: Option<TokenInfo>,
    pub is_default_dead: bool,
    /// Tokens that may not write this node, and so cannot be the agent's own.
    pub unfit_for_the_agent: Vec<Token>,

    pub alloc_dir: PathBuf,
    /// The bootstraps of each allocation, by its ID.
    pub allocations: BTreeMap<String, Vec<TaskBootstrap>>,
    pub keepers: Vec<Keeper>,
    pub tasks: Tasks,
}

/// The file that Nomad takes its next token from.
#[derive(PartialEq)]
pub struct TokenFile {
    pub name: String,
    pub token: Result<Token, TokenFileError>,
    pub changed: Option<SystemTime>,
}

/// Something that could not be seen.
#[derive(Clone, PartialEq)]
pub struct Problem {
    pub subject: Unseen,
    /// What `--ignore` takes, if the problem is about one file or one token.
    pub id: Option<String>,
    /// The cause and the remedy.
    pub detail: String,
    /// Whether the problem can go away with nobody's help, as an outage does.
    pub may_clear: bool,
}

/// The part of the node that a problem hides.
#[derive(Clone, Copy, PartialEq)]
pub enum Unseen {
    Api,
    Token,
    Registrations,
    ConsulsTokens,
    Allocations,
    Processes,
}

/// The kind of token that a registration is on, from the best to the worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, EnumIter)]
#[serde(rename_all = "snake_case")]
pub enum TokenKind {
    /// The token that Nomad runs on.
    Current,
    Workload,
    /// Somebody else's token, or a token that Consul could not be asked about.
    Other,
    /// A token that Nomad ran on before.
    Superseded,
    Dead,
}

/// A registered proxy.
pub struct Proxy<'a> {
    pub key: &'a Key,
    pub name: &'a str,
}

impl Inventory {
    /// Notes a failed request. One problem stands for all the requests that fail.
    pub fn note_failure(&mut self, error: &ConsulError) {
        let is_refused = error.has_status(403);
        let remedy = if is_refused {
            "give --token-file a live token with agent:read, such as Nomad's present one"
        } else {
            "check the agent, and --http-addr"
        };
        if !self.problems.iter().any(|problem| problem.subject == Unseen::Api) {
            let problem = Problem::new(Unseen::Api, format!("{error}; {remedy}"));
            self.problems.push(Problem { may_clear: !is_refused, ..problem });
        }
    }

    /// Notes that Consul gave no word on one token.
    pub fn note_failure_about(&mut self, token: &Token, error: &ConsulError) {
        let id = Some(token.to_string());
        if error.is_outage() {
            self.note_failure(error);
        } else if !self.problems.iter().any(|problem| problem.id == id) {
            let detail = format!("cannot ask about the token {token}: {error}; check the agent");
            self.problems.push(Problem { id, ..Problem::new(Unseen::Token, detail) });
        }
    }

    /// How long before this look something happened.
    pub fn age_of(&self, time: SystemTime) -> Duration {
        self.taken.and_then(|now| now.duration_since(time).ok()).unwrap_or_default()
    }

    /// What Consul says of the token that the client runs on.
    pub fn nomads_info(&self) -> Option<&TokenInfo> {
        self.lookups.info(self.client.as_ref()?.token()?)
    }

    /// The time that Nomad's token has left, if it expires.
    pub fn expires_in(&self) -> Option<Duration> {
        Some(self.nomads_info()?.expires?.duration_since(self.taken?).unwrap_or_default())
    }

    /// Whether the client is seen to have no token: neither one of its own, nor Consul's default.
    pub fn shows_no_token(&self) -> bool {
        self.client.as_ref().is_some_and(|client| client.has_no_token() && client.tokens.is_empty())
            && !self.is_default_dead
    }

    /// Whether the client shows no token, and yet registers its services with one.
    pub fn is_token_hidden(&self) -> bool {
        self.shows_no_token() && self.on_agent_tokens().any(|service| service.token.is_some())
    }

    /// Whether Consul's agent token can have come from its API, and left no trace.
    pub fn hides_agent_token(&self) -> bool {
        self.listing.as_ref().is_some_and(|listing| !listing.saves_tokens)
            && self.consul.as_ref().is_some_and(|agent| !agent.has_agent_token())
    }

    /// Whether Nomad has given a proxy a token of its own.
    pub fn has_workload_token(&self, proxy_id: &str) -> bool {
        let token = self.bootstrap_of(proxy_id).and_then(|bootstrap| bootstrap.token.as_ref());
        token.is_some_and(|token| self.lookups.is_workloads(token))
    }

    /// Whether Nomad runs here, or ought to.
    pub fn has_nomad(&self) -> bool {
        self.client.is_some() || self.has_nomad_state || self.nomads_services().next().is_some()
    }

    /// Whether Nomad ought to run here, and no client is seen.
    pub fn is_nomad_down(&self) -> bool {
        self.client.is_none() && self.has_nomad()
    }

    /// Nomad's services without their sidecars. Nomad registers each together with its sidecar and
    /// its checks.
    pub fn nomads_services(&self) -> impl Iterator<Item = &SavedService> {
        let all = self.registrations.services.values();
        all.filter(|service| {
            is_nomads(&service.key.id) && !(service.is_proxy && is_sidecar(&service.key.id))
        })
    }

    /// The Nomad client's services that have no workload token.
    pub fn on_agent_tokens(&self) -> impl Iterator<Item = &SavedService> {
        self.nomads_services().filter(|service| {
            !service.key.id.starts_with("_nomad-server-")
                && !service.token.as_ref().is_some_and(|token| self.lookups.is_workloads(token))
        })
    }

    /// The entry of [`Self::nomads_services`] that is `service`, or has `service` as its sidecar.
    pub fn parent_of<'a>(&'a self, service: &'a SavedService) -> Option<&'a SavedService> {
        let id = if service.is_proxy { nomad_service(&service.key.id) } else { &service.key.id };
        self.registrations.services.get(&service.key.with_id(id)).filter(|_| is_nomads(id))
    }

    pub fn with_sidecar<'a>(
        &'a self,
        service: &'a SavedService,
    ) -> impl Iterator<Item = &'a SavedService> {
        let sidecar = service.key.with_id(format!("{}-sidecar-proxy", service.key.id));
        [service].into_iter().chain(self.registrations.services.get(&sidecar))
    }

    /// Whether one of Nomad's services is a gateway, or has a sidecar.
    pub fn has_proxy(&self, service: &SavedService) -> bool {
        self.with_sidecar(service).any(|part| part.is_proxy)
    }

    /// What one of Nomad's services would lose by a mark, as far as the data folder shows.
    pub fn loss(&self, service: &SavedService) -> Option<String> {
        let mut checks = self.with_sidecar(service).flat_map(|part| &part.checks);
        let full = "its Meta has no room for a mark; take a key out of the job's meta";
        let loss = checks.find_map(|check| loss_of(&check.key.id, &check.service_id));
        loss.or(service.has_full_meta.then(|| full.into()))
    }

    /// The agent that registered one of Nomad's services, if it runs.
    pub fn owner_of(&self, service: &SavedService) -> Option<&Nomad> {
        let server = self.other_nomads.iter().find(|nomad| nomad.is_local && !nomad.is_client);
        server.filter(|_| service.key.id.starts_with("_nomad-server-")).or(self.client.as_ref())
    }

    /// The tokens of earlier Nomad agents that Nomad's services are still on, dead or alive.
    pub fn earlier_tokens(&self) -> Vec<Token> {
        let mut earlier: Vec<Token> = Vec::new();
        for service in self.nomads_services() {
            for token in self.nomads_tokens_of(service) {
                if self.is_earlier(service, token) && !earlier.contains(token) {
                    earlier.push(token.clone());
                }
            }
        }
        earlier
    }

    /// The tokens with which Nomad registered a service, its sidecar and its checks.
    pub fn nomads_tokens_of<'a>(
        &'a self,
        service: &'a SavedService,
    ) -> impl Iterator<Item = &'a Token> {
        self.with_sidecar(service).flat_map(|part| {
            let own = part
                .checks
                .iter()
                .filter(|check| loss_of(&check.key.id, &check.service_id).is_none());
            part.token.iter().chain(own.filter_map(|check| check.token.as_ref()))
        })
    }

    fn is_earlier(&self, service: &SavedService, token: &Token) -> bool {
        let is_agents = self.lookups.info(token).is_some_and(|info| !info.is_workloads);
        is_agents
            && match self.owner_of(service) {
                Some(nomad) if nomad.tokens.is_empty() => self.lookups.is_dead(token),
                Some(nomad) => !nomad.runs_on(token),
                None => (self.next_token.as_ref())
                    .is_some_and(|next| next != token && self.lookups.is_live(next)),
            }
    }

    /// The kind of a registration's token. `earlier` is what [`Self::earlier_tokens`] gives.
    pub fn kind_of(
        &self,
        token: Option<&Token>,
        service: Option<&SavedService>,
        earlier: &[Token],
    ) -> TokenKind {
        let Some(token) = token else { return TokenKind::Other };
        let owner = service.map_or(self.client.as_ref(), |service| self.owner_of(service));
        let current =
            owner.map_or(self.next_token.as_ref() == Some(token), |nomad| nomad.runs_on(token));
        let has_left = owner.is_some_and(|nomad| !nomad.is_token_unread())
            && self.nomads_tokens.contains(token);
        if self.lookups.is_dead(token) {
            TokenKind::Dead
        } else if current {
            TokenKind::Current
        } else if self.lookups.is_workloads(token) {
            TokenKind::Workload
        } else if earlier.contains(token) || has_left {
            TokenKind::Superseded
        } else {
            TokenKind::Other
        }
    }

    /// Each service with the worst of its own token and those of its checks.
    pub fn services_by_token(&self) -> Vec<(&SavedService, TokenKind, Option<&Token>)> {
        let earlier = self.earlier_tokens();
        let services = self.registrations.services.values().map(|service| {
            let kind = |token| self.kind_of(token, Some(service), &earlier);
            let of_checks = service.checks.iter().map(|check| check.token.as_ref());
            let stale = of_checks.filter(|token| kind(*token) >= TokenKind::Superseded);
            let worst =
                stale.chain([service.token.as_ref()]).max_by_key(|token| kind(*token)).flatten();
            (service, kind(worst), worst)
        });
        services.collect()
    }

    /// The dead tokens of services and checks in Consul's configuration, each with its file.
    pub fn dead_in_configuration(&self) -> Vec<(&str, Token)> {
        let all = self.consul.iter().flat_map(Agent::registration_tokens);
        all.filter(|(_, token)| self.lookups.is_dead(token)).collect()
    }

    /// The proxies that came through the agent's API, and those from its configuration.
    pub fn proxies(&self) -> impl Iterator<Item = Proxy<'_>> {
        let saved = &self.registrations.services;
        let listed = self.listing.iter().flat_map(|listing| &listing.services);
        let configured =
            listed.filter(|service| service.is_proxy && !saved.contains_key(&service.key));
        let saved = saved
            .values()
            .filter(|service| service.is_proxy)
            .map(|service| (&service.key, &service.name));
        let all = saved.chain(configured.map(|service| (&service.key, &service.name)));
        all.map(|(key, name)| Proxy { key, name })
    }

    pub fn bootstrap_of(&self, proxy_id: &str) -> Option<&TaskBootstrap> {
        let bootstraps = self.allocations.get(nomad_allocation(proxy_id)?)?;
        bootstraps.iter().find(|bootstrap| bootstrap.proxy_id == proxy_id)
    }
}

impl Problem {
    pub fn new(subject: Unseen, detail: impl Into<String>) -> Self {
        Self { subject, id: None, detail: detail.into(), may_clear: false }
    }
}

impl Unseen {
    pub fn name(self) -> &'static str {
        match self {
            Self::Api => "Consul's API",
            Self::Token => "a token",
            Self::Registrations => "Consul's registrations",
            Self::ConsulsTokens => "Consul's saved tokens",
            Self::Allocations => "Nomad's allocations",
            Self::Processes => "the processes",
        }
    }
}

impl Proxy<'_> {
    pub fn describe(&self) -> String {
        describe(self.key, self.name, true)
    }
}

/// The name by which an operator would look for a service.
pub fn name_of(service: &SavedService) -> String {
    describe(&service.key, &service.name, service.is_proxy)
}

fn describe(key: &Key, name: &str, is_proxy: bool) -> String {
    let what = if is_proxy { "the proxy of " } else { "" };
    one_line(&match nomad_allocation(&key.id) {
        Some(allocation) => format!("{what}{name} in {}", short(allocation)),
        None => key.id.clone(),
    })
}

fn is_sidecar(service_id: &str) -> bool {
    nomad_service(service_id) != service_id
}
