//! What a bootstrap has Envoy fetch from elsewhere than Consul.

use serde_json::Value;

use crate::dependencies::Dependencies;
use crate::json::{field, items};
use crate::text::one_line;

/// The sections that Consul writes, besides `static_resources`.
const KNOWN_SECTIONS: [&str; 7] = [
    "admin",
    "dynamic_resources",
    "layered_runtime",
    "node",
    "stats_config",
    "stats_flush_interval",
    "stats_sinks",
];

/// Lists a bootstrap's dependencies. `relay` names the cluster that the keeper replaces.
pub fn of(bootstrap: &Value, relay: &str) -> Dependencies {
    let mut found = Dependencies::default();
    for (name, section) in bootstrap.as_object().into_iter().flatten() {
        if KNOWN_SECTIONS.contains(&name.as_str()) {
            found.add_field(name, section);
        } else if name != "static_resources" {
            found.unknown.insert(format!("the bootstrap's {}", one_line(name)));
        }
    }
    for (kind, list) in bootstrap["static_resources"].as_object().into_iter().flatten() {
        for resource in items(Some(list)) {
            if kind == "listeners" && has_port_0(resource) {
                found.unknown.insert("a listener on port 0".into());
            }
            if kind != "clusters" || resource["name"] != relay {
                found.add_field(kind, resource);
            }
        }
    }
    found
}

/// The kernel chooses such a listener's port, and would give a new Envoy another one.
fn has_port_0(listener: &Value) -> bool {
    let holders = [listener].into_iter().chain(items(field(listener, &["additional_addresses"])));
    let mut sockets = holders.filter_map(|holder| field(holder, &["address", "socket_address"]));
    sockets
        .any(|socket| field(socket, &["port_value"]).is_some_and(|port| port == 0 || port == "0"))
}
