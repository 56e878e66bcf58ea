//! The Envoy generations: one serves, and at most one other starts or drains beside it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::context::{Context, Retry};
use super::envoy::Envoy;
use super::protocol::{Action, Death, EnvoyEvent, EnvoyId, Order, Spawn};
use super::settings::Rotation;
use crate::bootstrap::Bootstrap;
use crate::metrics::Count;
use crate::token::Token;

/// After 15 s Envoy stops waiting for its endpoints, and would take over without them.
const NEWCOMER_DEADLINE: Duration = Duration::from_secs(12);
/// A parent sends a lost reply again after a second, and the next child must not get it.
const AFTER_FAILED_NEWCOMER: Duration = Duration::from_millis(1500);
/// The kill of a newcomer that refuses its configuration can lose the race with its handover, so
/// it is not risked again soon unless something changes.
const AFTER_REFUSAL: Duration = Duration::from_secs(3600);
const CRASH_WINDOW: Duration = Duration::from_secs(60);
const MAX_CRASHES: usize = 5;
const LISTENER_POLL: Duration = Duration::from_millis(250);

/// What goes on beside the serving Envoy.
#[derive(Default)]
pub enum Beside {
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

/// What a new Envoy would start with.
pub struct Wanted<'a> {
    pub bootstrap: &'a Arc<Bootstrap>,
    pub token: Option<&'a Token>,
    /// Why no restart should begin just now.
    pub hindrance: Option<&'a str>,
}

pub struct Generations {
    pub serving: Option<Envoy>,
    pub beside: Beside,
    /// The last bootstrap that an Envoy served on.
    good: Option<Arc<Bootstrap>>,
    /// A reason to replace every Envoy up to this one, which bootstrap and token do not show.
    owed: Option<(EnvoyId, &'static str)>,
    pub restart: Retry,
    /// Why the last serving Envoy ended, until another serves.
    pub cold_start: Retry,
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
            beside: Beside::Nothing,
            good: None,
            owed: None,
            restart: Retry::default(),
            cold_start: Retry::default(),
            calm_at: now,
            crashes: Vec::new(),
            spawned: 0,
            next_listing: now,
        }
    }

    pub fn other(&self) -> Option<&Envoy> {
        match &self.beside {
            Beside::Newcomer(envoy) | Beside::Draining { envoy, .. } => Some(envoy),
            _ => None,
        }
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut Envoy> {
        let other = match &mut self.beside {
            Beside::Newcomer(envoy) | Beside::Draining { envoy, .. } => Some(envoy),
            _ => None,
        };
        self.serving.iter_mut().chain(other)
    }

    pub fn is_serving(&self, id: EnvoyId) -> bool {
        self.serving.as_ref().is_some_and(|envoy| envoy.id == id)
    }

    pub fn is_fed(&self) -> bool {
        self.serving.as_ref().is_some_and(|envoy| envoy.link.is_fed())
    }

    pub fn reload(&mut self) {
        self.owed = Some((EnvoyId(self.spawned), "SIGHUP asked for it"));
        self.restart.hurry();
    }

    /// Why the serving Envoy should be replaced. Waiting restarts merge because this is derived.
    pub fn why_restart(&self, cx: &Context, wanted: &Wanted) -> Option<&'static str> {
        let serving = self.serving.as_ref().filter(|envoy| envoy.live)?;
        if !Arc::ptr_eq(&serving.bootstrap, wanted.bootstrap)
            && serving.bootstrap != *wanted.bootstrap
        {
            Some("the bootstrap changed")
        } else if cx.settings.rotation == Rotation::HotRestart
            && serving.token.as_ref() != wanted.token
        {
            Some("the token changed")
        } else {
            self.owed.filter(|(last, _)| serving.id <= *last).map(|(_, why)| why)
        }
    }

    /// Why a restart that is wanted cannot begin.
    pub fn obstacle(&self, cx: &Context, wanted: &Wanted) -> Option<String> {
        let serving = self.serving.as_ref()?;
        if let Some(cause) = &cx.settings.no_hot_restart {
            return Some(cause.clone());
        }
        if let Beside::Draining { envoy, .. } = &self.beside {
            return Some(format!("{} is still draining; it starts once that has ended", envoy.id));
        }
        // What Consul says of one proxy tells nothing about another.
        if serving.bootstrap.proxy == wanted.bootstrap.proxy {
            if !serving.link.is_fed() {
                return Some("Consul does not answer; it starts once Consul does".into());
            }
            // The serving Envoy still has the last good version of what it refused.
            if !serving.link.rejections.is_empty() && serving.bootstrap == *wanted.bootstrap {
                return Some(
                    "a new Envoy would lack what this one refused; mend that first".into(),
                );
            }
        }
        wanted.hindrance.map(str::to_owned)
    }

    pub fn vetted(&mut self, cx: &mut Context, result: Result<(), String>) {
        let Beside::Vetting(bootstrap) = &self.beside else { return };
        self.beside = match result {
            Ok(()) => Beside::Vetted(bootstrap.clone()),
            Err(cause) => {
                self.restart_failed(cx, &cause);
                Beside::Nothing
            }
        };
    }

    fn restart_failed(&mut self, cx: &mut Context, cause: &str) {
        self.restart.fail_aloud(cx, "Envoy was not hot-restarted, and serves on", cause);
        cx.count(Count::Restart { succeeded: false });
    }

    /// Returns the last death once Envoy has crashed too often.
    pub fn handle(&mut self, cx: &mut Context, id: EnvoyId, event: EnvoyEvent) -> Option<Death> {
        // Envoy's admin port answers for the newcomer while there is one.
        let admin_is_its_own = !matches!(self.beside, Beside::Newcomer(_));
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
            EnvoyEvent::Displaced => self.displaced(cx, id),
            EnvoyEvent::Exited(death) => return self.exited(cx, id, death),
            EnvoyEvent::Listeners(_) | EnvoyEvent::Live => {}
        }
        None
    }

    fn went_live(&mut self, cx: &mut Context, id: EnvoyId) {
        match std::mem::take(&mut self.beside) {
            Beside::Newcomer(mut newcomer) if newcomer.id == id => {
                if let Some(envoy) = self.serving.take() {
                    cx.info(format!("{id} has taken over, and {} drains", envoy.id));
                    newcomer.listeners.clone_from(&envoy.listeners);
                    self.beside = Beside::Draining { envoy, since: cx.now };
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
            self.cold_start.fail_aloud(
                cx,
                "starting another Envoy",
                "the new Envoy died as it took over",
            );
            self.cold_start.hurry();
            self.beside = Beside::Draining { envoy, since: cx.now };
        }
    }

    fn exited(&mut self, cx: &mut Context, id: EnvoyId, mut death: Death) -> Option<Death> {
        let Some(envoy) = self.serving.take_if(|envoy| envoy.id == id) else {
            match std::mem::take(&mut self.beside) {
                Beside::Newcomer(newcomer) => self.newcomer_failed(cx, newcomer, death),
                Beside::Draining { envoy, .. } => {
                    cx.info(format!("{id} has ended: it {}", envoy.doom.unwrap_or(death.words)));
                }
                beside => self.beside = beside,
            }
            return None;
        };
        if let Beside::Newcomer(newcomer) = &mut self.beside {
            newcomer.dismiss(cx, Order::Kill, "lost its parent");
        }
        match &envoy.doom {
            Some(why) if envoy.is_frozen() => death.words = format!("{why}, and {}", death.words),
            Some(_) => return None,
            None => {}
        }
        self.cold_start.fail(cx, format!("Envoy {}", death.words));
        if envoy.live {
            self.cold_start.hurry();
        }
        cx.warn(format!("{id} {}", death.words));
        cx.count(Count::Crash);
        self.crashes.retain(|at| cx.now - *at < CRASH_WINDOW);
        self.crashes.push(cx.now);
        (self.crashes.len() >= MAX_CRASHES).then_some(death)
    }

    fn newcomer_failed(&mut self, cx: &mut Context, newcomer: Envoy, death: Death) {
        let why = newcomer.doom.unwrap_or(death.words);
        let consul = newcomer.link.retry.cause.map(|it| format!(" ({it})")).unwrap_or_default();
        self.restart_failed(cx, &format!("the new Envoy {why}{consul}"));
        self.calm_at = cx.now + AFTER_FAILED_NEWCOMER;
        if !newcomer.link.rejections.is_empty() {
            self.restart.hold_until(cx.now + AFTER_REFUSAL);
        }
        self.owed = Some((newcomer.id, "a failed restart took the admin port"));
    }

    /// Keeps an eye on the Envoys that exist.
    pub fn supervise(&mut self, cx: &mut Context) {
        self.all_mut().for_each(|envoy| envoy.take_pulse(cx));
        match &mut self.beside {
            Beside::Newcomer(envoy) => {
                // It would take over without what it refused, and within moments.
                if let Some(error) = envoy.link.rejections.values().next() {
                    let why = format!("refused its configuration: {error}");
                    envoy.dismiss(cx, Order::Kill, &why);
                } else if cx.due(envoy.started + NEWCOMER_DEADLINE) {
                    envoy.dismiss(cx, Order::Kill, "was not ready in 12s");
                }
                return;
            }
            Beside::Draining { envoy, since } => {
                if cx.due(*since + cx.settings.drain_timeout) {
                    envoy.dismiss(cx, Order::End, "reached --drain-timeout");
                } else if envoy.is_empty(cx) {
                    envoy.dismiss(cx, Order::End, "had no connection left");
                }
            }
            _ => {}
        }
        let required = &cx.settings.required_listeners;
        if let Some(envoy) = self.serving.as_ref().filter(|it| it.live && !required.is_empty()) {
            let complete = required.iter().all(|name| envoy.has_listener(name));
            if cx.every(&mut self.next_listing, LISTENER_POLL * if complete { 8 } else { 1 }) {
                envoy.order(cx, Order::ListListeners);
            }
        }
    }

    /// Starts an Envoy if none serves, or if the serving one should be replaced.
    pub fn start(&mut self, cx: &mut Context, wanted: &Wanted) {
        let vetted = match std::mem::take(&mut self.beside) {
            Beside::Vetted(bootstrap) => Some(bootstrap),
            beside => {
                self.beside = beside;
                None
            }
        };
        let Some(serving) = &mut self.serving else { return self.start_cold(cx, wanted) };
        if self.good.is_none() && serving.bootstrap != *wanted.bootstrap {
            return serving.dismiss(cx, Order::Kill, "never served, and has a newer bootstrap");
        }
        let serving = serving.id;
        let Some(why) = self.why_restart(cx, wanted) else { return self.restart.reset() };
        if !matches!(self.beside, Beside::Nothing) || self.obstacle(cx, wanted).is_some() {
            return;
        }
        if vetted.as_ref() == Some(wanted.bootstrap) {
            let newcomer = self.spawn(cx, Some(serving), wanted.bootstrap, wanted.token);
            cx.info(format!("hot-restarting into {}, because {why}", newcomer.id));
            self.beside = Beside::Newcomer(newcomer);
        } else if self.restart.due(cx) && cx.due(self.calm_at) {
            self.beside = Beside::Vetting(wanted.bootstrap.clone());
            cx.act(Action::Vet { serving, bootstrap: wanted.bootstrap.clone() });
        }
    }

    fn start_cold(&mut self, cx: &mut Context, wanted: &Wanted) {
        // A dying newcomer still holds the admin port.
        if matches!(self.beside, Beside::Newcomer(_)) || !self.cold_start.due(cx) {
            return;
        }
        // After a crash is no time to try a bootstrap that has never served.
        let bootstrap = self.good.clone().unwrap_or_else(|| wanted.bootstrap.clone());
        self.serving = Some(self.spawn(cx, None, &bootstrap, wanted.token));
    }

    fn spawn(
        &mut self,
        cx: &mut Context,
        parent: Option<EnvoyId>,
        bootstrap: &Arc<Bootstrap>,
        token: Option<&Token>,
    ) -> Envoy {
        self.spawned += 1;
        let (id, token) = (EnvoyId(self.spawned), token.cloned());
        cx.act(Action::Spawn(Spawn {
            id,
            parent,
            bootstrap: bootstrap.clone(),
            token: token.clone(),
        }));
        Envoy::new(cx.now, id, bootstrap.clone(), token)
    }
}
