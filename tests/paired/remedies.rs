//! A listener that Envoy refuses gets the true remedy, and following it makes the proxy serve.

use lab::process::sh;
use lab::xds::Feature;
use lab::*;

use crate::job::isolate;

/// Consul sends a refused listener again after each of the keeper's rechecks.
const RECHECK: &str = "--recheck-interval 200ms";

/// Waits for the remedy, has `follow` carry it out, and waits until requests are served.
#[track_caller]
fn assert_remedy_works(lab: &Lab, keeper: &Keeper, remedy: &str, follow: &str) {
    keeper.await_condition("missing_listener", remedy);
    assert_eq!(traffic::edition(lab.layout.inbound), None);
    sh(follow);
    lab.assert_updates_arrive();
    keeper.await_health(200, "ok");
}

#[test]
fn port_443_needs_the_capability_and_not_a_free_port() {
    isolate();
    let mut lab = Lab::new();
    lab.layout.inbound = lab.at(443);
    lab.set_layout(Some(lab.layout));
    let with = |capabilities| {
        lab.keeper().through(&["setpriv", "--bounding-set", capabilities, "--inh-caps", "-all"])
    };
    let keeper = with("-net_bind_service").spawn();
    keeper.await_condition("missing_listener", "CapabilityBoundingSet=CAP_NET_BIND_SERVICE");
    assert!(!keeper.get("/health").1.contains("Free that"));
    drop(keeper);
    let _keeper = with("+net_bind_service").start();
    lab.assert_updates_arrive();
}

#[test]
fn an_access_log_needs_a_folder_that_exists_and_can_be_written() {
    isolate();
    let lab = Lab::new();
    let (volume, folder) = (lab.arg("volume"), lab.arg("volume/logs"));
    sh(&format!("mkdir {volume} && mount -t tmpfs none {volume}"));
    let log_to = |name| {
        let settings = json!({"path": format!("{folder}/{name}")});
        let log = Feature::AccessLog("extensions.access_loggers.file.v3.FileAccessLog", settings);
        lab.xds.edit(|mesh| mesh.features = vec![log]);
    };
    log_to("first.log");
    let keeper = lab.keeper().args(RECHECK).spawn();
    assert_remedy_works(
        &lab,
        &keeper,
        &format!("Make the folder {folder},"),
        &format!("mkdir {folder}"),
    );
    drop(keeper);

    sh(&format!("mount -o remount,ro {volume}"));
    log_to("second.log");
    let keeper = lab.keeper().args(RECHECK).spawn();
    let follow = format!("mount -o remount,rw {volume}");
    assert_remedy_works(&lab, &keeper, &format!("ReadWritePaths={folder} "), &follow);
    sh(&format!("umount --lazy {volume}"));
}

#[test]
fn an_address_that_the_machine_does_not_have_is_not_called_taken() {
    isolate();
    let mut lab = Lab::new();
    lab.layout.inbound = "192.0.2.1:21000".parse().unwrap();
    lab.set_layout(Some(lab.layout));
    let keeper = lab.keeper().args(RECHECK).spawn();
    let follow = "ip address add 192.0.2.1/32 dev lo";
    assert_remedy_works(&lab, &keeper, "Give this machine that address", follow);
}
