mod world;

use std::time::Duration;

use proptest::prelude::*;

use self::world::{World, settings, token};
use super::protocol::{
    Action, ConsulRequest, EnvoyId, Event, Rank, RegistrationOp, StreamEvent, StreamId,
};
use super::settings::SourceKind::{Environment, Login, TokenFile};
use super::settings::{Reregister, Rotation};
use crate::model::bootstrap::tests::sample;
use crate::model::health::Reason;
use crate::model::health::Status::{Critical, Passing, Warning};
use crate::xds::Code;

fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn write(rank: usize, name: impl ToString) -> Event {
    Event::Source(Rank(rank), Ok(vec![token(name)]))
}

/// Healthy on the file's token `a`. The environment holds `spare`, and `b` is valid too.
fn healthy() -> World {
    let valid = ["a", "b", "spare"].map(token);
    let mut world = World::new(
        settings(&[TokenFile, Environment]),
        1,
        &valid,
        vec![write(0, "a"), write(1, "spare")],
    );
    world.run(secs(1));
    assert_eq!(world.verdict(), (Passing, Reason::Ok));
    world
}

#[derive(Debug, Clone)]
enum Step {
    Work(usize, bool),
    Stall(u64),
    Run(u64),
    Write(usize, u8),
    Spoil(usize),
    LoginToken(u8),
    Revoke(usize),
    Fault(Option<u8>),
    Bootstrap(u8),
    Reload,
    Kill(usize),
    Stop,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        200 => (0..8usize, prop::bool::weighted(0.85)).prop_map(|(pick, succeed)| Step::Work(pick, succeed)),
        20 => (0..20_000u64).prop_map(Step::Stall),
        10 => (0..150_000u64).prop_map(Step::Run),
        20 => (0..2usize, 0..5u8).prop_map(|(file, name)| Step::Write(file, name)),
        5 => (0..2usize).prop_map(Step::Spoil),
        10 => (0..5u8).prop_map(Step::LoginToken),
        10 => (0..8usize).prop_map(Step::Revoke),
        8 => prop::option::weighted(0.4, prop::sample::select(vec![7, 8, 10, 14])).prop_map(Step::Fault),
        5 => (0..3u8).prop_map(Step::Bootstrap),
        5 => Just(Step::Reload),
        5 => (0..2usize).prop_map(Step::Kill),
        1 => Just(Step::Stop),
    ]
}

proptest! {
    #![proptest_config(crate::seeded(400))]

    /// The rules are in `World`: they are checked after every event.
    #[test]
    fn the_rules_hold_through_random_events_and_calm_brings_health_back(
        steps in prop::collection::vec(step(), 0..300),
        (seed, login, in_place, always) in any::<(u64, bool, bool, bool)>(),
    ) {
        let mut settings = settings(&[Login, TokenFile, TokenFile][usize::from(!login)..]);
        settings.rotation = if in_place { Rotation::InPlace } else { Rotation::HotRestart };
        settings.reregister = if always { Reregister::Always } else { Reregister::Auto };
        let mut world = World::new(settings, seed, &[token(0), token(1)], Vec::new());
        world.login_life = Some(secs(60));
        let files = usize::from(login);
        for step in steps {
            match step {
                Step::Work(pick, succeed) => world.work(pick, succeed),
                Step::Stall(millis) => world.stall(Duration::from_millis(millis)),
                Step::Run(millis) => world.run(Duration::from_millis(millis)),
                Step::Write(file, name) => world.send(write(files + file, name)),
                Step::Spoil(file) => world.send(Event::Source(Rank(files + file), Err("is empty".into()))),
                Step::LoginToken(name) => world.valid.push(token(name)),
                Step::Revoke(pick) if pick < world.valid.len() => drop(world.valid.remove(pick)),
                Step::Revoke(_) => {}
                Step::Fault(code) => world.fault = code.map(Code),
                Step::Bootstrap(edition) => world.send(World::bootstrap(edition)),
                Step::Reload => world.send(Event::Reload),
                Step::Kill(pick) => world.kill(pick),
                Step::Stop => world.send(Event::Stop),
            }
        }

        world.fault = None;
        world.valid.push(token("good"));
        world.send(write(files, "good"));
        world.run(secs(200));
        if world.exit.is_none() {
            let healed = matches!(world.verdict().1, Reason::Ok) || always && world.verdict().1 == Reason::ChecksStale;
            prop_assert!(healed, "{}", world.machine.health());
            let own = world.valid.iter().filter(|token| token.expose().starts_with("login")).count();
            prop_assert!(own <= 2, "{own} tokens of its own are left");
            world.send(Event::Stop);
            world.run(secs(5));
            prop_assert_eq!(world.exit, Some(0));
        }
    }
}

#[test]
fn an_idle_stream_is_never_ended() {
    let mut world = healthy();
    world.run(secs(3600));
    assert_eq!(
        (world.admitted.len(), world.spawned, world.verdict()),
        (1, 1, (Passing, Reason::Ok))
    );
}

#[test]
fn a_days_outage_is_a_warning_with_jittered_retries_under_the_cap() {
    let mut world = healthy();
    world.fault = Some(Code::UNAVAILABLE);
    world.run(secs(86_400));
    assert_eq!((world.exit, world.verdict()), (None, (Warning, Reason::ConsulUnreachable)));
    let gaps: Vec<f64> =
        world.admitted[10..].windows(2).map(|it| (it[1].0 - it[0].0).as_secs_f64()).collect();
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
    world.send(Event::Source(Rank(0), Err("does not exist".into())));
    world.run(secs(600));
    assert_eq!((world.admitted.len(), world.verdict()), (1, (Passing, Reason::Ok)));
}

#[test]
fn a_spoiled_source_is_a_candidate_for_two_more_minutes() {
    for (waited, verdict) in [(119, Reason::TokenFallback), (121, Reason::AclNotFound)] {
        let mut world = healthy();
        world.send(Event::Source(Rank(1), Err("is empty".into())));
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
    world.fault = Some(Code::PERMISSION_DENIED);
    world.run(secs(299));
    assert_eq!(world.verdict(), (Warning, Reason::PermissionDenied));
    world.run(secs(2));
    assert_eq!(world.verdict(), (Critical, Reason::PermissionDenied));
    world.fault = None;
    world.run(secs(31));
    assert_eq!((world.spawned, world.verdict()), (1, (Passing, Reason::Ok)));
}

#[test]
fn a_refusal_that_even_a_resumed_stream_does_not_mention_is_dropped() {
    let mut world = healthy();
    let refusal = StreamEvent::Verdict { kind: "Route".into(), error: Some("bad".into()) };
    world.send(Event::Stream(EnvoyId(1), StreamId(1), refusal));
    world.run(secs(26));
    assert_eq!((world.admitted.len(), world.verdict()), (2, (Warning, Reason::ConfigRejected)));
    world.run(secs(3600));
    assert_eq!((world.admitted.len(), world.verdict()), (2, (Passing, Reason::Ok)));
}

#[test]
fn a_pause_of_the_whole_machine_is_not_a_frozen_envoy() {
    let mut world = healthy();
    world.stall(secs(3600));
    world.run(secs(60));
    assert_eq!((world.spawned, world.verdict()), (1, (Passing, Reason::Ok)));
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
fn a_silent_nomad_is_taken_over_from_after_75_seconds_and_gets_its_service_back() {
    let mut world = healthy();
    world.nomad_answers = false;
    world.send(write(0, "b"));
    world.run(secs(74));
    assert_eq!(world.chores[0], (RegistrationOp::AskNomad, token("b")));
    assert!(world.chores[1..].iter().all(|(chore, _)| *chore == RegistrationOp::LookForReceipt));
    world.run(secs(4));
    assert_eq!(world.chores.last(), Some(&(RegistrationOp::TakeOver, token("b"))));
    assert_eq!(world.verdict(), (Warning, Reason::ChecksStale));

    world.nomad_answers = true;
    world.send(World::bootstrap(0));
    world.run(secs(1));
    assert_eq!(world.verdict(), (Passing, Reason::Ok));
    world.chores.clear();
    world.send(write(0, "a"));
    world.run(secs(600));
    assert!(world.chores.iter().all(|(chore, _)| *chore != RegistrationOp::TakeOver));
}

#[test]
fn an_expiring_certificate_is_no_evidence_during_an_outage() {
    let mut world = healthy();
    world.fault = Some(Code::UNAVAILABLE);
    world.run(secs(1));
    world.send(Event::Leaf { expiring: true });
    world.run(secs(600));
    assert_eq!((world.chores.len(), world.verdict().1), (0, Reason::ConsulUnreachable));
}

#[test]
fn logins_come_at_about_two_thirds_of_a_life_and_failures_back_off() {
    let mut world = World::new(settings(&[Login]), 1, &[], Vec::new());
    world.login_life = Some(secs(300));
    world.run(secs(36_000));
    let gaps: Vec<u64> = world.logins.windows(2).map(|it| (it[1] - it[0]).as_secs()).collect();
    assert!(
        gaps.iter().all(|gap| (180..=220).contains(gap)) && gaps.iter().any(|gap| *gap != gaps[0])
    );
    assert_eq!(world.valid.len(), 1);

    world.logins.clear();
    world.run_with(secs(900), |action| !matches!(action, Action::Consul(ConsulRequest::LogIn)));
    assert!((40..130).contains(&world.logins.len()), "{} logins", world.logins.len());
}

#[test]
fn a_login_whose_tokens_lack_rights_is_repeated_only_every_30_seconds() {
    let mut world = World::new(settings(&[Login]), 1, &[], Vec::new());
    world.fault = Some(Code::PERMISSION_DENIED);
    world.run(secs(299));
    assert_eq!((world.logins.len(), world.valid.len()), (10, 1));
}

#[test]
fn a_crash_does_not_fall_back_on_the_bootstrap_of_a_proxy_that_is_gone() {
    let mut world = healthy();
    world.send(Event::Bootstrap(Ok((sample("renamed", 0), None).into())));
    world.kill(0);
    let serving = world.machine.generations.serving.as_ref().unwrap();
    assert_eq!(serving.bootstrap.proxy.id, "renamed");
}
