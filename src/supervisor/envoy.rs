//! One Envoy process, as the machine knows it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use super::context::Context;
use super::protocol::{Action, EnvoyCommand, EnvoyId, PULSE};
use super::xds::AdsSession;
use crate::model::bootstrap::Bootstrap;
use crate::model::token::Token;

/// Missed pulses are counted, not timed, so that a pause of the whole machine harms nobody.
const MISSED_UNTIL_DOWN: u32 = 3;
const MISSED_UNTIL_KILLED: u32 = 8;
const FIRST_COUNT: Duration = Duration::from_millis(10);
const SLOWEST_COUNT: Duration = Duration::from_secs(1);

pub struct Envoy {
    pub id: EnvoyId,
    pub bootstrap: Arc<Bootstrap>,
    /// The token that was active when it started.
    pub token: Option<Token>,
    pub started: Instant,
    pub process: Option<(Pid, u32)>,
    pub live: bool,
    pub link: AdsSession,
    pub listeners: Vec<String>,
    /// Why the keeper has told it to go.
    pub doom: Option<String>,
    missed: u32,
    next_pulse: Instant,
    /// How many counts in a row found no connection.
    empty_counts: u32,
    /// When to count next, or `None` while a count is under way.
    next_count: Option<Instant>,
    count_pause: Duration,
}

impl Envoy {
    pub fn new(now: Instant, id: EnvoyId, bootstrap: Arc<Bootstrap>, token: Option<Token>) -> Self {
        Self {
            id,
            bootstrap,
            token,
            started: now,
            process: None,
            live: false,
            link: AdsSession::default(),
            listeners: Vec::new(),
            doom: None,
            missed: 0,
            next_pulse: now + PULSE,
            empty_counts: 0,
            next_count: Some(now),
            count_pause: FIRST_COUNT,
        }
    }

    pub fn order(&self, cx: &mut Context, order: EnvoyCommand) {
        cx.act(Action::Envoy(self.id, order));
    }

    /// Tells it to go, once.
    pub fn dismiss(&mut self, cx: &mut Context, order: EnvoyCommand, why: &str) {
        if self.doom.is_none() {
            self.doom = Some(why.to_owned());
            self.order(cx, order);
        }
    }

    /// Consul ends its listeners' names with their addresses, which `name` may leave out.
    pub fn has_listener(&self, name: &str) -> bool {
        let mut rests = self.listeners.iter().filter_map(|listener| listener.strip_prefix(name));
        rests.any(|rest| rest.is_empty() || rest.starts_with(':'))
    }

    pub fn pulse(&mut self) {
        self.missed = 0;
    }

    pub fn is_frozen(&self) -> bool {
        self.missed >= MISSED_UNTIL_DOWN
    }

    pub fn take_pulse(&mut self, cx: &mut Context) {
        self.missed += u32::from(cx.every(&mut self.next_pulse, PULSE));
        if self.missed >= MISSED_UNTIL_KILLED {
            self.dismiss(cx, EnvoyCommand::Kill, "stopped answering");
        }
    }

    pub fn counted(&mut self, now: Instant, connections: Option<usize>) {
        self.empty_counts = if connections == Some(0) { self.empty_counts + 1 } else { 0 };
        self.count_pause = SLOWEST_COUNT.min(self.count_pause * 3 / 2);
        self.next_count =
            Some(now + if self.empty_counts == 1 { FIRST_COUNT } else { self.count_pause });
    }

    /// Keeps counting its connections, and tells whether none is left. One reading of `/proc`
    /// can miss a socket while others open and close, so it takes two.
    pub fn is_empty(&mut self, cx: &mut Context) -> bool {
        if self.next_count.is_some_and(|at| cx.due(at)) {
            self.next_count = None;
            self.order(cx, EnvoyCommand::CountConnections);
        }
        self.empty_counts >= 2
    }
}
