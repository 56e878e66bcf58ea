//! The one loop, which hands events to the supervisor and has the adapters carry out its actions.
//!
//! Only this layer makes [`Event`]s. Nothing in a step waits: slow work runs as a task, and its
//! result comes back as another event.

pub mod abstract_socket;
mod consul;
mod events;
mod execute;
pub mod host;
pub mod log;
pub mod log_queue;
mod merge;
mod metrics;
mod redirect;
pub mod resume;
mod routes;
mod saver;
mod sources;
mod systemd;
mod watch;
mod watchdog;

use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use keeper_core::notice::Notice;
use keeper_core::saved::SavedState;
use keeper_core::supervisor::Supervisor;
use keeper_core::supervisor::action::Action;
use keeper_core::supervisor::event::Event;
use keeper_core::supervisor::urgency::Urgency;
use keeper_host::config::Config;
use keeper_host::config::bootstrap::BootstrapConfig;
use keeper_host::http::server;
use nix::sys::signal::Signal;
use tokio::sync::mpsc;
use tokio::task::{JoinSet, spawn_local};

use self::events::Events;
use self::execute::Adapters;
use self::host::Host;
use self::log::EventLog;
use self::log_queue::LogQueue;
use self::merge::Merger;
use self::metrics::Metrics;
use self::resume::now;
use self::routes::{Query, Responder};
use self::saver::{Saver, Sockets};
use self::systemd::Systemd;
use self::watchdog::Watchdog;
use crate::process::memory;
use crate::process::reexec::{self, Inheritance};
use crate::process::signals::{self, Signals};
use crate::xds::relay;

/// How long the last lines of the log may hold an exec up.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(50);
/// How long an upgrade looks for a moment in which the exec cuts no health check short.
const CLIENTS_TIMEOUT: Duration = Duration::from_secs(1);
const COMMANDS: [Signal; 4] = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGUSR1];
/// A keeper has no known way to panic or to get stuck, so a build for tests does each on request.
const FAULTS: &[Signal] =
    if cfg!(debug_assertions) { &[Signal::SIGVTALRM, Signal::SIGPROF] } else { &[] };

/// The supervisor and all that surrounds it.
struct Runtime {
    supervisor: Supervisor,
    adapters: Adapters,
    metrics: Metrics,
    merger: Option<Rc<Merger>>,
    log: EventLog,
    systemd: Systemd,
    saver: Saver,
}

/// Supervises Envoy, and returns the exit status.
pub async fn run(
    config: Config,
    source: &BootstrapConfig,
    host: Host,
    log: &LogQueue,
    inherited: Option<&Inheritance>,
) -> Result<u8> {
    // Signals are arranged before any other thread or any child exists.
    let commands = Signals::new(COMMANDS.iter().chain(FAULTS).copied())?;
    let upgrades = Signals::new([Signal::SIGUSR2])?;
    let watchdog = Watchdog::start()?;
    // Tokio panics if it has no blocking thread and cannot start one, as under a limit on threads.
    // A blocking thread is therefore started now, and stays, since `main` lets no idle thread end.
    tokio::task::spawn_blocking(|| {});
    let (events, mut inbox) = Events::channel();
    let (asker, mut queries) = mpsc::channel(1);
    let saved = inherited.map(Inheritance::state).transpose()?;
    let mut runtime = Runtime::new(config, source, host, events, &asker, saved, log)?;
    if let Some(inherited) = inherited {
        runtime.metrics.set_own_crashes(inherited.crashes);
        runtime.report(&inherited.notice());
    }
    spawn_local(resume::forget_crashes());
    let mut upgrade_check = JoinSet::new();
    loop {
        watchdog.on_turn();
        let (event, query) = tokio::select! {
            biased;
            Some(event) = inbox.recv() => (event, None),
            Ok(signal) = commands.next() => {
                let status = runtime.handle(event_of(signal)).await;
                signals::dealt_with(signal);
                match status {
                    Some(status) => return Ok(status),
                    None => continue,
                }
            }
            () = sleep_for(runtime.time_to_deadline()) => (Event::Tick, None),
            Some(query) = queries.recv() => (Event::Tick, Some(query)),
            // Another SIGUSR2 waits in the kernel, if need be for the next keeper.
            Ok(_) = upgrades.next(), if upgrade_check.is_empty() => {
                let state = runtime.save().map_err(Into::into).and_then(|()| runtime.saver.copy());
                let check = resume::check_upgrade(runtime.adapters.reaper().clone(), state);
                upgrade_check.spawn_local(async { (check.await, Instant::now() + CLIENTS_TIMEOUT) });
                continue;
            }
            Some(Ok((checked, deadline))) = upgrade_check.join_next() => {
                if server::has_clients() && Instant::now() < deadline {
                    upgrade_check.spawn_local(async move {
                        tokio::time::sleep(Duration::from_millis(1)).await;
                        (checked, deadline)
                    });
                    continue;
                }
                signals::dealt_with(Signal::SIGUSR2);
                runtime.upgrade(checked, log);
                continue;
            }
        };
        if let Some(status) = runtime.handle(event).await {
            return Ok(status);
        }
        if let Some(query) = query {
            runtime.answer(query);
        }
    }
}

fn event_of(signal: Signal) -> Event {
    match signal {
        Signal::SIGTERM | Signal::SIGINT => Event::Stop,
        Signal::SIGHUP => Event::Reload,
        Signal::SIGUSR1 => Event::ReopenLogs,
        fault => {
            signals::dealt_with(fault);
            if fault == Signal::SIGPROF {
                std::thread::sleep(Duration::MAX);
            }
            panic!("a test asked for it")
        }
    }
}

/// Tokio would round even a span of zero up to the next millisecond.
async fn sleep_for(span: Duration) {
    if !span.is_zero() {
        tokio::time::sleep(span).await;
    }
}

/// Starts a keeper again that has failed after an exec, since an exit would end Envoy.
pub fn start_again(log: &LogQueue) -> ! {
    tracing::error!("Envoy serves on, and the keeper tries again");
    log.flush(FLUSH_TIMEOUT);
    reexec::retry()
}

impl Runtime {
    fn new(
        config: Config,
        source: &BootstrapConfig,
        mut host: Host,
        events: Events,
        queries: &mpsc::Sender<Query>,
        saved: Option<SavedState>,
        log: &LogQueue,
    ) -> Result<Self> {
        let first = sources::watch(&config, source, events.clone())?;
        let settings = host.settings(&config);
        let supervisor = match &saved {
            Some(state) => {
                let bootstraps = resume::read_bootstraps(state)?;
                Supervisor::restore(state, bootstraps, settings.clone(), now(), first)?
            }
            None => Supervisor::new(settings.clone(), now(), fastrand::u64(..), first),
        };
        let inherited = (saved.as_ref())
            .and_then(|state| Some((reexec::inherited(state.relay)?, state.relay_name.clone())));
        let relay = inherited.map_or_else(relay::bind, Ok)?;
        let mut runtime = Self {
            saver: Saver::new(Sockets {
                relay: relay.0.as_raw_fd(),
                relay_name: relay.1.clone(),
                listener: host.listener.as_ref().map(AsRawFd::as_raw_fd),
                socket: routes::serve(&mut host, config.socket.clone(), queries)?,
                abstract_socket: routes::serve_abstract(
                    saved.as_ref().and_then(|state| state.abstract_socket),
                    &config,
                    queries,
                ),
            }),
            metrics: Metrics::new(&settings.sources),
            merger: config.merge_metrics.then(|| Merger::new(config.app_metrics.clone())),
            systemd: Systemd::new(&config.env),
            adapters: Adapters::new(config, source, &settings, relay, events.clone())?,
            supervisor,
            log: EventLog::default(),
        };
        let Some(state) = saved else {
            runtime.adapters.reaper().start()?;
            return Ok(runtime);
        };
        let restored = runtime.adapters.restore(state, &runtime.supervisor);
        restored.into_iter().for_each(|event| events.send(event));
        // From here on, to return an error would drop the Envoys, which kills them.
        if let Err(error) = runtime.adapters.reaper().start() {
            tracing::error!("cannot start: {error}");
            start_again(log);
        }
        runtime.adapters.hide(runtime.supervisor.known_tokens());
        runtime.supervisor.resume().into_iter().for_each(|action| runtime.adapters.execute(action));
        signals::send_again(runtime.supervisor.is_stopping());
        events.send(Event::Tick);
        Ok(runtime)
    }

    fn time_to_deadline(&self) -> Duration {
        let own = self.saver.deadline().map(|at| at.saturating_duration_since(Instant::now()));
        let supervisors = self.supervisor.deadline().map(|at| at - now());
        own.into_iter().chain(supervisors).fold(watchdog::PERIOD, Duration::min)
    }

    /// Runs the checked program in place of this one. Returns only if the upgrade does not happen.
    fn upgrade(&mut self, checked: Result<PathBuf>, log: &LogQueue) {
        let error = match (checked, self.save()) {
            (Err(error), _) => format!("{error:#}"),
            (Ok(_), Err(error)) => format!("cannot save the state: {error}"),
            (Ok(program), Ok(())) => {
                log.flush(FLUSH_TIMEOUT);
                format!("cannot run {}: {}", program.display(), reexec::upgrade(&program))
            }
        };
        self.report(&Notice::UpgradeRefused { error });
    }

    fn save(&mut self) -> io::Result<()> {
        self.saver.save(&self.supervisor, &self.adapters)
    }

    fn answer(&self, query: Query) {
        let Self { supervisor, adapters, metrics, merger, log, .. } = self;
        Responder { supervisor, adapters, metrics, merger: merger.as_ref(), log }.answer(query);
    }

    /// Returns the exit status, once the supervisor has given one.
    async fn handle(&mut self, event: Event) -> Option<u8> {
        // The supervisor decides with the caches as they are now.
        let events: Vec<Event> = self.adapters.cache_events().into_iter().chain([event]).collect();
        for event in events.iter().filter(|event| !matches!(event, Event::Tick)) {
            tracing::trace!("event: {event:?}");
        }
        let urgency = events.iter().map(Urgency::of_event).fold(Urgency::Never, Urgency::max);
        let actions: Vec<Action> =
            events.into_iter().flat_map(|event| self.supervisor.handle(now(), event)).collect();
        let health = self.supervisor.health();
        let urgency = actions.iter().map(Urgency::of_action).fold(urgency, Urgency::max);
        self.saver.save_if_due(&self.supervisor, &self.adapters, urgency, &health);
        if actions.iter().any(|action| matches!(action, Action::Spawn(_) | Action::Validate { .. }))
        {
            self.adapters.hide(self.supervisor.known_tokens());
        }
        let mut exit = None;
        for action in actions {
            match action {
                Action::Report(notice) => self.report(&notice),
                Action::Exit(status, cleanup) => exit = Some((status, cleanup)),
                action => {
                    tracing::trace!("action: {action:?}");
                    self.adapters.execute(action);
                }
            }
        }
        self.systemd.tell(&health, &self.supervisor.readiness());
        self.log.on_health(health);
        let (status, cleanup) = exit?;
        for notice in self.adapters.clean_up(cleanup).await {
            self.report(&notice);
        }
        Some(status)
    }

    fn report(&mut self, notice: &Notice) {
        if let Notice::Serving(_) | Notice::Ended { .. } | Notice::SourceFailed { .. } = notice {
            // Each of these can leave much memory free. An Envoy's tasks end a moment after it.
            spawn_local(async {
                tokio::time::sleep(Duration::from_secs(1)).await;
                memory::trim_heap();
            });
        }
        self.metrics.count(notice);
        self.log.write(notice);
    }
}
