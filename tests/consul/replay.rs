//! An Envoy that is killed while Consul is away serves again, on real Consul's configuration.

use lab::consul::Consul;
use lab::process::signal;
use lab::sidecars::Sidecars;
use lab::traffic::Load;
use lab::*;

/// What Envoy got over xDS, without the times and in a fixed order.
fn dynamic_config(lab: &Lab) -> Vec<String> {
    let parts = [
        ("dynamic_active_clusters", "/cluster"),
        ("dynamic_listeners", "/active_state/listener"),
        ("dynamic_route_configs", "/route_config"),
        ("dynamic_endpoint_configs", "/endpoint_config"),
    ];
    let mut found = Vec::new();
    for (resource, pointer) in parts {
        let dump = lab.admin(&format!("/config_dump?include_eds&resource={resource}")).unwrap();
        let dump: Value = serde_json::from_str(&dump).unwrap();
        let entries = dump["configs"].as_array().into_iter().flatten();
        found.extend(entries.map(|entry| entry.pointer(pointer).unwrap().to_string()));
    }
    found.sort();
    found
}

/// `outage` takes Consul away, and `recovery` brings it back.
fn serves_by_replay(
    reason: &str,
    outage: impl Fn(&mut Sidecars),
    recovery: impl Fn(&mut Sidecars),
) {
    let mut mesh = Sidecars::register();
    let flags = "--rotation in-place --reregister never";
    let keepers = mesh.labs().map(|lab| mesh.keeper(lab).args(flags).start());
    drop(mesh.load());
    let before = mesh.labs().map(dynamic_config);
    assert!(before[0].concat().contains("BEGIN CERTIFICATE"));

    outage(&mut mesh);
    for kills in 1..=2 {
        for keeper in &keepers {
            let envoy = keeper.envoy();
            signal(envoy, Signal::SIGKILL);
            keeper.await_successor(envoy);
            soon("it has replayed", || keeper.metric("replays_total") == Some(kills.into()));
        }
        soon("mutual TLS works again", || mesh.carry_traffic());
        soon("each Envoy has what it had before", || mesh.labs().map(dynamic_config) == before);
    }
    for keeper in &keepers {
        within(3 * SOON, "health tells the truth", || {
            keeper.status()["conditions"].to_string().contains(reason)
        });
        let said = [keeper.log(), keeper.get("/status").1, keeper.get("/metrics").1].concat();
        assert!(!said.contains("PRIVATE KEY"));
    }

    let loads = mesh.load();
    recovery(&mut mesh);
    mesh.register_service(&mesh.db, "db", &["web", "new"]);
    within(3 * SOON, "the change arrives", || {
        mesh.db.admin("/listeners").unwrap().contains(":9192")
    });
    keepers.iter().for_each(|keeper| drop(keeper.await_health_within(3 * SOON, 200, "ok")));
    // With a new token or after its restart, Consul issues new leaves, which change the listeners.
    if reason == "no_config" {
        let changes = mesh.web.admin("/stats?filter=listener_manager.listener_(modified|removed)");
        assert_eq!(changes.unwrap().lines().filter(|line| line.ends_with(": 0")).count(), 2);
    }
    loads.into_iter().for_each(Load::assert_nothing_lost);
}

#[test]
fn a_killed_envoy_serves_again_while_the_token_is_dead() {
    let renew = |mesh: &mut Sidecars| {
        mesh.token = mesh.consul.token();
        mesh.register_service(&mesh.web, "web", &["db"]);
        mesh.labs().iter().for_each(|lab| lab.write("token", &mesh.token));
    };
    serves_by_replay("acl_not_found", |mesh| mesh.consul.revoke(&mesh.token), renew);
}

#[test]
fn a_killed_envoy_serves_again_while_consul_is_silent() {
    let send = |what| move |mesh: &mut Sidecars| signal(mesh.consul.process.pid(), what);
    serves_by_replay("no_config", send(Signal::SIGSTOP), send(Signal::SIGCONT));
}

#[test]
fn a_killed_envoy_serves_again_while_consul_is_down() {
    let stop = |mesh: &mut Sidecars| mesh.consul.process.kill();
    let start = |mesh: &mut Sidecars| {
        mesh.consul = Consul::durable(mesh.web.ip.into(), &mesh.web.path("consul"));
    };
    serves_by_replay("consul_unreachable", stop, start);
}
