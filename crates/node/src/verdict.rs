//! Proves, consumer by consumer, that nothing on the node holds a token. This file does no I/O.
//!
//! A consumer is off the token only on the evidence that its function here names. Without that
//! evidence, the consumer is a holder of the kind `unknown`.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use keeper_core::proxy::nomad_service;
use keeper_core::token::Token;
use keeper_host::consul::mark::loss_of;
use keeper_host::nomad::is_nomads;

use crate::agents::{Agent, Nomad};
use crate::data_dir::Key;
use crate::holder::{Holder, HolderKind};
use crate::inventory::{Inventory, Unseen, name_of};
use crate::marks::{self, Schedule};
use crate::remedies::{
    BY_HAND, CONSUL_IS_UNSEEN, NOMAD_IS_DOWN, RESTART_NOMAD, TOKEN_IS_HIDDEN, remedy,
};
use crate::{health, streams};

/// How far the clocks of this node and of Consul's servers may differ.
const CLOCK_SKEW: Duration = Duration::from_secs(60);

/// All that holds `old`, or may. `schedule` only adds why a mark has not worked.
pub fn holders(inventory: &Inventory, old: &Token, schedule: &Schedule) -> Vec<Holder> {
    let mut holders = problems(inventory);
    holders.extend(nomad(inventory, old));
    holders.extend(of_consul(inventory, old));
    holders.extend(registrations(inventory, old, schedule));
    holders.extend(unsaved(inventory));
    holders.extend(streams::holders(inventory, old));
    holders
}

/// What keeps the node from showing which of its tokens are earlier ones of Nomad's.
pub fn unknowns(inventory: &Inventory) -> Vec<Holder> {
    let mut holders = problems(inventory);
    match &inventory.client {
        Some(client) => holders.extend(unknown_token(inventory, client)),
        None if inventory.has_nomad() => holders.push(nomad_is_down()),
        None => {}
    }
    holders
}

/// What is on an earlier token of Nomad's, where no registration shows that token.
pub fn unnamed_holders(inventory: &Inventory) -> Vec<Holder> {
    let not_loaded = health::not_loaded(inventory).filter(|_| inventory.client.is_some());
    let nomad = not_loaded
        .map(|(detail, _)| Holder::new(HolderKind::Agent, Some("nomad"), "Nomad", detail));
    nomad
        .into_iter()
        .chain(streams::stale(inventory).into_iter().map(|stale| stale.holder))
        .collect()
}

fn problems(inventory: &Inventory) -> Vec<Holder> {
    let holders = inventory.problems.iter().map(|problem| {
        Holder::unknown(problem.id.as_deref(), problem.subject.name(), &problem.detail)
            .clearing_if(problem.may_clear)
    });
    holders.collect()
}

/// Nomad is off the token if it runs, its token is seen to be another, and it has synced with
/// Consul since its start.
fn nomad(inventory: &Inventory, old: &Token) -> Vec<Holder> {
    let search = |nomad: &Nomad| in_sources(inventory, &nomad.agent, "Nomad", RESTART_NOMAD, old);
    let others = inventory.other_nomads.iter().filter_map(|nomad| {
        search(nomad).filter(|holder| nomad.is_local || holder.kind == HolderKind::Agent)
    });
    let mut holders: Vec<Holder> =
        inventory.client.iter().filter_map(search).chain(others).collect();
    match &inventory.client {
        Some(_) if holders.iter().any(|holder| holder.kind == HolderKind::Agent) => {}
        Some(client) => {
            holders.extend(unknown_token(inventory, client).or_else(|| {
                let detail =
                    "it has registered nothing since its start; if this lasts, read its log";
                let old = std::slice::from_ref(old);
                let is_asked = !marks::due(inventory, old).is_empty()
                    || marks::mark_to_show_sync(inventory, old).is_some();
                (!marks::has_synced(inventory, client))
                    .then(|| Holder::unknown(Some("nomad"), "Nomad", detail).clearing_if(is_asked))
            }));
        }
        None if inventory.has_nomad() => holders.push(nomad_is_down()),
        None => {}
    }
    holders
}

fn nomad_is_down() -> Holder {
    Holder::unknown(Some("nomad"), "Nomad", NOMAD_IS_DOWN)
}

fn unknown_token(inventory: &Inventory, client: &Nomad) -> Option<Holder> {
    let detail = match client.token() {
        Some(own) if inventory.lookups.is_dead(own) => {
            format!("Consul does not know its token {own}; restart it with a live one")
        }
        None if inventory.is_token_hidden() => TOKEN_IS_HIDDEN.into(),
        _ => return None,
    };
    Some(Holder::unknown(Some("nomad"), "Nomad", detail))
}

/// What shows that the Consul agent itself has `token`, or may.
pub fn of_consul(inventory: &Inventory, token: &Token) -> impl Iterator<Item = Holder> {
    consul(inventory, token).into_iter().chain(unsaved_token(inventory, token))
}

/// Consul is off the token if the secret is in none of the places that the running agent took its
/// tokens from.
fn consul(inventory: &Inventory, old: &Token) -> Option<Holder> {
    let remedy = "replace it there, and restart Consul";
    let configured = inventory
        .consul
        .as_ref()
        .and_then(|agent| in_sources(inventory, agent, "Consul", remedy, old));
    if configured.as_ref().is_some_and(|holder| holder.kind == HolderKind::Agent) {
        configured
    } else if is_consuls_own(inventory, old) {
        let detail =
            "the old token is one of its own; replace it with `consul acl set-agent-token`";
        Some(Holder::new(HolderKind::Agent, Some("consul"), "Consul", detail))
    } else if inventory.consul.is_none() {
        // Without the data folder, one of the inventory's problems already gives the cause.
        let is_explained = inventory.consul_data_dir.is_none() && !inventory.problems.is_empty();
        (!is_explained).then(|| Holder::unknown(Some("consul"), "Consul", CONSUL_IS_UNSEEN))
    } else {
        configured
    }
}

/// Whether the agent uses `token` by default, or has saved it as one of its own.
pub(super) fn is_consuls_own(inventory: &Inventory, token: &Token) -> bool {
    let accessor_id = inventory.lookups.accessor_id(token);
    let default = inventory.default_token.as_ref().and_then(|info| info.accessor_id.as_deref());
    accessor_id.is_some() && accessor_id == default || inventory.consuls_tokens.contains(token)
}

/// Consul saves a token from `consul acl set-agent-token` only if it is told to. Without that, a
/// token is off the agent if it could not do the job.
fn unsaved_token(inventory: &Inventory, token: &Token) -> Option<Holder> {
    let info = inventory.lookups.info(token).filter(|_| inventory.lookups.is_live(token))?;
    inventory.listing.as_ref().filter(|listing| !listing.saves_tokens)?;
    let default = inventory.default_token.as_ref();
    let doubt = if inventory.hides_agent_token() && !inventory.unfit_for_the_agent.contains(token) {
        "its agent token is in no file, and this token may write the node"
    } else if default
        .is_some_and(|default| default.is_blocked && default.is_workloads == info.is_workloads)
    {
        "it blocks /v1/acl, so its default token cannot be told from this one"
    } else {
        return None;
    };
    let detail = format!(
        "{doubt}, so `consul acl set-agent-token` may have given it; set enable_token_persistence, \
         restart Consul, and set its tokens again"
    );
    Some(Holder::unknown(Some("consul-tokens"), "Consul", detail))
}

/// Searches an agent's sources. A source that has changed since the agent read it proves nothing,
/// unless the token is younger than that change.
fn in_sources(
    inventory: &Inventory,
    agent: &Agent,
    program: &str,
    remedy: &str,
    old: &Token,
) -> Option<Holder> {
    let id = program.to_lowercase();
    let name = format!("{program} (pid {})", agent.pid);
    if let Some(source) = agent.source_with(old.expose()) {
        let detail = format!("the old token is in {}; {remedy}", source.name);
        return Some(Holder::new(HolderKind::Agent, Some(&id), &name, detail));
    }
    let created = inventory.lookups.info(old).and_then(|info| info.created);
    let matters = |changed: SystemTime| created.is_none_or(|made| made < changed + CLOCK_SKEW);
    let changed = agent.sources.iter().rfind(|source| source.changed.is_some_and(matters));
    let changed = changed.map(|source| {
        let file = &source.name;
        format!("{file} has changed since {program} read it, and may have held the token; restart {program}")
    });
    let detail = agent.unreadable.first().cloned().or(changed)?;
    Some(Holder::unknown(Some(&id), &name, detail))
}

/// A service or a check is off the token if its saved token is another.
fn registrations(inventory: &Inventory, old: &Token, schedule: &Schedule) -> Vec<Holder> {
    let is_old = |token: &Option<Token>| token.as_ref() == Some(old);
    let mut holders = Vec::new();
    for service in inventory.registrations.services.values() {
        if !service.tokens().any(|token| token == old) {
            continue;
        }
        let name = name_of(service);
        let id = service.key.id.as_str();
        let (remedy, may_clear) = remedy(inventory, service, old, schedule);
        let holder = |kind, id, name: &str| {
            Holder::new(kind, Some(id), name, &remedy).clearing_if(may_clear)
        };
        if is_old(&service.token) {
            holders.push(holder(HolderKind::Service, id, &name));
        }
        for check in service.checks.iter().filter(|check| is_old(&check.token)) {
            let check_id = &check.key.id;
            let name = format!("{} of {name}", check.key.id);
            if !is_nomads(id) || loss_of(check_id, id).is_some() {
                holders.push(Holder::new(HolderKind::Check, Some(check_id), &name, BY_HAND));
            // Nomad moves a service's checks along with it, so one line does for all.
            } else if !is_old(&service.token) {
                holders.push(holder(HolderKind::Check, check_id, &name));
            }
        }
    }
    for check in inventory.registrations.other_checks.iter().filter(|check| is_old(&check.token)) {
        let owner = if check.service_id.is_empty() { "the node" } else { &check.service_id };
        let name = format!("{} of {owner}", check.key.id);
        holders.push(Holder::new(HolderKind::Check, Some(&check.key.id), &name, BY_HAND));
    }
    holders
}

/// Checks that the agent's list is complete, and that each entry which is not in the data folder
/// comes from the agent's configuration. [`consul`] searches that configuration.
fn unsaved(inventory: &Inventory) -> Vec<Holder> {
    let listing = inventory.listing.as_ref().filter(|_| inventory.consul_data_dir.is_some());
    let Some(listing) = listing else {
        let unseen = Holder::unknown(None, Unseen::Registrations.name(), "they were not read");
        return Vec::from_iter(inventory.problems.is_empty().then_some(unseen));
    };
    let mut holders = Vec::new();
    if !listing.is_complete {
        let detail = "the agent has services or checks that it does not list; give --token-file a \
                      token with service:read and node:read on everything, in every namespace";
        holders.push(Holder::unknown(None, Unseen::Registrations.name(), detail));
    }
    let saved = &inventory.registrations;
    let is_saved = |id: &String| {
        saved.services.keys().chain(saved.checks().map(|check| &check.key)).any(|key| key.id == *id)
    };
    let detail = "the agent lists it in a form that the keeper does not know";
    let unknown = listing.not_understood.iter().filter(|id| !is_saved(id));
    holders.extend(unknown.map(|id| Holder::unknown(Some(id), id, detail)));
    let saved_checks: BTreeSet<&Key> = saved.checks().map(|check| &check.key).collect();
    let services =
        listing.services.iter().filter(|service| !saved.services.contains_key(&service.key));
    let services: BTreeSet<&str> = services.map(|service| service.key.id.as_str()).collect();
    let checks = listing.checks.iter().filter(|check| {
        !saved_checks.contains(&check.key) && !services.contains(check.service_id.as_str())
    });
    // Where the configuration is not seen, the line for Consul covers whatever may be in it.
    let may_be_configured = |id: &str| {
        !is_nomads(id)
            && inventory.consul.as_ref().is_none_or(|agent| {
                !agent.unreadable.is_empty() || agent.source_with(nomad_service(id)).is_some()
            })
    };
    let checks = checks.filter(|check| !may_be_configured(&check.key.id));
    let checks = checks
        .map(|check| if check.service_id.is_empty() { &check.key.id } else { &check.service_id });
    let services = services.iter().copied().filter(|id| !may_be_configured(id));
    let detail = "no readable file of the agent's data folder or configuration has it, so its token \
                  cannot be seen; register it again with another token";
    let ids: BTreeSet<&str> = services.chain(checks.map(String::as_str)).collect();
    holders.extend(ids.into_iter().map(|id| Holder::unknown(Some(id), id, detail)));
    holders
}

/// Whether a token that was not seen is truly not there. If not, the inventory has a problem that
/// says why, and that no `--ignore` covers.
pub fn sees_all_tokens(inventory: &Inventory) -> bool {
    problems(inventory).iter().all(|problem| problem.id.is_some())
}

/// Whether something on the node is seen to hold exactly this token.
pub fn is_held(inventory: &Inventory, token: &Token) -> bool {
    let nomads = inventory.client.iter().chain(&inventory.other_nomads).map(|nomad| &nomad.agent);
    let statuses = inventory.keepers.iter().filter_map(|keeper| keeper.status.as_ref().ok());
    let mut active = statuses.filter_map(|status| status.active_token.as_ref());
    inventory.registrations.tokens().chain(&inventory.consuls_tokens).any(|held| held == token)
        || inventory
            .allocations
            .values()
            .flatten()
            .any(|bootstrap| bootstrap.token.as_ref() == Some(token))
        || active.any(|active| active.sha256 == token.to_string())
        || nomads.chain(&inventory.consul).any(|agent| agent.has_value(token))
}

/// What a verdict of "safe" rests on.
pub fn checked(inventory: &Inventory) -> Vec<String> {
    let agent = |program: &str, agent: &Agent| {
        let names: Vec<&str> = agent.sources.iter().map(|source| source.name.as_str()).collect();
        format!("{program} (pid {}): {}", agent.pid, names.join(", "))
    };
    let others = inventory.other_nomads.iter().filter(|nomad| nomad.is_local);
    let nomads = inventory.client.iter().chain(others);
    let mut lines: Vec<String> = nomads.map(|nomad| agent("Nomad", &nomad.agent)).collect();
    lines.extend(inventory.consul.iter().map(|consul| agent("Consul", consul)));
    if let (Some(folder), Some(_)) = (&inventory.consul_data_dir, &inventory.listing) {
        let saved = &inventory.registrations;
        let folder = folder.display();
        let services = saved.services.len();
        let checks = saved.checks().count();
        lines.push("Consul's default token, and those that it has saved".into());
        lines.push(format!("the services ({services}) and the checks ({checks}) in {folder}"));
        lines.push(format!("the streams of the proxies ({})", inventory.proxies().count()));
    }
    lines
}

/// What no look at this node can show.
pub fn unchecked(inventory: &Inventory) -> Vec<String> {
    let mut lines = vec![
        "other nodes".to_owned(),
        "applications, templates, prepared queries and scripts that hold the token themselves"
            .into(),
        "files that an agent will read only at its next start".into(),
    ];
    if !inventory.listing.as_ref().is_some_and(|listing| listing.saves_tokens) {
        let unsaved = "tokens from `consul acl set-agent-token`, other than the default one, since \
                       Consul saves them only with enable_token_persistence";
        lines.push(unsaved.into());
    }
    lines
}
