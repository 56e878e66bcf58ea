//! How long starts and rotations take. Both sides are timed by the same probes.

use std::time::{Duration, Instant};

use lab::bare::Bare;
use lab::traffic::Connection;
use lab::*;

use crate::{median, millis, row};

const ROUNDS: u32 = 21;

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

fn timed(work: impl FnOnce()) -> f64 {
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
    let (start, stream) = (Instant::now(), lab.xds.streams().len());
    let mut parent = bare.hot_restart(lab);
    until_successor_is_live(lab, stream);
    let took = millis(start.elapsed());
    parent.exit_code(secs(120));
    assert_epoch(lab, epoch);
    took
}

/// From the writing of `token` to Consul's answer on Envoy's own stream, which follows the proof's.
pub fn rotate_in_place(lab: &Lab, token: &str) -> f64 {
    let stream = lab.xds.streams().len() + 1;
    timed(|| {
        lab.supply(token);
        until(|| {
            lab.xds.streams().get(stream).is_some_and(|it| it.answered && it.tokens == [token])
        });
    })
}

/// The sides take turns, so that a drift of the machine touches all alike.
pub fn compare() -> [bool; 3] {
    let [cold, by_hand, hot, in_place] = [(); 4].map(|()| Lab::new());
    let mut bare = start_bare(&by_hand);
    let restarting = hot.keeper().start();
    let _staying = in_place.keeper().args("--rotation in-place").start();
    let mut samples: [Vec<f64>; 5] = Default::default();
    for epoch in 1..=ROUNDS {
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
        drop(keeper);
        samples[4].push(timed(|| envoy = Some(start_bare(&cold))));
    }
    let [in_place, hot, by_hand, start, bare_start] = samples.map(median);
    [
        row(
            "Token written to Consul's answer, in place, against a hot restart by hand, ms",
            in_place,
            by_hand,
            0.25,
        ),
        row(
            "Token written to the new Envoy LIVE, against a hot restart by hand, ms",
            hot,
            by_hand,
            2.0,
        ),
        row("Start to LIVE, ms", start, bare_start, 1.25),
    ]
}
