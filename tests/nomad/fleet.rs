//! The catalog and one Prometheus show each node's health, with the files that the packages have.

use std::fs;
use std::process::Command;

use lab::fleet::{Fleet, Machine};
use lab::nomad::NODE;
use lab::process::Process;
use lab::traffic::Load;
use lab::*;

use crate::layouts::PACKAGES;

fn shipped(name: &str) -> String {
    fs::read_to_string(repository().join("packaging").join(name)).unwrap()
}

/// Sets a machine up as the manual says, and returns it with its `node watch`.
fn start_node(fleet: &Fleet, number: u8, token: String) -> (Machine, Process) {
    let identity = json!({"ServiceIdentities": [{"ServiceName": "envoy-keeper-node"}]});
    let own = fleet.consul.put("acl/token", identity)["SecretID"].to_string();
    let service =
        shipped("envoy-keeper-node.hcl").replace("# token = \"TOKEN\"", &format!("token = {own}"));
    let mut machine = fleet.machine(number, PACKAGES, token);
    machine.write("/etc/consul.d/envoy-keeper-node.hcl", &service);
    // The stand-in for xDS asks the agent from outside.
    machine.write("/etc/consul.d/http.hcl", "client_addr = \"0.0.0.0\"");
    machine.restart_consul();
    machine.start_nomad();
    let watch = machine.watch(&[("ENVOY_KEEPER_LISTEN", ":19401")]);
    (machine, watch)
}

fn start_prometheus(fleet: &Fleet, program: &std::path::Path) -> Process {
    fs::write(fleet.path("prometheus.token"), fleet.consul.token()).unwrap();
    let config = shipped("prometheus.yml")
        .replace("127.0.0.1", &NODE.to_string())
        .replace("/etc/prometheus/consul.token", "prometheus.token");
    let intervals = "global: { scrape_interval: 2s, evaluation_interval: 1s }";
    fs::write(fleet.path("prometheus.yml"), format!("{intervals}\n{config}")).unwrap();
    fs::write(fleet.path("alerts.yml"), shipped("alerts.yml")).unwrap();
    let mut command = Command::new(program);
    command.current_dir(fleet.path("")).arg("--web.listen-address=127.0.0.1:9090");
    Process::start(&mut command, &fleet.path("prometheus.log"))
}

/// The values of `label` in the answer to a query.
fn query(query: &str, label: &str) -> Vec<String> {
    let request = traffic::client().get("http://127.0.0.1:9090/api/v1/query");
    let answer =
        request.query(&[("query", query)]).send().and_then(|answer| answer.json::<Value>());
    let series =
        answer.unwrap_or_default()["data"]["result"].as_array().cloned().unwrap_or_default();
    series.iter().map(|one| one["metric"][label].as_str().unwrap().to_owned()).collect()
}

/// The alerts that have fired for a machine so far.
fn fired(machine: &Machine) -> Vec<String> {
    query(
        &format!("count_over_time(ALERTS{{alertstate='firing',node='{}'}}[1h])", machine.ip),
        "alertname",
    )
}

/// The status and the output of a machine's check, by the manual's one query of the catalog.
fn check(fleet: &Fleet, machine: &Machine) -> String {
    let checks = fleet.consul.get("health/checks/envoy-keeper-node");
    let mut checks = checks.as_array().into_iter().flatten();
    let own = checks.find(|check| check["Node"] == machine.ip.to_string());
    own.map(|check| format!("{} {}", check["Status"].as_str().unwrap(), check["Output"]))
        .unwrap_or_default()
}

#[track_caller]
fn assert_all_say(machine: &Machine, watch: &Process, verdict: &str, level: u8) {
    for line in ["status", "doctor"] {
        machine.await_node(line, |status, said| status != 0 && said.contains(verdict));
    }
    let series = format!(
        "envoy_keeper_node_health{{reason=\"{}\"}} {level}",
        verdict.split(' ').nth(1).unwrap()
    );
    machine.await_node("metrics", |_, page| page.contains(&series));
    soon("the log has it", || watch.log().contains(verdict));
}

#[test]
fn the_catalog_warns_of_a_failed_restart_while_the_old_token_lives() {
    let (prometheus, fleet) = (tool("prometheus"), Fleet::start());
    let [(mut broken, watch), (mut sound, sounds_watch)] =
        [2, 3].map(|number| start_node(&fleet, number, fleet.consul.token()));
    let command =
        format!("{} run --envoy {} --", keeper::program().display(), tool(ENVOYS[1]).display());
    let job = crate::job_with_site(&fleet.path("site"), &command, "");
    sound.submit(&job.replace("job \"web\" {", "job \"web\" {\n type = \"system\""));
    let _prometheus = start_prometheus(&fleet, &prometheus);
    let mesh = || fleet.consul.get("health/connect/web?passing").as_array().cloned().unwrap();
    within(secs(90), "both instances are in the mesh", || mesh().len() == 2);
    let proxy = |entry: &Value| {
        format!("{}:{}", entry["Node"]["Address"].as_str().unwrap(), entry["Service"]["Port"])
            .parse()
            .unwrap()
    };
    let proxies: Vec<_> = mesh().iter().map(proxy).collect();
    soon("both serve", || proxies.iter().all(|proxy| traffic::edition(*proxy).is_some()));
    let loads: Vec<Load> = proxies.into_iter().map(Load::start).collect();
    within(secs(60), "both nodes pass", || {
        [&broken, &sound].iter().all(|machine| check(&fleet, machine).starts_with("passing"))
    });

    // Both get a new token. One Nomad does not come back.
    let [old, sounds_old] = [&mut broken, &mut sound].map(|machine| {
        let old = machine.write_token(fleet.consul.token());
        machine.stop_nomad();
        old
    });
    sound.start_nomad();
    let await_check = |broken: &Machine, words: [&str; 2]| {
        within(secs(120), &words.join(" "), || {
            assert!(check(&fleet, &sound).starts_with("passing") && mesh().len() == 2);
            let check = check(&fleet, broken);
            check.starts_with(words[0]) && check.contains(words[1])
        });
    };
    await_check(&broken, ["warning", "token_not_loaded"]);
    assert!(fleet.consul.knows(&old));
    assert_all_say(&broken, &watch, "warning token_not_loaded", 1);
    soon("its alert fires", || fired(&broken) == ["EnvoyKeeperTokenNotLoaded"]);

    fleet.consul.revoke(&old);
    fleet.consul.revoke(&sounds_old);
    await_check(&broken, ["critical", "acl_not_found"]);
    assert_all_say(&broken, &watch, "critical acl_not_found", 2);
    assert_eq!(query("envoy_keeper_node_health{reason='ok'} == 1", "node"), [sound.ip.to_string()]);
    assert!(fired(&sound).is_empty() && !sounds_watch.log().contains("warning"));

    broken.start_nomad();
    await_check(&broken, ["passing", "ok"]);
    loads.into_iter().for_each(Load::assert_nothing_lost);
}

#[test]
fn the_alert_on_expiry_fires_before_nomads_token_dies() {
    let (prometheus, fleet) = (tool("prometheus"), Fleet::start());
    let token = fleet
        .consul
        .put("acl/token", json!({"ExpirationTTL": "75s", "Policies": [{"Name": "mesh"}]}));
    let (machine, watch) = start_node(&fleet, 2, token["SecretID"].as_str().unwrap().into());
    let _prometheus = start_prometheus(&fleet, &prometheus);
    within(secs(90), "the alert fires", || fired(&machine) == ["EnvoyKeeperTokenExpiring"]);
    assert!(fleet.consul.knows(&machine.token));
    soon("the log has it", || watch.log().contains("warning token_expiring"));
    let dashboard: Value = serde_json::from_str(&shipped("dashboard.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let mut queries = panels.map(|panel| panel["targets"][0]["expr"].as_str().unwrap());
    let time_left = queries.find(|query| query.contains("node_token_expiry")).unwrap();
    assert_eq!(query(&format!("{time_left} <= 15"), "node"), [machine.ip.to_string()]);
    // Nomad still runs, and nothing is left that it could report.
    within(secs(60), "the catalog shows the death", || {
        check(&fleet, &machine).starts_with("critical")
    });
    assert!(check(&fleet, &machine).contains("Nomad's token"));
}
