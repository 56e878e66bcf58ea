//! The world around the supervisor. The world sends it events, and takes in its actions.

use std::collections::BTreeMap;
use std::mem::replace;

use super::consul::Consul;
use super::fixtures::{YEAR, bootstrap, secs, settings, write};
use super::process::{Process, Stage, Stream};
use super::record::Record;
use crate::bootstrap::{BootstrapError, LoadedBootstrap};
use crate::envoy::{ChainFault, EnvoyCommand, EnvoyEvent, ExitInfo, RestartError};
use crate::health::{HealthStatus, Reason};
use crate::ids::{EnvoyId, Rank, StreamId};
use crate::notice::{LogLine, Notice};
use crate::source::SourceKind::{Environment, TokenFile};
use crate::supervisor::Supervisor;
use crate::supervisor::action::Action;
use crate::supervisor::event::Event;
use crate::supervisor::settings::{BootstrapKind, Settings};
use crate::time::Moment;
use crate::xds::CacheState;

/// Tells whether an action is of some kind.
pub type Kind = fn(&Action) -> bool;
pub const NOTHING: Kind = |_| false;
/// The moment at which every simulation begins.
pub fn start() -> Moment {
    Moment::ZERO + YEAR
}

pub struct World {
    pub supervisor: Supervisor,
    pub settings: Settings,
    pub now: Moment,
    pub consul: Consul,
    pub processes: BTreeMap<EnvoyId, Process>,
    /// What the bootstrap's command or the agent gives.
    pub bootstrap: Result<LoadedBootstrap, BootstrapError>,
    /// What the checks before a hot restart find.
    pub validation: Result<(), RestartError>,
    /// The listeners that every Envoy has open. All clients are on the first.
    pub listeners: Vec<String>,
    /// When the leaf certificate that every Envoy has expires.
    pub leaf_expires: Option<Moment>,
    pub chain_fault: Option<ChainFault>,
    /// The actions that fail while the clock runs.
    pub fails: Kind,
    /// The actions that stay in the backlog while the clock runs.
    pub holds: Kind,
    /// The actions that have not been carried out yet.
    pub backlog: Vec<Action>,
    /// The Envoy whose cache is kept for a replay.
    pub kept: Option<EnvoyId>,
    /// The latest reading of each token file, and under `None` that of the bootstrap's file.
    pub files: BTreeMap<Option<Rank>, Event>,
    pub streams_opened: u64,
    pub exit: Option<u8>,
    pub record: Record,
    /// Every action of the supervisor, with its time.
    pub actions: Vec<(Moment, Action)>,
    /// All that a user could have noticed, in order. The first word of an entry is its kind.
    pub trace: Vec<(Moment, String)>,
    pub log: Vec<LogLine>,
    last_verdict: Option<(HealthStatus, Reason)>,
}

/// The key in [`World::files`] of the file that `event` is a reading of, and that reading.
fn file_of(event: &Event) -> Option<(Option<Rank>, Event)> {
    match event {
        Event::SourceRead(rank, _) => Some((Some(*rank), event.clone())),
        Event::BootstrapRead(_) => Some((None, event.clone())),
        _ => None,
    }
}

impl World {
    /// Starts a keeper. `first` is what its sources hold, and may replace the stock bootstrap.
    pub fn new(settings: Settings, seed: u64, valid: &[&str], mut first: Vec<Event>) -> Self {
        let (now, stock) = (start(), bootstrap(0));
        let has_own = first.iter().any(|event| matches!(event, Event::BootstrapRead(_)));
        if settings.bootstrap_kind == BootstrapKind::File && !has_own {
            first.push(Event::BootstrapRead(Ok(stock.clone())));
        }
        let mut world = Self {
            files: first.iter().filter_map(file_of).collect(),
            supervisor: Supervisor::new(settings.clone(), now, seed, first),
            settings,
            now,
            consul: Consul::new(valid),
            processes: BTreeMap::new(),
            bootstrap: Ok(stock),
            validation: Ok(()),
            listeners: vec!["public_listener:0.0.0.0:21000".into()],
            leaf_expires: None,
            chain_fault: None,
            fails: NOTHING,
            holds: NOTHING,
            backlog: Vec::new(),
            kept: None,
            streams_opened: 0,
            exit: None,
            record: Record::default(),
            actions: Vec::new(),
            trace: Vec::new(),
            log: Vec::new(),
            last_verdict: None,
        };
        world.send(Event::Tick);
        world
    }

    /// A keeper that has only just started. Its token file holds `a`, and its environment `env`.
    /// Consul knows those two tokens, and also `b` and `c`.
    pub fn starting(edit: fn(&mut Settings)) -> Self {
        let mut settings = settings(&[TokenFile, Environment]);
        edit(&mut settings);
        Self::new(settings, 1, &["a", "b", "c", "env"], vec![write(0, "a"), write(1, "env")])
    }

    /// The keeper of [`Self::starting`], 3 s later.
    pub fn healthy_with(edit: fn(&mut Settings)) -> Self {
        let mut world = Self::starting(edit);
        world.run(secs(3));
        world.expect_ok();
        world
    }

    pub fn healthy() -> Self {
        Self::healthy_with(|_| {})
    }

    pub fn send(&mut self, event: Event) {
        if self.exit.is_some() {
            return;
        }
        self.record.was_told_to_stop |= matches!(event, Event::Stop);
        self.files.extend(file_of(&event));
        self.processes.values_mut().for_each(|process| process.is_pausing = false);
        let kept = self.kept;
        for action in self.supervisor.handle(self.now, event) {
            self.check_action(&action);
            self.take(action);
        }
        let (status, reason) = self.verdict();
        self.check_state(status, reason);
        if self.last_verdict.replace((status, reason)) != Some((status, reason)) {
            self.note(format!("{reason:?} {status:?}"));
        }
        if self.kept != kept {
            self.record.on_cache_kept();
            self.send(Event::CacheChanged(CacheState { size: 1, problem: None }));
        }
        let is_spawn =
            |action: &Action| matches!(action, Action::Spawn(_)) && !(self.holds)(action);
        if let Some(index) = self.backlog.iter().position(is_spawn) {
            let spawn = self.backlog.remove(index);
            self.carry_out(spawn, true);
        }
    }

    /// Adds an entry to the trace.
    pub fn note(&mut self, what: String) {
        self.trace.push((self.now, what));
    }

    /// Does what takes no time, and puts the other actions in the backlog.
    pub fn take(&mut self, action: Action) {
        self.actions.push((self.now, action.clone()));
        match action {
            Action::Spawn(ref spawn) => {
                self.note(format!("Spawn {spawn:?}"));
                self.processes
                    .insert(spawn.id, Process { parent: spawn.parent, ..Process::default() });
                self.backlog.push(action);
            }
            Action::ConnectStream { stream, token, .. } => {
                self.note(format!("Connect {token:?}"));
                self.record.has_sent_token |= token.is_some();
                self.set_stream(stream, Stream::Open(stream, token, Stage::Connecting));
            }
            Action::ReplayStream(id) => {
                self.note("Replay".into());
                self.set_stream(id, Stream::Replay { id, is_acknowledged: false });
            }
            Action::EndStream(stream) => self.set_stream(stream, Stream::Closed),
            Action::KeepCache(envoy) => self.kept = Some(envoy),
            Action::AllowHandover(child) => {
                let process = self.processes.get_mut(&child);
                if process.is_some_and(|process| !replace(&mut process.may_take_over, true)) {
                    self.note(format!("Handover {child}"));
                }
            }
            Action::Envoy(id, command @ (EnvoyCommand::DrainInbound | EnvoyCommand::DrainAll)) => {
                let process = self.processes.get_mut(&id);
                if process.is_some_and(|process| !replace(&mut process.is_draining, true)) {
                    self.note(format!("{command:?} {id}"));
                }
            }
            Action::Exit(status, cleanup) => {
                self.note(format!("Exit {status} {cleanup:?}"));
                self.exit = Some(status);
            }
            Action::Cancel(run) => self.backlog.retain(|action| action.run() != Some(run)),
            Action::Report(notice) => {
                if let Notice::ChildDiedAfterHandover(_) = notice {
                    self.note("ChildDiedAfterHandover".into());
                }
                self.log.push(notice.line());
            }
            action => self.backlog.push(action),
        }
    }

    fn set_stream(&mut self, id: StreamId, stream: Stream) {
        let process = self.processes.values_mut().find(|process| process.stream.id() == Some(id));
        if let Some(process) = process {
            process.was_replayed |= matches!(stream, Stream::Replay { .. });
            self.record.on_cut(&process.stream);
            process.is_pausing =
                matches!((&process.stream, &stream), (Stream::Waiting(_), Stream::Closed));
            process.stream = stream;
        }
    }

    /// Changes the bootstrap at its source.
    pub fn set_bootstrap(&mut self, bootstrap: Result<LoadedBootstrap, BootstrapError>) {
        self.bootstrap = bootstrap.clone();
        if self.settings.bootstrap_kind == BootstrapKind::File {
            self.send(Event::BootstrapRead(bootstrap));
        }
    }

    /// The process of the Envoy with this number. The first that the keeper starts has number 1.
    #[track_caller]
    pub fn envoy(&mut self, number: u64) -> &mut Process {
        self.processes.get_mut(&EnvoyId(number)).expect("that Envoy runs")
    }

    /// Ends an Envoy with this exit status, if it runs.
    pub fn end(&mut self, id: EnvoyId, status: u8) {
        if let Some(process) = self.processes.remove(&id) {
            self.note(format!("End {id} {status}"));
            self.backlog.retain(|action| !matches!(action, Action::Envoy(to, _) if *to == id));
            self.record.on_cut(&process.stream);
            self.record.on_exit(self.now, &process, status, self.kept == Some(id));
            let info = ExitInfo { status, message: "died".into() };
            self.send(Event::Envoy(id, EnvoyEvent::Exited(info)));
        }
    }

    /// Sends SIGKILL to the Envoy with this number.
    #[track_caller]
    pub fn kill(&mut self, number: u64) {
        self.envoy(number);
        self.end(EnvoyId(number), 137);
    }
}
