//! The released interface. Names may be added to these lists, and never taken out or changed.

use std::process::Command;

use lab::process::outcome;
use lab::*;

use crate::{help, words};

const RUN: &str = "bootstrap bootstrap-command sidecar-for proxy-id admin-bind gateway token-file \
    agent-token-file jwt-file auth-method login-namespace rotation reregister recheck-interval \
    grpc-addr http-addr ca-file grpc-ca-file client-cert client-key tls-server-name namespace \
    partition replay-limit retry-attempts retry-backoff retry-max-backoff envoy hang-timeout \
    restart-timeout drain-timeout shutdown-delay shutdown-timeout listen socket merge-metrics \
    app-metrics-url auth-grace outage-grace require-listener log-level log-format";
const FLAGS: [(&str, &str); 11] = [
    ("run", RUN),
    ("doctor", RUN),
    ("doctor", "json"),
    ("wait", "addr socket timeout"),
    ("health", "addr socket"),
    ("status", "addr socket json"),
    ("node status", "nomad-data-dir consul-data-dir token-file http-addr json"),
    ("node release", "nomad-data-dir consul-data-dir old-token-file timeout ignore json"),
    ("node metrics", "nomad-data-dir listen"),
    ("node watch", "nomad-data-dir nomad-alloc-dir consul-data-dir token-file listen"),
    ("node doctor", "nomad-data-dir nomad-alloc-dir consul-data-dir token-file json"),
];
const REASONS: &str = "ok acl_not_found redirected starting stopping envoy_down missing_listener \
    envoy_unsupported permission_denied registration_stale envoy_busy consul_unreachable no_config \
    checks_stale nomad_silent candidate_rejected token_fallback restart_pending config_rejected \
    leaf_expired worker_stuck candidate_unproven overloaded";
/// `tests/consul/metrics.rs` has `token_expiry_seconds` and `scrape_up`.
const SERIES: &str = r#"ready crashes_total own_crashes_total replays_total replay_usable
    rotation_duration_seconds_count generations{state="serving"} stream_endings_total{code="16"}
    rotations_total{source="token_file",outcome="succeeded"} logins_total{outcome="failed"}
    restarts_total{outcome="succeeded"}"#;
const STATUS_FIELDS: &str = "status reason detail conditions ready version envoy_version gateway \
    uptime_seconds proxy_id rotation active_token/source active_token/sha256 \
    active_token/expires_in_seconds sources/0/kind sources/0/problem sources/1/tokens/0/fate \
    sources/1/tokens/0/sha256 stream/state stream/failures registration/state registration/problem \
    registration/renewed_seconds_ago generations/0/pid generations/0/epoch generations/0/state \
    generations/0/age_seconds generations/0/connections replay/usable replay/problem \
    replay/size_bytes replay/age_seconds events/0 in_place_because workers_unjudged_because \
    leaf_expires_in_seconds";

#[test]
fn commands_keep_their_flags() {
    for (command, flags) in FLAGS {
        let offered = words(&help(command), "--");
        for flag in flags.split(' ') {
            assert!(offered.contains(&format!("--{flag}")), "{command} has lost --{flag}");
        }
    }
}

#[test]
fn each_flag_of_run_keeps_its_variable() {
    // A variable must have the same effect on `doctor` as its flag. The address keeps it from Consul.
    let junk = "/no such thing";
    let lab = Lab::new();
    let doctor = |variable: &str, flags: &[&str]| {
        let mut command = Command::new(keeper::program());
        // Another test's doctor may be trying the default port.
        command.env_clear().env("ENVOY_KEEPER_LISTEN", lab.at(20400).to_string());
        command.env("ENVOY_KEEPER_HTTP_ADDR", "http://[").env(variable, junk);
        let (status, (out, _)) =
            outcome(command.current_dir(lab.path("")).arg("doctor").args(flags));
        (status, out)
    };
    for flag in RUN.split(' ') {
        let variable = format!("ENVOY_KEEPER_{}", flag.to_uppercase().replace('-', "_"));
        let as_flag = format!("--{flag}={junk}");
        assert_eq!(doctor(&variable, &[]), doctor("UNUSED", &[&as_flag]), "{variable}");
    }
}

#[test]
fn routes_fields_reasons_and_metrics_keep_their_names() {
    let lab = Lab::new();
    let keeper = lab.keeper().args("--merge-metrics").start();
    for route in ["/health", "/ready", "/live", "/status", "/metrics", "/stats/prometheus"] {
        assert_eq!(keeper.get(route).0, 200, "{route}");
    }
    let status = keeper.full_status();
    for field in STATUS_FIELDS.split(' ') {
        assert!(status.pointer(&format!("/{field}")).is_some(), "{field} is not in {status}");
    }
    let reasons = REASONS.split(' ').map(|reason| format!("health{{reason=\"{reason}\"}}"));
    for series in reasons.chain(SERIES.split_whitespace().map(String::from)) {
        assert!(keeper.metric(&series).is_some(), "{series} is gone");
    }
    assert!(keeper.get("/metrics").1.contains("envoy_keeper_info{version="));
}

#[test]
fn exit_codes_keep_their_meaning() {
    let lab = Lab::new();
    let nowhere = lab.at(1);
    let cases = [
        ("--version".into(), 0),
        ("run --no-such-flag".into(), 2),
        ("run".into(), 78),
        ("doctor".into(), 78),
        (format!("health --addr {nowhere}"), 2),
        (format!("status --addr {nowhere}"), 1),
        (format!("wait --addr {nowhere} --timeout 10ms"), 1),
        (format!("node release --old-token-file none --http-addr {nowhere}"), 1),
    ];
    for (line, expected) in cases {
        let mut command = Command::new(keeper::program());
        assert_eq!(outcome(command.env_clear().args(line.split(' '))).0, expected, "{line}");
    }
    let mut keeper = lab.keeper().args(format!("--grpc-addr {nowhere} --retry-attempts 1")).spawn();
    assert_eq!(keeper.process.exit_code(SOON), Some(69));
}
