//! The three sources of a bootstrap: a file, a command and the agent.

use super::prelude::*;
use crate::bootstrap::QueryCursor;

fn with_command() -> World {
    World::healthy_with(|settings| settings.bootstrap_kind = BootstrapKind::Command)
}

fn starting_with_agent() -> World {
    World::starting(|settings| settings.bootstrap_kind = BootstrapKind::Agent)
}

/// The token of each run of the command, or of each query to the agent.
fn fetch_tokens(world: &World) -> Vec<&str> {
    let tokens = world.actions.iter().filter_map(|(_, action)| match action {
        Action::FetchBootstrap { token, .. } => Some(token.as_ref()),
        _ => None,
    });
    tokens.map(|token| token.map_or("", |token| token.expose())).collect()
}

#[test]
fn a_file_gets_a_hot_restart_only_if_its_content_changes() {
    let mut world = World::healthy();
    world.set_bootstrap(Ok(bootstrap(0)));
    world.run(secs(3));
    world.expect_envoys(&[1]);
    world.set_bootstrap(Ok(bootstrap(1)));
    world.run(secs(3));
    world.expect_envoys(&[2]);
    assert!(world.last_spawn().bootstrap == bootstrap(1).bootstrap);
    world.expect_logged("restart_begun", "the bootstrap changed", 1);
    world.expect_count(FETCH, 0);
}

#[test]
fn a_broken_file_is_a_warning_and_a_missing_one_is_not() {
    let mut world = World::healthy();
    world.set_bootstrap(Err(BootstrapError::Transient("it is missing".into())));
    world.expect_ok();
    for _ in 0..3 {
        world.set_bootstrap(Err(BootstrapError::Invalid("it is broken".into())));
    }
    world.expect(Warning, Reason::RestartPending, "keeps its last bootstrap: it is broken");
    world.expect_logged("bootstrap_failed", "keeping the last bootstrap: it is broken", 1);
    world.set_bootstrap(Ok(bootstrap(0)));
    world.expect_ok();
}

#[test]
fn a_file_that_is_broken_from_the_start_is_waited_for() {
    let mut settings = settings(&[SourceKind::Bootstrap]);
    settings.retry_attempts = 1;
    let broken = Event::BootstrapRead(Err(BootstrapError::Invalid("it is broken".into())));
    let mut world = World::new(settings, 1, &["a"], vec![broken]);
    world.run(secs(60));
    world.expect(Critical, Reason::Starting, "Waiting for a bootstrap: it is broken");
    assert_eq!(world.reasons(), [Reason::Starting]);
    assert_eq!(world.status().sources[0].problem.as_ref().unwrap().to_string(), "it is broken");
    world.set_bootstrap(Ok(LoadedBootstrap { token: Some(token("a")), ..bootstrap(0) }));
    world.run(secs(1));
    world.expect_ok();
    assert_eq!(world.status().sources[0].problem, None);
}

#[test]
fn a_command_runs_once_for_each_accepted_token_and_the_restart_waits_for_it() {
    let mut world = with_command();
    world.send(write(0, "refused"));
    world.run(secs(10));
    world.holds = FETCH;
    world.send(write(0, "b"));
    world.run(secs(10));
    assert_eq!(fetch_tokens(&world), ["a", "b"]);
    world.expect_count(VALIDATE, 0);
    world.holds = NOTHING;
    world.run(secs(10));
    world.expect_envoys(&[2]);
    world.expect_count(FETCH, 2);
    world.expect_count(REGISTRATION, 2);
}

#[test]
fn a_command_does_not_run_for_each_token_that_envoys_stream_tries() {
    let mut world = World::starting(|settings| settings.bootstrap_kind = BootstrapKind::Command);
    world.run_until(SPAWN);
    world.consul.delete("a");
    world.consul.xds = OUTAGE;
    world.run(secs(10));
    assert!(world.stream_tokens().contains(&"env"));
    assert_eq!(fetch_tokens(&world), ["a"]);
}

#[test]
fn a_command_that_makes_its_own_token_does_not_run_again_for_it() {
    let mut settings = settings(&[SourceKind::TokenFile, SourceKind::Bootstrap]);
    settings.bootstrap_kind = BootstrapKind::Command;
    let mut world = World::new(settings, 1, &["own", "b"], Vec::new());
    world.bootstrap = Ok(LoadedBootstrap { token: Some(token("own")), ..bootstrap(0) });
    world.run(secs(10));
    world.expect_ok();
    world.send(write(0, "b"));
    world.run(secs(10));
    assert_eq!(fetch_tokens(&world), ["", "b"]);
}

#[test]
fn sighup_runs_a_command_afresh_and_at_once() {
    let mut world = with_command();
    world.holds = FETCH;
    world.send(Event::Reload);
    let outdated = world.last(FETCH).run().unwrap();
    world.send(Event::Reload);
    world.expect_count(CANCEL, 1);
    world.send(Event::BootstrapFetched(outdated, Ok(bootstrap(1))));

    (world.holds, world.fails) = (NOTHING, FETCH);
    world.run(secs(60));
    world.expect(Warning, Reason::RestartPending, "keeps its last bootstrap: away");
    assert!(world.count(FETCH) < 20);
    assert_eq!(world.status().stream.failures, 0);
    world.fails = NOTHING;
    world.send(Event::Reload);
    world.run(millis(100));
    world.expect_envoys(&[2]);
    assert!(world.last_spawn().bootstrap == bootstrap(0).bootstrap);
}

#[test]
fn a_command_that_has_failed_runs_at_once_for_a_new_token() {
    let mut world = with_command();
    world.fails = FETCH;
    world.send(Event::Reload);
    world.run(secs(60));
    world.send(write(0, "b"));
    world.settle();
    assert_eq!(fetch_tokens(&world).last(), Some(&"b"));
}

#[test]
fn a_command_runs_again_while_the_stream_stays_unanswered() {
    let mut world = with_command();
    world.consul.xds = Xds::Silent;
    world.send(Event::Reload);
    world.run(millis(2900));
    world.expect_count(FETCH, 2);
    world.run(secs(297));
    assert!((20..50).contains(&world.count(FETCH)));
    world.consul.xds = Xds::Works;
    world.run(secs(1));
    world.actions.clear();
    world.run(secs(300));
    world.expect_count(FETCH, 0);
}

#[test]
fn each_query_to_the_agent_waits_for_a_change_and_starts_afresh_after_a_failure() {
    const BLOCKING: Kind = kind!(Action::FetchBootstrap { after: Some(_), .. });
    let mut world = starting_with_agent();
    let cursor = Some(QueryCursor { id: PROXY.into(), hash: "1".into() });
    world.bootstrap = Ok(LoadedBootstrap { cursor, ..bootstrap(0) });
    world.run(secs(10));
    world.expect_count(BLOCKING, world.count(FETCH) - 1);
    world.expect_count(CANCEL, 0);
    world.expect_count(REGISTRATION, 0);
    assert!(world.pauses(FETCH).iter().all(|pause| *pause >= millis(250)));
    world.fails = FETCH;
    world.run(secs(10));
    assert!(!BLOCKING(world.last(FETCH)));
    world.expect_ok();
}

#[test]
fn a_query_to_the_agent_moves_to_a_new_token() {
    let mut world = starting_with_agent();
    world.run(secs(3));
    world.holds = FETCH;
    world.run(secs(1));
    world.send(write(0, "b"));
    world.run(secs(1));
    assert_eq!(fetch_tokens(&world).last(), Some(&"b"));
}

#[test]
fn before_there_is_an_envoy_the_queries_try_each_token() {
    let mut world = starting_with_agent();
    world.consul.valid.clear();
    world.run(secs(10));
    assert_eq!(fetch_tokens(&world)[..2], ["a", "env"]);
    world.expect(Critical, Reason::AclNotFound, "Consul says");
    world.consul.create("b");
    world.send(write(0, "b"));
    world.run_until(SPAWN);
    world.expect(Critical, Reason::Starting, "Consul to configure");
}

#[test]
fn a_registration_that_gives_no_bootstrap_ends_only_a_keeper_that_has_none_yet() {
    let invalid = Err(BootstrapError::Invalid("it is no proxy".into()));
    let mut world = starting_with_agent();
    (world.bootstrap, world.record.is_misconfigured) = (invalid.clone(), true);
    world.run(secs(1));
    assert_eq!(world.exit, Some(78));

    let mut world = starting_with_agent();
    world.run(secs(3));
    world.bootstrap = invalid;
    world.run(secs(10));
    world.expect(Warning, Reason::RestartPending, "it is no proxy");
}

#[test]
fn failures_to_get_the_first_bootstrap_use_up_the_attempts() {
    let mut world = World::starting(|settings| {
        (settings.bootstrap_kind, settings.retry_attempts) = (BootstrapKind::Command, 3);
    });
    world.bootstrap = Err(BootstrapError::Invalid("it is broken".into()));
    world.run(secs(10));
    assert_eq!((world.exit, world.count(FETCH)), (Some(69), 3));
    world.expect_logged("stopping", "--retry-attempts 3 is used up", 1);
}

#[test]
fn settings_that_a_bootstrap_leaves_out_are_logged_once() {
    let mut world = starting_with_agent();
    world.bootstrap = Ok(LoadedBootstrap { ignored: Some("left out".into()), ..bootstrap(0) });
    world.run(secs(10));
    world.expect_logged("settings_ignored", "left out", 1);
}
