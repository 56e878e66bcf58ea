//! Upgrades of the .deb under a real systemd.

use std::path::PathBuf;

use lab::traffic::Connection;
use lab::*;

use crate::machine::Machine;

#[test]
fn a_package_upgrade_costs_no_request_and_spares_a_keeper_that_is_too_old() {
    let package = crate::dist().join("*.deb");
    let machine = Machine::boot("");
    let Machine { lab, keeper, .. } = &machine;
    machine.install(&package);
    machine.sh(&crate::with_rhel_8s_filter("envoy-keeper@"));
    machine.sh("timeout 60 systemctl start envoy-keeper@web || systemctl status envoy-keeper@web");
    let pids = || machine.sh("systemctl show --value -p MainPID envoy-keeper@web");
    let (before, envoy, load) = (pids(), keeper.envoy(), lab.load());
    let program = format!("readlink /proc/{}/exe", before.lines().next().unwrap());

    machine.install(&package);
    // The link of a file that has been replaced ends in "(deleted)".
    soon("the new file runs", || machine.sh(&program) == "/usr/bin/envoy-keeper");
    keeper.await_health(200, "ok");
    assert_eq!((pids(), keeper.envoy()), (before, envoy));

    machine.rotate("second");
    load.assert_nothing_lost();
    let health = machine.sh("envoy-keeper health --socket /run/envoy-keeper/web/envoy-keeper.sock");
    assert!(health.contains("passing"));
    machine.sh("systemctl stop envoy-keeper@web");
    assert_eq!(machine.sh("systemctl show --value -p Result envoy-keeper@web"), "success");
}

#[test]
#[ignore = "`make upgrade` builds the package that it needs, and runs it"]
fn the_package_upgrades_the_running_last_release_and_costs_no_request() {
    let released = PathBuf::from(std::env::var("RELEASED_PACKAGE").expect("run `make upgrade`"));
    let package = crate::dist().join("*.deb");
    let machine = Machine::boot("");
    let Machine { lab, keeper, .. } = &machine;
    let is_version = |version: &str| {
        keeper.get("/metrics").1.contains(&format!("envoy_keeper_info{{version=\"{version}\""))
    };
    machine.install(&released);
    machine.sh("timeout 60 systemctl start envoy-keeper@web");
    assert!(is_version("0.2.0"));
    let pid = machine.sh("systemctl show --value -p MainPID envoy-keeper@web");
    let unit = || machine.sh("systemctl show -p MainPID -p NRestarts -p SubState envoy-keeper@web");
    let (before, envoy, load) = (unit(), keeper.envoy(), lab.load());
    let mut long = Connection::established(lab.layout.tcp);

    let said = machine.install(&package);
    assert!(!said.contains("downgrading"), "{said}");
    let program = format!("readlink /proc/{pid}/exe");
    soon("the new file runs", || machine.sh(&program) == "/usr/bin/envoy-keeper");
    soon("it answers", || is_version(env!("CARGO_PKG_VERSION")));
    throughout(secs(10), "the same processes serve", || long.request().is_ok() && unit() == before);
    assert_eq!(keeper.envoy(), envoy);

    lab.xds.grant("second");
    machine.sh("echo second >/etc/envoy-keeper/token");
    keeper.await_token("second");
    lab.xds.revoke(FIRST);
    lab.assert_updates_arrive();
    long.request().unwrap();
    load.assert_nothing_lost();
    machine.sh("systemctl stop envoy-keeper@web");
    assert_eq!(machine.sh("systemctl show --value -p Result envoy-keeper@web"), "success");
}
