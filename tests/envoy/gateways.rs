//! Gateways, against the stand-in.

use lab::traffic::Connection;
use lab::*;

#[test]
fn each_kind_follows_a_rotation_and_tells_its_clients_to_leave_on_a_stop() {
    for kind in ["ingress", "api", "mesh", "terminating"] {
        let lab = Lab::new();
        lab.xds.edit(|mesh| mesh.gateway = true);
        let mut keeper = lab.keeper().args(format!("--gateway {kind}")).start();
        let (envoy, load) = (keeper.envoy(), lab.load());
        lab.supply("second");
        keeper.await_successor(envoy);
        keeper.await_one_generation();
        lab.xds.revoke(FIRST);
        lab.assert_updates_arrive();
        load.assert_nothing_lost();
        assert_eq!(keeper.status()["gateway"], kind);

        let mut client = Connection::established(lab.layout.inbound);
        keeper.signal(Signal::SIGTERM);
        soon("the client is told to leave", || client.request().unwrap().closing);
        drop(client);
        assert_eq!(keeper.process.exit_code(SOON), Some(0));
    }
}

#[test]
fn a_command_that_registers_the_gateway_runs_again_once_the_agent_has_lost_it() {
    let lab = Lab::new();
    lab.xds.edit(|mesh| mesh.gateway = true);
    let script = lab.script("register", "touch registered; cat bootstrap.json");
    let flags = format!("--gateway mesh --recheck-interval 1s {}", crate::BRISK);
    let keeper = lab.bare_keeper().option("BOOTSTRAP_COMMAND", script).args(flags).start();
    let (envoy, load) = (keeper.envoy(), lab.load());

    // An agent that comes back without the registration leaves the next stream unanswered.
    std::fs::remove_file(lab.path("registered")).unwrap();
    lab.set_layout(None);
    lab.xds.edit(|mesh| mesh.fault = Some(xds::Status::unavailable("restarting")));
    keeper.await_health(200, "consul_unreachable");
    lab.xds.edit(|mesh| mesh.fault = None);
    within(2 * SOON, "the command has run again", || lab.path("registered").exists());
    lab.set_layout(Some(lab.layout));
    keeper.await_health(200, "ok");
    lab.assert_updates_arrive();
    assert_eq!(keeper.envoy(), envoy);
    load.assert_nothing_lost();
}

/// A gateway with no route yet, in a task whose name and variables do not show that it is one.
fn gateway_without_routes(id: &str) -> Lab {
    let lab = Lab::new();
    lab.write_bootstrap(FIRST, |bootstrap| bootstrap["node"]["id"] = id.into());
    lab.xds.edit(|mesh| {
        (mesh.gateway, mesh.proxies) = (true, [(id.into(), lab.layout)].into());
        mesh.without_listeners = vec!["public_listener", "tcp_listener", "outbound_listener"];
    });
    lab
}

#[test]
fn an_api_gateway_with_no_route_is_ready_once_consul_has_said_so() {
    let lab = gateway_without_routes("my-api-gateway");
    lab.xds.withhold("Listener");
    let keeper = lab.keeper().env("NOMAD_TASK_NAME", "api").spawn();
    keeper.await_token(FIRST);
    throughout(secs(1), "it waits for Consul's answer", || !keeper.is_ready());
    lab.xds.edit(|mesh| mesh.withhold = None);
    keeper.await_health(200, "ok");
    lab.xds.edit(|mesh| mesh.without_listeners.clear());
    lab.assert_updates_arrive();
    keeper.await_health(200, "ok");
}

#[test]
fn a_proxy_with_a_sidecars_id_and_no_listener_is_told_how_to_say_that_it_is_a_gateway() {
    let lab = gateway_without_routes(PROXY_ID);
    let keeper = lab.keeper().spawn();
    keeper.await_condition("starting", "add --gateway api, or set ENVOY_KEEPER_GATEWAY=api");
    assert!(!keeper.is_ready());
    drop(keeper);
    lab.keeper().option("GATEWAY", "api").start();
}
