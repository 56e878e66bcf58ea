//! These tests run the keeper with real Envoy and the xDS stand-in, and need no root.

mod allocation;
mod auto;
mod built;
mod busy;
mod certificates;
mod clients;
mod commands;
mod crashes;
mod gateways;
mod handover;
mod health;
mod in_place;
mod leaf;
mod listeners;
mod outages;
mod outliving;
mod probe;
mod relay;
mod replay;
mod restarts;
mod rotation;
mod samples;
mod secrets;
mod side_work;
mod sources;
mod stopping;
mod stuck;
mod tls;
mod upgrades;
mod workers;

use lab::process::{proc_file, signal};
use lab::{FIRST, Keeper, Lab, Signal, Value, json, socket_address, soon};

/// These flags shorten the retry schedule, so that a test need not wait.
const BRISK: &str = "--retry-backoff 50ms --retry-max-backoff 200ms";

/// Wraps a `common_tls_context` in a cluster's `transport_socket`.
fn tls_socket(context: Value) -> Value {
    json!({"name": "tls", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext",
        "common_tls_context": context,
    }})
}

fn write_bootstrap_with_cluster(lab: &Lab, cluster: Value) {
    lab.write_bootstrap(FIRST, |bootstrap| {
        bootstrap["static_resources"]["clusters"].as_array_mut().unwrap().push(cluster);
    });
}

fn write_bootstrap_with_listener(lab: &Lab, address: std::net::SocketAddr, chain: Value) {
    let listeners = json!([{"address": socket_address(address), "filter_chains": [chain]}]);
    lab.write_bootstrap(FIRST, |bootstrap| bootstrap["static_resources"]["listeners"] = listeners);
}

/// Leaves `parent` stopped, with a request to answer from a child that is dead.
fn kill_a_child_that_awaits_a_reply(lab: &Lab, keeper: &Keeper, parent: u32) {
    signal(parent, Signal::SIGSTOP);
    lab.write_bootstrap(FIRST, |bootstrap| bootstrap["node"]["cluster"] = "renamed".into());
    let child = keeper.await_child(parent);
    soon("the child awaits its parent", || {
        proc_file(child, "wchan").contains("wait_for_more_packets")
    });
    signal(child, Signal::SIGKILL);
    keeper.await_log("the new Envoy was killed");
}
