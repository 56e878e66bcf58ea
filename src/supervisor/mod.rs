//! Every decision, as a state machine without I/O.
//!
//! An event changes facts (`apply`). Then `advance` compares the facts with what should be, and
//! asks for whatever is missing and due. Health is derived from the same facts.

mod advance;
mod agent;
mod apply;
mod bootstrap;
mod context;
mod envoy;
mod generations;
mod health;
mod login;
mod nacks;
pub mod protocol;
mod registration;
pub mod settings;
mod shutdown;
#[cfg(test)]
mod sim;
mod status;
mod tokens;
mod xds;

use std::time::Instant;

use self::agent::Agent;
use self::bootstrap::Supply;
use self::context::Context;
use self::generations::Generations;
use self::login::Login;
use self::protocol::{Action, Event, Rank};
use self::registration::Registration;
use self::settings::{Settings, SourceKind};
use self::shutdown::Stop;
use self::tokens::Tokens;
use self::xds::XdsStatus;

pub struct Supervisor {
    cx: Context,
    started: Instant,
    tokens: Tokens,
    supply: Supply,
    generations: Generations,
    feed: XdsStatus,
    login: Login,
    registration: Registration,
    agent: Agent,
    leaf_expiring: bool,
    next_leaf_reading: Instant,
    stop: Option<Stop>,
}

impl Supervisor {
    /// `first` is what the sources hold at the start, so that the first choice knows them all.
    pub fn new(settings: Settings, now: Instant, seed: u64, first: Vec<Event>) -> Self {
        let mut machine = Self {
            started: now,
            tokens: Tokens::new(settings.sources.len()),
            supply: Supply::default(),
            generations: Generations::new(now),
            feed: XdsStatus::default(),
            login: Login::default(),
            registration: Registration::new(settings.reregister),
            agent: Agent::default(),
            leaf_expiring: false,
            next_leaf_reading: now,
            stop: None,
            cx: Context {
                now,
                settings,
                rng: fastrand::Rng::with_seed(seed),
                actions: Vec::new(),
                deadline: Some(now),
            },
        };
        for event in first {
            machine.apply(event);
        }
        machine
    }

    pub fn handle(&mut self, now: Instant, event: Event) -> Vec<Action> {
        self.cx.now = now;
        self.cx.deadline = None;
        self.apply(event);
        self.advance();
        std::mem::take(&mut self.cx.actions)
    }

    /// When to send `Event::Tick` if nothing else happens.
    pub fn deadline(&self) -> Option<Instant> {
        self.cx.deadline
    }

    fn rank(&self, kind: SourceKind) -> Option<Rank> {
        self.cx.settings.sources.iter().position(|source| source.kind == kind).map(Rank)
    }
}
