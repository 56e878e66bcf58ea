//! How long starts and rotations take. Both sides are timed by the same probes.

use std::time::{Duration, Instant};

use lab::bare::Bare;
use lab::process::{kib, signal};
use lab::traffic::Connection;
use lab::*;

use crate::{median, millis, report, row};

/// Polls more finely than a test would.
pub fn until(holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < secs(120), "it did not happen");
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn until_live(lab: &Lab) {
    until(|| Connection::open(lab.at(19000)).and_then(|mut admin| admin.get("/ready")).is_ok());
}

/// The parent gives up its admin port before the child opens the stream of this number.
fn until_successor_is_live(lab: &Lab, stream: usize) {
    until(|| lab.xds.streams().len() > stream);
    until_live(lab);
}

fn assert_epoch(lab: &Lab, epoch: u32) {
    let info: Value = serde_json::from_str(&lab.admin("/server_info").unwrap()).unwrap();
    assert_eq!(info["command_line_options"]["restart_epoch"], epoch);
}

/// First lets the machine come to rest: the last sample's Envoy works on after its clock stops.
fn timed(work: impl FnOnce()) -> f64 {
    std::thread::sleep(Duration::from_millis(50));
    let start = Instant::now();
    work();
    millis(start.elapsed())
}

pub fn start_bare(lab: &Lab) -> Bare {
    let bare = Bare::spawn(lab, |command| command);
    until_live(lab);
    bare
}

fn hot_restart_by_hand(bare: &mut Bare, lab: &Lab, epoch: u32) -> f64 {
    let (mut parent, stream) = (None, lab.xds.streams().len());
    let took = timed(|| {
        parent = Some(bare.hot_restart(lab));
        until_successor_is_live(lab, stream);
    });
    parent.unwrap().exit_code(secs(120));
    assert_epoch(lab, epoch);
    took
}

/// From the writing of `token` to Consul's answer on Envoy's own stream, which follows the probe's.
pub fn rotate_in_place(lab: &Lab, token: &str) -> f64 {
    let (stream, start) = (lab.xds.streams().len() + 1, Instant::now());
    lab.supply(token);
    until(|| {
        lab.xds.streams().get(stream).is_some_and(|own| own.answered && own.tokens == [token])
    });
    // This is so short that the poll's own pause would be a tenth of it.
    millis(lab.xds.streams()[stream].answered_at.unwrap() - start)
}

/// Medians, in ms, and the memory of a keeper and of bare Envoy at the end, in MiB.
struct Timings {
    in_place: f64,
    hot: f64,
    by_hand: f64,
    start: f64,
    bare_start: f64,
    memory: (f64, f64),
}

/// The sides take turns, so that a drift of the machine touches all alike.
fn measure(tls_clusters: usize, rounds: u32) -> Timings {
    let labs = [(); 4].map(|()| Lab::new());
    if tls_clusters > 0 {
        labs.iter().for_each(|lab| lab.xds.grow(tls_clusters));
    }
    let [cold, by_hand, hot, in_place] = labs;
    let mut bare = start_bare(&by_hand);
    let start = |launch: keeper::Launch| {
        let keeper = launch.spawn();
        until(|| keeper.log().contains("is serving"));
        keeper
    };
    let restarting = start(hot.keeper());
    let _staying = start(in_place.keeper().args("--rotation in-place"));
    let mut samples: [Vec<f64>; 5] = Default::default();
    for epoch in 1..=rounds {
        let token = format!("token-{epoch}");
        samples[0].push(rotate_in_place(&in_place, &token));

        let (envoy, stream) = (restarting.envoy(), hot.xds.streams().len() + 2);
        samples[1].push(timed(|| {
            hot.supply(&token);
            until_successor_is_live(&hot, stream);
        }));
        assert_epoch(&hot, epoch);
        restarting.await_successor(envoy);
        restarting.await_one_generation();
        samples[2].push(hot_restart_by_hand(&mut bare, &by_hand, epoch));

        let (mut keeper, mut envoy) = (None, None);
        samples[3].push(timed(|| {
            keeper = Some(cold.keeper().spawn());
            until_live(&cold);
        }));
        assert_eq!(keeper.take().unwrap().metric("crashes_total"), Some(0.0));
        samples[4].push(timed(|| envoy = Some(start_bare(&cold))));
    }
    assert_eq!(restarting.metric("restarts_total{outcome=\"failed\"}"), Some(0.0));
    let memory = (crate::memory(&restarting), kib(bare.process.pid(), "VmRSS") as f64 / 1024.0);
    let [in_place, hot, by_hand, start, bare_start] = samples.map(median);
    Timings { in_place, hot, by_hand, start, bare_start, memory }
}

/// SIGHUP, before which Envoy checks the bootstrap.
fn validated_restart() -> f64 {
    let lab = Lab::new();
    let keeper = lab.keeper().start();
    let restart = |_| {
        // The parent opens a fresh stream first.
        let (envoy, stream) = (keeper.envoy(), lab.xds.streams().len() + 1);
        let took = timed(|| {
            keeper.signal(Signal::SIGHUP);
            until_successor_is_live(&lab, stream);
        });
        keeper.await_successor(envoy);
        keeper.await_one_generation();
        took
    };
    median((0..11).map(restart).collect())
}

/// From SIGKILL to the first answer of the next Envoy, while Consul refuses the token.
fn replay() -> f64 {
    let crash = |_| {
        let lab = Lab::new();
        let keeper = lab.keeper().start();
        until(|| keeper.status()["replay"]["usable"] == true);
        lab.xds.revoke(FIRST);
        let envoy = keeper.envoy();
        timed(|| {
            signal(envoy, Signal::SIGKILL);
            until(|| !process::is_running(envoy));
            until(|| traffic::edition(lab.layout.inbound).is_some());
        })
    };
    median((0..11).map(crash).collect())
}

pub fn small() -> Vec<bool> {
    let small = measure(0, 51);
    vec![
        row(
            "Rotation in place, against a hot restart by hand, ms",
            small.in_place,
            small.by_hand,
            0.06,
        ),
        row("Hot restart, ms", small.hot, small.by_hand, 1.25),
        row("Start, ms", small.start, small.bare_start, 1.1),
        report("Validated hot restart, ms", validated_restart(), small.by_hand),
        report("Crash to serving by replay, against a start, ms", replay(), small.bare_start),
    ]
}

pub fn large() -> Vec<bool> {
    // Envoy's own time for 2,000 clusters varies by half, which a few rounds cannot even out.
    let (medium, large) = (measure(200, 2), measure(2000, 21));
    vec![
        row("200 TLS clusters: memory, MiB", medium.memory.0, medium.memory.1, 0.11),
        row("2,000 TLS clusters: hot restart, ms", large.hot, large.by_hand, 1.25),
        row("2,000 TLS clusters: start, ms", large.start, large.bare_start, 1.2),
        row("2,000 TLS clusters: memory, MiB", large.memory.0, large.memory.1, 0.11),
    ]
}
