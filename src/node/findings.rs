//! What `node doctor` finds: all that would spoil a rotation of Nomad's token. It does no I/O.

use super::agents::Nomad;
use super::inventory::{Inventory, Proxy, Subject, TokenKind, name_of};
use super::marks::Schedule;
use super::short;
use super::streams::{Runner, keeper_of, runner};
use super::{remedies, verdict};
use crate::model::consul::ConsulError;
use crate::model::finding::{Finding, Mark};
use crate::model::nomad::{NEEDS_TOKEN_FILE, gets_no_token, is_nomads, passes_on_token};
use crate::model::proxy::nomad_allocation;
use crate::model::text::one_line;
use crate::model::token::Token;

/// What only the doctor asks.
pub struct Answers {
    pub nomad_version: Option<[u32; 3]>,
    /// The services that Nomad's token may not register. `None` if that token is not known.
    pub unwritable: Option<Result<Vec<String>, ConsulError>>,
}

struct Report<'a> {
    inventory: &'a Inventory,
    findings: Vec<Finding>,
}

pub fn findings(inventory: &Inventory, answers: &Answers) -> Vec<Finding> {
    let mut report = Report { inventory, findings: Vec::new() };
    match &inventory.client {
        Some(client) => {
            report.nomad(client, answers.nomad_version);
            report.sidecars(client, answers.nomad_version);
        }
        None => report.note(
            Mark::Fail,
            "nomad",
            "no client is seen to run; start it, and run this on its host as root",
        ),
    }
    report.folders();
    report.rights(answers.unwritable.as_ref());
    inventory.proxies().for_each(|proxy| report.proxy(&proxy));
    report.registrations();
    if let Some(token) = inventory.client.as_ref().and_then(Nomad::token) {
        report.sharers(token);
    }
    report.findings
}

impl Report<'_> {
    fn note(&mut self, result: Mark, subject: &'static str, detail: impl Into<String>) {
        self.findings.push(Finding { result, subject, detail: detail.into() });
    }

    fn nomad(&mut self, client: &Nomad, version: Option<[u32; 3]>) {
        let pid = client.agent.pid;
        match version {
            Some([major, minor, patch]) => {
                self.note(Mark::Ok, "nomad", format!("version {major}.{minor}.{patch}, pid {pid}"));
            }
            None => self.note(
                Mark::Warn,
                "nomad",
                format!(
                    "pid {pid} is of an unknown version; run as root, and check --nomad-data-dir"
                ),
            ),
        }
        for unreadable in &client.agent.unreadable {
            self.note(Mark::Fail, "nomad", unreadable);
        }
        if client.tokens.is_empty() {
            let detail = "Nomad has none that can be seen; give it one in CONSUL_HTTP_TOKEN";
            self.note(Mark::Fail, "token", detail);
        }
        for own in &client.tokens {
            let (token, source) = (&own.token, &own.source);
            if self.inventory.lookups.is_dead(token) {
                let detail = format!(
                    "Consul does not know Nomad's token {token}, from {source}; restart Nomad with a live one"
                );
                self.note(Mark::Fail, "token", detail);
            } else if let Some(file) = client.changed_token_file() {
                let detail = format!(
                    "{file} has changed since Nomad read it, so Nomad may not run on {token}; restart Nomad"
                );
                self.note(Mark::Warn, "token", detail);
            } else {
                self.note(Mark::Ok, "token", format!("Nomad runs on {token}, from {source}"));
            }
        }
    }

    /// Whether the proxies will get Nomad's next token. Each keeper has a line of its own.
    fn sidecars(&mut self, client: &Nomad, version: Option<[u32; 3]>) {
        let Some(version) = version else { return };
        let is_in_environment = client.tokens.iter().any(|own| own.is_in_environment());
        let keepers = self.inventory.keepers.iter().filter_map(|it| it.status.as_ref().ok());
        let lacks: Vec<bool> = keepers.map(gets_no_token).collect();
        if passes_on_token(version, is_in_environment) {
            self.note(Mark::Ok, "sidecars", "this Nomad puts its token in their bootstraps");
        } else if !lacks.is_empty() && !lacks.contains(&true) {
            self.note(Mark::Ok, "sidecars", "each keeper has a source other than Nomad's token");
        } else {
            let or = if passes_on_token(version, true) {
                ", or move it to CONSUL_HTTP_TOKEN in Nomad's environment"
            } else {
                ""
            };
            let detail = format!("without a workload identity, {NEEDS_TOKEN_FILE}{or}");
            self.note(if lacks.is_empty() { Mark::Warn } else { Mark::Fail }, "sidecars", detail);
        }
    }

    fn folders(&mut self) {
        let inventory = self.inventory;
        for gap in &inventory.gaps {
            let subject = match gap.subject {
                Subject::Api => "consul",
                Subject::Registrations | Subject::ConsulsTokens => "consul data",
                Subject::Allocations | Subject::Processes => "nomad data",
            };
            self.note(Mark::Fail, subject, &gap.detail);
        }
        let has_gap = |subject| inventory.gaps.iter().any(|gap| gap.subject == subject);
        if !has_gap(Subject::Allocations) {
            let (folder, count) = (inventory.alloc_dir.display(), inventory.allocations.len());
            let mut ids = inventory.nomads_services().filter_map(|it| nomad_allocation(&it.key.id));
            match ids.find(|id| !inventory.allocations.contains_key(*id)).map(short) {
                Some(id) => {
                    let detail =
                        format!("allocation {id} is not in {folder}; correct --nomad-alloc-dir");
                    self.note(Mark::Fail, "nomad data", one_line(&detail));
                }
                None => {
                    self.note(Mark::Ok, "nomad data", format!("allocations in {folder}: {count}"));
                }
            }
        }
        let Some(folder) = &inventory.consul_data_dir else { return };
        let (folder, count) = (folder.display(), inventory.registrations.services.len());
        if inventory.consul.is_none() {
            let detail = format!(
                "no agent is seen to use {folder}; run as root, and check --consul-data-dir"
            );
            self.note(Mark::Fail, "consul data", detail);
        } else if !has_gap(Subject::Registrations) {
            self.note(Mark::Ok, "consul data", format!("services in {folder}: {count}"));
        }
    }

    fn rights(&mut self, unwritable: Option<&Result<Vec<String>, ConsulError>>) {
        match self.inventory.listing.as_ref().map(|listing| listing.is_whole) {
            Some(true) => {
                self.note(Mark::Ok, "acl", "this command's token can list all on the agent");
            }
            Some(false) => self.note(
                Mark::Fail,
                "acl",
                "this command's token cannot list all on the agent; give --token-file one with \
                 service:read and node:read on everything, in every namespace",
            ),
            None => {}
        }
        match unwritable.map(Result::as_deref) {
            Some(Ok([])) => self.note(Mark::Ok, "acl", "Nomad's token may register its services"),
            Some(Ok(names)) => {
                let names = names.join(", ");
                let detail =
                    format!("Nomad's token may not register {names}; give it service:write");
                self.note(Mark::Fail, "acl", detail);
            }
            Some(Err(error)) => {
                let detail = format!(
                    "cannot ask what Nomad's token may do: {error}; see that it has service:write"
                );
                self.note(Mark::Warn, "acl", detail);
            }
            None => {}
        }
    }

    fn proxy(&mut self, proxy: &Proxy) {
        let (inventory, name) = (self.inventory, proxy.describe());
        let status = keeper_of(inventory, proxy).and_then(|keeper| keeper.status.as_ref().ok());
        let (result, detail) = match (status, nomad_allocation(&proxy.key.id)) {
            (Some(status), _) if gets_no_token(status) => (Mark::Fail, NEEDS_TOKEN_FILE.into()),
            (Some(status), _) if status.health.is_critical() => {
                (Mark::Fail, one_line(&status.health.detail))
            }
            (Some(_), _) => return,
            (None, None) => (Mark::Warn, "it has no keeper; run it under the keeper's unit".into()),
            // The line for the folder says so.
            (None, Some(allocation)) if !inventory.allocations.contains_key(allocation) => return,
            (None, Some(allocation)) => {
                let stop = format!("`nomad alloc stop {}`", one_line(short(allocation)));
                match runner(inventory, proxy, allocation) {
                    Runner::Nothing => (Mark::Warn, "nothing runs it now; look again later".into()),
                    Runner::SilentKeeper(error) => {
                        (Mark::Fail, format!("its keeper does not answer ({error}); run {stop}"))
                    }
                    Runner::BareEnvoy(..) | Runner::Unknown { .. } => {
                        let token =
                            inventory.bootstrap_of(&proxy.key.id).and_then(|it| it.token.as_ref());
                        let is_own = token.is_some_and(|it| inventory.lookups.is_workloads(it));
                        let detail =
                            format!("it has no keeper; give it the keeper's image, and run {stop}");
                        (if is_own { Mark::Warn } else { Mark::Fail }, detail)
                    }
                }
            }
        };
        self.note(result, "proxy", format!("{name}: {detail}"));
    }

    /// What is on an earlier token already, and what a mark would have to leave behind.
    fn registrations(&mut self) {
        let inventory = self.inventory;
        for stale in remedies::stale(inventory, &Schedule::default()) {
            let result = if stale.kind == TokenKind::Dead { Mark::Fail } else { Mark::Warn };
            self.note(result, "service", format!("{}: {}", stale.name, stale.advice()));
        }
        for service in inventory.nomads_services() {
            let is_own =
                service.token.as_ref().is_some_and(|it| inventory.lookups.is_workloads(it));
            if let Some(loss) = inventory.loss(service).filter(|_| !is_own) {
                self.note(Mark::Fail, "service", format!("{}: {loss}", name_of(service)));
            }
        }
    }

    /// Whatever holds the client's token too, and does not follow it to the next.
    fn sharers(&mut self, token: &Token) {
        let inventory = self.inventory;
        let nomads = inventory.other_nomads.iter().map(|nomad| ("Nomad", &nomad.agent));
        let agents = nomads.chain(inventory.consul.iter().map(|agent| ("Consul", agent)));
        let mut sharers: Vec<String> = agents
            .filter_map(|(program, agent)| {
                let source = &agent.source_with(token.expose())?.name;
                Some(format!("{program} (pid {}), in {source},", agent.pid))
            })
            .collect();
        if sharers.is_empty() && verdict::is_consuls_own(inventory, token) {
            sharers.push("Consul, by `consul acl set-agent-token`,".into());
        }
        let (saved, is_on) =
            (&inventory.registrations, |own: &Option<Token>| own.as_ref() == Some(token));
        let services =
            saved.services.values().filter(|it| is_on(&it.token) && !is_nomads(&it.key.id));
        sharers.extend(services.map(|service| format!("service {}", name_of(service))));
        let checks = saved.checks().filter(|it| is_on(&it.token) && !is_nomads(&it.service_id));
        sharers.extend(checks.map(|check| format!("check {}", one_line(&check.key.id))));
        for sharer in sharers {
            let detail = format!("{sharer} has Nomad's token too; give it a token of its own");
            self.note(Mark::Fail, "token", detail);
        }
    }
}
