//! A small model of Envoy and Consul around the machine, on a virtual clock. It checks the
//! machine's rules at every step.

use std::collections::BTreeMap;

use std::time::{Duration, Instant};

use super::super::Supervisor;
use super::super::protocol::*;
use super::super::settings::*;
use crate::model::bootstrap::tests::sample;
use crate::model::health::{Reason, Status};
use crate::model::token::Token;
use crate::xds::{Code, StreamError};

pub const YEAR: Duration = Duration::from_secs(365 * 86_400);
pub const PROXY: &str = "_nomad-task-1-sidecar-proxy";

pub fn token(name: impl ToString) -> Token {
    Token::new(&name.to_string()).unwrap()
}

pub fn settings(sources: &[SourceKind]) -> Settings {
    Settings {
        sources: sources.iter().map(|&kind| Source { kind, name: format!("{kind:?}") }).collect(),
        supplier: Supplier::File,
        rotation: Rotation::HotRestart,
        no_hot_restart: None,
        reregister: Reregister::Auto,
        has_http: true,
        recheck_interval: Duration::from_secs(10),
        auth_grace: Duration::from_secs(300),
        outage_grace: YEAR,
        retry_attempts: 0,
        retry_backoff: Duration::from_millis(250),
        retry_max_backoff: Duration::from_secs(15),
        drain_timeout: Duration::from_secs(900),
        shutdown_delay: Duration::ZERO,
        shutdown_timeout: Duration::from_secs(4),
        required_listeners: Vec::new(),
    }
}

#[derive(Default)]
enum Wire {
    #[default]
    Closed,
    Waiting(StreamId),
    Open(StreamId, Option<Token>, bool),
}

#[derive(Default)]
struct Process {
    live: bool,
    wire: Wire,
}

pub struct World {
    pub machine: Supervisor,
    pub now: Instant,
    pub valid: Vec<Token>,
    /// How Consul ends every stream, whatever its token.
    pub fault: Option<Code>,
    pub nomad_answers: bool,
    pub login_life: Option<Duration>,
    /// When each stream went to Consul, and with what.
    pub admitted: Vec<(Instant, Option<Token>)>,
    pub chores: Vec<(RegistrationOp, Token)>,
    pub logins: Vec<Instant>,
    pub spawned: usize,
    pub exit: Option<u8>,
    processes: BTreeMap<EnvoyId, Process>,
    /// Actions that have not been carried out yet.
    backlog: Vec<Action>,
    streams: u64,
    stopping: bool,
    /// The serving Envoy's stream got code 16, and none has been answered since.
    not_found: bool,
}

impl World {
    pub fn new(settings: Settings, seed: u64, valid: &[Token], mut first: Vec<Event>) -> Self {
        let now = Instant::now();
        first.push(Self::bootstrap(0));
        let mut world = Self {
            machine: Supervisor::new(settings, now, seed, first),
            now,
            valid: valid.to_vec(),
            fault: None,
            nomad_answers: true,
            login_life: None,
            admitted: Vec::new(),
            chores: Vec::new(),
            logins: Vec::new(),
            spawned: 0,
            exit: None,
            processes: BTreeMap::new(),
            backlog: Vec::new(),
            streams: 0,
            stopping: false,
            not_found: false,
        };
        world.send(Event::Tick);
        world
    }

    pub fn bootstrap(edition: u8) -> Event {
        Event::Bootstrap(Ok((sample(PROXY, edition), None).into()))
    }

    pub fn verdict(&self) -> (Status, Reason) {
        let health = self.machine.health();
        (health.status, health.reason)
    }

    pub fn send(&mut self, event: Event) {
        if self.exit.is_some() {
            return;
        }
        self.stopping |= matches!(event, Event::Stop);
        for action in self.machine.handle(self.now, event) {
            self.take(action);
        }
        self.check();
    }

    fn take(&mut self, action: Action) {
        match action {
            Action::Spawn(Spawn { id, parent, .. }) => {
                assert!(!self.stopping, "no Envoy starts while stopping");
                assert!(self.processes.len() <= 1, "one restart at a time");
                assert!(self.processes.values().all(|process| process.live));
                assert!(parent.is_none_or(|parent| self.processes.contains_key(&parent)));
                self.processes.insert(id, Process::default());
                self.spawned += 1;
            }
            Action::Admit { stream, token, .. } => {
                let had_token = self.admitted.last().is_some_and(|(_, last)| last.is_some());
                assert!(token.is_some() || !had_token, "never from a token to none");
                self.admitted.push((self.now, token.clone()));
                let mut wires = self.processes.values_mut().map(|process| &mut process.wire);
                let waiting = wires.find(|wire| matches!(wire, Wire::Waiting(id) if *id == stream));
                *waiting.expect("only a waiting stream is admitted") =
                    Wire::Open(stream, token, false);
            }
            Action::EndStream(stream) => {
                for process in self.processes.values_mut() {
                    if matches!(process.wire, Wire::Waiting(id) | Wire::Open(id, ..) if id == stream)
                    {
                        process.wire = Wire::Closed;
                    }
                }
            }
            Action::Consul(ConsulRequest::LogOut(ref token)) => {
                assert!(token.expose().starts_with("login"), "only its own tokens are logged out");
                let uses = |it: &Process| matches!(&it.wire, Wire::Open(_, Some(used), _) if used == token);
                assert!(
                    !self.processes.values().any(uses),
                    "no token is logged out under a stream"
                );
                self.backlog.push(action);
            }
            Action::Consul(ConsulRequest::Register { chore, ref token, .. }) => {
                assert!(!self.stopping, "nothing is registered while stopping");
                self.chores.push((chore, token.clone()));
                self.backlog.push(action);
            }
            Action::Exit(status, _) => {
                assert!(self.processes.is_empty(), "no Envoy is left behind");
                self.exit = Some(status);
            }
            Action::Note(..) | Action::Count(_) => {}
            action => self.backlog.push(action),
        }
    }

    fn check(&self) {
        assert!(
            self.machine.deadline().is_none_or(|deadline| deadline > self.now),
            "it never spins"
        );
        let (status, reason) = self.verdict();
        let serves = self.processes.values().any(|process| process.live);
        if self.stopping || self.not_found || !serves {
            assert_eq!(status, Status::Critical, "no false green");
        }
        assert_eq!(status == Status::Passing, reason == Reason::Ok);
        assert!(serves || self.machine.readiness().status == Status::Critical);
    }

    fn judge(&self, token: Option<&Token>) -> Result<(), StreamError> {
        let code = match token {
            Some(token) if !self.valid.contains(token) => Some(Code::UNAUTHENTICATED),
            Some(_) => self.fault,
            None => Some(Code::PERMISSION_DENIED),
        };
        code.map_or(Ok(()), |code| Err(StreamError { code: Some(code), words: "no".into() }))
    }

    pub fn kill(&mut self, pick: usize) {
        if let Some(&id) = self.processes.keys().nth(pick % self.processes.len().max(1)) {
            self.exit(id);
        }
    }

    fn exit(&mut self, id: EnvoyId) {
        if self.processes.remove(&id).is_some() {
            self.send(Event::Envoy(
                id,
                EnvoyEvent::Exited(ExitInfo { status: 137, words: "died".into() }),
            ));
        }
    }

    /// Lets one Envoy take its next step. Tells whether it had one.
    fn step_envoy(&mut self, id: EnvoyId) -> bool {
        let Some(process) = self.processes.get(&id) else { return false };
        let serving = self.machine.generations.is_serving(id);
        let (wire, event) = match &process.wire {
            Wire::Waiting(_) => return false,
            Wire::Closed => {
                self.streams += 1;
                let stream = StreamId(self.streams);
                (Wire::Waiting(stream), Event::Stream(id, stream, StreamEvent::Opened))
            }
            Wire::Open(stream, token, answered) => match self.judge(token.as_ref()) {
                Err(ending) => {
                    let excused = self.machine.feed.denied.is_some();
                    self.not_found |=
                        serving && !excused && ending.code == Some(Code::UNAUTHENTICATED);
                    (Wire::Closed, Event::Stream(id, *stream, StreamEvent::Closed(Some(ending))))
                }
                Ok(()) if !answered => {
                    self.not_found = false;
                    (
                        Wire::Open(*stream, token.clone(), true),
                        Event::Stream(id, *stream, StreamEvent::Answered),
                    )
                }
                Ok(()) if process.live => return false,
                Ok(()) => {
                    self.not_found = false;
                    (Wire::Open(*stream, token.clone(), true), Event::Envoy(id, EnvoyEvent::Live))
                }
            },
        };
        let process = self.processes.get_mut(&id).unwrap();
        process.live |= matches!(event, Event::Envoy(_, EnvoyEvent::Live));
        process.wire = wire;
        self.send(event);
        true
    }

    fn carry_out(&mut self, action: Action, succeed: bool) {
        let result = if succeed { Ok(()) } else { Err("failed".to_owned()) };
        let event = match action {
            Action::Envoy(id, EnvoyCommand::Kill | EnvoyCommand::End) => return self.exit(id),
            Action::Envoy(id, EnvoyCommand::CountConnections) => {
                Event::Envoy(id, EnvoyEvent::Connections(Some(usize::from(!succeed))))
            }
            Action::Prove { token, .. } => Event::Proved(
                token.clone(),
                result.map_err(StreamError::broken).and(self.judge(Some(&token))),
            ),
            Action::Vet { .. } => Event::Vetted(result),
            Action::Consul(ConsulRequest::LogIn) => {
                self.logins.push(self.now);
                let grant = LoginToken {
                    token: token(format!("login-{}", self.logins.len())),
                    life: self.login_life,
                };
                self.valid.extend(succeed.then(|| grant.token.clone()));
                Event::LoggedIn(result.map(|()| grant))
            }
            Action::Consul(ConsulRequest::LogOut(token)) => {
                self.valid.retain(|valid| !succeed || *valid != token);
                Event::LoggedOut(result)
            }
            Action::Consul(ConsulRequest::Register { chore, .. }) => {
                Event::Registration(result.map(|()| match chore {
                    RegistrationOp::AskNomad => Outcome::Asked,
                    RegistrationOp::LookForReceipt if self.nomad_answers => Outcome::Receipt,
                    RegistrationOp::LookForReceipt => Outcome::NoReceipt,
                    RegistrationOp::TakeOver => {
                        Outcome::TookOver { parent_id: None, has_checks: true }
                    }
                }))
            }
            Action::Consul(ConsulRequest::AskAgent { .. }) => Event::Agent(
                result.map(|()| AgentStatus { servers_lost: None, standings: Vec::new() }),
            ),
            _ => return,
        };
        self.send(event);
    }

    /// Does one of the things that are waiting to be done, in any order.
    pub fn work(&mut self, pick: usize, succeed: bool) {
        let pick = pick % (self.backlog.len() + self.processes.len()).max(1);
        if pick < self.backlog.len() {
            let action = self.backlog.remove(pick);
            self.carry_out(action, succeed);
        } else if let Some(&id) = self.processes.keys().nth(pick - self.backlog.len()) {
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
        let end = self.now + span;
        for _ in 0..1_000_000 {
            let envoys: Vec<EnvoyId> = self.processes.keys().copied().collect();
            if self.exit.is_some() {
                return;
            } else if !self.backlog.is_empty() {
                let action = self.backlog.remove(0);
                let succeed = succeeds(&action);
                self.carry_out(action, succeed);
            } else if !envoys.iter().any(|id| self.step_envoy(*id)) {
                if self.now == end {
                    return;
                }
                envoys.iter().for_each(|id| self.send(Event::Envoy(*id, EnvoyEvent::Pulse)));
                self.stall(
                    self.machine.deadline().map_or(end, |deadline| deadline.min(end)) - self.now,
                );
            }
        }
        panic!("the machine never comes to rest");
    }
}
