//! A crash or an upgrade of the keeper, as `docs/architecture.md` describes it.

use super::prelude::*;
use crate::envoy::ExitInfo;
use crate::ids::{RunId, StreamId};
use crate::supervisor::Supervisor;
use crate::supervisor::urgency::Urgency;

/// Restarts the keeper. The file that `event` is a reading of changes while no keeper runs.
fn restart_with(world: &mut World, file: Option<Rank>, event: Event) {
    world.files.insert(file, event);
    world.restore(world.save());
    world.resume();
}

#[test]
fn the_next_keeper_repeats_each_action_whose_result_has_not_come() {
    const DRAIN: Kind = kind!(Action::Envoy(_, EnvoyCommand::DrainInbound));
    for (kind, event) in [
        (PROBE, write(0, "b")),
        (MARK, write(0, "b")),
        (VALIDATE, Event::Reload),
        (COMPARE, Event::Reload),
        (HANDOVER, Event::Reload),
        (TERMINATE, Event::Reload),
        (DRAIN, Event::Stop),
    ] {
        let mut world = World::healthy();
        (world.holds, world.envoy(1).connections) =
            (kind, usize::from(matches!(event, Event::Stop)));
        world.send(event);
        world.run(secs(1));
        world.restart_keeper();
        world.expect_count(kind, 2);
    }
}

#[test]
fn the_next_keeper_repeats_nothing_that_is_done_or_cancelled() {
    let mut world = World::healthy();
    world.send(write(0, "refused"));
    world.send(write(0, "b"));
    world.run(secs(4));
    world.send(Event::ReopenLogs);
    world.settle();
    world.actions.clear();
    world.restart_keeper();
    let repeated = Vec::from_iter(world.actions.iter().map(|(_, action)| action));
    assert!(matches!(repeated[..], [Action::AllowHandover(_)]), "{repeated:?}");
}

#[test]
fn an_answer_settles_only_the_question_that_it_is_for() {
    let mut world = World::healthy();
    world.holds = |action| READ_LEAF(action) || COMPARE(action);
    world.send(Event::Reload);
    world.run(secs(11));
    world.send(Event::Envoy(EnvoyId(2), EnvoyEvent::Leaf(None)));
    world.send(Event::Compared(EnvoyId(1), None));
    world.actions.clear();
    world.restart_keeper();
    world.expect_count(READ_LEAF, 1);
    world.expect_count(COMPARE, 1);
}

#[test]
fn files_that_changed_while_no_keeper_ran_are_taken_up() {
    let mut world = in_place();
    restart_with(&mut world, Some(Rank(0)), write(0, "b"));
    world.run(secs(1));
    assert_eq!(world.stream_tokens().last(), Some(&"b"));

    restart_with(&mut world, Some(Rank(0)), Event::SourceRead(Rank(0), Err(TokenFileError::Empty)));
    assert!(world.status().sources[0].problem.is_some());
    restart_with(&mut world, Some(Rank(0)), write(0, "b"));
    assert!(world.status().sources[0].problem.is_none());

    for error in ["broken", "worse"] {
        let read = Event::BootstrapRead(Err(BootstrapError::Invalid(error.into())));
        restart_with(&mut world, None, read);
        world.expect(Warning, Reason::RestartPending, error);
    }
    for edition in [0, 1] {
        restart_with(&mut world, None, Event::BootstrapRead(Ok(bootstrap(edition))));
        world.run(secs(1));
        world.expect_ok();
    }
    world.expect_envoys(&[2]);
}

#[test]
fn a_token_that_came_in_the_bootstrap_while_no_keeper_ran_is_taken_up() {
    let read = |secret| {
        Event::BootstrapRead(Ok(LoadedBootstrap { token: Some(token(secret)), ..bootstrap(0) }))
    };
    let mut world = World::new(settings(&[SourceKind::Bootstrap]), 1, &["a", "b"], vec![read("a")]);
    world.run(secs(3));
    restart_with(&mut world, None, read("b"));
    world.run(secs(1));
    assert_eq!(world.stream_tokens().last(), Some(&"b"));
}

#[test]
fn files_that_are_only_read_again_cause_no_retry() {
    let sources = [SourceKind::Login, SourceKind::TokenFile];
    let mut world = World::new(settings(&sources), 1, &["a"], vec![write(1, "a")]);
    world.fails = LOG_IN;
    world.run(secs(3));
    world.send(write(1, "refused"));
    world.run(secs(60));
    world.actions.clear();
    let (state, bootstraps) = world.save();
    let first = world.files.values().cloned().chain([Event::JwtWritten]).collect();
    world.supervisor =
        Supervisor::restore(&state, bootstraps, settings(&sources), world.now, first).unwrap();
    world.resume();
    world.settle();
    assert_eq!([LOG_IN, PROBE, MARK].map(|kind| world.count(kind)), [0, 0, 0]);
}

#[test]
fn a_state_with_other_token_sources_is_refused() {
    let world = World::healthy();
    let ((state, bootstraps), settings) = (world.save(), settings(&[SourceKind::TokenFile]));
    assert!(Supervisor::restore(&state, bootstraps, settings, world.now, Vec::new()).is_err());
}

#[test]
fn an_envoy_that_the_next_keeper_cannot_find_has_crashed_only_if_it_had_a_process() {
    for (holds, crashes) in [(NOTHING, 2), (SPAWN, 1)] {
        let mut world = World::healthy();
        world.holds = holds;
        world.kill(1);
        world.send(Event::Envoy(EnvoyId(2), EnvoyEvent::Lost));
        world.kill(2);
        world.expect_logged("crashed", "", crashes);
    }
}

#[test]
fn the_state_is_saved_before_what_outlasts_an_exec_soon_after_news_and_never_for_a_ping() {
    let (id, run) = (EnvoyId(1), RunId(1));
    let from_envoy = |event| Urgency::of_event(&Event::Envoy(id, event));
    let to_envoy = |command| Urgency::of_action(&Action::Envoy(id, command));
    let never = [
        Urgency::of_event(&Event::Tick),
        from_envoy(EnvoyEvent::Pong),
        from_envoy(EnvoyEvent::Looked(None)),
        to_envoy(EnvoyCommand::Ping),
        to_envoy(EnvoyCommand::Look),
    ];
    let soon = [
        Urgency::of_event(&write(0, "a")),
        from_envoy(EnvoyEvent::Listeners(None)),
        to_envoy(EnvoyCommand::ListListeners),
        Urgency::of_action(&Action::EndStream(StreamId(1))),
    ];
    let now = [
        Urgency::of_event(&Event::Stop),
        from_envoy(EnvoyEvent::Exited(ExitInfo { status: 1, message: String::new() })),
        to_envoy(EnvoyCommand::Kill),
        Urgency::of_action(&Action::AllowHandover(id)),
        Urgency::of_action(&Action::Consul(run, ConsulRequest::LogIn)),
    ];
    assert!(never == [Urgency::Never; 5] && soon == [Urgency::Soon; 4] && now == [Urgency::Now; 5]);
}
