//! The README's table "Do you need this?": what a rotation of Nomad's token does to bare Envoy.
//!
//! `LAB_NOMAD` runs the rows for Nomad up to 1.11.2 on another version.

use std::net::SocketAddr;

use lab::nomad::{Cluster, await_output};
use lab::traffic::Load;
use lab::xds::Code;
use lab::*;

use crate::{bare_envoy, job, node, run_job};

/// Where Nomad reads its token.
#[derive(PartialEq)]
enum TokenIn {
    Environment,
    Configuration,
}

fn start(nomad: &str, token: TokenIn) -> Cluster {
    let program = tool(nomad);
    let mut cluster = Cluster::durable();
    cluster.program = program;
    cluster.hide_token = token == TokenIn::Configuration;
    cluster.restart_client();
    cluster
}

#[track_caller]
fn assert_freezes(cluster: &Cluster, proxy: SocketAddr, old: &str) {
    cluster.consul.revoke(old);
    let edition = cluster.xds.publish();
    within(secs(60), "Consul refuses it", || {
        cluster.xds.streams_ended_with(Code::Unauthenticated) > 0
    });
    throughout(secs(5), "it serves on, frozen", || traffic::edition(proxy) == Some(edition - 1));
    assert_eq!(cluster.allocation()["ClientStatus"], "running");
    assert_eq!(cluster.restarts(), 0);
}

#[track_caller]
fn assert_the_service_stays_behind(cluster: &mut Cluster) {
    nomad::let_anyone_read_proxies(&cluster.consul);
    cluster.submit(&node::with_plain_service(&job(cluster, &bare_envoy(), ""), ""));
    within(secs(60), "the job runs", || cluster.task("app")["State"] == "running");

    // The return of the other service shows that Nomad has synced on its new token.
    let plain = cluster.id_of("plain");
    cluster.stop_client();
    cluster.consul.put(&format!("agent/service/deregister/{plain}"), Value::Null);
    let old = cluster.next_token();
    cluster.start_client();
    within(secs(70), "Nomad has synced", || {
        cluster.consul.registration_token(&plain).as_ref() == Some(&cluster.token)
    });
    let web = cluster.service_id();
    throughout(secs(3), "the service stays on the old token", || {
        cluster.consul.registration_token(&web).as_ref() == Some(&old)
    });
}

#[track_caller]
fn assert_comes_through_on_a_workload_token(mut cluster: Cluster) {
    let identity = node::workload_identity(&cluster);
    let job = node::with_upstream(&job(&cluster, &bare_envoy(), identity));
    let load = Load::start(node::run(&cluster, &node::with_plain_service(&job, identity)));
    let old = cluster.rotate_agent_token();
    cluster.consul.revoke(&old);
    node::assert_new_endpoints_arrive(&cluster);
    load.assert_nothing_lost();
    node::assert_failing_checks_arrive(&cluster);
    assert_eq!(cluster.restarts(), 0);
}

#[test]
fn bare_envoy_freezes_when_the_agents_token_is_rotated() {
    let mut cluster = Cluster::durable();
    let proxy = run_job(&cluster, &bare_envoy(), "");
    cluster.assert_updates_arrive();
    let old = cluster.rotate_agent_token();
    let release = || node::release(&cluster, &old, "0s");
    await_output("release", release, |status, said| {
        assert_eq!(status, 1, "{said}");
        said.contains("its Envoy has no keeper")
    });
    assert!(cluster.node("status").1.contains("no keeper"));
    assert_freezes(&cluster, proxy, &old);
}

#[test]
fn a_token_in_the_configuration_leaves_the_service_behind() {
    assert_the_service_stays_behind(&mut start("nomad", TokenIn::Configuration));
}

#[test]
fn nomad_1_11_3_leaves_the_service_behind_and_gives_envoy_no_token() {
    let mut cluster = start("nomad-1.11.3", TokenIn::Environment);
    assert_the_service_stays_behind(&mut cluster);
    within(secs(60), "Consul denies a stream with no token", || {
        cluster.xds.streams_ended_with(Code::PermissionDenied) > 0
    });
}

#[test]
fn with_workload_identity_it_freezes_on_a_token_in_the_environment() {
    let mut cluster = Cluster::durable();
    let proxy = run_job(&cluster, &bare_envoy(), node::workload_identity(&cluster));
    cluster.assert_updates_arrive();
    let holder = cluster.consul.registration_token(&cluster.service_id()).unwrap();
    assert!(cluster.consul.logins("nomad-workloads").contains(&holder));
    let old = cluster.rotate_agent_token();
    assert_freezes(&cluster, proxy, &old);
}

#[test]
fn with_workload_identity_it_comes_through_on_a_token_in_the_configuration() {
    assert_comes_through_on_a_workload_token(start("nomad", TokenIn::Configuration));
}

#[test]
fn with_workload_identity_it_comes_through_on_nomad_1_11_3() {
    assert_comes_through_on_a_workload_token(start("nomad-1.11.3", TokenIn::Environment));
}
