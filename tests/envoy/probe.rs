//! Consul cannot tell the probe from Envoy. Health warns of a token that gets no verdict.

use lab::*;

#[test]
fn the_probe_sends_envoys_own_node_and_doctor_its_version() {
    let lab = Lab::new();
    lab.xds.edit(|mesh| mesh.has_version_constraint = true);
    let keeper = lab.keeper().args("--rotation in-place").start();
    lab.supply("second");
    soon("the token has moved", || lab.xds.streams().len() == 3 && lab.xds.feeds_only("second"));
    let streams = lab.xds.streams();
    assert!(streams[0].node.is_some() && streams[0].node == streams[1].node);
    drop(keeper);

    lab.xds.edit(|mesh| mesh.hold = secs(30));
    let (status, said) = lab.keeper().doctor();
    assert!(status == 0 && said.contains("Consul configures this proxy"), "{said}");
}

#[test]
fn a_stream_that_consul_holds_for_30_seconds_proves_the_token_with_no_warning() {
    let lab = Lab::new();
    let keeper = lab.keeper().args("--rotation in-place").start();
    lab.xds.edit(|mesh| mesh.hold = secs(30));
    lab.supply("superseded");
    soon("the token is probed", || lab.xds.streams().len() == 2);
    lab.supply("second");
    soon("the next does not wait for it", || lab.xds.streams().len() == 3);
    throughout(secs(25), "all is well", || {
        keeper.has_health(200, "ok") && lab.xds.feeds_only(FIRST)
    });
    soon("the token has moved", || lab.xds.streams().len() == 4 && lab.xds.feeds_only("second"));
}

#[test]
fn a_token_that_stays_unproven_is_a_warning() {
    let lab = Lab::new();
    let keeper = lab.keeper().start();
    lab.xds.edit(|mesh| mesh.hold = secs(3600));
    lab.supply("second");
    let detail = keeper.await_health_within(secs(70), 200, "candidate_unproven");
    assert!(
        detail.contains(&keeper::fingerprint("second")) && lab.xds.feeds_only(FIRST),
        "{detail}"
    );
    lab.xds.edit(|mesh| mesh.hold = secs(0));
    keeper.await_token("second");
    keeper.await_health(200, "ok");
}
