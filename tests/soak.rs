//! Rotations, bad files, killed children, SIGHUPs, crashes and upgrades of the keeper, and outages
//! of Consul in a seeded mix, under load.
//! `SOAK_ROTATIONS` and `SOAK_SEED` set its length and its order.

use lab::process::{children, descriptors, is_running, kib, sh, signal};
use lab::*;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

fn spoil(lab: &Lab, how: u8) {
    let path = lab.arg("token");
    match how {
        0 => lab.write("token", ""),
        1 => lab.write("token", "{\"SecretID\": \"cut"),
        2 => lab.write("token", "refused"),
        3 => drop(sh(&format!("rm -f {path}; mkfifo {path}; rm {path}"))),
        _ => lab.write("bootstrap.json", "{\"admin\""),
    }
}

fn kill_a_child(lab: &Lab, keeper: &Keeper, serving: u32, after_millis: u64) {
    lab.xds.withhold("RouteConfiguration");
    keeper.signal(Signal::SIGHUP);
    let child = keeper.await_child(serving);
    std::thread::sleep(std::time::Duration::from_millis(after_millis));
    signal(child, Signal::SIGKILL);
    soon("it is gone", || !is_running(child));
    lab.xds.edit(|mesh| mesh.withhold = None);
}

/// Anonymous memory in KiB, descriptors and children, once only one Envoy is left.
fn footprint(keeper: &Keeper) -> (u64, usize, usize) {
    keeper.await_one_generation();
    let least =
        (0..20).map(|_| keeper.is_ready()).map(|_| descriptors(keeper.pid())).min().unwrap();
    (kib(keeper.pid(), "RssAnon"), least, children(keeper.pid()).len())
}

fn upgrade(keeper: &Keeper) {
    let upgrades = || keeper.log().matches("upgraded to").count();
    let before = upgrades();
    keeper.signal(Signal::SIGUSR2);
    soon("it is upgraded", || upgrades() > before);
}

fn interrupt_consul(lab: &Lab, keeper: &Keeper) {
    lab.xds.edit(|mesh| mesh.fault = Some(xds::Status::unavailable("away")));
    soon("the stream is lost", || keeper.status()["stream"]["state"] != "answered");
    lab.xds.edit(|mesh| mesh.fault = None);
}

#[test]
fn hot_restarts_lose_no_request_and_stay_flat() {
    soak("hot-restart", setting("SOAK_ROTATIONS", 60));
}

#[test]
fn rotations_in_place_lose_no_request_and_stay_flat() {
    soak("in-place", setting("SOAK_ROTATIONS", 60));
}

fn soak(mode: &str, rotations: u64) {
    let mut random = fastrand::Rng::with_seed(setting("SOAK_SEED", 1));
    let lab = Lab::new();
    let keeper = lab
        .keeper()
        .args(format!("--rotation {mode} --retry-max-backoff 500ms"))
        .envoy_args("-l warn")
        .start();
    let (load, mut envoy, mut old) = (lab.load(), keeper.envoy(), FIRST.to_owned());
    let mut early = None;
    for round in 0..rotations {
        keeper.await_one_generation();
        match random.u8(..20) {
            0 => {
                kill_a_child(&lab, &keeper, envoy, random.u64(..300));
                envoy = keeper.await_successor(envoy);
            }
            1..=2 => {
                keeper.signal(Signal::SIGHUP);
                envoy = keeper.await_successor(envoy);
            }
            3..=7 => spoil(&lab, random.u8(..5)),
            // A fresh keeper hides a leak, and its heap needs a while to settle. So these stop early.
            8 if round < rotations / 4 => keeper.crash(Signal::SIGABRT),
            9 if round < rotations / 4 => upgrade(&keeper),
            10 => interrupt_consul(&lab, &keeper),
            _ => {}
        }
        let token = format!("soak-token-{round}");
        lab.supply(&token);
        lab.write_bootstrap(FIRST, |_| {});
        if mode == "hot-restart" {
            envoy = keeper.await_successor(envoy);
        }
        keeper.await_token(&token);
        lab.xds.revoke(&std::mem::replace(&mut old, token));
        if round == rotations / 2 {
            early = Some(footprint(&keeper));
        }
    }
    keeper.await_health(200, "ok");
    lab.assert_updates_arrive();
    let (early, late) = (early.unwrap(), footprint(&keeper));
    let (served, failures) = load.finish();
    println!("{mode}, {rotations} rotations: {served} requests served, {} failed", failures.len());
    println!("(KiB, descriptors, children): {early:?} halfway, {late:?} at the end");
    assert_eq!(failures, [""; 0]);
    assert_eq!(keeper.metric("crashes_total"), Some(0.0));
    assert!(late.0 <= early.0 + 512 && late.1 <= early.1 + 1 && late.2 == early.2);
}
