//! The node's health. `/health`, the metrics, the log, `node status` and `node doctor` all give what
//! [`conditions`] finds. This file does no I/O.
//!
//! Once Nomad's token is dead, no check that Nomad registered reaches the catalog. So the warnings
//! here come while the token lives.

use std::time::{Duration, SystemTime};

use keeper_core::health::HealthStatus;
use keeper_core::policy::NODE_ROTATION;
use keeper_core::proxy::nomad_allocation;
use serde::Serialize;
use strum::EnumIter;

use crate::inventory::{Inventory, Proxy, TokenKind};
use crate::marks::Schedule;
use crate::remedies;
use crate::streams::{self, Runner, StaleStream, StreamToken};

/// A token is expiring in the last fifth of its life.
const LAST_PART: u32 = 5;
/// How far the clock of Consul's servers may be ahead, for a token to count as younger than Nomad.
const CLOCK_SKEW: Duration = Duration::from_secs(5);

/// What is wrong with a node, from the worst down.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, EnumIter)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    AclNotFound,
    TokenNotLoaded,
    TokenExpiring,
    TokenSuperseded,
    NoKeeper,
    Unknown,
    Ok,
}

pub type Condition = keeper_core::health::Condition<Reason>;

/// All that is wrong, worst first, with each reason once.
pub fn conditions(inventory: &Inventory) -> Vec<Condition> {
    let has_lasted = |since| inventory.age_of(since) >= NODE_ROTATION;
    let registrations = remedies::stale(inventory, &Schedule::default());
    let streams = streams::stale(inventory);
    let on = |kind: TokenKind, token: StreamToken| {
        let registrations = registrations.iter().filter(move |stale| stale.kind == kind);
        let streams = streams.iter().filter(move |stale| stale.token == token);
        let stream = |StaleStream { holder, .. }: &StaleStream| {
            format!("{}: {}", holder.name, holder.detail)
        };
        registrations
            .map(|stale| format!("{}: {}", stale.name, stale.advice()))
            .chain(streams.map(stream))
    };
    let dead = dead_nomad(inventory).into_iter().chain(on(TokenKind::Dead, StreamToken::Dead));
    let not_loaded = not_loaded(inventory)
        .filter(|(_, evidence)| has_lasted(inventory.not_loaded_since.unwrap_or(*evidence)));
    let is_over = rotated_at(inventory).is_some_and(has_lasted);
    let superseded = on(TokenKind::Superseded, StreamToken::Earlier).filter(|_| is_over);
    let (no_keeper, unseen_proxies) = proxies(inventory);
    let found = [
        (Reason::AclNotFound, dead.collect()),
        (Reason::TokenNotLoaded, Vec::from_iter(not_loaded.map(|(detail, _)| detail))),
        (Reason::TokenExpiring, Vec::from_iter(expiring(inventory))),
        (Reason::TokenSuperseded, superseded.collect()),
        (Reason::NoKeeper, no_keeper),
        (Reason::Unknown, [unknown(inventory), unseen_proxies].concat()),
    ];
    found.into_iter().filter_map(|(reason, details)| reason.with_first(&details)).collect()
}

/// The one condition that `/health` gives.
pub fn verdict(conditions: &[Condition]) -> Condition {
    let all_is_well = || Reason::Ok.with("nothing is on a dead token, and no rotation is stuck");
    conditions.first().cloned().unwrap_or_else(all_is_well)
}

/// What shows that Nomad does not run on the token in its file, and since when that may be so.
pub fn not_loaded(inventory: &Inventory) -> Option<(String, SystemTime)> {
    let file = inventory.token_file.as_ref();
    let Some(client) = &inventory.client else {
        let since = file.and_then(|file| file.changed).max(inventory.state_written);
        let detail = "no Nomad client runs; read its log, and start it before its token dies";
        return inventory
            .has_nomad()
            .then(|| (detail.into(), since.unwrap_or(SystemTime::UNIX_EPOCH)));
    };
    let file = file?;
    let began = client.agent.began;
    let path = &file.name;
    let since = file.changed.map_or(began, |changed| changed.max(began));
    let detail = match &file.token {
        Err(cause) => format!("Nomad's token file {path} {cause}"),
        Ok(token) if inventory.lookups.is_dead(token) && !client.runs_on(token) => {
            format!("Consul does not know the token {token} in {path}; write a live one there, and restart Nomad")
        }
        Ok(token) if client.runs_on(token) && !is_unread(inventory) => return None,
        Ok(token) => remedies::overridden_token(inventory, Some(token)).unwrap_or_else(|| {
            format!("Nomad does not run on the token {token} in {path}; restart Nomad, and see that it reads that file")
        }),
    };
    Some((detail, since))
}

/// Whether the token that seems to be Nomad's was written to Nomad's configuration only after Nomad
/// had read that.
fn is_unread(inventory: &Inventory) -> bool {
    let Some(client) = &inventory.client else { return false };
    let is_younger = inventory.nomads_info().and_then(|info| info.created);
    let is_younger = is_younger.is_some_and(|made| made > client.agent.began + CLOCK_SKEW);
    client.changed_token_file().is_some()
        && !inventory.registrations.tokens().any(|token| client.runs_on(token))
        && (is_younger || !inventory.earlier_tokens().is_empty())
}

/// The time from which Nomad has run on its present token.
fn rotated_at(inventory: &Inventory) -> Option<SystemTime> {
    let client = inventory.client.as_ref().filter(|_| !is_unread(inventory))?;
    // Consul's default token can change under a running Nomad.
    inventory.nomads_info().and_then(|info| info.created).max(Some(client.agent.began))
}

fn dead_nomad(inventory: &Inventory) -> Option<String> {
    let client = inventory.client.as_ref().filter(|_| !is_unread(inventory))?;
    match client.token() {
        Some(token) if inventory.lookups.is_dead(token) => Some(format!(
            "Consul does not know Nomad's token {token}; restart Nomad with a live one"
        )),
        None if client.has_no_token() && inventory.is_default_dead => Some(
            "Nomad works on Consul's default token, which is dead; give Consul a live one".into(),
        ),
        _ => None,
    }
}

fn expiring(inventory: &Inventory) -> Option<String> {
    let token =
        inventory.client.as_ref()?.token().filter(|token| inventory.lookups.is_live(token))?;
    let info = inventory.lookups.info(token)?;
    let expires = info.expires?;
    let life = expires.duration_since(info.created?).ok()?;
    let next = inventory.token_file.as_ref().and_then(|file| file.token.as_ref().ok());
    let next = next.filter(|next| inventory.lookups.is_live(next));
    let has_successor = next.and_then(|next| inventory.lookups.info(next));
    let has_successor =
        has_successor.is_some_and(|next| next.expires.is_none_or(|end| end > expires));
    (inventory.expires_in()? <= life / LAST_PART && !has_successor).then(|| {
        let end = humantime::format_rfc3339_seconds(expires);
        format!("Nomad's token {token} expires at {end}, and has no successor; restart Nomad with a new one")
    })
}

/// The proxies that run on Nomad's token with no keeper, and those that cannot be seen.
fn proxies(inventory: &Inventory) -> (Vec<String>, Vec<String>) {
    let mut no_keeper = Vec::new();
    let mut unseen = Vec::new();
    let has_no_keeper =
        |proxy: &Proxy| !inventory.keepers.iter().any(|keeper| keeper.runs(&proxy.key.id));
    for proxy in inventory.proxies().filter(has_no_keeper) {
        let Some(allocation) = nomad_allocation(&proxy.key.id) else { continue };
        let say = |detail: &str| format!("{}: {detail}", proxy.describe());
        if !inventory.allocations.contains_key(allocation) {
            unseen.push(say("its allocation is not in Nomad's folder; correct --nomad-alloc-dir"));
            continue;
        }
        match streams::runner(inventory, &proxy, allocation) {
            Runner::SilentKeeper(error) => {
                unseen.push(say(&format!("its keeper does not answer ({error})")));
            }
            Runner::Nothing | Runner::Unknown { is_starting: true } => {}
            // While Nomad is down, nothing shows whether a task should run.
            Runner::Unknown { .. } if inventory.client.is_none() => {}
            _ if inventory.has_workload_token(&proxy.key.id) => {}
            Runner::BareEnvoy(envoy, bootstrap)
                if bootstrap.token.is_none() && envoy.started > bootstrap.written => {}
            Runner::BareEnvoy(..) | Runner::Unknown { .. } => {
                no_keeper.push(say("it has no keeper, and would stay on Nomad's old token; give it the keeper's image"));
            }
        }
    }
    (no_keeper, unseen)
}

fn unknown(inventory: &Inventory) -> Vec<String> {
    let mut details =
        Vec::from_iter(inventory.problems.iter().map(|problem| problem.detail.clone()));
    if let Some(client) = &inventory.client {
        details.extend(client.agent.unreadable.iter().map(|cause| format!("Nomad: {cause}")));
        details.extend(
            inventory.is_token_hidden().then(|| format!("Nomad: {}", remedies::TOKEN_IS_HIDDEN)),
        );
    }
    // A service in Consul's configuration may be on a dead token.
    match &inventory.consul {
        Some(agent) => {
            details.extend(agent.unreadable.iter().map(|cause| format!("Consul: {cause}")));
        }
        None if inventory.consul_data_dir.is_some() => {
            details.push(format!("Consul: {}", remedies::CONSUL_IS_UNSEEN));
        }
        None => {}
    }
    details
}

impl Reason {
    pub fn with(self, detail: impl Into<String>) -> Condition {
        let status = match self {
            Reason::AclNotFound => HealthStatus::Critical,
            Reason::Ok => HealthStatus::Passing,
            _ => HealthStatus::Warning,
        };
        Condition { status, reason: self, detail: detail.into() }
    }

    /// Gives the first of the details, since Consul keeps only 4 KiB of a check's output
    /// (Consul 1.8.7, `agent/checks/check.go`).
    fn with_first(self, details: &[String]) -> Option<Condition> {
        Some(match details.split_first()? {
            (only, []) => self.with(only),
            (first, others) => self.with(format!("{first} (and {} more)", others.len())),
        })
    }
}
