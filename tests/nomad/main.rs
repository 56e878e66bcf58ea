//! The keeper under real Nomad and Consul, in bridge mode, with `raw_exec`. It needs root.

mod bare;
mod doctor;
mod fleet;
mod gateways;
mod layouts;
mod node;
mod recipe;
mod seeds;
mod tokens;
mod vault;
mod watch;

use std::fs;
use std::net::SocketAddr;

use lab::nomad::{Cluster, NODE};
use lab::traffic::Load;
use lab::*;

/// The page of the manual whose samples these tests keep true.
const MANUAL: &str = "docs/node.md";

/// Runs the job with `command` as its sidecar, and returns where requests go.
fn run_job(cluster: &Cluster, command: &str, identity: &str) -> SocketAddr {
    cluster.submit(&job(cluster, command, identity));
    cluster.await_serving()
}

fn job(cluster: &Cluster, command: &str, identity: &str) -> String {
    job_with_site(&cluster.path("site"), command, identity)
}

fn job_with_site(site: &std::path::Path, command: &str, identity: &str) -> String {
    let (command, options) = command.split_once(' ').unwrap();
    let options: String = options.split_whitespace().map(|word| format!("\"{word}\", ")).collect();
    fs::create_dir_all(site).unwrap();
    fs::write(site.join("index.html"), "hello").unwrap();
    fs::write(site.join("healthy"), "yes").unwrap();
    include_str!("web.nomad.hcl")
        .replace("@COMMAND@", command)
        .replace("@OPTIONS@", &options)
        .replace("@IDENTITY@", identity)
        .replace("@BUSYBOX@", tool("busybox").to_str().unwrap())
        .replace("@SITE@", site.to_str().unwrap())
}

/// Bare Envoy finds Nomad's relative socket only from this folder.
fn bare_envoy() -> String {
    format!("env -C ${{NOMAD_ALLOC_DIR}}/.. {}", tool(ENVOYS[1]).display())
}

fn run_keeper(cluster: &Cluster, options: &str, identity: &str) -> SocketAddr {
    let (keeper, envoy) = (keeper::program(), tool(ENVOYS[1]));
    let command = format!(
        "{} run --envoy {} --rotation hot-restart --http-addr {NODE}:8500 {options} --",
        keeper.display(),
        envoy.display()
    );
    let proxy = run_job(cluster, &command, identity);
    cluster.await_keeper();
    cluster.keeper().await_health(200, "ok");
    within(secs(60), "the instance is in the mesh", || cluster.is_in_mesh());
    proxy
}

fn app_check(cluster: &Cluster) -> Value {
    let checks = cluster.consul.get("health/checks/web");
    checks.as_array().unwrap().iter().find(|check| check["Name"] == "app").unwrap()["Status"]
        .clone()
}

#[test]
fn the_keeper_carries_stream_and_registration_through_a_rotation() {
    let mut cluster = Cluster::start();
    let load = Load::start(run_keeper(&cluster, "", ""));
    let (keeper, id) = (cluster.keeper(), cluster.service_id());
    let envoy = keeper.envoy();
    assert_eq!(keeper.status()["registration"]["renewed_seconds_ago"], Value::Null);

    let old = cluster.rotate_agent_token();
    keeper.await_successor(envoy);
    keeper.await_token(&cluster.token);
    within(secs(70), "Nomad has synced", || {
        assert!(cluster.is_in_mesh());
        let proxy_moved =
            cluster.consul.registration_token(&format!("{id}-sidecar-proxy")).as_ref()
                == Some(&cluster.token);
        let registration = &keeper.status()["registration"];
        proxy_moved
            && registration["state"] == "untouched"
            && registration["renewed_seconds_ago"].is_u64()
    });
    cluster.consul.revoke(&old);
    cluster.assert_updates_arrive();
    keeper.await_health(200, "ok");
    throughout(secs(3), "all is well", || cluster.is_in_mesh() && keeper.has_health(200, "ok"));
    load.assert_nothing_lost();
    assert_eq!((cluster.restarts(), &keeper.generations()[0]["epoch"]), (0, &json!(1)));

    fs::remove_file(cluster.path("site/healthy")).unwrap();
    soon("the failing check reaches the catalog", || app_check(&cluster) == "critical");
    cluster.stop_job();
    soon("nothing is left", || cluster.consul.get("agent/services") == json!({}));
    soon("nor in the catalog", || cluster.consul.get("catalog/services") == json!({"consul": []}));
}

#[test]
fn with_reregister_never_a_dead_application_stays_healthy() {
    let mut cluster = Cluster::start();
    run_keeper(&cluster, "--reregister never", "");
    let old = cluster.rotate_agent_token();
    cluster.keeper().await_token(&cluster.token);
    let id = cluster.service_id();
    throughout(secs(35), "Nomad's sync leaves it on the old token", || {
        cluster.consul.registration_token(&id).as_ref() == Some(&old)
    });
    cluster.consul.revoke(&old);
    fs::remove_file(cluster.path("site/healthy")).unwrap();
    soon("the agent sees the failure", || {
        cluster.consul.get("agent/checks").to_string().contains("404")
    });
    throughout(secs(10), "the catalog does not", || app_check(&cluster) == "passing");
}

#[test]
fn a_registration_under_a_workload_token_stays_on_it() {
    let mut cluster = Cluster::start();
    run_keeper(&cluster, "", node::workload_identity(&cluster));
    let (keeper, id) = (cluster.keeper(), cluster.service_id());
    let workload = cluster.consul.registration_token(&id).unwrap();
    assert_eq!(cluster.consul.logins("nomad-workloads"), [workload.as_str()]);

    cluster.rotate_agent_token();
    keeper.await_token(&cluster.token);
    within(secs(70), "Nomad has answered", || {
        cluster.sidecar_log().contains("Nomad has registered the service again")
    });
    within(secs(70), "no request is open", || {
        keeper.status()["registration"]["state"] == "untouched"
    });
    for id in [id.clone(), id + "-sidecar-proxy"] {
        let holder = cluster.consul.registration_token(&id).unwrap();
        assert!(cluster.consul.logins("nomad-workloads").contains(&holder));
    }
}
