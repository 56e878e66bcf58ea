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
fn what_would_leave_a_new_envoy_with_nothing_stays_a_warning_in_consuls_words() {
    let lab = Lab::new();
    let keeper = lab.keeper().args(BRISK).args("--auth-grace 0s").start();
    for (fault, reason) in [
        (Status::invalid_argument("Envoy 1.1.0 is too old"), "envoy_unsupported"),
        (Status::invalid_argument(xds::BAD_EXTENSION), "no_config"),
        (Status::unavailable(xds::NOT_GENERATED), "no_config"),
        (
            Status::permission_denied(
                "Permission denied: token with AccessorID 'primary-dc-down' lacks permission",
            ),
            "consul_unreachable",
        ),
    ] {
        lab.xds.edit(|mesh| mesh.fault = Some(fault.clone()));
        keeper.await_condition(reason, &fault.message()[..20]);
        throughout(secs(2), "it is a warning", || keeper.has_health(200, reason));
    }
}

#[test]
fn when_nomads_socket_is_gone_health_names_nomad() {
    let lab = Lab::new();
    let socket = json!({"pipe": {"path": lab.path("alloc/tmp/consul_grpc.sock")}});
    lab.write_bootstrap(FIRST, |bootstrap| *agent_address(bootstrap) = socket);
    lab.keeper().spawn().await_condition("consul_unreachable", "check Nomad");
}

#[test]
fn without_the_statistics_status_says_that_the_workers_cannot_be_judged() {
    for (matcher, is_unjudged) in [
        (json!({"reject_all": true}), true),
        (json!({"exclusion_list": {"patterns": [{"prefix": "cluster."}]}}), false),
    ] {
        let lab = Lab::new();
        lab.write_bootstrap(FIRST, |bootstrap| {
            bootstrap["stats_config"] = json!({"stats_matcher": matcher});
        });
        let keeper = lab.keeper().start();
        let says_so = || keeper.status()["workers_unjudged_because"].is_string();
        if is_unjudged {
            soon("status says so", says_so);
        } else {
            throughout(secs(5), "status does not", || !says_so());
        }
        assert!(keeper.has_health(200, "ok"));
    }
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
