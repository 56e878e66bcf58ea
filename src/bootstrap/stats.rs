//! The statistics sinks and tags of a built bootstrap, under the names that Consul's dashboards use
//! (Consul at d27588d, `command/connect/envoy/bootstrap_config.go`).

use std::net::SocketAddr;
use std::path::Path;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use keeper_core::address::Address;
use keeper_core::bootstrap::render::{address, grpc_cluster};
use keeper_core::json::items;
use keeper_host::env::Env;
use serde_json::{Value, json};

use super::proxy_config::{ProxyConfig, objects};

const SINK_TYPES: &str = "type.googleapis.com/envoy.config.metrics.v3";
const COLLECTOR: &str = "consul_telemetry_collector_loopback";

/// The tags that Envoy takes from the names of clusters and upstream listeners. Envoy cuts the
/// first group out of a name, and takes the second as the tag. `@` stands for one part of a name.
///
/// A cluster is `[hash~][subset.]service.namespace.[partition.]datacenter.type.domain.consul`, and
/// a listener `upstream.service[.namespace][.partition].datacenter`. Peers stand for datacenters.
#[rustfmt::skip]
const EXTRACTED_TAGS: [(&str, &str); 16] = [
    ("destination.custom_hash",    r"^cluster\.(?:passthrough~)?((?:(@)~)?(?:@\.)?@\.@\.(?:@\.)?@\.@\.@\.consul\.)"),
    ("destination.service_subset", r"^cluster\.(?:passthrough~)?((?:@~)?(?:(@)\.)?@\.@\.(?:@\.)?@\.@\.@\.consul\.)"),
    ("destination.service",        r"^cluster\.(?:passthrough~)?((?:@~)?(?:@\.)?(@)\.@\.(?:@\.)?@\.@\.@\.consul\.)"),
    ("destination.namespace",      r"^cluster\.(?:passthrough~)?((?:@~)?(?:@\.)?@\.(@)\.(?:@\.)?@\.@\.@\.consul\.)"),
    ("destination.partition",      r"^cluster\.(?:passthrough~)?((?:@~)?(?:@\.)?@\.@\.(?:(@)\.)?@\.internal[^.]*\.@\.consul\.)"),
    ("destination.datacenter",     r"^cluster\.(?:passthrough~)?((?:@~)?(?:@\.)?@\.@\.(?:@\.)?(@)\.internal[^.]*\.@\.consul\.)"),
    ("destination.peer",           r"^cluster\.(@\.(?:@\.)?(@)\.external\.@\.consul\.)"),
    ("destination.routing_type",   r"^cluster\.(?:passthrough~)?((?:@~)?(?:@\.)?@\.@\.(?:@\.)?@\.(@)\.@\.consul\.)"),
    ("destination.trust_domain",   r"^cluster\.(?:passthrough~)?((?:@~)?(?:@\.)?@\.@\.(?:@\.)?@\.@\.(@)\.consul\.)"),
    ("destination.target",         r"^cluster\.(?:passthrough~)?(((?:@~)?(?:@\.)?@\.@\.(?:@\.)?@)\.@\.@\.consul\.)"),
    ("destination.full_target",    r"^cluster\.(?:passthrough~)?(((?:@~)?(?:@\.)?@\.@\.(?:@\.)?@\.@\.@)\.consul\.)"),
    ("upstream.service",           r"^(?:tcp|http)\.upstream(?:_peered)?\.((@)(?:\.@)?(?:\.@)?\.@\.)"),
    ("upstream.datacenter",        r"^(?:tcp|http)\.upstream\.(@(?:\.@)?(?:\.@)?\.(@)\.)"),
    ("upstream.peer",              r"^(?:tcp|http)\.upstream_peered\.(@(?:\.@)?\.(@)\.)"),
    ("upstream.namespace",         r"^(?:tcp|http)\.upstream(?:_peered)?\.(@(?:\.(@))?(?:\.@)?\.@\.)"),
    ("upstream.partition",         r"^(?:tcp|http)\.upstream\.(@(?:\.@)?(?:\.(@))?\.@\.)"),
];

/// The proxy that the statistics come from.
pub struct Origin {
    pub proxy_id: String,
    pub service: String,
    pub namespace: String,
    pub partition: String,
    pub datacenter: String,
}

/// Builds the statistics sinks. A sink that needs a cluster adds it to `clusters`.
pub fn sinks(
    config: &mut ProxyConfig,
    origin: &Origin,
    env: &Env,
    clusters: &mut Vec<Value>,
) -> Vec<Value> {
    let mut sinks = Vec::new();
    for (key, name, kind) in [
        ("envoy_statsd_url", "statsd", "StatsdSink"),
        ("envoy_dogstatsd_url", "dog_statsd", "DogStatsdSink"),
    ] {
        let expected = "udp://IP:port or unix:///path, or a variable that holds one";
        if let Some(to) = config.optional(key, expected, |url| sink_address(url, env)) {
            let typed = json!({"@type": format!("{SINK_TYPES}.{kind}"), "address": address(&to)});
            sinks.push(json!({"name": format!("envoy.stat_sinks.{name}"), "typed_config": typed}));
        }
    }
    sinks.extend(
        config.optional("envoy_extra_stats_sinks_json", "JSON", objects).unwrap_or_default(),
    );
    let socket = |folder: &str| Some(collector_socket(folder, origin));
    if let Some(to) = config.optional("envoy_telemetry_collector_bind_socket_dir", "a path", socket)
    {
        clusters.push(grpc_cluster(COLLECTOR, &to));
        sinks.push(json!({"name": "envoy.stat_sinks.metrics_service", "typed_config": {
            "@type": format!("{SINK_TYPES}.MetricsServiceConfig"),
            "transport_api_version": "V3",
            "grpc_service": {"envoy_grpc": {"cluster_name": COLLECTOR}},
            "emit_tags_as_labels": true,
        }}));
    }
    sinks
}

/// Consul has Envoy flush once a minute if the telemetry collector is the only sink.
pub fn default_flush_interval(sinks: &[Value]) -> Option<Value> {
    let [only] = sinks else { return None };
    let cluster = &only["typed_config"]["grpc_service"]["envoy_grpc"]["cluster_name"];
    (cluster == COLLECTOR).then(|| "60s".into())
}

/// Where Consul has Envoy listen for its own metrics, on their way to the collector.
fn collector_socket(folder: &str, origin: &Origin) -> Address {
    let id = format!("{}_{}", origin.namespace, origin.proxy_id);
    let hash = BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, id.as_bytes()));
    Address::Unix(Path::new(folder).join(format!("{hash}.sock")))
}

/// As in Consul, the whole URL may be `$VARIABLE`, and `HOST_IP` may stand inside one.
fn sink_address(url: &str, env: &Env) -> Option<Address> {
    let host_ip = env.get("HOST_IP").unwrap_or_default();
    let url = match url.strip_prefix('$') {
        Some(name) => env.get(name)?.to_owned(),
        None => url.replace("${HOST_IP}", host_ip).replace("$HOST_IP", host_ip),
    };
    match url.split_once("://")? {
        ("udp", to) => to.split('/').next()?.parse::<SocketAddr>().ok().map(Address::from),
        ("unix", path) => Some(Address::Unix(path.into())),
        _ => None,
    }
}

/// Builds Envoy's `stats_config`. The proxy's own `stats_config` replaces all tags, as in Consul.
pub fn config(config: &mut ProxyConfig, origin: &Origin) -> Value {
    let given = config.take("envoy_stats_tags");
    let own = config.optional("envoy_stats_config_json", "JSON", |text| objects(text)?.pop());
    if let Some(own) = own {
        return own;
    }
    let mut fixed = Vec::new();
    for tag in items(given.as_ref()) {
        let Some(tag) = tag.as_str() else {
            config.ignore("a part of envoy_stats_tags", "it is not a name=value string");
            continue;
        };
        let (name, value) = tag.split_once('=').unwrap_or((tag, "1"));
        fixed.push((name.to_lowercase(), value));
    }
    for (name, value) in [
        ("local_cluster", &origin.service),
        ("consul.source.service", &origin.service),
        ("consul.source.namespace", &origin.namespace),
        ("consul.source.partition", &origin.partition),
        ("consul.source.datacenter", &origin.datacenter),
    ] {
        if !value.is_empty() && !fixed.iter().any(|(given, _)| given == name) {
            fixed.push((name.into(), value));
        }
    }
    let fixed = fixed.iter().map(|(name, value)| json!({"tag_name": name, "fixed_value": value}));
    let extracted = EXTRACTED_TAGS.iter().map(|(name, pattern)| {
        json!({"tag_name": format!("consul.{name}"), "regex": pattern.replace('@', "[^.]+")})
    });
    json!({"stats_tags": Value::from_iter(fixed.chain(extracted)), "use_all_default_tags": true})
}
