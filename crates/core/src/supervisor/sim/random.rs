//! Seeded runs of random events. `SIM_SEEDS=17..18` chooses the seeds.

use std::collections::BTreeSet;
use std::ops::Range;
use std::panic::catch_unwind;

use fastrand::Rng;

use super::consul::Xds;
use super::fixtures::{bootstrap, millis, secs, settings, write};
use super::process::Threads;
use super::world::World;
use crate::grpc::Code;
use crate::health::Reason;
use crate::ids::{EnvoyId, Rank};
use crate::source::SourceKind::{Login, TokenFile};
use crate::source::TokenFileError;
use crate::supervisor::event::Event;
use crate::supervisor::settings::{BootstrapKind, Reregister, Rotation};

fn seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(given) = std::env::var("SIM_SEEDS") else { return usual };
    let (first, end) = given.split_once("..").unwrap();
    first.parse().unwrap()..end.parse().unwrap()
}

/// One run: a world, and the chance that decides what happens to it.
struct Run {
    world: World,
    random: Rng,
    /// The rank of the first token file.
    first_file: usize,
}

impl Run {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let first_file = usize::from(random.u8(..3) == 0);
        let mut settings = settings(&[Login, TokenFile, TokenFile][1 - first_file..]);
        let kinds = [BootstrapKind::File, BootstrapKind::Command, BootstrapKind::Agent];
        settings.bootstrap_kind = random.choice(kinds).unwrap();
        let modes = [Reregister::Auto, Reregister::Auto, Reregister::Always, Reregister::Never];
        settings.reregister = random.choice(modes).unwrap();
        settings.rotation =
            random.choice([Rotation::Auto, Rotation::HotRestart, Rotation::InPlace]).unwrap();
        (settings.auth_grace, settings.outage_grace) = (secs(20), secs(30));
        settings.drain_timeout = secs(40);
        let first = vec![write(first_file, "0")];
        let mut world = World::new(settings, seed, &["0", "1"], first);
        world.consul.login_ttl = Some(secs(60));
        Self { world, random, first_file }
    }

    /// `restart` stands for a crash or an upgrade of the keeper.
    fn step(&mut self, restart: fn(&mut World)) {
        let Self { world, random, first_file } = self;
        let (pick, file) = (random.usize(..8), *first_file + random.usize(..2));
        let envoy = pick_envoy(world, pick);
        match random.u32(..430) {
            0..300 => work(world, pick, random.u8(..100) < 85),
            300..308 => world.stall(millis(random.u64(..20_000))),
            308..312 => world.run(millis(random.u64(..60_000))),
            312..324 => world.run(millis(random.u64(..2_000))),
            324..344 => world.send(write(file, &random.u8(..5).to_string())),
            344..348 => world.send(Event::SourceRead(Rank(file), Err(TokenFileError::Empty))),
            348..358 => world.consul.create(&random.u8(..5).to_string()),
            358..364 if pick < world.consul.valid.len() => drop(world.consul.valid.remove(pick)),
            364..374 => world.consul.xds = xds(random),
            374..379 => world.set_bootstrap(Ok(bootstrap(random.u8(..3)))),
            379..387 => world.send(Event::Reload),
            387..392 => world.end(envoy, random.choice([137, 139]).unwrap()),
            392..396 => kill_youngest_unheard(world),
            396 => set_threads(world, envoy, Threads::MainThreadBusy),
            397 => set_threads(world, envoy, Threads::Stopped),
            398 => set_threads(world, envoy, Threads::OneWorkerStuck),
            399 => set_threads(world, envoy, Threads::Saturated),
            400..405 => set_threads(world, envoy, Threads::Running),
            405..413 => set_connections(world, envoy, random.usize(..2)),
            413..429 => restart(world),
            429 if pick < 2 => world.send(Event::Stop),
            _ => {}
        }
    }

    /// Ends all faults. Health must then come back, and a stop must be obeyed.
    fn finish(&mut self) {
        let world = &mut self.world;
        world.consul.xds = Xds::Works;
        for process in world.processes.values_mut() {
            (process.threads, process.connections) = (Threads::Running, 0);
        }
        world.consul.create("good");
        world.send(write(self.first_file, "good"));
        world.run(secs(130));
        // The rules have judged any exit so far.
        if world.exit.is_some() {
            return;
        }
        assert!(!world.record.was_told_to_stop, "a stop is never lost");
        let (reason, always) = (world.verdict().1, world.settings.reregister == Reregister::Always);
        assert!(
            reason == Reason::Ok || always && reason == Reason::ChecksStale,
            "calm heals {reason:?}"
        );
        let serving =
            world.processes.values().filter(|envoy| envoy.is_live && envoy.replaced_at.is_none());
        assert_eq!((serving.count(), world.processes.len()), (1, 1), "one Envoy is left");
        let own = world.consul.valid.iter().filter(|token| token.expose().starts_with("login"));
        assert!(own.count() <= 2, "its own tokens do not pile up");
        world.send(Event::Stop);
        world.run(secs(5));
        assert_eq!(world.exit, Some(0));
    }

    fn play(seed: u64, restart: fn(&mut World)) -> World {
        let mut run = Self::new(seed);
        for _ in 0..run.random.u32(..500) {
            run.step(restart);
        }
        run.finish();
        run.world
    }
}

/// Picks one of the Envoys that run. If none does, the ID belongs to no Envoy.
fn pick_envoy(world: &World, pick: usize) -> EnvoyId {
    let ids = world.envoy_ids();
    ids.get(pick % ids.len().max(1)).copied().unwrap_or(EnvoyId(0))
}

/// Carries out any one action of the backlog, or lets one Envoy take a step.
fn work(world: &mut World, pick: usize, succeeds: bool) {
    let pick = pick % (world.backlog.len() + world.processes.len()).max(1);
    if pick < world.backlog.len() {
        let action = world.backlog.remove(pick);
        world.carry_out(action, succeeds);
    } else {
        world.step_envoy(pick_envoy(world, pick - world.backlog.len()));
    }
}

/// Lets the youngest Envoy take one step, and kills it before the supervisor hears of that step.
fn kill_youngest_unheard(world: &mut World) {
    if let Some(youngest) = world.envoy_ids().pop() {
        world.step_envoy(youngest);
        world.end(youngest, 137);
    }
}

fn set_threads(world: &mut World, envoy: EnvoyId, threads: Threads) {
    if let Some(process) = world.processes.get_mut(&envoy) {
        process.threads = threads;
    }
}

fn set_connections(world: &mut World, envoy: EnvoyId, count: usize) {
    // An Envoy that has been replaced gets no new connection.
    let process = world.processes.get_mut(&envoy);
    if let Some(process) = process.filter(|process| process.replaced_at.is_none() || count == 0) {
        process.connections = count;
    }
}

fn xds(random: &mut Rng) -> Xds {
    match random.u8(..14) {
        0..6 => Xds::Works,
        6..10 => Xds::Fails(Code(random.choice([3, 7, 8, 10, 14]).unwrap())),
        10 => Xds::Flaps(Code::UNAVAILABLE),
        11 => Xds::Silent,
        12 => Xds::BadUpdate,
        _ => Xds::Partial,
    }
}

/// Runs `check` for every seed, and names each that fails.
fn for_each<T>(seeds: Range<u64>, check: fn(u64) -> T) -> Vec<T> {
    let results: Vec<_> =
        seeds.map(|seed| catch_unwind(|| check(seed)).map_err(|panic| (seed, panic))).collect();
    let failures: Vec<String> = (results.iter().filter_map(|result| result.as_ref().err()))
        .map(|(seed, panic)| {
            let message = panic.downcast_ref::<String>().map(String::as_str);
            format!(
                "seed {seed}: {}",
                message.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default()
            )
        })
        .collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    results.into_iter().flatten().collect()
}

/// The rules are in `rules.rs`, and are checked after every event.
#[test]
fn the_rules_hold_through_random_events_and_calm_brings_health_back() {
    let traces = for_each(seeds(0..200), |seed| Run::play(seed, World::restart_keeper).trace);
    let entries = traces.iter().flatten();
    let seen: BTreeSet<&str> = entries.filter_map(|(_, entry)| entry.split(' ').next()).collect();
    let wanted = "Replay Handover TakeOver RequestResync LogOut ConfigRejected WorkerStuck \
                  EnvoyDown AclNotFound TokenFallback RestartPending ChildDiedAfterHandover";
    for what in wanted.split(' ').filter(|_| std::env::var("SIM_SEEDS").is_err()) {
        assert!(seen.contains(what), "no run got to {what}");
    }
}

#[test]
fn a_restore_at_any_step_changes_neither_health_nor_what_is_done_next() {
    for_each(seeds(1000..1060), |seed| {
        let [restored, undisturbed] =
            [World::restart_keeper, World::end_streams].map(|restart| Run::play(seed, restart));
        let differs =
            restored.trace.iter().zip(&undisturbed.trace).find(|(one, other)| one != other);
        assert_eq!((differs, restored.trace.len()), (None, undisturbed.trace.len()));
        let log = |world: World| {
            Vec::from_iter(world.log.into_iter().map(|line| (line.level, line.message)))
        };
        assert!(log(restored) == log(undisturbed), "the logs differ");
    });
}
