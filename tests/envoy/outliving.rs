//! Envoy outlives a crash of the keeper.

use std::time::{Duration, Instant};

use lab::process::{is_running, signal};
use lab::traffic::Connection;
use lab::*;

/// A debug build panics on SIGVTALRM.
const CRASHES: [Signal; 3] = [Signal::SIGABRT, Signal::SIGSEGV, Signal::SIGVTALRM];

#[test]
fn the_same_envoy_serves_through_a_crash_and_all_works_afterwards() {
    let lab = Lab::new();
    let mut keeper = lab.keeper().args(crate::BRISK).start();
    let (envoy, mut connection) = (keeper.envoy(), Connection::established(lab.layout.tcp));
    let load = lab.load();
    for how in CRASHES {
        keeper.crash(how);
        keeper.await_health(200, "ok");
        assert_eq!(keeper.envoy(), envoy);
        connection.request().unwrap();
        lab.assert_updates_arrive();
    }
    keeper.await_log("SIGSEGV");
    keeper.await_log("panicked");
    drop(connection);

    lab.supply("second");
    let envoy = keeper.await_successor(envoy);
    keeper.await_one_generation();
    load.assert_nothing_lost();

    soon("a replay is possible", || keeper.status()["replay"]["usable"] == true);
    lab.xds.revoke("second");
    lab.xds.revoke(FIRST);
    keeper.await_health(503, "acl_not_found");
    keeper.crash(Signal::SIGABRT);
    signal(envoy, Signal::SIGKILL);
    keeper.await_successor(envoy);
    soon("Envoy serves by replay", || traffic::edition(lab.layout.inbound).is_some());

    let shared_memory = keeper.shared_memory();
    keeper.signal(Signal::SIGTERM);
    assert_eq!(keeper.process.exit_code(SOON), Some(0));
    assert!(!shared_memory.exists());
}

#[test]
fn a_crash_at_any_moment_of_a_rotation_costs_no_request() {
    for mode in ["hot-restart", "in-place"] {
        let lab = Lab::new();
        let keeper = lab.keeper().args(format!("--rotation {mode} {}", crate::BRISK)).start();
        let load = lab.load();
        for (round, millis) in [0, 2, 5, 15, 40, 80, 130, 200, 300].into_iter().enumerate() {
            let token = format!("token-{round}");
            lab.supply(&token);
            std::thread::sleep(Duration::from_millis(millis));
            keeper.crash(CRASHES[round % 3]);
            keeper.await_token(&token);
            soon("one Envoy is left, on that token", || {
                keeper.envoys().len() == 1 && lab.xds.feeds_only(&token)
            });
            keeper.await_health(200, "ok");
        }
        lab.assert_updates_arrive();
        load.assert_nothing_lost();
    }
}

#[test]
fn a_parent_that_ends_just_before_a_crash_leaves_its_child_the_shared_memory() {
    let lab = Lab::new();
    let keeper = lab.keeper().start();
    let (parent, long) = (keeper.envoy(), Connection::established(lab.layout.tcp));
    keeper.signal(Signal::SIGHUP);
    keeper.await_successor(parent);
    keeper.signal(Signal::SIGSTOP);
    signal(parent, Signal::SIGKILL);
    soon("the parent is gone", || !is_running(parent));
    [Signal::SIGABRT, Signal::SIGCONT].into_iter().for_each(|how| keeper.signal(how));
    keeper.await_log("has started again");
    keeper.await_one_generation();
    drop(long);
    assert!(keeper.shared_memory().exists());
    let envoy = keeper.envoy();
    lab.supply("second");
    keeper.await_successor(envoy);
}

#[test]
fn a_parent_that_owes_a_dead_child_a_reply_outlives_a_crash() {
    let lab = Lab::new();
    let keeper = lab.keeper().args("--retry-backoff 12s --retry-max-backoff 12s").start();
    let (load, parent) = (lab.load(), keeper.envoy());
    crate::kill_a_child_that_awaits_a_reply(&lab, &keeper, parent);
    keeper.crash(Signal::SIGABRT);
    signal(parent, Signal::SIGCONT);
    keeper.await_successor(parent);
    assert_eq!(keeper.metric("crashes_total"), Some(0.0));
    assert!(!keeper.log().contains("SIGHUP"));
    load.assert_nothing_lost();
}

/// The keeper stops a child for a moment, to see whether that child may be killed.
#[test]
fn a_crash_leaves_no_envoy_stopped() {
    let lab = Lab::new();
    let keeper = lab.keeper().start();
    let envoy = keeper.envoy();
    signal(envoy, Signal::SIGSTOP);
    keeper.crash(Signal::SIGABRT);
    lab.assert_updates_arrive();
    assert_eq!(keeper.envoy(), envoy);
}

/// A crash in the middle of a signal's handler leaves that signal blocked.
#[test]
fn a_signal_that_is_blocked_at_the_start_is_still_heard() {
    let lab = Lab::new();
    let keeper = lab.keeper().through(&["env", "--block-signal=CHLD"]).start();
    let envoy = keeper.envoy();
    signal(envoy, Signal::SIGKILL);
    keeper.await_log("was killed by SIGKILL");
    keeper.await_successor(envoy);
}

#[test]
fn a_paused_keeper_holds_up_no_traffic_at_the_loudest_log_level() {
    let lab = Lab::new();
    let keeper = lab.keeper().envoy_args("-l trace").start();
    let load = lab.load();
    keeper.signal(Signal::SIGSTOP);
    let before = load.served();
    soon("far more than a pipe holds is logged", || load.served() > before + 200);
    keeper.signal(Signal::SIGCONT);
    load.assert_nothing_lost();
}

#[test]
fn a_keeper_that_crashes_soon_after_each_start_backs_off() {
    let lab = Lab::new();
    let keeper = lab.keeper().start();
    let (load, envoy) = (lab.load(), keeper.envoy());
    let pause = |_| {
        std::thread::sleep(Duration::from_millis(600));
        let start = Instant::now();
        keeper.crash(Signal::SIGABRT);
        start.elapsed()
    };
    assert!((0..12).map(pause).max() > Some(secs(3)));
    assert_eq!(keeper.envoy(), envoy);
    load.assert_nothing_lost();
}

/// A debug build's loop hangs on SIGPROF.
#[test]
fn a_keeper_whose_loop_is_stuck_starts_itself_again() {
    let lab = Lab::new();
    let keeper = lab.keeper().start();
    let (load, envoy) = (lab.load(), keeper.envoy());
    keeper.signal(Signal::SIGPROF);
    within(secs(90), "the keeper is back", || keeper.log().contains("its loop is stuck"));
    keeper.await_health(200, "ok");
    lab.assert_updates_arrive();
    assert_eq!(keeper.envoy(), envoy);
    load.assert_nothing_lost();
}

#[test]
fn an_envoy_whose_start_a_crash_of_the_keeper_cuts_short_has_not_crashed() {
    for millis in [0, 1, 2, 4, 8, 16] {
        let lab = Lab::new();
        let keeper = lab.keeper().start();
        let old = keeper.envoy();
        signal(old, Signal::SIGKILL);
        assert!((0..10_000_000).any(|_| keeper.log().contains("was killed")));
        std::thread::sleep(Duration::from_millis(millis));
        keeper.signal(Signal::SIGABRT);
        keeper.await_log("SIGABRT");
        keeper.await_successor(old);
        assert_eq!(keeper.metric("crashes_total"), Some(0.0), "the counters began again");
    }
}
