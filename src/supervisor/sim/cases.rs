//! Single courses of events, which would take too long on a real clock.

use std::time::Duration;

use super::super::action::{Action, ConsulRequest};
use super::super::event::Event;
use super::super::settings::{BootstrapKind, Reregister};
use super::world::{Threads, Weather, World, settings, token};
use super::{healthy, healthy_with, secs, write};
use crate::model::bootstrap::LoadedBootstrap;
use crate::model::bootstrap::tests::sample;
use crate::model::consul::RegistrationOp;
use crate::model::envoy::Leaf;
use crate::model::grpc::Code;
use crate::model::health::HealthStatus::{Critical, Passing, Warning};
use crate::model::health::Reason;
use crate::model::ids::{EnvoyId, Rank, StreamId};
use crate::model::source::SourceKind::{Bootstrap, Login};
use crate::model::status::Fate;
use crate::model::token_file::TokenFileError;
use crate::model::xds::{StreamEvent, TypeUrl};

const EXPIRING: Option<Leaf> =
    Some(Leaf { life: Duration::from_secs(100), left: Duration::from_secs(4) });

fn takeovers(world: &World) -> usize {
    world.ops.iter().filter(|(op, _)| matches!(op, RegistrationOp::TakeOver { .. })).count()
}

#[test]
fn an_idle_stream_is_never_ended() {
    let mut world = healthy();
    world.run(secs(3600));
    assert_eq!(
        (world.connected.len(), world.spawns.len(), world.verdict()),
        (1, 1, (Passing, Reason::Ok))
    );
}

#[test]
fn a_days_outage_is_a_warning_with_jittered_retries_under_the_cap() {
    let mut world = healthy();
    world.weather = Weather::Fails(Code::UNAVAILABLE);
    world.run(secs(86_400));
    assert_eq!((world.exit, world.verdict()), (None, (Warning, Reason::ConsulUnreachable)));
    let gaps: Vec<f64> =
        world.connected[10..].windows(2).map(|it| (it[1].0 - it[0].0).as_secs_f64()).collect();
    assert!(gaps.iter().all(|gap| (7.5..=15.0).contains(gap)));
    assert!(gaps.iter().any(|gap| *gap < 8.0) && gaps.iter().any(|gap| *gap > 14.5));
}

#[test]
fn after_a_day_without_a_token_a_good_one_works_at_once() {
    let mut world = healthy();
    world.valid = vec![token("b")];
    world.run(secs(86_400));
    assert_eq!(world.verdict(), (Critical, Reason::AclNotFound));
    world.send(write(0, "b"));
    world.run(Duration::ZERO);
    assert_eq!(world.verdict(), (Passing, Reason::Ok));
}

#[test]
fn a_token_whose_file_is_gone_stays_while_it_works() {
    let mut world = healthy();
    world.send(Event::SourceRead(Rank(0), Err(TokenFileError::Empty)));
    world.run(secs(600));
    assert_eq!((world.connected.len(), world.verdict()), (1, (Passing, Reason::Ok)));
}

#[test]
fn a_spoiled_source_is_a_candidate_for_two_more_minutes() {
    for (waited, verdict) in [(119, Reason::TokenFallback), (121, Reason::AclNotFound)] {
        let mut world = healthy();
        world.send(Event::SourceRead(Rank(1), Err(TokenFileError::Empty)));
        world.run(secs(waited));
        world.valid.retain(|valid| *valid != token("a"));
        world.run(Duration::ZERO);
        assert_eq!(world.verdict().1, verdict);
    }
}

#[test]
fn a_dead_spare_does_not_cut_the_grace_of_code_7_short() {
    let mut world = healthy();
    world.valid = vec![token("a")];
    world.weather = Weather::Fails(Code::PERMISSION_DENIED);
    world.run(secs(299));
    assert_eq!(world.verdict(), (Warning, Reason::PermissionDenied));
    world.run(secs(2));
    assert_eq!(world.verdict(), (Critical, Reason::PermissionDenied));
    world.weather = Weather::Fair;
    world.run(secs(31));
    assert_eq!((world.spawns.len(), world.verdict()), (1, (Passing, Reason::Ok)));
}

#[test]
fn a_refusal_that_even_a_resumed_stream_does_not_mention_is_dropped() {
    let mut world = healthy();
    let refusal = StreamEvent::Nack(TypeUrl("Route".into()), "bad".into());
    world.send(Event::Stream(EnvoyId(1), StreamId(1), refusal));
    world.run(secs(26));
    assert_eq!((world.connected.len(), world.verdict()), (2, (Warning, Reason::ConfigRejected)));
    world.run(secs(3600));
    assert_eq!((world.connected.len(), world.verdict()), (2, (Passing, Reason::Ok)));
}

#[test]
fn a_pause_of_the_whole_machine_is_not_a_frozen_envoy() {
    let mut world = healthy();
    world.stall(secs(3600));
    world.run(secs(60));
    assert_eq!((world.spawns.len(), world.verdict()), (1, (Passing, Reason::Ok)));
}

#[test]
fn crashes_count_only_within_a_minute() {
    for (gap, exit) in [(14, Some(137)), (16, None)] {
        let mut world = healthy();
        for _ in 0..5 {
            world.kill(0);
            world.run(secs(gap));
        }
        assert_eq!(world.exit, exit);
    }
}

#[test]
fn a_silent_nomad_is_a_warning_about_its_token_and_no_reason_to_take_over() {
    let mut world = healthy();
    world.nomad_answers = false;
    world.send(write(0, "b"));
    world.run(secs(74));
    assert_eq!(world.ops[0], (RegistrationOp::RequestResync, token("b")));
    assert_eq!(world.verdict(), (Passing, Reason::Ok));
    world.run(secs(3600));
    assert_eq!((takeovers(&world), world.verdict()), (0, (Warning, Reason::NomadSilent)));
    assert!(world.supervisor.health().detail.contains("restart the Nomad client"));
    world.nomad_answers = true;
    world.run(secs(16));
    assert_eq!(world.verdict(), (Passing, Reason::Ok));
}

#[test]
fn a_login_leaves_the_registration_alone_and_names_nomads_dead_token() {
    let mut world = World::new(settings(&[Login, Bootstrap]), 1, &[token("agent")], vec![]);
    world.login_ttl = Some(secs(60));
    let bootstrap = LoadedBootstrap::new(sample(super::world::PROXY, 0), Some(token("agent")));
    world.send(Event::BootstrapRead(Ok(bootstrap)));
    world.run(secs(10));
    world.ops.clear();
    world.valid.retain(|valid| *valid != token("agent"));
    world.run(secs(600));
    assert_eq!((world.ops.len(), world.verdict()), (0, (Warning, Reason::CandidateRejected)));
    let status = world.supervisor.status(std::time::UNIX_EPOCH);
    assert!(status.health.detail.contains("restart the Nomad client with a new token"));
    assert_eq!(status.sources[1].tokens[0].fate, Fate::Refused);
}

#[test]
fn an_expiring_certificate_is_evidence_only_once_consul_has_had_time_to_renew_it() {
    for (is_renewed, expected) in [(true, 0), (false, 1)] {
        let mut world = healthy();
        world.weather = Weather::Fails(Code::UNAVAILABLE);
        world.run(secs(1));
        world.leaf = EXPIRING;
        world.run(secs(600));
        assert_eq!((world.ops.len(), world.verdict().1), (0, Reason::ConsulUnreachable));
        world.weather = Weather::Fair;
        world.run(secs(45));
        world.leaf = EXPIRING
            .map(|leaf| Leaf { left: if is_renewed { leaf.life } else { leaf.left }, ..leaf });
        world.run(secs(200));
        assert_eq!(takeovers(&world), expected);
    }
}

#[test]
fn checks_that_differ_from_the_catalog_are_evidence_only_if_that_lasts() {
    for (lasts, expected) in [(15, 0), (60, 1)] {
        let mut world = healthy();
        world.nomad_answers = false;
        world.checks_differ = true;
        world.run(secs(lasts));
        assert_eq!(takeovers(&world), expected);
        assert_eq!(world.verdict().1, if expected == 1 { Reason::ChecksStale } else { Reason::Ok });
    }
}

#[test]
fn while_writes_fail_login_tokens_do_not_pile_up() {
    let mut settings = settings(&[Login]);
    settings.reregister = Reregister::Always;
    let mut world = World::new(settings, 1, &[], Vec::new());
    world.login_ttl = Some(secs(60));
    world.run(secs(1));
    world.run_with(secs(3600), |action| {
        !matches!(action, Action::Consul(_, ConsulRequest::Registration { .. }))
    });
    assert!(world.valid.len() <= 4, "{} tokens are left", world.valid.len());
    assert!(world.valid.contains(&token("login-1")), "the registration is still on the first");
    // The bound on tokens that cannot be logged out is one of the rules.
    world.run_with(secs(3600), |action| {
        !matches!(action, Action::Consul(_, ConsulRequest::LogOut(_)))
    });
}

#[test]
fn a_stream_that_is_answered_and_dropped_resets_no_backoff_and_no_grace() {
    let mut world = healthy_with(|settings| settings.outage_grace = secs(20));
    world.weather = Weather::Flaps(Code::UNAVAILABLE);
    world.run(secs(19));
    assert_eq!(world.verdict(), (Warning, Reason::ConsulUnreachable));
    world.run(secs(11));
    assert_eq!(world.verdict(), (Critical, Reason::ConsulUnreachable));
    assert!(world.connected.len() < 12, "{} streams", world.connected.len());

    let mut world = healthy_with(|settings| settings.retry_attempts = 5);
    world.weather = Weather::Flaps(Code::UNAVAILABLE);
    world.run(secs(30));
    assert_eq!(world.exit, Some(69));
}

#[test]
fn code_7_between_lost_connections_still_uses_up_its_grace() {
    let mut world = healthy();
    for code in [Code::PERMISSION_DENIED, Code::UNAVAILABLE].repeat(9) {
        world.weather = Weather::Fails(code);
        world.run(secs(20));
    }
    assert_eq!(world.verdict(), (Critical, Reason::PermissionDenied));
}

#[test]
fn one_code_7_before_a_long_outage_does_not_turn_critical() {
    let mut world = healthy();
    world.weather = Weather::Fails(Code::PERMISSION_DENIED);
    world.run(secs(1));
    world.weather = Weather::Fails(Code::UNAVAILABLE);
    world.run(secs(3600));
    assert_eq!(world.verdict(), (Warning, Reason::ConsulUnreachable));
}

#[test]
fn code_8_uses_up_no_attempt_and_shows_only_if_it_lasts() {
    let mut world = healthy_with(|settings| settings.retry_attempts = 2);
    world.weather = Weather::Fails(Code::RESOURCE_EXHAUSTED);
    world.run(secs(5));
    assert_eq!(world.verdict(), (Passing, Reason::Ok));
    world.run(secs(60));
    assert_eq!((world.exit, world.verdict()), (None, (Warning, Reason::ConsulUnreachable)));
}

#[test]
fn a_token_that_had_not_replicated_yet_is_looked_up_again() {
    let mut world = healthy();
    world.send(write(1, "new"));
    world.run(secs(11));
    let fate =
        |world: &World| world.supervisor.status(std::time::UNIX_EPOCH).sources[1].tokens[0].fate;
    assert_eq!(fate(&world), Fate::Refused);
    world.valid.push(token("new"));
    world.run(secs(11));
    assert_eq!(fate(&world), Fate::Spare);
}

#[test]
fn a_busy_envoy_is_left_until_the_hang_timeout_and_a_frozen_one_for_30_seconds() {
    let mut world = healthy();
    world.set_threads(0, Threads::MainHeld);
    world.send(Event::Reload);
    world.run_with(secs(590), |action| !matches!(action, Action::Validate { .. }));
    assert_eq!((world.spawns.len(), world.verdict()), (1, (Warning, Reason::EnvoyBusy)));
    world.run(secs(20));
    assert_eq!((world.spawns.len(), world.verdict()), (2, (Passing, Reason::Ok)));

    world.set_threads(0, Threads::Stopped);
    world.run(secs(12));
    assert_eq!(world.verdict(), (Critical, Reason::EnvoyDown));
    world.run(secs(16));
    assert_eq!((world.spawns.len(), world.verdict()), (3, (Passing, Reason::Ok)));
}

#[test]
fn failed_restarts_back_off_to_five_minutes_and_name_what_was_missing() {
    let mut world = healthy();
    world.weather = Weather::Partial;
    world.send(Event::Reload);
    world.run(secs(7200));
    let pauses: Vec<Duration> = world.spawns.windows(2).map(|it| it[1] - it[0]).collect();
    assert!(pauses.iter().rev().take(3).all(|pause| *pause >= secs(120 + 300)), "{pauses:?}");
    assert!(world.supervisor.health().detail.contains("the addresses"));
    assert!(world.processes.contains_key(&EnvoyId(1)));
}

#[test]
fn a_cold_start_tries_the_newest_bootstrap_and_then_the_one_that_served() {
    let mut world = healthy_with(|settings| settings.no_hot_restart = Some("off".into()));
    let edition = |world: &World| {
        world
            .supervisor
            .envoys
            .serving()
            .map(|it| **it.bootstrap() == sample(super::world::PROXY, 1))
    };
    world.send(World::bootstrap(1));
    world.kill(0);
    assert_eq!(edition(&world), Some(true));
    world.kill(0);
    world.run(secs(1));
    assert_eq!(edition(&world), Some(false));
}

#[test]
fn a_command_runs_again_while_the_stream_stays_unanswered() {
    let mut world = healthy_with(|settings| settings.bootstrap_kind = BootstrapKind::Command);
    world.weather = Weather::Silent;
    world.send(Event::Reload);
    world.run(secs(300));
    assert!((20..50).contains(&world.fetches), "{} runs", world.fetches);
    world.weather = Weather::Fair;
    world.run(secs(1));
    let fetches = world.fetches;
    world.run(secs(300));
    assert_eq!(world.fetches, fetches);
}

#[test]
fn logins_come_at_about_two_thirds_of_a_life_and_failures_back_off() {
    let mut world = World::new(settings(&[Login]), 1, &[], Vec::new());
    world.login_ttl = Some(secs(300));
    world.run(secs(36_000));
    let gaps: Vec<u64> = world.logins.windows(2).map(|it| (it[1] - it[0]).as_secs()).collect();
    assert!(
        gaps.iter().all(|gap| (180..=220).contains(gap)) && gaps.iter().any(|gap| *gap != gaps[0])
    );
    assert_eq!(world.valid.len(), 1);

    world.logins.clear();
    world.run_with(secs(900), |action| !matches!(action, Action::Consul(_, ConsulRequest::LogIn)));
    assert!((40..130).contains(&world.logins.len()), "{} logins", world.logins.len());
}

#[test]
fn a_login_whose_tokens_lack_rights_is_repeated_only_every_30_seconds() {
    let mut world = World::new(settings(&[Login]), 1, &[], Vec::new());
    world.weather = Weather::Fails(Code::PERMISSION_DENIED);
    world.run(secs(299));
    assert_eq!((world.logins.len(), world.valid.len()), (10, 1));
}

#[test]
fn a_crash_does_not_fall_back_on_the_bootstrap_of_a_proxy_that_is_gone() {
    let mut world = healthy();
    world.send(Event::BootstrapRead(Ok(LoadedBootstrap::new(sample("renamed", 0), None))));
    world.kill(0);
    let serving = world.supervisor.envoys.serving().unwrap();
    assert_eq!(serving.bootstrap().proxy.id, "renamed");
}
