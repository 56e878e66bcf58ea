//! One Envoy process, as the supervisor knows it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_with::{As, Same};

use super::action::{Action, RunningEnvoy, Spawn, StreamBootstraps};
use super::backoff::Poll;
use super::context::Context;
use super::drain::Drain;
use super::leaf::LeafState;
use super::listeners::Listeners;
use super::liveness::{Liveness, Rounds};
use super::session::{AdsSession, FailedStream, Phase};
use super::termination::Termination;
use crate::bootstrap::Bootstrap;
use crate::envoy::{ClientCount, EnvoyCommand, EnvoyEvent, ProcessInfo};
use crate::ids::{EnvoyId, StreamId};
use crate::look::Mentions;
use crate::saved::SavedToken;
use crate::time::Moment;
use crate::token::Token;
use crate::xds::{StreamEvent, TypeUrl};

/// One reading of `/proc` can miss a socket while others open and close, so two must agree.
const EMPTY_COUNTS_UNTIL_DRAINED: u32 = 2;
/// About how long Envoy takes to start its workers. A request meanwhile would only slow it down.
pub const WORKERS_START: Duration = Duration::from_millis(12);
/// How long an Envoy must serve to show that its bootstrap is sound.
const SETTLED_AFTER: Duration = Duration::from_secs(2);

/// Where an Envoy is in its life. An Envoy can exit in any state.
#[derive(Serialize, Deserialize)]
enum State {
    /// The admin port says LIVE, or the Envoy has taken over -> `Live`.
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
    /// The token that this Envoy was started with. Its stream may be on another.
    #[serde(with = "As::<Option<SavedToken>>")]
    token: Option<Token>,
    started: Moment,
    process: Option<ProcessInfo>,
    version: Option<String>,
    state: State,
    session: AdsSession,
    /// When something last happened that may have made this Envoy live, or left it idle.
    last_change: Moment,
    live_poll: Poll,
    #[serde(default)]
    rounds: Rounds,
    listeners: Listeners,
    leaf: LeafState,
    /// The parts of Consul's configuration that the keeper cannot compare between two Envoys.
    unknown_from_consul: Vec<String>,
    /// Whether this Envoy has resources from Consul that the keeper has yet to see.
    has_unseen_resources: bool,
    /// A token that has moved in place, and what a new Envoy would have lost.
    #[serde(with = "As::<Option<(Option<SavedToken>, Same)>>")]
    in_place: Option<(Option<Token>, String)>,
    /// How many counts in a row have found no connection.
    empty_counts: u32,
    connection_poll: Option<Poll>,
    /// The listeners that had a client at the last count, if that is known.
    #[serde(default)]
    listeners_in_use: Option<BTreeSet<String>>,
    #[serde(default)]
    limits_connections: bool,
    #[serde(default)]
    drain: Drain,
    /// Whether this Envoy pauses between failed streams. One that 0.2.0 started does not.
    #[serde(default)]
    backs_off: bool,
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
            rounds: Rounds::default(),
            listeners: Listeners::default(),
            leaf: LeafState::default(),
            unknown_from_consul: Vec::new(),
            has_unseen_resources: false,
            in_place: None,
            empty_counts: 0,
            connection_poll: None,
            listeners_in_use: None,
            limits_connections: false,
            drain: Drain::default(),
            backs_off: true,
        };
        envoy.listeners.ask_at(now);
        envoy.leaf.read_at(now);
        envoy
    }

    /// Handles the part of an event that concerns this Envoy alone.
    pub fn on_event(&mut self, cx: &mut Context, event: &EnvoyEvent) {
        let now = cx.now;
        match event {
            // The keeper crashed while it started this Envoy, so Envoy is not to blame.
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
            EnvoyEvent::Pong => self.rounds.on_pong(),
            EnvoyEvent::Looked(look) => {
                self.rounds.on_looked(now, look.as_ref(), self.mentions(cx));
                if let Some(look) = look {
                    self.listeners.on_looked(now, look, &self.bootstrap);
                }
            }
            EnvoyEvent::Statistics(reading) => {
                let reading = reading.as_ref().map_err(|error| *error);
                self.rounds.on_statistics(now, reading, self.mentions(cx));
            }
            EnvoyEvent::Configured(configuration) => {
                if let Some(given) = &configuration.listeners {
                    let changed = self.listeners.on_given(now, given);
                    changed.into_iter().for_each(|name| self.drain.on_changed(now, name));
                }
                self.leaf.read_at(now);
                self.limits_connections = configuration.limits_connections;
                self.has_unseen_resources = configuration.has_unseen_resources;
                if !self.has_unseen_resources {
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
            EnvoyEvent::Connections(count) => self.on_connection_count(now, count.as_ref()),
            EnvoyEvent::Lost
            | EnvoyEvent::Wrapped
            | EnvoyEvent::Handover(_)
            | EnvoyEvent::Exited(_) => {}
        }
    }

    fn mentions(&self, cx: &Context) -> Mentions {
        let from_consul = Mentions { limits: self.limits_connections, stats_matcher: false };
        self.bootstrap.mentions.or(cx.settings.config_yaml_mentions).or(from_consul)
    }

    fn on_connection_count(&mut self, now: Moment, count: Option<&ClientCount>) {
        let is_empty = count.is_some_and(|count| count.total == 0);
        self.empty_counts = if is_empty { self.empty_counts + 1 } else { 0 };
        if let Some(count) = count {
            self.listeners_in_use.clone_from(&count.listeners);
        }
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
                self.leaf.read_at(cx.now);
            }
        }
        self.session.on_event(cx, stream, event)
    }

    /// Asks the admin port soon whether this Envoy is live, and then often for a while.
    pub fn expect_live(&mut self, now: Moment) {
        self.last_change = now;
        self.live_poll.schedule(now + WORKERS_START);
    }

    /// A child counts as having the listeners and the leaf of `parent` until its own are read, so
    /// that health does not flicker.
    pub fn become_live(&mut self, now: Moment, parent: Option<&Self>) {
        self.state = State::Live { since: now };
        if let Some(parent) = parent {
            self.listeners.open.clone_from(&parent.listeners.open);
            self.leaf.reading = parent.leaf.reading;
            self.leaf.fault = parent.leaf.fault;
            self.version = self.version.take().or(parent.version.clone());
        }
    }

    /// Looks at this Envoy, and ends it on evidence that no worker serves.
    pub fn check_liveness(&mut self, cx: &mut Context) {
        let mentions = self.mentions(cx);
        // Waking is most of what an idle keeper costs, so all that recurs goes with the round.
        if self.rounds.start_round(cx, mentions) {
            self.command(cx, EnvoyCommand::Ping);
            self.leaf.read_at(cx.now);
        }
        if self.rounds.start_look(cx) {
            self.command(cx, EnvoyCommand::Look);
        }
        if self.rounds.workers().are_stuck_for_good() {
            self.terminate(cx, Termination::Frozen);
        }
    }

    /// Asks this Envoy whether it is live, and from then on for all that health rests on.
    pub fn poll(&mut self, cx: &mut Context) {
        match self.state {
            State::Initializing if self.live_poll.start(cx) => {
                self.command(cx, EnvoyCommand::CheckLive);
            }
            State::Live { .. } => {
                if self.leaf.start_poll(cx) {
                    self.command(cx, EnvoyCommand::ReadLeaf);
                }
                if self.listeners.start_poll(cx) {
                    self.command(cx, EnvoyCommand::ListListeners);
                }
                if self.rounds.start_reading(cx) {
                    self.command(cx, EnvoyCommand::ReadStatistics);
                }
                if self.session.is_established() && self.leaf.take_fresh_stream(cx.now) {
                    self.session.end(cx);
                }
            }
            _ => {}
        }
    }

    /// The parts of the configuration that may hold something which a child would lack.
    pub fn unknown_parts<'a>(&'a self, cx: &'a Context) -> impl Iterator<Item = &'a str> {
        let argument = cx.settings.has_config_yaml.then_some("Envoy's --config-yaml");
        let parts = self.bootstrap.dependencies.unknown.iter().chain(&self.unknown_from_consul);
        parts.map(String::as_str).chain(argument)
    }

    /// Why `token` gets no hot restart, although `--rotation` allows one.
    pub fn in_place_because(&self, cx: &Context, token: Option<&Token>) -> Option<String> {
        let moved = self.in_place.as_ref().filter(|(moved, _)| moved.as_ref() == token);
        let unknown = self.unknown_parts(cx).next().map(|what| {
            format!("the configuration has {what}, which may hold what a new Envoy would lack")
        });
        unknown.or(moved.map(|(_, loss)| loss.clone()))
    }

    pub fn has_unseen_resources(&self) -> bool {
        self.has_unseen_resources
    }

    /// `token` gets no hot restart, because a new Envoy would lose what `loss` says.
    pub fn stay_in_place(&mut self, token: Option<Token>, loss: String) {
        self.in_place = Some((token, loss));
    }

    /// Keeps counting this Envoy's connections, and returns whether none is left.
    pub fn poll_has_no_clients(&mut self, cx: &mut Context) -> bool {
        if self.connection_poll.is_none() {
            self.last_change = cx.now;
        }
        if self.connection_poll.get_or_insert_with(|| Poll::at(cx.now)).start(cx) {
            let count = if self.has_stuck_worker() {
                EnvoyCommand::CountEstablishedConnections
            } else {
                EnvoyCommand::CountConnections
            };
            self.command(cx, count);
        }
        self.empty_counts >= EMPTY_COUNTS_UNTIL_DRAINED
    }

    /// Ends this Envoy, which was replaced at `since`, once it is done or must not serve on.
    pub fn end_if_drained(&mut self, cx: &mut Context, since: Moment) {
        if self.drain.has_timed_out(cx, since) {
            self.terminate(cx, Termination::DrainTimeout);
        } else if self.poll_has_no_clients(cx) {
            self.terminate(cx, Termination::Drained);
        } else if self.drain.has_outdated_client(cx, self.listeners_in_use.as_ref()) {
            self.terminate(cx, Termination::ListenerChanged);
        }
    }

    /// Ends a stream that cannot go to Consul now, so that Envoy does not count itself connected.
    pub fn end_waiting_stream(&mut self, cx: &mut Context) {
        if self.backs_off && self.session.phase() == Phase::Waiting {
            self.session.end(cx);
        }
    }

    /// Ends this Envoy, once. Only an Envoy that serves and answers gets time to flush its logs.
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
        self.rounds.liveness()
    }

    pub fn has_stuck_worker(&self) -> bool {
        self.rounds.workers().are_some_stuck()
    }

    pub fn rounds(&self) -> &Rounds {
        &self.rounds
    }

    pub fn drain_mut(&mut self) -> &mut Drain {
        &mut self.drain
    }

    /// Whether this Envoy has completed its start. A live Envoy stays live until it exits.
    pub fn is_live(&self) -> bool {
        matches!(self.state, State::Live { .. } | State::Terminating { was_live: true, .. })
    }

    /// Whether this Envoy has served for long enough to show that its bootstrap is sound.
    pub fn has_settled(&self, cx: &mut Context) -> bool {
        matches!(self.state, State::Live { since } if cx.due(since + SETTLED_AFTER))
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

    pub fn stream_bootstraps(&self, newest: Option<&Arc<Bootstrap>>) -> StreamBootstraps {
        StreamBootstraps {
            own: self.bootstrap.clone(),
            newest: newest.unwrap_or(&self.bootstrap).clone(),
        }
    }

    pub fn running(&self) -> RunningEnvoy {
        RunningEnvoy { id: self.id, bootstrap: self.bootstrap.clone() }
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

    pub fn leaf(&self) -> &LeafState {
        &self.leaf
    }

    pub fn session(&self) -> &AdsSession {
        &self.session
    }

    pub fn session_mut(&mut self) -> &mut AdsSession {
        &mut self.session
    }
}
