//! Seeded runs of random events, with every source of a bootstrap.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::TestRunner;

use super::super::event::Event;
use super::super::settings::{BootstrapKind, Reregister};
use super::world::{Threads, Weather, World, settings, token};
use super::{secs, write};
use crate::model::grpc::Code;
use crate::model::health::Reason;
use crate::model::ids::Rank;
use crate::model::source::SourceKind::{Login, TokenFile};
use crate::model::status::RotationMode;
use crate::model::token_file::TokenFileError;

#[derive(Debug, Clone)]
enum Step {
    Work(usize, bool),
    Stall(u64),
    Run(u64),
    Write(usize, u8),
    Spoil(usize),
    Grant(u8),
    Revoke(usize),
    Weather(Weather),
    Bootstrap(u8),
    Reload,
    Kill(usize),
    /// Lets the youngest Envoy take one step, and kills it before the supervisor hears of that.
    KillUnheard,
    Hold(usize),
    Freeze(usize),
    Thaw(usize),
    Stop,
}

fn step() -> impl Strategy<Value = Step> {
    let code = || prop::sample::select(vec![3, 7, 8, 10, 14]).prop_map(Code);
    let weather = prop_oneof![
        6 => Just(Weather::Fair),
        3 => code().prop_map(Weather::Fails),
        1 => Just(Weather::Flaps(Code::UNAVAILABLE)),
        3 => prop::sample::select(vec![Weather::Silent, Weather::BadUpdate, Weather::Partial]),
    ];
    prop_oneof![
        300 => (0..8usize, prop::bool::weighted(0.85)).prop_map(|(pick, succeed)| Step::Work(pick, succeed)),
        10 => (0..20_000u64).prop_map(Step::Stall),
        10 => (0..100_000u64).prop_map(Step::Run),
        20 => (0..2usize, 0..5u8).prop_map(|(file, name)| Step::Write(file, name)),
        5 => (0..2usize).prop_map(Step::Spoil),
        10 => (0..5u8).prop_map(Step::Grant),
        6 => (0..8usize).prop_map(Step::Revoke),
        10 => weather.prop_map(Step::Weather),
        5 => (0..3u8).prop_map(Step::Bootstrap),
        8 => Just(Step::Reload),
        4 => (0..2usize).prop_map(Step::Kill),
        4 => Just(Step::KillUnheard),
        1 => (0..2usize).prop_map(Step::Hold),
        1 => (0..2usize).prop_map(Step::Freeze),
        6 => (0..2usize).prop_map(Step::Thaw),
        1 => Just(Step::Stop),
    ]
}

fn take(world: &mut World, step: Step, first_file: usize) {
    match step {
        Step::Work(pick, succeed) => world.work(pick, succeed),
        Step::Stall(millis) => world.stall(Duration::from_millis(millis)),
        Step::Run(millis) => world.run(Duration::from_millis(millis)),
        Step::Write(file, name) => world.send(write(first_file + file, name)),
        Step::Spoil(file) => {
            world.send(Event::SourceRead(Rank(first_file + file), Err(TokenFileError::Empty)));
        }
        Step::Grant(name) => world.valid.push(token(name)),
        Step::Revoke(pick) if pick < world.valid.len() => drop(world.valid.remove(pick)),
        Step::Revoke(_) => {}
        Step::Weather(weather) => world.weather = weather,
        Step::Bootstrap(edition) => {
            world.edition = edition;
            if world.supervisor.cx.settings.bootstrap_kind == BootstrapKind::File {
                world.send(World::bootstrap(edition));
            }
        }
        Step::Reload => world.send(Event::Reload),
        Step::Kill(pick) => world.kill(pick),
        Step::KillUnheard => {
            if let Some(&youngest) = world.processes.keys().last() {
                world.step_envoy(youngest);
                world.end(youngest, 137);
            }
        }
        Step::Hold(pick) => world.set_threads(pick, Threads::MainHeld),
        Step::Freeze(pick) => world.set_threads(pick, Threads::Stopped),
        Step::Thaw(pick) => world.set_threads(pick, Threads::Running),
        Step::Stop => world.send(Event::Stop),
    }
}

/// The rules are in `rules.rs`: they are checked after every event.
#[test]
fn the_rules_hold_through_random_events_and_calm_brings_health_back() {
    let kinds = prop::sample::select(vec![
        BootstrapKind::File,
        BootstrapKind::Command,
        BootstrapKind::Agent,
    ]);
    let cases = (prop::collection::vec(step(), 0..400), kinds, any::<(u64, bool, bool, bool)>());
    let visited = RefCell::new(BTreeSet::new());
    let run =
        |(steps, kind, (seed, login, in_place, always)): (Vec<Step>, _, (_, bool, bool, bool))| {
            let mut settings = settings(&[Login, TokenFile, TokenFile][usize::from(!login)..]);
            settings.bootstrap_kind = kind;
            settings.rotation =
                if in_place { RotationMode::InPlace } else { RotationMode::HotRestart };
            settings.reregister = if always { Reregister::Always } else { Reregister::Auto };
            let first_file = usize::from(login);
            let mut world =
                World::new(settings, seed, &[token(0), token(1)], vec![write(first_file, 0)]);
            world.login_ttl = Some(secs(60));
            steps.into_iter().for_each(|step| take(&mut world, step, first_file));

            world.weather = Weather::Fair;
            world.processes.values_mut().for_each(|process| process.threads = Threads::Running);
            world.valid.push(token("good"));
            world.send(write(first_file, "good"));
            world.run(secs(200));
            if world.exit.is_none() {
                let reason = world.verdict().1;
                let is_healed = reason == Reason::Ok || always && reason == Reason::ChecksStale;
                prop_assert!(is_healed, "{}", world.supervisor.health());
                prop_assert!(
                    world.processes.values().any(|it| it.is_live && !it.is_replaced),
                    "nothing listens"
                );
                let own =
                    world.valid.iter().filter(|token| token.expose().starts_with("login")).count();
                prop_assert!(own <= 2, "{own} tokens of its own are left");
                world.send(Event::Stop);
                world.run(secs(5));
                prop_assert_eq!(world.exit, Some(0));
            }
            visited.borrow_mut().append(&mut world.visited);
            Ok(())
        };
    if let Err(failure) = TestRunner::new(crate::model::seeded(300)).run(&cases, run) {
        panic!("{failure}");
    }
    let states = "Idle Validating Starting TakingOver Detaching Draining Failed Searching Steady Probing \
                  Switching Original Keeper Due Requested NACK";
    for state in states.split(' ').chain(["displaced parent", "stream fails late"]) {
        assert!(visited.borrow().contains(state), "no run got to {state}");
    }
}
