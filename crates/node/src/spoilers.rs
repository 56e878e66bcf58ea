//! The settings of a node that would spoil a rotation, though all is well until then. This file does
//! no I/O.

use keeper_host::consul::acl::Reads;
use keeper_host::nomad::{NEEDS_TOKEN_FILE, gets_no_token, is_nomads};
use keeper_host::report::{Finding, Severity, Subject};

use crate::agents::Nomad;
use crate::holder::HolderKind;
use crate::inventory::Inventory;
use crate::origin::{Origin, passes_on_token};
use crate::{health, remedies, verdict};

/// What would make a restart of Nomad cost the node its allocations.
pub fn of_a_restart(client: &Nomad, unit_kills_tasks: bool) -> Vec<Finding> {
    let settings = &client.agent.settings;
    let mut findings = Vec::new();
    let mut note =
        |result, detail: &str| findings.push(Finding::new(result, Subject::Restart, detail));
    if let Some(source) = client.agent.sources.iter().rfind(|source| source.changed.is_some()) {
        let detail =
            "has changed since Nomad read it, so its settings are not known; restart Nomad";
        note(Severity::Warn, &format!("{} {detail}", source.name));
    }
    if !settings.blocks("client.drain_on_shutdown").is_empty() {
        let detail = "with drain_on_shutdown, the restart for a rotation can empty the node; remove \
                      that block, and mind that Nomad's next stop still drains";
        note(Severity::Fail, detail);
    }
    if client.is_server
        && (settings.is_on("leave_on_terminate") || settings.is_on("leave_on_interrupt"))
    {
        let detail = "this server leaves its cluster as it restarts; remove leave_on_terminate and \
                      leave_on_interrupt";
        note(Severity::Warn, detail);
    }
    if client.is_dev {
        note(
            Severity::Fail,
            "a Nomad with -dev loses its allocations as it restarts; run it without",
        );
    }
    if unit_kills_tasks {
        note(
            Severity::Warn,
            "Nomad's unit ends its executors as it restarts; set KillMode=process",
        );
    }
    findings
}

pub fn watch(pid: Option<u32>) -> Finding {
    let detail = "`node watch` does not run, so a rotation leaves the services on the old token; \
                  enable envoy-keeper-node.service, or run `node release` after each rotation";
    match pid {
        Some(pid) => {
            Finding::new(Severity::Ok, Subject::Watch, format!("`node watch` runs, with pid {pid}"))
        }
        None => Finding::new(Severity::Warn, Subject::Watch, detail),
    }
}

/// What would keep the next token from Nomad, or hide the death of this one.
pub fn of_the_token(inventory: &Inventory) -> Vec<Finding> {
    let Some(client) = &inventory.client else { return Vec::new() };
    let note = |result, detail: &str| Finding::new(result, Subject::Token, detail);
    let overridden = remedies::overridden_token(inventory, client.environment_token.as_ref());
    let mut findings = Vec::from_iter(match overridden.or(unfit_next_token(inventory, client)) {
        Some(detail) => Some(note(Severity::Fail, &detail)),
        None => health::not_loaded(inventory).map(|(detail, _)| note(Severity::Warn, &detail)),
    });
    if inventory.nomads_info().is_some_and(|info| info.is_blocked) {
        let detail = "Consul blocks /v1/acl/token/self, so nothing can warn before Nomad's token \
                      expires; leave that path out of block_endpoints";
        findings.push(note(Severity::Warn, detail));
    }
    if inventory
        .nomads_info()
        .is_some_and(|info| info.reads.is_some_and(|reads| reads != Reads::ALL))
    {
        let detail = format!("Nomad's token {}", Reads::HIDES_ENDPOINTS);
        let has_proxies = inventory.on_agent_tokens().any(|service| inventory.has_proxy(service));
        findings.extend(has_proxies.then(|| note(Severity::Warn, &detail)));
    }
    let own = client.token().filter(|_| !client.has_no_token());
    let doubts = own.into_iter().flat_map(|token| verdict::of_consul(inventory, token));
    // Other lines say that the agent has the token, or that no agent is seen.
    let doubts =
        doubts.filter(|holder| holder.kind == HolderKind::Unknown && inventory.consul.is_some());
    findings.extend(
        doubts.map(|holder| note(Severity::Warn, &format!("{}: {}", holder.name, holder.detail))),
    );
    findings
}

/// Why Nomad must not restart on the token in its file.
fn unfit_next_token(inventory: &Inventory, client: &Nomad) -> Option<String> {
    let file = inventory.token_file.as_ref()?;
    let path = &file.name;
    let next = file.token.as_ref().ok().filter(|next| !client.runs_on(next))?;
    if inventory.lookups.is_dead(next) {
        return Some(format!(
            "Consul does not know the token {next} in {path}; write a live one there before Nomad \
             restarts, or its allocations fail"
        ));
    }
    let is_weaker = inventory.lookups.reads_less(next, client.token()?);
    is_weaker.then(|| format!("the token {next} in {path} {}", Reads::HIDES_ENDPOINTS))
}

/// Whether the proxies can start, and will get Nomad's next token. `unreadable` has those of their
/// names that Consul hides from a request with no token.
pub fn sidecars(
    inventory: &Inventory,
    client: &Nomad,
    version: [u32; 3],
    unreadable: &[String],
) -> Finding {
    let finding = |result, detail: &str| Finding::new(result, Subject::Sidecars, detail);
    if client.has_no_token() {
        return finding(Severity::Ok, "like Nomad, they use Consul's default token");
    }
    if client.tokens.iter().any(|own| passes_on_token(version, own.origin)) {
        return finding(Severity::Ok, "this Nomad puts its token in their bootstraps");
    }
    let or = if passes_on_token(version, Origin::Variable) {
        ", or move Nomad's token to CONSUL_HTTP_TOKEN in its environment"
    } else {
        ""
    };
    let is_workloads = |id: &str| {
        let services = inventory.registrations.services.values();
        let mut tokens =
            services.filter(|service| service.key.id == id).flat_map(|service| &service.token);
        inventory.has_workload_token(id)
            || tokens.any(|token| inventory.lookups.is_workloads(token))
    };
    let proxies = inventory.proxies().filter(|proxy| is_nomads(&proxy.key.id));
    let (with_identity, without): (Vec<_>, Vec<_>) =
        proxies.partition(|proxy| is_workloads(&proxy.key.id));
    let nomads = || inventory.other_nomads.iter().chain([client]);
    let has_identities = !with_identity.is_empty()
        || inventory.nomads_services().any(|service| is_workloads(&service.key.id))
        || nomads().any(|nomad| !nomad.agent.settings.blocks("consul.service_identity").is_empty());
    if without.is_empty() && has_identities {
        return finding(
            Severity::Ok,
            "this Nomad gives them only workload tokens, and none lacks one",
        );
    }
    if !unreadable.is_empty() {
        let detail = format!(
            "this Nomad runs `consul connect envoy` with no token, so no sidecar starts without a \
             workload identity; give the jobs one, or give Consul's default token service:read on {}{or}",
            unreadable.join(", ")
        );
        // Only an allocation or a server's settings show whether the jobs get identities.
        let is_unknown = inventory.allocations.is_empty() && !nomads().any(|nomad| nomad.is_server);
        return finding(Severity::warn_if(is_unknown), &detail);
    }
    let keepers = inventory.keepers.iter().filter_map(|keeper| keeper.status.as_ref().ok());
    let (without_token, with_token): (Vec<_>, Vec<_>) =
        keepers.partition(|status| gets_no_token(status));
    if without_token.is_empty() && !with_token.is_empty() {
        return finding(
            Severity::Ok,
            "this Nomad gives them no token, but each keeper has one from a source",
        );
    }
    let detail = format!("without a workload identity, {NEEDS_TOKEN_FILE}{or}");
    finding(Severity::warn_if(without_token.is_empty()), &detail)
}
