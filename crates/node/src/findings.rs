//! Finds all that would spoil a rotation of Nomad's token, for `node doctor`. This file does no
//! I/O.

use keeper_core::consul::ConsulError;
use keeper_core::health::Reason;
use keeper_core::policy::TASK_START;
use keeper_core::proxy::nomad_allocation;
use keeper_core::status::Status;
use keeper_core::text::{one_line, without_secrets};
use keeper_core::token::Token;
use keeper_host::config::nomad::ProxyTask;
use keeper_host::nomad::{NEEDS_TOKEN_FILE, gets_no_token, is_nomads};
use keeper_host::report::{Finding, Severity, Subject};

use crate::agents::Nomad;
use crate::bare_envoys::BareEnvoy;
use crate::inventory::{Inventory, Proxy, TokenKind, Unseen, name_of};
use crate::marks::Schedule;
use crate::place::short;
use crate::streams::{Runner, is_fed_by_nomad, keeper_of, runner};
use crate::{remedies, spoilers, verdict};

/// The facts that only the doctor needs, and that an inventory does not have.
pub struct Answers {
    pub nomad_version: Option<[u32; 3]>,
    /// The services that Nomad's token may not register, or `None` if that token is not known.
    pub unwritable: Option<Result<Vec<String>, ConsulError>>,
    /// The proxies' names that a request with no token may not read.
    pub unreadable: Vec<String>,
    pub bare_envoys: Vec<BareEnvoy>,
    pub watch_pid: Option<u32>,
    pub unit_kills_tasks: bool,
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
            let sidecars = answers
                .nomad_version
                .map(|version| spoilers::sidecars(inventory, client, version, &answers.unreadable));
            report.findings.extend(sidecars);
            report.findings.extend(spoilers::of_a_restart(client, answers.unit_kills_tasks));
        }
        None => report.note(Severity::Fail, Subject::Nomad, remedies::NOMAD_IS_DOWN),
    }
    report.findings.push(spoilers::watch(answers.watch_pid));
    report.folders();
    report.rights(answers.unwritable.as_ref());
    inventory.proxies().for_each(|proxy| report.proxy(&proxy));
    report.bare_envoys(&answers.bare_envoys);
    report.registrations();
    report.findings.extend(spoilers::of_the_token(inventory));
    if let Some(token) = inventory.client.as_ref().and_then(Nomad::token) {
        report.other_holders(token);
    }
    report.findings
}

impl Report<'_> {
    fn note(&mut self, result: Severity, subject: Subject, detail: impl Into<String>) {
        self.findings.push(Finding::new(result, subject, detail));
    }

    fn nomad(&mut self, client: &Nomad, version: Option<[u32; 3]>) {
        let pid = client.agent.pid;
        match version {
            Some([major, minor, patch]) => {
                self.note(
                    Severity::Ok,
                    Subject::Nomad,
                    format!("version {major}.{minor}.{patch}, pid {pid}"),
                );
            }
            None => self.note(
                Severity::Warn,
                Subject::Nomad,
                format!(
                    "pid {pid} is of an unknown version; run as root, and check --nomad-data-dir"
                ),
            ),
        }
        for unreadable in &client.agent.unreadable {
            self.note(Severity::Fail, Subject::Nomad, unreadable);
        }
        if self.inventory.is_token_hidden() {
            self.note(Severity::Fail, Subject::Token, remedies::TOKEN_IS_HIDDEN);
        } else if self.inventory.shows_no_token() {
            self.note(Severity::Ok, Subject::Token, "Nomad has none, so there is none to rotate");
        }
        for own in &client.tokens {
            let token = &own.token;
            let source = &own.source;
            if self.inventory.lookups.is_dead(token) {
                let detail = format!(
                    "Consul does not know Nomad's token {token}, from {source}; restart Nomad with a live one"
                );
                self.note(Severity::Fail, Subject::Token, detail);
            } else {
                self.note(
                    Severity::Ok,
                    Subject::Token,
                    format!("Nomad runs on {token}, from {source}"),
                );
            }
        }
    }

    fn folders(&mut self) {
        let inventory = self.inventory;
        for problem in &inventory.problems {
            let subject = match problem.subject {
                Unseen::Api | Unseen::Token => Subject::Consul,
                Unseen::Registrations | Unseen::ConsulsTokens => Subject::ConsulData,
                Unseen::Allocations | Unseen::Processes => Subject::NomadData,
            };
            let is_about_one = problem.id.is_some() && problem.subject != Unseen::ConsulsTokens;
            self.note(Severity::warn_if(is_about_one), subject, &problem.detail);
        }
        let has_problem =
            |subject| inventory.problems.iter().any(|problem| problem.subject == subject);
        if !has_problem(Unseen::Allocations) {
            let folder = inventory.alloc_dir.display();
            let count = inventory.allocations.len();
            let mut ids =
                inventory.nomads_services().filter_map(|service| nomad_allocation(&service.key.id));
            match ids.find(|id| !inventory.allocations.contains_key(*id)).map(short) {
                Some(id) => {
                    let detail =
                        format!("allocation {id} is not in {folder}; correct --nomad-alloc-dir");
                    self.note(Severity::Fail, Subject::NomadData, one_line(&detail));
                }
                None => {
                    self.note(
                        Severity::Ok,
                        Subject::NomadData,
                        format!("allocations in {folder}: {count}"),
                    );
                }
            }
        }
        let Some(folder) = &inventory.consul_data_dir else { return };
        let folder = folder.display();
        let count = inventory.registrations.services.len();
        if inventory.consul.is_none() {
            let detail = format!(
                "no agent is seen to use {folder}; run as root, and check --consul-data-dir"
            );
            self.note(Severity::Fail, Subject::ConsulData, detail);
        } else if !has_problem(Unseen::Registrations) {
            self.note(Severity::Ok, Subject::ConsulData, format!("services in {folder}: {count}"));
        }
    }

    fn rights(&mut self, unwritable: Option<&Result<Vec<String>, ConsulError>>) {
        match self.inventory.listing.as_ref().map(|listing| listing.is_complete) {
            Some(true) => {
                self.note(
                    Severity::Ok,
                    Subject::Acl,
                    "this command's token can list all on the agent",
                );
            }
            Some(false) => self.note(
                Severity::Fail,
                Subject::Acl,
                "this command's token cannot list all on the agent; give --token-file one with \
                 service:read and node:read on everything, in every namespace",
            ),
            None => {}
        }
        match unwritable.map(Result::as_deref) {
            Some(Ok([])) => {
                self.note(Severity::Ok, Subject::Acl, "Nomad's token may register its services");
            }
            Some(Ok(names)) => {
                let names = names.join(", ");
                let detail =
                    format!("Nomad's token may not register {names}; give it service:write");
                self.note(Severity::Fail, Subject::Acl, detail);
            }
            Some(Err(error)) => {
                let detail = format!(
                    "cannot ask what Nomad's token may do: {error}; see that it has service:write"
                );
                self.note(Severity::Warn, Subject::Acl, detail);
            }
            None => {}
        }
    }

    fn proxy(&mut self, proxy: &Proxy) {
        let inventory = self.inventory;
        let name = proxy.describe();
        let finding = match (keeper_of(inventory, proxy), nomad_allocation(&proxy.key.id)) {
            (Some(keeper), _) => keeper
                .status
                .as_ref()
                .ok()
                .and_then(|status| keepers_fault(status).or(copy_of_token(inventory, status))),
            (None, None) => {
                Some((Severity::Warn, "it has no keeper; run it under the keeper's unit".into()))
            }
            // The line about Nomad's data folder covers an allocation that is not in that folder.
            (None, Some(allocation)) if !inventory.allocations.contains_key(allocation) => None,
            (None, Some(allocation)) => Some(without_keeper(inventory, proxy, allocation)),
        };
        if let Some((result, detail)) = finding {
            self.note(result, Subject::Proxy, format!("{name}: {detail}"));
        }
    }

    /// Notes each bare Envoy that the keeper could not run, and how many it could.
    fn bare_envoys(&mut self, envoys: &[BareEnvoy]) {
        let count = envoys.iter().filter(|envoy| envoy.findings.is_empty()).count();
        if count > 0 {
            self.note(
                Severity::Ok,
                Subject::Envoy,
                format!("bare Envoys that the keeper could run: {count}"),
            );
        }
        for BareEnvoy { pid, place, findings } in envoys {
            let name = match place {
                Some(place) => format!("the Envoy of {place} (pid {pid})"),
                None => format!("the Envoy with pid {pid}"),
            };
            // Swapping the node's image reaches only the sidecars and gateways that Nomad adds.
            // Any other Envoy may have nothing to do with the mesh.
            let is_swapped =
                place.as_ref().is_some_and(|place| ProxyTask::from_name(&place.task).is_some());
            for finding in findings {
                let verdict = if finding.has_failed() { "could not" } else { "may not be able to" };
                let reason = one_line(&without_secrets(&finding.detail));
                let result = if is_swapped { finding.result } else { Severity::Warn };
                self.note(
                    result,
                    Subject::Envoy,
                    format!("the keeper {verdict} run {}: {reason}", one_line(&name)),
                );
            }
        }
    }

    /// Notes each service that is on an earlier token already, or that could not take a mark.
    fn registrations(&mut self) {
        let inventory = self.inventory;
        for stale in remedies::stale(inventory, &Schedule::default()) {
            let result =
                if stale.kind == TokenKind::Dead { Severity::Fail } else { Severity::Warn };
            self.note(result, Subject::Service, format!("{}: {}", stale.name, stale.advice()));
        }
        for service in inventory.nomads_services() {
            let is_own =
                service.token.as_ref().is_some_and(|token| inventory.lookups.is_workloads(token));
            if let Some(loss) = inventory.loss(service).filter(|_| !is_own) {
                self.note(
                    Severity::Fail,
                    Subject::Service,
                    format!("{}: {loss}", name_of(service)),
                );
            }
        }
    }

    /// Notes whatever else has the client's token, and would not follow Nomad to the next one.
    fn other_holders(&mut self, token: &Token) {
        let inventory = self.inventory;
        let nomads = inventory.other_nomads.iter().map(|nomad| ("Nomad", &nomad.agent));
        // Consul has the token of a Nomad that works on its default one, and gets the next one first.
        let has_own = inventory.client.as_ref().is_some_and(|client| !client.has_no_token());
        let consul = inventory.consul.iter().filter(|_| has_own);
        let agents = nomads.chain(consul.map(|agent| ("Consul", agent)));
        let mut other_holders: Vec<String> = agents
            .filter_map(|(program, agent)| {
                let source = &agent.source_with(token.expose())?.name;
                Some(format!("{program} (pid {}), in {source},", agent.pid))
            })
            .collect();
        if has_own && other_holders.is_empty() && verdict::is_consuls_own(inventory, token) {
            other_holders.push("Consul, by `consul acl set-agent-token`,".into());
        }
        let saved = &inventory.registrations;
        let is_on = |own: &Option<Token>| own.as_ref() == Some(token);
        let services = saved
            .services
            .values()
            .filter(|service| is_on(&service.token) && !is_nomads(&service.key.id));
        other_holders.extend(services.map(|service| format!("service {}", name_of(service))));
        let checks =
            saved.checks().filter(|check| is_on(&check.token) && !is_nomads(&check.service_id));
        other_holders.extend(checks.map(|check| format!("check {}", one_line(&check.key.id))));
        for holder in other_holders {
            let detail = format!("{holder} has Nomad's token too; give it a token of its own");
            self.note(Severity::Fail, Subject::Token, detail);
        }
    }
}

/// What a keeper's own status shows to be wrong, if anything.
fn keepers_fault(status: &Status) -> Option<(Severity, String)> {
    let detail = one_line(&status.health.detail);
    // A node with jobs often has a proxy that has just started. Only a long start is a fault.
    let is_new =
        status.health.reason == Reason::Starting && status.uptime_seconds < TASK_START.as_secs();
    if gets_no_token(status) {
        Some((Severity::Fail, NEEDS_TOKEN_FILE.into()))
    } else if is_new {
        Some((Severity::Warn, format!("it is still starting, so look again in a minute. {detail}")))
    } else {
        status.health.is_critical().then_some((Severity::Fail, detail))
    }
}

/// Warns of a keeper that has Nomad's token from a source that need not get the next one.
fn copy_of_token(inventory: &Inventory, status: &Status) -> Option<(Severity, String)> {
    let active = status.active_token.as_ref()?;
    let token = inventory.client.as_ref()?.token()?;
    let is_nomads_file =
        inventory.token_file.as_ref().is_some_and(|file| file.name == active.source);
    let detail = format!(
        "it has Nomad's token from {}; give it a token of its own",
        one_line(&active.source)
    );
    (active.sha256 == token.to_string() && !is_fed_by_nomad(status) && !is_nomads_file)
        .then_some((Severity::Warn, detail))
}

/// What is wrong with one of Nomad's proxies that no keeper is seen to run.
fn without_keeper(inventory: &Inventory, proxy: &Proxy, allocation: &str) -> (Severity, String) {
    const NEEDS_NONE: &str = "it needs no keeper for Nomad's token, as it has a workload token";
    let has_own_token = inventory.has_workload_token(&proxy.key.id);
    let stop = format!("`nomad alloc stop {}`", one_line(short(allocation)));
    // A keeper that waits for its token or its bootstrap answers, but has no Envoy yet.
    let waiting = inventory.keepers.iter().find(|keeper| keeper.runs(&proxy.key.id));
    let fault = waiting.and_then(|keeper| keepers_fault(keeper.status.as_ref().ok()?));
    match (runner(inventory, proxy, allocation), fault) {
        (Runner::Nothing, _) => (Severity::Warn, "nothing runs it now; look again later".into()),
        (Runner::SilentKeeper(error), _) => {
            (Severity::Fail, format!("its keeper does not answer ({error}); run {stop}"))
        }
        (Runner::Unknown { .. }, Some(fault)) => fault,
        (Runner::BareEnvoy(envoy, bootstrap), _)
            if has_own_token && envoy.started < bootstrap.written =>
        {
            let doubt = format!(
                "but its Envoy started on an earlier bootstrap; if that had Nomad's token, run {stop}"
            );
            (Severity::Warn, format!("{NEEDS_NONE}, {doubt}"))
        }
        _ if has_own_token => (Severity::Ok, NEEDS_NONE.into()),
        _ => (
            Severity::Fail,
            format!("it has no keeper; give it the keeper's image, and run {stop}"),
        ),
    }
}
