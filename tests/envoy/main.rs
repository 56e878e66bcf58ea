//! The keeper with real Envoy and the xDS stand-in. It needs no root.

mod allocation;
mod built;
mod busy;
mod commands;
mod crashes;
mod gateways;
mod handover;
mod health;
mod outages;
mod outliving;
mod relay;
mod replay;
mod restarts;
mod rotation;
mod secrets;
mod sources;
mod stopping;
mod stuck;
mod tls;

use lab::{FIRST, Lab, Value, json, socket_address};

/// A retry schedule that keeps a test from waiting.
const BRISK: &str = "--retry-backoff 50ms --retry-max-backoff 200ms";

/// A cluster's `transport_socket`, around its `common_tls_context`.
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
