//! A transparent proxy works behind the rules that Consul's CNI plugin would set.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use lab::host::isolate;
use lab::keeper::Launch;
use lab::process::{run, sh};
use lab::traffic::Load;
use lab::*;

/// Nothing listens on this virtual IP of the mesh, so only the redirect can lead to an answer.
const VIRTUAL_IP: ([u8; 4], u16) = ([240, 0, 0, 1], 80);

/// Makes a lab whose connections are redirected to Envoy's outbound listener, except those of
/// uid 101 and those to 127.0.0.1.
fn redirected_lab() -> Lab {
    isolate();
    let lab = Lab::new();
    lab.set_layout(Some(Layout { outbound: Some(([127, 0, 0, 1], 15001).into()), ..lab.layout }));
    // The test itself, as root, must still reach the lab's own address.
    sh(&format!(
        "ip addr add 10.77.0.1 dev lo && ip route add 240.0.0.0/4 dev lo src 10.77.0.1 && \
         nft 'add table ip mesh; \
         add chain ip mesh out {{ type nat hook output priority -100; }}; \
         add rule ip mesh out meta skuid 101 return; \
         add rule ip mesh out ip daddr 127.0.0.1 return; \
         add rule ip mesh out meta skuid 0 ip daddr {} return; \
         add rule ip mesh out ip protocol tcp redirect to :15001'",
        lab.ip
    ));
    // The checkout may lie where other users cannot go.
    run(Command::new("cp").args([&keeper::program(), &lab.envoy, &lab.path("")]));
    fs::set_permissions(lab.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    lab
}

fn as_user<'a>(lab: &'a Lab, uid: &str) -> Launch<'a> {
    let launch = lab.keeper().program(lab.path("envoy-keeper")).option("ENVOY", lab.arg("envoy"));
    launch.through(&["setpriv", "--reuid", uid, "--regid", uid, "--clear-groups"])
}

#[test]
fn redirected_traffic_goes_through_a_rotation_in_both_modes() {
    for mode in ["hot-restart", "in-place"] {
        let lab = redirected_lab();
        let flags = format!("--rotation {mode} --require-listener outbound_listener");
        let keeper = as_user(&lab, "101").args(flags).start();
        let (envoy, load) = (keeper.envoy(), Load::start(VIRTUAL_IP.into()));
        lab.supply("second");
        keeper.await_token("second");
        if mode == "hot-restart" {
            keeper.await_successor(envoy);
            keeper.await_one_generation();
        }
        lab.xds.revoke(FIRST);
        let edition = lab.xds.publish();
        soon("an update arrives", || {
            traffic::edition(SocketAddr::from(VIRTUAL_IP)) == Some(edition)
        });
        assert!(keeper.has_health(200, "ok"));
        load.assert_nothing_lost();
    }
}

#[test]
fn under_another_uid_health_and_doctor_name_the_redirect() {
    let lab = redirected_lab();
    let keeper = as_user(&lab, "102").spawn();
    assert!(keeper.await_health(503, "redirected").contains("101"));
    let (status, said) = as_user(&lab, "102").doctor();
    assert!(status == 78 && said.contains("FAIL user"), "{said}");
}
