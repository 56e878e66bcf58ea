//! A real Prometheus, with the shipped scrape configuration, rules and dashboard.

use std::fs;
use std::process::Command;

use lab::consul::Consul;
use lab::process::Process;
use lab::*;

fn shipped(name: &str) -> String {
    fs::read_to_string(repository().join("packaging").join(name)).unwrap()
}

#[test]
fn prometheus_finds_the_keeper_and_answers_every_query_of_the_dashboard() {
    let (lab, app) = (Lab::new(), Lab::new());
    let consul = Consul::durable(lab.ip.into(), &lab.path("consul"));
    lab.xds.edit(|mesh| mesh.consul = Some(consul.clone()));
    let expiring =
        consul.put("acl/token", json!({"ExpirationTTL": "1h", "Policies": [{"Name": "mesh"}]}));
    lab.write("token", expiring.to_string());
    lab.write("prometheus.token", consul.token());
    let flags = format!(
        "--socket {} --merge-metrics --app-metrics-url http://{}/metrics {}",
        crate::node::socket(&lab, 7),
        app.at(1),
        crate::http(&lab)
    );
    let mut keeper = lab.keeper().args(flags).start();
    consul.register(
        &consul.token(),
        json!({"Name": "web-keeper", "Tags": ["envoy-keeper"], "Address": lab.ip, "Port": 20400}),
    );

    let expiry = || keeper.metric("token_expiry_seconds{source=\"token_file\",fate=\"active\"}");
    assert!((3500.0..=3600.0).contains(&await_some("the expiry is known", SOON, expiry)));

    let mut node = Command::new(keeper::program());
    node.env_clear().args(["node", "metrics", "--nomad-data-dir", &lab.arg("nomad")]);
    node.env("CONSUL_HTTP_ADDR", consul.address.to_string())
        .env("CONSUL_HTTP_TOKEN", consul.token());
    let _node =
        Process::start(node.args(["--listen", &lab.at(19401).to_string()]), &lab.path("node.log"));
    consul.register(&consul.token(), json!({"Name": "envoy-keeper-node", "Port": 19401}));
    let merged = format!(
        "  - {{ job_name: merged, metrics_path: /stats/prometheus, static_configs: [targets: ['{}']] }}\n",
        lab.at(20400)
    );
    let config = shipped("prometheus.yml")
        .replace("127.0.0.1", &lab.ip.to_string())
        .replace("/etc/prometheus/consul.token", &lab.arg("prometheus.token"));
    lab.write(
        "prometheus.yml",
        format!("global: {{ scrape_interval: 1s, evaluation_interval: 1s }}\n{config}{merged}"),
    );
    lab.write("alerts.yml", shipped("alerts.yml"));
    let mut command = Command::new(tool("prometheus"));
    command
        .current_dir(lab.path(""))
        .args(["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]);
    command.arg(format!("--web.listen-address={}", lab.at(9090)));
    let _prometheus = Process::start(&mut command, &lab.path("prometheus.log"));

    let await_data = |query: &str| {
        within(3 * SOON, query, || {
            let request = traffic::client().get(format!("http://{}/api/v1/query", lab.at(9090)));
            let answer =
                request.query(&[("query", query)]).send().and_then(|answer| answer.json::<Value>());
            answer.is_ok_and(|answer| answer["data"]["result"][0].is_object())
        });
    };
    let token = keeper::fingerprint(expiring["SecretID"].as_str().unwrap());
    await_data(&format!(
        "envoy_keeper_info{{job='envoy-keeper',service='web-keeper',token='{token}'}}"
    ));
    await_data(
        "envoy_keeper_ready{job='envoy-keeper-node',allocation='7',task='connect-proxy-web'} == 1",
    );
    await_data("envoy_server_live{job='merged'} and on (job) envoy_keeper_ready == 1");
    await_data("envoy_keeper_scrape_up{job='merged',source='app'} == 0");
    let dashboard: Value = serde_json::from_str(&shipped("dashboard.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    assert!(!panels.is_empty());
    let queries = panels.iter().map(|panel| panel["targets"][0]["expr"].as_str().unwrap());
    // `tests/nomad/fleet.rs` has a Nomad whose token expires.
    queries.filter(|query| !query.contains("node_token_expiry")).for_each(await_data);
    await_data("envoy_keeper_node_registrations{token='dead'} == 0");
    let doomed = consul.token();
    consul.register(&doomed, json!({"Name": "outside-the-mesh"}));
    consul.revoke(&doomed);
    await_data("envoy_keeper_node_registrations{token='dead'} == 1");
    await_data("ALERTS{alertname='EnvoyKeeperRegistrationDead'}");
    keeper.process.kill();
    await_data("ALERTS{alertname='EnvoyKeeperGone'}");
}
