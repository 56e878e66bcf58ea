//! Under a CPU limit, a stuck worker is still told from a saturated one.

use std::io::Write;
use std::net::TcpStream;

use lab::host::Cgroup;
use lab::process::is_running;
use lab::*;

#[test]
fn a_stuck_worker_is_noticed_although_it_gets_little_cpu() {
    let group = Cgroup::with_cpu(5);
    let lab = Lab::new();
    lab.xds.edit(|mesh| {
        mesh.lua = Some(
            "function envoy_on_request(r) while r:headers():get(':path') == '/spin' do end end",
        )
    });
    let keeper = lab.keeper().start();
    let envoy = keeper.envoy();
    group.add(envoy);
    let mut client = TcpStream::connect(lab.layout.inbound).unwrap();
    client.write_all(b"GET /spin HTTP/1.1\r\nhost: web\r\n\r\n").unwrap();
    let _release = lab.hold_main_thread();
    within(secs(60), "it is ended", || !is_running(envoy));
}

#[test]
fn a_saturated_worker_is_left_alone_although_it_gets_little_cpu() {
    let group = Cgroup::with_cpu(5);
    let lab = Lab::new();
    let keeper = lab.keeper().start();
    let envoy = keeper.envoy();
    let loads: Vec<_> = (0..10).map(|_| lab.load()).collect();
    group.add(envoy);
    let _release = lab.hold_main_thread();
    keeper.await_health(200, "envoy_busy");
    throughout(secs(24), "it serves on", || keeper.has_health(200, "envoy_busy"));
    loads.into_iter().for_each(|load| load.assert_nothing_lost());
}
