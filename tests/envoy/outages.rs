use std::net::TcpListener;

use lab::gateway::{Gateway, Mode};
use lab::traffic::Connection;
use lab::xds::{ABORTED, Code, Status, Xds};
use lab::*;

use crate::BRISK;

fn fail_with(lab: &Lab, status: Status) {
    lab.xds.edit(|mesh| mesh.fault = Some(status));
}

#[test]
fn an_outage_is_a_warning_and_consul_sees_only_the_schedule() {
    let lab = Lab::new();
    let keeper = lab.keeper().args("--retry-backoff 200ms --retry-max-backoff 800ms").start();
    let load = lab.load();
    fail_with(&lab, Status::unavailable("no resolver"));
    assert!(keeper.await_health(200, "consul_unreachable").contains("no resolver (code 14)"));
    within(secs(30), "the keeper keeps trying", || lab.xds.streams().len() > 10);
    assert!(keeper.has_health(200, "consul_unreachable") && keeper.is_ready());
    let streams = lab.xds.streams();
    let gaps: Vec<u128> =
        streams[1..].windows(2).map(|pair| (pair[1].opened - pair[0].opened).as_millis()).collect();
    assert!(gaps[0] >= 200 && gaps[1..].iter().all(|gap| *gap >= 400), "{gaps:?}");
    lab.xds.edit(|mesh| mesh.fault = None);
    keeper.await_health(200, "ok");
    lab.assert_updates_arrive();
    load.assert_nothing_lost();
}

#[test]
fn each_grace_turns_its_own_fault_critical() {
    let lab = Lab::new();
    let keeper = lab.keeper().args(BRISK).args("--outage-grace 2s --auth-grace 2s").start();
    for (status, reason) in [
        (Status::internal("broken"), "consul_unreachable"),
        (Status::permission_denied("Permission denied"), "permission_denied"),
    ] {
        fail_with(&lab, status);
        keeper.await_health(200, reason);
        keeper.await_health(503, reason);
    }
    lab.set_layout(None);
    lab.xds.edit(|mesh| mesh.fault = None);
    keeper.await_health(503, "no_config");
    lab.set_layout(Some(lab.layout));
    keeper.await_health(200, "ok");
}

#[test]
fn used_up_attempts_drain_and_exit_69() {
    let lab = Lab::new();
    let mut keeper =
        lab.keeper().args(BRISK).args("--retry-attempts 4 --shutdown-timeout 1m").start();
    let mut long = Connection::established(lab.layout.tcp);
    fail_with(&lab, Status::unavailable("away"));
    keeper.await_health(503, "stopping");
    long.request().unwrap();
    keeper.await_log("--retry-attempts 4 is used up");
    drop(long);
    assert_eq!(keeper.process.exit_code(SOON), Some(69));
    assert!(lab.xds.streams_ended_with(Code::Unavailable) >= 4);
}

#[test]
fn nomads_socket_may_be_absent_refuse_hang_up_or_be_made_anew() {
    let lab = Lab::new();
    let path = lab.path("grpc.sock");
    lab.write_bootstrap(FIRST, |bootstrap| {
        *agent_address(bootstrap) = json!({"pipe": {"path": path}});
    });
    let keeper = lab.keeper().args(BRISK).spawn();
    keeper.await_condition("consul_unreachable", "No such file");
    let socket = Gateway::unix(&lab.xds, &path, Mode::Pass);
    keeper.await_health(200, "ok");
    let load = lab.load();
    drop(socket);
    keeper.await_condition("consul_unreachable", "refused");
    let socket = Gateway::unix(&lab.xds, &path, Mode::HangUp);
    keeper.await_condition("consul_unreachable", "closed at once");
    drop(socket);
    let _socket = Gateway::unix(&lab.xds, &path, Mode::Pass);
    keeper.await_health(200, "ok");
    lab.assert_updates_arrive();
    load.assert_nothing_lost();
}

#[test]
fn every_address_is_tried_and_code_8_moves_on() {
    let lab = Lab::new();
    let full = Xds::start(lab.at(8602));
    full.grant(FIRST);
    full.edit(|mesh| mesh.fault = Some(Status::resource_exhausted("too many xDS streams")));
    let (dead, mute) = (lab.at(8600), TcpListener::bind(lab.at(8601)).unwrap());
    let addresses = [dead, mute.local_addr().unwrap(), full.address, lab.xds.address]
        .map(|address| address.to_string());
    let _keeper = lab.keeper().option("GRPC_ADDR", addresses.join(", ")).start();
    assert_eq!(full.streams_ended_with(Code::ResourceExhausted), 1);
    lab.assert_updates_arrive();
}

#[test]
fn a_bootstrap_that_names_a_new_address_ends_an_outage() {
    let lab = Lab::new();
    let point_at = |port| {
        lab.write_bootstrap(FIRST, |bootstrap| {
            *agent_address(bootstrap) = socket_address(lab.at(port));
        });
    };
    let old_way = Gateway::tcp(&lab.xds, lab.at(8600), Mode::Pass);
    point_at(8600);
    let keeper = lab.keeper().args(BRISK).start();
    let (load, old) = (lab.load(), keeper.envoy());
    drop(old_way);
    keeper.await_health(200, "consul_unreachable");
    point_at(8502);
    keeper.await_successor(old);
    lab.assert_updates_arrive();
    load.assert_nothing_lost();
}

#[test]
fn ipv6_works_towards_consul_and_for_health() {
    let lab = Lab::new();
    let free = || TcpListener::bind("[::1]:0").unwrap().local_addr().unwrap();
    let (grpc, listen) = (free(), free());
    let gateway = Gateway::tcp(&lab.xds, grpc, Mode::Pass);
    lab.write_bootstrap(FIRST, |bootstrap| *agent_address(bootstrap) = socket_address(grpc));
    let _keeper = lab.keeper().option("LISTEN", listen).spawn();
    keeper::Routes(listen).await_health(200, "ok");
    assert_eq!(gateway.accepted(), 1);
}

#[test]
fn code_10_again_and_again_is_a_stale_registration_and_once_is_not() {
    let lab = Lab::new();
    let keeper = lab
        .keeper()
        .args("--retry-backoff 2s --retry-max-backoff 2s --auth-grace 1s --recheck-interval 100ms")
        .start();
    fail_with(&lab, Status::aborted(ABORTED));
    soon("the stream is ended", || lab.xds.streams_ended_with(Code::Aborted) == 1);
    lab.xds.edit(|mesh| mesh.fault = None);
    throughout(secs(5), "one is harmless", || keeper.get("/health").0 == 200);
    assert!(!keeper.log().contains("registration_stale"));

    // Both tokens die together, and only the stream's token is replaced.
    lab.xds.revoke(FIRST);
    keeper.await_health(503, "acl_not_found");
    fail_with(&lab, Status::aborted(ABORTED));
    lab.supply("second");
    assert!(keeper.await_health(503, "registration_stale").contains("--http-addr"));
    lab.xds.edit(|mesh| mesh.fault = None);
    keeper.await_health(200, "ok");
}

#[test]
fn a_required_listener_keeps_readiness_failing_while_it_is_missing() {
    let lab = Lab::new();
    let without = Some(Layout { outbound: None, ..lab.layout });
    lab.set_layout(without);
    let keeper = lab.keeper().args("--require-listener outbound_listener").spawn();
    assert!(keeper.await_health(503, "missing_listener").contains("outbound_listener"));
    throughout(
        secs(1),
        "Envoy is not ready",
        || matches!(keeper.get("/ready"), (503, body) if body.contains("outbound_listener")),
    );
    lab.set_layout(Some(lab.layout));
    keeper.await_health(200, "ok");
    let old = keeper.envoy();
    keeper.signal(Signal::SIGHUP);
    throughout(secs(2), "a restart does not disturb readiness", || keeper.is_ready());
    keeper.await_successor(old);
    lab.set_layout(without);
    keeper.await_health(503, "missing_listener");
}
