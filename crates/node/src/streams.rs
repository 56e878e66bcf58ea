//! The part of the verdict that is about the proxies' xDS streams.
//!
//! A stream is off a token if its keeper says so, if its bare Envoy started on another, or if
//! nothing runs it.

use keeper_core::health::Reason;
use keeper_core::policy::TASK_START;
use keeper_core::proxy::nomad_allocation;
use keeper_core::source::SourceKind;
use keeper_core::status::{ActiveToken, Status, StreamState};
use keeper_core::text::one_line;
use keeper_core::token::Token;
use keeper_host::config::nomad::ProxyTask;
use keeper_host::nomad::{NEEDS_TOKEN_FILE, gets_no_token, is_nomads};

use crate::allocations::TaskBootstrap;
use crate::holder::{Holder, HolderKind};
use crate::inventory::{Inventory, Proxy, Unseen};
use crate::keepers::Keeper;
use crate::place::short;
use crate::processes::TaskProcess;
use crate::remedies::RESTART_NOMAD;
use crate::socket::SocketError;

/// What runs one of Nomad's proxies, where no keeper answers for it.
pub enum Runner<'a> {
    /// The oldest Envoy that has read this bootstrap itself.
    BareEnvoy(&'a TaskProcess, &'a TaskBootstrap),
    SilentKeeper(&'a SocketError),
    /// Something other than a keeper or a bare Envoy runs the proxy, or may do so.
    Unknown {
        is_starting: bool,
    },
    Nothing,
}

/// A stream that is not on the token that it should be on.
pub struct StaleStream {
    pub token: StreamToken,
    pub holder: Holder,
}

#[derive(Clone, Copy, PartialEq)]
pub enum StreamToken {
    Dead,
    /// A token that Nomad ran on before.
    Earlier,
    /// A bare Envoy has read a bootstrap that is gone.
    Unknown,
}

/// The streams that are on a dead token or on an earlier one of Nomad's, or may be. No token has to
/// be named for this, since a keeper shows only fingerprints.
pub fn stale(inventory: &Inventory) -> Vec<StaleStream> {
    let earlier = [inventory.earlier_tokens(), inventory.nomads_tokens.clone()].concat();
    let earlier: Vec<String> = earlier.iter().map(Token::to_string).collect();
    let keepers =
        inventory.keepers.iter().filter_map(|keeper| stale_keeper(inventory, keeper, &earlier));
    let bare = inventory.proxies().filter(|proxy| keeper_of(inventory, proxy).is_none());
    keepers.chain(bare.filter_map(|proxy| stale_envoy(inventory, &proxy))).collect()
}

fn stale_keeper(inventory: &Inventory, keeper: &Keeper, earlier: &[String]) -> Option<StaleStream> {
    let status = keeper.status.as_ref().ok()?;
    let id = keeper.proxy_id().filter(|id| keeper.runs(id))?;
    if let Some(dead) = status.conditions.iter().find(|found| found.reason == Reason::AclNotFound) {
        let holder = Holder::new(
            HolderKind::Stream,
            Some(id),
            &keeper.place.to_string(),
            one_line(&dead.detail),
        );
        return Some(StaleStream { token: StreamToken::Dead, holder });
    }
    let client = inventory.client.as_ref()?;
    let active = status.active_token.as_ref()?;
    let is_active = |token: &Token| token.to_string() == active.sha256;
    let next = inventory.token_file.as_ref().and_then(|file| file.token.as_ref().ok());
    if client.tokens.iter().map(|own| &own.token).chain(next).any(is_active) {
        return None;
    }
    // What the running Nomad has written, and is not its own token, is the allocation's.
    let is_its_own = inventory.bootstrap_of(id).is_some_and(|bootstrap| {
        bootstrap.token.as_ref().is_some_and(is_active)
            && (bootstrap.written > client.agent.began || inventory.has_workload_token(id))
    });
    let is_from_nomad =
        is_nomads(id) && !client.tokens.is_empty() && is_fed_by_nomad(status) && !is_its_own;
    (is_from_nomad || earlier.contains(&active.sha256)).then(|| StaleStream {
        token: StreamToken::Earlier,
        holder: on_active_token(inventory, keeper, status, active),
    })
}

/// Whether a keeper's active token is from a source that follows Nomad's.
pub fn is_fed_by_nomad(status: &Status) -> bool {
    let name = status.active_token.as_ref().map(|active| &active.source);
    let kinds = [SourceKind::Bootstrap, SourceKind::AgentTokenFile].map(SourceKind::label);
    status
        .sources
        .iter()
        .any(|source| Some(&source.name) == name && kinds.contains(&source.kind.as_str()))
}

fn stale_envoy(inventory: &Inventory, proxy: &Proxy) -> Option<StaleStream> {
    let id = &proxy.key.id;
    let lookups = &inventory.lookups;
    let allocation = nomad_allocation(id)?;
    let Runner::BareEnvoy(envoy, bootstrap) = runner(inventory, proxy, allocation) else {
        return None;
    };
    let is_as_read = envoy.started > bootstrap.written;
    let token = match &bootstrap.token {
        Some(token) if is_as_read && lookups.is_dead(token) => StreamToken::Dead,
        Some(token) if lookups.is_workloads(token) => return None,
        Some(token) if is_as_read => {
            inventory.client.as_ref().filter(|client| !client.runs_on(token))?;
            StreamToken::Earlier
        }
        None if is_as_read => return None,
        Some(token) if lookups.info(token).and_then(|info| info.created) > Some(envoy.started) => {
            StreamToken::Earlier
        }
        _ => StreamToken::Unknown,
    };
    let (kind, state) = match token {
        StreamToken::Dead => (HolderKind::Stream, "is on a dead"),
        StreamToken::Earlier => (HolderKind::Stream, "is on an earlier"),
        StreamToken::Unknown => (HolderKind::Unknown, "may be on an earlier"),
    };
    let detail = format!(
        "its Envoy has no keeper, and {state} token; {}",
        restart_task(bootstrap, allocation)
    );
    Some(StaleStream { token, holder: Holder::new(kind, Some(id), &proxy.describe(), detail) })
}

fn restart_task(bootstrap: &TaskBootstrap, allocation: &str) -> String {
    one_line(&format!("run `nomad alloc restart -task {} {}`", bootstrap.task, short(allocation)))
}

pub fn holders(inventory: &Inventory, old: &Token) -> Vec<Holder> {
    let bare = inventory.proxies().filter(|proxy| keeper_of(inventory, proxy).is_none());
    let mut holders: Vec<_> =
        bare.filter_map(|proxy| without_keeper(inventory, &proxy, old)).collect();
    holders.extend(inventory.keepers.iter().filter_map(|keeper| of_keeper(inventory, keeper, old)));
    holders
}

pub fn keeper_of<'a>(inventory: &'a Inventory, proxy: &Proxy) -> Option<&'a Keeper> {
    inventory.keepers.iter().find(|keeper| keeper.has_envoy && keeper.runs(&proxy.key.id))
}

pub fn runner<'a>(inventory: &'a Inventory, proxy: &Proxy, allocation: &str) -> Runner<'a> {
    let id = &proxy.key.id;
    let bootstrap = inventory.bootstrap_of(&proxy.key.id);
    let bootstraps = inventory.allocations.get(allocation).into_iter().flatten();
    let is_its_task = |process: &&TaskProcess| {
        let task = &process.place.task;
        process.place.allocation.as_deref() == Some(allocation)
            && match bootstrap {
                Some(bootstrap) => bootstrap.task == *task,
                None => {
                    (process.is_proxy || ProxyTask::from_name(task).is_some())
                        && !bootstraps.clone().any(|other| other.task == *task)
                }
            }
    };
    let processes: Vec<_> = inventory.tasks.processes.iter().filter(is_its_task).collect();
    let bare = processes
        .iter()
        .filter(|process| process.is_bare_envoy)
        .min_by_key(|process| process.started);
    if let Some((envoy, bootstrap)) = bare.zip(bootstrap) {
        return Runner::BareEnvoy(envoy, bootstrap);
    }
    let silent = inventory.keepers.iter().find(|keeper| keeper.may_run(id, proxy.name));
    if let Some(Err(error @ SocketError::Unanswered(_))) = silent.map(|keeper| &keeper.status) {
        return Runner::SilentKeeper(error);
    }
    // A task in a virtual machine has no process here, but Consul's check still reaches it.
    let mut checks = inventory.listing.iter().flat_map(|listing| &listing.checks);
    let is_reached = checks.any(|check| check.service_id == *id && check.connects);
    let can_see = inventory.client.is_some() && inventory.tasks.is_complete;
    if processes.is_empty() && can_see && !is_reached {
        return Runner::Nothing;
    }
    let age = |process: &&TaskProcess| inventory.taken?.duration_since(process.started).ok();
    let is_young = processes.iter().all(|process| age(process).is_none_or(|age| age < TASK_START));
    Runner::Unknown { is_starting: can_see && is_young }
}

fn without_keeper(inventory: &Inventory, proxy: &Proxy, old: &Token) -> Option<Holder> {
    let id = proxy.key.id.as_str();
    let name = proxy.describe();
    let unknown = |detail: String| Holder::unknown(Some(id), &name, detail);
    let stream = |detail: String| Holder::new(HolderKind::Stream, Some(id), &name, detail);
    let Some(allocation) = nomad_allocation(id) else {
        let detail = "no keeper answers for it, so its stream's token cannot be seen. Run it under \
                      the keeper's unit, or restart it on another token";
        return Some(unknown(detail.into()));
    };
    if !inventory.allocations.contains_key(allocation) {
        let is_explained =
            inventory.problems.iter().any(|problem| problem.subject == Unseen::Allocations);
        let folder = inventory.alloc_dir.display();
        let detail = format!("its allocation is not in {folder}; correct --nomad-alloc-dir");
        return (!is_explained).then(|| unknown(detail));
    }
    let short_id = one_line(short(allocation));
    let restart = format!("if this lasts, run `nomad alloc restart {short_id}`");
    match runner(inventory, proxy, allocation) {
        Runner::BareEnvoy(envoy, bootstrap) => {
            // Envoy reads its bootstrap once, as it starts.
            let token = bootstrap.token.as_ref();
            let is_as_read = envoy.started > bootstrap.written;
            if is_as_read && token != Some(old) {
                return None;
            }
            let first =
                if token == Some(old) { format!("{RESTART_NOMAD}, then ") } else { "".into() };
            let restart = restart_task(bootstrap, allocation);
            let detail =
                format!("its Envoy has no keeper, and may hold the token; {first}{restart}");
            // A Nomad that writes its own token into the bootstrap now also wrote its earlier token
            // there before.
            let is_nomads = token
                .zip(inventory.client.as_ref())
                .is_some_and(|(token, client)| client.runs_on(token));
            Some(if is_as_read || is_nomads { stream(detail) } else { unknown(detail) })
        }
        Runner::SilentKeeper(error) => Some(
            unknown(format!("its keeper does not answer ({error}); {restart}")).clearing_if(true),
        ),
        Runner::Unknown { is_starting } => {
            let detail = format!("no keeper is seen to run it, though something may; {restart}");
            Some(unknown(detail).clearing_if(is_starting))
        }
        Runner::Nothing => {
            inventory.bootstrap_of(id).filter(|bootstrap| bootstrap.token.as_ref() == Some(old))?;
            let detail = format!("its task would start on the old token; {RESTART_NOMAD}");
            Some(stream(detail).clearing_if(awaits_bootstrap(inventory, id)))
        }
    }
}

/// Whether Nomad has yet to write the proxy's bootstrap again, as it does after each start.
fn awaits_bootstrap(inventory: &Inventory, proxy_id: &str) -> bool {
    inventory.client.as_ref().filter(|_| nomad_allocation(proxy_id).is_some()).is_some_and(
        |client| {
            inventory
                .bootstrap_of(proxy_id)
                .is_none_or(|bootstrap| bootstrap.written < client.agent.began)
        },
    )
}

fn of_keeper(inventory: &Inventory, keeper: &Keeper, old: &Token) -> Option<Holder> {
    let name = keeper.place.to_string();
    let status = match &keeper.status {
        Ok(status) => status,
        Err(SocketError::Closed) => return None,
        // The line for the proxy covers this keeper.
        Err(_) if inventory.proxies().any(|proxy| keeper.may_run(&proxy.key.id, proxy.name)) => {
            return None;
        }
        Err(error) => {
            let detail = format!(
                "{error}; remove it if it is no keeper's socket, or else restart that task"
            );
            let id = keeper.place.id();
            return Some(Holder::unknown(Some(&id), &name, detail).clearing_if(true));
        }
    };
    let place = keeper.place.id();
    let id = status.proxy_id.as_deref().or(Some(&place));
    let stream = |detail: String| Holder::new(HolderKind::Stream, id, &name, detail);
    let health = what_it_says(status);
    let old = old.to_string();
    let awaits_nomad = id.is_some_and(|id| awaits_bootstrap(inventory, id));
    if let Some(active) = status.active_token.as_ref().filter(|active| active.sha256 == old) {
        Some(on_active_token(inventory, keeper, status, active))
    } else if status.generations.iter().any(|envoy| envoy.token.as_ref() == Some(&old)) {
        let detail = "its bootstrap template uses the old token outside xDS; wait for its hot \
                      restart, or restart it";
        Some(stream(detail.into()).clearing_if(true))
    } else if status.stream.state == StreamState::Answered {
        None
    } else if gets_no_token(status) {
        Some(Holder::unknown(id, &name, NEEDS_TOKEN_FILE).clearing_if(awaits_nomad))
    } else {
        let detail = format!("Consul has not answered it on another token yet{health}");
        Some(Holder::unknown(id, &name, detail).clearing_if(true))
    }
}

fn on_active_token(
    inventory: &Inventory,
    keeper: &Keeper,
    status: &Status,
    active: &ActiveToken,
) -> Holder {
    let id = status.proxy_id.as_deref();
    let (remedy, may_clear) = if id.is_some_and(|id| awaits_bootstrap(inventory, id)) {
        ("Nomad has yet to write its bootstrap again", true)
    } else {
        remedy_for_stream(inventory, status, active)
    };
    let source = one_line(&active.source);
    let health = what_it_says(status);
    let detail = format!("it is on the old token, from {source}; {remedy}{health}");
    Holder::new(HolderKind::Stream, id, &keeper.place.to_string(), detail).clearing_if(may_clear)
}

fn what_it_says(status: &Status) -> String {
    let said = (!status.conditions.is_empty())
        .then(|| format!(". It says: {}", one_line(&status.health.detail)));
    said.unwrap_or_default()
}

/// What gets a keeper off its active token, and whether that happens by itself.
fn remedy_for_stream(
    inventory: &Inventory,
    status: &Status,
    active: &ActiveToken,
) -> (&'static str, bool) {
    let rank = status.sources.iter().position(|source| source.name == active.source);
    let as_good = &status.sources[..rank.map_or(0, |rank| rank + 1)];
    let mut candidates = as_good.iter().flat_map(|source| &source.tokens);
    let kind = as_good.last().map(|source| source.kind.as_str());
    let is_nomads = inventory.client.as_ref().is_some_and(|client| {
        client.tokens.iter().any(|own| own.token.to_string() == active.sha256)
    });
    if candidates.any(|token| token.sha256 != active.sha256) {
        ("it is trying the next", true)
    } else if gets_no_token(status) {
        (NEEDS_TOKEN_FILE, false)
    } else if kind != Some(SourceKind::Bootstrap.label()) {
        ("write the new token there", false)
    } else if is_nomads {
        (RESTART_NOMAD, false)
    } else {
        ("have the bootstrap written with the new token, or replace the allocation", false)
    }
}
