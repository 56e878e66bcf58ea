//! `node watch` on a real node, where nobody runs anything.

use std::fs;
use std::process::Command;

use lab::nomad::Cluster;
use lab::traffic::Load;
use lab::*;

use crate::MANUAL;
use crate::node::{self, run, unchanged_job};

/// One of Nomad's syncs, with room for a busy machine.
const SYNC: std::time::Duration = secs(70);

#[track_caller]
fn await_off(cluster: &Cluster, old: &str) {
    let consul = &cluster.consul;
    within(SYNC, "nothing is on the old token, and no mark is left", || {
        !consul.has_saved(old) && !consul.has_marks()
    });
}

/// When the agent last wrote a service.
fn last_write(cluster: &Cluster) -> std::time::SystemTime {
    fs::metadata(cluster.consul.data.join("services")).unwrap().modified().unwrap()
}

/// `make nomads` runs this on other versions of Nomad.
#[test]
fn a_rotation_needs_nobody_and_loses_no_request() {
    let mut cluster = Cluster::durable();
    let version = process::run(Command::new(&cluster.program).arg("version"));
    let file = format!("--agent-token-file {}", cluster.token_file().display());
    let options = if version.starts_with("Nomad v1.11.3") { &file } else { "" };
    if !options.is_empty() {
        nomad::let_anyone_read_proxies(&cluster.consul);
    }
    let job = node::with_upstream(&unchanged_job(&cluster, options, ""));
    let load = Load::start(run(&cluster, &job));
    let (watch, before) = (cluster.watch(), last_write(&cluster));
    cluster.await_node("doctor", |status, _| status == 0);
    cluster.restart_client();
    throughout(secs(2), "nothing is written while nothing is due", || {
        last_write(&cluster) == before
    });

    let old = cluster.rotate_agent_token();
    await_off(&cluster, &old);
    soon("the metrics count all three services as current", || {
        ["current", "superseded", "dead"].map(|kind| watch.count(kind)) == [3, 0, 0].map(Some)
    });
    let (status, said) = node::release(&cluster, &old, "60s");
    assert_eq!(status, 0, "{said}");
    let command = "envoy-keeper node release --old-token-file /root/old.token";
    let verdict = said.split("waiting for").next().unwrap();
    sample::assert_matches(MANUAL, command, verdict);
    cluster.consul.revoke(&old);
    node::assert_new_endpoints_arrive(&cluster);
    load.assert_nothing_lost();
    node::assert_failing_checks_arrive(&cluster);
    assert!(!watch.process.log().contains(&old) && !watch.process.log().contains(&cluster.token));
    assert_eq!((watch.end(Signal::SIGTERM), cluster.restarts()), (Some(0), 0));
}

#[test]
fn it_keeps_going_through_outages_bad_token_files_and_its_own_end() {
    let mut cluster = Cluster::durable();
    let load = Load::start(run(&cluster, &unchanged_job(&cluster, "", "")));
    let dead = cluster.consul.token();
    cluster.consul.revoke(&dead);
    cluster.consul.stop();
    cluster.consul.configure(&json!({"service": {"name": "configured", "token": dead}}));
    fs::write(cluster.token_file(), "").unwrap();
    let mut watch = cluster.watch();
    cluster.consul.start();
    within(SYNC, "the log names the dead token in Consul's configuration", || {
        watch.process.log().contains("3.json: it is on the dead token")
    });

    for content in ["", &dead] {
        let old = std::mem::replace(&mut cluster.token, cluster.consul.token());
        fs::write(cluster.token_file(), content).unwrap();
        cluster.restart_client();
        await_off(&cluster, &old);
    }

    // The old token dies, and Consul goes away, while Nomad is down.
    cluster.stop_client();
    cluster.consul.revoke(&cluster.token);
    let old = std::mem::replace(&mut cluster.token, cluster.consul.token());
    cluster.consul.stop();
    cluster.write_token_file();
    cluster.consul.start();
    soon("the marks are there before Nomad is", || cluster.consul.has_marks());
    assert_eq!(watch.end(Signal::SIGTERM), Some(0));
    assert!(!cluster.consul.has_marks(), "a stop takes them back");

    watch = cluster.watch();
    soon("they are there again", || cluster.consul.has_marks());
    watch.end(Signal::SIGKILL);
    let _watch = cluster.watch();
    cluster.start_client();
    await_off(&cluster, &old);
    load.assert_nothing_lost();
    node::assert_failing_checks_arrive(&cluster);
}

#[test]
fn a_proxy_is_not_moved_to_a_token_on_which_it_would_lose_its_endpoints() {
    const WEAK: &str =
        r#"service_prefix "" { policy = "write" } agent_prefix "" { policy = "read" }"#;
    let mut cluster = Cluster::durable();
    run(&cluster, &node::with_upstream(&unchanged_job(&cluster, "", "")));
    let (_watch, api, old) = (cluster.watch(), cluster.consul.clone(), cluster.token.clone());
    let proxy = format!("{}-sidecar-proxy", cluster.service_id());

    // Before the restart, the doctor stops a token that is mistyped or too weak.
    let weak = api.token_with(WEAK);
    for (next, words) in
        [("6a0d4e1b-93c7-4f52-b8e6-17d9c0a5f324", "does not know"), (&weak, "node:read")]
    {
        cluster.token = next.into();
        cluster.write_token_file();
        cluster.token.clone_from(&old);
        cluster.await_node("doctor", |status, said| {
            status != 0
                && said.lines().any(|line| line.starts_with("FAIL token") && line.contains(words))
        });
    }

    cluster.token = weak;
    cluster.restart_client();
    let plain = cluster.id_of("plain");
    within(SYNC, "the service without a proxy moves", || {
        api.registration_token(&plain) == Some(cluster.token.clone())
    });
    let (status, said) = node::release(&cluster, &old, "20s");
    assert!(status == 1 && said.contains("give it service:read and node:read"), "{said}");
    assert_eq!(api.registration_token(&proxy).as_ref(), Some(&old));
    node::assert_new_endpoints_arrive(&cluster);

    cluster.rotate_agent_token();
    await_off(&cluster, &old);
}

#[test]
fn a_service_that_would_lose_something_is_left_alone_and_named() {
    let mut cluster = Cluster::durable();
    run(&cluster, &unchanged_job(&cluster, "", ""));
    let (web, watch, api) = (cluster.service_id(), cluster.watch(), cluster.consul.clone());
    let is_marked = |id: &str| {
        api.get(&format!("agent/service/{id}"))["Meta"]["envoy-keeper-resync"].is_string()
    };
    let has_check = |id: &str| api.get("agent/checks")[id].is_object();

    // Maintenance begins when the mark is there already.
    cluster.stop_client();
    let old = cluster.next_token();
    soon("the service is marked", || is_marked(&web));
    api.set_maintenance(&web, true);
    soon("the mark is taken back", || !is_marked(&web));
    cluster.start_client();
    let plain = cluster.id_of("plain");
    within(SYNC, "the other service moves", || {
        api.registration_token(&plain) == Some(cluster.token.clone())
    });
    let (status, said) = node::release(&cluster, &old, "60s");
    let line = said.lines().find(|line| line.starts_with("service  web in ")).unwrap_or_default();
    assert!(status == 1 && line.contains("maintenance"), "{said}");
    soon("the log names it", || watch.process.log().contains("maintenance"));
    assert!(has_check(&format!("_service_maintenance:{web}")) && !cluster.is_in_mesh());
    soon("the service and its sidecar count as superseded", || {
        watch.count("superseded") == Some(2)
    });

    // Now its sidecar has a check that Nomad does not know, and the other has tags of the catalog's.
    let check = json!({"Name": "mine", "TTL": "1h", "ServiceID": format!("{web}-sidecar-proxy")});
    api.put("agent/check/register", check);
    api.set_maintenance(&web, false);
    cluster.stop_client();
    api.override_tags("plain", &["leader"]);
    let second = cluster.next_token();
    // Unless the agent has learnt of the tags by now, which makes the mark harmless.
    throughout(secs(3), "neither is marked", || {
        let has_learnt = api.get(&format!("agent/service/{plain}"))["Tags"] == json!(["leader"]);
        !is_marked(&web)
            && api.tags("plain") == json!(["leader"])
            && (has_learnt || !is_marked(&plain))
    });
    assert!(has_check("mine"));

    api.put("agent/check/deregister/mine", Value::Null);
    api.override_tags("plain", &["first"]);
    cluster.start_client();
    await_off(&cluster, &old);
    await_off(&cluster, &second);
}
