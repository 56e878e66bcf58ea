use keeper_core::address::Address;
use keeper_core::bootstrap::render::Rendering;
use keeper_core::bootstrap::{Bootstrap, LoadedBootstrap};
use keeper_core::token::Token;
use keeper_host::env::Env;
use serde_json::{Value, json};

use super::build::{self, BuildParams, GrpcPort};

fn rendered(bootstrap: &Bootstrap, token: Option<&str>) -> Value {
    let token = token.and_then(Token::new);
    let relay_socket = "@relay".into();
    let rendering = Rendering { token, relay_socket, ..Rendering::default() };
    serde_json::from_str(&bootstrap.render(&rendering)).unwrap()
}

fn pointers(value: &Value, at: &str) -> Vec<String> {
    let below: Vec<(String, &Value)> = match value {
        Value::Object(fields) => {
            fields.iter().map(|(key, part)| (format!("{at}/{key}"), part)).collect()
        }
        Value::Array(items) => {
            items.iter().enumerate().map(|(key, part)| (format!("{at}/{key}"), part)).collect()
        }
        _ => Vec::new(),
    };
    below.iter().flat_map(|(at, value)| pointers(value, at)).chain([at.to_owned()]).collect()
}

fn build_with(config: Value) -> anyhow::Result<LoadedBootstrap> {
    let here = Address::Tcp { host: "127.0.0.1".into(), port: 1 };
    let env = Env::new([("HOST_IP".into(), "127.0.0.9".into())]);
    let grpc = GrpcPort { addresses: vec![here.clone()], tls: false };
    let registered = serde_json::from_value(json!({"ID": "web", "Proxy": {"Config": config}}));
    build::build(
        registered.unwrap(),
        &BuildParams { admin: here, grpc, gateway: None, env: &env, overlay: &Default::default() },
    )
}

#[test]
fn only_a_setting_that_bears_on_traffic_stops_a_build() {
    for key in [
        "envoy_bootstrap_json_tpl",
        "envoy_extra_static_clusters_json",
        "envoy_extra_static_listeners_json",
    ] {
        assert!(build_with(json!({key: "{"})).unwrap_err().to_string().contains(key));
        assert_eq!(build_with(json!({key: ""})).unwrap().ignored, None);
    }
    let plain =
        build_with(json!({"envoy_local_cluster_json": "{}", "protocol": "http", "envoy_new": ""}))
            .unwrap();
    assert_eq!(plain.ignored, None);
    for key in [
        "envoy_new",
        "envoy_statsd_url",
        "envoy_tracing_json",
        "envoy_ready_bind_addr",
        "envoy_stats_flush_interval",
    ] {
        let built = build_with(json!({key: "?"})).unwrap();
        assert!(built.ignored.unwrap().contains(key) && built.bootstrap == plain.bootstrap);
    }
}

#[test]
fn a_sinks_url_is_read_as_consul_reads_it() {
    for url in ["udp://$HOST_IP:9125", "udp://${HOST_IP}:9125", "udp://127.0.0.9:9125/"] {
        let built =
            rendered(&build_with(json!({"envoy_statsd_url": url})).unwrap().bootstrap, None);
        let to = &built["stats_sinks"][0]["typed_config"]["address"]["socket_address"];
        assert_eq!(*to, json!({"address": "127.0.0.9", "port_value": 9125}), "{url}");
    }
}

#[test]
fn the_telemetry_collector_alone_is_flushed_once_a_minute() {
    let interval = |mut config: Value| {
        config["envoy_telemetry_collector_bind_socket_dir"] = "/run".into();
        rendered(&build_with(config).unwrap().bootstrap, None)["stats_flush_interval"].clone()
    };
    assert_eq!(interval(json!({})), "60s");
    assert_eq!(interval(json!({"envoy_stats_flush_interval": "2s"})), "2s");
    assert_eq!(interval(json!({"envoy_statsd_url": "udp://127.0.0.1:1"})), Value::Null);
}

/// The fields and types that the keeper may render. Each is in the API of `OLDEST_ENVOY`.
const KNOWN_TO_THE_OLDEST_ENVOY: &str = "@type address admin ads ads_config api_config_source \
    api_type bind_to_port cds_config cluster cluster_name clusters codec_type config_source \
    connect_timeout connection_balance_config direct_response domains dynamic_resources \
    emit_tags_as_labels endpoint endpoints envoy_grpc exact_balance explicit_http_config \
    filter_chains filters fixed_value grpc_service grpc_services http2_protocol_options \
    http_filters id initial_fetch_timeout initial_metadata key layered_runtime layers lb_endpoints \
    lds_config listeners load_assignment match metadata mode name node path pipe port_value prefix \
    prefix_rewrite rds regex resource_api_version retry_policy retry_back_off base_interval \
    max_interval route route_config route_config_name routes socket_address stat_prefix \
    set_node_on_first_message_only \
    static_layer static_resources stats_config stats_sinks stats_tags status tag_name \
    traffic_direction transport_api_version type typed_config typed_extension_protocol_options \
    use_all_default_tags value virtual_hosts \
    DogStatsdSink HttpConnectionManager HttpProtocolOptions MetricsServiceConfig Router StatsdSink";

#[test]
fn nothing_is_rendered_that_the_oldest_envoy_does_not_know() {
    let built = build_with(json!({
        "envoy_prometheus_bind_addr": "127.0.0.1:2",
        "envoy_stats_bind_addr": "127.0.0.1:3",
        "envoy_statsd_url": "udp://127.0.0.1:4",
        "envoy_dogstatsd_url": "unix:///statsd",
        "envoy_telemetry_collector_bind_socket_dir": "/run",
    }));
    let text = built.unwrap().bootstrap.render(&Rendering {
        token: Token::new("secret"),
        chosen_admin: Some(Address::Unix("/admin".into())),
        is_child: true,
        ..Rendering::default()
    });
    let document: Value = serde_json::from_str(&text).unwrap();
    let is_free_form = |at: &String| at.contains("/metadata/") || at.contains("/static_layer/");
    for at in pointers(&document, "").into_iter().filter(|at| !at.is_empty() && !is_free_form(at)) {
        let type_url = document.pointer(&at).unwrap().as_str().filter(|_| at.ends_with("@type"));
        let name = type_url.unwrap_or(&at).rsplit(['/', '.']).next().unwrap();
        let is_known = KNOWN_TO_THE_OLDEST_ENVOY.split_whitespace().any(|known| known == name);
        assert!(is_known || name.parse::<usize>().is_ok(), "which Envoy brought {at}?");
    }
}

#[test]
fn json_from_consul_that_nests_too_deeply_is_refused() {
    let built = (80..140).map(|depth| {
        let nest = format!("{}1{}", r#"{"a":"#.repeat(depth), "}".repeat(depth));
        let built = build_with(json!({"envoy_extra_static_listeners_json": nest}));
        built.map(|built| built.bootstrap.render(&Rendering::default())).is_ok()
    });
    assert_eq!(built.filter(|built| *built).count(), 18);
}
