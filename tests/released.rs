//! The keeper of the last release, which `RELEASED_KEEPER` names, upgrades to this one.

use std::path::Path;

use lab::process::{is_running, sh, signal};
use lab::traffic::Connection;
use lab::*;

fn install(lab: &Lab, program: &Path) {
    let path = lab.arg("envoy-keeper");
    sh(&format!("install {} {path}.new && mv {path}.new {path}", program.display()));
}

#[test]
fn with_traffic_a_replay_cache_and_a_draining_parent_nothing_is_lost() {
    let released = std::env::var("RELEASED_KEEPER").expect("run `make upgrade`");
    on_each_envoy(|lab| {
        install(&lab, released.as_ref());
        let mut keeper = lab.keeper().program(lab.path("envoy-keeper")).start();
        let (load, parent) = (lab.load(), keeper.envoy());
        let mut long = Connection::established(lab.layout.tcp);
        lab.supply("second");
        let child = keeper.await_successor(parent);
        soon("a replay is possible", || keeper.status()["replay"]["usable"] == true);
        // From here on, the cache can only come from the old keeper.
        lab.xds.revoke(FIRST);
        lab.xds.revoke("second");
        keeper.await_health(503, "acl_not_found");

        install(&lab, &keeper::program());
        keeper.upgrade();
        throughout(secs(3), "all is as it was", || {
            long.request().is_ok() && keeper.has_health(503, "acl_not_found")
        });
        assert_eq!(keeper.envoy(), child);
        drop(long);
        soon("the parent is gone", || !is_running(parent));
        load.assert_nothing_lost();

        signal(child, Signal::SIGKILL);
        let replayed = keeper.await_successor(child);
        let load = lab.load();
        lab.supply("third");
        keeper.await_successor(replayed);
        keeper.await_health(200, "ok");

        install(&lab, released.as_ref());
        keeper.signal(Signal::SIGUSR2);
        keeper.await_log("version 3");
        lab.assert_updates_arrive();
        load.assert_nothing_lost();
        keeper.signal(Signal::SIGTERM);
        assert_eq!(keeper.process.exit_code(SOON), Some(0));
    });
}

#[test]
fn the_envoy_that_it_started_is_hot_restarted_by_this_one() {
    let (lab, released) = (Lab::new(), std::env::var("RELEASED_KEEPER").unwrap());
    install(&lab, released.as_ref());
    let keeper = lab.keeper().program(lab.path("envoy-keeper")).start();
    let (load, old) = (lab.load(), keeper.envoy());
    install(&lab, &keeper::program());
    keeper.upgrade();
    keeper.await_health(200, "ok");
    lab.supply("second");
    keeper.await_successor(old);
    soon("the old Envoy is gone", || !is_running(old));
    load.assert_nothing_lost();
}
