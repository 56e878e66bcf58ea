//! Real Vault issues Nomad's token, through the template in the manual.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use lab::nomad::Cluster;
use lab::process::Process;
use lab::traffic::Load;
use lab::*;

use crate::node;

/// Runs Nomad as its unit does: with the token file as its environment, and again when it ends.
const UNIT: &str =
    r#"cd "$0"; while :; do (set -a; . ./consul.env; exec "$@") & echo $! >nomad.pid; wait; done"#;

fn start_vault(cluster: &Cluster, vault: &std::path::Path) -> [Process; 2] {
    let systemctl = cluster.path("systemctl");
    let restart = format!(
        "#!/bin/sh\n[ \"$*\" = 'restart nomad' ] && kill $(cat {:?})\n",
        cluster.path("nomad.pid")
    );
    fs::write(&systemctl, restart).unwrap();
    fs::set_permissions(systemctl, fs::Permissions::from_mode(0o755)).unwrap();
    let template = vault::templates_in("docs/node.md").remove(0);
    let template =
        template.replace("/etc/nomad.d/consul.env", cluster.token_file().to_str().unwrap());
    let program = || cluster.sandbox.command(vault);
    vault::start(program, &cluster.path(""), &cluster.consul, "nomad-client", &template)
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
