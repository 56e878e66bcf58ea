//! A small model of Envoy, Consul and Nomad around the supervisor.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::super::Supervisor;
use super::super::action::Action;
use super::super::event::Event;
use super::super::settings::{BootstrapKind, Reregister, Settings};
use crate::model::bootstrap::LoadedBootstrap;
use crate::model::bootstrap::tests::sample;
use crate::model::consul::*;
use crate::model::envoy::*;
use crate::model::grpc::{Code, StreamError};
use crate::model::health::{HealthStatus, Reason};
use crate::model::ids::{EnvoyId, StreamId};
use crate::model::source::{SourceKind, TokenSource};
use crate::model::status::RotationMode;
use crate::model::token::Token;
use crate::model::xds::{StreamEvent, TypeUrl};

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
}

#[derive(Default, Clone, Copy, PartialEq)]
pub enum Threads {
    #[default]
    Running,
    MainHeld,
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
    /// A child has taken over from it.
    pub is_replaced: bool,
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
    pub now: Instant,
    pub valid: Vec<Token>,
    pub weather: Weather,
    pub nomad_answers: bool,
    pub login_ttl: Option<Duration>,
    pub leaf: Option<Leaf>,
    pub checks_differ: bool,
    /// The bootstrap that the command or the agent gives.
    pub edition: u8,
    /// When each stream went to Consul, and with what.
    pub connected: Vec<(Instant, Option<Token>)>,
    pub ops: Vec<(RegistrationOp, Token)>,
    pub logins: Vec<Instant>,
    pub fetches: usize,
    pub spawns: Vec<Instant>,
    pub exit: Option<u8>,
    pub processes: BTreeMap<EnvoyId, Process>,
    /// Actions that have not been carried out yet.
    pub backlog: Vec<Action>,
    pub is_stopping: bool,
    /// The serving Envoy's stream got code 16, and none has been answered since.
    pub not_found: bool,
    /// Something has happened that may be taken for a dead registration.
    pub gave_evidence: bool,
    /// The states that the supervisor has been in.
    pub visited: BTreeSet<&'static str>,
    streams: u64,
}

impl World {
    pub fn new(settings: Settings, seed: u64, valid: &[Token], mut first: Vec<Event>) -> Self {
        let now = Instant::now();
        first.extend((settings.bootstrap_kind == BootstrapKind::File).then(|| Self::bootstrap(0)));
        let mut world = Self {
            supervisor: Supervisor::new(settings, now, seed, first),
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
            is_stopping: false,
            not_found: false,
            gave_evidence: false,
            visited: BTreeSet::new(),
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
        self.is_stopping |= matches!(event, Event::Stop);
        for action in self.supervisor.handle(self.now, event) {
            self.check_action(&action);
            self.take(action);
        }
        self.check_state();
    }

    fn take(&mut self, action: Action) {
        match action {
            Action::Spawn(spawn) => {
                self.processes
                    .insert(spawn.id, Process { parent: spawn.parent, ..Process::default() });
                self.spawns.push(self.now);
            }
            Action::ConnectStream { stream, token, .. } => {
                self.connected.push((self.now, token.clone()));
                *self.wire(stream).expect("only a waiting stream is connected") =
                    Wire::Open(stream, token, 0);
            }
            Action::EndStream(stream) => {
                self.wire(stream).into_iter().for_each(|wire| *wire = Wire::Closed);
            }
            Action::AllowHandover(child) => {
                self.processes.entry(child).and_modify(|child| child.may_take_over = true);
            }
            Action::Exit(status, _) => self.exit = Some(status),
            Action::Report(_) | Action::Cancel(_) => {}
            action => self.backlog.push(action),
        }
    }

    fn wire(&mut self, stream: StreamId) -> Option<&mut Wire> {
        let mut wires = self.processes.values_mut().map(|process| &mut process.wire);
        wires.find(|wire| matches!(wire, Wire::Waiting(id) | Wire::Open(id, ..) if *id == stream))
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

    pub fn kill(&mut self, pick: usize) {
        self.pick(pick).into_iter().for_each(|id| self.end(id, 137));
    }

    pub fn end(&mut self, id: EnvoyId, status: u8) {
        if self.processes.remove(&id).is_some() {
            self.send(Event::Envoy(
                id,
                EnvoyEvent::Exited(ExitInfo { status, message: "died".into() }),
            ));
        }
    }

    /// Lets one Envoy take its next step. Tells whether it had one.
    pub fn step_envoy(&mut self, id: EnvoyId) -> bool {
        let Some(process) = self.processes.get_mut(&id).filter(|it| it.threads == Threads::Running)
        else {
            return false;
        };
        if !process.is_live
            && process.is_configured
            && (process.parent.is_none() || process.may_take_over)
        {
            process.is_live = true;
            if let Some(parent) = process.parent {
                self.processes.entry(parent).and_modify(|parent| parent.is_replaced = true);
            }
            return true;
        }
        let wire = process.wire.clone();
        let Some((wire, stream, event)) = self.next_on(wire) else { return false };
        let is_serving = self.supervisor.envoys.serving().is_some_and(|envoy| envoy.id() == id);
        match &event {
            StreamEvent::Closed(Some(error)) if is_serving => {
                let is_excused = self.supervisor.xds.is_denied();
                self.not_found |= !is_excused && error.code() == Some(Code::UNAUTHENTICATED);
                self.gave_evidence |= error.code() == Some(Code::ABORTED);
            }
            StreamEvent::Established => self.not_found = false,
            _ => {}
        }
        let process = self.processes.get_mut(&id).unwrap();
        process.is_configured |= matches!(event, StreamEvent::Ack(_));
        process.wire = wire;
        self.send(Event::Stream(id, stream, event));
        true
    }

    fn next_on(&mut self, wire: Wire) -> Option<(Wire, StreamId, StreamEvent)> {
        let (stream, token, steps) = match wire {
            Wire::Waiting(_) => return None,
            Wire::Closed => {
                self.streams += 1;
                let stream = StreamId(self.streams);
                return Some((Wire::Waiting(stream), stream, StreamEvent::Opened));
            }
            Wire::Open(stream, token, steps) => (stream, token, steps),
        };
        let listeners = TypeUrl(TypeUrl::LISTENER.into());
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
                    && self.supervisor.cx.settings.bootstrap_kind == BootstrapKind::Agent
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
                    if self.processes.get(&id).is_some_and(|it| it.threads == Threads::Running) {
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
