//! `node status`: a row for each proxy on this node, and a line for each stale registration.

use keeper_core::health::{HealthStatus, Reason};
use keeper_core::json::label;
use keeper_core::proxy::nomad_allocation;
use keeper_core::text::one_line;
use keeper_host::nomad::{NEEDS_TOKEN_FILE, gets_no_token};
use keeper_host::report::say;
use serde::Serialize;

use crate::health;
use crate::inventory::{Inventory, Proxy, TokenKind};
use crate::keepers::{Keeper, service_of};
use crate::marks::Schedule;
use crate::place::short;
use crate::remedies::{self, NOMAD_IS_DOWN};
use crate::socket::SocketError;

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
    /// This field is `None` if Consul could not be asked.
    registration_token_dead: Option<bool>,
    #[serde(skip)]
    is_unwell: bool,
}

/// A service, or a check of the node, on a dead or a superseded token.
#[derive(Serialize)]
struct StaleRow {
    id: String,
    name: String,
    token: TokenKind,
    sha256: String,
    detail: String,
}

pub fn status(inventory: &Inventory, as_json: bool) -> u8 {
    let has_proxies = inventory.consul_data_dir.is_some() || inventory.listing.is_some();
    let mut rows = if has_proxies { rows(inventory) } else { rows_without_consul(inventory) };
    rows.sort_by(|one, other| {
        (&one.service, &one.allocation).cmp(&(&other.service, &other.allocation))
    });
    let stale = stale(inventory);
    let mut problems: Vec<String> =
        inventory.problems.iter().map(|problem| problem.detail.clone()).collect();
    if inventory.is_nomad_down() {
        // Without Nomad's token, a superseded token cannot be told from the current one.
        problems.push(format!("Nomad: {NOMAD_IS_DOWN}"));
    }
    let conditions = health::conditions(inventory);
    if as_json {
        let all = serde_json::json!({
            "conditions": conditions, "proxies": rows, "registrations": stale, "problems": problems,
        });
        say(format!("{all:#}"));
    } else {
        print_table(&rows);
        let lines = stale.iter().map(|stale| format!("{}: {}", stale.name, stale.detail));
        print_notes(lines.collect());
        print_notes(problems.iter().map(|problem| format!("unknown: {problem}")).collect());
        print_notes(conditions.iter().map(ToString::to_string).collect());
    }
    let is_well = conditions.iter().all(|condition| condition.reason == health::Reason::NoKeeper)
        && problems.is_empty()
        && stale.is_empty()
        && !rows.iter().any(|row| row.is_unwell);
    if is_well { 0 } else { 2 }
}

fn stale(inventory: &Inventory) -> Vec<StaleRow> {
    let lines = remedies::stale(inventory, &Schedule::default()).into_iter();
    let line = |stale: remedies::Stale| StaleRow {
        detail: stale.advice(),
        id: one_line(stale.id),
        token: stale.kind,
        sha256: stale.token.to_string(),
        name: stale.name,
    };
    lines.map(line).collect()
}

fn rows(inventory: &Inventory) -> Vec<Row> {
    let mut unmatched: Vec<&Keeper> = inventory.keepers.iter().collect();
    let mut rows = Vec::new();
    for proxy in inventory.proxies() {
        let id = &proxy.key.id;
        let found =
            unmatched.iter().position(|keeper| keeper.runs(id) || keeper.may_run(id, proxy.name));
        let row =
            found.map_or_else(Row::without_keeper, |index| Row::of(unmatched.swap_remove(index)));
        rows.push(row.registered_as(&proxy, inventory));
    }
    // An allocation that has ended stays on the disk for a while.
    unmatched.retain(|keeper| !matches!(keeper.status, Err(SocketError::Closed)));
    rows.extend(unmatched.into_iter().map(Row::of));
    rows
}

/// The rows for when Consul cannot be read. Nomad's bootstraps then show which proxies there are.
fn rows_without_consul(inventory: &Inventory) -> Vec<Row> {
    let mut rows: Vec<Row> = inventory.keepers.iter().map(Row::of).collect();
    for (id, bootstraps) in &inventory.allocations {
        for bootstrap in bootstraps {
            let allocation = Some(one_line(id));
            let task = Some(one_line(&bootstrap.task));
            if !rows.iter().any(|row| row.allocation == allocation && row.task == task) {
                let service = one_line(service_of(&bootstrap.task));
                let proxy_id = Some(one_line(&bootstrap.proxy_id));
                rows.push(Row { service, allocation, task, proxy_id, ..Row::without_keeper() });
            }
        }
    }
    rows
}

impl Row {
    fn without_keeper() -> Self {
        Self { status: "no_keeper".into(), ..Self::default() }
    }

    /// Every text from the socket is made harmless to a terminal.
    fn of(keeper: &Keeper) -> Self {
        let row = Self {
            service: one_line(service_of(&keeper.place.task)),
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
        let is_passing = status.health.status == HealthStatus::Passing;
        let health = (!is_passing).then(|| one_line(&status.health.detail));
        Self {
            proxy_id: status.proxy_id.as_deref().map(one_line),
            status: label(status.health.status),
            reason: Some(status.health.reason),
            detail: gets_no_token(status).then(|| NEEDS_TOKEN_FILE.into()).or(health),
            version: Some(brief(&status.version)),
            envoy_version: status.envoy_version.as_deref().map(brief),
            stream_token: status.active_token.as_ref().map(|active| brief(&active.sha256)),
            is_unwell: status.health.is_critical(),
            ..row
        }
    }

    fn registered_as(self, proxy: &Proxy, inventory: &Inventory) -> Self {
        let token = inventory
            .registrations
            .services
            .get(proxy.key)
            .and_then(|service| service.token.as_ref());
        let asked = token.filter(|token| inventory.lookups.info(token).is_some());
        Self {
            service: proxy.name.to_owned(),
            allocation: nomad_allocation(&proxy.key.id).map(one_line),
            proxy_id: Some(one_line(&proxy.key.id)),
            registration_token: token.map(ToString::to_string),
            registration_token_dead: asked.map(|token| inventory.lookups.is_dead(token)),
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
    let notes = (rows.iter().zip(&table[1..])).filter_map(|(row, [service, allocation, ..])| {
        Some(format!("{service} {allocation}: {}", row.detail.as_ref()?))
    });
    print_notes(notes.collect());
}

fn print_notes(notes: Vec<String>) {
    if !notes.is_empty() {
        say(format!("\n{}", notes.join("\n")));
    }
}
