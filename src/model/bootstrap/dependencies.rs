//! What a bootstrap has Envoy fetch from elsewhere than Consul.

use serde_json::value::RawValue;

use crate::model::dependencies::Dependencies;
use crate::model::json::{self, Shallow};
use crate::model::text::one_line;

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
                    Some(part) => found.add_field(&key, &part),
                    None => drop(found.unknown.insert(format!("very large {}", one_line(&key)))),
                }
            }
        }
    }
    found
}
