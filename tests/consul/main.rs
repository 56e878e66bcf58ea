//! The keeper with real Envoy and real Consul. It needs no root.

mod agent;
mod alerts;
mod healing;
mod login;
mod marks;
mod mesh;
mod metrics;
mod node;
mod proof;
mod registration;
mod replay;
mod standalone;
mod twin;

/// Flags for a keeper that knows Consul's HTTP API and rechecks each second.
fn http(lab: &lab::Lab) -> String {
    format!("--http-addr {} --recheck-interval 1s --retry-max-backoff 1s", lab.at(8500))
}
