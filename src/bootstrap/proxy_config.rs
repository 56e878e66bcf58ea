//! The `Config` map of a proxy's registration, which holds the settings of a built bootstrap.
//!
//! One central edit reaches every proxy, so a setting that cannot be honoured is left out with a
//! warning. A setting is an error only if leaving it out would change where traffic goes.

use anyhow::{Context, Result};
use keeper_core::text::one_line;
use serde_json::{Map, Value};

/// The settings that Consul applies over xDS, by the start of their names.
const APPLIED_OVER_XDS: [&str; 7] = [
    "envoy_public_listener_json",
    "envoy_listener_",
    "envoy_local_cluster_json",
    "envoy_cluster_json",
    "envoy_gateway_",
    "envoy_mesh_gateway_",
    "envoy_dns_discovery_type",
];

/// The proxy's `Config` map. Each setting is taken out as it is used.
pub struct ProxyConfig {
    unused: Map<String, Value>,
    /// The settings that are left out, each with the reason.
    ignored: Vec<String>,
}

impl ProxyConfig {
    pub fn new(settings: Map<String, Value>) -> Self {
        Self { unused: settings, ignored: Vec::new() }
    }

    /// Takes a setting out. An empty value counts as none, as in Consul.
    pub fn take(&mut self, key: &str) -> Option<Value> {
        self.unused.remove(key).filter(|value| !is_empty(value))
    }

    /// Takes a setting out and parses its text. A setting that does not parse is left out.
    pub fn optional<T>(
        &mut self,
        key: &str,
        expected: &str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Option<T> {
        let parsed = self.take(key)?.as_str().and_then(|text| parse(text.trim()));
        if parsed.is_none() {
            self.ignore(key, &format!("it is not {expected}"));
        }
        parsed
    }

    pub fn ignore(&mut self, key: &str, why: &str) {
        self.ignored.push(format!("{key} ({why})"));
    }

    /// Takes out clusters or listeners. Traffic may depend on them, so they are never left out.
    pub fn required_objects(&mut self, key: &str) -> Result<Vec<Value>> {
        let Some(value) = self.take(key) else { return Ok(Vec::new()) };
        let parsed = value.as_str().and_then(objects);
        parsed
            .with_context(|| format!("{key} is not JSON objects; correct it in the proxy's Config"))
    }

    /// Says which settings were left out, unknown keys included.
    pub fn finish(mut self) -> Option<String> {
        for (key, value) in std::mem::take(&mut self.unused) {
            let over_xds = APPLIED_OVER_XDS.iter().any(|start| key.starts_with(start));
            if key.starts_with("envoy_") && !over_xds && !is_empty(&value) {
                self.ignore(&key, "it is not known");
            }
        }
        let ignored = one_line(&self.ignored.join(", "));
        (!ignored.is_empty()).then(|| format!("the bootstrap is built without {ignored}"))
    }
}

fn is_empty(value: &Value) -> bool {
    value.is_null() || value.as_str().is_some_and(|text| text.trim().is_empty())
}

/// Parses a list as Consul takes it: JSON objects with commas between them, and no brackets
/// (Consul at 30938f1, `command/connect/envoy/bootstrap_tpl.go`).
pub fn objects(text: &str) -> Option<Vec<Value>> {
    let objects: Vec<Value> = serde_json::from_str(&format!("[{text}]")).ok()?;
    objects.iter().all(Value::is_object).then_some(objects)
}
