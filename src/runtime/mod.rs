//! The one loop. It feeds events to the supervisor, and has the adapters carry out its actions.
//!
//! Only this layer makes [`Event`]s. Nothing in a step waits: slow work runs as a task, and its
//! result comes back as another event.

pub mod bootstrap;
mod consul;
mod events;
mod execute;
pub mod host;
pub mod log;
mod routes;
mod sources;
mod systemd;

use std::future::pending;
use std::io;
use std::rc::Rc;
use std::time::Instant;

use tokio::sync::mpsc;

use self::events::Events;
use self::execute::Adapters;
use self::host::Host;
use self::log::EventLog;
use self::systemd::Systemd;
use crate::config::Config;
use crate::http::merge::Merger;
use crate::http::metrics::Metrics;
use crate::model::notice::Notice;
use crate::supervisor::Supervisor;
use crate::supervisor::action::Action;
use crate::supervisor::event::Event;

/// The supervisor and all that surrounds it.
struct Runtime {
    supervisor: Supervisor,
    adapters: Adapters,
    metrics: Metrics,
    merger: Option<Rc<Merger>>,
    log: EventLog,
    systemd: Systemd,
}

/// Supervises Envoy, and returns the exit status.
pub async fn run(config: Config, mut host: Host) -> io::Result<u8> {
    let (events, mut inbox) = Events::channel();
    // Signals are arranged before any child exists.
    sources::forward_signals(events.clone())?;
    // Tokio panics if it has no blocking thread and cannot start one, as under a limit on threads.
    // So one is started now. It stays, since `main` lets no idle thread end.
    tokio::task::spawn_blocking(|| {});
    let first = sources::watch(&config, events.clone())?;
    let (asker, mut queries) = mpsc::channel(1);
    routes::serve(&mut host, &asker)?;
    let settings = host.settings(&config);
    let mut runtime = Runtime {
        metrics: Metrics::new(&settings.sources),
        merger: config.common.merge_metrics.then(|| Merger::new(config.common.app_metrics.clone())),
        systemd: Systemd::new(&config.common.env),
        adapters: Adapters::start(config, &settings, events)?,
        supervisor: Supervisor::new(settings, Instant::now(), fastrand::u64(..), first),
        log: EventLog::default(),
    };
    loop {
        let deadline =
            runtime.supervisor.deadline().into_iter().chain(runtime.systemd.deadline()).min();
        let (event, query) = tokio::select! {
            biased;
            Some(event) = inbox.recv() => (event, None),
            () = sleep_until(deadline) => (Event::Tick, None),
            Some(query) = queries.recv() => (Event::Tick, Some(query)),
        };
        if let Some(status) = runtime.step(event).await {
            return Ok(status);
        }
        if let Some(query) = query {
            runtime.answer(query);
        }
    }
}

async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => pending().await,
    }
}

impl Runtime {
    /// Returns the exit status, once the supervisor has given one.
    async fn step(&mut self, event: Event) -> Option<u8> {
        let mut exit = None;
        for action in self.supervisor.handle(Instant::now(), event) {
            match action {
                Action::Report(notice) => self.report(&notice),
                Action::Exit(status, cleanup) => exit = Some((status, cleanup)),
                action => self.adapters.execute(action),
            }
        }
        let health = self.supervisor.health();
        self.systemd.tell(&health, &self.supervisor.readiness());
        self.log.on_health(health);
        let (status, cleanup) = exit?;
        for notice in self.adapters.clean_up(cleanup).await {
            self.report(&notice);
        }
        Some(status)
    }

    fn report(&mut self, notice: &Notice) {
        self.metrics.count(notice);
        self.log.write(notice);
    }
}
