//! `node watch` on a real node: how soon a rotation is over, and what it costs while idle.

use std::thread;
use std::time::{Duration, Instant};

use lab::nomad::Cluster;
use lab::pki::Issuer;
use lab::process::{Process, cpu_time, kib};
use lab::*;

use crate::{IDLE, heading, median, millis, row};

const ALLOCATIONS: usize = 5;
const ROTATIONS: usize = 9;

/// Seconds from each start of Nomad until no service, check or stream is on the old token.
fn rotations() -> Vec<f64> {
    let mut cluster = Cluster::durable();
    cluster.submit(&job(&cluster));
    // A keeper shows a token as its stream's only once Consul has accepted it.
    let streams_on = |cluster: &Cluster, token: &str| {
        let status: Value = serde_json::from_str(&cluster.node("status --json").1).unwrap();
        let proxies = status["proxies"].as_array().unwrap().iter();
        proxies.filter(|proxy| proxy["stream_token"] == keeper::fingerprint(token)).count()
    };
    let await_health = |cluster: &Cluster| {
        within(secs(120), "all are well", || {
            cluster.node("status").1.matches(" ok ").count() == ALLOCATIONS
        });
    };
    await_health(&cluster);
    let _watch = cluster.watch();
    let rotate = |_| {
        let old = cluster.next_token();
        cluster.stop_client();
        let start = Instant::now();
        cluster.spawn_client(&[]);
        within(secs(120), "nothing is on the old token", || {
            !cluster.consul.has_saved(&old) && streams_on(&cluster, &cluster.token) == ALLOCATIONS
        });
        let taken = start.elapsed().as_secs_f64();
        cluster.consul.revoke(&old);
        await_health(&cluster);
        taken
    };
    (0..ROTATIONS).map(rotate).collect()
}

fn job(cluster: &Cluster) -> String {
    let envoy = format!("\"run\", \"--envoy\", {:?}, \"--\",", tool(ENVOYS[1]));
    include_str!("../../tests/nomad/web.nomad.hcl")
        .replace("group \"web\" {", &format!("group \"web\" {{\n count = {ALLOCATIONS}"))
        .replace("@COMMAND@", keeper::program().to_str().unwrap())
        .replace("@OPTIONS@", &envoy)
        .replace("@IDENTITY@", "")
        .replace("@BUSYBOX@", tool("busybox").to_str().unwrap())
        .replace("@SITE@", cluster.path("").to_str().unwrap())
}

/// Gives the node what `count` allocations would: their registrations, half of them on workload
/// tokens, and their processes.
fn populate(cluster: &Cluster, count: usize) -> Process {
    let (consul, issuer) = (&cluster.consul, Issuer::default());
    let keys = json!({"JWTValidationPubKeys": [issuer.public_key()], "JWTSupportedAlgs": ["ES256"],
        "BoundAudiences": ["envoy-keeper"]});
    consul.auth_method("workloads", "", keys);
    consul.bind("workloads", "", "web");
    for number in 0..count {
        let token = if number % 2 == 0 {
            cluster.token.clone()
        } else {
            consul.log_in("workloads", &issuer.jwt(3600))
        };
        // Nomad would remove a service that it does not know, if its ID began as a task's does.
        let id = format!("_nomad-like-{number:036}-group-web-web-8080");
        let check = json!({"CheckID": format!("_nomad-check-{number:040}"), "TTL": "1h"});
        let checks = json!([{"TTL": "1h"}, {"AliasService": id}]);
        let sidecar = json!({"Port": 20000 + number, "Checks": checks});
        let service = json!({"ID": id, "Name": "web", "Port": 8080, "Check": check,
            "Connect": {"SidecarService": sidecar}});
        consul.register(&token, service);
    }
    let mut sleepers = cluster.sandbox.command("sh");
    let script = format!("for _ in $(seq {}); do sleep 600 & done; echo started; wait", 4 * count);
    let sleepers = Process::start(sleepers.args(["-c", &script]), &cluster.path("sleepers.log"));
    within(secs(60), "the processes run", || sleepers.log().contains("started"));
    sleepers
}

/// CPU time in ms a minute, and peak memory in MiB.
fn idle(count: usize) -> (f64, f64) {
    let cluster = Cluster::durable();
    let (_sleepers, watch) = (populate(&cluster, count), cluster.watch());
    // `node watch` looks more often in its first half minute.
    thread::sleep(Duration::from_secs(33));
    let before = cpu_time(watch.pid);
    for _ in 0..6 {
        traffic::get("http://127.0.0.1:19401/health").expect("it serves its health");
        thread::sleep(IDLE / 6);
    }
    let cost = (millis(cpu_time(watch.pid) - before), kib(watch.pid, "VmHWM") as f64 / 1024.0);
    let counts = ["current", "workload"].map(|kind| watch.count(kind));
    assert_eq!(counts, [Some(count as u32); 2], "it has seen them all");
    cost
}

pub fn compare() -> Vec<bool> {
    // Each node takes its thread into namespaces of its own.
    let times = thread::spawn(rotations).join().unwrap();
    let [small, large] = thread::scope(|scope| {
        [50, 500].map(|count| scope.spawn(move || idle(count))).map(|run| run.join().unwrap())
    });
    heading("The node", "Measured", "Budget");
    let slowest = times.iter().copied().fold(0.0, f64::max);
    vec![
        row("From Nomad's start until nothing is on the old token, s", median(times), 1.5, 1.0),
        crate::report("The slowest of those rotations, s", slowest, 1.5),
        row(
            "500 allocations: idle CPU, ms a minute, against 1% of a core",
            large.0,
            millis(IDLE) / 100.0,
            1.0,
        ),
        row("500 allocations: memory, MiB", large.1, 20.0, 1.0),
        row("500 allocations against 50: idle CPU, ms a minute", large.0, small.0, 10.0),
        row("500 allocations against 50: memory, MiB", large.1, small.1, 10.0),
    ]
}
