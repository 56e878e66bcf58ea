//! Envoy's connections to its own listeners are no clients.

use lab::process::is_running;
use lab::traffic::Connection;
use lab::*;

#[test]
fn a_drain_and_a_stop_do_not_wait_for_envoys_own_connections() {
    for over_tcp in [false, true] {
        let lab = Lab::new();
        lab.stream_metrics_to_itself(over_tcp);
        let keeper = lab.keeper().args("--shutdown-timeout 1m").start();
        lab.assert_waits_only_for_clients(keeper);
    }
}

#[test]
fn nor_for_one_that_the_child_opened_before_the_handover() {
    let lab = Lab::new();
    lab.stream_metrics_to_itself(true);
    let keeper = lab.keeper().start();
    let (old, client) = (keeper.envoy(), Connection::established(lab.layout.tcp));
    lab.xds.withhold("RouteConfiguration");
    keeper.signal(Signal::SIGHUP);
    keeper.await_child(old);
    soon("the child streams to its parent", || {
        keeper.full_status()["generations"][0]["connections"] == 2
    });
    lab.xds.edit(|mesh| mesh.withhold = None);
    keeper.await_successor(old);
    drop(client);
    soon("the old Envoy is gone", || !is_running(old));
}
