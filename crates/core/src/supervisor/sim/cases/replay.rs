//! When an Envoy gets the last configuration, as `docs/architecture.md` describes it under "Replay".

use super::prelude::*;
use crate::xds::{CacheState, ReplayProblem};

/// A keeper whose Envoy 2 is loading a replay, during an outage.
fn replaying() -> World {
    let mut world = World::healthy();
    world.consul.xds = OUTAGE;
    world.run(secs(10));
    world.kill(1);
    world.run_until(REPLAY);
    world
}

#[track_caller]
fn expect_problem(world: &World, words: &str) {
    let replay = world.status().replay.unwrap();
    assert!(!replay.usable && replay.problem.unwrap().contains(words));
}

#[test]
fn an_envoy_that_consul_answers_gets_no_replay_however_slowly_it_starts() {
    let mut world = World::healthy();
    world.holds = kind!(Action::Envoy(_, EnvoyCommand::CheckLive));
    world.kill(1);
    world.run(secs(5));
    world.expect_count(CONNECT, 2);
    world.consul.xds = Xds::Silent;
    world.end_streams();
    world.run(millis(200));
    world.expect_count(REPLAY, 0);
}

#[test]
fn during_an_outage_an_envoy_starts_on_a_replay_without_asking_consul() {
    let mut world = World::healthy();
    world.consul.xds = OUTAGE;
    world.run(secs(10));
    world.actions.clear();
    world.kill(1);
    world.run_until(REPLAY);
    world.expect_count(CONNECT, 0);
    world.run(secs(5));
    world.expect(Warning, Reason::ConsulUnreachable, "");
    world.expect_logged("replaying", "Envoy #2", 1);
    let replay = world.status().replay.unwrap();
    assert_eq!((replay.usable, replay.size_bytes, replay.age_seconds), (true, 1, Some(15)));
    assert_eq!(world.supervisor.replay_source(), Some(EnvoyId(2)));
    world.consul.xds = Xds::Works;
    world.run(secs(20));
    world.expect_ok();
}

#[test]
fn a_consul_that_is_silent_for_250_ms_is_replaced_by_a_replay_which_gives_no_green() {
    let mut world = World::healthy();
    world.consul.xds = Xds::Silent;
    world.kill(1);
    assert_eq!(world.run_until(REPLAY), millis(250));
    world.run(millis(50));
    world.expect(Warning, Reason::NoConfig, "");
    world.kill(2);
    assert_eq!(world.run_until(REPLAY), millis(0));
}

#[test]
fn a_replay_follows_the_first_failure_of_a_new_envoys_stream() {
    for code in [Code::UNAVAILABLE, Code::RESOURCE_EXHAUSTED] {
        let mut world = World::healthy();
        world.consul.xds = Xds::Fails(code);
        world.kill(1);
        assert_eq!(world.run_until(REPLAY), millis(0));
    }
}

#[test]
fn a_replay_needs_no_token_and_does_not_wait_for_a_login() {
    let mut world = logging_in();
    world.run(secs(3));
    world.holds = LOG_IN;
    world.consul.valid.clear();
    world.run(secs(1));
    world.kill(1);
    world.run(millis(50));
    assert!(world.is_ready());
    assert_eq!(world.reasons(), [Reason::AclNotFound]);
}

#[test]
fn a_crash_during_a_replay_rules_out_the_next_but_sigkill_does_not() {
    for (status, replays) in [(139, 1), (137, 2)] {
        let mut world = replaying();
        world.end(EnvoyId(2), status);
        world.run(secs(5));
        world.expect_count(REPLAY, replays);
        if replays == 1 {
            expect_problem(&world, "crashed while it loaded");
            world.consul.xds = Xds::Works;
            world.run(secs(20));
            assert!(world.status().replay.unwrap().usable);
        }
    }
}

#[test]
fn a_crash_after_a_replay_has_loaded_is_not_the_replays_fault() {
    let mut world = replaying();
    world.run(secs(1));
    world.end(EnvoyId(2), 139);
    world.run(secs(1));
    world.expect_count(REPLAY, 2);
}

#[test]
fn an_envoy_gets_one_replay_at_most() {
    let mut world = replaying();
    world.end_streams();
    world.run(secs(5));
    world.expect_count(REPLAY, 1);
}

#[test]
fn nothing_is_replayed_before_an_envoy_has_served_or_for_another_proxy_or_past_the_limit() {
    let mut world = World::starting(|_| {});
    expect_problem(&world, "no Envoy has had");
    world.run(secs(3));
    world.consul.xds = OUTAGE;
    world.send(Event::CacheChanged(CacheState { size: 9, problem: Some(ReplayProblem::TooLarge) }));
    world.record.replay_is_sound = Some(false);
    expect_problem(&world, "--replay-limit");
    world.set_bootstrap(Ok(other_bootstrap()));
    world.kill(1);
    world.run(secs(5));
    expect_problem(&world, "another proxy");
    world.expect_count(REPLAY, 0);
}

#[test]
fn a_configuration_whose_leaf_has_expired_is_not_replayed() {
    let mut world = World::starting(|_| {});
    world.leaf_expires = Some(world.now + secs(30));
    world.run(secs(3));
    world.consul.xds = OUTAGE;
    world.holds = READ_LEAF;
    world.kill(1);
    world.run(secs(30));
    world.expect_count(REPLAY, 1);
    world.kill(2);
    world.run(secs(5));
    world.expect_count(REPLAY, 1);
    expect_problem(&world, "has expired");
}
