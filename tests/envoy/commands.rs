use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::time::Instant;

use lab::process::{Process, outcome};
use lab::*;

fn command(lab: &Lab, line: &str) -> Command {
    let mut command = Command::new(keeper::program());
    command.args(line.split(' ')).env_clear().env("ENVOY_KEEPER_LISTEN", lab.at(20400).to_string());
    command
}

fn ask(lab: &Lab, line: &str) -> (i32, String) {
    let (status, (out, err)) = outcome(&mut command(lab, line));
    (status, out + &err)
}

#[track_caller]
fn assert_says((status, text): (i32, String), expected: i32, phrases: &[&str]) {
    assert_eq!(status, expected, "{text}");
    phrases
        .iter()
        .for_each(|phrase| assert!(text.contains(phrase), "{phrase:?} is not in:\n{text}"));
}

#[test]
fn wait_health_and_status_follow_the_keeper() {
    let lab = Lab::new();
    assert_says(ask(&lab, "health"), 2, &["no answer"]);
    assert_says(ask(&lab, "status"), 1, &["no answer"]);
    let mut waiting = Process::start(&mut command(&lab, "wait"), &lab.path("wait.log"));
    lab.set_layout(None);
    let keeper = lab.keeper().args("--recheck-interval 100ms").spawn();
    keeper.await_health(503, "starting");
    assert_says(
        ask(&lab, "wait --timeout 300ms"),
        1,
        &["not ready after 300ms", "starting", PROXY_ID],
    );
    assert!(waiting.exited().is_none());
    lab.set_layout(Some(lab.layout));
    assert_eq!(waiting.exit_code(SOON), Some(0));

    assert_says(ask(&lab, "health"), 0, &["passing ok"]);
    lab.write("token", "wrong");
    keeper.await_health(200, "candidate_rejected");
    assert_says(
        ask(&lab, &format!("health --addr {}", lab.at(20400))),
        0,
        &["warning candidate_rejected"],
    );
    lab.xds.revoke(FIRST);
    keeper.await_health(503, "acl_not_found");
    assert_says(ask(&lab, "health"), 2, &["critical acl_not_found"]);

    let _long = traffic::Connection::established(lab.layout.tcp);
    // On a busy machine the count can be late, and is then left out.
    let (status, screen) = await_some("connections are counted", SOON, || {
        Some(ask(&lab, "status")).filter(|(_, screen)| !screen.contains("connections: ?"))
    });
    assert!(screen.lines().count() <= 24, "{screen}");
    let token = format!("the bootstrap: {}, seen for", keeper::fingerprint(FIRST));
    let phrases = [
        "valid token is supplied",
        &token,
        "refused",
        "code 16: unauthenticated",
        "connections: 1",
        "--http-addr",
        "Events",
    ];
    assert_says((status, screen), 0, &phrases);
    let report: Value = serde_json::from_str(&ask(&lab, "status --json").1).unwrap();
    assert_eq!((&report["reason"], &report["ready"]), (&json!("acl_not_found"), &json!(true)));
}

#[test]
fn nomads_port_places_the_keeper_and_lets_wait_find_it() {
    let lab = Lab::new();
    let port = TcpListener::bind("0.0.0.0:0").unwrap().local_addr().unwrap().port();
    let launch = lab.keeper().option("LISTEN", "").env("NOMAD_TASK_NAME", "connect-proxy-my-web");
    let _keeper = launch.env("NOMAD_PORT_keeper", 1).env("NOMAD_PORT_keeper_my_web", port).spawn();
    let mut wait = command(&lab, "wait --timeout 20s");
    assert_eq!(outcome(wait.env_clear().env("NOMAD_PORT_keeper_my_web", port.to_string())).0, 0);
}

#[test]
fn run_reports_all_faults_together_and_starts_nothing() {
    let lab = Lab::new();
    lab.write("bootstrap.json", "admin:\n  address: {}\n");
    lab.write("ca.pem", "not a certificate");
    let flags = format!(
        "--envoy /absent --jwt-file jwt --grpc-addr ftp://x --ca-file ca.pem --listen {}",
        lab.layout.app
    );
    let (status, (_, log)) = outcome(&mut lab.keeper().args(flags).command("run"));
    assert_says(
        (status, log),
        78,
        &["--envoy", "--auth-method", "--grpc-addr", "--ca-file", "--listen", "is not JSON"],
    );
    assert!(lab.xds.streams().is_empty());
    assert_says(ask(&lab, "run --recheck-interval soon"), 2, &["--recheck-interval", "250ms"]);
    assert_says(ask(&lab, "--help"), 0, &["Examples:"]);
}

#[test]
fn a_flag_beats_its_variable_which_beats_consuls() {
    let lab = Lab::new();
    for name in ["flag", "own", "consuls"] {
        lab.write(name, name);
        lab.xds.grant(name);
    }
    let launch = || lab.keeper().env("CONSUL_HTTP_TOKEN_FILE", "consuls").option("ROTATION", "");
    launch().option("TOKEN_FILE", "").start().await_token("consuls");
    launch().option("TOKEN_FILE", "absent, own,").spawn().await_token("own");
    launch().option("TOKEN_FILE", "own").args("--token-file flag").start().await_token("flag");
}

#[test]
fn spaces_and_line_ends_around_a_variable_do_not_count() {
    let lab = Lab::new();
    let launch = lab.keeper().option("BOOTSTRAP", " bootstrap.json\r");
    let keeper = launch.option("ROTATION", "in-place ").option("RETRY_ATTEMPTS", "9\r").start();
    assert_eq!(keeper.status()["rotation"], "in-place");
    let (status, (report, _)) = outcome(command(&lab, "status").env("ENVOY_KEEPER_JSON", "1\r"));
    assert_says((status, report), 0, &["\"reason\": \"ok\""]);
    let (status, (_, error)) = outcome(&mut lab.keeper().option("ROTATION", "x").command("run"));
    assert_says((status, error), 2, &["--rotation", "hot-restart"]);
}

#[test]
fn the_json_log_has_one_object_for_each_of_the_keepers_lines() {
    let lab = Lab::new();
    let keeper = lab.keeper().args("--log-format json").envoy_args("-l off").start();
    keeper.await_log("health is passing ok");
    let lines: Vec<Value> =
        keeper.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines
            .iter()
            .any(|line| line["level"] == "INFO" && line["message"] == "Envoy #1 is serving")
    );
}

#[test]
fn doctor_gives_a_line_each_and_fails_only_for_what_run_needs() {
    let lab = Lab::new();
    lab.write("token", "wrong");
    let lines = [
        "ok   envoy        version 1.40.2",
        "ok   hot restart",
        "ok   bootstrap",
        "ok   xds",
        "ok   listen",
        "warn token",
        "ACL not found",
        "ok   token",
        "warn http",
        "--http-addr",
    ];
    assert_says(lab.keeper().doctor(), 0, &lines);
    assert_eq!(lab.admin("/ready"), None);

    lab.xds.revoke(FIRST);
    let broken = lab.keeper().args(format!("--envoy /absent --listen {}", lab.layout.app));
    assert_says(broken.doctor(), 78, &["FAIL envoy", "FAIL xds", "FAIL listen"]);
    lab.write_bootstrap(FIRST, |bootstrap| bootstrap["no_such_field"] = 1.into());
    assert_says(lab.keeper().doctor(), 78, &["FAIL bootstrap", "no_such_field"]);
}

#[test]
fn routes_only_read_and_slow_clients_keep_no_check_waiting() {
    let lab = Lab::new();
    let keeper = lab.keeper().start();
    let status = |method: &str, path| {
        let url = format!("http://{}{path}", lab.at(20400));
        traffic::client().request(method.parse().unwrap(), url).send().unwrap().status().as_u16()
    };
    let seen = [
        status("HEAD", "/health"),
        status("GET", "/live?x=1"),
        status("POST", "/health"),
        status("GET", "/"),
    ];
    assert_eq!(seen, [200, 200, 405, 404]);

    let mut idle: Vec<_> = (0..400).map(|_| TcpStream::connect(lab.at(20400)).unwrap()).collect();
    idle.iter_mut().step_by(2).for_each(|slow| drop(slow.write_all(b"GET /health HTTP/1.1\r\nho")));
    let start = Instant::now();
    assert!(keeper.has_health(200, "ok"));
    assert!(start.elapsed() < secs(3), "it did not have to wait for them to be dropped");
    assert!(process::descriptors(keeper.pid()) < 200);
    soon("they are dropped", || process::descriptors(keeper.pid()) < 40);
}

#[test]
fn metrics_follow_what_happens() {
    let lab = Lab::new();
    let keeper = lab
        .keeper()
        .args("--recheck-interval 100ms --retry-backoff 1m --retry-max-backoff 1m")
        .start();
    let old = keeper.envoy();
    assert_eq!(keeper.metric("health{reason=\"ok\"}"), Some(1.0));
    lab.write("token", "wrong");
    keeper.await_health(200, "candidate_rejected");
    lab.supply("second");
    keeper.await_successor(old);
    keeper.await_one_generation();
    lab.xds.revoke(FIRST);
    lab.xds.revoke("second");
    soon("both are refused", || keeper.metric("stream_endings_total{code=\"16\"}") == Some(2.0));
    for (series, value) in [
        ("health{reason=\"ok\"}", 0.0),
        ("health{reason=\"acl_not_found\"}", 2.0),
        ("ready", 1.0),
        ("rotations_total{source=\"token_file\",outcome=\"refused\"}", 1.0),
        ("rotations_total{source=\"token_file\",outcome=\"succeeded\"}", 1.0),
        ("rotation_duration_seconds_count", 1.0),
        ("restarts_total{outcome=\"succeeded\"}", 1.0),
        ("generations{state=\"serving\"}", 1.0),
    ] {
        assert_eq!(keeper.metric(series), Some(value), "{series}");
    }
}

#[test]
fn systemd_hears_of_readiness_status_and_the_stop() {
    let lab = Lab::new();
    let socket = UnixDatagram::bind(lab.path("notify")).unwrap();
    socket.set_read_timeout(Some(SOON)).unwrap();
    let hear_until = |wanted: &str| {
        let (start, mut heard, mut buffer) = (Instant::now(), String::new(), [0; 2048]);
        while !heard.contains(wanted) {
            assert!(start.elapsed() < SOON, "no {wanted} in {heard}");
            let length = socket.recv(&mut buffer).unwrap();
            heard += std::str::from_utf8(&buffer[..length]).unwrap();
        }
        heard
    };
    lab.set_layout(None);
    let keeper = lab.keeper().env("NOTIFY_SOCKET", lab.arg("notify")).spawn();
    assert!(!hear_until("Consul to configure").contains("READY=1"));
    lab.set_layout(Some(lab.layout));
    assert!(hear_until("READY=1").contains("STATUS=passing ok"));
    keeper.signal(Signal::SIGTERM);
    hear_until("STOPPING=1");
}

#[test]
fn the_short_help_has_at_most_16_options_and_the_long_help_has_all_in_groups() {
    let lab = Lab::new();
    let [short, long] = ["run -h", "run --help"].map(|line| ask(&lab, line).1);
    let options = |help: &str| -> Vec<String> {
        let headings =
            help.lines().filter(|line| line.starts_with("      --") || line.starts_with("  -"));
        headings.map(|line| line.split_whitespace().next().unwrap().to_owned()).collect()
    };
    assert!(options(&short).len() <= 16 && short.contains("--help"), "{short}");
    for needed in ["--bootstrap", "--sidecar-for", "--token-file", "--listen"] {
        assert!(options(&short).contains(&needed.into()), "{short}");
    }
    assert!(options(&long).len() > 42, "{long}");
    for group in ["Bootstrap", "Tokens", "Consul", "The xDS stream", "Envoy", "Health"] {
        assert!(long.contains(&format!("\n{group}:\n")), "{long}");
    }
}

#[test]
fn an_envoy_that_is_too_old_is_refused_with_the_oldest_version_named() {
    let lab = Lab::new();
    // Envoy 1.25 refuses a bootstrap with the field `retry_policy`, which came with 1.26.
    let envoy = |version: &str, refuses: &str| {
        let script = format!(
            "[ $1 != --version ] || exec echo 'envoy  version: 0a/{version}/Clean/RELEASE/BoringSSL'\n\
             [ $1 != -c ] || ! grep -q {refuses} $2 || exit 1\n\
             exec {} \"$@\"",
            lab.envoy.display()
        );
        lab.keeper().option("ENVOY", lab.script(version, &script)).args(crate::BRISK)
    };
    let refusal = "Envoy 1.25.11 is too old: the keeper needs Envoy 1.26 or newer";
    assert_says(envoy("1.25.11", "retry_policy").doctor(), 78, &["FAIL envoy", refusal]);
    let (status, (_, log)) = outcome(&mut envoy("1.25.11", "retry_policy").command("run"));
    assert_says((status, log), 78, &[refusal]);

    let (status, (_, log)) = outcome(&mut envoy("1.26.0", "node").command("run"));
    assert!(status == 1 && !log.contains("too old"), "another fault is not blamed on age: {log}");
    assert_says(envoy("1.26.0", "nothing_at_all").doctor(), 0, &["ok   envoy"]);
    let _keeper = envoy("1.26.0", "nothing_at_all").start();
    lab.assert_updates_arrive();
}

#[test]
fn a_bootstrap_that_the_keepers_own_flag_names_is_never_left_to_bare_envoy() {
    let lab = Lab::new();
    lab.write_bootstrap(FIRST, |bootstrap| bootstrap["dynamic_resources"] = json!({}));
    let mut keeper = lab.keeper().spawn();
    assert_eq!(keeper.process.exit_code(SOON), Some(78));
    assert!(keeper.log().contains("ads_config"));
}

#[test]
fn the_status_decides_where_a_later_keeper_gives_a_name_that_the_command_does_not_know() {
    let lab = Lab::new();
    let mut later = lab.keeper().start().full_status();
    later["reason"] = "newer".into();
    for name in
        ["/rotation", "/stream/state", "/registration/state", "/generations/0/state", "/gateway"]
    {
        *later.pointer_mut(name).unwrap() = "newer".into();
    }
    for (port, status, exits) in [(9001, "warning", [0, 0]), (9002, "critical", [2, 1])] {
        later["status"] = status.into();
        let answer = later.clone();
        let _server = canned::Server::start(lab.at(port), move |_| Some(answer.clone()));
        let ask = |line: &str| ask(&lab, &format!("{line} --addr {}", lab.at(port)));
        assert_says(ask("health"), exits[0], &[&format!("{status} newer")]);
        assert_eq!(ask("wait --timeout 10ms").0, exits[1]);
        assert_says(ask("status"), 0, &[status, PROXY_ID]);
    }
}
