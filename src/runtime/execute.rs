//! Carries out the supervisor's actions, and turns the adapters' results into events.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::rc::Rc;

use tokio::task::{AbortHandle, spawn_local};

use super::bootstrap::Loader;
use super::consul::ConsulTasks;
use super::events::Events;
use super::host::launcher;
use crate::config::Config;
use crate::config::consul::GrpcConfig;
use crate::envoy::command::Launcher;
use crate::envoy::process::EnvoyProcess;
use crate::model::envoy::{EnvoyEvent, ExitInfo, RestartError};
use crate::model::ids::{EnvoyId, RunId};
use crate::model::notice::Notice;
use crate::supervisor::action::{Action, Cleanup, Spawn};
use crate::supervisor::event::Event;
use crate::supervisor::settings::Settings;
use crate::sys::process::Reaper;
use crate::xds::cache::Cache;
use crate::xds::probe::probe;
use crate::xds::relay::{self, Relay, RelayEvent};
use crate::xds::stream::Upstream;

/// The adapters, and the tasks that are running on them.
pub struct Adapters {
    shared: Rc<Shared>,
    runs: Vec<(RunId, AbortHandle)>,
}

/// What the tasks work with.
struct Shared {
    events: Events,
    grpc: GrpcConfig,
    relay: Rc<Relay>,
    launcher: Launcher,
    loader: Loader,
    consul: ConsulTasks,
    processes: RefCell<HashMap<EnvoyId, Rc<EnvoyProcess>>>,
}

impl Adapters {
    pub fn start(config: Config, settings: &Settings, events: Events) -> io::Result<Self> {
        let reaper = Reaper::default();
        reaper.start()?;
        let (listener, socket) = relay::bind()?;
        let sender = events.clone();
        let report = move |envoy, event| {
            sender.send(match event {
                RelayEvent::Pong => Event::Envoy(envoy, EnvoyEvent::Pong),
                RelayEvent::Wrapped => Event::Envoy(envoy, EnvoyEvent::Wrapped),
                RelayEvent::Stream(stream, event) => Event::Stream(envoy, stream, event),
            });
        };
        let shared = Shared {
            events,
            relay: Relay::start(listener, settings.recheck_interval, report)?,
            launcher: launcher(&config.common, settings, reaper.clone(), socket),
            loader: Loader::new(&config.bootstrap, &config.common, reaper),
            consul: ConsulTasks::new(&config.common),
            grpc: config.common.grpc,
            processes: RefCell::default(),
        };
        Ok(Self { shared: Rc::new(shared), runs: Vec::new() })
    }

    pub fn execute(&mut self, action: Action) {
        let shared = self.shared.clone();
        match action {
            Action::ConnectStream { stream, token, routes } => {
                let targets = shared.grpc.targets(&routes.own, &routes.newest);
                shared.relay.connect(stream, Upstream::Consul { token, targets });
            }
            Action::EndStream(stream) => shared.relay.end(stream),
            Action::ProbeToken { run, token, routes } => self.run(run, async move {
                let targets = shared.grpc.targets(&routes.own, &routes.newest);
                let result = probe(&shared.relay.dialer, &targets, &routes.own, Some(&token)).await;
                Event::TokenProbed(run, result)
            }),
            Action::FetchBootstrap { run, token, after } => self.run(run, async move {
                Event::BootstrapFetched(run, shared.loader.load(token.as_ref(), after).await)
            }),
            Action::Validate { run, parent, bootstrap, token_only } => self.run(run, async move {
                let result = match shared.process(parent) {
                    Some(parent) => {
                        parent.check_restart(&shared.launcher, &bootstrap, token_only).await
                    }
                    None => Err(RestartError::Child("has no parent to replace".into())),
                };
                Event::Validated(run, result)
            }),
            Action::Spawn(spawn) => drop(spawn_local(shared.run_envoy(spawn))),
            Action::Compare { child, parent } => {
                if let (Some(own), Some(theirs)) =
                    (shared.relay.cache(child), shared.relay.cache(parent))
                {
                    shared
                        .events
                        .send(Event::Compared(child, own.borrow().lacks(&theirs.borrow())));
                }
            }
            Action::AllowHandover(child) => shared.relay.allow_handover(child),
            Action::Envoy(id, command) => drop(spawn_local(async move {
                let answer = match shared.process(id) {
                    Some(process) => process.execute(command).await,
                    None => command.unanswered(),
                };
                if let Some(answer) = answer {
                    shared.events.send(Event::Envoy(id, answer));
                }
            })),
            Action::Consul(run, request) => {
                self.run(run, async move { shared.consul.execute(run, request).await })
            }
            Action::Cancel(run) => {
                self.runs.iter().filter(|(id, _)| *id == run).for_each(|(_, task)| task.abort());
            }
            // These are the loop's own.
            Action::Report(_) | Action::Exit(..) => {}
        }
    }

    /// Runs `work` as a task, and sends the event that it ends in.
    fn run(&mut self, run: RunId, work: impl Future<Output = Event> + 'static) {
        let events = self.shared.events.clone();
        self.runs.retain(|(_, task)| !task.is_finished());
        self.runs.push((run, spawn_local(async move { events.send(work.await) }).abort_handle()));
    }

    pub fn process(&self, id: EnvoyId) -> Option<Rc<EnvoyProcess>> {
        self.shared.process(id)
    }

    pub async fn clean_up(&self, cleanup: Cleanup) -> Vec<Notice> {
        self.shared.consul.clean_up(cleanup).await
    }
}

impl Shared {
    fn process(&self, id: EnvoyId) -> Option<Rc<EnvoyProcess>> {
        self.processes.borrow().get(&id).cloned()
    }

    /// Starts an Envoy, and follows it to its end.
    async fn run_envoy(self: Rc<Self>, Spawn { id, parent, bootstrap, token }: Spawn) {
        let spawned = match parent.map(|parent| self.process(parent)) {
            Some(None) => Err(io::Error::other("its parent has ended")),
            parent => {
                EnvoyProcess::spawn(&self.launcher, &bootstrap, token, parent.flatten()).await
            }
        };
        match spawned {
            Ok(process) => {
                self.events.send(Event::Envoy(id, EnvoyEvent::Spawned(process.info())));
                self.monitor(id, process, Cache::default()).await;
            }
            Err(error) => {
                let info = ExitInfo { status: 127, message: self.launcher.failed(&error) };
                self.events.send(Event::Envoy(id, EnvoyEvent::Exited(info)));
            }
        }
    }

    /// Makes a running Envoy known at once. The future ends with the process.
    fn monitor(
        self: Rc<Self>,
        id: EnvoyId,
        process: EnvoyProcess,
        cache: Cache,
    ) -> impl Future<Output = ()> {
        let process = Rc::new(process);
        self.relay.allow(process.info().pid, id, cache);
        self.processes.borrow_mut().insert(id, process.clone());
        async move {
            let info = process.wait().await;
            self.relay.revoke(id);
            self.processes.borrow_mut().remove(&id);
            self.events.send(Event::Envoy(id, EnvoyEvent::Exited(info)));
        }
    }
}
