//! Envoy is ready only while the listeners that it should have accept.

use lab::traffic::Connection;
use lab::xds::Feature;
use lab::*;

#[test]
fn listeners_that_were_drained_are_not_ready_and_only_sighup_undoes_that() {
    for query in ["", "?inboundonly", "?graceful&inboundonly&skip_exit"] {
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
fn an_envoy_that_its_overload_manager_keeps_from_accepting_is_not_ready_and_is_left_alone() {
    let lab = Lab::new();
    let monitor = "envoy.resource_monitors.injected_resource";
    let kind = "type.googleapis.com/envoy.extensions.resource_monitors.injected_resource.v3.InjectedResourceConfig";
    lab.write("pressure", "0");
    lab.write_bootstrap(FIRST, |bootstrap| {
        bootstrap["overload_manager"] = json!({
            "refresh_interval": "0.1s",
            "resource_monitors": [{"name": monitor, "typed_config": {"@type": kind, "filename": lab.path("pressure")}}],
            "actions": [{"name": "envoy.overload_actions.stop_accepting_connections",
                "triggers": [{"name": monitor, "threshold": {"value": 0.5}}]}],
        });
    });
    let keeper = lab.keeper().start();
    let mut long = Connection::established(lab.layout.tcp);
    let press = |level| {
        lab.write("next", level);
        std::fs::rename(lab.path("next"), lab.path("pressure")).unwrap();
    };
    press("1");
    assert!(keeper.await_health(503, "missing_listener").contains("accepts no new connection"));
    throughout(secs(24), "its connections live", || long.request().is_ok());
    press("0");
    keeper.await_health(200, "ok");
}

#[test]
fn envoys_global_connection_limit_holds_and_is_not_ready_while_it_is_reached() {
    let lab = Lab::new();
    let kind = "type.googleapis.com/envoy.extensions.resource_monitors.downstream_connections.v3.DownstreamConnectionsConfig";
    lab.write_bootstrap(FIRST, |bootstrap| {
        bootstrap["overload_manager"] = json!({"resource_monitors": [{
            "name": "envoy.resource_monitors.global_downstream_max_connections",
            "typed_config": {"@type": kind, "max_active_downstream_connections": 10},
        }]});
    });
    let keeper = lab.keeper().args("--recheck-interval 200ms").start();
    let mut clients = Vec::new();
    throughout(secs(8), "the limit holds", || {
        let mut client = Connection::open(lab.layout.tcp).ok();
        clients.extend(client.take_if(|client| client.request().is_ok()));
        clients.len() <= 10
    });
    assert!(keeper.await_health(503, "missing_listener").contains("accepts no new connection"));
    drop(clients);
    keeper.await_health(200, "ok");
}
