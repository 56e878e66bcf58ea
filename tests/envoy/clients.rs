//! A drain and a stop wait only for real clients.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use lab::process::is_running;
use lab::traffic::Connection;
use lab::xds::Feature;
use lab::*;

#[test]
fn a_drain_and_a_stop_do_not_wait_for_envoys_own_connections() {
    for over_tcp in [false, true] {
        let lab = Lab::new();
        lab.stream_metrics_to_itself(over_tcp);
        let keeper = lab.keeper().hot_restarting().args("--shutdown-timeout 1m").start();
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

#[test]
fn a_drain_waits_for_what_a_client_sent_before_it_left() {
    let lab = Lab::new();
    let server = TcpListener::bind(lab.at(9000)).unwrap();
    lab.switch_on([Feature::Server(lab.at(9000)), Feature::TcpListener(lab.at(9191))]);
    let keeper = lab.keeper().start();
    let (old, mut client) = (keeper.envoy(), TcpStream::connect(lab.at(9191)).unwrap());
    let (mut upstream, _) = server.accept().unwrap();
    upstream.shutdown(Shutdown::Write).unwrap();
    client.set_write_timeout(Some(secs(1))).unwrap();
    let sent: usize = std::iter::from_fn(|| client.write(&[0; 65536]).ok()).sum();
    drop(client);

    let mut received = 0;
    within(secs(60), "Envoy has closed the client's connection", || {
        received += upstream.read(&mut [0; 32 * 1024]).unwrap();
        lab.admin("/stats?filter=9191.downstream_cx_active").unwrap().contains(": 0")
    });

    keeper.signal(Signal::SIGHUP);
    keeper.await_successor(old);
    throughout(secs(3), "the old Envoy stays", || is_running(old));
    assert_eq!(received + upstream.read_to_end(&mut Vec::new()).unwrap(), sent);
    soon("the old Envoy is gone", || !is_running(old));
}
