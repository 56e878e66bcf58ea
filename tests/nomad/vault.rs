//! Real Vault issues Nomad's token, through the template in the manual.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use lab::nomad::Cluster;
use lab::process::Process;
use lab::traffic::Load;
use lab::*;

use crate::node;

const ADDRESS: &str = "http://127.0.0.1:8200";
const LEASE: &str = "45s";
/// Runs Nomad as its unit does: with the token file as its environment, and again when it ends.
const UNIT: &str =
    r#"cd "$0"; while :; do (set -a; . ./consul.env; exec "$@") & echo $! >nomad.pid; wait; done"#;

/// The manual's template, with the paths of this node.
fn template(cluster: &Cluster) -> String {
    let manual = fs::read_to_string(repository().join("docs/node.md")).unwrap();
    let block = manual.split("```hcl\n").find(|block| block.starts_with("template {")).unwrap();
    let block = block.split("```").next().unwrap();
    block.replace("/etc/nomad.d/consul.env", cluster.token_file().to_str().unwrap())
}

fn start_vault(cluster: &Cluster, vault: &std::path::Path) -> [Process; 2] {
    let folder = cluster.path("");
    let command = |line: &str| {
        let mut command = cluster.sandbox.command(vault);
        command.env("VAULT_ADDR", ADDRESS).env("HOME", &folder).args(line.split(' '));
        command
    };
    let mut server = command("server -dev -dev-no-store-token -dev-root-token-id=root");
    let server = Process::start(&mut server, &cluster.path("vault.log"));
    let run = |line: &str| process::outcome(command(line).env("VAULT_TOKEN", "root")).0 == 0;
    within(secs(60), "Vault is up", || run("secrets enable consul"));
    let (address, token) = (cluster.consul.address, cluster.consul.token());
    assert!(run(&format!("write consul/config/access address={address} token={token}")));
    assert!(run(&format!(
        "write consul/roles/nomad-client consul_policies=mesh ttl={LEASE} max_ttl={LEASE}"
    )));

    let login = cluster.path("vault.token");
    let auth = format!(
        "auto_auth {{\n method \"token_file\" {{\n config = {{ token_file_path = {login:?} }}\n }}\n }}"
    );
    fs::write(login, "root").unwrap();
    fs::write(cluster.path("agent.hcl"), format!("{auth}\n{}", template(cluster))).unwrap();
    let systemctl = cluster.path("systemctl");
    let restart = format!(
        "#!/bin/sh\n[ \"$*\" = 'restart nomad' ] && kill $(cat {:?})\n",
        cluster.path("nomad.pid")
    );
    fs::write(&systemctl, restart).unwrap();
    fs::set_permissions(systemctl, fs::Permissions::from_mode(0o755)).unwrap();
    let mut agent = command(&format!("agent -config {}", cluster.path("agent.hcl").display()));
    agent.env("PATH", format!("{}:/usr/bin:/bin", folder.display()));
    [server, Process::start(&mut agent, &cluster.path("agent.log"))]
}

#[test]
fn three_leases_are_replaced_and_revoked_under_traffic_with_nobody_there() {
    let vault = tool("vault");
    let mut cluster = Cluster::durable();
    cluster.stop_client();
    let folder = cluster.path("").display().to_string();
    cluster.start_client_through(&["sh", "-c", UNIT, &folder]);
    let job = node::with_upstream(&node::unchanged_job(&cluster, "", ""));
    let load = Load::start(node::run(&cluster, &job));
    let (_watch, _vault) = (cluster.watch(), start_vault(&cluster, &vault));

    let mut leases: Vec<String> = Vec::new();
    within(secs(240), "Vault has revoked three leases", || {
        let file = fs::read_to_string(cluster.token_file()).unwrap();
        let token = file.trim().trim_start_matches("CONSUL_HTTP_TOKEN=").to_owned();
        if token != cluster.token && !leases.contains(&token) {
            leases.push(token);
        }
        leases.len() > 3 && !cluster.consul.knows(&leases[2])
    });
    within(secs(40), "nothing is on them", || {
        !leases[..3].iter().any(|lease| cluster.consul.has_saved(lease))
    });
    assert!(!leases[..3].iter().any(|token| cluster.consul.knows(token)));
    node::assert_new_endpoints_arrive(&cluster);
    load.assert_nothing_lost();
    node::assert_failing_checks_arrive(&cluster);
    assert_eq!(cluster.restarts(), 0);
}
