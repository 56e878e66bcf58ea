//! Envoys that are busy, stuck or frozen, or only look so.

use super::prelude::*;

const LOOK: Kind = kind!(Action::Envoy(_, EnvoyCommand::Look));

/// A fault that begins now is seen latest.
fn just_after_a_look() -> World {
    let mut world = World::healthy();
    world.run_until(LOOK);
    world.settle();
    world
}

#[test]
fn a_healthy_envoy_is_looked_at_every_4_seconds_and_its_statistics_are_left_alone() {
    let mut world = World::starting(|_| {});
    world.run(secs(41));
    world.expect_count(LOOK, 10);
    world.expect_count(READ_STATISTICS, 0);
}

#[test]
fn an_envoy_without_descriptors_is_looked_at_every_3_seconds() {
    let mut world = just_after_a_look();
    world.envoy(1).look.is_out_of_descriptors = true;
    assert_eq!([(); 3].map(|()| world.run_until(LOOK).as_secs()), [4, 3, 3]);
}

#[test]
fn a_pause_of_the_whole_machine_is_not_a_frozen_envoy() {
    let mut world = World::healthy();
    world.stall(secs(3600));
    world.run(secs(60));
    world.expect_envoys(&[1]);
    world.expect_ok();
}

#[test]
fn a_busy_envoy_is_ready_and_critical_after_the_hang_timeout_and_never_killed() {
    let mut world = just_after_a_look();
    world.envoy(1).threads = Threads::MainThreadBusy;
    world.run(secs(9));
    world.expect_ok();
    world.run(secs(1));
    world.expect(Warning, Reason::EnvoyBusy, "its workers serve");
    assert!(world.is_ready());
    world.set_bootstrap(Ok(bootstrap(1)));
    world.expect_condition(Reason::RestartPending, "Envoy is busy");
    world.run(secs(590));
    world.expect(Warning, Reason::EnvoyBusy, "");
    world.run(secs(5));
    world.expect(Critical, Reason::EnvoyBusy, "");
    world.run(secs(3600));
    world.expect_envoys(&[1]);
    assert!(world.is_ready());
}

#[test]
fn a_stopped_envoy_is_down_within_13_seconds_and_replaced_within_30() {
    let mut world = just_after_a_look();
    world.envoy(1).threads = Threads::Stopped;
    world.run(secs(13));
    world.expect(Critical, Reason::EnvoyDown, "it will be replaced");
    world.run(secs(16));
    world.expect_envoys(&[2]);
    world.expect_ok();
    world.expect_logged("crashed", "had no worker that served, and died", 1);
}

#[test]
fn an_envoy_that_is_stopped_while_it_starts_is_replaced_within_30_seconds() {
    let mut world = World::starting(|_| {});
    world.envoy(1).threads = Threads::Stopped;
    assert!((15..30).contains(&world.run_until(KILL).as_secs()));
}

#[test]
fn an_envoy_that_runs_again_in_time_starts_its_count_afresh() {
    let mut world = World::healthy();
    for threads in [Threads::Stopped, Threads::Running].repeat(3) {
        world.envoy(1).threads = threads;
        world.run(secs(15));
    }
    world.expect_envoys(&[1]);
    world.expect_ok();
}

#[test]
fn an_envoy_that_is_stopped_at_every_look_but_runs_in_between_is_left_alone() {
    let mut world = just_after_a_look();
    world.envoy(1).threads = Threads::Stopped;
    for _ in 0..20 {
        world.run(secs(5));
        world.envoy(1).counters.sleeps += 1;
    }
    world.expect_envoys(&[1]);
    assert!(!world.trace.iter().any(|(_, what)| what.contains("Stuck") || what.contains("Down")));
}

#[test]
fn workers_that_are_saturated_or_starved_are_left_alone() {
    for threads in [Threads::Saturated, Threads::Starved] {
        let mut world = World::healthy();
        world.envoy(1).threads = threads;
        world.run(secs(3600));
        world.expect_envoys(&[1]);
        assert!(
            !world.trace.iter().any(|(_, what)| what.contains("Stuck") || what.contains("Down"))
        );
    }
}

#[test]
fn when_all_workers_are_stuck_envoy_is_down_within_19_seconds_and_killed_9_later() {
    for (threads, until_down) in [(Threads::AllWorkersStuck, 16), (Threads::AllWorkersLoop, 19)] {
        let mut world = just_after_a_look();
        world.envoy(1).threads = threads;
        world.run(secs(until_down - 1));
        world.expect_ok();
        world.run(secs(1));
        assert_eq!(world.reasons(), [Reason::EnvoyDown]);
        assert_eq!(world.run_until(KILL), secs(9));
    }
}

#[test]
fn one_stuck_worker_is_a_warning_after_five_rounds_and_gets_a_hot_restart() {
    let mut world = just_after_a_look();
    world.envoy(1).threads = Threads::OneWorkerStuck;
    world.holds = VALIDATE;
    world.run(secs(15));
    world.expect_ok();
    world.run(secs(1));
    world.expect(Warning, Reason::WorkerStuck, "");
    world.holds = NOTHING;
    world.run(secs(1));
    world.expect_envoys(&[2]);
    world.expect_logged("restart_begun", "a worker is stuck", 1);
}

#[test]
fn a_draining_parent_that_is_stopped_is_killed() {
    let mut world = World::healthy();
    world.envoy(1).connections = 1;
    world.send(Event::Reload);
    world.run(secs(1));
    world.envoy(1).threads = Threads::Stopped;
    assert!(world.run_until(KILL) < secs(30));
    world.expect_ok();
}

#[test]
fn under_redirection_a_silent_envoy_is_not_replaced_and_health_names_the_rules() {
    let mut world = World::starting(|settings| {
        (settings.is_redirected, settings.hang_timeout) = (true, secs(20));
    });
    world.expect(Critical, Reason::Redirected, "uid");
    world.run(secs(1));
    world.expect(Warning, Reason::Redirected, "uid");
    world.envoy(1).threads = Threads::MainThreadBusy;
    world.run(secs(60));
    world.expect_envoys(&[1]);
    world.send(Event::Stop);
    world.expect(Critical, Reason::Stopping, "");
}
