//! Real Envoy for arm64, whose shared memory has another layout, hot-restarts under QEMU.

use lab::process::{is_running, proc_file, signal};
use lab::traffic::Connection;
use lab::*;

/// Under emulation a start takes many seconds.
const SLOW: std::time::Duration = secs(180);

#[test]
fn it_hot_restarts_with_no_request_lost_also_after_a_child_has_died() {
    let lab = Lab::with_envoy("envoy-1.36.4-arm64");
    let keeper = lab.keeper().args("--restart-timeout 3m").spawn();
    keeper.await_health_within(SLOW, 200, "ok");
    assert!(proc_file(keeper.envoy(), "cmdline").starts_with("qemu-aarch64"));
    assert_eq!(std::fs::metadata(keeper.shared_memory()).unwrap().len(), 120);
    let (load, mut token) = (lab.load(), FIRST);
    for (next, is_child_killed) in [("second", false), ("third", true), ("fourth", false)] {
        let (old, mut long) = (keeper.envoy(), Connection::established(lab.layout.tcp));
        if is_child_killed {
            lab.xds.withhold("RouteConfiguration");
        }
        let streams = lab.xds.streams().len();
        lab.supply(next);
        if is_child_killed {
            // The probe, the parent's stream, and the child's. The child leaves a flag set.
            within(SLOW, "the child has its stream", || lab.xds.streams().len() >= streams + 3);
            let child = keeper.await_child(old);
            signal(child, Signal::SIGKILL);
            soon("it is gone", || !is_running(child));
            lab.xds.edit(|mesh| mesh.withhold = None);
        }
        within(SLOW, "another Envoy serves", || keeper.envoy() != old);
        lab.xds.revoke(std::mem::replace(&mut token, next));
        throughout(secs(2), "the connection lives", || long.request().is_ok());
        drop(long);
        within(SLOW, "the old Envoy is gone", || !is_running(old));
        keeper.await_health(200, "ok");
        lab.assert_updates_arrive();
    }
    load.assert_nothing_lost();
}
