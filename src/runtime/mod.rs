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
pub mod resume;
mod routes;
mod sources;
mod systemd;

use std::future::pending;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;
use tokio::task::spawn_local;

use self::events::Events;
use self::execute::Adapters;
use self::host::Host;
use self::log::EventLog;
use self::resume::{Resumed, Saver};
use self::systemd::Systemd;
use crate::config::Config;
use crate::http::merge::Merger;
use crate::http::metrics::Metrics;
use crate::model::notice::Notice;
use crate::model::saved::{self, SavedState};
use crate::supervisor::Supervisor;
use crate::supervisor::action::Action;
use crate::supervisor::event::Event;
use crate::sys::log_queue::LogQueue;
use crate::sys::reexec;
use crate::xds::relay;

/// How a keeper comes to run.
pub struct Start {
    pub log: LogQueue,
    /// What an earlier keeper in this process saved.
    pub resumed: Option<Resumed>,
    /// Why that one ended.
    pub notice: Option<Notice>,
    pub own_crashes: u32,
}

/// The supervisor and all that surrounds it.
struct Runtime {
    supervisor: Supervisor,
    adapters: Adapters,
    metrics: Metrics,
    merger: Option<Rc<Merger>>,
    log: EventLog,
    systemd: Systemd,
    saver: Saver,
    fixed: Fixed,
}

/// The part of the saved state that never changes.
struct Fixed {
    started: u64,
    relay: RawFd,
    relay_name: String,
    listener: Option<RawFd>,
    socket: Option<RawFd>,
}

/// Supervises Envoy, and returns the exit status.
pub async fn run(config: Config, mut host: Host, start: Start) -> io::Result<u8> {
    let (events, mut inbox) = Events::channel();
    let (upgrader, upgrades) = mpsc::channel(1);
    // Signals are arranged before any child exists.
    sources::forward_signals(events.clone(), upgrader)?;
    // Tokio panics if it has no blocking thread and cannot start one, as under a limit on threads.
    // So one is started now. It stays, since `main` lets no idle thread end.
    tokio::task::spawn_blocking(|| {});
    let mut runtime = Runtime::new(config, &host, events, start.resumed)?;
    runtime.metrics.set_own_crashes(start.own_crashes);
    start.notice.inspect(|notice| runtime.report(notice));
    let (asker, mut queries) = mpsc::channel(1);
    routes::serve(&mut host, &asker)?;
    let mut checked_upgrades = runtime.check_upgrades(upgrades);
    spawn_local(async {
        tokio::time::sleep(resume::STABLE_AFTER).await;
        reexec::note_stable();
    });
    loop {
        let deadline =
            runtime.supervisor.deadline().into_iter().chain(runtime.systemd.deadline()).min();
        let (event, query) = tokio::select! {
            biased;
            Some(event) = inbox.recv() => (event, None),
            () = sleep_until(deadline) => (Event::Tick, None),
            Some(query) = queries.recv() => (Event::Tick, Some(query)),
            Some(checked) = checked_upgrades.recv() => {
                runtime.upgrade(checked, &start.log);
                continue;
            }
        };
        // The supervisor decides with the cache as it is now.
        for event in runtime.adapters.cache_news().into_iter().chain([event]) {
            if let Some(status) = runtime.step(event).await {
                return Ok(status);
            }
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
    fn new(
        config: Config,
        host: &Host,
        events: Events,
        mut resumed: Option<Resumed>,
    ) -> io::Result<Self> {
        let first = sources::watch(&config, events.clone())?;
        let inherited = resumed.as_mut().and_then(|Resumed { state, descriptors, .. }| {
            Some((descriptors.take(state.relay)?, state.relay_name.clone()))
        });
        let relay = inherited.map_or_else(relay::bind, Ok)?;
        let settings = host.settings(&config);
        let mut runtime = Self {
            fixed: Fixed {
                started: resumed
                    .as_ref()
                    .map_or(resume::monotonic().as_millis() as u64, |it| it.state.started),
                relay: relay.0.as_raw_fd(),
                relay_name: relay.1.clone(),
                listener: host.listener.as_ref().map(AsRawFd::as_raw_fd),
                socket: host.socket.as_ref().map(AsRawFd::as_raw_fd),
            },
            metrics: Metrics::new(&settings.sources),
            merger: config
                .common
                .merge_metrics
                .then(|| Merger::new(config.common.app_metrics.clone())),
            systemd: Systemd::new(&config.common.env),
            adapters: Adapters::new(config, &settings, relay, events.clone())?,
            supervisor: Supervisor::new(settings, Instant::now(), fastrand::u64(..), first),
            log: EventLog::default(),
            saver: Saver::default(),
        };
        if let Some(resumed) = resumed {
            runtime.resume(resumed).into_iter().for_each(|event| events.send(event));
        }
        runtime.adapters.reaper().start()?;
        Ok(runtime)
    }

    /// Returns what has happened since the state was saved.
    fn resume(&mut self, mut resumed: Resumed) -> Vec<Event> {
        let clock = resumed.clock();
        let mut events = self.adapters.restore(&mut resumed.state, &mut resumed.descriptors);
        self.supervisor.restore(resumed.state.supervisor, clock);
        if resumed.was_told_to_stop && !self.supervisor.is_stopping() {
            events.push(Event::Stop);
        }
        events
    }

    /// Asks the new file after each SIGUSR2, one at a time, and passes its answers on.
    fn check_upgrades(
        &self,
        mut signals: mpsc::Receiver<()>,
    ) -> mpsc::Receiver<Result<PathBuf, String>> {
        let ((answers, checked), reaper) = (mpsc::channel(1), self.adapters.reaper().clone());
        spawn_local(async move {
            while signals.recv().await.is_some() {
                let _ = answers.send(resume::check_upgrade(reaper.clone()).await).await;
            }
        });
        checked
    }

    /// It returns only if the upgrade does not happen.
    fn upgrade(&mut self, checked: Result<PathBuf, String>, log: &LogQueue) {
        let error = match (checked, self.save()) {
            (Err(error), _) => error,
            (Ok(_), Err(error)) => format!("cannot save the state: {error}"),
            (Ok(program), Ok(())) => {
                log.flush(Duration::from_millis(50));
                format!("cannot run {}: {}", program.display(), reexec::upgrade(&program))
            }
        };
        self.report(&Notice::UpgradeRefused { error });
    }

    fn save(&mut self) -> io::Result<()> {
        let files = self.adapters.kept_files();
        let state = SavedState {
            version: saved::VERSION,
            started: self.fixed.started,
            relay: self.fixed.relay,
            relay_name: self.fixed.relay_name.clone(),
            listener: self.fixed.listener,
            socket: self.fixed.socket,
            processes: self.adapters.saved_processes(),
            cache: files
                .iter()
                .map(|(type_url, file)| (type_url.clone(), file.as_raw_fd()))
                .collect(),
            supervisor: self.supervisor.save(),
        };
        self.saver.save(state, files.iter().map(|(_, file)| file.clone()).collect())
    }

    /// Returns the exit status, once the supervisor has given one.
    async fn step(&mut self, event: Event) -> Option<u8> {
        let actions = self.supervisor.handle(Instant::now(), event);
        // Before acting, so that no crash leaves something done that the next keeper does not know.
        if let Err(error) = self.save() {
            tracing::debug!("cannot save the state, until the next step: {error}");
        }
        let mut exit = None;
        for action in actions {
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
