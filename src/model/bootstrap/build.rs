//! Builds a bootstrap from a proxy's registration, as `consul connect envoy -bootstrap` would.

use std::net::SocketAddr;

use serde_json::{Map, Value, json};

use super::{Bootstrap, static_cluster, stats};
use crate::model::address::Address;

const SUPPORTED: [&str; 11] = [
    "envoy_prometheus_bind_addr",
    "envoy_stats_bind_addr",
    "envoy_ready_bind_addr",
    "envoy_statsd_url",
    "envoy_dogstatsd_url",
    "envoy_stats_tags",
    "envoy_stats_flush_interval",
    "envoy_extra_static_clusters_json",
    "envoy_extra_static_listeners_json",
    "envoy_extra_stats_sinks_json",
    "envoy_tracing_json",
];
/// Settings that Consul applies over xDS, by the start of their names.
const NOT_BOOTSTRAP: [&str; 7] = [
    "envoy_public_listener_json",
    "envoy_listener_",
    "envoy_local_cluster_json",
    "envoy_cluster_json",
    "envoy_gateway_",
    "envoy_mesh_gateway_",
    "envoy_dns_discovery_type",
];
/// Listeners that lay one admin path open: the setting, a name, the match and the admin path.
const ADMIN_WINDOWS: [(&str, &str, [&str; 2], &str); 3] = [
    (
        "envoy_prometheus_bind_addr",
        "envoy_prometheus_metrics",
        ["path", "/metrics"],
        "/stats/prometheus",
    ),
    ("envoy_stats_bind_addr", "envoy_metrics", ["prefix", "/stats"], "/stats"),
    ("envoy_ready_bind_addr", "envoy_ready", ["path", "/ready"], "/ready"),
];

/// The proxy's `Config` map.
pub(super) struct Settings<'a>(pub &'a Value);

impl Settings<'_> {
    pub fn text(&self, key: &str) -> Result<Option<&str>, String> {
        match &self.0[key] {
            Value::Null => Ok(None),
            Value::String(text) => Ok(Some(text.trim()).filter(|text| !text.is_empty())),
            _ => Err(format!("{key} is not a string; correct it in the proxy's Config")),
        }
    }

    /// Consul takes JSON objects with commas between them, and without brackets.
    pub fn objects(&self, key: &str) -> Result<Vec<Value>, String> {
        serde_json::from_str(&format!("[{}]", self.text(key)?.unwrap_or_default())).map_err(
            |error| format!("{key} is not JSON ({error}); correct it in the proxy's Config"),
        )
    }

    fn refuse_unsupported(&self) -> Result<(), String> {
        let unsupported: Vec<&str> = (self.0.as_object().into_iter().flat_map(Map::keys))
            .map(String::as_str)
            .filter(|key| key.starts_with("envoy_") && !SUPPORTED.contains(key))
            .filter(|key| !NOT_BOOTSTRAP.iter().any(|start| key.starts_with(start)))
            .collect();
        if unsupported.is_empty() {
            return Ok(());
        }
        Err(format!(
            "the proxy's Config sets {}, which the keeper cannot build into a bootstrap; use \
             --bootstrap-command 'consul connect envoy -bootstrap ...' instead",
            crate::model::text::one_line(&unsupported.join(", "))
        ))
    }
}

/// `service` is the body of `GET /v1/agent/service/:id`.
pub fn build(service: &Value, admin: SocketAddr, grpc: &Address) -> Result<Bootstrap, String> {
    let settings = Settings(&service["Proxy"]["Config"]);
    settings.refuse_unsupported()?;
    let text = |value: &Value| value.as_str().filter(|text| !text.is_empty()).map(str::to_owned);
    let source = stats::Source {
        service: text(&service["Proxy"]["DestinationServiceName"])
            .or_else(|| text(&service["Service"]))
            .unwrap_or_default(),
        namespace: text(&service["Namespace"]).unwrap_or_else(|| "default".into()),
        partition: text(&service["Partition"]).unwrap_or_else(|| "default".into()),
        datacenter: text(&service["Datacenter"]).unwrap_or_default(),
    };

    let mut clusters = vec![static_cluster("local_agent", address(grpc))];
    clusters.extend(settings.objects("envoy_extra_static_clusters_json")?);
    let mut listeners = settings.objects("envoy_extra_static_listeners_json")?;
    for (key, name, matcher, admin_path) in ADMIN_WINDOWS {
        let Some(bind) = settings.text(key)? else { continue };
        let bind: SocketAddr =
            bind.parse().map_err(|_| format!("{key} is not an address; write it as IP:port"))?;
        listeners.push(admin_window(name, bind, matcher, admin_path));
        if !clusters.iter().any(|cluster| cluster["name"] == "self_admin") {
            clusters.push(static_cluster("self_admin", address(&Address::from(admin).reachable())));
        }
    }

    let from_ads = json!({"ads": {}, "initial_fetch_timeout": "0s", "resource_api_version": "V3"});
    let mut document = json!({
        "admin": {"address": address(&admin.into())},
        "node": {
            "id": service["ID"],
            "cluster": source.service,
            "metadata": {"namespace": source.namespace, "partition": source.partition},
        },
        // Consul's intentions make regular expressions past Envoy's default limit.
        "layered_runtime": {"layers": [
            {"name": "base", "static_layer": {"re2.max_program_size.error_level": 1 << 20}},
        ]},
        "static_resources": {"clusters": clusters, "listeners": listeners},
        "stats_sinks": stats::sinks(&settings)?,
        "stats_config": {"stats_tags": stats::tags(&settings, &source)?, "use_all_default_tags": true},
        "dynamic_resources": {
            "lds_config": from_ads,
            "cds_config": from_ads,
            "ads_config": {
                "api_type": "DELTA_GRPC",
                "transport_api_version": "V3",
                "grpc_services": {"envoy_grpc": {"cluster_name": "local_agent"}},
            },
        },
    });
    if let Some(interval) = settings.text("envoy_stats_flush_interval")? {
        document["stats_flush_interval"] = interval.into();
    }
    if let Some(tracing) = settings.objects("envoy_tracing_json")?.pop() {
        document["tracing"] = tracing;
    }
    // A bootstrap is kept as text, and the parser has a limit to how deep that may nest.
    let document = serde_json::from_str(&document.to_string())
        .map_err(|_| "JSON in the proxy's Config nests over 120 deep; correct it")?;
    let (bootstrap, _) =
        Bootstrap::adopt(document).map_err(|fault| format!("the proxy {fault}"))?;
    Ok(bootstrap)
}

pub(super) fn address(address: &Address) -> Value {
    match address {
        Address::Tcp { host, port } => {
            json!({"socket_address": {"address": host, "port_value": port}})
        }
        Address::Unix(path) => json!({"pipe": {"path": path.to_string_lossy()}}),
    }
}

fn admin_window(name: &str, bind: SocketAddr, [how, path]: [&str; 2], admin_path: &str) -> Value {
    const FILTERS: &str = "type.googleapis.com/envoy.extensions.filters";
    let routes = json!([
        {"match": {how: path}, "route": {"cluster": "self_admin", "prefix_rewrite": admin_path}},
        {"match": {"prefix": "/"}, "direct_response": {"status": 404}},
    ]);
    json!({
        "name": format!("{name}_listener"),
        "address": address(&bind.into()),
        "filter_chains": [{"filters": [{
            "name": "envoy.filters.network.http_connection_manager",
            "typed_config": {
                "@type": format!("{FILTERS}.network.http_connection_manager.v3.HttpConnectionManager"),
                "stat_prefix": name,
                "codec_type": "HTTP1",
                "route_config": {"virtual_hosts": [
                    {"name": "self_admin", "domains": ["*"], "routes": routes},
                ]},
                "http_filters": [{
                    "name": "envoy.filters.http.router",
                    "typed_config": {"@type": format!("{FILTERS}.http.router.v3.Router")},
                }],
            },
        }]}],
    })
}
