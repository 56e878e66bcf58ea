//! `node status`: a row for each proxy on this node.

use std::time::Duration;

use serde::Serialize;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use super::{Keeper, Node, short};
use crate::commands::say;
use crate::config::nomad::ProxyTask;
use crate::consul::data_dir::{Registrations, SavedService};
use crate::model::consul::TokenLookup;
use crate::model::health::{HealthStatus, Reason};
use crate::model::json::label;
use crate::model::proxy::nomad_allocation;
use crate::model::text::one_line;
use crate::model::token::Token;
use crate::node::socket::SocketError;

/// How long Consul may take. The keepers are asked meanwhile.
const CONSUL_TIMEOUT: Duration = Duration::from_millis(1500);
/// An agent allows 200 connections from one address, and Nomad needs some.
const LOOKUPS_AT_ONCE: usize = 16;

/// One proxy. `docs/node.md` describes the fields.
#[derive(Default, Serialize)]
struct Row {
    service: String,
    allocation: Option<String>,
    task: Option<String>,
    proxy_id: Option<String>,
    /// A status of `/health`, `unanswering` or `no_keeper`.
    status: String,
    reason: Option<Reason>,
    detail: Option<String>,
    version: Option<String>,
    envoy_version: Option<String>,
    stream_token: Option<String>,
    registration_token: Option<String>,
    /// `None` if Consul could not be asked.
    registration_token_dead: Option<bool>,
    #[serde(skip)]
    is_unwell: bool,
}

pub async fn status(node: &Node, as_json: bool) -> u8 {
    let ((keepers, nomad_error), (registrations, lookups)) =
        tokio::join!(node.keepers(), ask_consul(node));
    let mut rows = match &registrations {
        Ok(registrations) => rows_with(registrations, &keepers, &lookups),
        Err(_) => rows_without_consul(node, &keepers),
    };
    rows.sort_by(|one, other| {
        (&one.service, &one.allocation).cmp(&(&other.service, &other.allocation))
    });
    let is_unwell = nomad_error.is_some() || rows.iter().any(|row| row.is_unwell);
    let unreadable = registrations.map_or_else(|error| vec![error], |found| found.unreadable);
    let problems: Vec<String> = nomad_error.into_iter().chain(unreadable).collect();
    if as_json {
        say(format!("{:#}", serde_json::json!({"proxies": rows, "problems": problems})));
    } else {
        print_table(&rows);
        problems.iter().for_each(|problem| say(format!("\nunknown: {problem}")));
    }
    if is_unwell { 2 } else { 0 }
}

/// The registrations, and what Consul says of the proxies' tokens in the time that it has.
async fn ask_consul(node: &Node) -> (Result<Registrations, String>, Vec<(Token, TokenLookup)>) {
    let deadline = Instant::now() + CONSUL_TIMEOUT;
    let registrations = timeout_at(deadline, node.registrations(node.token.as_ref())).await;
    let registrations =
        registrations.unwrap_or_else(|_| Err("Consul does not answer; check --http-addr".into()));
    let mut tokens: Vec<Token> = Vec::new();
    for service in registrations.iter().flat_map(|found| &found.services).filter(|it| it.is_proxy) {
        tokens.extend(service.token.clone().filter(|token| !tokens.contains(token)));
    }
    let (mut asking, mut lookups) = (JoinSet::new(), Vec::new());
    loop {
        while asking.len() < LOOKUPS_AT_ONCE
            && let Some(token) = tokens.pop()
        {
            let consul = node.consul.clone();
            asking.spawn(
                async move { consul.look_up(&token).await.ok().map(|lookup| (token, lookup)) },
            );
        }
        match timeout_at(deadline, asking.join_next()).await {
            Ok(Some(answer)) => lookups.extend(answer.ok().flatten()),
            _ => return (registrations, lookups),
        }
    }
}

fn rows_with(
    registrations: &Registrations,
    keepers: &[Keeper],
    lookups: &[(Token, TokenLookup)],
) -> Vec<Row> {
    let mut unmatched: Vec<&Keeper> = keepers.iter().collect();
    let mut rows = Vec::new();
    for proxy in registrations.services.iter().filter(|service| service.is_proxy) {
        let found = unmatched
            .iter()
            .position(|it| it.runs(&proxy.id) || it.may_run(&proxy.id, &proxy.name));
        let row =
            found.map_or_else(Row::without_keeper, |index| Row::of(unmatched.swap_remove(index)));
        rows.push(row.registered_as(proxy, lookups));
    }
    // An allocation that has ended stays on the disk for a while.
    unmatched.retain(|keeper| !matches!(keeper.status, Err(SocketError::Closed)));
    rows.extend(unmatched.into_iter().map(Row::of));
    rows
}

/// Nomad's bootstraps then show which proxies there are.
fn rows_without_consul(node: &Node, keepers: &[Keeper]) -> Vec<Row> {
    let mut rows: Vec<Row> = keepers.iter().map(Row::of).collect();
    let Ok((allocations, ids)) = node.allocations() else { return rows };
    for id in ids {
        for bootstrap in allocations.bootstraps(&id) {
            let (allocation, task) = (Some(one_line(&id)), Some(one_line(&bootstrap.task)));
            if !rows.iter().any(|row| row.allocation == allocation && row.task == task) {
                let (service, proxy_id) =
                    (service_of(&bootstrap.task), Some(one_line(&bootstrap.proxy_id)));
                rows.push(Row { service, allocation, task, proxy_id, ..Row::without_keeper() });
            }
        }
    }
    rows
}

fn service_of(task: &str) -> String {
    one_line(ProxyTask::from_name(task).map_or(task, |task| task.service))
}

impl Row {
    fn without_keeper() -> Self {
        Self { status: "no_keeper".into(), ..Self::default() }
    }

    /// Every text from the socket is made harmless to a terminal.
    fn of(keeper: &Keeper) -> Self {
        let row = Self {
            service: service_of(&keeper.place.task),
            allocation: keeper.place.allocation.clone(),
            task: Some(keeper.place.task.clone()),
            ..Self::default()
        };
        let status = match &keeper.status {
            Ok(status) => status,
            Err(error) => {
                return Self {
                    status: "unanswering".into(),
                    detail: Some(error.to_string()),
                    is_unwell: true,
                    ..row
                };
            }
        };
        let brief = |text: &str| one_line(text).chars().take(16).collect();
        Self {
            proxy_id: status.proxy_id.as_deref().map(one_line),
            status: label(status.health.status),
            reason: Some(status.health.reason),
            detail: (status.health.status != HealthStatus::Passing)
                .then(|| one_line(&status.health.detail)),
            version: Some(brief(&status.version)),
            envoy_version: status.envoy_version.as_deref().map(brief),
            stream_token: status.active_token.as_ref().map(|active| brief(&active.sha256)),
            is_unwell: status.health.is_critical(),
            ..row
        }
    }

    fn registered_as(self, proxy: &SavedService, lookups: &[(Token, TokenLookup)]) -> Self {
        let lookup = lookups.iter().find(|(token, _)| Some(token) == proxy.token.as_ref());
        let is_dead = lookup.map(|(_, lookup)| *lookup == TokenLookup::NotFound);
        Self {
            service: proxy.name.clone(),
            allocation: nomad_allocation(&proxy.id).map(one_line),
            proxy_id: Some(one_line(&proxy.id)),
            registration_token: proxy.token.as_ref().map(ToString::to_string),
            registration_token_dead: is_dead,
            is_unwell: self.is_unwell || is_dead == Some(true),
            ..self
        }
    }

    fn cells(&self) -> [String; 7] {
        let or_dash = |text: Option<&str>| text.unwrap_or("-").to_owned();
        let health = match self.reason {
            Some(Reason::Ok) => "ok".into(),
            Some(reason) => format!("{} {}", self.status, label(reason)),
            None => self.status.replace('_', " "),
        };
        let dead = if self.registration_token_dead == Some(true) { " DEAD" } else { "" };
        [
            self.service.clone(),
            or_dash(self.allocation.as_deref().map(short)),
            health,
            or_dash(self.version.as_deref()),
            or_dash(self.envoy_version.as_deref()),
            or_dash(self.stream_token.as_deref()),
            or_dash(self.registration_token.as_deref()) + dead,
        ]
    }
}

fn print_table(rows: &[Row]) {
    let titles = ["SERVICE", "ALLOC", "HEALTH", "KEEPER", "ENVOY", "STREAM", "REGISTRATION"]
        .map(String::from);
    let table: Vec<[String; 7]> =
        std::iter::once(titles).chain(rows.iter().map(Row::cells)).collect();
    let widths: [usize; 7] = std::array::from_fn(|column| {
        table.iter().map(|cells| cells[column].chars().count()).max().unwrap_or(0)
    });
    for cells in &table {
        let padded: Vec<String> =
            cells.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        say(padded.join("  ").trim_end());
    }
    let mut notes: Vec<String> = (rows.iter().zip(&table[1..]))
        .filter_map(|(row, [service, allocation, ..])| {
            Some(format!("{service} {allocation}: {}", row.detail.as_ref()?))
        })
        .collect();
    if rows.iter().any(|row| row.registration_token_dead == Some(true)) {
        notes.push(
            "A proxy on a DEAD registration token gets stale data. Restart Nomad with a valid token, \
             then run `envoy-keeper node release` on the dead one."
                .into(),
        );
    }
    if !notes.is_empty() {
        say(format!("\n{}", notes.join("\n")));
    }
}
