use proptest::prelude::*;

use serde_json::json;

use super::build::{BuildParams, GrpcPort};
use super::render::Rendering;
use super::*;
use crate::model::env::Env;

fn adopt(document: Value) -> Result<(Bootstrap, Option<Token>), ParseError> {
    parse(document.to_string().as_bytes())
}

fn parse(bytes: &[u8]) -> Result<(Bootstrap, Option<Token>), ParseError> {
    let loaded = Bootstrap::parse(bytes)?;
    Ok((Arc::into_inner(loaded.bootstrap).unwrap(), loaded.token))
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

const SECRET: &str = "0c5e2f6a-bootstrap-secret";
const SERVICE: &str = "/dynamic_resources/ads_config/grpc_services";
const AGENT: &str = "/static_resources/clusters/0";

fn stock(token: &str) -> Value {
    let text = include_str!("../../../tests/lab/bootstrap.json")
        .replace("@ADMIN_HOST@", "127.0.0.2")
        .replace("@ADMIN_PORT@", "19001")
        .replace("@SOCKET@", "/run/grpc.sock")
        .replace("@TOKEN@", token);
    serde_json::from_str(&text).unwrap()
}

/// A bootstrap that differs for each `edition`.
pub fn sample(proxy_id: &str, edition: u8) -> Bootstrap {
    let mut document = stock("");
    document["node"] = json!({"id": proxy_id, "cluster": edition.to_string()});
    adopt(document).unwrap().0
}

fn rendered(bootstrap: &Bootstrap, token: Option<&str>) -> Value {
    let token = token.and_then(Token::new);
    let relay_socket = "@relay".into();
    let rendering = Rendering { token, relay_socket, ..Rendering::default() };
    serde_json::from_str(&bootstrap.render(&rendering)).unwrap()
}

fn camel_cased(value: Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .into_iter()
            .map(|(key, value)| (json::camel_case(&key), camel_cased(value)))
            .collect(),
        Value::Array(items) => items.into_iter().map(camel_cased).collect(),
        other => other,
    }
}

#[test]
fn every_spelling_gives_the_same_token_and_addresses() {
    let mut listed = stock(SECRET);
    let service = listed.pointer_mut(SERVICE).unwrap();
    *service = json!([service.take()]);
    for document in [stock(SECRET), camel_cased(listed.clone()), listed] {
        let saved = format!("\u{feff}{document:#}\n").replace('\n', "\r\n");
        let (bootstrap, token) = parse(saved.as_bytes()).unwrap();
        assert_eq!(token, Token::new(SECRET));
        assert_eq!(bootstrap.admin.as_ref().unwrap().to_string(), "127.0.0.2:19001");
        assert_eq!(bootstrap.consul, [Address::Unix("/run/grpc.sock".into())]);
        let text = rendered(&bootstrap, Some("next")).to_string();
        assert_eq!(text.matches(token::HEADER).count(), 1);
        assert!(!text.contains("next") && !text.contains(SECRET) && !text.contains("grpc.sock"));
    }
}

#[test]
fn only_a_change_other_than_the_token_makes_another_bootstrap() {
    let adopt = |document| self::adopt(document).unwrap().0;
    assert!(adopt(stock("a")) == adopt(stock("")));
    assert!(sample("a", 1) != sample("a", 2));
}

#[test]
fn what_is_not_understood_is_kept_and_a_repeated_token_is_renewed() {
    let custom = |token: &str| {
        let mut document = stock(token);
        document["stats_sinks"] =
            json!([{"auth": format!("Bearer {token}"), "via": "local_agent"}]);
        document["future"] = json!({"big": u64::MAX, "text": "\"\u{1f600}\\"});
        document
    };
    let (bootstrap, _) = adopt(custom(SECRET)).unwrap();
    assert!(bootstrap == adopt(custom("another-long-enough-token")).unwrap().0);
    let (output, expected) = (rendered(&bootstrap, Some("n\"ew")), custom("n\\\"ew"));
    assert_eq!(output["stats_sinks"][0]["auth"], "Bearer n\"ew");
    assert_eq!(output["future"], expected["future"]);
    // The sink still reaches Consul, which the relay would not let it.
    assert_eq!(output["static_resources"]["clusters"][1], *expected.pointer(AGENT).unwrap());
    assert_eq!(output.pointer(SERVICE).unwrap()["envoy_grpc"]["cluster_name"], "envoy_keeper");
}

#[test]
fn a_short_token_is_not_mistaken_for_a_name() {
    let (bootstrap, _) = adopt(stock("web")).unwrap();
    assert_eq!(rendered(&bootstrap, Some("next"))["node"]["cluster"], "web");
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
        token: Token::new(SECRET),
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

#[test]
fn json_from_consul_that_nests_too_deeply_is_refused() {
    let built = (100..140).map(|depth| {
        let nest = format!("{}1{}", r#"{"a":"#.repeat(depth), "}".repeat(depth));
        let built = build_with(json!({"envoy_extra_static_listeners_json": nest}));
        built.map(|built| built.bootstrap.render(&Rendering::default())).is_ok()
    });
    assert_eq!(built.filter(|built| *built).count(), 27);
}

proptest! {
    #![proptest_config(crate::model::seeded(400))]

    #[test]
    fn a_bootstrap_cut_off_anywhere_is_waited_for(at in any::<prop::sample::Index>()) {
        let text = stock(SECRET).to_string();
        prop_assert_eq!(parse(&text.as_bytes()[..at.index(text.len())]), Err(ParseError::Incomplete));
    }

    #[test]
    fn a_wrong_value_anywhere_gives_a_bootstrap_or_a_fault_without_the_token(
        at in prop::sample::select(pointers(&stock(SECRET), "")),
        wrong in prop::sample::select(vec![json!(null), json!(1), json!("x"), json!([]), json!({}), json!([1])]),
    ) {
        let mut document = stock(SECRET);
        *document.pointer_mut(&at).unwrap() = wrong;
        match adopt(document) {
            Ok((bootstrap, _)) => prop_assert!(rendered(&bootstrap, None).to_string().contains("@relay")),
            Err(fault) => prop_assert!(!fault.to_string().contains(SECRET)),
        }
    }
}

#[test]
fn a_cluster_with_a_whole_store_of_cas_inline_is_read() {
    let mut document = stock(SECRET);
    let cas = lab::pki::Ca::named("one").pem().repeat(2000);
    assert!(cas.len() > 431 * 1024);
    document["static_resources"]["clusters"][0]["transport_socket"] = json!({"typed_config": {
        "common_tls_context": {"validation_context": {"trusted_ca": {"inline_string": cas}}},
    }});
    assert!(adopt(document).unwrap().0.dependencies.unknown.is_empty());
}
