//! Each limit of `docs/reference.md`, from both sides, with 128 MiB of memory.

use std::process::Command;
use std::time::{Duration, Instant};

use lab::host::Cgroup;
use lab::keeper::Launch;
use lab::process::{is_running, outcome};
use lab::*;

const MIB: usize = 1 << 20;
/// The promise is a second. This is a build without optimisation, on a machine that may be busy.
const QUICKLY: Duration = secs(10);
const JSON_LIMIT: &str = "more than 50,000 objects or 250,000 values, or nests more than 100 deep";
const HCL_LIMIT: &str = "more than 50,000 settings, or nests more than 64 deep";

/// An input, and the words of its refusal if it is past a limit.
type Case = (String, Option<&'static str>);

fn nest(open: &str, depth: usize, close: &str) -> String {
    format!("{}1{}", open.repeat(depth), close.repeat(depth))
}

fn list(item: &str, count: usize) -> String {
    format!("[{}]", vec![item; count].join(","))
}

/// JSON values on both sides of each limit, for a text that may be `size` long.
fn json_cases(size: usize, too_large: &'static str) -> Vec<Case> {
    let keys = |count| String::from_iter((0..count).map(|key: u32| format!("\"{key}\":0,")));
    vec![
        (format!("\"{}\"", "a".repeat(size - 4096)), None),
        (format!("\"{}\"", "a".repeat(size)), Some(too_large)),
        (list(r#"{"a":1}"#, 49_900), None),
        (list(r#"{"a":1}"#, 50_001), Some(JSON_LIMIT)),
        (format!("{{{}\"last\":0}}", keys(249_000)), None),
        (format!("{{{}\"last\":0}}", keys(250_001)), Some(JSON_LIMIT)),
        (nest("[", 90, "]"), None),
        (nest("[", 100_000, "]"), Some(JSON_LIMIT)),
    ]
}

/// Runs `command` on each case. One below the limits must print `is_read`.
fn try_each(cases: Vec<Case>, is_read: &str, command: impl Fn(&str) -> Command) {
    for (input, refusal) in cases {
        let mut command = command(&input);
        let start = Instant::now();
        let (status, (out, err)) = outcome(&mut command);
        let said = out + &err;
        let case = format!(
            "{} bytes of {:?}: exit {status}\n{said}",
            input.len(),
            &input[..40.min(input.len())]
        );
        assert!(said.contains(refusal.unwrap_or(is_read)), "{case}");
        assert_eq!(said.contains(is_read), refusal.is_none(), "{case}");
        assert!(refusal.is_none() || start.elapsed() < QUICKLY, "{:?} for {case}", start.elapsed());
    }
}

/// Only the keeper is under the cap. Envoy's need of memory is its own.
fn capped<'a>(lab: &'a Lab, group: &Cgroup, launch: Launch<'a>) -> Launch<'a> {
    let envoy =
        lab.script("envoy", &format!("{}; exec {} \"$@\"", group.leaving(), lab.envoy.display()));
    launch.option("ENVOY", envoy).through(&["sh", "-c", &group.entry()])
}

fn bootstrap_with(lab: &Lab, value: &str) -> String {
    let mut bootstrap = lab.bootstrap(FIRST);
    bootstrap["node"]["metadata"]["own"] = "@".into();
    bootstrap.to_string().replace("\"@\"", value)
}

const CONFIGURED: &str = "Consul configures this proxy";

#[test]
fn a_token_file() {
    let lab = Lab::new();
    let group = Cgroup::with_memory(128);
    lab.write_bootstrap("", |_| {});
    let cases = vec![
        (format!("#{}", "a".repeat(MIB - 4096)), None),
        (format!("#{}", "a".repeat(MIB)), Some("larger than 1 MiB")),
        ("a = 1\n".repeat(49_000), None),
        ("a = 1\n".repeat(50_001), Some(HCL_LIMIT)),
        (nest("a { ", 60, "}").replace('1', ""), None),
        (nest("a { ", 100_000, "}"), Some(HCL_LIMIT)),
        (format!("{} = {}", "a".repeat(MIB / 2), list("1", 40_000)), Some(HCL_LIMIT)),
    ];
    try_each(cases, CONFIGURED, |input| {
        lab.write("token", format!("consul {{ token = \"{FIRST}\" }}\n{input}"));
        capped(&lab, &group, lab.keeper()).command("doctor")
    });
}

#[test]
fn a_bootstrap_in_a_file_or_from_a_command() {
    let lab = Lab::new();
    let group = Cgroup::with_memory(128);
    let write = |input: &str| lab.write("bootstrap.json", bootstrap_with(&lab, input));
    try_each(json_cases(16 * MIB, "larger than 16 MiB"), CONFIGURED, |input| {
        write(input);
        capped(&lab, &group, lab.keeper()).command("doctor")
    });
    try_each(json_cases(16 * MIB, "more than 16 MiB")[..2].into(), CONFIGURED, |input| {
        write(input);
        let launch = lab.bare_keeper().option("BOOTSTRAP_COMMAND", "cat bootstrap.json");
        capped(&lab, &group, launch).command("doctor")
    });
}

#[test]
fn a_bootstrap_in_yaml() {
    const MARKS: Option<&str> = Some("YAML of more than 4 MiB or 300,000 punctuation marks");
    let lab = Lab::new();
    let group = Cgroup::with_memory(128);
    let doublings = (1..40).map(|n| format!("&a{n} [*a{}, *a{}],", n - 1, n - 1));
    let cases = vec![
        (format!("\"{}\"", "\\0".repeat(2 * MIB - 4096)), None),
        (format!("[{}]", list(&format!("{{a: {}}}", "a".repeat(76)), 49_000)), None),
        ("a".repeat(4 * MIB), MARKS),
        (list("a", 240_000), None),
        (list("a", MIB), MARKS),
        (format!("[&a0 x, {}]", String::from_iter(doublings)), MARKS),
        (nest("[", 200, "]"), Some(JSON_LIMIT)),
        (nest("[", 140_000, "]"), Some(JSON_LIMIT)),
    ];
    try_each(cases, CONFIGURED, |input| {
        lab.write("bootstrap.yaml", bootstrap_with(&lab, input));
        capped(&lab, &group, lab.keeper().args("--bootstrap bootstrap.yaml")).command("doctor")
    });
}

#[test]
fn a_wrong_file_on_the_bootstraps_path_costs_a_running_keeper_nothing() {
    let lab = Lab::new();
    let group = Cgroup::with_memory(128);
    let good = lab.bootstrap(FIRST).to_string();
    lab.write("bootstrap.yaml", &good);
    let keeper = capped(&lab, &group, lab.keeper().args("--bootstrap bootstrap.yaml")).start();
    let envoy = keeper.envoy();
    for wrong in ["- a: b\n".repeat(12 * MIB / 7), list("a", 6 * MIB)] {
        lab.write("bootstrap.yaml", wrong);
        keeper.await_condition("restart_pending", "YAML of more than");
        lab.write("bootstrap.yaml", &good);
        keeper.await_health(200, "ok");
    }
    assert!(is_running(envoy));
    assert_eq!(keeper.metric("own_crashes_total"), Some(0.0));
}

#[test]
fn a_whole_store_of_cas_inline_is_supervised() {
    let lab = Lab::new();
    let group = Cgroup::with_memory(128);
    let cas = pki::Ca::named("one").pem().repeat(2000);
    let tls = json!({"name": "tls", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext",
        "common_tls_context": {"validation_context": {"trusted_ca": {"inline_string": cas}}},
    }});
    lab.write_bootstrap(FIRST, |bootstrap| {
        bootstrap["static_resources"]["clusters"][0]["transport_socket"] = tls;
    });
    // The stand-in's port is plain.
    let launch = lab.keeper().args(format!("--grpc-addr http://{}", lab.xds.address));
    let _keeper = capped(&lab, &group, launch).start();
    lab.assert_updates_arrive();
}

#[test]
fn a_file_of_certificates() {
    let lab = Lab::new();
    let group = Cgroup::with_memory(128);
    // As in a system's bundle, most of the file describes the CAs. Without optimisation, 4 MiB of
    // nothing but CAs can take longer than a connection may.
    let ca = "# what this CA is\n".repeat(300) + &pki::Ca::named("one").pem();
    let count = 4 * MIB / ca.len();
    let cases = vec![(ca.repeat(count), None), (ca.repeat(count + 1), Some("larger than 4 MiB"))];
    // Only with the CAs does the keeper get as far as the stand-in's port.
    try_each(cases, "as the port is plain", |input| {
        lab.write("ca.pem", input);
        capped(&lab, &group, lab.keeper().args("--grpc-ca-file ca.pem")).command("doctor")
    });
}

#[test]
fn an_answer_of_consuls() {
    let lab = Lab::new();
    let group = Cgroup::with_memory(128);
    let file = lab.path("answer");
    let _consul = canned::Server::start(lab.at(8500), move |path| match path {
        "/v1/status/leader" => Some("leader".into()),
        _ => Some(std::fs::read_to_string(&file).unwrap().into()),
    });
    try_each(json_cases(16 * MIB, "larger than 16384 KiB"), CONFIGURED, |input| {
        let proxy = format!(r#"{{"Config": {{"own": {input}}}}}"#);
        lab.write(
            "answer",
            format!(
                "{{\"ID\": \"{PROXY_ID}\", \"Kind\": \"connect-proxy\", \"Proxy\": {proxy}}}\n"
            ),
        );
        let line = format!(
            "--proxy-id {PROXY_ID} --http-addr {} --grpc-addr {}",
            lab.at(8500),
            lab.xds.address
        );
        capped(&lab, &group, lab.bare_keeper().args(line).env("CONSUL_HTTP_TOKEN", FIRST))
            .command("doctor")
    });
}

#[test]
fn a_file_in_consuls_data_folder_and_a_bootstrap_in_nomads() {
    let lab = Lab::new();
    let group = Cgroup::with_memory(128);
    let status = || {
        let mut command = Command::new("sh");
        command
            .env_clear()
            .current_dir(lab.path(""))
            .args(["-c", &group.entry()])
            .arg(keeper::program());
        command.args([
            "node",
            "status",
            "--consul-data-dir",
            "consul",
            "--nomad-data-dir",
            "nomad",
        ]);
        command.args(["--http-addr", &lab.at(1).to_string()]);
        command
    };
    try_each(json_cases(4 * MIB, "larger than 4 MiB"), "the-proxy", |input| {
        let service = format!(
            r#"{{"ID": "a", "Service": "the-proxy", "Kind": "mesh-gateway", "Own": {input}}}"#
        );
        lab.write("consul/services/a", format!(r#"{{"Token": "", "Service": {service}}}"#));
        status()
    });
    // Without Consul's folder, the bootstraps show which proxies there are.
    std::fs::remove_dir_all(lab.path("consul")).unwrap();
    try_each(json_cases(16 * MIB, "larger than 16 MiB"), "no keeper", |input| {
        lab.write("nomad/alloc/a/task/secrets/envoy_bootstrap.json", bootstrap_with(&lab, input));
        status()
    });
}

#[test]
fn the_settings_of_an_agent() {
    const IN_ALL: Option<&str> = Some("past 4 MiB or 100,000 settings in all");
    let lab = Lab::new();
    let group = Cgroup::with_memory(128);
    // The command knows an agent by its arguments, so a shell can stand in for one.
    process::sh(&format!("cp /bin/sh {0}/nomad; mkfifo {0}/started", lab.arg("")));
    lab.write("agent", "echo > started; sleep 600");
    let files = "-config more.hcl -config more.hcl -config nomad.hcl";
    let script = format!("./nomad agent -client {files} & read -r _ < started; {}", group.entry());
    let cases = vec![
        (format!("a = \"{}\"", "a".repeat(MIB)), None),
        (format!("a = \"{}\"", "a".repeat(2 * MIB)), IN_ALL),
        (format!("a = \"{}\"", "a".repeat(4 * MIB)), Some("larger than 4 MiB")),
        (format!("a = \"{}\"\n", "a".repeat(32)).repeat(33_000), None),
        ("a = 1\n".repeat(49_000), IN_ALL),
        ("a = 1\n".repeat(51_000), Some(HCL_LIMIT)),
    ];
    try_each(cases, &format!("Nomad runs on {}", keeper::fingerprint(FIRST)), |input| {
        lab.write("more.hcl", input);
        lab.write("nomad.hcl", format!("consul {{ token = \"{FIRST}\" }}\n{input}"));
        let mut command = Command::new("unshare");
        command.env_clear().env("PATH", "/usr/bin:/bin").current_dir(lab.path(""));
        command.args(["--pid", "--fork", "--mount-proc", "--net", "sh", "-c", &script]);
        command.arg(keeper::program()).args(["node", "doctor"]);
        command
    });
}
