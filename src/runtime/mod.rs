//! The one loop: it feeds events to the state machine, and hands its actions to the edges.

mod errands;
mod execute;
mod inputs;
mod log;
mod systemd;

use std::future::pending;
use std::io;
use std::time::{Instant, SystemTime};

use hyper::StatusCode;
use tokio::sync::mpsc;

use self::execute::Adapters;
use self::log::EventLog;
use self::systemd::Systemd;
use crate::config::Config;
use crate::http::metrics::Metrics;
use crate::http::server::{self, Query, Route};
use crate::model::health::Condition;
use crate::supervisor::Supervisor;
use crate::supervisor::protocol::{Action, EnvoyId, Event, Events};

const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

struct Runtime {
    machine: Supervisor,
    edges: Adapters,
    metrics: Metrics,
    journal: EventLog,
    systemd: Systemd,
}

/// Supervises Envoy, and returns the exit status.
pub async fn run(config: Config, listener: Option<std::net::TcpListener>) -> io::Result<u8> {
    let (sender, mut inbox) = mpsc::unbounded_channel();
    let events = Events(sender);
    // Signals are arranged before any child exists.
    inputs::forward_signals(events.clone())?;
    // Tokio panics if it has no blocking thread and cannot start one. `main` has this one stay.
    tokio::task::spawn_blocking(|| {});
    let first = inputs::watch_sources(&config, events.clone())?;
    let (asker, mut queries) = mpsc::channel(1);
    if let Some(listener) = listener {
        listener.set_nonblocking(true)?;
        tokio::spawn(server::serve(listener.try_into()?, asker.clone()));
    }
    let mut driver = Runtime {
        machine: Supervisor::new(config.settings.clone(), Instant::now(), fastrand::u64(..), first),
        metrics: Metrics::new(&config.settings.sources),
        edges: Adapters::start(config, events)?,
        journal: EventLog::default(),
        systemd: Systemd::new(),
    };
    loop {
        let deadline = driver.machine.deadline().into_iter().chain(driver.systemd.deadline()).min();
        let (event, query) = tokio::select! {
            biased;
            Some(event) = inbox.recv() => (event, None),
            event = driver.edges.fetched() => (event, None),
            () = sleep_until(deadline) => (Event::Tick, None),
            Some(query) = queries.recv() => (Event::Tick, Some(query)),
        };
        if let Some(status) = driver.step(event).await {
            return Ok(status);
        }
        if let Some(query) = query {
            driver.answer(query);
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
    async fn step(&mut self, event: Event) -> Option<u8> {
        self.edges.observe(&event);
        for action in self.machine.handle(Instant::now(), event) {
            match action {
                Action::Note(level, text) => self.journal.note(level, text),
                Action::Count(count) => self.metrics.count(count),
                Action::Exit(status, farewell) => {
                    self.systemd.tell(&self.machine.health(), &self.machine.readiness());
                    self.edges.errands.take_leave(farewell).await;
                    return Some(status);
                }
                action => self.edges.perform(action).await,
            }
        }
        let health = self.machine.health();
        self.systemd.tell(&health, &self.machine.readiness());
        self.journal.health(&health);
        None
    }

    fn answer(&self, (route, reply): Query) {
        let page = match route {
            Route::Health => server::verdict(&self.machine.health()),
            Route::Ready => server::verdict(&self.machine.readiness()),
            Route::Live => server::verdict(&Condition::ok("The keeper's loop runs.")),
            Route::Metrics => {
                let report = self.machine.report(SystemTime::now());
                server::page(StatusCode::OK, OPENMETRICS, self.metrics.render(&report))
            }
            Route::Status => {
                let mut report = self.machine.report(SystemTime::now());
                report.events = self.journal.recent();
                let fleet = self.edges.fleet.clone();
                tokio::spawn(async move {
                    for generation in &mut report.generations {
                        generation.connections = fleet.connections(EnvoyId(generation.id)).await;
                    }
                    reply.send(server::json(StatusCode::OK, &report))
                });
                return;
            }
        };
        // The client may have left.
        let _ = reply.send(page);
    }
}
