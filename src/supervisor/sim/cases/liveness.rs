//! Envoys that are busy, stuck or frozen, as `docs/architecture.md` describes them under "Pings".

use super::prelude::*;

const PING_WORKERS: Kind = kind!(Action::Envoy(_, EnvoyCommand::PingWorkers));
const READ_THREADS: Kind = kind!(Action::Envoy(_, EnvoyCommand::CheckProgress));

#[test]
fn a_healthy_envoy_is_pinged_from_its_start_every_3_seconds_and_proc_is_left_alone() {
    let mut world = World::starting(|_| {});
    world.run(secs(31));
    world.expect_count(PING_WORKERS, 11);
    world.expect_count(READ_THREADS, 0);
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
fn a_busy_envoy_is_ready_and_is_left_until_the_hang_timeout() {
    let mut world = World::healthy();
    world.envoy(1).threads = Threads::MainThreadBusy;
    world.run(secs(8));
    world.expect_ok();
    world.run(secs(1));
    world.expect(Warning, Reason::EnvoyBusy, "its workers serve");
    assert!(world.is_ready());
    world.set_bootstrap(Ok(bootstrap(1)));
    world.expect_condition(Reason::RestartPending, "it starts once Envoy answers");
    assert!((591..=594).contains(&world.run_until(KILL).as_secs()));
    world.run(secs(1));
    world.expect_envoys(&[2]);
    world.expect_ok();
    world.expect_logged("crashed", "was busy for longer than --hang-timeout, and died", 1);
}

#[test]
fn a_stopped_envoy_is_down_within_12_seconds_and_replaced_within_30() {
    let mut world = World::healthy();
    world.envoy(1).threads = Threads::Stopped;
    world.run(secs(12));
    world.expect(Critical, Reason::EnvoyDown, "it will be replaced");
    world.run(secs(16));
    world.expect_envoys(&[2]);
    world.expect_ok();
    world.expect_logged("crashed", "stopped answering, and died", 1);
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
fn an_answer_from_a_worker_outweighs_proc() {
    for report in [WorkersReport::Missed { least: 0, most: 0 }, WorkersReport::Draining] {
        let mut world = World::healthy();
        let envoy = world.envoy(1);
        (envoy.threads, envoy.workers) = (Threads::Stopped, Some(report));
        world.run(secs(60));
        world.expect_envoys(&[1]);
        world.expect_condition(Reason::EnvoyBusy, "");
    }
}

#[test]
fn when_all_workers_are_stuck_envoy_is_down_after_five_rounds_and_killed_after_eight() {
    let mut world = World::healthy();
    world.envoy(1).threads = Threads::AllWorkersStuck;
    world.run(secs(14));
    world.expect_ok();
    world.run(secs(1));
    assert_eq!(world.reasons(), [Reason::EnvoyDown]);
    assert_eq!(world.run_until(KILL), secs(9));
}

#[test]
fn one_stuck_worker_is_a_warning_after_five_rounds_and_gets_a_hot_restart() {
    let mut world = World::healthy();
    world.envoy(1).threads = Threads::OneWorkerStuck;
    world.holds = VALIDATE;
    world.run(secs(14));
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
