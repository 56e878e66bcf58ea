//! The steps of a hot restart, as `docs/architecture.md` draws them.

use super::prelude::*;

const OBSERVE: Kind = kind!(Action::Envoy(_, EnvoyCommand::ObserveHandover));
const CHECK_LIVE: Kind = kind!(Action::Envoy(_, EnvoyCommand::CheckLive));
const COUNT: Kind = kind!(Action::Envoy(_, EnvoyCommand::CountConnections));
const KILL_UNLESS_SERVING: Kind = kind!(Action::Envoy(_, EnvoyCommand::KillUnlessServing));

/// A hot restart in which Envoy 2 has just been started.
fn starting() -> World {
    let mut world = World::healthy_with(|settings| settings.drain_timeout = secs(60));
    world.send(Event::Reload);
    world.run_until(SPAWN);
    world
}

/// A hot restart in which Envoy 2 has just been allowed to take over.
fn taking_over() -> World {
    let mut world = starting();
    world.run_until(HANDOVER);
    world
}

#[test]
fn a_child_takes_over_once_it_has_all_that_its_parent_has_even_without_an_update() {
    let mut world = starting();
    world.consul.xds = Xds::Partial;
    world.run(millis(2900));
    world.expect_ok();
    world.run(secs(20));
    world.expect(Warning, Reason::RestartPending, "slow to start: it lacks the routes");
    assert!(world.count(COMPARE) < 60);
    world.consul.xds = Xds::Silent;
    world.envoy(2).threads = Threads::MainThreadBusy;
    assert!(world.run_until(HANDOVER) <= secs(1));
    world.expect(Warning, Reason::RestartPending, "slow to start.");
}

#[test]
fn only_the_childs_own_updates_and_comparisons_count() {
    let mut world = starting();
    world.envoy(2).threads = Threads::MainThreadBusy;
    world.update(1, TypeUrl::CLUSTER, Ok(()));
    world.send(Event::Compared(EnvoyId(1), None));
    world.run(secs(1));
    world.expect_count(COMPARE, 0);
    world.expect_count(HANDOVER, 0);
}

#[test]
fn a_child_that_has_been_ended_is_not_let_in_by_a_late_comparison() {
    let mut world = starting();
    world.holds = |action| COMPARE(action) || KILL(action);
    world.run(secs(121));
    world.send(Event::Compared(EnvoyId(2), None));
    world.expect_count(HANDOVER, 0);
    world.expect_count(KILL, 1);
}

#[test]
fn failed_restarts_back_off_to_five_minutes_and_name_what_was_missing() {
    let mut world = World::healthy_with(|settings| settings.restart_timeout = secs(5));
    world.consul.xds = Xds::Partial;
    world.send(Event::Reload);
    world.run_until(SPAWN);
    assert_eq!(world.run_until(KILL), secs(5));
    assert!(world.run_until(SPAWN) >= millis(1500));
    world.run(secs(2400));
    let pauses = world.pauses(SPAWN);
    let is_long = |pause: &_| (secs(5 + 300)..=secs(5 + 600)).contains(pause);
    assert!(pauses.iter().rev().take(3).all(is_long), "{pauses:?}");
    world.expect(Warning, Reason::RestartPending, "the routes");
    assert!(world.processes.contains_key(&EnvoyId(1)));
}

#[test]
fn a_child_that_refuses_an_update_is_killed_and_the_next_waits_five_minutes() {
    let mut world = starting();
    world.holds = COMPARE;
    world.settle();
    world.update(2, TypeUrl::CLUSTER, Err("bad"));
    world.holds = NOTHING;
    world.settle();
    world.expect_envoys(&[1]);
    world.expect(Warning, Reason::RestartPending, "refused its configuration: bad");
    assert_eq!(world.run_until(SPAWN), secs(300));
}

#[test]
fn a_childs_failed_stream_is_named_but_does_not_count_against_the_serving_envoy() {
    let mut world = starting();
    world.consul.xds = OUTAGE;
    while !world.envoy(2).has_failed_stream {
        world.step_envoy(EnvoyId(2));
    }
    world.consul.xds = Xds::Works;
    world.kill(2);
    world.expect(Warning, Reason::RestartPending, "the new Envoy died (no (code 14))");
}

#[test]
fn after_a_failed_child_the_admin_port_is_won_back_even_if_the_cause_is_gone() {
    let mut world = World::healthy();
    world.set_bootstrap(Ok(bootstrap(1)));
    world.run_until(SPAWN);
    world.kill(2);
    world.set_bootstrap(Ok(bootstrap(0)));
    assert_eq!(world.run_until(SPAWN), millis(1500));
    world.run(secs(10));
    world.expect_logged("restart_begun", "took the admin port", 1);
    world.expect_envoys(&[3]);
}

#[test]
fn a_child_reaches_consul_only_by_the_address_in_its_own_bootstrap() {
    let newest = |world: &World| match world.last(CONNECT) {
        Action::ConnectStream { addresses, .. } => addresses.newest.clone(),
        _ => unreachable!(),
    };
    let mut world = starting();
    world.set_bootstrap(Ok(bootstrap(1)));
    world.holds = COMPARE;
    world.settle();
    assert!(newest(&world) == bootstrap(0).bootstrap);
    world.send(Event::Reload);
    world.settle();
    assert!(newest(&world) == bootstrap(1).bootstrap);
}

#[test]
fn a_parent_is_ended_gently_once_two_counts_find_no_connection() {
    let mut world = taking_over();
    world.envoy(1).connections = 1;
    world.run(secs(30));
    world.expect_logged("took_over", "Envoy #2 has taken over", 1);
    world.expect_ok();
    assert!(world.count(COUNT) < 60);
    world.envoy(1).connections = 0;
    world.run_until(COUNT);
    assert!(world.run_until(COUNT) < millis(10));
    world.envoy(1).connections = 1;
    world.run(secs(2));
    world.expect_envoys(&[1, 2]);
    world.envoy(1).connections = 0;
    assert!(world.run_until(TERMINATE) < millis(1100));
    world.settle();
    world.expect_logged("ended", "had no connection left", 1);
    world.expect_logged("crashed", "", 0);
}

#[test]
fn a_parent_whose_connections_stay_or_cannot_be_counted_is_ended_at_the_drain_timeout() {
    for (connections, fails) in [(1, NOTHING), (0, COUNT)] {
        let mut world = taking_over();
        (world.envoy(1).connections, world.fails) = (connections, fails);
        assert_eq!(world.run_until(TERMINATE).as_secs(), 60);
        world.settle();
        world.expect_logged("ended", "reached --drain-timeout", 1);
    }
}

#[test]
fn a_draining_parent_follows_a_new_token_but_does_not_retry_through_an_outage() {
    let mut world = taking_over();
    world.envoy(1).connections = 1;
    world.run(secs(3));
    world.actions.clear();
    world.send(write(0, "b"));
    world.run(secs(3));
    assert_eq!(world.stream_tokens(), ["b", "b"]);
    world.consul.xds = OUTAGE;
    world.run(secs(40));
    assert_eq!(world.count(CONNECT) - 2, world.status().stream.failures as usize - 1);
}

#[test]
fn either_the_childs_admin_port_or_the_parents_signal_shows_the_takeover() {
    for holds in [CHECK_LIVE, OBSERVE] {
        let mut world = taking_over();
        world.holds = holds;
        world.run(millis(50));
        world.expect_logged("took_over", "", 1);
        world.expect_ok();
        assert_eq!(world.status().envoy_version.as_deref(), Some("1.40.2"));
    }
}

#[test]
fn where_signals_are_hidden_a_parent_is_kept_for_2_seconds() {
    let mut world = taking_over();
    world.envoy(1).hides_signals = true;
    assert!((secs(2)..secs(4)).contains(&world.run_until(TERMINATE)));
}

#[test]
fn a_parent_that_has_not_had_the_childs_last_message_is_kept_until_the_drain_timeout() {
    for hides_signals in [false, true] {
        let mut world = starting();
        world.holds = COMPARE;
        let parent = world.envoy(1);
        (parent.threads, parent.hides_signals) = (Threads::MainThreadBusy, hides_signals);
        world.run(secs(10));
        world.holds = NOTHING;
        assert_eq!(world.run_until(KILL).as_secs(), 60);
        world.settle();
        world.expect_envoys(&[2]);
    }
}

#[test]
fn a_child_that_is_slow_to_take_over_is_killed_only_if_it_does_not_serve() {
    let mut world = taking_over();
    world.envoy(2).threads = Threads::MainThreadBusy;
    world.holds = KILL_UNLESS_SERVING;
    assert_eq!(world.run_until(KILL_UNLESS_SERVING), secs(120));
    assert_eq!(world.run_until(KILL_UNLESS_SERVING), secs(1));
    world.holds = NOTHING;
    world.settle();
    world.expect_envoys(&[1]);
    world.expect_count(KILL, 0);
    world.expect_logged("restart_failed", "was not ready within --restart-timeout", 1);
}

#[test]
fn a_child_that_dies_after_its_parent_stopped_listening_is_followed_by_a_cold_start() {
    let mut world = taking_over();
    world.envoy(1).connections = 1;
    world.step_envoy(EnvoyId(2));
    world.kill(2);
    world.run(millis(100));
    world.expect_logged("child_died_after_handover", "", 1);
    world.expect_envoys(&[1, 3]);
    assert_eq!(world.last_spawn().parent, None);
    world.expect_ok();
}

#[test]
fn after_a_child_has_died_its_parent_is_watched_for_15_seconds_or_while_it_is_busy() {
    for (threads, is_watched) in [(Threads::Running, false), (Threads::MainThreadBusy, true)] {
        let mut world = taking_over();
        world.consul.xds = OUTAGE;
        world.kill(2);
        world.settle();
        world.envoy(1).threads = threads;
        world.run(secs(13));
        assert!(world.run_until(OBSERVE) <= secs(1));
        world.run(secs(3));
        world.actions.clear();
        world.run(secs(10));
        assert_eq!(world.count(OBSERVE) > 0, is_watched);
        world.expect_envoys(&[1]);
    }
}

#[test]
fn a_child_whose_parent_dies_is_killed_before_the_cold_start() {
    let mut world = World::healthy();
    world.set_bootstrap(Ok(bootstrap(1)));
    world.run_until(SPAWN);
    world.holds = KILL;
    world.kill(1);
    world.run(secs(1));
    world.expect_envoys(&[2]);
    world.holds = NOTHING;
    world.run(millis(100));
    world.expect_envoys(&[3]);
    assert!(world.last_spawn().bootstrap == bootstrap(1).bootstrap);
}

#[test]
fn a_child_that_is_taking_over_gets_5_seconds_to_serve_without_its_parent() {
    let mut world = taking_over();
    world.holds = KILL_UNLESS_SERVING;
    world.envoy(2).threads = Threads::MainThreadBusy;
    world.run(secs(2));
    world.kill(1);
    assert_eq!(world.run_until(KILL), secs(5));
    world.send(Event::Envoy(EnvoyId(2), EnvoyEvent::Live(Some("1.40.2".into()))));
    assert!(!world.is_ready());

    let mut world = taking_over();
    world.step_envoy(EnvoyId(2));
    world.kill(1);
    world.run(secs(10));
    world.expect_envoys(&[2]);
    world.expect_ok();
}

#[test]
fn a_parent_does_not_wait_for_the_last_message_of_a_child_that_has_died() {
    let mut world = taking_over();
    world.holds = OBSERVE;
    world.run(secs(1));
    world.send(Event::Stop);
    world.kill(2);
    assert!(world.run_until(EXIT) < secs(1));
}

#[test]
fn the_drain_that_a_child_orders_is_no_fault_of_the_parents_listeners() {
    let mut world = taking_over();
    world.holds = |action| OBSERVE(action) || CHECK_LIVE(action);
    world.run(secs(10));
    assert!(world.is_ready());
}
