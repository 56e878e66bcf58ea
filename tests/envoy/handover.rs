//! A new Envoy takes over only once it is complete, and the old one is kept for its clients.

use std::time::Duration;

use lab::process::is_running;
use lab::traffic::{Connection, Load};
use lab::*;

#[test]
fn configuration_that_arrives_around_the_deadline_costs_no_request() {
    let lab = Lab::new();
    lab.xds.edit(|mesh| mesh.without_listeners = vec!["public_listener", "outbound_listener"]);
    let keeper = lab.keeper().args("--restart-timeout 2s").start();
    let load = Load::without_keep_alive(lab.layout.tcp);
    for early in [120, 60, 40, 25, 15, 10, 5, 0] {
        keeper.await_one_generation();
        let serving = keeper.envoy();
        lab.xds.withhold("Listener");
        keeper.signal(Signal::SIGHUP);
        let child = keeper.await_child(serving);
        std::thread::sleep(Duration::from_millis(2000 - early));
        lab.xds.edit(|mesh| mesh.withhold = None);
        soon("the child serves or is gone", || !is_running(child) || keeper.envoy() == child);
        keeper.await_successor(serving);
    }
    assert_eq!(keeper.metric("crashes_total"), Some(0.0));
    load.assert_nothing_lost();
}

#[test]
fn a_child_without_its_routes_does_not_take_over_when_its_own_wait_runs_out() {
    on_each_envoy(|lab| {
        let keeper = lab.keeper().start();
        let (load, old) = (lab.load(), keeper.envoy());
        lab.xds.withhold("RouteConfiguration");
        keeper.signal(Signal::SIGHUP);
        let child = keeper.await_child(old);
        keeper.await_condition("restart_pending", "it lacks the RouteConfiguration routes");
        throughout(secs(15), "the parent serves", || keeper.envoy() == old);
        lab.xds.edit(|mesh| mesh.withhold = None);
        assert_eq!(keeper.await_successor(old), child);
        load.assert_nothing_lost();
    });
}

#[test]
fn an_upstream_that_never_gets_endpoints_does_not_fail_a_restart() {
    on_each_envoy(|lab| {
        let keeper = lab.keeper().start();
        let (load, old) = (lab.load(), keeper.envoy());
        lab.xds.edit(|mesh| mesh.silent_upstream = true);
        lab.supply("second");
        keeper.await_successor(old);
        keeper.await_health(200, "ok");
        let restarts = ["succeeded", "failed"]
            .map(|outcome| keeper.metric(&format!("restarts_total{{outcome=\"{outcome}\"}}")));
        assert_eq!(restarts, [Some(1.0), Some(0.0)]);
        load.assert_nothing_lost();
    });
}

#[track_caller]
fn assert_a_restart_and_a_stop_wait(mut keeper: Keeper, mut long: Connection) {
    let old = keeper.envoy();
    keeper.signal(Signal::SIGHUP);
    keeper.await_successor(old);
    throughout(secs(1), "the connection outlives the restart", || long.request().is_ok());
    keeper.signal(Signal::SIGTERM);
    throughout(secs(1), "and the stop", || long.request().is_ok());
    drop(long);
    assert_eq!(keeper.process.exit_code(SOON), Some(0));
}

#[test]
fn connections_on_the_admin_ports_number_at_another_address_are_waited_for() {
    let (lab, other) = (Lab::new(), Lab::new());
    lab.set_layout(Some(Layout { tcp: other.at(19000), ..lab.layout }));
    let keeper = lab.keeper().args("--shutdown-timeout 1m").start();
    assert_a_restart_and_a_stop_wait(keeper, Connection::established(other.at(19000)));
}

#[test]
fn connections_of_a_listener_that_was_removed_are_waited_for() {
    let lab = Lab::new();
    let keeper = lab.keeper().args("--shutdown-timeout 1m").start();
    let long = Connection::established(lab.layout.tcp);
    lab.xds.edit(|mesh| mesh.without_listeners = vec!["tcp_listener"]);
    soon("the listener is closed", || Connection::open(lab.layout.tcp).is_err());
    assert_a_restart_and_a_stop_wait(keeper, long);
}

#[test]
fn a_stray_sigterm_to_the_parent_is_not_taken_for_a_handover() {
    let lab = Lab::new();
    let keeper = lab.keeper().start();
    let (load, old) = (lab.load(), keeper.envoy());
    process::signal(old, Signal::SIGTERM);
    keeper.signal(Signal::SIGHUP);
    let new = keeper.await_successor(old);
    keeper.await_one_generation();
    assert_eq!((keeper.envoy(), lab.admin("/ready")), (new, Some("LIVE\n".into())));
    load.assert_nothing_lost();
}

#[test]
fn with_an_unknown_hot_restart_version_tokens_rotate_in_place_and_doctor_says_so() {
    let lab = Lab::new();
    let real = lab.envoy.display();
    let later = format!("[ $1 != --hot-restart-version ] || exec echo 12.104\nexec {real} \"$@\"");
    let (status, said) = lab.keeper().option("ENVOY", lab.script("later", &later)).doctor();
    assert!(status == 0 && said.contains("in place") && said.contains("12.104"), "{said}");
    let warns = lab.script("warns", &format!("echo a warning >&2\nexec {real} \"$@\""));
    let (_, said) = lab.keeper().option("ENVOY", warns).doctor();
    assert!(said.contains("ok   hot restart"), "{said}");

    // Envoy's hot-restart version is the second word of the shared memory.
    let keeper = lab.keeper().start();
    let file = std::fs::OpenOptions::new().write(true).open(keeper.shared_memory()).unwrap();
    std::os::unix::fs::FileExt::write_all_at(&file, &12_u64.to_ne_bytes(), 8).unwrap();
    let (envoy, load) = (keeper.envoy(), lab.load());
    lab.supply("second");
    keeper.await_token("second");
    lab.xds.revoke(FIRST);
    keeper.await_in_place("12.104");
    lab.assert_updates_arrive();
    assert_eq!(keeper.envoys(), [envoy]);
    load.assert_nothing_lost();
}
