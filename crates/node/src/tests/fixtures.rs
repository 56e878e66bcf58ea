//! A sound node, and the changes that the tests make to it.
//!
//! Times are in seconds. The tokens were made at 500, both agents began at 1000, Nomad wrote its
//! services and its bootstrap at 1001, and the look is at 2000.

use std::time::{Duration, Instant, SystemTime};

use keeper_core::consul::ConsulError;
use keeper_core::health::{Condition, Reason};
use keeper_core::json::label;
use keeper_core::source::SourceKind;
use keeper_core::status::{ActiveToken, Fate, SourceProblem, SourceStatus, Status, TokenStatus};
use keeper_core::token::Token;
use keeper_host::consul::acl::TokenInfo;
use keeper_host::env::Env;
use keeper_host::hcl::Block;
use serde_json::json;

use crate::agents::{Agent, ConfigText, Nomad, NomadToken};
use crate::allocations::TaskBootstrap;
use crate::data_dir::{Key, SavedCheck, SavedService};
use crate::holder::Holder;
use crate::inventory::{Inventory, Problem, TokenFile, Unseen};
use crate::keepers::Keeper;
use crate::listing::{ListedCheck, ListedService, Listing};
use crate::lookups::Lookup;
use crate::origin::Origin;
use crate::place::Place;
use crate::processes::TaskProcess;
use crate::socket::SocketError;

pub const ALLOCATION: &str = "0e0e0e0e-0000-0000-0000-000000000000";
pub const WEB: &str = "_nomad-task-0e0e0e0e-0000-0000-0000-000000000000-web";
pub const PROXY: &str = "_nomad-task-0e0e0e0e-0000-0000-0000-000000000000-web-sidecar-proxy";
pub const TASK: &str = "connect-proxy-web";
/// As the name of a token, this stands for none.
pub const NONE: &str = "";

/// Consul knows `old`, `new`, `next` and `workload`, and does not know `dead`. It has not been asked
/// about any other.
pub fn token(name: &str) -> Token {
    Token::new(&format!("secret-{name}")).unwrap()
}

fn token_if_any(name: &str) -> Option<Token> {
    (name != NONE).then(|| token(name))
}

pub fn at(seconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
}

pub fn key(id: &str) -> Key {
    Key::new(id.into(), None)
}

pub fn place(task: &str) -> Place {
    Place { allocation: Some(ALLOCATION.into()), task: task.into() }
}

pub fn answer(status: u16) -> ConsulError {
    ConsulError::Status { status, message: "no".into() }
}

/// An agent with one file.
pub fn agent(pid: u32, file: &str, text: &str) -> Agent {
    let settings = Block::parse(text).unwrap();
    let sources = vec![ConfigText { settings: settings.clone(), ..ConfigText::plain(file, text) }];
    Agent { pid, began: at(1000), sources, settings, unreadable: Vec::new() }
}

/// A client that has its token in `nomad.hcl`.
pub fn nomad(on: &str) -> Nomad {
    let source = "nomad.hcl".into();
    let own = token_if_any(on).map(|token| NomadToken { token, origin: Origin::Settings, source });
    Nomad {
        agent: agent(1, "nomad.hcl", &format!(r#"consul {{ token = "secret-{on}" }}"#)),
        tokens: Vec::from_iter(own),
        environment_token: None,
        is_client: true,
        is_server: false,
        is_local: true,
        is_the_hosts: true,
        is_dev: false,
        has_clusters: false,
        data_dir: None,
        alloc_dir: None,
        state: None,
        token_file: None,
        connection: Env::default(),
    }
}

pub fn source(kind: SourceKind, name: &str, tokens: &[&str]) -> SourceStatus {
    let status = |name: &&str| TokenStatus {
        sha256: token(name).to_string(),
        age_seconds: 0,
        expires_in_seconds: None,
        fate: Fate::Spare,
        detail: None,
    };
    SourceStatus {
        kind: kind.label().into(),
        name: name.into(),
        tokens: tokens.iter().map(status).collect(),
        problem: tokens.is_empty().then_some(SourceProblem::NoToken),
        implied: false,
    }
}

/// The healthy keeper of [`PROXY`], on a token from its bootstrap.
pub fn keeper(on: &str) -> Keeper {
    let status = json!({
        "status": "passing", "reason": "ok", "detail": "all is well", "conditions": [],
        "ready": true, "version": "0.3.0", "uptime_seconds": 900, "proxy_id": PROXY,
        "rotation": "in-place", "sources": [], "generations": [], "events": [],
        "stream": { "state": "answered", "failures": 0 }, "registration": { "state": "untouched" },
    });
    let status = Ok(serde_json::from_value(status).unwrap());
    Keeper { place: place(TASK), has_envoy: true, status }.on(on, SourceKind::Bootstrap)
}

pub fn silent_keeper() -> Keeper {
    let status = Err(SocketError::Unanswered("it timed out".into()));
    Keeper { place: place(TASK), has_envoy: false, status }
}

impl Keeper {
    pub fn with(mut self, change: impl FnOnce(&mut Status)) -> Self {
        change(self.status.as_mut().unwrap());
        self
    }

    /// Puts the keeper on a token from its only source, which is named after its kind.
    pub fn on(self, name: &str, kind: SourceKind) -> Self {
        self.with(|status| {
            status.sources = vec![source(kind, kind.label(), &[name])];
            status.active_token = Some(ActiveToken {
                source: kind.label().into(),
                sha256: token(name).to_string(),
                expires_in_seconds: None,
            });
        })
    }

    /// A keeper whose bootstrap has no token any more, and that has no other source.
    pub fn without_source(self) -> Self {
        self.with(|status| status.sources = vec![source(SourceKind::Bootstrap, "bootstrap", &[])])
    }

    pub fn critical(self, reason: Reason) -> Self {
        self.with(|status| {
            status.health = Condition::critical(reason, "its own words");
            status.conditions = vec![status.health.clone()];
        })
    }
}

/// A node on which Nomad, the service `web` and its sidecar are on `new`. Nothing runs the proxy.
pub fn node() -> Inventory {
    let mut node = Inventory {
        taken: Some(at(2000)),
        client: Some(nomad("new")),
        consul: Some(agent(2, "consul.hcl", r#"acl { tokens { agent = "its-own" } }"#)),
        consul_data_dir: Some("/opt/consul".into()),
        alloc_dir: "/opt/alloc".into(),
        listing: Some(Listing { is_complete: true, ..Listing::default() }),
        ..Inventory::default()
    };
    for name in ["old", "new", "next", "workload", "dead"] {
        let info = TokenInfo {
            accessor_id: Some(name.into()),
            created: Some(at(500)),
            is_workloads: name == "workload",
            ..TokenInfo::default()
        };
        let lookup = Lookup { is_dead: name == "dead", info, asked: Instant::now().into() };
        node.lookups.known.insert(token(name), lookup);
    }
    node.tasks.is_complete = true;
    node.with_service(WEB, "new").with_service(PROXY, "new").with_bootstrap("new", 1001)
}

impl Inventory {
    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub fn with_info(self, name: &str, change: impl FnOnce(&mut TokenInfo)) -> Self {
        self.with(|node| change(&mut node.lookups.known.get_mut(&token(name)).unwrap().info))
    }

    pub fn with_problem(self, subject: Unseen, id: Option<&str>) -> Self {
        let problem = Problem { id: id.map(Into::into), ..Problem::new(subject, "it is hidden") };
        self.with(|node| node.problems.push(problem))
    }

    pub fn with_nomad(self, change: impl FnOnce(&mut Nomad)) -> Self {
        self.with(|node| change(node.client.as_mut().unwrap()))
    }

    pub fn with_nomad_on(self, name: &str) -> Self {
        Self { client: Some(nomad(name)), ..self }
    }

    /// Nomad has no token, and Consul's default token is `name`.
    pub fn with_nomad_on_default(self, name: &str) -> Self {
        self.with_nomad_on(NONE).with_nomad(|nomad| nomad.set_default(Some(&token(name))))
    }

    pub fn with_nomad_since(self, seconds: u64) -> Self {
        self.with_nomad(|nomad| nomad.agent.began = at(seconds))
    }

    /// `nomad.hcl` has changed at 1500, under the running Nomad.
    pub fn with_changed_settings(self) -> Self {
        self.with_nomad(|nomad| nomad.agent.sources[0].changed = Some(at(1500)))
    }

    pub fn without_nomad(self) -> Self {
        Self { client: None, ..self }
    }

    /// Nomad is down, and will start on `name`.
    pub fn with_next_token(self, name: &str) -> Self {
        Self { client: None, next_token: Some(token(name)), ..self }
    }

    pub fn with_token_file(self, name: &str, changed: u64) -> Self {
        let (token, changed) = (Ok(token(name)), Some(at(changed)));
        Self { token_file: Some(TokenFile { name: "nomad.env".into(), token, changed }), ..self }
    }

    /// Adds a Nomad server with pid 3.
    pub fn with_server(self, on: &str, change: impl FnOnce(&mut Nomad)) -> Self {
        let mut server = Nomad { is_client: false, is_server: true, ..nomad(on) };
        server.agent.pid = 3;
        change(&mut server);
        self.with(|node| node.other_nomads.push(server))
    }

    pub fn with_consul(self, change: impl FnOnce(&mut Agent)) -> Self {
        self.with(|node| change(node.consul.as_mut().unwrap()))
    }

    pub fn with_consuls_file(self, text: &str) -> Self {
        let file = agent(2, "more.hcl", text).sources;
        self.with_consul(|consul| consul.sources.extend(file))
    }

    /// Consul has an agent token that is in none of its files.
    pub fn without_agent_token(self) -> Self {
        Self { consul: Some(agent(2, "consul.hcl", "")), ..self }
    }

    /// Registers a service anew, with one check of Nomad's on the same token if the service is Nomad's.
    pub fn with_service(mut self, id: &str, on: &str) -> Self {
        let service = SavedService {
            key: key(id),
            name: "web".into(),
            is_proxy: id.ends_with("-sidecar-proxy"),
            mark: None,
            has_full_meta: false,
            has_tag_override: false,
            token: token_if_any(on),
            checks: Vec::new(),
            written: at(1001),
            file: "".into(),
        };
        self.registrations.services.insert(key(id), service);
        if id.starts_with("_nomad-") { self.with_check(id, "_nomad-check-1", on) } else { self }
    }

    /// Registers `web` and its sidecar anew.
    pub fn with_services_on(self, name: &str) -> Self {
        self.with_service(WEB, name).with_service(PROXY, name)
    }

    /// A check with an empty `service_id` is the node's.
    pub fn with_check(mut self, service_id: &str, id: &str, on: &str) -> Self {
        let saved = &mut self.registrations;
        let service = saved.services.get_mut(&key(service_id));
        service.map_or(&mut saved.other_checks, |service| &mut service.checks).push(SavedCheck {
            key: key(id),
            service_id: service_id.into(),
            token: token_if_any(on),
            written: at(1001),
        });
        self
    }

    pub fn with_saved(self, id: &str, change: impl FnOnce(&mut SavedService)) -> Self {
        self.with(|node| change(node.registrations.services.get_mut(&key(id)).unwrap()))
    }

    pub fn without_service(self, id: &str) -> Self {
        self.with(|node| drop(node.registrations.services.remove(&key(id))))
    }

    pub fn without_services(self) -> Self {
        self.with(|node| node.registrations.services.clear())
    }

    pub fn with_listing(self, change: impl FnOnce(&mut Listing)) -> Self {
        self.with(|node| change(node.listing.as_mut().unwrap()))
    }

    pub fn with_listed_service(self, id: &str) -> Self {
        let is_proxy = id.ends_with("-sidecar-proxy");
        let service = ListedService { key: key(id), name: "web".into(), is_proxy };
        self.with_listing(|listing| listing.services.push(service))
    }

    pub fn with_listed_check(self, service_id: &str, id: &str, connects: bool) -> Self {
        let check = ListedCheck { key: key(id), service_id: service_id.into(), connects };
        self.with_listing(|listing| listing.checks.push(check))
    }

    pub fn with_bootstrap(mut self, on: &str, written: u64) -> Self {
        let (token, written) = (token_if_any(on), at(written));
        let bootstrap = TaskBootstrap { task: TASK.into(), proxy_id: PROXY.into(), token, written };
        self.allocations.insert(ALLOCATION.into(), vec![bootstrap]);
        self
    }

    pub fn without_allocations(self) -> Self {
        self.with(|node| node.allocations.clear())
    }

    /// Adds a process that is neither an Envoy nor a keeper.
    pub fn with_process(self, place: Place, started: u64) -> Self {
        let process =
            TaskProcess { place, started: at(started), is_proxy: false, is_bare_envoy: false };
        self.with(|node| node.tasks.processes.push(process))
    }

    pub fn with_bare_envoy(self, started: u64) -> Self {
        let (place, started) = (place(TASK), at(started));
        let process = TaskProcess { place, started, is_proxy: true, is_bare_envoy: true };
        self.with(|node| node.tasks.processes.push(process))
    }

    pub fn with_keeper(self, keeper: Keeper) -> Self {
        self.with_process(keeper.place.clone(), 1002).with(|node| node.keepers.push(keeper))
    }
}

/// Each holder as `KIND ID, NAME: DETAIL`. `passing` comes first if it can go away with nobody's help.
pub fn lines_of(holders: Vec<Holder>) -> Vec<String> {
    let line = |Holder { kind, id, name, detail, may_clear }| {
        let id = id.unwrap_or("-".into()).replace(PROXY, "PROXY").replace(WEB, "WEB");
        let passing = if may_clear { "passing " } else { "" };
        format!("{passing}{} {id}, {name}: {detail}", label(kind))
    };
    holders.into_iter().map(line).collect()
}
