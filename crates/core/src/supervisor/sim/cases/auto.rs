//! `--rotation auto`, and how long a replaced Envoy keeps its clients.

use super::prelude::*;
use crate::envoy::RestartError;

/// A keeper whose first Envoy got a client just as the token `b` had it replaced.
fn with_replaced_envoy(mut world: World) -> World {
    configure(&mut world, 1, with_listeners(&[PUBLIC, "db:1"], "1"));
    world.envoy(1).connections = 1;
    world.send(write(0, "b"));
    world.run(secs(1));
    world.expect_envoys(&[1, 2]);
    world
}

#[test]
fn the_checks_begin_only_once_the_stream_has_moved() {
    let mut world = World::healthy();
    world.send(write(0, "b"));
    world.consul.xds = Xds::Silent;
    world.run(secs(1));
    world.expect_count(VALIDATE, 0);
    world.consul.xds = Xds::Works;
    world.run(secs(1));
    world.expect_envoys(&[2]);
}

#[test]
fn whatever_stands_in_the_way_leaves_that_token_in_place_and_health_ok() {
    use RestartError::*;
    for error in [WouldLose, NoRoom, Unsupported, Invalid] {
        let mut world = World::healthy();
        world.validation = Err(error("a cause".into()));
        world.send(write(0, "b"));
        world.run(secs(3600));
        world.expect_ok();
        world.expect_count(VALIDATE, 1);
        assert_eq!(world.status().in_place_because.as_deref(), Some("a cause"));
        assert_eq!(world.status().rotation, RotationMode::InPlace);
        world.validation = Ok(());
        world.send(write(0, "c"));
        world.run(secs(1));
        world.expect_envoys(&[2]);
    }
}

#[test]
fn a_replaced_envoy_has_no_deadline_until_a_restart_is_really_needed() {
    let mut world = with_replaced_envoy(World::healthy());
    world.send(write(0, "c"));
    world.run(secs(3600));
    world.expect_envoys(&[1, 2]);
    world.expect_ok();
    assert_eq!(world.status().in_place_because.as_deref(), Some("Envoy #1 is still draining"));
    world.set_bootstrap(Ok(bootstrap(1)));
    world.expect(Warning, Reason::RestartPending, "still draining");
    assert_eq!(world.run_until(TERMINATE), secs(900));
}

#[test]
fn in_every_mode_a_changed_or_removed_listener_ends_its_clients_after_the_drain_time() {
    for (start, changed) in
        [(World::healthy as fn() -> World, &[PUBLIC, "db:1"][..]), (hot_restarting, &["db:1"])]
    {
        let mut world = with_replaced_envoy(start());
        configure(&mut world, 1, with_listeners(changed, "2"));
        world.envoy(1).has_outdated_listener = true;
        assert_eq!(world.run_until(TERMINATE), secs(600) - millis(100));
    }
}

#[test]
fn a_change_of_a_listener_without_clients_ends_nothing() {
    let mut world = with_replaced_envoy(World::healthy());
    configure(&mut world, 1, with_listeners(&[PUBLIC], "1"));
    let unknown = Some([(PUBLIC.into(), None)].into());
    configure(&mut world, 1, Configuration { listeners: unknown, ..Configuration::default() });
    configure(&mut world, 1, with_listeners(&[PUBLIC], "1"));
    world.run(secs(3600));
    world.expect_envoys(&[1, 2]);
}
