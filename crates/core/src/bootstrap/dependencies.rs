//! What a bootstrap has Envoy fetch from elsewhere than Consul.

use serde_json::Value;
use serde_json::value::RawValue;

use crate::dependencies::Dependencies;
use crate::json::{self, Shallow, field, items};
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
pub fn of(sections: &Shallow, relay: &str) -> Dependencies {
    let mut found = Dependencies::default();
    for name in sections.keys() {
        let parts = match sections.object(&name) {
            Some(statics) if name == "static_resources" => {
                statics.keys().map(|kind| (kind.to_string(), statics.list(&kind))).collect()
            }
            _ if KNOWN_SECTIONS.contains(&&*name) => vec![(name.to_string(), sections.list(&name))],
            _ => {
                found.unknown.insert(format!("the bootstrap's {}", one_line(&name)));
                Vec::new()
            }
        };
        for (key, list) in parts {
            for part in serde_json::from_str::<Vec<&RawValue>>(&list).unwrap_or_default() {
                match json::tree(part) {
                    Some(cluster) if key == "clusters" && cluster["name"] == relay => {}
                    Some(listener) if key == "listeners" && has_port_0(&listener) => {
                        found.unknown.insert("a listener on port 0".into());
                        found.add_field(&key, &listener);
                    }
                    Some(part) => found.add_field(&key, &part),
                    None => drop(found.unknown.insert(format!("very large {}", one_line(&key)))),
                }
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
