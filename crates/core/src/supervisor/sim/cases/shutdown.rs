//! A stop, as `docs/reference.md` describes it under "Signals".

use super::prelude::*;

const DRAIN_INBOUND: Kind = kind!(Action::Envoy(_, EnvoyCommand::DrainInbound));
const DRAIN_ALL: Kind = kind!(Action::Envoy(_, EnvoyCommand::DrainAll));

#[test]
fn a_stop_drains_and_ends_between_the_delay_and_the_timeout() {
    for (connections, takes) in [(0, 1), (1, 4)] {
        let mut world = World::healthy_with(|settings| settings.shutdown_delay = secs(1));
        world.envoy(1).connections = connections;
        assert!(!world.supervisor.is_stopping());
        world.send(Event::Stop);
        assert!(world.supervisor.is_stopping() && !world.is_ready());
        world.expect(Critical, Reason::Stopping, "");
        assert_eq!(world.run_until(EXIT).as_secs(), takes);
        assert_eq!([DRAIN_INBOUND, DRAIN_ALL, TERMINATE].map(|kind| world.count(kind)), [1, 0, 1]);
        assert_eq!(world.exit, Some(0));
        world.expect_logged("stopping", "a signal asked for it", 1);
    }
}

#[test]
fn a_second_signal_ends_envoy_at_once() {
    let mut world = World::healthy();
    world.envoy(1).connections = 1;
    world.send(Event::Stop);
    world.send(Event::Stop);
    world.settle();
    assert_eq!(world.exit, Some(0));
}

#[test]
fn a_gateway_drains_all_its_listeners_whoever_says_that_it_is_one() {
    let by_option = World::healthy_with(|settings| settings.gateway = Some(Gateway::Mesh));
    let by_bootstrap = running_on(LoadedBootstrap { gateway: Some(Gateway::Mesh), ..bootstrap(0) });
    let mut by_agent = World::healthy();
    by_agent.consul.gateway = Some(Gateway::Mesh);
    by_agent.run(secs(10));
    by_agent.fails = ASK_AGENT;
    by_agent.run(secs(10));
    for mut world in [by_option, by_bootstrap, by_agent] {
        assert_eq!(world.status().gateway, Some("mesh".into()));
        stop(&mut world);
        world.expect_count(DRAIN_ALL, 1);
    }
}

#[test]
fn a_child_that_takes_over_during_a_stop_is_drained_in_its_turn() {
    let mut world = World::healthy();
    world.envoy(1).connections = 1;
    world.send(Event::Reload);
    world.run_until(SPAWN);
    world.send(Event::Stop);
    world.run(secs(3));
    world.expect_count(DRAIN_INBOUND, 2);
    world.expect_envoys(&[1, 2]);
    world.envoy(1).connections = 0;
    assert!(world.run_until(EXIT) <= secs(1));
}

#[test]
fn an_envoy_that_does_not_serve_yet_is_killed_without_a_drain() {
    let mut world = World::starting(|_| {});
    world.consul.xds = Xds::Silent;
    stop(&mut world);
    assert_eq!([DRAIN_INBOUND, TERMINATE, KILL].map(|kind| world.count(kind)), [0, 0, 1]);
}
