//! Cold starts: the first, and those after an Envoy has ended by itself.

use super::prelude::*;

fn without_hot_restarts() -> World {
    World::healthy_with(|settings| settings.no_hot_restart = Some("off".into()))
}

#[track_caller]
fn expect_edition(world: &World, edition: u8) {
    assert!(world.last_spawn().bootstrap == bootstrap(edition).bootstrap);
}

#[test]
fn a_start_says_what_it_waits_for() {
    let mut world = World::starting(|_| {});
    world.consul.xds = OUTAGE;
    world.run(secs(1));
    world.expect(Critical, Reason::Starting, "Waiting for Consul: no (code 14)");
    world.consul.xds = Xds::Silent;
    world.run(secs(10));
    world.expect(Critical, Reason::Starting, "the registration's token");
    world.consul.xds = Xds::Works;
    world.settle();
    configure(&mut world, 1, with_listeners(&[PUBLIC], "1"));
    world.expect(Critical, Reason::Starting, "Envoy to open the listeners");
    world.run(millis(20));
    assert!(world.is_ready());
    world.expect_logged("serving", "Envoy #1", 1);
}

#[test]
fn an_envoy_that_has_no_configuration_is_asked_whether_it_is_live_once_a_second() {
    let mut world = World::starting(|_| {});
    world.consul.xds = Xds::Silent;
    world.run(secs(200));
    let asked = world.times(kind!(Action::Envoy(_, EnvoyCommand::CheckLive)));
    assert!((195..205).contains(&asked.len()) && asked[0] - world.times(SPAWN)[0] == secs(1));
    world.expect_envoys(&[1]);
}

#[test]
fn a_serving_envoy_that_crashes_is_replaced_at_once() {
    let mut world = World::healthy();
    world.kill(1);
    world.expect_envoys(&[2]);
    world.expect(Critical, Reason::EnvoyDown, "Envoy died; another is starting");
    world.expect_logged("crashed", "Envoy #1 died", 1);
    world.run(millis(20));
    world.expect_ok();
}

#[test]
fn an_envoy_that_never_served_is_replaced_after_a_pause_which_a_success_resets() {
    let mut world = World::starting(|_| {});
    for (number, longest) in [(1, 250), (2, 500), (3, 1000)] {
        world.kill(number);
        assert!((millis(longest / 2)..=millis(longest)).contains(&world.run_until(SPAWN)));
    }
    world.run(secs(60));
    world.kill(4);
    world.kill(5);
    assert!(world.run_until(SPAWN) <= millis(500));
}

#[test]
fn crashes_count_only_within_a_minute() {
    for (gap, exit) in [(14, Some(137)), (15, None), (16, None)] {
        let mut world = World::healthy();
        for number in 1..=5 {
            world.kill(number);
            world.run(secs(gap));
        }
        assert_eq!(world.exit, exit);
    }
}

#[test]
fn an_order_to_quit_ends_the_keeper_too_even_if_a_child_got_it() {
    let mut world = World::healthy();
    world.end(EnvoyId(1), 0);
    assert_eq!(world.exit, Some(0));

    let mut world = World::healthy();
    world.send(Event::Reload);
    world.run_until(SPAWN);
    world.end(EnvoyId(2), 0);
    world.run(secs(1));
    assert_eq!(world.exit, Some(0));
    world.expect_logged("stopping", "Envoy was told to quit", 1);
}

#[test]
fn a_wrapper_that_does_not_exec_ends_the_keeper_only_if_no_envoy_serves() {
    let wrapped = |number| Event::Envoy(EnvoyId(number), EnvoyEvent::Wrapped);
    let mut world = World::starting(|_| {});
    world.record.is_misconfigured = true;
    world.send(wrapped(1));
    world.settle();
    assert_eq!(world.exit, Some(78));
    world.expect_logged("stopping", "correct --envoy", 1);

    let mut world = World::healthy();
    world.send(wrapped(1));
    world.send(Event::Reload);
    world.run_until(SPAWN);
    world.send(wrapped(2));
    world.settle();
    world.expect_envoys(&[1]);
    world.expect(Warning, Reason::RestartPending, "correct --envoy");
}

#[test]
fn a_cold_start_tries_the_newest_bootstrap_and_then_the_one_that_served() {
    for served_for in [0, 1] {
        let mut world = without_hot_restarts();
        world.set_bootstrap(Ok(bootstrap(1)));
        world.kill(1);
        expect_edition(&world, 1);
        world.run(secs(served_for));
        world.kill(2);
        world.run(secs(1));
        expect_edition(&world, 0);
    }
}

#[test]
fn a_bootstrap_that_has_served_for_2_seconds_is_the_one_to_fall_back_on() {
    let mut world = without_hot_restarts();
    world.set_bootstrap(Ok(bootstrap(1)));
    world.kill(1);
    world.run(secs(3));
    world.set_bootstrap(Ok(bootstrap(2)));
    world.kill(2);
    world.kill(3);
    world.run(secs(3));
    expect_edition(&world, 1);
    world.kill(4);
    expect_edition(&world, 1);
}

#[test]
fn a_cold_start_avoids_a_bootstrap_that_has_failed_in_a_hot_restart() {
    for fails_its_check in [true, false] {
        let mut world = World::healthy();
        world.set_bootstrap(Ok(bootstrap(1)));
        if fails_its_check {
            world.fails = VALIDATE;
            world.settle();
        } else {
            world.run_until(SPAWN);
            world.kill(2);
        }
        world.kill(1);
        expect_edition(&world, 0);
    }
}

#[test]
fn a_crash_does_not_fall_back_on_the_bootstrap_of_a_proxy_that_is_gone() {
    let mut world = World::healthy();
    world.set_bootstrap(Ok(other_bootstrap()));
    world.kill(1);
    assert_eq!(world.last_spawn().bootstrap.proxy.id, "other");
}

#[test]
fn an_envoy_that_has_never_served_gives_way_to_a_new_bootstrap() {
    let mut world = World::starting(|_| {});
    world.consul.xds = Xds::Silent;
    world.run(secs(1));
    world.set_bootstrap(Ok(bootstrap(1)));
    world.settle();
    world.expect_envoys(&[2]);
    expect_edition(&world, 1);
    world.expect_logged("crashed", "", 0);
}

#[test]
fn if_consul_is_silent_on_a_new_proxy_id_the_old_bootstrap_gets_its_turn() {
    for (xds, turns) in [(Xds::Silent, 2), (Xds::BadUpdate, 1)] {
        let mut world = without_hot_restarts();
        world.set_bootstrap(Ok(other_bootstrap()));
        world.actions.clear();
        world.consul.xds = xds;
        world.kill(1);
        world.run(secs(119));
        world.expect_count(SPAWN, 1);
        world.run(secs(2));
        world.expect_count(SPAWN, turns);
        assert_eq!(world.last_spawn().bootstrap.proxy.id == PROXY, turns == 2);
    }
}

#[test]
fn an_order_to_end_that_came_before_the_process_is_given_again() {
    let mut world = World::healthy();
    world.holds = |action| SPAWN(action) || KILL(action);
    world.kill(1);
    world.set_bootstrap(Ok(bootstrap(1)));
    world.expect_count(KILL, 1);
    world.holds = KILL;
    world.settle();
    world.expect_count(KILL, 2);
}

#[test]
fn sigusr1_reaches_only_envoys_that_are_live() {
    let mut world = World::healthy();
    world.send(Event::Reload);
    world.run_until(SPAWN);
    world.send(Event::ReopenLogs);
    world.expect_count(kind!(Action::Envoy(EnvoyId(1), EnvoyCommand::ReopenLogs)), 1);
    world.expect_count(kind!(Action::Envoy(EnvoyId(2), EnvoyCommand::ReopenLogs)), 0);
}
