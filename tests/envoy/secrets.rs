use std::fs;

use lab::process::{proc_file, sh};
use lab::xds::Status;
use lab::*;

const MARK: &str = "marker";

#[test]
fn no_token_shows_in_logs_arguments_routes_or_files_even_at_trace_level() {
    for rotation in ["auto", "hot-restart", "in-place"] {
        let lab = Lab::new();
        lab.write("tmp/empty", "");
        let launch =
            || lab.keeper().env("CONSUL_HTTP_TOKEN", "env-marker").env("TMPDIR", lab.arg("tmp"));
        let keeper = (launch().env("NOMAD_TOKEN_keeper", "jwt-marker").envoy_args("-l trace"))
            .args(format!("--log-level trace --rotation {rotation} --recheck-interval 100ms --retry-max-backoff 200ms"))
            .start();
        lab.write("token", "refused-marker");
        keeper.await_health(200, "candidate_rejected");
        lab.write("token", "{\"SecretID\": cut-marker}");
        keeper.await_log("not valid HCL or JSON");
        lab.supply("second-marker");
        keeper.await_token("second-marker");
        lab.write_bootstrap(FIRST, |bootstrap| bootstrap["unknown_field"] = true.into());
        keeper.await_condition("restart_pending", "unknown_field");
        lab.xds.edit(|mesh| mesh.fault = Some(Status::internal("cannot resolve second-marker")));
        keeper.await_condition("consul_unreachable", "cannot resolve [redacted]");

        let mut shown = vec![keeper.log(), launch().doctor().1, proc_file(keeper.pid(), "cmdline")];
        shown.extend(
            ["/health", "/ready", "/live", "/status", "/metrics"].map(|route| keeper.get(route).1),
        );
        shown.extend(["cmdline", "environ"].map(|name| proc_file(keeper.envoy(), name)));
        shown.push(lab.admin("/config_dump").unwrap());
        for text in shown {
            assert!(!text.is_empty());
            assert_eq!(text.lines().find(|line| line.contains(MARK)), None);
        }
        assert!(keeper.log().contains("][trace]["), "Envoy's own output passes through");
        assert_eq!(
            sh(&format!("cd {}; grep -rl {MARK} . | sort", lab.arg(""))),
            "./bootstrap.json\n./token"
        );
        assert_eq!(fs::read_dir(lab.path("tmp")).unwrap().count(), 1);
    }
}

#[test]
fn a_first_bootstrap_that_envoy_refuses_does_not_spill_its_token() {
    let lab = Lab::new();
    lab.write_bootstrap(FIRST, |bootstrap| bootstrap["stats_flush_interval"] = "0s".into());
    let mut keeper = lab.keeper().args("--retry-backoff 10ms").spawn();
    assert_eq!(keeper.process.exit_code(SOON), Some(1));
    assert!(keeper.log().contains(&keeper::fingerprint(FIRST)) && !keeper.log().contains(MARK));
}

#[test]
fn a_token_that_is_given_in_place_of_its_file_is_not_shown() {
    const SECRET: &str = "6a0d4e1b-1111-2222-3333-444455556666";
    let lab = Lab::new();
    let launch = || lab.keeper().option("TOKEN_FILE", SECRET);
    let (_, doctor) = launch().doctor();
    let keeper = launch().start();
    for said in [doctor, keeper.log(), keeper.full_status().to_string()] {
        assert!(said.contains("does not exist") && !said.contains(SECRET), "{said}");
    }
}

#[test]
fn no_run_of_envoys_program_inherits_a_token_and_its_own_log_file_has_none() {
    let lab = Lab::new();
    let record = format!("echo \"$*\" >>runs; env >>runs; exec {} \"$@\"", lab.envoy.display());
    lab.supply("file-marker");
    let envoy = lab.script("envoy", &record);
    let variables = |launch: keeper::Launch<'_>| {
        let launch =
            launch.option("ENVOY", &envoy).env("CONSUL_HTTP_TOKEN", "env-marker-of-some-length");
        let launch = launch
            .env("OF_ANOTHER_NAME", "Bearer env-marker-of-some-length")
            .env("HARMLESS", "kept");
        launch.envoy_args("-l debug --log-path envoy.log").command("run")
    };
    let mut doctor = lab
        .keeper()
        .option("ENVOY", &envoy)
        .env("CONSUL_HTTP_TOKEN", "env-marker-of-some-length")
        .env("COPY", "file-marker")
        .env("OF_THE_BOOTSTRAP", FIRST)
        .command("doctor");
    process::outcome(&mut doctor);
    process::outcome(variables(lab.keeper()).env("COPY", "file-marker").arg("--version"));
    let _process = process::Process::start(
        variables(lab.keeper()).env("COPY", FIRST),
        &lab.path("keeper.log"),
    );
    let keeper = keeper::Routes(lab.at(20400));
    let old = keeper.envoy();
    lab.write_bootstrap(FIRST, |bootstrap| bootstrap["node"]["cluster"] = "renamed".into());
    keeper.await_successor(old);
    assert!(lab.admin("/config_dump").unwrap().contains(&keeper::fingerprint("file-marker")));

    let [runs, log] = ["runs", "envoy.log"].map(|name| fs::read_to_string(lab.path(name)).unwrap());
    assert!(
        ["--version", "validate", "epoch 1", "HARMLESS=kept"]
            .iter()
            .all(|part| runs.contains(part))
    );
    assert!(log.contains("x-consul-token"));
    assert_eq!(runs.lines().chain(log.lines()).find(|line| line.contains(MARK)), None);
}

#[test]
fn the_log_at_trace_level_follows_a_token_from_its_file_to_consuls_answer() {
    let lab = Lab::new();
    let keeper = lab.keeper().args("--log-level trace").start();
    for (token, is_valid) in [("refused-marker", false), ("second-marker", true)] {
        if is_valid {
            lab.xds.grant(token);
        }
        lab.write("token", token);
        let consul = lab.xds.address.to_string();
        let answer = if is_valid { "accepts" } else { "ACL not found" };
        let steps =
            [vec![lab.arg("token")], vec!["ProbeToken".into()], vec![consul, answer.into()]];
        soon("the log has each step in its order", || {
            let log = keeper.log();
            let mut lines = log.lines().filter(|line| line.contains(&keeper::fingerprint(token)));
            steps.iter().all(|words| lines.any(|line| words.iter().all(|word| line.contains(word))))
        });
    }
    assert!(!keeper.log().contains(MARK));
}
