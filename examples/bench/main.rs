//! `make bench`: the keeper beside bare Envoy in one run, as medians and ratios.

mod node;
mod scale;
mod side_work;
mod timing;

use std::thread;
use std::time::{Duration, Instant};

use lab::process::{cpu_time, kib};
use lab::traffic::Connection;
use lab::*;

use crate::timing::start_bare;

const IDLE: Duration = secs(60);

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

fn millis(span: Duration) -> f64 {
    span.as_secs_f64() * 1000.0
}

fn heading(what: &str, ours: &str, base: &str) {
    println!("\n| {what} | {ours} | {base} | Ratio | Target |\n|---|---|---|---|---|");
}

/// Prints a row, and tells whether its ratio is at most `target`.
fn row(what: &str, ours: f64, base: f64, target: f64) -> bool {
    let met = ours / base <= target;
    println!(
        "| {what} | {ours:.2} | {base:.2} | {:.3} | at most {target:.2}{} |",
        ours / base,
        if met { "" } else { ": MISSED" }
    );
    met
}

/// Prints a row that has no target.
fn report(what: &str, ours: f64, base: f64) -> bool {
    println!("| {what} | {ours:.2} | {base:.2} | {:.3} | |", ours / base);
    true
}

/// In MiB: the keeper's resident memory, and its replay cache.
fn memory(keeper: &Keeper) -> f64 {
    let cache = keeper.status()["replay"]["size_bytes"].as_u64().unwrap() / 1024;
    (kib(keeper.pid(), "VmRSS") + cache) as f64 / 1024.0
}

fn footprint() -> Vec<bool> {
    let (lab, other) = (Lab::new(), Lab::new());
    // Every real sidecar has a leaf certificate, which the keeper judges.
    [&lab, &other].iter().for_each(|lab| lab.xds.grow(1));
    let bare = start_bare(&other);
    // With the HTTP API known, the keeper has the most to do while idle.
    let consul = lab.consul();
    lab.register(&consul, &consul.token(), json!({}));
    lab.write_bootstrap(&consul.token(), |_| {});
    let keeper = lab.keeper().args(format!("--http-addr {}", consul.address)).start();
    let envoy = keeper.envoy();
    lab.write("token", consul.token());
    keeper.await_successor(envoy);
    keeper.await_one_generation();
    let large = [(); 2].map(|()| Lab::new());
    large.iter().for_each(|lab| lab.xds.grow(2000));
    let (watched, unwatched) = (large[0].keeper().start(), start_bare(&large[1]));
    let pids = [keeper.pid(), watched.envoy(), unwatched.process.pid()];
    thread::sleep(IDLE / 6);
    let round = |_| {
        let before = pids.map(cpu_time);
        thread::sleep(IDLE / 2);
        std::array::from_fn(|at| 2.0 * millis(cpu_time(pids[at]) - before[at]))
    };
    let rounds: [[f64; 3]; 5] = std::array::from_fn(round);
    let busy = median(rounds.map(|[keeper, ..]| keeper).into());
    let looking = median(rounds.map(|[_, watched, unwatched]| watched - unwatched).into());
    let bare_memory = kib(bare.process.pid(), "VmRSS") as f64 / 1024.0;
    let is_small = row("Memory, MiB", memory(&keeper), bare_memory, 0.11);
    heading("While idle", "Measured", "Budget");
    let per_mille = millis(IDLE) / 1000.0;
    vec![
        is_small,
        row("CPU, ms a minute, against 0.05% of a core", busy, per_mille / 2.0, 1.0),
        row(
            "CPU of an Envoy with 2,000 clusters beyond bare Envoy's, against 0.1%",
            looking,
            per_mille,
            1.0,
        ),
    ]
}

/// Microseconds for each request, and the 99th percentile, from two busy connections.
fn hammer(lab: &Lab) -> (f64, f64) {
    const SPAN: Duration = secs(2);
    let client = || {
        let (mut connection, start) = (Connection::established(lab.layout.inbound), Instant::now());
        let mut latencies = Vec::new();
        while start.elapsed() < SPAN {
            let sent = Instant::now();
            connection.request().unwrap();
            latencies.push(sent.elapsed());
        }
        latencies
    };
    let mut all = thread::scope(|scope| {
        [scope.spawn(client), scope.spawn(client)].map(|client| client.join().unwrap())
    })
    .concat();
    all.sort();
    (millis(SPAN) * 1000.0 / all.len() as f64, millis(all[all.len() * 99 / 100]) * 1000.0)
}

/// Noise is how far bare Envoy's worst round lies from its median.
fn traffic() -> Vec<bool> {
    let rounds: Vec<_> = (0..9)
        .map(|_| {
            let (lab, other) = (Lab::new(), Lab::new());
            let (_keeper, _bare) = (lab.keeper().start(), start_bare(&other));
            (hammer(&lab), hammer(&other))
        })
        .collect();
    let compare = |what, pick: fn((f64, f64)) -> f64| {
        let (ours, bare): (Vec<f64>, Vec<f64>) =
            rounds.iter().map(|(ours, bare)| (pick(*ours), pick(*bare))).unzip();
        let worst = bare.iter().copied().fold(0.0, f64::max);
        row(what, median(ours), median(bare.clone()), worst / median(bare))
    };
    vec![
        compare("Time for each request (1 / throughput), µs", |round| round.0),
        compare("Request latency at p99, µs", |round| round.1),
    ]
}

/// Runs the parts that the arguments name, or all.
fn main() -> std::process::ExitCode {
    let wanted: Vec<String> = std::env::args().skip(1).collect();
    let parts = [
        ("small", timing::small as fn() -> Vec<bool>),
        ("large", timing::large),
        ("traffic", traffic),
        ("footprint", footprint),
        ("side-work", side_work::compare),
        ("scale", scale::compare),
        ("node", node::compare),
    ];
    assert!(wanted.iter().all(|name| parts.iter().any(|part| part.0 == name)), "no such part");
    heading("Measure", "Keeper", "Bare Envoy");
    let chosen =
        parts.iter().filter(|part| wanted.is_empty() || wanted.iter().any(|name| name == part.0));
    let met: Vec<bool> = chosen.flat_map(|(_, measure)| measure()).collect();
    u8::from(met.contains(&false)).into()
}
