//! Builds a bootstrap from a proxy's registration, as `consul connect envoy -bootstrap` would
//! (Consul at 30938f1, `command/connect/envoy/bootstrap_tpl.go`).

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Result, anyhow, bail};
use keeper_core::address::Address;
use keeper_core::bootstrap::LoadedBootstrap;
use keeper_core::bootstrap::overlay::Overlay;
use keeper_core::bootstrap::render::{address, http_listener, static_cluster};
use keeper_core::proxy::Gateway;
use keeper_host::env::Env;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::proxy_config::{ProxyConfig, objects};
use super::stats;

/// The port of an ingress gateway's ready listener, unless its registration has one.
const READY_PORT: u16 = 8443;

/// A listener that lays one path of the admin API open.
struct AdminListener {
    key: &'static str,
    name: &'static str,
    /// The kind of match, which is `path` or `prefix`, and the text that it matches.
    matcher: (&'static str, &'static str),
    admin_path: &'static str,
}

const READY: AdminListener = AdminListener {
    key: "envoy_ready_bind_addr",
    name: "envoy_ready",
    matcher: ("path", "/ready"),
    admin_path: "/ready",
};
const ADMIN_LISTENERS: [AdminListener; 3] = [
    AdminListener {
        key: "envoy_prometheus_bind_addr",
        name: "envoy_prometheus_metrics",
        matcher: ("path", "/metrics"),
        admin_path: "/stats/prometheus",
    },
    AdminListener {
        key: "envoy_stats_bind_addr",
        name: "envoy_metrics",
        matcher: ("prefix", "/stats"),
        admin_path: "/stats",
    },
    READY,
];

/// The body of `GET /v1/agent/service/:id`, as far as a bootstrap depends on it.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct RegisteredProxy {
    #[serde(rename = "ID")]
    pub id: String,
    pub kind: String,
    pub service: String,
    pub address: String,
    pub port: u16,
    pub namespace: String,
    pub partition: String,
    pub datacenter: String,
    pub proxy: Option<ProxySection>,
}

/// The `Proxy` of a registration.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ProxySection {
    destination_service_name: String,
    config: Option<Map<String, Value>>,
}

/// Where the agent serves xDS. With TLS, the flags say whom to trust.
#[derive(Clone)]
pub struct GrpcPort {
    pub addresses: Vec<Address>,
    pub tls: bool,
}

/// What a bootstrap is built from, besides the registration.
pub struct BuildParams<'a> {
    pub admin: Address,
    pub grpc: GrpcPort,
    pub gateway: Option<Gateway>,
    pub env: &'a Env,
    pub overlay: &'a Overlay,
}

pub fn build(registered: RegisteredProxy, params: &BuildParams) -> Result<LoadedBootstrap> {
    let gateway = params.gateway.or(Gateway::from_kind(&registered.kind));
    let ready = ready_address(&registered).filter(|_| gateway == Some(Gateway::Ingress));
    let proxy = registered.proxy.unwrap_or_default();
    let mut config = ProxyConfig::new(proxy.config.unwrap_or_default());
    if config.take("envoy_bootstrap_json_tpl").is_some() {
        bail!(
            "the proxy's Config sets envoy_bootstrap_json_tpl, which the keeper cannot \
                    build into a bootstrap; use --bootstrap-command \
                    'consul connect envoy -bootstrap ...' instead"
        );
    }
    let or = |name: String, default: &str| if name.is_empty() { default.to_owned() } else { name };
    let origin = stats::Origin {
        proxy_id: registered.id,
        service: or(proxy.destination_service_name, &registered.service),
        namespace: or(registered.namespace, "default"),
        partition: or(registered.partition, "default"),
        datacenter: registered.datacenter,
    };

    let mut clusters = vec![agent_cluster(params)];
    clusters.extend(config.required_objects("envoy_extra_static_clusters_json")?);
    let mut listeners = config.required_objects("envoy_extra_static_listeners_json")?;
    let extra_listeners = listeners.len();
    for listener in ADMIN_LISTENERS {
        let given = config.optional(listener.key, "IP:port", |text| text.parse().ok());
        let bind = given.or(ready.filter(|_| listener.key == READY.key));
        listeners.extend(bind.map(|bind| listener.render(bind)));
    }
    if listeners.len() > extra_listeners
        && !clusters.iter().any(|cluster| cluster["name"] == "self_admin")
    {
        clusters.push(static_cluster("self_admin", &[params.admin.reachable()]));
    }
    let sinks = stats::sinks(&mut config, &origin, params.env, &mut clusters);

    let from_ads = json!({"ads": {}, "initial_fetch_timeout": "0s", "resource_api_version": "V3"});
    let mut document = json!({
        "admin": {"address": address(&params.admin)},
        "node": {
            "id": origin.proxy_id,
            "cluster": origin.service,
            "metadata": {"namespace": origin.namespace, "partition": origin.partition},
        },
        // Consul's intentions make regular expressions past Envoy's default limit.
        "layered_runtime": {"layers": [
            {"name": "base", "static_layer": {"re2.max_program_size.error_level": 1 << 20}},
        ]},
        "static_resources": {"clusters": clusters, "listeners": listeners},
        "stats_sinks": sinks,
        "stats_config": stats::config(&mut config, &origin),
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
    let seconds = |text: &str| text.strip_suffix('s')?.parse::<f64>().ok().map(|_| json!(text));
    let interval = config.optional("envoy_stats_flush_interval", "like 5s", seconds);
    if let Some(interval) = interval.or_else(|| stats::default_flush_interval(&sinks)) {
        document["stats_flush_interval"] = interval;
    }
    if let Some(tracing) =
        config.optional("envoy_tracing_json", "JSON", |text| objects(text)?.pop())
    {
        document["tracing"] = tracing;
    }
    let loaded = params.overlay.apply(document.to_string().as_bytes());
    let loaded = loaded.map_err(|error| anyhow!("the proxy's bootstrap {error}"))?;
    Ok(LoadedBootstrap { gateway, ignored: config.finish(), ..loaded })
}

/// The relay replaces this cluster, which only records where Consul is and whether it has TLS.
fn agent_cluster(params: &BuildParams) -> Value {
    let mut cluster = static_cluster("local_agent", &params.grpc.addresses);
    if params.grpc.tls {
        cluster["transport_socket"] = json!({"name": "tls"});
    }
    cluster
}

/// An ingress gateway may have no other listener, so its check goes to its registered address.
fn ready_address(registered: &RegisteredProxy) -> Option<SocketAddr> {
    let ip = match registered.address.as_str() {
        "" => Ipv4Addr::LOCALHOST.into(),
        address => address.parse().ok()?,
    };
    Some(SocketAddr::new(ip, if registered.port == 0 { READY_PORT } else { registered.port }))
}

impl AdminListener {
    fn render(&self, bind: SocketAddr) -> Value {
        let (how, path) = self.matcher;
        let to_admin = json!({"cluster": "self_admin", "prefix_rewrite": self.admin_path});
        let routes = json!([
            {"match": {how: path}, "route": to_admin},
            {"match": {"prefix": "/"}, "direct_response": {"status": 404}},
        ]);
        let hosts = json!([{"name": "self_admin", "domains": ["*"], "routes": routes}]);
        let manager = json!({
            "stat_prefix": self.name,
            "codec_type": "HTTP1",
            "route_config": {"virtual_hosts": hosts},
        });
        http_listener(&format!("{}_listener", self.name), &bind.into(), manager)
    }
}
