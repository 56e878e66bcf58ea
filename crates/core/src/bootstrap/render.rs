//! Writes a bootstrap out for one Envoy, with its xDS stream led through the relay.

use serde_json::{Value, json};

use super::{Bootstrap, TOKEN_MARK, ads_service};
use crate::address::Address;
use crate::json::{self, field, items, put};
use crate::token::{self, Token};

/// The listener, and the route that it waits for, which keep a child from taking over.
///
/// Envoy takes over once every listener has its routes (Envoy at 0035e40, `RunHelper` in
/// `source/server/server.cc`). This listener binds no port, waits without a time limit, and asks
/// the relay, so the moment of the handover is the keeper's to choose.
pub const HANDOVER: &str = "envoy_keeper_handover";
/// The name of the keeper's listener in Envoy's statistics, and how its own name begins.
const OWN_PREFIX: &str = "envoy_keeper";
const FILTERS: &str = "type.googleapis.com/envoy.extensions.filters";

/// Whether the keeper has added this listener. An Envoy that 0.2.0 started has a second one.
pub fn is_own_listener(name: &str) -> bool {
    name.strip_prefix(OWN_PREFIX).is_some_and(|rest| ["_handover", "_workers"].contains(&rest))
}

/// What differs from one Envoy to the next on the same bootstrap.
#[derive(Clone, Default)]
pub struct Rendering {
    pub relay_socket: String,
    /// The xDS stream's metadata gets this token's fingerprint. The token itself goes only where a
    /// custom template had one outside that stream.
    pub token: Option<Token>,
    /// The admin address that the keeper chose, for a bootstrap that has port 0 or no address.
    pub chosen_admin: Option<Address>,
    /// Whether this Envoy is the child of a hot restart.
    pub is_child: bool,
}

impl Bootstrap {
    pub fn render(&self, rendering: &Rendering) -> String {
        let mut tree: Value = serde_json::from_str(&self.document).expect("it was parsed before");
        let relay = &self.relay_cluster;
        let statics = &mut tree["static_resources"];
        let mut clusters = take_items(&mut statics["clusters"]);
        clusters.retain(|cluster| cluster["name"] != *relay);
        clusters.insert(0, grpc_cluster(relay, &Address::Unix((&rendering.relay_socket).into())));
        if rendering.is_child {
            let mut listeners = take_items(&mut statics["listeners"]);
            listeners.push(handover_listener(relay));
            statics["listeners"] = listeners.into();
        }
        match &rendering.chosen_admin {
            Some(Address::Tcp { port, .. }) => {
                let self_admin =
                    clusters.iter_mut().filter(|cluster| cluster["name"] == "self_admin");
                self_admin.chain(tree.get_mut("admin")).for_each(|part| set_port(part, *port));
            }
            Some(Address::Unix(path)) => {
                let mut admin = tree["admin"].as_object().cloned().unwrap_or_default();
                let pipe = json!({"path": path.to_string_lossy(), "mode": 0o600});
                admin.insert("address".into(), json!({"pipe": pipe}));
                tree["admin"] = admin.into();
            }
            None => {}
        }
        tree["static_resources"]["clusters"] = clusters.into();
        if let Some(service) = ads_service(&mut tree) {
            lead_to_relay(service, relay, rendering.token.as_ref());
        }
        // Envoy's `Node` is 60 KB, and Consul reads it only from a stream's first request
        // (Consul at 01ca6e2, `agent/xds/delta.go`).
        put(
            &mut tree["dynamic_resources"]["ads_config"],
            "set_node_on_first_message_only",
            true.into(),
        );
        let text = tree.to_string();
        drop(tree);
        text.replace(TOKEN_MARK, &json::escape(rendering.token.as_ref().map_or("", Token::expose)))
    }
}

fn take_items(field: &mut Value) -> Vec<Value> {
    match field.take() {
        Value::Array(items) => items,
        Value::Null => Vec::new(),
        item => vec![item],
    }
}

fn lead_to_relay(service: &mut Value, relay: &str, token: Option<&Token>) {
    let mut metadata: Vec<Value> = items(field(service, &["initial_metadata"])).cloned().collect();
    // The relay replaces this header. The fingerprint shows which token an Envoy was started for.
    metadata.extend(token.map(|token| json!({"key": token::HEADER, "value": token.to_string()})));
    put(service, "initial_metadata", metadata.into());
    if let Some(grpc) = service.get_mut("envoy_grpc") {
        put(grpc, "cluster_name", relay.into());
        put(grpc, "retry_policy", retry_within("1s"));
    }
}

/// Envoy comes back at once after a stream that was answered, and otherwise within `longest`. The
/// keeper's own retry schedule decides which of those streams reach Consul.
///
/// This is the newest field that the keeper renders, so it sets [`crate::envoy::OLDEST_ENVOY`].
fn retry_within(longest: &str) -> Value {
    json!({"retry_back_off": {"base_interval": "0.001s", "max_interval": longest}})
}

/// Puts `port` wherever the port is 0.
fn set_port(value: &mut Value, port: u16) {
    if value.get("port_value").is_some_and(|old| old == 0 || old == "0") {
        put(value, "port_value", port.into());
    }
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| set_port(item, port)),
        Value::Object(fields) => fields.values_mut().for_each(|item| set_port(item, port)),
        _ => {}
    }
}

pub fn address(address: &Address) -> Value {
    match address {
        Address::Tcp { host, port } => {
            json!({"socket_address": {"address": host, "port_value": port}})
        }
        Address::Unix(path) => json!({"pipe": {"path": path.to_string_lossy()}}),
    }
}

pub fn static_cluster(name: &str, to: &[Address]) -> Value {
    let endpoints =
        Value::from_iter(to.iter().map(|to| json!({"endpoint": {"address": address(to)}})));
    json!({
        "name": name,
        "type": "STATIC",
        "connect_timeout": "5s",
        "load_assignment": {
            "cluster_name": name,
            "endpoints": [{"lb_endpoints": endpoints}],
        },
    })
}

pub fn grpc_cluster(name: &str, to: &Address) -> Value {
    const OPTIONS: &str = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions";
    let mut cluster = static_cluster(name, std::slice::from_ref(to));
    cluster["typed_extension_protocol_options"] = json!({OPTIONS: {
        "@type": format!("type.googleapis.com/{OPTIONS}"),
        "explicit_http_config": {"http2_protocol_options": {}},
    }});
    cluster
}

/// A listener with one HTTP connection manager, which `manager` gives its routes.
pub fn http_listener(name: &str, bind: &Address, mut manager: Value) -> Value {
    let manager_type = "network.http_connection_manager.v3.HttpConnectionManager";
    manager["@type"] = format!("{FILTERS}.{manager_type}").into();
    manager["http_filters"] = json!([{
        "name": "envoy.filters.http.router",
        "typed_config": {"@type": format!("{FILTERS}.http.router.v3.Router")},
    }]);
    let name_of_filter = "envoy.filters.network.http_connection_manager";
    let filter = json!({"name": name_of_filter, "typed_config": manager});
    json!({"name": name, "address": address(bind), "filter_chains": [{"filters": [filter]}]})
}

fn handover_listener(relay: &str) -> Value {
    let source = json!({
        "initial_fetch_timeout": "0s",
        "resource_api_version": "V3",
        "api_config_source": {
            "api_type": "GRPC",
            "transport_api_version": "V3",
            "grpc_services": [{"envoy_grpc": {"cluster_name": relay, "retry_policy": retry_within("0.05s")}}],
        },
    });
    let rds = json!({"route_config_name": HANDOVER, "config_source": source});
    let nowhere = Address::Tcp { host: "127.0.0.1".into(), port: 0 };
    let mut listener =
        http_listener(HANDOVER, &nowhere, json!({"stat_prefix": HANDOVER, "rds": rds}));
    listener["bind_to_port"] = false.into();
    listener["stat_prefix"] = OWN_PREFIX.into();
    listener
}
