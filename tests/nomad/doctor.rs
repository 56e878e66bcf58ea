//! `node doctor`: each remedy that it gives is carried out, and must work.

use std::fs;
use std::process::Command;

use lab::nomad::{Cluster, Watch, await_output};
use lab::process::Process;
use lab::*;

use crate::MANUAL;
use crate::node::{self, run, unchanged_job};

/// Waits until every line of the doctor's is `ok`, and returns the lines.
#[track_caller]
fn await_fit(cluster: &Cluster) -> String {
    cluster.await_node("doctor", |status, said| {
        status == 0 && said.lines().all(|line| line.starts_with("ok "))
    })
}

#[track_caller]
fn await_failure(cluster: &Cluster, line: &str, words: &[&str]) {
    let says =
        |line: &str| line.starts_with("FAIL") && words.iter().all(|word| line.contains(word));
    cluster.await_node(line, |status, said| status == 78 && said.lines().any(says));
}

/// Starts a bare Envoy as a container would: its bootstrap is in a mount that only that Envoy sees.
fn start_in_container(cluster: &Cluster, task: &str, bootstrap_path: &str) -> Process {
    let folder = cluster.path(task);
    fs::create_dir(&folder).unwrap();
    let script = r#"mount -t tmpfs none "$0" && cd "$0" &&
        echo '{"static_resources": {}}' >static.json && exec "$@""#;
    let mut command = cluster.sandbox.command("unshare");
    command.args(["--mount", "sh", "-c", script]).arg(folder).arg(tool(ENVOYS[1]));
    command.args(["-c", bootstrap_path, "--concurrency", "1", "--disable-hot-restart"]);
    command.env("NOMAD_ALLOC_ID", "0e0e0e0e-0").env("NOMAD_TASK_NAME", task);
    Process::start(&mut command, &cluster.path(&format!("{task}.log")))
}

/// Only a sidecar fails the node, since the swap of the image leaves any other Envoy alone.
#[track_caller]
fn assert_names_the_envoys_that_the_keeper_could_not_run(cluster: &Cluster) {
    let absolute = cluster.path("connect-proxy-db/static.json");
    let cases = [
        ("edge", "static.json", "warn", 0),
        ("connect-proxy-db", absolute.to_str().unwrap(), "FAIL", 78),
    ];
    for (task, path, result, expected) in cases {
        let mut envoy = start_in_container(cluster, task, path);
        let name = format!("could not run the Envoy of {task} in 0e0e0e0e");
        let says = |line: &str| {
            line.starts_with(result) && line.contains(&name) && line.contains("ads_config")
        };
        cluster.await_node("doctor", |status, said| status == expected && said.lines().any(says));
        process::signal(process::children(envoy.pid())[0], Signal::SIGKILL);
        envoy.exit_code(SOON);
    }
}

/// Replaces the job's allocation with one of `job`.
pub fn replace(cluster: &Cluster, job: &str) {
    process::run(cluster.nomad().args(["job", "stop", "-detach", "-purge", "web"]));
    within(secs(60), "the allocation is gone", || {
        !cluster.consul.get("agent/services").to_string().contains("_nomad-task-")
            && cluster.get("/v1/job/web/allocations") == json!([])
    });
    run(cluster, job);
}

#[test]
fn it_names_each_thing_that_would_spoil_a_rotation_and_passes_once_that_is_mended() {
    let mut cluster = Cluster::durable();
    run(&cluster, &node::with_plain_service(&crate::job(&cluster, &crate::bare_envoy(), ""), ""));
    await_failure(&cluster, "doctor", &["the proxy of web in", "no keeper", "nomad alloc stop"]);
    cluster.await_node("doctor", |_, said| said.contains("warn watch"));
    let watch = cluster.watch();
    let command = "envoy-keeper node doctor";
    cluster.await_node("doctor", |_, said| sample::matches(MANUAL, command, said));
    replace(&cluster, &unchanged_job(&cluster, "", ""));
    let before = cluster.consul.saved();
    await_fit(&cluster);
    let report: Value = serde_json::from_str(&cluster.node("doctor --json").1).unwrap();
    assert_eq!((&report["ok"], &report["findings"][0]["result"]), (&json!(true), &json!("ok")));
    assert!(
        report.to_string().contains("version 1.11.2") && report.to_string().contains("environment")
    );
    assert_eq!(cluster.consul.saved(), before, "it changes nothing");

    assert_names_the_envoys_that_the_keeper_could_not_run(&cluster);

    let (api, file) = (cluster.consul.clone(), cluster.path("weak.token"));
    fs::write(&file, api.token_with(r#"agent_prefix "" { policy = "read" }"#)).unwrap();
    await_failure(&cluster, &format!("doctor --token-file {}", file.display()), &["service:read"]);
    await_failure(&cluster, "doctor --token-file /absent", &["--token-file /absent"]);
    await_failure(&cluster, "doctor --consul-data-dir /usr", &["--consul-data-dir"]);
    await_failure(&cluster, "doctor --nomad-alloc-dir /usr", &["--nomad-alloc-dir"]);
    api.set_maintenance(&cluster.service_id(), true);
    await_failure(&cluster, "doctor", &["web in", "maintenance"]);
    api.set_maintenance(&cluster.service_id(), false);
    api.register(&cluster.token, json!({"Name": "by-hand"}));
    await_failure(&cluster, "doctor", &["by-hand", "a token of its own"]);
    api.register(&api.token(), json!({"Name": "by-hand"}));
    cluster.consul.configure(&json!({"acl": {"tokens": {"default": cluster.token}}}));
    cluster.consul.restart();
    await_failure(&cluster, "doctor", &["Consul", "3.json", "a token of its own"]);
    cluster.consul.configure(&json!({}));
    cluster.consul.restart();
    await_fit(&cluster);

    watch.end(Signal::SIGTERM);

    // A token in the configuration wins, so a rotation of the environment's would change nothing.
    cluster.hcl = format!("consul {{ token = {:?} }}", cluster.token);
    cluster.restart_client();
    await_failure(&cluster, "doctor", &["ignores its CONSUL_HTTP_TOKEN", "plugins.hcl", "remove"]);
    cluster.hcl.clear();

    let reads = ["agent", "node", "service"]
        .map(|kind| format!(r#"{kind}_prefix "" {{ policy = "read" }}"#));
    cluster.token = api.token_with(&reads.join("\n"));
    cluster.restart_client();
    await_failure(
        &cluster,
        "doctor",
        &["may not register plain, web, web-sidecar-proxy", "service:write"],
    );
    let path = format!("acl/token/{}", api.accessor_id(&cluster.token));
    api.put(&path, json!({"Policies": [{"Name": "mesh"}]}));
    let is_writable = |said: &str| said.contains("Nomad's token may register its services");
    cluster.await_node("doctor", |_, said| is_writable(said));

    // The services are still on the first token, for which the doctor advises `node watch`.
    cluster.write_token_file();
    cluster.stop_client();
    await_failure(&cluster, "doctor", &["no client", "start it"]);
    let watch = cluster.watch();
    soon("the services are marked", || watch.process.log().contains("asked Nomad"));
    cluster.start_client();
    await_fit(&cluster);
    assert_log_is_the_manuals(&watch);
}

/// Depending on when Nomad syncs, the log can have a line twice, or lines between those of the sample.
#[track_caller]
fn assert_log_is_the_manuals(watch: &Watch) {
    within(secs(60), "the log has the end", || {
        watch.process.log().contains("nothing is registered")
    });
    let (log, mut kinds) = (
        watch.process.log(),
        vec!["no Nomad client runs\n", "asked", "runs on", "nothing is registered"],
    );
    let is_first_of_its_kind =
        |line: &&str| kinds.extract_if(.., |kind| line.contains(*kind)).count() > 0;
    let lines: String = log.split_inclusive('\n').filter(is_first_of_its_kind).collect();
    sample::assert_matches(MANUAL, "envoy-keeper node watch", &lines);
}

#[test]
fn after_an_upgrade_to_nomad_1_11_3_everything_names_the_agent_token_file() {
    const FLAG: &str = "--agent-token-file";
    let upgraded = tool("nomad-1.11.3");
    let mut cluster = Cluster::durable();
    run(&cluster, &unchanged_job(&cluster, "", ""));
    // As `nomad alloc exec` would run them.
    let in_task = |cluster: &Cluster, line: &str| {
        let (folder, task) = (cluster.allocation_dir(), "connect-proxy-web");
        let mut command: Command = cluster.sandbox.command(keeper::program());
        command.env("NOMAD_ALLOC_DIR", folder.join("alloc")).env("NOMAD_TASK_NAME", task);
        command.env("NOMAD_SECRETS_DIR", folder.join(task).join("secrets"));
        process::outcome(command.env("ENVOY_KEEPER_ENVOY", tool(ENVOYS[1])).arg(line)).1.0
    };
    for said in [in_task(&cluster, "status"), in_task(&cluster, "doctor")] {
        let has_advice = said.contains("--http-addr") || said.contains(FLAG);
        assert!(said.contains("_nomad-task-") && !has_advice, "{said}");
    }

    cluster.program = upgraded;
    nomad::let_anyone_read_proxies(&cluster.consul);
    let _watch = cluster.watch();
    let old = cluster.rotate_agent_token();
    let (status, said) = node::release(&cluster, &old, "90s");
    assert!(status == 1 && said.contains(FLAG) && !said.contains("restart Nomad"), "{said}");
    await_failure(&cluster, "doctor", &["the proxy of web in", FLAG]);
    cluster.await_node("status", |_, said| said.contains(FLAG));
    for line in ["status", "doctor"] {
        await_output(line, || (0, in_task(&cluster, line)), |_, said| said.contains(FLAG));
    }

    // Nomad now makes a bootstrap with no token, which has to be allowed to read the proxy.
    cluster.consul.set_anonymous_rules("");
    await_failure(&cluster, "doctor", &["sidecars", "service:read on web-sidecar-proxy"]);
    nomad::let_anyone_read_proxies(&cluster.consul);
    let options = format!("{FLAG} {}", cluster.token_file().display());
    replace(&cluster, &unchanged_job(&cluster, &options, ""));
    await_fit(&cluster);
    let (status, said) = node::release(&cluster, &old, "60s");
    assert_eq!(status, 0, "{said}");
    cluster.consul.revoke(&old);
    cluster.assert_updates_arrive();
}
