//! `node doctor`: each remedy that it gives is carried out, and must work.

use std::fs;
use std::process::Command;

use lab::nomad::Cluster;
use lab::*;

use crate::node::{self, run, unchanged_job};

#[track_caller]
fn assert_fit(cluster: &Cluster) {
    let (status, said) = cluster.node("doctor");
    assert!(status == 0 && said.lines().all(|line| line.starts_with("ok ")), "{said}");
}

#[track_caller]
fn assert_fails(cluster: &Cluster, line: &str, words: &[&str]) {
    let (status, said) = cluster.node(line);
    let says = |line: &str| line.starts_with("FAIL") && words.iter().all(|it| line.contains(it));
    assert!(status == 78 && said.lines().any(says), "{words:?}: {said}");
}

/// Replaces the job's allocation with one of `job`.
fn replace(cluster: &Cluster, job: &str) {
    process::run(cluster.nomad().args(["job", "stop", "-detach", "-purge", "web"]));
    within(secs(60), "the allocation is gone", || {
        cluster.consul.get("agent/services") == json!({})
            && cluster.get("/v1/job/web/allocations") == json!([])
    });
    run(cluster, job);
}

#[test]
fn it_names_each_thing_that_would_spoil_a_rotation_and_passes_once_that_is_mended() {
    let mut cluster = Cluster::durable();
    run(&cluster, &node::with_plain_service(&crate::job(&cluster, &crate::bare_envoy(), ""), ""));
    assert_fails(&cluster, "doctor", &["the proxy of web in", "no keeper", "nomad alloc stop"]);
    replace(&cluster, &unchanged_job(&cluster, "", ""));
    let before = cluster.consul.saved();
    assert_fit(&cluster);
    let report: Value = serde_json::from_str(&cluster.node("doctor --json").1).unwrap();
    assert_eq!((&report["ok"], &report["findings"][0]["result"]), (&json!(true), &json!("ok")));
    assert!(
        report.to_string().contains("version 1.11.2") && report.to_string().contains("environment")
    );
    assert_eq!(cluster.consul.saved(), before, "it changes nothing");

    let (api, file) = (cluster.consul.clone(), cluster.path("weak.token"));
    fs::write(&file, api.token_with(r#"agent_prefix "" { policy = "read" }"#)).unwrap();
    assert_fails(&cluster, &format!("doctor --token-file {}", file.display()), &["service:read"]);
    assert_fails(&cluster, "doctor --token-file /absent", &["--token-file /absent"]);
    assert_fails(&cluster, "doctor --consul-data-dir /usr", &["--consul-data-dir"]);
    assert_fails(&cluster, "doctor --nomad-alloc-dir /usr", &["--nomad-alloc-dir"]);
    api.set_maintenance(&cluster.service_id(), true);
    assert_fails(&cluster, "doctor", &["web in", "maintenance"]);
    api.set_maintenance(&cluster.service_id(), false);
    api.register(&cluster.token, json!({"Name": "by-hand"}));
    assert_fails(&cluster, "doctor", &["by-hand", "a token of its own"]);
    api.register(&api.token(), json!({"Name": "by-hand"}));
    cluster.consul.configure(&json!({"acl": {"tokens": {"default": cluster.token}}}));
    cluster.consul.restart();
    assert_fails(&cluster, "doctor", &["Consul", "3.json", "a token of its own"]);
    cluster.consul.configure(&json!({}));
    cluster.consul.restart();
    soon("the keeper is well again", || cluster.node("doctor").0 == 0);
    assert_fit(&cluster);

    let reads =
        ["agent", "node", "service"].map(|it| format!(r#"{it}_prefix "" {{ policy = "read" }}"#));
    cluster.token = api.token_with(&reads.join("\n"));
    cluster.restart_client();
    assert_fails(
        &cluster,
        "doctor",
        &["may not register plain, web, web-sidecar-proxy", "service:write"],
    );
    cluster.stop_client();
    assert_fails(&cluster, "doctor", &["no client"]);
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
    let _watch = cluster.watch();
    let old = cluster.rotate_agent_token();
    let (status, said) = node::release(&cluster, &old, "90s");
    assert!(status == 1 && said.contains(FLAG) && !said.contains("restart Nomad"), "{said}");
    assert_fails(&cluster, "doctor", &["the proxy of web in", FLAG]);
    for said in [cluster.node("status").1, in_task(&cluster, "status"), in_task(&cluster, "doctor")]
    {
        assert!(said.contains(FLAG), "{said}");
    }

    let options = format!("{FLAG} {}", cluster.token_file().display());
    replace(&cluster, &unchanged_job(&cluster, &options, ""));
    assert_fit(&cluster);
    let (status, said) = node::release(&cluster, &old, "60s");
    assert_eq!(status, 0, "{said}");
    cluster.consul.revoke(&old);
    cluster.assert_updates_arrive();
}
