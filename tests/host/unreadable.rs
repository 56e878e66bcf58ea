//! A file capability hides Envoy's descriptors from its own user, and the keeper copes with that.

use lab::process::{is_running, outcome, sh};
use lab::traffic::Connection;
use lab::*;

use crate::copied_programs;

const AS_USER: [&str; 6] = ["setpriv", "--reuid", "102", "--regid", "102", "--clear-groups"];

fn start(lab: &Lab) -> Keeper {
    let launch = copied_programs(lab).args("--shutdown-timeout 1m");
    sh(&format!("setcap cap_net_bind_service=+ep {}", lab.arg("envoy")));
    let keeper = launch.through(&AS_USER).start();
    let mut list = std::process::Command::new(AS_USER[0]);
    list.args(&AS_USER[1..]).args(["ls", &format!("/proc/{}/fd", keeper.envoy())]);
    assert_ne!(outcome(&mut list).0, 0, "the descriptors can be read after all");
    keeper
}

#[test]
fn a_drain_and_a_stop_wait_for_their_clients_and_no_longer() {
    let lab = Lab::new();
    lab.write_bootstrap(FIRST, |bootstrap| {
        bootstrap["stats_config"] = json!({"stats_matcher": {"reject_all": true}});
    });
    let mut keeper = start(&lab);
    let (old, mut client) = (keeper.envoy(), Connection::established(lab.layout.tcp));
    let load = lab.load();
    keeper.signal(Signal::SIGHUP);
    keeper.await_successor(old);
    throughout(secs(2), "the client outlives the restart", || client.request().is_ok());
    let mut later = Connection::established(lab.layout.tcp);
    drop(client);
    soon("the old Envoy is gone", || !is_running(old));
    load.assert_nothing_lost();
    keeper.signal(Signal::SIGTERM);
    throughout(secs(2), "the client outlives the stop", || later.request().is_ok());
    drop(later);
    assert_eq!(keeper.process.exit_code(SOON), Some(0));
}
