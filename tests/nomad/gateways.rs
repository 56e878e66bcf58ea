//! Mesh and terminating gateways, in bridge and in host mode, on one node.

use std::net::SocketAddr;

use lab::gateway::{Gateway, Mode};
use lab::nomad::{Cluster, NODE};
use lab::traffic::{App, Connection, Load};
use lab::*;

const TERMINATING: &str = "terminating {\n service {\n name = \"outside\"\n }\n }";
/// Each row has a gateway's name, its kind, its network mode and its mode of rotation.
const GATEWAYS: [[&str; 4]; 4] = [
    ["mesh-bridge", "mesh {}", "bridge", "in-place"],
    ["mesh-host", "mesh {}", "host", "hot-restart"],
    ["terminating-bridge", TERMINATING, "bridge", "hot-restart"],
    ["terminating-host", TERMINATING, "host", "in-place"],
];

fn job() -> String {
    let groups = GATEWAYS.map(|[name, kind, mode, rotation]| {
        include_str!("gateway.hcl")
            .replace("@NAME@", name)
            .replace("@KIND@", kind)
            .replace("@MODE@", mode)
            .replace("@ROTATION@", rotation)
            .replace("@KEEPER@", keeper::program().to_str().unwrap())
            .replace("@ENVOY@", tool(ENVOYS[1]).to_str().unwrap())
    });
    format!("job \"web\" {{\n{}}}", groups.concat())
}

#[test]
fn gateways_follow_a_rotation_are_moved_by_release_and_tell_their_clients_to_leave() {
    let mut cluster = Cluster::durable();
    let _app = App::start((NODE, 8080).into());
    // In host mode, Nomad expects Consul's gRPC port at this address.
    let _agent = Gateway::tcp(&cluster.xds, "127.0.0.1:8502", Mode::Pass);
    cluster.xds.edit(|mesh| mesh.gateway = true);
    cluster.submit(&job());
    let gateways: Vec<SocketAddr> = crate::node::await_proxies(&cluster, GATEWAYS.len());
    let loads: Vec<Load> = gateways.iter().copied().map(Load::start).collect();
    assert_eq!(crate::node::release(&cluster, &cluster.token, "0s").0, 1);

    let old = cluster.rotate_agent_token();
    let (status, said) = crate::node::release(&cluster, &old, "90s");
    assert_eq!(status, 0, "{said}");
    cluster.consul.revoke(&old);
    let edition = cluster.xds.publish();
    soon("updates arrive", || gateways.iter().all(|at| traffic::edition(*at) == Some(edition)));
    let new = keeper::fingerprint(&cluster.token);
    let (status, table) = cluster.node("status");
    assert_eq!(status, 0, "{table}");
    for [name, ..] in GATEWAYS {
        let row = table.lines().find(|row| row.starts_with(name)).unwrap_or_default();
        assert!(row.contains(" ok ") && row.matches(&new).count() == 2, "{table}");
    }
    loads.into_iter().for_each(Load::assert_nothing_lost);

    let mut clients: Vec<Connection> = gateways.into_iter().map(Connection::established).collect();
    process::run(cluster.nomad().args(["job", "stop", "-detach", "web"]));
    within(secs(60), "each client is told to leave, and none is cut", || {
        clients.retain_mut(|client| !client.request().unwrap().closing);
        clients.is_empty()
    });
}
