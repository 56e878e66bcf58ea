//! Health passes only when the proxy works, fails only when it does not, and names the cause.

use lab::xds::Status;
use lab::*;

use crate::{BRISK, write_bootstrap_with_listener};

#[test]
fn an_envoy_that_has_given_up_waiting_for_consul_is_not_ready() {
    let lab = Lab::new();
    lab.set_layout(None);
    // The bootstrap has a static listener, such as one for metrics.
    write_bootstrap_with_listener(&lab, lab.at(9102), json!({}));
    let mut bootstrap: Value =
        serde_json::from_slice(&std::fs::read(lab.path("bootstrap.json")).unwrap()).unwrap();
    for source in ["lds_config", "cds_config"] {
        bootstrap["dynamic_resources"][source]["initial_fetch_timeout"] = "0.2s".into();
    }
    lab.write("bootstrap.json", bootstrap.to_string());
    let keeper = lab.keeper().spawn();
    keeper.await_log("is serving");
    throughout(secs(2), "Envoy is not ready", || {
        !keeper.is_ready() && keeper.has_health(503, "starting")
    });
    lab.set_layout(Some(lab.layout));
    keeper.await_health(200, "ok");
}

#[test]
fn a_proxy_whose_only_listener_cannot_bind_is_not_ready_and_names_the_port() {
    let lab = Lab::new();
    lab.xds.edit(|mesh| mesh.without_listeners = vec!["public_listener", "outbound_listener"]);
    let taken = std::net::TcpListener::bind(lab.layout.tcp).unwrap();
    let keeper = lab.keeper().args("--recheck-interval 200ms").spawn();
    let detail = keeper.await_health(503, "missing_listener");
    assert!(
        detail.contains(&lab.layout.tcp.to_string()) && detail.contains("Free that address"),
        "{detail}"
    );
    assert!(!keeper.is_ready());
    drop(taken);
    keeper.await_health(200, "ok");
}

#[test]
fn code_3_is_an_unsupported_envoy() {
    let lab = Lab::new();
    let keeper = lab.keeper().args(BRISK).args("--auth-grace 2s").start();
    lab.xds.edit(|mesh| mesh.fault = Some(Status::invalid_argument("Envoy 1.1.0 is too old")));
    assert!(keeper.await_health(200, "envoy_unsupported").contains("is too old"));
    keeper.await_health(503, "envoy_unsupported");
}

#[test]
fn a_consul_that_answers_and_hangs_up_is_an_outage_that_backs_off() {
    let lab = Lab::new();
    let keeper = lab.keeper().args("--outage-grace 4s").start();
    lab.xds.edit(|mesh| mesh.flap = Some(Status::unavailable("going away")));
    keeper.await_health(503, "consul_unreachable");
    assert_eq!(keeper.log().matches("health is passing ok").count(), 1);
    assert!(lab.xds.streams().len() < 12, "{} streams", lab.xds.streams().len());
    lab.xds.edit(|mesh| mesh.flap = None);
    keeper.await_health(200, "ok");
}
