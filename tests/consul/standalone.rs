use std::net::UdpSocket;

use lab::consul::Consul;
use lab::gateway::{Gateway, Mode};
use lab::keeper::Launch;
use lab::*;

fn setup() -> (Lab, Consul, String) {
    let lab = Lab::new();
    let consul = lab.consul();
    let token = consul.token();
    lab.write("token", &token);
    (lab, consul, token)
}

fn launch(lab: &Lab) -> Launch<'_> {
    (lab.bare_keeper()
        .env("CONSUL_HTTP_ADDR", lab.at(8500))
        .env("CONSUL_GRPC_ADDR", lab.xds.address))
    .args(format!("--token-file token --admin-bind {} --retry-max-backoff 500ms", lab.at(19000)))
}

#[test]
fn a_sidecar_is_waited_for_and_its_changes_are_followed() {
    let (lab, consul, token) = setup();
    std::fs::remove_file(lab.path("token")).unwrap();
    let keeper = launch(&lab).args("--sidecar-for web").spawn();
    keeper.await_condition("starting", "There is no token from token: it does not exist");
    lab.write("token", "long-dead");
    keeper.await_health(503, "acl_not_found");
    lab.write("token", &token);
    keeper.await_condition("starting", "a sidecar for web is not registered");
    lab.register(&consul, &token, json!({}));
    keeper.await_health(200, "ok");
    let (load, first) = (lab.load(), keeper.envoy());

    lab.register(&consul, &token, json!({"envoy_ready_bind_addr": lab.at(9101)}));
    let second = keeper.await_successor(first);
    soon("the new listener answers", || {
        traffic::get(&format!("http://{}/ready", lab.at(9101)))
            .is_some_and(|(status, _)| status == 200)
    });

    lab.register(&consul, &token, json!({"envoy_bootstrap_json_tpl": "{}"}));
    let detail = keeper.await_health(200, "restart_pending");
    assert!(detail.contains("envoy_bootstrap_json_tpl") && detail.contains("--bootstrap-command"));
    assert_eq!(keeper.envoy(), second);
    load.assert_nothing_lost();
}

#[test]
fn an_unsupported_setting_is_refused_at_the_start() {
    let (lab, consul, token) = setup();
    lab.register(&consul, &token, json!({"envoy_bootstrap_json_tpl": "{}"}));
    let mut keeper = launch(&lab).args(format!("--proxy-id {PROXY_ID}")).spawn();
    assert_eq!(keeper.process.exit_code(SOON), Some(78));
    assert!(
        keeper.log().contains("envoy_bootstrap_json_tpl")
            && keeper.log().contains("--bootstrap-command")
    );
}

#[test]
fn every_supported_setting_takes_effect() {
    on_each_envoy(|lab| {
        let consul = lab.consul();
        let token = consul.token();
        lab.write("token", &token);
        let sinks = [8125, 8126, 8127].map(|port| UdpSocket::bind(lab.at(port)).unwrap());
        let upstream = "v2.db.default.dc1.internal.1234.consul";
        let extra_sink = json!({"name": "extra", "typed_config": {
            "@type": "type.googleapis.com/envoy.config.metrics.v3.StatsdSink", "prefix": "extra", "address": socket_address(lab.at(8127))}});
        let tracing = json!({"http": {"name": "zipkin", "typed_config": {
            "@type": "type.googleapis.com/envoy.config.trace.v3.ZipkinConfig",
            "collector_cluster": "collector", "collector_endpoint": "/spans", "collector_endpoint_version": "HTTP_JSON"}}});
        let config = json!({
            "protocol": "http",
            "envoy_prometheus_bind_addr": lab.at(9102),
            "envoy_stats_bind_addr": lab.at(9103),
            "envoy_statsd_url": format!("udp://{}", lab.at(8125)),
            "envoy_dogstatsd_url": "$DOGSTATSD",
            "envoy_stats_tags": ["Team=a\"b", "canary"],
            "envoy_stats_flush_interval": "0.2s",
            "envoy_extra_static_clusters_json": format!("{}, {}", json!({"name": "collector"}), json!({"name": upstream})),
            "envoy_extra_static_listeners_json": json!({"name": "extra", "address": socket_address(lab.at(9104)), "filter_chains": [{}]}).to_string(),
            "envoy_extra_stats_sinks_json": extra_sink.to_string(),
            "envoy_tracing_json": tracing.to_string(),
        });
        lab.register(&consul, &token, config);
        let launch = || {
            launch(&lab)
                .env("CONNECT_PROXY_ID", PROXY_ID)
                .env("DOGSTATSD", format!("udp://{}", lab.at(8126)))
        };
        let (status, lines) = launch().doctor();
        assert!(status == 0 && lines.contains("ok   http"), "{lines}");
        let _keeper = launch().start();

        let get = |port, path| traffic::get(&format!("http://{}{path}", lab.at(port))).unwrap();
        let metrics = get(9102, "/metrics").1;
        for label in [
            r#"team="a\"b""#,
            r#"canary="1""#,
            r#"consul_source_service="web""#,
            r#"consul_destination_service="db""#,
            r#"consul_destination_service_subset="v2""#,
            r#"consul_destination_target="v2.db.default.dc1""#,
            r#"consul_destination_full_target="v2.db.default.dc1.internal.1234""#,
        ] {
            assert!(metrics.contains(label), "{label}");
        }
        assert!(get(9103, "/stats").1.contains("server.live"));
        assert_eq!([get(9102, "/config_dump").0, get(9103, "/config_dump").0], [404, 404]);
        for (sink, mark) in sinks.iter().zip(["envoy.", "|#", "extra."]) {
            let mut packet = [0; 4096];
            sink.set_read_timeout(Some(SOON)).unwrap();
            let length = sink.recv(&mut packet).unwrap();
            assert!(String::from_utf8_lossy(&packet[..length]).contains(mark));
        }
        assert!(lab.admin("/listeners").unwrap().contains("extra::"));
        assert!(lab.admin("/config_dump").unwrap().contains("/spans"));
    });
}

#[test]
fn blocking_queries_run_their_full_length() {
    let (lab, consul, token) = setup();
    lab.register(&consul, &token, json!({}));
    let way = Gateway::tcp_to(&lab.xds, lab.at(8600), consul.address, Mode::Pass);
    // A query waits 30 intervals: here 15 s, which is past the deadline of an ordinary call.
    let keeper = launch(&lab)
        .args(format!("--sidecar-for web --recheck-interval 500ms --http-addr {}", lab.at(8600)))
        .start();
    let envoy = keeper.envoy();
    within(secs(60), "Consul has ended two waits", || {
        way.lifetimes().iter().filter(|lifetime| **lifetime >= secs(15)).count() >= 2
    });
    assert!(!keeper.log().contains("keeping the last bootstrap"));
    assert!(
        way.lifetimes().iter().all(|lifetime| *lifetime < secs(5) || *lifetime >= secs(15)),
        "none was cut short"
    );
    lab.register(&consul, &token, json!({"envoy_stats_tags": ["late"]}));
    within(secs(8), "a change still wakes the query", || keeper.envoy() != envoy);
}

#[test]
fn two_sidecars_of_one_name_are_waited_out() {
    let (lab, consul, token) = setup();
    lab.register(&consul, &token, json!({}));
    let proxy = json!({"DestinationServiceName": "web", "DestinationServiceID": "web"});
    consul.register(
        &token,
        json!({"Name": "old", "Kind": "connect-proxy", "Port": 1, "Proxy": proxy}),
    );
    let keeper = launch(&lab).args("--sidecar-for web").spawn();
    keeper.await_condition("starting", "several sidecars");
    consul.put("agent/service/deregister/old", Value::Null);
    keeper.await_health(200, "ok");
}

#[test]
fn a_central_edit_with_unknown_and_empty_keys_stops_no_proxy() {
    let (lab, consul, token) = setup();
    lab.register(&consul, &token, json!({}));
    let keeper = launch(&lab).args("--sidecar-for web").start();
    let (envoy, load) = (keeper.envoy(), lab.load());
    lab.register(
        &consul,
        &token,
        json!({"envoy_next_year": "1", "envoy_statsd_url": "", "envoy_x": ""}),
    );
    keeper.await_log("envoy_next_year");
    assert!(keeper.has_health(200, "ok") && keeper.envoy() == envoy);
    load.assert_nothing_lost();
    drop(keeper);

    let log = launch(&lab).args("--sidecar-for web").start().log();
    assert_eq!(log.matches("envoy_next_year").count(), 1, "{log}");
    assert!(!log.contains("envoy_statsd_url") && !log.contains("envoy_x"), "{log}");
}

#[test]
fn own_stats_config_a_collector_and_urls_as_people_write_them_work() {
    let (lab, consul, token) = setup();
    let sinks = [8125, 8126].map(|port| UdpSocket::bind(lab.at(port)).unwrap());
    let config = json!({
        "envoy_stats_config_json": json!({"stats_tags": [{"tag_name": "own", "fixed_value": "tag"}]}).to_string(),
        "envoy_telemetry_collector_bind_socket_dir": lab.path(""),
        "envoy_dogstatsd_url": "udp://$HOST_IP:8125",
        "envoy_statsd_url": format!("udp://{}/", lab.at(8126)),
        "envoy_stats_flush_interval": "0.2s",
    });
    lab.register(&consul, &token, config);
    let keeper = launch(&lab).env("HOST_IP", lab.ip).args("--sidecar-for web").start();
    assert!(!keeper.log().contains("built without"));
    assert!(lab.admin("/stats/prometheus").unwrap().contains(r#"own="tag""#));
    assert!(lab.admin("/clusters").unwrap().contains("consul_telemetry_collector_loopback"));
    for sink in sinks {
        sink.set_read_timeout(Some(SOON)).unwrap();
        assert!(sink.recv(&mut [0; 4096]).unwrap() > 0);
    }
}

#[test]
fn a_peered_upstream_and_a_prepared_query_get_consuls_tags() {
    let (lab, consul, token) = setup();
    let clusters = ["db.default.cloud.external.1234.consul", "near.default.dc2.query.1234.consul"];
    let pipe = json!({"name": "pipe", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy",
        "stat_prefix": "upstream_peered.db.default.cloud", "cluster": clusters[0]}});
    let listener =
        json!({"address": socket_address(lab.at(9104)), "filter_chains": [{"filters": [pipe]}]});
    let config = json!({
        "envoy_extra_static_clusters_json": clusters.map(|name| json!({"name": name}).to_string()).join(","),
        "envoy_extra_static_listeners_json": listener.to_string(),
    });
    lab.register(&consul, &token, config);
    let _keeper = launch(&lab).args("--sidecar-for web").start();
    let metrics = lab.admin("/stats/prometheus").unwrap();
    let line = |with: &str| metrics.lines().find(|line| line.contains(with)).unwrap_or_default();
    let peered = line(r#"consul_upstream_peer="cloud""#);
    assert!(peered.contains(r#"consul_upstream_service="db""#), "{peered}");
    assert!(peered.contains(r#"consul_upstream_namespace="default""#), "{peered}");
    let query = line(r#"consul_destination_routing_type="query""#);
    assert!(query.contains(r#"consul_destination_service="near""#), "{query}");
    assert!(!query.contains("consul_destination_datacenter"), "{query}");
}
