//! The shipped alerts fire for what they are meant for, as Prometheus itself evaluates them.

use std::process::Command;

use lab::*;

/// A series, its values one a minute, and the alerts that fire at its last.
fn case(series: &str, values: &str, firing: &[&str]) -> Value {
    let minutes = values.rsplit('x').next().unwrap();
    let alert = |name| json!({"labels": format!("{{alertname='EnvoyKeeper{name}'}}"), "value": 1});
    json!({
        "interval": "1m",
        "input_series": [{"series": format!("envoy_keeper_{series}"), "values": values}],
        "promql_expr_test": [{
            "expr": "count by (alertname) (ALERTS{alertstate='firing'})",
            "eval_time": format!("{minutes}m"),
            "exp_samples": Value::from_iter(firing.iter().map(alert)),
        }],
    })
}

#[test]
fn each_fault_fires_its_own_alert_and_no_other() {
    let lab = Lab::new();
    let cases = [
        // A leaf of ten hours: with 10% left it is in time, and with 7% it is late.
        case("leaf_expiry_seconds", "36000-60x540", &[]),
        case("leaf_expiry_seconds", "36000-60x558", &["LeafExpiring"]),
        case("leaf_expiry_seconds", "280-60x2", &["LeafExpiring"]),
        case("health{reason='leaf_expired'}", "2+0x30", &["LeafExpired"]),
        case("health{reason='leaf_expired'}", "1+0x30", &["Warning"]),
        case("health{reason='overloaded'}", "1+0x30", &["Overloaded"]),
        case("health{reason='envoy_unsupported'}", "1+0x30", &["EnvoyUnsupported"]),
        case("health{reason='worker_stuck'}", "1+0x30", &["WorkerStuck"]),
        case("health{reason='candidate_unproven'}", "1+0x30", &["TokenUnproven"]),
        case("node_health{reason='ok'}", "1+0x30", &[]),
        case("node_health{reason='acl_not_found'}", "2+0x2", &["RegistrationDead"]),
        case("node_health{reason='token_not_loaded'}", "1+0x1", &["TokenNotLoaded"]),
        case("node_health{reason='token_expiring'}", "1+0x1", &["TokenExpiring"]),
        case("node_health{reason='token_superseded'}", "1+0x1", &["RegistrationSuperseded"]),
        case("node_health{reason='no_keeper'}", "1+0x30", &["NoKeeper"]),
        case("node_health{reason='unknown'}", "1+0x2", &[]),
        case("node_health{reason='unknown'}", "1+0x30", &["RegistrationsUnknown"]),
    ];
    let rules = repository().join("packaging/alerts.yml");
    lab.write("test.yml", json!({"rule_files": [rules], "tests": cases}).to_string());
    process::run(Command::new(tool("promtool")).args(["test", "rules", &lab.arg("test.yml")]));
}
