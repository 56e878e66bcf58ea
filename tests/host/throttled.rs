//! Under a CPU limit, a stuck worker is still told from a saturated one.

use std::time::Instant;

use lab::host::Cgroup;
use lab::process::is_running;
use lab::traffic::Connection;
use lab::*;

#[test]
fn a_stuck_worker_is_noticed_although_it_gets_little_cpu() {
    let group = Cgroup::with_cpu(5);
    let lab = Lab::new();
    lab.xds.edit(|mesh| mesh.lua = Some(SPIN));
    let keeper = lab.keeper().start();
    let envoy = keeper.envoy();
    group.add(envoy);
    let _client = lab.spin();
    let _release = lab.hold_main_thread();
    within(secs(60), "Envoy is ended", || !is_running(envoy));
}

#[test]
fn a_saturated_worker_is_left_alone_although_it_gets_little_cpu() {
    let group = Cgroup::with_cpu(5);
    let lab = Lab::new();
    let keeper = lab.keeper().start();
    let connections = [(); 100].map(|()| Connection::established(lab.layout.inbound));
    group.add(keeper.envoy());
    let _release = lab.hold_main_thread();
    // These clients never pause, so the worker never sleeps.
    let end = Instant::now() + secs(30);
    std::thread::scope(|scope| {
        for mut connection in connections {
            scope.spawn(move || {
                while Instant::now() < end {
                    connection.request().unwrap();
                }
            });
        }
    });
    assert!(keeper.has_health(200, "envoy_busy"));
}
