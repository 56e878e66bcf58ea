//! One Envoy process, as the supervisor knows it.

mod saved;
mod termination;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::termination::Termination;
use super::action::{Action, Routes, Spawn};
use super::backoff::Poll;
use super::context::Context;
use super::session::{AdsSession, FailedStream};
use crate::model::bootstrap::Bootstrap;
use crate::model::bootstrap::render::HANDOVER;
use crate::model::envoy::{EnvoyCommand, EnvoyEvent, Leaf, PING_INTERVAL, ProcessInfo};
use crate::model::ids::{EnvoyId, StreamId};
use crate::model::token::Token;
use crate::model::xds::{StreamEvent, TypeUrl};

/// Missed pings are counted, not timed, so that a pause of the whole machine harms nobody.
const MISSED_UNTIL_SUSPECT: u32 = 2;
const MISSED_UNTIL_SILENT: u32 = 3;
/// How many looks in a row must find its workers stuck as well, before it is killed.
const STUCK_UNTIL_KILLED: u32 = 6;
/// One reading of `/proc` can miss a socket while others open and close, so it takes two.
const EMPTY_COUNTS_UNTIL_DRAINED: u32 = 2;
/// About how long Envoy takes to start its workers. Asking it meanwhile would only slow it down.
pub const WORKERS_START: Duration = Duration::from_millis(12);
const PROVEN_AFTER: Duration = Duration::from_secs(2);
const LISTENER_POLL: Duration = Duration::from_secs(2);

/// Where an Envoy is in its life. From any state it can exit.
enum State {
    /// Its admin port says LIVE, or it has taken over -> `Live`.
    Initializing,
    Live {
        since: Instant,
    },
    Terminating {
        reason: Termination,
        was_live: bool,
    },
}

/// What the pings and the looks at its threads say of an Envoy.
#[derive(PartialEq)]
pub enum Liveness {
    Responsive,
    /// Its main thread is silent, but nothing shows that it cannot carry traffic.
    Busy,
    /// Its workers are stopped or stuck too.
    Frozen,
}

/// The leaf certificate of an Envoy's service, and when it was read.
#[derive(Clone, Copy)]
pub struct LeafReading {
    pub at: Instant,
    pub leaf: Leaf,
}

/// One Envoy process.
pub struct Envoy {
    id: EnvoyId,
    bootstrap: Arc<Bootstrap>,
    /// The token that was active when it started.
    token: Option<Token>,
    started: Instant,
    process: Option<ProcessInfo>,
    version: Option<String>,
    state: State,
    session: AdsSession,
    /// When something last happened that may have made it live, or left it without connections.
    last_change: Instant,
    live_poll: Poll,

    next_ping: Instant,
    missed_pings: u32,
    stuck_looks: u32,

    listeners: Arc<Vec<String>>,
    /// Whether Consul has told it which listeners to have, even if none.
    got_listeners: bool,
    listener_poll: Poll,
    leaf: Option<LeafReading>,
    leaf_poll: Poll,
    empty_counts: u32,
    connection_poll: Option<Poll>,
}

impl Envoy {
    pub fn spawn(cx: &mut Context, spawn: Spawn) -> Self {
        let envoy = Self::new(cx.now, spawn.id, spawn.bootstrap.clone(), spawn.token.clone());
        cx.act(Action::Spawn(spawn));
        envoy
    }

    fn new(now: Instant, id: EnvoyId, bootstrap: Arc<Bootstrap>, token: Option<Token>) -> Self {
        Self {
            id,
            bootstrap,
            token,
            started: now,
            process: None,
            version: None,
            state: State::Initializing,
            session: AdsSession::default(),
            last_change: now,
            live_poll: Poll::at(now + Duration::from_secs(1)),
            next_ping: now + PING_INTERVAL,
            missed_pings: 0,
            stuck_looks: 0,
            listeners: Arc::default(),
            got_listeners: false,
            listener_poll: Poll::at(now),
            leaf: None,
            leaf_poll: Poll::at(now),
            empty_counts: 0,
            connection_poll: None,
        }
    }

    /// Takes in what concerns this Envoy alone.
    pub fn on_event(&mut self, cx: &mut Context, event: &EnvoyEvent) {
        let now = cx.now;
        match event {
            EnvoyEvent::Spawned(process) => {
                self.process = Some(process.clone());
                if self.termination().is_some() {
                    // The order came before there was a process to take it.
                    self.command(cx, EnvoyCommand::Kill);
                }
            }
            EnvoyEvent::Pong => (self.missed_pings, self.stuck_looks) = (0, 0),
            EnvoyEvent::Progress(Some(false)) if self.missed_pings >= MISSED_UNTIL_SUSPECT => {
                self.stuck_looks += 1;
            }
            EnvoyEvent::Progress(Some(_)) => self.stuck_looks = 0,
            EnvoyEvent::Progress(None) => {}
            EnvoyEvent::Live(version) => {
                self.live_poll.finish_and_slow_down(now, self.last_change);
                self.version.clone_from(version);
            }
            EnvoyEvent::Listeners(names) => {
                if let Some(names) = names {
                    let own = names.iter().filter(|name| *name != HANDOVER);
                    self.listeners = Arc::new(own.cloned().collect());
                }
                let in_doubt = names.is_none() || !self.has_dynamic_listener();
                let is_watched = in_doubt || !cx.settings.required_listeners.is_empty();
                self.listener_poll.finish(is_watched.then(|| now + LISTENER_POLL));
            }
            EnvoyEvent::Leaf(leaf) => {
                self.leaf = leaf.map(|leaf| LeafReading { at: now, leaf }).or(self.leaf);
                self.leaf_poll.finish(Some(now + cx.settings.slow_poll_interval()));
            }
            EnvoyEvent::Connections(count) => self.on_connection_count(now, *count),
            EnvoyEvent::Wrapped | EnvoyEvent::Handover(_) | EnvoyEvent::Exited(_) => {}
        }
    }

    fn on_connection_count(&mut self, now: Instant, count: Option<usize>) {
        self.empty_counts = if count == Some(0) { self.empty_counts + 1 } else { 0 };
        if let Some(poll) = &mut self.connection_poll {
            let since = if self.empty_counts == 1 { now } else { self.last_change };
            poll.finish_and_slow_down(now, since);
        }
    }

    pub fn on_stream(
        &mut self,
        cx: &mut Context,
        stream: StreamId,
        event: StreamEvent,
    ) -> Option<FailedStream> {
        if let StreamEvent::Ack(type_url) | StreamEvent::Nack(type_url, _) = &event {
            self.got_listeners |= type_url.is(TypeUrl::LISTENER);
            if type_url.affects_listeners() {
                self.listener_poll.schedule(cx.now);
                self.expect_live(cx.now);
            }
            if !type_url.is(TypeUrl::ENDPOINTS) {
                // The update may have brought a new certificate.
                self.leaf_poll.schedule(cx.now + cx.settings.poll_interval());
            }
        }
        self.session.on_event(cx, stream, event)
    }

    /// Has its admin port asked soon, and often for a while.
    pub fn expect_live(&mut self, now: Instant) {
        self.last_change = now;
        self.live_poll.schedule(now + WORKERS_START);
    }

    /// `parent` lends it its listeners until its own are read, so that readiness does not flicker.
    pub fn become_live(&mut self, now: Instant, parent: Option<&Self>) {
        self.state = State::Live { since: now };
        if let Some(parent) = parent {
            self.listeners.clone_from(&parent.listeners);
            self.version = self.version.take().or(parent.version.clone());
        }
    }

    /// Ends it if it is frozen, or has been busy for longer than `--hang-timeout`.
    pub fn check_liveness(&mut self, cx: &mut Context) {
        if cx.every(&mut self.next_ping, PING_INTERVAL) {
            self.missed_pings = self.missed_pings.saturating_add(1);
            if self.missed_pings >= MISSED_UNTIL_SUSPECT {
                self.command(cx, EnvoyCommand::CheckProgress);
            }
        }
        let silence = PING_INTERVAL * self.missed_pings.saturating_sub(1);
        let is_hung =
            self.liveness() != Liveness::Responsive && silence >= cx.settings.hang_timeout;
        if self.stuck_looks >= STUCK_UNTIL_KILLED {
            self.terminate(cx, Termination::Frozen);
        } else if is_hung && !cx.settings.is_redirected {
            self.terminate(cx, Termination::HangTimeout);
        }
    }

    /// Asks its admin port what is due. Only the youngest Envoy has that port.
    pub fn poll_admin(&mut self, cx: &mut Context) {
        match self.state {
            State::Initializing if self.live_poll.start(cx) => {
                self.command(cx, EnvoyCommand::CheckLive);
            }
            State::Live { .. } => {
                if self.listener_poll.start(cx) {
                    self.command(cx, EnvoyCommand::ListListeners);
                }
                if self.leaf_poll.start(cx) {
                    self.command(cx, EnvoyCommand::ReadLeaf);
                }
            }
            _ => {}
        }
    }

    /// Keeps counting its connections, and tells whether none is left.
    pub fn is_drained(&mut self, cx: &mut Context) -> bool {
        if self.connection_poll.is_none() {
            self.last_change = cx.now;
        }
        if self.connection_poll.get_or_insert_with(|| Poll::at(cx.now)).start(cx) {
            self.command(cx, EnvoyCommand::CountConnections);
        }
        self.empty_counts >= EMPTY_COUNTS_UNTIL_DRAINED
    }

    /// Ends it, once. Only one that serves and answers gets the time to flush its logs.
    pub fn terminate(&mut self, cx: &mut Context, reason: Termination) {
        if self.termination().is_none() {
            let gently = self.is_live() && self.liveness() == Liveness::Responsive;
            self.command(cx, if gently { EnvoyCommand::Terminate } else { EnvoyCommand::Kill });
            self.state = State::Terminating { reason, was_live: self.is_live() };
        }
    }

    pub fn command(&self, cx: &mut Context, command: EnvoyCommand) {
        cx.act(Action::Envoy(self.id, command));
    }

    pub fn liveness(&self) -> Liveness {
        match (self.missed_pings >= MISSED_UNTIL_SILENT, self.stuck_looks) {
            (false, _) => Liveness::Responsive,
            (true, 0) => Liveness::Busy,
            (true, _) => Liveness::Frozen,
        }
    }

    /// Whether its start is complete. It stays so until it exits.
    pub fn is_live(&self) -> bool {
        matches!(self.state, State::Live { .. } | State::Terminating { was_live: true, .. })
    }

    /// Whether it has served for long enough to show that its bootstrap is sound.
    pub fn is_proven(&self, cx: &mut Context) -> bool {
        matches!(self.state, State::Live { since } if cx.due(since + PROVEN_AFTER))
    }

    pub fn termination(&self) -> Option<&Termination> {
        match &self.state {
            State::Terminating { reason, .. } => Some(reason),
            _ => None,
        }
    }

    /// Whether it listens for the mesh. The bootstrap's own listeners only serve metrics.
    pub fn has_dynamic_listener(&self) -> bool {
        self.listeners.len() > self.bootstrap.static_listeners || !self.bootstrap.uses_lds
    }

    pub fn got_listeners(&self) -> bool {
        self.got_listeners
    }

    /// Consul ends its listeners' names with their addresses, which `name` may leave out.
    pub fn has_listener(&self, name: &str) -> bool {
        let mut rests = self.listeners.iter().filter_map(|listener| listener.strip_prefix(name));
        rests.any(|rest| rest.is_empty() || rest.starts_with(':'))
    }

    pub fn routes(&self, newest: Option<&Arc<Bootstrap>>) -> Routes {
        Routes { own: self.bootstrap.clone(), newest: newest.unwrap_or(&self.bootstrap).clone() }
    }

    pub fn id(&self) -> EnvoyId {
        self.id
    }

    pub fn bootstrap(&self) -> &Arc<Bootstrap> {
        &self.bootstrap
    }

    pub fn token(&self) -> Option<&Token> {
        self.token.as_ref()
    }

    pub fn started(&self) -> Instant {
        self.started
    }

    pub fn process(&self) -> Option<&ProcessInfo> {
        self.process.as_ref()
    }

    pub fn version(&self) -> Option<&String> {
        self.version.as_ref()
    }

    pub fn leaf(&self) -> Option<LeafReading> {
        self.leaf
    }

    pub fn session(&self) -> &AdsSession {
        &self.session
    }

    pub fn session_mut(&mut self) -> &mut AdsSession {
        &mut self.session
    }
}
