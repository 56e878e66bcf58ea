//! Envoy is ready only while the listeners that it should have accept.

use lab::traffic::Connection;
use lab::xds::Feature;
use lab::*;

#[test]
fn listeners_that_were_drained_are_not_ready_and_only_sighup_undoes_that() {
    for query in ["", "?inboundonly"] {
        let lab = Lab::new();
        let keeper = lab.keeper().start();
        let old = keeper.envoy();
        lab.post_to_admin(&format!("/drain_listeners{query}"));
        // The token comes before the keeper has looked.
        lab.supply("second");
        assert!(keeper.await_health(503, "missing_listener").contains("drained"));
        assert!(!keeper.is_ready() && lab.xds.feeds_only("second"));
        lab.write_bootstrap(FIRST, |bootstrap| bootstrap["node"]["cluster"] = "renamed".into());
        keeper.await_condition("restart_pending", "undo the drain");
        assert_eq!(keeper.envoys(), [old]);

        keeper.signal(Signal::SIGHUP);
        keeper.await_health(200, "ok");
        assert!(!Connection::established(lab.layout.inbound).request().unwrap().closing);
    }
}

#[test]
fn a_listener_that_never_warms_is_a_warning() {
    let lab = Lab::new();
    let keeper = lab.keeper().start();
    lab.switch_on([Feature::WarmingListener(lab.at(9191))]);
    assert!(keeper.await_health(200, "missing_listener").contains("warming"));
    assert!(keeper.is_ready() && Connection::open(lab.at(9191)).is_err());
    lab.xds.edit(|mesh| mesh.features.clear());
    keeper.await_health(200, "ok");
}

#[test]
fn a_public_listener_that_cannot_bind_is_not_ready_though_the_others_listen() {
    let lab = Lab::new();
    let taken = std::net::TcpListener::bind(lab.layout.inbound).unwrap();
    let keeper = lab.keeper().args("--recheck-interval 200ms").spawn();
    assert!(keeper.await_health(503, "missing_listener").contains("Free that address"));
    Connection::established(lab.layout.tcp);
    throughout(secs(3), "it is not ready", || !keeper.is_ready());
    drop(taken);
    keeper.await_health(200, "ok");
}

#[test]
fn a_listener_whose_socket_file_is_deleted_is_not_ok() {
    let lab = Lab::new();
    lab.switch_on([
        Feature::Server(lab.layout.app),
        Feature::PipeListener(lab.path("upstream.sock")),
    ]);
    let keeper = lab.keeper().start();
    soon("the socket is there", || std::fs::remove_file(lab.path("upstream.sock")).is_ok());
    assert!(keeper.await_health(200, "missing_listener").contains("socket file"));
}

#[test]
fn an_overload_manager_in_config_yaml_that_ends_keep_alive_is_no_drain() {
    let lab = Lab::new();
    let manager = lab.overload_manager("overload_actions.disable_http_keepalive");
    let keeper = lab
        .keeper()
        .envoy_args(format!("--config-yaml {}", json!({"overload_manager": manager})))
        .start();
    lab.set_pressure(1);
    assert!(keeper.await_health(200, "overloaded").contains("disable_http_keepalive"));
    assert!(
        keeper.is_ready()
            && Connection::open(lab.layout.inbound).unwrap().request().unwrap().closing
    );
}

#[test]
fn listeners_that_updates_remove_are_not_taken_for_drained() {
    let lab = Lab::new();
    let keeper = lab.keeper().args("--rotation hot-restart").start();
    for round in 0..10 {
        let envoy = keeper.envoy();
        for port in 9100..9140 {
            let features = vec![
                Feature::Server(lab.layout.app),
                Feature::TcpListener(lab.at(port + 40 * round)),
            ];
            lab.xds.edit(|mesh| mesh.features = features);
            if port == 9105 {
                lab.supply(&format!("token-{round}"));
            }
            std::thread::sleep(secs(1) / 50);
        }
        keeper.await_successor(envoy);
        keeper.await_one_generation();
    }
}
