//! What scrapes and updates cost the keeper.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Instant;

use lab::process::{cpu_time, is_running, kib, signal};
use lab::traffic::Connection;
use lab::*;

use crate::timing::until;
use crate::{heading, median, millis, row};

/// The time in ms from a kill of Envoy until the next one serves.
fn recovery(lab: &Lab, keeper: &Keeper) -> f64 {
    let (envoy, start) = (keeper.envoys()[0], Instant::now());
    signal(envoy, Signal::SIGKILL);
    let serves =
        || Connection::open(lab.layout.inbound).and_then(|mut client| client.request()).is_ok();
    until(|| !is_running(envoy) && serves());
    millis(start.elapsed())
}

/// Peak memory in MiB and Envoy's recovery, after scrapes of an application that hangs. Every other
/// scraper gives up, and the rest never read.
fn after_scrapes(count: usize) -> (f64, f64) {
    let lab = Lab::new();
    let _app = TcpListener::bind(lab.at(9102)).unwrap();
    let flags = format!("--merge-metrics --app-metrics-url http://{}/metrics", lab.at(9102));
    let keeper = lab.keeper().args(flags).start();
    let scrape = |number| {
        let mut scraper = TcpStream::connect(keeper.0).unwrap();
        scraper.write_all(b"GET /stats/prometheus HTTP/1.1\r\nhost: a\r\n\r\n").unwrap();
        let _ = scraper.read(&mut [0]);
        (number % 2 == 0).then_some(scraper)
    };
    let _stalled: Vec<TcpStream> = (0..count).filter_map(scrape).collect();
    let recovery = recovery(&lab, &keeper);
    (kib(keeper.pid(), "VmHWM") as f64 / 1024.0, recovery)
}

/// The keeper's and Envoy's CPU time in ms for a change of one endpoint, beside 14 MiB.
fn one_endpoint() -> (f64, f64) {
    const CHANGES: u16 = 100;
    let lab = Lab::new();
    lab.xds.edit(|mesh| (mesh.upstreams, mesh.endpoint_ballast) = (224, 64 << 10));
    let keeper = lab.keeper().start();
    until(|| keeper.status()["replay"]["size_bytes"].as_u64() >= Some(14 << 20));
    let pids = [keeper.pid(), keeper.envoy()];
    let before = pids.map(cpu_time);
    for port in 1..=CHANGES {
        lab.xds.edit(|mesh| mesh.first_upstream_port = Some(port));
        std::thread::sleep(secs(1) / 10);
    }
    let [ours, envoys] = [0, 1].map(|at| millis(cpu_time(pids[at]) - before[at]));
    assert!(lab.admin("/clusters").unwrap().contains(&format!("{}::", lab.at(CHANGES))));
    (ours / f64::from(CHANGES), envoys / f64::from(CHANGES))
}

pub fn compare() -> Vec<bool> {
    heading("Side work", "Measured", "Against");
    let (loaded, calm): (Vec<_>, Vec<_>) =
        (0..5).map(|_| (after_scrapes(1000), after_scrapes(0))).unzip();
    let peak = loaded.iter().map(|run| run.0).fold(0.0, f64::max);
    let [loaded, calm] = [loaded, calm].map(|all| median(all.iter().map(|run| run.1).collect()));
    let (ours, envoys) = one_endpoint();
    vec![
        row(
            "Peak memory with 1,000 abandoned or stalled scrapes, MiB, against 24",
            peak,
            24.0,
            1.0,
        ),
        row("Recovery from a crash meanwhile, ms, against none", loaded, calm, 1.25),
        row("CPU for a change of one endpoint in 14 MiB, ms, against Envoy's", ours, envoys, 1.0),
    ]
}
