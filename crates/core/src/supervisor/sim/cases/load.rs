//! An Envoy that sheds load, as the runbook describes `overloaded`.

use super::prelude::*;

fn with_overload_manager() -> World {
    running_on(edited_bootstrap(|document| document["overload_manager"] = serde_json::json!({})))
}

#[test]
fn an_action_in_force_is_a_warning_and_fails_readiness_only_if_it_turns_clients_away() {
    let mut world = with_overload_manager();
    for (action, is_ready) in
        [("stop_accepting_requests", false), ("shrink_heap", true), ("new", false)]
    {
        world.envoy(1).statistics.overload_actions = vec![action.into()];
        world.run(secs(3600));
        world.expect(Warning, Reason::Overloaded, action);
        assert_eq!(world.is_ready(), is_ready);
    }
    world.envoy(1).statistics.overload_actions.clear();
    world.run(secs(3));
    world.expect_ok();
}

#[test]
fn a_limit_counts_as_reached_until_a_client_leaves_or_for_a_minute() {
    let mut world = World::healthy();
    configure(
        &mut world,
        1,
        Configuration { limits_connections: true, ..Configuration::default() },
    );
    for (connections_left, lasts) in [(9, 3), (10, 63)] {
        world.run(secs(3));
        world.envoy(1).statistics.refused += 1;
        world.envoy(1).statistics.connections = 10;
        world.run(secs(3));
        world.envoy(1).statistics.connections = connections_left;
        world.run(secs(lasts - 1));
        world.expect(Warning, Reason::Overloaded, "at a limit on connections");
        assert!(!world.is_ready());
        world.run(secs(1));
        world.expect_ok();
    }
}

#[test]
fn an_admin_port_that_turns_the_keeper_away_shows_the_global_limit() {
    let mut world = with_overload_manager();
    world.envoy(1).turns_keeper_away = true;
    world.run(secs(3));
    world.expect(Warning, Reason::Overloaded, "at a limit on connections");
    world.envoy(1).turns_keeper_away = false;
    world.run(secs(3));
    world.expect_ok();
}

#[test]
fn an_envoy_without_descriptors_is_overloaded_and_gets_no_connection_from_the_keeper() {
    let mut world = with_overload_manager();
    world.envoy(1).look.is_out_of_descriptors = true;
    world.actions.clear();
    world.run(secs(30));
    world.expect(Warning, Reason::Overloaded, "open files");
    world.expect_count(READ_STATISTICS, 0);
}

#[test]
fn the_larger_the_mesh_the_less_often_its_statistics_are_read() {
    for (clusters, pause) in [(10, 3), (1000, 15), (10_000, 30)] {
        let mut world = with_overload_manager();
        world.envoy(1).statistics.clusters = clusters;
        world.run(secs(100));
        assert_eq!(world.pauses(READ_STATISTICS).last(), Some(&secs(pause)));
    }
}
