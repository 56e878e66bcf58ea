//! Takes Consul's central defaults out of a proxy's registration.
//!
//! The agent shows a proxy with `proxy-defaults` and `service-defaults` merged in (Consul 1.8.7,
//! `agent/service_manager.go`). If the keeper wrote that back, the defaults would become the
//! proxy's own values, which no later edit of the defaults could change.

use std::collections::BTreeMap;

use keeper_core::consul::ConsulError;
use keeper_core::json::items;
use keeper_core::token::Token;
use serde_json::{Map, Value, json};

use super::client::Consul;

/// The fields that both kinds of entry give to a proxy as they are.
const SHARED_FIELDS: [&str; 6] =
    ["Mode", "MutualTLSMode", "MeshGateway", "TransparentProxy", "Expose", "AccessLogs"];
/// The fields of `service-defaults` that become keys of the proxy's `Config`.
const PROXY_KEYS: [(&str, &str); 5] = [
    ("Protocol", "protocol"),
    ("MaxInboundConnections", "max_inbound_connections"),
    ("LocalConnectTimeoutMs", "local_connect_timeout_ms"),
    ("LocalRequestTimeoutMs", "local_request_timeout_ms"),
    ("BalanceInboundConnections", "balance_inbound_connections"),
];
/// The fields of `UpstreamConfig` in `service-defaults` that become keys of an upstream's `Config`.
const UPSTREAM_KEYS: [(&str, &str); 7] = [
    ("Protocol", "protocol"),
    ("ConnectTimeoutMs", "connect_timeout_ms"),
    ("Limits", "limits"),
    ("PassiveHealthCheck", "passive_health_check"),
    ("EnvoyListenerJSON", "envoy_listener_json"),
    ("EnvoyClusterJSON", "envoy_cluster_json"),
    ("BalanceOutboundConnections", "balance_outbound_connections"),
];

/// The config entries that bear on one proxy. An entry that does not exist is null.
#[derive(Default, PartialEq)]
pub struct CentralDefaults {
    global: Value,
    service: Value,
    /// The `service-defaults` of the proxy's upstreams, by name.
    upstreams: BTreeMap<String, Value>,
}

impl CentralDefaults {
    /// Reads the entries for `registered`, which is the proxy as the agent shows it.
    pub async fn read(
        consul: &Consul,
        registered: &Value,
        token: Option<&Token>,
    ) -> Result<Self, ConsulError> {
        let entry = async |consul: Consul, kind: &str, name: &str| {
            consul
                .find::<Value>(&["config", kind, name], token)
                .await
                .map(Option::unwrap_or_default)
        };
        let proxy = &registered["Proxy"];
        let name = text(&proxy["DestinationServiceName"]).or(text(&registered["Service"]));
        let mut upstreams = BTreeMap::new();
        for upstream in items(proxy.get("Upstreams")).filter(|upstream| is_service(upstream)) {
            let Some(name) = text(&upstream["DestinationName"]) else { continue };
            let there = consul.in_namespace(
                text(&upstream["DestinationNamespace"]).filter(|namespace| *namespace != "default"),
            );
            upstreams.insert(name.to_owned(), entry(there, "service-defaults", name).await?);
        }
        // There is one `proxy-defaults`, in the default namespace.
        let global = consul.in_namespace(text(&registered["Namespace"]).map(|_| "default"));
        Ok(Self {
            global: entry(global, "proxy-defaults", "global").await?,
            service: entry(consul.clone(), "service-defaults", name.unwrap_or_default()).await?,
            upstreams,
        })
    }

    /// Removes from `proxy` each value that equals its default, unless it is in `known_own`.
    pub fn remove_from(&self, proxy: &mut Value, known_own: &Value) {
        let gateway_mode = proxy["MeshGateway"].clone();
        if let Some(Value::Array(upstreams)) = proxy.get_mut("Upstreams") {
            for upstream in upstreams.iter_mut().filter(|upstream| is_service(upstream)) {
                let name = upstream["DestinationName"].clone();
                let own =
                    items(known_own.get("Upstreams")).find(|own| own["DestinationName"] == name);
                let defaults = self.of_upstream(name.as_str().unwrap_or_default(), &gateway_mode);
                subtract(upstream, &defaults, own.unwrap_or(&Value::Null));
            }
        }
        subtract(proxy, &self.of_proxy(), known_own);
    }

    /// The `EnvoyExtensions` that the defaults add.
    pub fn extensions(&self) -> impl Iterator<Item = &Value> {
        [&self.global, &self.service]
            .into_iter()
            .flat_map(|entry| items(entry.get("EnvoyExtensions")))
    }

    /// The defaults, in the shape of a registration's `Proxy`.
    fn of_proxy(&self) -> Value {
        let mut defaults = json!({"Config": self.global["Config"]});
        for entry in [&self.global, &self.service] {
            overlay(&mut defaults, renamed(entry, SHARED_FIELDS.map(|field| (field, field))));
        }
        overlay(&mut defaults, json!({"Config": renamed(&self.service, PROXY_KEYS)}));
        defaults
    }

    /// The defaults of one upstream, in the shape of an upstream. Later layers win.
    fn of_upstream(&self, name: &str, proxys_gateway_mode: &Value) -> Value {
        let protocol = json!({"protocol": self.global["Config"]["protocol"]});
        let mut defaults = json!({"Config": protocol, "MeshGateway": proxys_gateway_mode});
        let own_entry = self.upstreams.get(name).unwrap_or(&Value::Null);
        overlay(&mut defaults, json!({"Config": {"protocol": own_entry["Protocol"]}}));
        let settings = &self.service["UpstreamConfig"];
        let overrides = items(settings.get("Overrides")).filter(|entry| entry["Name"] == name);
        for layer in items(settings.get("Defaults")).chain(overrides) {
            let config = renamed(layer, UPSTREAM_KEYS);
            overlay(&mut defaults, json!({"Config": config, "MeshGateway": layer["MeshGateway"]}));
        }
        defaults
    }
}

/// Whether `after` still has every value that `before` had.
pub fn keeps_all(before: &Value, after: &Value) -> bool {
    match (before, after) {
        _ if is_unset(before) => true,
        (Value::Object(fields), _) => {
            fields.iter().all(|(key, value)| keeps_all(value, &after[key]))
        }
        (Value::Array(old), Value::Array(new)) => {
            old.len() == new.len() && old.iter().zip(new).all(|(old, new)| keeps_all(old, new))
        }
        _ => before == after,
    }
}

fn text(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

/// Prepared queries take no defaults.
fn is_service(upstream: &Value) -> bool {
    text(&upstream["DestinationType"]).is_none_or(|kind| kind == "service")
}

/// Go's zero values, which Consul writes for some fields that are not set.
fn is_unset(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.values().all(is_unset),
        Value::Array(items) => items.is_empty(),
        _ => value.is_null() || value == "" || value == 0 || value == false,
    }
}

fn renamed<const N: usize>(entry: &Value, names: [(&str, &str); N]) -> Value {
    let fields = names.into_iter().map(|(from, to)| (to.to_owned(), entry[from].clone()));
    Value::Object(fields.collect::<Map<_, _>>())
}

fn overlay(base: &mut Value, layer: Value) {
    match (base, layer) {
        (_, layer) if is_unset(&layer) => {}
        (Value::Object(base), Value::Object(layer)) => {
            for (key, value) in layer {
                overlay(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (base, layer) => *base = layer,
    }
}

fn subtract(merged: &mut Value, defaults: &Value, known_own: &Value) {
    let Some(fields) = merged.as_object_mut() else { return };
    fields.retain(|key, value| {
        let Some(default) = defaults.get(key).filter(|default| !default.is_null()) else {
            return true;
        };
        if value.is_object() {
            subtract(value, default, &known_own[key]);
            return value.as_object().is_some_and(|rest| !rest.is_empty());
        }
        let is_default = keeps_all(value, default) && keeps_all(default, value);
        !is_default || known_own[key] == *value
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_defaults_gave_goes_and_the_proxys_own_stays() {
        let path = json!({"Path": "/m", "LocalPathPort": 1, "ListenerPort": 2});
        let defaults = CentralDefaults {
            global: json!({"Config": {"protocol": "http", "a": 1, "b": {"c": 2}, "z": 5}, "Mode": "",
                "MeshGateway": {"Mode": "local"}, "AccessLogs": {"Enabled": true}, "Expose": {"Paths": [path]}}),
            service: json!({"Protocol": "grpc", "Mode": "transparent", "MeshGateway": {}, "UpstreamConfig": {
                "Defaults": {"ConnectTimeoutMs": 7}, "Overrides": [{"Name": "db", "MeshGateway": {"Mode": "remote"}}]}}),
            upstreams: [("db".into(), json!({"Protocol": "tcp"}))].into(),
        };
        let mut shown_path = path.clone();
        shown_path["ParsedFromCheck"] = false.into();
        let mut proxy = json!({
            "Config": {"protocol": "grpc", "a": 9, "b": {"c": 2, "d": 3}, "z": 5}, "Mode": "transparent",
            "MeshGateway": {"Mode": "local"}, "AccessLogs": {"Enabled": true}, "Expose": {"Paths": [shown_path]},
            "Upstreams": [
                {"DestinationName": "db", "MeshGateway": {"Mode": "remote"}, "Config": {"protocol": "tcp", "connect_timeout_ms": 7}},
                {"DestinationName": "api", "MeshGateway": {"Mode": "none"}, "Config": {"protocol": "http", "connect_timeout_ms": 8}},
                {"DestinationName": "q", "DestinationType": "prepared_query", "Config": {"protocol": "http"}},
            ],
        });
        defaults.remove_from(&mut proxy, &json!({"Config": {"z": 5}}));
        let own = json!({"Config": {"a": 9, "b": {"d": 3}, "z": 5}, "Upstreams": [
            {"DestinationName": "db"},
            {"DestinationName": "api", "MeshGateway": {"Mode": "none"}, "Config": {"connect_timeout_ms": 8}},
            {"DestinationName": "q", "DestinationType": "prepared_query", "Config": {"protocol": "http"}},
        ]});
        assert_eq!(proxy, own);
    }
}
