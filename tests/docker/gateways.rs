//! Gateways in the keeper's image, under Nomad.

use std::fs;

use lab::gateway::{Gateway, Mode};
use lab::nomad::{Cluster, NODE};
use lab::process::{outcome, run};
use lab::traffic::{App, Load};
use lab::*;

fn cluster_for_gateways() -> (Cluster, App) {
    let cluster = Cluster::with_docker();
    cluster.xds.edit(|mesh| mesh.gateway = true);
    (cluster, App::start((NODE, 8080).into()))
}

fn passes(cluster: &Cluster, service: &str) -> bool {
    cluster.consul.get(&format!("health/service/{service}?passing"))[0].is_object()
}

#[test]
fn the_gateway_job_serves_through_a_rotation() {
    let (mut cluster, _app) = cluster_for_gateways();
    cluster.submit(include_str!("../../packaging/nomad/gateway.nomad.hcl"));
    let wan = (NODE, 8443).into();
    within(secs(90), "the gateway serves, and the keeper's check passes", || {
        traffic::edition(wan).is_some() && passes(&cluster, "mesh-gateway-keeper")
    });
    let load = Load::start(wan);
    cluster.rotate_agent_token();
    within(secs(60), "the new token is in use", || cluster.xds.feeds_only(&cluster.token));
    load.assert_nothing_lost();
}

#[test]
fn a_host_mode_gateway_serves_port_443_with_the_one_line_that_its_log_names() {
    const LINE: &str = "user = \"root\"";
    assert!(include_str!("../../docs/gateways.md").contains(LINE));
    let (mut cluster, _app) = cluster_for_gateways();
    // In host mode, Nomad expects Consul's gRPC port at this address.
    let _agent = Gateway::tcp(&cluster.xds, "127.0.0.1:8502", Mode::Pass);
    let (job, https) = (include_str!("port-443.nomad.hcl"), (NODE, 443).into());
    cluster.submit(job);
    let log = cluster.allocation_dir().join("alloc/logs/connect-mesh-gateway.stderr.0");
    within(secs(90), "the port is refused, and the log names the line", || {
        let said = fs::read_to_string(&log).unwrap_or_default();
        said.contains("Permission denied") && said.contains(LINE)
    });

    cluster.submit(&job.replace("sidecar_task {", &format!("sidecar_task {{\n{LINE}")));
    within(secs(90), "the gateway serves", || traffic::edition(https).is_some());
    let load = Load::start(https);
    cluster.rotate_agent_token();
    within(secs(60), "the new token is in use", || cluster.xds.feeds_only(&cluster.token));
    load.assert_nothing_lost();
}

#[test]
fn api_gateways_are_ready_without_a_route_and_serve_once_they_have_one() {
    let (cluster, _app) = cluster_for_gateways();
    run(cluster.docker().args(["tag", "busybox:1.36", "hashicorp/consul:1.20"]));
    for (method, audience) in [("nomad-workloads", "consul.io"), ("envoy-keeper", "envoy-keeper")] {
        let selector = "\"nomad_service\" not in value";
        cluster.trust_identities(method, audience, selector, "${value.nomad_job_id}");
    }
    let (shipped, usual) = ((NODE, 8088).into(), (NODE, 8089).into());
    let layout = |port| Layout {
        inbound: ([0, 0, 0, 0], port).into(),
        tcp: ([127, 0, 0, 1], 9190).into(),
        outbound: None,
        app: (NODE, 8080).into(),
    };
    cluster.xds.edit(|mesh| {
        mesh.proxies = [("api-gateway".into(), layout(8088)), ("edge".into(), layout(8089))].into();
        mesh.without_listeners = vec!["public_listener", "tcp_listener"];
    });
    cluster.submit(include_str!("../../packaging/nomad/api-gateway.nomad.hcl"));
    cluster.submit(&include_str!("api-gateway.nomad.hcl").replace("@TOKEN@", &cluster.token));

    let container = format!("api-{}", cluster.allocation()["ID"].as_str().unwrap());
    within(secs(90), "the job of the usual shape is healthy", || {
        let health = ["exec", &container, "envoy-keeper", "health"];
        outcome(cluster.docker().args(health)).1.0.starts_with("passing")
    });
    within(secs(90), "the shipped job's check passes", || passes(&cluster, "api-gateway-keeper"));
    assert_eq!([shipped, usual].map(traffic::edition), [None; 2]);

    cluster.xds.edit(|mesh| mesh.without_listeners.clear());
    soon("both serve", || [shipped, usual].into_iter().all(|at| traffic::edition(at).is_some()));

    // The shipped job must outlive both the prestart task's token and the keeper's first one.
    let load = Load::start(shipped);
    let first =
        ["nomad-workloads", "envoy-keeper"].map(|name| cluster.consul.logins(name)).concat();
    assert_eq!(first.len(), 2);
    let shared = format!("{}/*/alloc", cluster.allocation_dir().parent().unwrap().display());
    let holders = |text: &str| process::sh(&format!("grep -rlsF -D skip {text} {shared} || :"));
    assert!(holders("x-consul-token").contains("envoy_bootstrap.json"));
    first.iter().for_each(|token| assert_eq!(holders(token), ""));
    first.iter().for_each(|token| cluster.consul.revoke(token));
    let edition = cluster.xds.publish();
    within(secs(60), "an update arrives", || traffic::edition(shipped) == Some(edition));
    load.assert_nothing_lost();
}
