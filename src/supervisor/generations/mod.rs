//! The Envoy generations: one serves, and at most one other starts or drains beside it.

mod start;

use std::sync::Arc;
use std::time::{Duration, Instant};

use self::start::Cause;
pub use self::start::Wanted;
use super::context::{Backoff, Context};
use super::envoy::Envoy;
use super::protocol::{EnvoyCommand, EnvoyEvent, EnvoyId, ExitInfo};
use crate::exit;
use crate::http::metrics::Count;
use crate::model::bootstrap::Bootstrap;

/// After 15 s Envoy stops waiting for its endpoints, and would take over without them.
const NEWCOMER_DEADLINE: Duration = Duration::from_secs(12);
const CRASH_WINDOW: Duration = Duration::from_secs(60);
const MAX_CRASHES: usize = 5;
const LISTENER_POLL: Duration = Duration::from_millis(250);
const WRAPPED: &str = "was started by a wrapper that does not exec it; correct --envoy";

/// What goes on beside the serving Envoy.
#[derive(Default)]
pub enum Restart {
    #[default]
    Nothing,
    Vetting(Arc<Bootstrap>),
    Vetted(Arc<Bootstrap>),
    Newcomer(Envoy),
    Draining {
        envoy: Envoy,
        since: Instant,
    },
}

pub struct Generations {
    pub serving: Option<Envoy>,
    pub beside: Restart,
    /// The last bootstrap that an Envoy served on.
    good: Option<Arc<Bootstrap>>,
    /// A reason to replace every Envoy up to this one, which bootstrap and token do not show.
    owed: Option<(EnvoyId, Cause)>,
    pub restart: Backoff,
    /// Why the last serving Envoy ended, until another serves.
    pub cold_start: Backoff,
    /// When the last failed newcomer can no longer disturb the next.
    calm_at: Instant,
    crashes: Vec<Instant>,
    spawned: u64,
    next_listing: Instant,
}

impl Generations {
    pub fn new(now: Instant) -> Self {
        Self {
            serving: None,
            beside: Restart::Nothing,
            good: None,
            owed: None,
            restart: Backoff::default(),
            cold_start: Backoff::default(),
            calm_at: now,
            crashes: Vec::new(),
            spawned: 0,
            next_listing: now,
        }
    }

    pub fn other(&self) -> Option<&Envoy> {
        match &self.beside {
            Restart::Newcomer(envoy) | Restart::Draining { envoy, .. } => Some(envoy),
            _ => None,
        }
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut Envoy> {
        let other = match &mut self.beside {
            Restart::Newcomer(envoy) | Restart::Draining { envoy, .. } => Some(envoy),
            _ => None,
        };
        self.serving.iter_mut().chain(other)
    }

    pub fn is_serving(&self, id: EnvoyId) -> bool {
        self.serving.as_ref().is_some_and(|envoy| envoy.id == id)
    }

    pub fn is_established(&self) -> bool {
        self.serving.as_ref().is_some_and(|envoy| envoy.link.is_established())
    }

    /// Returns why the keeper must give up, if it must.
    pub fn handle(&mut self, cx: &mut Context, id: EnvoyId, event: EnvoyEvent) -> Option<ExitInfo> {
        // Envoy's admin port answers for the newcomer while there is one.
        let admin_is_its_own = !matches!(self.beside, Restart::Newcomer(_));
        let envoy = self.all_mut().find(|envoy| envoy.id == id)?;
        match event {
            EnvoyEvent::Spawned { pid, epoch } => envoy.process = Some((pid, epoch)),
            EnvoyEvent::Pulse => envoy.pulse(),
            EnvoyEvent::Listeners(names) if admin_is_its_own => envoy.listeners = names,
            EnvoyEvent::Connections(count) => envoy.counted(cx.now, count),
            EnvoyEvent::Live if envoy.doom.is_none() && !envoy.live => {
                envoy.live = true;
                self.went_live(cx, id);
            }
            // Its signals and its count of connections would be the wrapper's.
            EnvoyEvent::Wrapped if !envoy.live => {
                envoy.dismiss(cx, EnvoyCommand::Kill, WRAPPED);
                let words = format!("Envoy {WRAPPED}");
                return self.is_serving(id).then_some(ExitInfo { status: exit::CONFIG, words });
            }
            EnvoyEvent::Displaced => self.displaced(cx, id),
            EnvoyEvent::Exited(death) => return self.exited(cx, id, death),
            EnvoyEvent::Listeners(_) | EnvoyEvent::Live | EnvoyEvent::Wrapped => {}
        }
        None
    }

    fn went_live(&mut self, cx: &mut Context, id: EnvoyId) {
        match std::mem::take(&mut self.beside) {
            Restart::Newcomer(mut newcomer) if newcomer.id == id => {
                if let Some(envoy) = self.serving.take() {
                    cx.info(format!("{id} has taken over, and {} drains", envoy.id));
                    newcomer.listeners.clone_from(&envoy.listeners);
                    self.beside = Restart::Draining { envoy, since: cx.now };
                }
                cx.count(Count::Restart { succeeded: true });
                self.serving = Some(newcomer);
            }
            beside => {
                cx.info(format!("{id} is serving"));
                self.beside = beside;
            }
        }
        self.good = self.serving.as_ref().map(|envoy| envoy.bootstrap.clone());
        self.next_listing = cx.now;
        self.restart.reset();
        self.cold_start.reset();
    }

    fn displaced(&mut self, cx: &mut Context, id: EnvoyId) {
        if self.other().is_none()
            && let Some(envoy) = self.serving.take_if(|envoy| envoy.id == id)
        {
            let cause = "the new Envoy died as it took over";
            self.cold_start.fail_aloud(cx, "starting another Envoy", cause);
            self.cold_start.retry_now();
            self.beside = Restart::Draining { envoy, since: cx.now };
        }
    }

    fn exited(&mut self, cx: &mut Context, id: EnvoyId, mut death: ExitInfo) -> Option<ExitInfo> {
        let Some(envoy) = self.serving.take_if(|envoy| envoy.id == id) else {
            match std::mem::take(&mut self.beside) {
                Restart::Newcomer(newcomer) => self.newcomer_failed(cx, newcomer, death),
                Restart::Draining { envoy, .. } => {
                    cx.info(format!("{id} has ended: it {}", envoy.doom.unwrap_or(death.words)));
                }
                beside => self.beside = beside,
            }
            return None;
        };
        if let Restart::Newcomer(newcomer) = &mut self.beside {
            newcomer.dismiss(cx, EnvoyCommand::Kill, "lost its parent");
        }
        match &envoy.doom {
            Some(why) if envoy.is_frozen() => death.words = format!("{why}, and {}", death.words),
            Some(_) => return None,
            None => {}
        }
        self.cold_start.fail(cx, format!("Envoy {}", death.words));
        if envoy.live {
            self.cold_start.retry_now();
        }
        cx.warn(format!("{id} {}", death.words));
        cx.count(Count::Crash);
        self.crashes.retain(|at| cx.now - *at < CRASH_WINDOW);
        self.crashes.push(cx.now);
        let words = format!("Envoy crashed five times in a minute; the last one {}", death.words);
        (self.crashes.len() >= MAX_CRASHES).then_some(ExitInfo { words, ..death })
    }

    /// Keeps an eye on the Envoys that exist.
    pub fn supervise(&mut self, cx: &mut Context) {
        self.all_mut().for_each(|envoy| envoy.take_pulse(cx));
        match &mut self.beside {
            Restart::Newcomer(envoy) => {
                // It would take over without what it refused, and within moments.
                if let Some(error) = envoy.link.rejections.reasons.values().next() {
                    let why = format!("refused its configuration: {error}");
                    envoy.dismiss(cx, EnvoyCommand::Kill, &why);
                } else if cx.due(envoy.started + NEWCOMER_DEADLINE) {
                    envoy.dismiss(cx, EnvoyCommand::Kill, "was not ready in 12s");
                }
                return;
            }
            Restart::Draining { envoy, since } => {
                if cx.due(*since + cx.settings.drain_timeout) {
                    envoy.dismiss(cx, EnvoyCommand::End, "reached --drain-timeout");
                } else if envoy.is_empty(cx) {
                    envoy.dismiss(cx, EnvoyCommand::End, "had no connection left");
                }
            }
            _ => {}
        }
        let required = &cx.settings.required_listeners;
        if let Some(envoy) = self.serving.as_ref().filter(|it| it.live && !required.is_empty()) {
            let complete = required.iter().all(|name| envoy.has_listener(name));
            if cx.every(&mut self.next_listing, LISTENER_POLL * if complete { 8 } else { 1 }) {
                envoy.order(cx, EnvoyCommand::ListListeners);
            }
        }
    }
}
