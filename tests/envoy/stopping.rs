use std::time::Instant;

use lab::process::is_running;
use lab::traffic::Connection;
use lab::*;

use crate::write_bootstrap_with_listener;

#[test]
fn a_stop_drains_inbound_serves_outbound_and_leaves_nothing_behind() {
    for stop in [Signal::SIGTERM, Signal::SIGINT] {
        on_each_envoy(|lab| {
            let mut keeper = lab.keeper().args("--shutdown-timeout 1m").start();
            let (envoy, shared_memory) = (keeper.envoy(), keeper.shared_memory());
            assert!(shared_memory.exists());
            let mut long = Connection::established(lab.layout.tcp);
            let mut inbound = Connection::established(lab.layout.inbound);
            keeper.signal(stop);
            keeper.await_health(503, "stopping");
            soon("inbound clients are asked to leave", || inbound.request().unwrap().closing);
            throughout(secs(1), "outbound calls and open connections work", || {
                let outbound =
                    Connection::open(lab.layout.outbound.unwrap()).unwrap().request().unwrap();
                !outbound.closing && long.request().is_ok()
            });
            drop((long, inbound));
            assert_eq!(keeper.process.exit_code(secs(5)), Some(0));
            assert!(!is_running(envoy) && !shared_memory.exists());
        });
    }
}

#[test]
fn a_stop_lasts_at_least_the_delay_and_at_most_the_timeout() {
    on_each_envoy(|lab| {
        for (options, busy) in
            [("--shutdown-delay 2s --shutdown-timeout 1m", false), ("--shutdown-timeout 2s", true)]
        {
            let mut keeper = lab.keeper().args(options).start();
            let _long = busy.then(|| Connection::established(lab.layout.tcp));
            let start = Instant::now();
            keeper.signal(Signal::SIGTERM);
            assert_eq!(keeper.process.exit_code(secs(8)), Some(0));
            assert!(start.elapsed() >= secs(2));
        }
    });
}

#[test]
fn a_second_signal_ends_every_generation_at_once() {
    on_each_envoy(|lab| {
        let mut keeper = lab.keeper().args("--shutdown-delay 1m --shutdown-timeout 1m").start();
        let _long = Connection::established(lab.layout.tcp);
        let old = keeper.envoy();
        keeper.signal(Signal::SIGHUP);
        let (new, shared_memory) = (keeper.await_successor(old), keeper.shared_memory());
        keeper.signal(Signal::SIGTERM);
        keeper.await_health(503, "stopping");
        keeper.signal(Signal::SIGTERM);
        assert_eq!(keeper.process.exit_code(secs(4)), Some(0));
        assert!(!is_running(old) && !is_running(new) && !shared_memory.exists());
    });
}

#[test]
fn a_stop_needs_no_admin_port() {
    on_each_envoy(|lab| {
        let mut keeper = lab
            .keeper()
            .args("--shutdown-timeout 1m --retry-backoff 1m --retry-max-backoff 1m")
            .start();
        let shared_memory = keeper.shared_memory();
        write_bootstrap_with_listener(&lab, lab.layout.app, json!({}));
        keeper.await_condition("restart_pending", "exited");
        assert_eq!(lab.admin("/ready"), None);
        let mut long = Connection::established(lab.layout.tcp);
        keeper.signal(Signal::SIGTERM);
        throughout(secs(1), "the connection lives", || long.request().is_ok());
        drop(long);
        assert_eq!(keeper.process.exit_code(secs(5)), Some(0));
        assert!(!shared_memory.exists());
    });
}

#[test]
fn a_connection_that_opens_while_an_older_envoy_drains_is_waited_for_too() {
    let lab = Lab::new();
    let mut keeper = lab.keeper().args("--shutdown-timeout 1m").start();
    let (early, old) = (Connection::established(lab.layout.tcp), keeper.envoy());
    keeper.signal(Signal::SIGHUP);
    keeper.await_successor(old);
    keeper.signal(Signal::SIGTERM);
    throughout(secs(1), "both wait for the early connection", || keeper.generations().len() == 2);
    let mut late = Connection::established(lab.layout.outbound.unwrap());
    drop(early);
    throughout(secs(3), "the late connection lives", || late.request().is_ok());
    drop(late);
    assert_eq!(keeper.process.exit_code(secs(5)), Some(0));
}
