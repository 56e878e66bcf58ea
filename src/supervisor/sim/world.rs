//! A small model of Envoy, Consul and Nomad around the supervisor.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::replace;
use std::time::{Duration, UNIX_EPOCH};

use serde_json::json;

use super::super::Supervisor;
use super::super::action::Action;
use super::super::event::Event;
use super::super::settings::{BootstrapKind, Reregister, Settings};
use super::rules::Record;
use crate::model::bootstrap::LoadedBootstrap;
use crate::model::bootstrap::tests::sample;
use crate::model::consul::*;
use crate::model::envoy::*;
use crate::model::grpc::{Code, StreamError};
use crate::model::health::{HealthStatus, Reason};
use crate::model::ids::{EnvoyId, Rank, StreamId};
use crate::model::notice::Notice;
use crate::model::saved::{self, SavedState};
use crate::model::source::{SourceKind, TokenSource};
use crate::model::status::RotationMode;
use crate::model::time::Moment;
use crate::model::token::Token;
use crate::model::xds::{CacheState, StreamEvent, TypeUrl};

pub const YEAR: Duration = Duration::from_secs(365 * 86_400);
pub const PROXY: &str = "_nomad-task-1-sidecar-proxy";

pub fn token(name: impl ToString) -> Token {
    Token::new(&name.to_string()).unwrap()
}

pub fn settings(sources: &[SourceKind]) -> Settings {
    Settings {
        sources: sources
            .iter()
            .map(|&kind| TokenSource { kind, name: format!("{kind:?}") })
            .collect(),
        bootstrap_kind: BootstrapKind::File,
        gateway: None,
        rotation: RotationMode::HotRestart,
        no_hot_restart: None,
        has_config_yaml: false,
        is_redirected: false,
        reregister: Reregister::Auto,
        has_http: true,
        recheck_interval: Duration::from_secs(10),
        auth_grace: Duration::from_secs(300),
        outage_grace: YEAR,
        retry_attempts: 0,
        retry_backoff: Duration::from_millis(250),
        retry_max_backoff: Duration::from_secs(15),
        hang_timeout: Duration::from_secs(600),
        restart_timeout: Duration::from_secs(120),
        drain_timeout: Duration::from_secs(900),
        shutdown_delay: Duration::ZERO,
        shutdown_timeout: Duration::from_secs(4),
        required_listeners: Vec::new(),
    }
}

/// An Envoy's stream, as the relay has it.
#[derive(Default, Clone)]
pub enum Wire {
    #[default]
    Closed,
    Waiting(StreamId),
    /// With the number of steps that it has taken: connected, answered, acknowledged.
    Open(StreamId, Option<Token>, u8),
    /// With whether Envoy has acknowledged the replay.
    Replay(StreamId, bool),
}

impl Wire {
    pub fn stream(&self) -> Option<StreamId> {
        match self {
            Self::Closed => None,
            Self::Waiting(stream) | Self::Open(stream, ..) | Self::Replay(stream, _) => {
                Some(*stream)
            }
        }
    }
}

#[derive(Default, Clone, Copy, PartialEq)]
pub enum Threads {
    #[default]
    RunningEnvoy,
    MainHeld,
    OneWorkerStuck,
    Stopped,
}

#[derive(Default)]
pub struct Process {
    pub wire: Wire,
    pub threads: Threads,
    pub parent: Option<EnvoyId>,
    pub is_configured: bool,
    pub may_take_over: bool,
    pub is_live: bool,
    /// Whether its admin port has told the keeper that it is live.
    pub was_seen_live: bool,
    /// When a child took over from it.
    pub replaced_at: Option<Moment>,
    pub has_refused: bool,
    pub has_failed_stream: bool,
    pub was_replayed: bool,
    pub was_asked_to_end: bool,
    pub is_draining: bool,
    pub last_pong: Option<Moment>,
    /// The looks in a row that have found it stopped, and whether that has ever been enough.
    pub stopped_looks: u32,
    pub has_seemed_frozen: bool,
    pub connections: usize,
    pub missed_rounds: u32,
}

/// How Consul treats streams that have a valid token.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Weather {
    #[default]
    Fair,
    Fails(Code),
    /// It answers, and then fails.
    Flaps(Code),
    Silent,
    /// It sends an update that Envoy refuses.
    BadUpdate,
    /// It leaves children short of something that their parent has.
    Partial,
}

pub struct World {
    pub supervisor: Supervisor,
    pub settings: Settings,
    pub now: Moment,
    pub valid: Vec<Token>,
    pub weather: Weather,
    pub nomad_answers: bool,
    pub login_ttl: Option<Duration>,
    pub leaf: Option<Leaf>,
    pub checks_differ: bool,
    /// The bootstrap that the command or the agent gives.
    pub edition: u8,
    /// When each stream went to Consul, and with what.
    pub connected: Vec<(Moment, Option<Token>)>,
    pub ops: Vec<(RegistrationOp, Token)>,
    pub logins: Vec<Moment>,
    pub fetches: usize,
    pub spawns: Vec<Moment>,
    pub exit: Option<u8>,
    pub processes: BTreeMap<EnvoyId, Process>,
    /// Actions that have not been carried out yet.
    pub backlog: Vec<Action>,
    /// The Envoy whose cache is kept for a replay.
    pub kept: Option<EnvoyId>,
    /// Whether the keeper has been given something that it must refuse to run with.
    pub is_misconfigured: bool,
    pub record: Record,
    /// What the token files and the bootstrap's file hold.
    files: BTreeMap<Option<Rank>, Event>,
    /// The kinds of thing that have happened.
    pub seen: BTreeSet<String>,
    /// All that a user could have noticed, in order.
    pub trace: Vec<(Moment, String)>,
    /// What the log says.
    pub log: Vec<String>,
    last_verdict: Option<(HealthStatus, Reason)>,
    streams: u64,
}

impl Process {
    pub fn main_thread_runs(&self) -> bool {
        matches!(self.threads, Threads::RunningEnvoy | Threads::OneWorkerStuck)
    }
}

/// The file that `event` is a reading of. `None` is the bootstrap's.
fn file_of(event: &Event) -> Option<(Option<Rank>, Event)> {
    match event {
        Event::SourceRead(rank, _) => Some((Some(*rank), event.clone())),
        Event::BootstrapRead(_) => Some((None, event.clone())),
        _ => None,
    }
}

impl World {
    pub fn new(settings: Settings, seed: u64, valid: &[Token], mut first: Vec<Event>) -> Self {
        let now = Moment::ZERO + YEAR;
        first.extend((settings.bootstrap_kind == BootstrapKind::File).then(|| Self::bootstrap(0)));
        let mut world = Self {
            files: first.iter().filter_map(file_of).collect(),
            supervisor: Supervisor::new(settings.clone(), now, seed, first),
            settings,
            now,
            valid: valid.to_vec(),
            weather: Weather::Fair,
            nomad_answers: true,
            login_ttl: None,
            leaf: None,
            checks_differ: false,
            edition: 0,
            connected: Vec::new(),
            ops: Vec::new(),
            logins: Vec::new(),
            fetches: 0,
            spawns: Vec::new(),
            exit: None,
            processes: BTreeMap::new(),
            backlog: Vec::new(),
            kept: None,
            is_misconfigured: false,
            record: Record::default(),
            seen: BTreeSet::new(),
            trace: Vec::new(),
            log: Vec::new(),
            last_verdict: None,
            streams: 0,
        };
        world.send(Event::Tick);
        world
    }

    pub fn bootstrap(edition: u8) -> Event {
        Event::BootstrapRead(Ok(LoadedBootstrap::new(sample(PROXY, edition), None)))
    }

    pub fn verdict(&self) -> (HealthStatus, Reason) {
        let health = self.supervisor.health();
        (health.status, health.reason)
    }

    pub fn send(&mut self, event: Event) {
        if self.exit.is_some() {
            return;
        }
        self.record.was_told_to_stop |= matches!(event, Event::Stop);
        self.files.extend(file_of(&event));
        let actions = self.supervisor.handle(self.now, event);
        self.take_all(actions);
    }

    fn take_all(&mut self, actions: Vec<Action>) {
        let kept = self.kept;
        for action in actions {
            self.check_action(&action);
            self.take(action);
        }
        let verdict = self.verdict();
        self.check_state(verdict);
        if self.last_verdict.replace(verdict) != Some(verdict) {
            self.note(format!("{:?} {:?}", verdict.1, verdict.0));
        }
        if self.kept != kept {
            self.record.on_cache_kept();
            self.send(Event::CacheChanged(CacheState { size: 1, problem: None }));
        }
    }

    /// Enters something in the trace. Its first word is its kind.
    pub fn note(&mut self, what: String) {
        self.seen.extend(what.split(' ').next().map(String::from));
        self.trace.push((self.now, what));
    }

    fn take(&mut self, action: Action) {
        match action {
            Action::Spawn(spawn) => {
                self.note(format!("Spawn {spawn:?}"));
                let (parent, last_pong) = (spawn.parent, Some(self.now));
                self.processes
                    .insert(spawn.id, Process { parent, last_pong, ..Process::default() });
                self.spawns.push(self.now);
            }
            Action::ConnectStream { stream, token, .. } => {
                self.note(format!("Connect {token:?}"));
                self.connected.push((self.now, token.clone()));
                self.on_stream(stream, |process| process.wire = Wire::Open(stream, token, 0));
            }
            Action::ReplayStream(stream) => {
                self.note("Replay".into());
                self.on_stream(stream, |it| {
                    (it.wire, it.was_replayed) = (Wire::Replay(stream, false), true);
                });
            }
            Action::EndStream(stream) => self.on_stream(stream, |it| it.wire = Wire::Closed),
            Action::KeepCache(envoy) => self.kept = Some(envoy),
            Action::AllowHandover(child) => {
                if self
                    .processes
                    .get_mut(&child)
                    .is_some_and(|it| !replace(&mut it.may_take_over, true))
                {
                    self.note(format!("Handover {child}"));
                }
            }
            Action::Envoy(id, command @ (EnvoyCommand::DrainInbound | EnvoyCommand::DrainAll)) => {
                if self.processes.get_mut(&id).is_some_and(|it| !replace(&mut it.is_draining, true))
                {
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
                let line = notice.line();
                self.log.push(format!("{:?} {}", line.level, line.message));
            }
            action => self.backlog.push(action),
        }
    }

    pub fn process_on(&self, stream: StreamId) -> Option<&Process> {
        self.processes.values().find(|process| process.wire.stream() == Some(stream))
    }

    fn on_stream(&mut self, stream: StreamId, change: impl FnOnce(&mut Process)) {
        self.processes.values_mut().find(|it| it.wire.stream() == Some(stream)).map(change);
    }

    /// A crash or an upgrade of the keeper: its streams end, and its work is lost.
    pub fn restart_keeper(&mut self) {
        if self.exit.is_some() {
            return;
        }
        self.send(Event::Tick);
        let shown = |supervisor: &Supervisor| format!("{:?}", supervisor.status(UNIX_EPOCH));
        let before = shown(&self.supervisor);
        let (supervisor, bootstraps) = saved::write(&self.supervisor).unwrap();
        let state = json!({"version": saved::VERSION, "relay": 3, "relay_name": "", "processes": [],
            "cache": [], "supervisor": supervisor});
        let state = SavedState::parse(state.to_string().as_bytes()).unwrap();
        let (settings, first) = (self.settings.clone(), self.files.values().cloned().collect());
        self.supervisor =
            Supervisor::restore(&state, bootstraps, settings, self.now, first).unwrap();
        assert_eq!(shown(&self.supervisor), before, "a restore changes nothing in /status");
        self.backlog.clear();
        self.close_wires();
        for action in self.supervisor.resume() {
            self.take(action);
        }
        self.send(Event::Tick);
    }

    fn close_wires(&mut self) {
        for process in self.processes.values_mut() {
            self.record.on_cut(&std::mem::replace(&mut process.wire, Wire::Closed));
        }
    }

    /// All that a restart of the keeper cannot avoid, without the restart.
    pub fn end_streams(&mut self) {
        if self.exit.is_some() {
            return;
        }
        self.send(Event::Tick);
        self.backlog.retain(|it| !matches!(it, Action::Envoy(_, EnvoyCommand::KillUnlessServing)));
        self.close_wires();
        self.supervisor.envoys.all_mut().for_each(|envoy| envoy.session_mut().on_lost());
        self.send(Event::Tick);
    }

    pub fn edit_bootstrap(&mut self, edition: u8) {
        self.edition = edition;
        if self.settings.bootstrap_kind == BootstrapKind::File {
            self.send(Self::bootstrap(edition));
        }
    }

    pub fn judge(&self, token: Option<&Token>) -> Result<(), StreamError> {
        let code = match (token, self.weather) {
            (Some(token), _) if !self.valid.contains(token) => Code::UNAUTHENTICATED,
            (None, _) => Code::PERMISSION_DENIED,
            (_, Weather::Fails(code)) => code,
            _ => return Ok(()),
        };
        Err(StreamError::Status(code, "no".into()))
    }

    /// The oldest Envoy for 0, the next for 1.
    pub fn pick(&self, pick: usize) -> Option<EnvoyId> {
        self.processes.keys().nth(pick % self.processes.len().max(1)).copied()
    }

    pub fn set_threads(&mut self, pick: usize, threads: Threads) {
        if let Some(id) = self.pick(pick) {
            self.processes.get_mut(&id).unwrap().threads = threads;
        }
    }

    pub fn set_connections(&mut self, pick: usize, count: usize) {
        // One that has been replaced gets no new ones.
        let process = self.pick(pick).and_then(|id| self.processes.get_mut(&id));
        if let Some(process) = process.filter(|it| it.replaced_at.is_none() || count == 0) {
            process.connections = count;
        }
    }

    pub fn kill(&mut self, pick: usize) {
        self.kill_with(pick, 137);
    }

    pub fn kill_with(&mut self, pick: usize, status: u8) {
        self.pick(pick).into_iter().for_each(|id| self.end(id, status));
    }

    /// Lets the youngest Envoy take one step, and kills it before the supervisor hears of that.
    pub fn kill_youngest_unheard(&mut self) {
        if let Some(&youngest) = self.processes.keys().last() {
            self.step_envoy(youngest);
            self.end(youngest, 137);
        }
    }

    pub fn end(&mut self, id: EnvoyId, status: u8) {
        if let Some(process) = self.processes.remove(&id) {
            self.note(format!("End {id} {status}"));
            self.backlog.retain(|action| !matches!(action, Action::Envoy(to, _) if *to == id));
            self.record.on_cut(&process.wire);
            self.record.on_exit(self.now, &process, status, self.kept == Some(id));
            let info = ExitInfo { status, message: "died".into() };
            self.send(Event::Envoy(id, EnvoyEvent::Exited(info)));
        }
    }

    /// Lets one Envoy take its next step. Tells whether it had one.
    pub fn step_envoy(&mut self, id: EnvoyId) -> bool {
        let Some(process) = self.processes.get_mut(&id).filter(|it| it.main_thread_runs()) else {
            return false;
        };
        if !process.is_live
            && process.is_configured
            && (process.parent.is_none() || process.may_take_over)
        {
            process.is_live = true;
            if let Some(parent) = process.parent.and_then(|parent| self.processes.get_mut(&parent))
            {
                parent.replaced_at = Some(self.now);
            }
            return true;
        }
        let before = process.wire.clone();
        let Some((wire, stream, event)) = self.next_on(before.clone()) else { return false };
        if let Wire::Open(_, token, _) = before {
            self.record_stream(id, token, &event);
        }
        let process = self.processes.get_mut(&id).unwrap();
        match event {
            StreamEvent::Ack(_) => (process.is_configured, process.has_refused) = (true, false),
            StreamEvent::Nack(..) => process.has_refused = true,
            StreamEvent::Closed(Some(_)) => process.has_failed_stream = true,
            _ => {}
        }
        process.wire = wire;
        self.send(Event::Stream(id, stream, event));
        true
    }

    fn record_stream(&mut self, id: EnvoyId, token: Option<Token>, event: &StreamEvent) {
        // The keeper hears of a handover a moment late, so in that moment neither stream counts.
        let process = &self.processes[&id];
        let serves =
            process.replaced_at.is_none() && (process.parent.is_none() || process.was_seen_live);
        match event {
            StreamEvent::Established => {
                self.record.on_verdict(token.as_ref(), Ok(()));
                self.record.on_fed(self.now, token);
            }
            StreamEvent::Closed(Some(error)) if serves => {
                self.record.on_verdict(token.as_ref(), Err(error));
                self.record.on_stream_failed(self.now, token.as_ref(), error.code().unwrap());
            }
            StreamEvent::Closed(Some(error)) => {
                self.record.on_failed_in_handover(error.code().unwrap());
            }
            _ => {}
        }
    }

    fn next_on(&mut self, wire: Wire) -> Option<(Wire, StreamId, StreamEvent)> {
        let listeners = TypeUrl(TypeUrl::LISTENER.into());
        let (stream, token, steps) = match wire {
            Wire::Waiting(_) | Wire::Replay(_, true) => return None,
            Wire::Replay(stream, false) => {
                return Some((Wire::Replay(stream, true), stream, StreamEvent::Ack(listeners)));
            }
            Wire::Closed => {
                self.streams += 1;
                let stream = StreamId(self.streams);
                return Some((Wire::Waiting(stream), stream, StreamEvent::Opened));
            }
            Wire::Open(stream, token, steps) => (stream, token, steps),
        };
        let event = match (self.judge(token.as_ref()), steps, self.weather) {
            (_, 0, _) => StreamEvent::Connected,
            (Err(error), ..) => {
                return Some((Wire::Closed, stream, StreamEvent::Closed(Some(error))));
            }
            (_, 1, Weather::Silent) => return None,
            (_, 1, _) => StreamEvent::Established,
            (_, _, Weather::Flaps(code)) => {
                let error = StreamError::Status(code, "no".into());
                return Some((Wire::Closed, stream, StreamEvent::Closed(Some(error))));
            }
            (_, 2 | 4, Weather::BadUpdate) => {
                return Some((
                    Wire::Open(stream, token, 3),
                    stream,
                    StreamEvent::Nack(listeners, "bad".into()),
                ));
            }
            (_, 3, Weather::BadUpdate) | (_, 4, _) => return None,
            (_, _, Weather::Partial) if steps == 3 => return None,
            (_, _, Weather::Partial) => {
                return Some((Wire::Open(stream, token, 3), stream, StreamEvent::Ack(listeners)));
            }
            _ => return Some((Wire::Open(stream, token, 4), stream, StreamEvent::Ack(listeners))),
        };
        Some((Wire::Open(stream, token, steps + 1), stream, event))
    }

    /// Does one of the things that are waiting to be done, in any order.
    pub fn work(&mut self, pick: usize, succeed: bool) {
        let pick = pick % (self.backlog.len() + self.processes.len()).max(1);
        if pick < self.backlog.len() {
            let action = self.backlog.remove(pick);
            self.carry_out(action, succeed);
        } else if let Some(id) = self.pick(pick - self.backlog.len()) {
            self.step_envoy(id);
        }
    }

    /// Moves the clock on with nothing done meanwhile, as if the whole machine had stood still.
    pub fn stall(&mut self, span: Duration) {
        self.now += span;
        self.send(Event::Tick);
    }

    /// Lets `span` pass while all that is asked for is done at once.
    pub fn run(&mut self, span: Duration) {
        self.run_with(span, |_| true);
    }

    pub fn run_with(&mut self, span: Duration, succeeds: impl Fn(&Action) -> bool) {
        let (end, mut next_pong) = (self.now + span, self.now);
        for _ in 0..2_000_000 {
            let envoys: Vec<EnvoyId> = self.processes.keys().copied().collect();
            // A blocking query is answered only now and then.
            let blocks = |action: &Action| {
                matches!(action, Action::FetchBootstrap { .. })
                    && self.settings.bootstrap_kind == BootstrapKind::Agent
                    && self.now < next_pong
            };
            if self.exit.is_some() {
                return;
            } else if let Some(index) = self.backlog.iter().position(|action| !blocks(action)) {
                let action = self.backlog.remove(index);
                let succeed = succeeds(&action);
                self.carry_out(action, succeed);
            } else if envoys.iter().any(|id| self.step_envoy(*id)) {
                continue;
            } else if self.now >= next_pong {
                next_pong = self.now + Duration::from_secs(2);
                for id in envoys {
                    if let Some(it) = self.processes.get_mut(&id).filter(|it| it.main_thread_runs())
                    {
                        (it.last_pong, it.stopped_looks) = (Some(self.now), 0);
                        self.send(Event::Envoy(id, EnvoyEvent::Pong));
                    }
                }
            } else if self.now == end {
                return;
            } else {
                self.stall(self.supervisor.deadline().map_or(end, |at| at.min(end)) - self.now);
            }
        }
        panic!("the supervisor never comes to rest");
    }
}
