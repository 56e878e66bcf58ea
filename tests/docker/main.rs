//! The image and the shipped jobs, under real Docker and Nomad. These tests need root.

mod gateways;
mod image;

use std::fs;

use lab::nomad::{Cluster, NODE};
use lab::process::{outcome, run};
use lab::traffic::Load;
use lab::*;

fn shipped(name: &str) -> String {
    fs::read_to_string(repository().join(format!("packaging/nomad/{name}.nomad.hcl"))).unwrap()
}

#[test]
fn the_client_meta_alone_makes_an_unchanged_job_survive_a_rotation() {
    let mut cluster = Cluster::with_docker();
    cluster.submit(include_str!("unchanged.nomad.hcl"));
    let load = Load::start(cluster.await_serving());
    let old = cluster.rotate_agent_token();
    within(secs(60), "the new token is in use", || cluster.xds.feeds_only(&cluster.token));
    cluster.consul.revoke(&old);
    cluster.assert_updates_arrive();
    load.assert_nothing_lost();
    assert_eq!(cluster.restarts(), 0);

    let sidecar =
        run(cluster.docker().args(["ps", "--quiet", "--filter", "name=connect-proxy-web"]));
    let inspect = |format| run(cluster.docker().args(["inspect", "--format", format, &sidecar]));
    assert_eq!(
        inspect("{{.Config.User}} {{.HostConfig.Memory}} {{.State.OOMKilled}}"),
        format!("101 {} false", 128 << 20)
    );
    within(secs(30), "the image's health check passes", || {
        inspect("{{.State.Health.Status}}") == "healthy"
    });
}

#[test]
fn the_standard_job_rotates_in_place_and_fails_only_its_own_check() {
    let mut cluster = Cluster::with_docker();
    cluster.submit(&shipped("standard"));
    let (load, keeper) = (Load::start(cluster.await_serving()), cluster.keeper());
    within(secs(60), "the keeper's check passes", || {
        cluster.is_in_mesh()
            && cluster.consul.get("health/service/web-keeper?passing&tag=envoy-keeper")[0]
                .is_object()
    });

    let envoy = keeper.envoy();
    cluster.rotate_agent_token();
    keeper.await_token(&cluster.token);
    cluster.assert_updates_arrive();
    load.assert_nothing_lost();
    assert_eq!(keeper.status()["rotation"], "in-place");
    assert_eq!((keeper.envoy(), cluster.restarts()), (envoy, 0));

    // Nomad needs a live token of its own to see the failing check.
    cluster.hide_token = true;
    let sidecars = cluster.rotate_agent_token();
    cluster.consul.revoke(&sidecars);
    keeper.await_health(503, "acl_not_found");
    let failing = await_some("a check fails", SOON, || {
        let checks = cluster.consul.get("agent/checks");
        let failing = checks.as_object()?.values().filter(|check| check["Status"] == "critical");
        Some(Value::from_iter(failing.map(|check| check["ServiceName"].clone())))
            .filter(|names| *names != json!([]))
    });
    assert_eq!((failing, cluster.is_in_mesh()), (json!(["web-keeper"]), true));
}

#[test]
fn the_manuals_variable_gives_the_standard_job_hot_restarts() {
    const LINE: &str = "ENVOY_KEEPER_ROTATION = \"auto\"";
    assert!(include_str!("../../docs/nomad.md").contains(LINE));
    let mut cluster = Cluster::with_docker();
    let task = format!("sidecar_task {{\nenv {{\n{LINE}\n}}");
    cluster.submit(&shipped("standard").replace("sidecar_task {", &task));
    let load = Load::start(cluster.await_serving());
    cluster.await_keeper();
    let keeper = cluster.keeper();
    let envoy = keeper.envoy();
    cluster.rotate_agent_token();
    keeper.await_successor(envoy);
    load.assert_nothing_lost();
    assert_eq!(cluster.restarts(), 0);
}

#[test]
fn a_dead_workload_token_gives_the_standard_job_a_new_allocation_within_45_seconds_of_the_stop() {
    let mut cluster = Cluster::with_docker();
    cluster.program = tool("nomad-1.11.3");
    cluster.restart_client();
    let selector = "\"nomad_service\" in value";
    cluster.trust_identities("nomad-workloads", "consul.io", selector, "${value.nomad_service}");
    let identity = "port = \"8080\"\nidentity {\naud = [\"consul.io\"]\nttl = \"1h\"\n}";
    cluster.submit(&shipped("standard").replace("port = \"8080\"", identity));
    cluster.await_serving();
    let (keeper, old) = (cluster.keeper(), cluster.allocation());
    cluster.consul.logins("nomad-workloads").iter().for_each(|token| cluster.consul.revoke(token));
    keeper.await_health(503, "acl_not_found");
    within(secs(150), "Nomad stops the allocation", || keeper.get("/live").0 != 200);
    within(secs(45), "a new allocation runs", || {
        let allocations = cluster.get("/v1/job/web/allocations");
        allocations
            .as_array()
            .unwrap()
            .iter()
            .any(|new| new["ID"] != old["ID"] && new["TaskStates"]["app"]["State"] == "running")
    });
    within(secs(60), "it is healthy", || {
        cluster.consul.get("health/service/web-keeper?passing")[0].is_object()
    });
}

#[test]
fn the_login_job_waits_for_the_mesh_and_serves_on_its_own_identity() {
    let cluster = Cluster::with_docker();
    let selector = "value.nomad_task matches \"^connect-proxy-\"";
    cluster.trust_identities("envoy-keeper", "envoy-keeper", selector, "${value.nomad_job_id}");
    cluster.xds.withhold("Listener");
    cluster.submit(&shipped("login"));
    within(secs(60), "the waiting task runs", || {
        cluster.task("wait-for-mesh")["State"] == "running"
    });
    throughout(secs(5), "the application waits", || cluster.task("app")["State"] == "pending");
    cluster.xds.edit(|mesh| mesh.withhold = None);
    cluster.await_serving();
    let [token] = &cluster.consul.logins("envoy-keeper")[..] else { panic!("not one login") };
    cluster.keeper().await_token(token);
    cluster.assert_updates_arrive();
    cluster.stop_job();
    assert_eq!(cluster.consul.logins("envoy-keeper"), [""; 0]);
}

#[test]
fn the_transparent_proxy_job_is_kept_off_a_node_without_the_plugin() {
    let cluster = Cluster::with_docker();
    cluster.submit(&shipped("transparent-proxy"));
    soon("a constraint filters the node", || {
        cluster
            .get("/v1/job/web/evaluations")
            .to_string()
            .contains("${attr.plugins.cni.version.consul-cni} semver")
    });
    assert_eq!(cluster.get("/v1/job/web/allocations"), json!([]));
}

#[test]
fn the_image_runs_by_itself_with_sidecar_for() {
    let cluster = Cluster::with_docker();
    let (lab, token) = (Lab::new(), cluster.consul.token());
    lab.register(&cluster.consul, &token, json!({}));
    lab.xds.edit(|mesh| mesh.consul = Some(cluster.consul.clone()));
    lab.write("secrets/token", &token);
    // The static binary must not depend on the modules that a host names here.
    lab.write("nsswitch.conf", "hosts: resolve\n");
    let flags = format!(
        "run --detach --name solo --network host --read-only --volume {}:/secrets:ro --env CONSUL_HTTP_ADDR=consul.test:8500 \
         --add-host consul.test:{NODE} --volume {}:/etc/nsswitch.conf \
         --env CONSUL_GRPC_ADDR={} --env ENVOY_KEEPER_SIDECAR_FOR=web --env ENVOY_KEEPER_TOKEN_FILE=/secrets/token envoy-keeper:dev",
        lab.arg("secrets"),
        lab.arg("nsswitch.conf"),
        lab.xds.address
    );
    run(cluster.docker().args(flags.split_whitespace()));
    run(cluster.docker().args(["exec", "solo", "envoy-keeper", "wait"]));
    let (load, keeper) = (lab.load(), keeper::Routes(([127, 0, 0, 1], 20400).into()));
    let envoy = keeper.envoy();
    lab.write("secrets/token", cluster.consul.token());
    keeper.await_successor(envoy);
    load.assert_nothing_lost();
    run(cluster.docker().args(["stop", "solo"]));
    assert_eq!(outcome(cluster.docker().args(["wait", "solo"])).1.0.trim(), "0");
}
