//! The `node` commands on a node that is laid out by hand. `tests/nomad` has them on a real one.

use std::fs;
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::process::Command;

use lab::consul::Consul;
use lab::nomad::await_output;
use lab::process::outcome;
use lab::*;

/// Runs `node …`, and returns its exit status and all that it printed.
pub fn node(lab: &Lab, line: &str) -> (i32, String) {
    let (status, (out, err)) = outcome(&mut node_command(lab, line));
    (status, out + &err)
}

fn node_command(lab: &Lab, line: &str) -> Command {
    let mut command = Command::new(keeper::program());
    command.env_clear().arg("node").args(line.split(' ')).current_dir(lab.path(""));
    command.args(["--nomad-data-dir", "nomad", "--http-addr", &lab.at(8500).to_string()]);
    command.args(["--token-file", "operator.token"]);
    command
}

/// The path of a keeper's socket in an allocation, from the lab's folder.
pub fn socket(lab: &Lab, allocation: impl std::fmt::Display) -> String {
    let folder = format!("nomad/alloc/{allocation}/alloc/tmp");
    fs::create_dir_all(lab.path(&folder)).unwrap();
    format!("{folder}/envoy-keeper-connect-proxy-web.sock")
}

pub fn empty_node() -> (Lab, Consul, String) {
    let lab = Lab::new();
    let consul = Consul::durable(lab.ip.into(), &lab.path("consul"));
    let old = consul.token();
    lab.write("old.token", &old);
    lab.write("operator.token", consul.token());
    fs::create_dir_all(lab.path("nomad/alloc")).unwrap();
    (lab, consul, old)
}

#[test]
fn release_never_says_safe_on_a_guess() {
    let (lab, consul, old) = empty_node();
    let data = format!("--consul-data-dir {}", consul.data.display());
    let release = |flags: &str| {
        node(&lab, &format!("release --old-token-file old.token --timeout 0s {flags}"))
    };
    let assert_safe = || assert_eq!(release(&data).0, 0, "{}", release(&data).1);
    let assert_held = |flags: &str, advice: &str| {
        let (status, said) = release(flags);
        assert!(status == 1 && said.contains(advice) && !said.contains(&old), "{advice}: {said}");
    };
    consul.register(&consul.token(), json!({"Name": "unrelated"}));
    assert_safe();

    consul.register(&old, json!({"Name": "by-hand"}));
    assert_held(&data, "by-hand: Nomad did not register it; register it again");
    consul.put("agent/service/deregister/by-hand", Value::Null);
    consul.put_as(
        &old,
        "agent/check/register",
        json!({"Name": "disk", "TTL": "1h", "ServiceID": "unrelated"}),
    );
    assert_held(&data, "disk of unrelated");
    consul.put("agent/check/deregister/disk", Value::Null);

    assert_held("--consul-data-dir nowhere", "nowhere");
    assert_held("--consul-data-dir nomad", "unknown");
    let damaged = consul.data.join("services/damaged");
    fs::write(&damaged, "{\"Token\": ").unwrap();
    assert_held(&data, "--ignore damaged");
    assert_eq!(release(&format!("{data} --ignore damaged")).0, 0);
    // A power cut leaves an empty file, which Consul skips.
    fs::write(&damaged, "").unwrap();
    assert_safe();
    fs::remove_file(damaged).unwrap();

    let path = lab.path(&socket(&lab, 1));
    symlink(lab.path("old.token"), &path).unwrap();
    assert_held(&data, "it is a link or a file");
    fs::remove_file(&path).unwrap();
    let stranger = UnixListener::bind(&path).unwrap();
    assert_held(&data, "remove it if it is no keeper's socket");
    assert_held(&data, "--ignore 1/connect-proxy-web");
    drop(stranger);
    assert_safe();

    lab.register(&consul, &consul.token(), json!({}));
    assert!(!release(&data).1.contains("configs"), "the agent's saved defaults are understood");
    assert_held(&data, "no keeper answers for it");
    lab.xds.grant(&old);
    lab.write("token", &old);
    let keeper = lab.keeper().args(format!("--socket {}", socket(&lab, 2))).start();
    assert_held(&data, "it is on the old token");
    let ignore = format!("{data} --ignore {PROXY_ID}");
    assert_held(&ignore, "it is on the old token");
    keeper.signal(Signal::SIGSTOP);
    assert_held(&data, "unknown");
    keeper.signal(Signal::SIGCONT);
}

#[test]
fn status_shows_a_dead_registration_token_and_waits_for_no_hung_socket() {
    let (lab, consul, old) = empty_node();
    lab.register(&consul, &old, json!({}));
    let _keeper = lab.keeper().args(format!("--socket {}", socket(&lab, 0))).start();
    let line = format!("status --consul-data-dir {}", consul.data.display());
    let (status, table) = node(&lab, &line);
    let tokens = [keeper::fingerprint(FIRST), keeper::fingerprint(&old)];
    // Nomad did not register this proxy, so a keeper in an allocation is not believed about it.
    let rows: Vec<Vec<&str>> = table.lines().map(|row| row.split_whitespace().collect()).collect();
    assert_eq!((status, rows.len()), (0, 3), "{table}");
    assert_eq!(rows[1], ["web", "-", "no", "keeper", "-", "-", "-", &tokens[1]]);
    assert_eq!((&rows[2][..3], rows[2][5]), (&["web", "0", "ok"][..], &*tokens[0]));

    consul.revoke(&old);
    let (status, table) = node(&lab, &line);
    assert!(status == 2 && table.contains(&format!("{} DEAD", tokens[1])), "{table}");

    // One after another, these would take over twelve minutes.
    let hang = |number| UnixListener::bind(lab.path(&socket(&lab, number))).unwrap();
    let _hung: Vec<UnixListener> = (1..500).map(hang).collect();
    let start = std::time::Instant::now();
    let answer: Value = serde_json::from_str(&node(&lab, &format!("{line} --json")).1).unwrap();
    assert!(start.elapsed() < secs(6), "{:?}", start.elapsed());
    println!("500 sockets: {:?}", start.elapsed());
    let count = |status: &str| {
        answer["proxies"].as_array().unwrap().iter().filter(|row| row["status"] == status).count()
    };
    assert_eq!((count("passing"), count("unanswering")), (1, 499));
}

#[test]
fn doctor_only_warns_of_a_keeper_that_has_just_started() {
    const ALLOCATION: &str = "0e0e0e0e-0000-0000-0000-000000000000";
    let (lab, consul, old) = empty_node();
    let id = format!("_nomad-task-{ALLOCATION}-group-web-web-8080");
    consul.register(&old, json!({"ID": id, "Name": "web", "Connect": {"SidecarService": {}}}));
    // The stand-in does not know this proxy, and so never answers its stream.
    lab.write_bootstrap(FIRST, |bootstrap| bootstrap["node"]["id"] = json!(id + "-sidecar-proxy"));
    let keeper = lab.keeper().args(format!("--socket {}", socket(&lab, ALLOCATION))).spawn();
    keeper.await_health(503, "starting");
    let is_warning = |line: &str| line.starts_with("warn proxy") && line.contains("still starting");
    await_output("doctor", || node(&lab, "doctor"), |_, said| said.lines().any(is_warning));
}

#[test]
fn watch_outlasts_a_port_that_is_taken() {
    let (lab, _consul, _) = empty_node();
    let taken = std::net::TcpListener::bind(lab.at(19401)).unwrap();
    let mut command = node_command(&lab, &format!("watch --listen {}", lab.at(19401)));
    let watch = process::Process::start(&mut command, &lab.path("watch.log"));
    soon("it says so, and watches", || {
        watch.log().contains("--listen") && watch.log().contains("passing ok")
    });
    drop(taken);
    soon("it serves", || {
        traffic::get(&format!("http://{}/health", lab.at(19401)))
            .is_some_and(|(code, _)| code == 200)
    });
}
