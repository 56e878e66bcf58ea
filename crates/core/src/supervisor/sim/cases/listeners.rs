//! Listeners that are missing or take no traffic, as the runbook describes `missing_listener`.

use super::prelude::*;

const LIST: Kind = kind!(Action::Envoy(_, EnvoyCommand::ListListeners));

fn names(names: &[&str]) -> Vec<String> {
    names.iter().map(|name| name.to_string()).collect()
}

/// Consul gives Envoy the listeners `given`, and Envoy opens those in `open`.
fn set_listeners(world: &mut World, given: &[&str], open: &[&str]) {
    world.listeners = names(open);
    configure(world, 1, with_listeners(given, "1"));
    world.settle();
}

#[test]
fn a_healthy_envoy_is_asked_for_its_listeners_only_after_an_update_that_can_change_them() {
    let mut world = World::healthy();
    world.actions.clear();
    world.update(1, TypeUrl::CLUSTER, Ok(()));
    world.run(secs(30));
    world.expect_count(LIST, 0);
    world.update(1, "Route", Ok(()));
    world.run(secs(30));
    world.expect_count(LIST, 1);
}

#[test]
fn a_list_that_could_not_be_read_is_asked_for_again() {
    let mut world = World::healthy();
    world.envoy(1).threads = Threads::MainThreadBusy;
    world.update(1, "Route", Ok(()));
    world.settle();
    assert_eq!(world.run_until(LIST), secs(2));
}

#[test]
fn an_upstream_listener_that_does_not_open_is_a_warning_after_3_seconds() {
    let mut world = World::healthy();
    set_listeners(&mut world, &[PUBLIC, "db:1"], &[PUBLIC]);
    world.run(secs(2));
    world.expect_ok();
    world.run(secs(2));
    world.expect(Warning, Reason::MissingListener, "has not opened the listener db:1");
    assert!(world.is_ready());
    world.listeners = names(&[PUBLIC, "db:1"]);
    world.run(secs(2));
    world.expect_ok();
}

#[test]
fn a_missing_listener_is_forgotten_as_soon_as_consul_takes_it_back() {
    let mut world = World::healthy();
    set_listeners(&mut world, &[PUBLIC, "db:1"], &[PUBLIC]);
    world.run(secs(4));
    world.holds = LIST;
    set_listeners(&mut world, &[PUBLIC, "db:1"], &[PUBLIC]);
    world.expect(Warning, Reason::MissingListener, "db:1");
    set_listeners(&mut world, &[PUBLIC], &[PUBLIC]);
    world.expect_ok();
}

#[test]
fn without_its_public_listener_envoy_is_not_ready() {
    let mut world = World::healthy();
    set_listeners(&mut world, &["db:1", "cache:2", PUBLIC], &["db:1"]);
    assert!(!world.is_ready());
    world.run(secs(4));
    world.expect(Critical, Reason::MissingListener, "has not opened the listener public_listener");
    assert_eq!(world.reasons(), [Reason::MissingListener]);
}

#[test]
fn a_public_listener_that_moves_serves_on_its_old_port_meanwhile() {
    let mut world = World::healthy();
    set_listeners(&mut world, &["public_listener:0.0.0.0:22000"], &[PUBLIC]);
    world.run(secs(4));
    world.expect(Warning, Reason::MissingListener, "22000");
}

#[test]
fn a_listener_that_cannot_bind_is_named_with_its_remedy() {
    let mut world = World::healthy();
    set_listeners(&mut world, &[PUBLIC, "db:1"], &[PUBLIC]);
    world.update(1, TypeUrl::LISTENER, Err("cannot bind"));
    world.run(secs(4));
    assert_eq!(world.reasons(), [Reason::ConfigRejected]);
    world.listeners.clear();
    world.run(secs(2));
    world.expect(Critical, Reason::MissingListener, "cannot bind. Free that address");
}

#[test]
fn neither_the_bootstraps_listeners_nor_the_keepers_make_envoy_ready() {
    let mut world = running_on(edited_bootstrap(|document| {
        document["static_resources"]["listeners"] = serde_json::json!([{"name": "metrics"}]);
    }));
    set_listeners(&mut world, &[], &["metrics", "envoy_keeper_handover"]);
    world.expect(Critical, Reason::Starting, "a listener, as Consul has none");
    world.listeners.push(PUBLIC.into());
    world.run(secs(2));
    world.expect_ok();
}

#[test]
fn an_envoy_that_asks_consul_for_no_listeners_needs_none() {
    let mut world = running_on(edited_bootstrap(|document| {
        document["dynamic_resources"].as_object_mut().unwrap().remove("lds_config");
    }));
    set_listeners(&mut world, &[], &[]);
    world.expect_ok();
}

#[test]
fn a_gateway_may_have_no_listener_once_consul_has_said_so() {
    let mut world = World::starting(|settings| settings.gateway = Some(Gateway::Ingress));
    world.listeners.clear();
    world.consul.xds = Xds::Silent;
    world.settle();
    world.envoy(1).is_configured = true;
    world.update(1, TypeUrl::CLUSTER, Ok(()));
    world.run(secs(2));
    assert!(!world.is_ready());
    world.consul.xds = Xds::Works;
    world.settle();
    world.update(1, TypeUrl::CLUSTER, Ok(()));
    world.expect_ok();
    world.update(1, TypeUrl::LISTENER, Err("bad"));
    world.expect(Critical, Reason::MissingListener, "bad. Correct it in Consul");
}

#[test]
fn a_required_listener_is_matched_with_or_without_its_address() {
    let mut world = World::starting(|settings| settings.required_listeners = names(&["outbound"]));
    for (open, is_ready) in [("outbound_2:1", false), ("outbound:1", true), ("outbound", true)] {
        world.listeners = names(&[PUBLIC, open]);
        world.run(secs(2));
        assert_eq!(world.is_ready(), is_ready);
        set_listeners(&mut world, &[], &[PUBLIC]);
        world.expect(Critical, Reason::MissingListener, "no listener outbound");
    }
}

#[test]
fn a_listener_that_is_found_closed_is_listed_again_before_it_counts_as_drained() {
    let mut world = World::healthy();
    set_listeners(&mut world, &[PUBLIC], &[PUBLIC]);
    world.actions.clear();
    world.envoy(1).look.closed = names(&[PUBLIC]);
    world.run(secs(4));
    world.expect_count(LIST, 1);
    world.expect_ok();
}

#[test]
fn listeners_that_were_drained_are_critical_and_only_sighup_undoes_that() {
    let mut world = World::healthy();
    set_listeners(&mut world, &[PUBLIC], &[PUBLIC]);
    world.envoy(1).look.closed = names(&["removed:1"]);
    world.run(secs(9));
    world.expect_ok();
    world.envoy(1).look.closed = names(&[PUBLIC]);
    world.run(secs(4));
    world.expect_ok();
    world.run(secs(4));
    world.expect(Critical, Reason::MissingListener, "were drained through its admin port");
    world.set_bootstrap(Ok(bootstrap(1)));
    world.run(secs(3));
    world.expect_condition(Reason::RestartPending, "would undo the drain");
    world.send(Event::Reload);
    world.run(secs(1));
    world.expect_envoys(&[2]);
    world.expect_ok();
}

#[test]
fn a_socket_without_its_file_is_critical_only_for_the_public_listener() {
    let mut world = World::healthy();
    set_listeners(&mut world, &[PUBLIC, "db:1"], &[PUBLIC, "db:1"]);
    for (name, status) in [("db:1", Warning), (PUBLIC, Critical)] {
        world.envoy(1).look.without_file = Some(name.into());
        world.run(secs(4));
        world.expect(status, Reason::MissingListener, name);
    }
}
