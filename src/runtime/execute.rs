//! Carries out the supervisor's actions, and turns the adapters' results into events.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::os::unix::net::UnixListener;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use keeper_core::bootstrap::Bootstrap;
use keeper_core::envoy::{
    Configuration, EnvoyCommand, EnvoyEvent, ExitInfo, RestartCause, RestartError,
};
use keeper_core::ids::{EnvoyId, RunId};
use keeper_core::notice::Notice;
use keeper_core::saved::{SavedProcess, SavedResources, SavedState};
use keeper_core::supervisor::Supervisor;
use keeper_core::supervisor::action::{Action, Cleanup, RunningEnvoy, Spawn};
use keeper_core::supervisor::event::Event;
use keeper_core::supervisor::settings::Settings;
use keeper_core::token::Token;
use keeper_core::xds::TypeUrl;
use keeper_host::config::Config;
use keeper_host::config::bootstrap::BootstrapConfig;
use keeper_host::config::consul::GrpcConfig;
use tokio::task::{AbortHandle, spawn_local};

use super::consul::ConsulTasks;
use super::events::Events;
use super::host::launcher;
use crate::bootstrap::Loader;
use crate::envoy::command::Launcher;
use crate::envoy::handover::{self, Side};
use crate::envoy::hot_restart::RestartDomain;
use crate::envoy::process::EnvoyProcess;
use crate::process::children::Reaper;
use crate::process::reexec;
use crate::xds::cache::Cache;
use crate::xds::content::Snapshot;
use crate::xds::probe::{InitialRequest, probe};
use crate::xds::relay::{Relay, RelayEvent};
use crate::xds::stream::ResponseSource;

/// The adapters, and the tasks that are running on them.
pub struct Adapters {
    shared: Rc<Shared>,
    runs: Vec<(RunId, AbortHandle)>,
    /// The cache to replay, and the revision of it that the supervisor has been told of.
    kept: Rc<RefCell<Cache>>,
    reported: Option<u64>,
    kept_files: Vec<(TypeUrl, Snapshot)>,
    /// What the supervisor has been told of each Envoy's configuration, and at which revision.
    configurations: BTreeMap<EnvoyId, (u64, Option<Configuration>)>,
}

/// What the tasks work with.
struct Shared {
    events: Events,
    grpc: GrpcConfig,
    relay: Rc<Relay>,
    launcher: Launcher,
    loader: Loader,
    consul: ConsulTasks,
    replay_limit: usize,

    processes: RefCell<BTreeMap<EnvoyId, Rc<EnvoyProcess>>>,
}

impl Adapters {
    /// Nothing is reaped until the caller starts [`Self::reaper`].
    pub fn new(
        config: Config,
        source: &BootstrapConfig,
        settings: &Settings,
        (listener, socket): (UnixListener, String),
        events: Events,
    ) -> io::Result<Self> {
        let reaper = Reaper::default();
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
            launcher: launcher(&config, settings, reaper.clone(), socket),
            loader: Loader::new(source, &config, reaper),
            consul: ConsulTasks::new(&config),
            replay_limit: config.replay_limit,

            grpc: config.grpc,
            processes: RefCell::default(),
        };
        Ok(Self {
            shared: Rc::new(shared),
            runs: Vec::new(),
            kept: Rc::default(),
            reported: Some(0),
            kept_files: Vec::new(),
            configurations: BTreeMap::new(),
        })
    }

    /// Takes over the Envoys and the cache of an earlier keeper. Returns what became of each Envoy.
    pub fn restore(&mut self, state: SavedState, supervisor: &Supervisor) -> Vec<Event> {
        let shared = self.shared.clone();
        let snapshots =
            state.cache.into_iter().filter_map(|SavedResources(type_url, fd, length)| {
                let file: std::fs::File = reexec::inherited(fd)?;
                Some((type_url, Snapshot { file: file.into(), length }))
            });
        self.keep(Rc::new(Cache::restore(shared.replay_limit, snapshots.collect()).into()));
        let source = supervisor.replay_source();
        // A domain that is dropped removes its shared memory, so all are kept until the end.
        let mut domains = BTreeMap::new();
        let mut newest = BTreeMap::new();
        for saved in state.processes {
            let id = saved.id;
            let base_id = saved.base_id;
            let existing = || Rc::new(RestartDomain::existing(base_id));
            let domain = domains.entry(base_id).or_insert_with(existing).clone();
            let parent = newest.get(&base_id);
            if let Some(process) = EnvoyProcess::restore(
                saved,
                reexec::inherited,
                &shared.launcher.reaper,
                domain,
                parent,
            ) {
                let cache = if source == Some(id) { self.kept.clone() } else { shared.new_cache() };
                spawn_local(shared.clone().monitor(id, process, cache));
                newest.extend(shared.process(id).map(|process| (base_id, process)));
            }
        }
        newest.values().for_each(|process| process.hold_child_socket());
        let ended =
            ExitInfo { status: 137, message: "ended while the keeper started again".into() };
        let events_of = |id| {
            let events = match shared.process(id) {
                Some(process) => vec![EnvoyEvent::Spawned(process.info())],
                None => vec![EnvoyEvent::Lost, EnvoyEvent::Exited(ended.clone())],
            };
            events.into_iter().map(move |event| Event::Envoy(id, event))
        };
        supervisor.envoy_ids().into_iter().flat_map(events_of).collect()
    }

    pub fn reaper(&self) -> &Reaper {
        &self.shared.launcher.reaper
    }

    pub fn saved_processes(&self) -> Vec<SavedProcess> {
        self.shared.processes.borrow().iter().map(|(id, process)| process.save(*id)).collect()
    }

    /// Keeps each variable that holds one of `tokens` from every later run of Envoy.
    pub fn hide<'a>(&self, tokens: impl Iterator<Item = &'a Token>) {
        tokens.for_each(|token| self.shared.launcher.private.add(token));
    }

    pub fn kept_files(&self) -> &[(TypeUrl, Snapshot)] {
        &self.kept_files
    }

    fn keep(&mut self, cache: Rc<RefCell<Cache>>) {
        self.kept = cache;
        self.reported = None;
    }

    /// Returns the events for what has changed in the caches since the last call.
    pub fn cache_events(&mut self) -> Vec<Event> {
        let mut events = Vec::from_iter(self.kept_cache_event());
        let processes = self.shared.processes.borrow();
        self.configurations.retain(|id, _| processes.contains_key(id));
        for (id, cache) in
            processes.keys().filter_map(|id| Some((*id, self.shared.relay.cache(*id)?)))
        {
            let cache = cache.borrow();
            let (revision, told) = self.configurations.entry(id).or_default();
            if std::mem::replace(revision, cache.revision()) != cache.revision() {
                let now = cache.configuration();
                if told.replace(now.clone()).as_ref() != Some(&now) {
                    events.push(Event::Envoy(id, EnvoyEvent::Configured(now)));
                }
            }
        }
        events
    }

    fn kept_cache_event(&mut self) -> Option<Event> {
        let cache = self.kept.borrow();
        if self.reported.replace(cache.revision()) == Some(cache.revision()) {
            return None;
        }
        self.kept_files = cache.snapshots();
        Some(Event::CacheChanged(cache.state()))
    }

    pub fn execute(&mut self, action: Action) {
        let shared = self.shared.clone();
        match action {
            Action::ConnectStream { stream, token, addresses } => {
                let targets = shared.grpc.targets(&addresses.own, &addresses.newest);
                shared.relay.connect(stream, ResponseSource::Consul { token, targets });
            }
            Action::ReplayStream(stream) => {
                shared.relay.connect(stream, ResponseSource::Replay(self.kept.clone()));
            }
            Action::KeepCache(envoy) => {
                shared.relay.cache(envoy).into_iter().for_each(|cache| self.keep(cache));
            }
            Action::EndStream(stream) => shared.relay.end(stream),
            Action::ProbeToken { run, envoy, token, addresses } => self.run(run, async move {
                let targets = shared.grpc.targets(&addresses.own, &addresses.newest);
                let initial_request = shared.relay.initial_request(envoy);
                let initial_request =
                    initial_request.unwrap_or_else(|| InitialRequest::of(&addresses.own, None));
                let result =
                    probe(&shared.relay.dialer, &targets, initial_request, Some(&token)).await;
                Event::TokenProbed(run, result)
            }),
            Action::FetchBootstrap { run, token, after } => self.run(run, async move {
                Event::BootstrapFetched(run, shared.loader.load(token.as_ref(), after).await)
            }),
            Action::Validate { run, parent, bootstrap, age, cause } => self.run(run, async move {
                Event::Validated(run, shared.validate(&parent, age, &bootstrap, cause).await)
            }),
            Action::Spawn(spawn) => drop(spawn_local(shared.run_envoy(spawn))),
            Action::Compare { child, parent, cause } => drop(spawn_local(async move {
                let missing = shared.compare(&child, &parent, cause).await;
                shared.events.send(Event::Compared(child.id, missing));
            })),
            Action::AllowHandover(child) => {
                if let Some(process) = shared.process(child) {
                    process.protect_from_oom_kill();
                }
                shared.relay.allow_handover(child);
            }
            Action::Envoy(id, EnvoyCommand::Ping) => shared.relay.ping(id),
            Action::Envoy(id, EnvoyCommand::ReadLeaf) => {
                let judged = shared.relay.cache(id).and_then(|cache| cache.borrow().certificates());
                shared.events.send(Event::Envoy(id, EnvoyEvent::Leaf(judged)));
            }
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
                self.run(run, async move { shared.consul.execute(run, request).await });
            }
            Action::Cancel(run) => {
                self.runs.iter().filter(|(id, _)| *id == run).for_each(|(_, task)| task.abort());
            }
            // The loop carries these two out itself.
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

    fn side(&self, envoy: &RunningEnvoy) -> Option<Side> {
        let mut dependencies = self.relay.cache(envoy.id)?.borrow().dependencies();
        dependencies.merge(&envoy.bootstrap.dependencies);
        Some(Side { process: self.process(envoy.id)?, dependencies })
    }

    async fn validate(
        &self,
        parent: &RunningEnvoy,
        age: Duration,
        bootstrap: &Arc<Bootstrap>,
        cause: RestartCause,
    ) -> Result<(), RestartError> {
        let Some((side, cache)) = self.side(parent).zip(self.relay.cache(parent.id)) else {
            return Err(RestartError::Child("has no parent to replace".into()));
        };
        if cause == RestartCause::TokenIfFree
            && let Some(cost) = handover::cost(&side, || cache.borrow().not_sent_again()).await
        {
            return Err(RestartError::WouldLose(cost));
        }
        handover::check_start(&self.launcher, side, age, bootstrap, cause).await
    }

    /// What `child` is still missing before it may take over from `parent`.
    async fn compare(
        &self,
        child: &RunningEnvoy,
        parent: &RunningEnvoy,
        cause: RestartCause,
    ) -> Option<String> {
        let gone = || Some("its parent".into());
        let (Some(own), Some(theirs)) = (self.relay.cache(child.id), self.relay.cache(parent.id))
        else {
            return gone();
        };
        let missing_from_consul = || own.borrow().missing(&theirs.borrow());
        if let Some(missing) = missing_from_consul() {
            return Some(missing);
        }
        let Some((before, parent)) = self.side(child).zip(self.side(parent)) else { return gone() };
        let missing = handover::check_handover(&before, &parent, cause).await;
        // Consul may have sent more while the Envoys were being asked.
        let has_changed =
            self.side(child).is_none_or(|now| now.dependencies != before.dependencies);
        missing.or_else(missing_from_consul).or(has_changed.then(|| "its latest update".into()))
    }

    fn new_cache(&self) -> Rc<RefCell<Cache>> {
        Rc::new(Cache::new(self.replay_limit).into())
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
                let cache = self.new_cache();
                self.monitor(id, process, cache).await;
            }
            Err(error) => {
                let info = ExitInfo { status: 127, message: self.launcher.failed(&error) };
                self.events.send(Event::Envoy(id, EnvoyEvent::Exited(info)));
            }
        }
    }

    /// Registers a running Envoy at once. The returned future ends with the process.
    fn monitor(
        self: Rc<Self>,
        id: EnvoyId,
        process: EnvoyProcess,
        cache: Rc<RefCell<Cache>>,
    ) -> impl Future<Output = ()> {
        let process = Rc::new(process);
        self.relay.allow(process.info().pid, id, cache);
        self.processes.borrow_mut().insert(id, process.clone());
        async move {
            let info = process.wait().await;
            self.relay.revoke(id);
            self.processes.borrow_mut().remove(&id);
            let is_cold_start = process.info().epoch == 0;
            let info = if is_cold_start { self.launcher.explain_exit(info).await } else { info };
            self.events.send(Event::Envoy(id, EnvoyEvent::Exited(info)));
        }
    }
}
