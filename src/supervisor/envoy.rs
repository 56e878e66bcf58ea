//! One Envoy process, as the supervisor knows it.

mod termination;
mod v1;

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::termination::Termination;
use super::action::{Action, Routes, Running, Spawn};
use super::backoff::Poll;
use super::context::Context;
use super::leaf::LeafWatch;
use super::listeners::Listeners;
use super::liveness::{Liveness, Pings};
use super::session::{AdsSession, FailedStream};
use crate::model::bootstrap::Bootstrap;
use crate::model::envoy::{EnvoyCommand, EnvoyEvent, ProcessInfo};
use crate::model::ids::{EnvoyId, StreamId};
use crate::model::time::Moment;
use crate::model::token::Token;
use crate::model::xds::{StreamEvent, TypeUrl};

/// One reading of `/proc` can miss a socket while others open and close, so it takes two.
const EMPTY_COUNTS_UNTIL_DRAINED: u32 = 2;
/// About how long Envoy takes to start its workers. Asking it meanwhile would only slow it down.
pub const WORKERS_START: Duration = Duration::from_millis(12);
const PROVEN_AFTER: Duration = Duration::from_secs(2);

/// Where an Envoy is in its life. From any state it can exit.
#[derive(Serialize, Deserialize)]
enum State {
    /// Its admin port says LIVE, or it has taken over -> `Live`.
    Initializing,
    Live {
        since: Moment,
    },
    Terminating {
        reason: Termination,
        was_live: bool,
    },
}

/// One Envoy process.
#[derive(Serialize, Deserialize)]
pub struct Envoy {
    id: EnvoyId,
    bootstrap: Arc<Bootstrap>,
    /// The token that was active when it started.
    token: Option<Token>,
    started: Moment,
    process: Option<ProcessInfo>,
    version: Option<String>,
    state: State,
    session: AdsSession,
    /// When something last happened that may have made it live, or left it without connections.
    last_change: Moment,
    live_poll: Poll,
    pings: Pings,
    listeners: Listeners,
    leaf: LeafWatch,
    /// The parts of Consul's configuration that the keeper cannot compare between two Envoys.
    unknown_from_consul: Vec<String>,
    has_unseen: bool,
    /// A token for which it is not replaced, and what a new Envoy would have lost.
    kept_for: Option<(Option<Token>, String)>,
    empty_counts: u32,
    connection_poll: Option<Poll>,
}

impl Envoy {
    pub fn spawn(cx: &mut Context, spawn: Spawn) -> Self {
        let envoy = Self::new(cx.now, spawn.id, spawn.bootstrap.clone(), spawn.token.clone());
        cx.act(Action::Spawn(spawn));
        envoy
    }

    fn new(now: Moment, id: EnvoyId, bootstrap: Arc<Bootstrap>, token: Option<Token>) -> Self {
        let mut envoy = Self {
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
            pings: Pings::new(now),
            listeners: Listeners::default(),
            leaf: LeafWatch::default(),
            unknown_from_consul: Vec::new(),
            has_unseen: false,
            kept_for: None,
            empty_counts: 0,
            connection_poll: None,
        };
        envoy.listeners.ask_at(now);
        envoy.leaf.read_at(now);
        envoy
    }

    /// Takes in what concerns this Envoy alone.
    pub fn on_event(&mut self, cx: &mut Context, event: &EnvoyEvent) {
        let now = cx.now;
        match event {
            // It was being started, so its end is the keeper's doing and no crash of Envoy's.
            EnvoyEvent::Lost if self.process.is_none() => {
                self.terminate(cx, Termination::Interrupted);
            }
            EnvoyEvent::Spawned(process) => {
                self.process = Some(process.clone());
                if self.termination().is_some() {
                    // The order came before there was a process to take it.
                    self.command(cx, EnvoyCommand::Kill);
                }
            }
            EnvoyEvent::Pong => self.pings.on_pong(),
            EnvoyEvent::Progress(seen) => seen.iter().for_each(|it| self.pings.on_progress(*it)),
            EnvoyEvent::Workers(report) => {
                self.pings.on_workers(*report);
                report.iter().for_each(|it| self.listeners.on_pinged(*it, &self.bootstrap));
            }
            EnvoyEvent::Configured(configuration) => {
                self.listeners.on_given(now, &configuration.listeners);
                self.has_unseen = configuration.has_unseen;
                if !self.has_unseen {
                    self.unknown_from_consul.clone_from(&configuration.unknown);
                }
            }
            EnvoyEvent::Live(version) => {
                self.live_poll.finish_and_slow_down(now, self.last_change);
                self.version.clone_from(version);
            }
            EnvoyEvent::Listeners(names) => {
                self.listeners.on_listed(cx, names.as_deref(), &self.bootstrap);
            }
            EnvoyEvent::Leaf(answer) => self.leaf.on_read(cx, *answer),
            EnvoyEvent::Connections(count) => self.on_connection_count(now, *count),
            EnvoyEvent::Lost
            | EnvoyEvent::Wrapped
            | EnvoyEvent::Handover(_)
            | EnvoyEvent::Exited(_) => {}
        }
    }

    fn on_connection_count(&mut self, now: Moment, count: Option<usize>) {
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
            self.listeners.are_given |= type_url.is(TypeUrl::LISTENER);
            if type_url.affects_listeners() {
                self.listeners.ask_at(cx.now);
                self.expect_live(cx.now);
            }
            if !type_url.is(TypeUrl::ENDPOINTS) {
                self.leaf.on_update(cx);
            }
        }
        self.session.on_event(cx, stream, event)
    }

    /// Has its admin port asked soon, and often for a while.
    pub fn expect_live(&mut self, now: Moment) {
        self.last_change = now;
        self.live_poll.schedule(now + WORKERS_START);
    }

    /// `parent` lends it its listeners and its leaf until its own are read, so that health does
    /// not flicker.
    pub fn become_live(&mut self, now: Moment, parent: Option<&mut Self>) {
        self.state = State::Live { since: now };
        self.pings.ping_workers_at(now);
        if let Some(parent) = parent {
            self.listeners.open.clone_from(&parent.listeners.open);
            self.leaf.reading = parent.leaf.reading;
            self.version = self.version.take().or(parent.version.clone());
            parent.pings.forget_workers();
        }
    }

    /// Ends it if it is frozen, or has been busy for longer than `--hang-timeout`.
    pub fn check_liveness(&mut self, cx: &mut Context) {
        if self.pings.count_round(cx) {
            self.command(cx, EnvoyCommand::CheckProgress);
        }
        let is_hung = self.pings.silence().is_some_and(|it| it >= cx.settings.hang_timeout);
        if self.pings.is_frozen_for_good() {
            self.terminate(cx, Termination::Frozen);
        } else if is_hung && !cx.settings.is_redirected {
            self.terminate(cx, Termination::HangTimeout);
        }
    }

    /// Asks it what is due: whether it is live, and from then on all that health rests on.
    pub fn poll(&mut self, cx: &mut Context) {
        match self.state {
            State::Initializing if self.live_poll.start(cx) => {
                self.command(cx, EnvoyCommand::CheckLive);
            }
            State::Live { .. } => {
                // Envoy answers in order, so the leaf is known by the time that it counts as ready.
                if self.leaf.is_due(cx) {
                    self.command(cx, EnvoyCommand::ReadLeaf);
                }
                if self.listeners.is_due(cx) {
                    self.command(cx, EnvoyCommand::ListListeners);
                }
                if self.pings.are_workers_due(cx) {
                    self.command(cx, EnvoyCommand::PingWorkers);
                }
                if self.session.is_established() && self.leaf.take_fresh_stream(cx.now) {
                    self.session.end(cx);
                }
            }
            _ => {}
        }
    }

    /// The parts of its configuration that may hold something which a child would lack.
    pub fn unknown<'a>(&'a self, cx: &'a Context) -> impl Iterator<Item = &'a str> {
        let argument = cx.settings.has_config_yaml.then_some("Envoy's --config-yaml");
        let parts = self.bootstrap.dependencies.unknown.iter().chain(&self.unknown_from_consul);
        parts.map(String::as_str).chain(argument)
    }

    /// Why `token` gets no hot restart, although those are asked for.
    pub fn in_place_because(&self, cx: &Context, token: Option<&Token>) -> Option<String> {
        let kept = self.kept_for.as_ref().filter(|(kept_for, _)| kept_for.as_ref() == token);
        let unknown = self.unknown(cx).next().map(|what| {
            format!("the configuration has {what}, which may hold what a new Envoy would lack")
        });
        unknown.or(kept.map(|(_, loss)| loss.clone()))
    }

    /// Whether it has configuration that the keeper has yet to see.
    pub fn has_unseen(&self) -> bool {
        self.has_unseen
    }

    pub fn keep_for(&mut self, token: Option<Token>, loss: String) {
        self.kept_for = Some((token, loss));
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
        self.pings.liveness()
    }

    pub fn has_stuck_worker(&self) -> bool {
        self.pings.has_stuck_worker()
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

    pub fn listeners(&self) -> &Listeners {
        &self.listeners
    }

    pub fn routes(&self, newest: Option<&Arc<Bootstrap>>) -> Routes {
        Routes { own: self.bootstrap.clone(), newest: newest.unwrap_or(&self.bootstrap).clone() }
    }

    pub fn running(&self) -> Running {
        Running { id: self.id, bootstrap: self.bootstrap.clone() }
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

    pub fn started(&self) -> Moment {
        self.started
    }

    pub fn process(&self) -> Option<&ProcessInfo> {
        self.process.as_ref()
    }

    pub fn version(&self) -> Option<&String> {
        self.version.as_ref()
    }

    pub fn leaf(&self) -> &LeafWatch {
        &self.leaf
    }

    pub fn session(&self) -> &AdsSession {
        &self.session
    }

    pub fn session_mut(&mut self) -> &mut AdsSession {
        &mut self.session
    }
}
