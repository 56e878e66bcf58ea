//! `make bench`: the keeper beside bare Envoy in one run, as medians and ratios.

mod scale;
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
        "| {what} | {ours:.2} | {base:.2} | {:.2} | at most {target:.2}{} |",
        ours / base,
        if met { "" } else { ": MISSED" }
    );
    met
}

fn footprint() -> [bool; 2] {
    let (lab, other) = (Lab::new(), Lab::new());
    let bare = start_bare(&other);
    // With the HTTP API known, the keeper has the most to do while idle.
    let consul = lab.consul();
    lab.write_bootstrap(&consul.token(), |_| {});
    let keeper = lab.keeper().args(format!("--http-addr {}", consul.address)).start();
    let envoy = keeper.envoy();
    lab.write("token", consul.token());
    keeper.await_successor(envoy);
    keeper.await_one_generation();
    let before = cpu_time(keeper.pid());
    thread::sleep(IDLE);
    let busy = cpu_time(keeper.pid()) - before;
    let mib = |pid| kib(pid, "VmRSS") as f64 / 1024.0;
    [
        row("Resident memory, MiB", mib(keeper.pid()), mib(bare.process.pid()), 0.15),
        row(
            "Idle CPU, ms a minute, against 0.1% of a core",
            millis(busy),
            millis(IDLE) / 1000.0,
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
        [scope.spawn(client), scope.spawn(client)].map(|it| it.join().unwrap())
    })
    .concat();
    all.sort();
    (millis(SPAN) * 1000.0 / all.len() as f64, millis(all[all.len() * 99 / 100]) * 1000.0)
}

/// Noise is how far bare Envoy's worst round lies from its median.
fn traffic() -> [bool; 2] {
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
    [
        compare("Time for each request (1 / throughput), µs", |it| it.0),
        compare("Request latency at p99, µs", |it| it.1),
    ]
}

fn main() -> std::process::ExitCode {
    heading("Measure", "Keeper", "Bare Envoy");
    let mut met = timing::compare().to_vec();
    met.extend(footprint());
    met.extend(traffic());
    heading("The keeper's own cost", "Ten times", "Once");
    met.extend(scale::compare());
    u8::from(met.contains(&false)).into()
}
