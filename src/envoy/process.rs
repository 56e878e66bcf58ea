//! One Envoy process: starts it, carries out commands on it, and waits for its end.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::Signal;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::admin::Admin;
use super::admin_address;
use super::clients::Clients;
use super::command::Launcher;
use super::compare::Report;
use super::hot_restart::{self, RestartDomain};
use super::log::Log;
use super::room::Room;
use super::threads::Threads;
use super::workers::{self, Pings};
use crate::model::address::Address;
use crate::model::bootstrap::Bootstrap;
use crate::model::bootstrap::render::{Rendering, WORKERS};
use crate::model::envoy::{
    EnvoyCommand, EnvoyEvent, ExitInfo, ParentObservation, ProcessInfo, WorkersReport,
};
use crate::model::ids::EnvoyId;
use crate::model::saved::{NotedListeners, SavedPings, SavedProcess};
use crate::model::token::Token;
use crate::sys::cgroup::Cgroups;
use crate::sys::process::{Child, ExitStatus, Reaper};

/// How long an Envoy that is ended gets to flush its logs.
const FLUSH: Duration = Duration::from_millis(500);
/// The time between two readings of Envoy's threads. An idle worker wakes several times in it.
const THREADS_INTERVAL: Duration = Duration::from_secs(1);

/// A running Envoy, which is killed when this value is dropped.
pub struct EnvoyProcess {
    child: Child,
    /// An Envoy that an older keeper started has no log filter that this keeper knows of.
    log: Option<Log>,
    epoch: u32,
    pub(super) domain: Rc<RestartDomain>,
    parent: Weak<Self>,
    /// Where this Envoy's admin API listens.
    admin_address: Address,
    pub(super) admin: Admin,
    pub(super) clients: Clients,
    pings: Mutex<Pings>,
    /// The pings as they were after the last round. The state can be saved during a round, when
    /// `pings` is locked.
    saved_pings: Cell<SavedPings>,
    /// An Envoy that an older keeper started has no listener for pings.
    has_ping_listener: Cell<bool>,
    pub(super) last_report: RefCell<Option<Report>>,
    /// The room for a child of this Envoy.
    pub room: Room,
    /// Whether a pending SIGTERM will mean a finished handover. Anybody can send one earlier.
    shows_handover: Cell<bool>,
    /// Envoy's threads as they were before they may have got stuck.
    threads_at_last_run: Cell<Option<Threads>>,
    cgroups: Cgroups,
    oom_kills_before: u64,
}

impl EnvoyProcess {
    /// Starts an Envoy: cold, or as the child of `parent`.
    pub async fn spawn(
        launcher: &Launcher,
        bootstrap: &Arc<Bootstrap>,
        token: Option<Token>,
        parent: Option<Rc<Self>>,
    ) -> io::Result<Self> {
        let (domain, epoch) = match &parent {
            Some(parent) => (parent.domain.clone(), parent.epoch + 1),
            None => (Rc::new(RestartDomain::new()), 0),
        };
        let parents_admin = parent.as_ref().map(|parent| &parent.admin_address);
        let admin_address = admin_address::choose(bootstrap, parents_admin, domain.base_id)?;
        let rendering = Rendering {
            stream_token: token.clone().filter(|_| launcher.shares_token),
            token: token.clone(),
            chosen_admin: (bootstrap.admin.as_ref() != Some(&admin_address))
                .then(|| admin_address.clone()),
            is_child: parent.is_some(),
            workers_socket: Some(workers::socket_name(domain.base_id, epoch)),
            ..Rendering::default()
        };
        let (mut command, file) =
            launcher.command(bootstrap, rendering, hot_restart::blocked_signals()).await?;
        domain.prepare(&mut command, epoch).await;
        // Envoy would crash without shared memory, which may have been lost since the last start.
        if !launcher.hot_restart {
            command.arg("--disable-hot-restart");
        } else if parent.is_none()
            && let Err(error) = hot_restart::check_shared_memory()
        {
            tracing::warn!("Envoy starts without hot restarts: {error}");
            command.arg("--disable-hot-restart");
        }
        let (pipe, stderr) = io::pipe()?;
        command.stderr(stderr);
        if let Some(parent) = &parent {
            parent
                .shows_handover
                .set(hot_restart::terminate_pending(parent.child.pid) == Some(false));
        }
        let child = launcher.reaper.spawn(command, Some(file.as_raw_fd()))?;
        if parent.is_some() {
            child.set_expendable(true);
        }
        let secret = token.filter(|_| launcher.shares_token || bootstrap.repeats_token);
        let log = Some(Log::start(&launcher.reaper, pipe, secret)?);
        let parent = parent.as_ref().map(Rc::downgrade).unwrap_or_default();
        Ok(Self {
            log,
            parent,
            has_ping_listener: true.into(),
            ..Self::new(child, epoch, domain, admin_address, Arc::default())
        })
    }

    /// Takes charge of an Envoy that an earlier keeper in this process started. The result is
    /// `None` if that Envoy has ended meanwhile.
    pub fn restore(
        saved: SavedProcess,
        mut descriptor: impl FnMut(i32) -> Option<OwnedFd>,
        reaper: &Reaper,
        domain: Rc<RestartDomain>,
        parent: Option<&Rc<Self>>,
    ) -> Option<Self> {
        let ProcessInfo { pid, epoch, admin } = saved.info;
        let child = reaper.adopt(pid, Some(descriptor(saved.lifeline)?))?;
        // The earlier keeper may have ended in the middle of `kill_unless_serving`.
        child.signal(Signal::SIGCONT);
        let parent = parent.map(Rc::downgrade).unwrap_or_default();
        let log =
            saved.log.and_then(|log| Some(Log::restore(reaper, descriptor(log.pipe)?.into(), log)));
        let shows_handover = saved.shows_handover.into();
        Some(Self {
            parent,
            log,
            shows_handover,
            pings: Pings::new(pid, domain.base_id, epoch, saved.pings).into(),
            saved_pings: saved.pings.into(),
            ..Self::new(child, epoch, domain, admin, saved.listeners)
        })
    }

    pub fn save(&self, id: EnvoyId) -> Option<SavedProcess> {
        let (base_id, listeners) = (self.domain.base_id, self.clients.noted());
        Some(SavedProcess {
            id,
            info: self.info(),
            base_id,
            lifeline: self.child.lifeline()?,
            listeners,
            shows_handover: self.shows_handover.get(),
            log: self.log.as_ref().map(Log::save),
            pings: self.saved_pings.get(),
        })
    }

    fn new(
        child: Child,
        epoch: u32,
        domain: Rc<RestartDomain>,
        admin_address: Address,
        noted: Arc<NotedListeners>,
    ) -> Self {
        let cgroups = Cgroups::own();
        Self {
            clients: Clients::new(child.pid, admin_address.clone(), noted),
            pings: Pings::new(child.pid, domain.base_id, epoch, SavedPings::default()).into(),
            saved_pings: Cell::default(),
            admin: Admin::new(&admin_address, domain.base_id, epoch),
            child,
            log: None,
            epoch,
            domain,
            parent: Weak::new(),
            admin_address,
            threads_at_last_run: Cell::default(),
            has_ping_listener: false.into(),
            last_report: RefCell::default(),
            room: Room::default(),
            shows_handover: Cell::new(false),
            oom_kills_before: cgroups.oom_kills(),
            cgroups,
        }
    }

    /// Once a child may take over, the kernel must no longer kill it first if memory runs out.
    pub fn protect_from_oom_kill(&self) {
        self.child.set_expendable(false);
    }

    pub fn info(&self) -> ProcessInfo {
        ProcessInfo { pid: self.child.pid, epoch: self.epoch, admin: self.admin_address.clone() }
    }

    pub fn pid(&self) -> u32 {
        self.child.pid
    }

    /// Binds the socket of this Envoy's dead child, since this Envoy may still owe that child a
    /// reply.
    pub fn hold_child_socket(&self) {
        if let Err(error) = self.domain.hold_child_socket(self.epoch + 1) {
            tracing::warn!("cannot take the socket of a failed Envoy: {error}");
        }
    }

    pub async fn wait(&self) -> ExitInfo {
        let mut log = pin!(async {
            if let Some(log) = &self.log {
                log.keep_filtered().await;
            }
        });
        let mut has_log_ended = false;
        let exit = loop {
            tokio::select! {
                exit = self.child.wait() => break exit,
                () = &mut log, if !has_log_ended => has_log_ended = true,
            }
        };
        if let Some(parent) = self.parent.upgrade() {
            parent.hold_child_socket();
        }
        if !has_log_ended {
            // Envoy's last lines should come before the keeper's line about its end.
            let _ = timeout(FLUSH / 2, log).await;
        }
        let is_oom_killed = exit == ExitStatus::Signal(Signal::SIGKILL)
            && self.cgroups.oom_kills() > self.oom_kills_before;
        let message = match is_oom_killed.then(|| self.cgroups.memory_limit()).flatten() {
            Some(limit) => {
                format!("{exit} at the memory limit of {} MiB; raise the limit", limit.most >> 20)
            }
            None => exit.to_string(),
        };
        ExitInfo { status: exit.status(), message }
    }

    /// Carries out `command`, and returns the answer if the command is a question.
    pub async fn execute(&self, command: EnvoyCommand) -> Option<EnvoyEvent> {
        match command {
            EnvoyCommand::Kill => self.child.signal(Signal::SIGKILL),
            EnvoyCommand::KillUnlessServing => self.kill_unless_serving().await,
            EnvoyCommand::Terminate => {
                self.child.signal(Signal::SIGINT);
                let _ = timeout(FLUSH, self.child.wait()).await;
                self.child.signal(Signal::SIGKILL);
            }
            EnvoyCommand::ReopenLogs => self.child.signal(Signal::SIGUSR1),
            EnvoyCommand::DrainInbound | EnvoyCommand::DrainAll => {
                if let Err(error) = self.admin.drain(command == EnvoyCommand::DrainInbound).await {
                    tracing::warn!("cannot ask clients to leave, so waiting for them: {error}");
                }
            }
            EnvoyCommand::CheckLive => {
                return Some(EnvoyEvent::Live(self.admin.version_if_live().await));
            }
            EnvoyCommand::PingWorkers => return Some(EnvoyEvent::Workers(self.ping().await)),
            EnvoyCommand::CheckProgress => {
                return Some(EnvoyEvent::Progress(self.do_threads_run().await));
            }
            EnvoyCommand::ObserveHandover => {
                return Some(EnvoyEvent::Handover(self.observe().await));
            }
            EnvoyCommand::ListListeners => {
                return Some(EnvoyEvent::Listeners(self.listeners().await));
            }
            EnvoyCommand::ReadLeaf => return Some(EnvoyEvent::Leaf(self.admin.leaf().await.ok())),
            EnvoyCommand::CountConnections => {
                return Some(EnvoyEvent::Connections(self.count_connections().await));
            }
        }
        None
    }

    /// Stops Envoy before looking at it, so that it cannot take over between the look and the kill.
    async fn kill_unless_serving(&self) {
        self.child.signal(Signal::SIGSTOP);
        let mut is_safe = false;
        for _ in 0..100 {
            let Some(threads) = self.threads().await else { break };
            is_safe = threads.workers() == 0;
            if threads.is_stopped() || !is_safe {
                break;
            }
            sleep(Duration::from_millis(2)).await;
        }
        self.child.signal(if is_safe { Signal::SIGKILL } else { Signal::SIGCONT });
    }

    async fn threads(&self) -> Option<Threads> {
        Threads::of(self.child.pid).await
    }

    async fn ping(&self) -> Option<WorkersReport> {
        let mut pings = self.pings.lock().await;
        let report = pings.round().await;
        self.saved_pings.set(pings.save());
        report.filter(|report| *report != WorkersReport::Closed || self.has_ping_listener.get())
    }

    /// Whether someone has drained this Envoy's listeners through the admin port.
    pub(super) async fn is_drained(&self, bootstrap: &Bootstrap) -> bool {
        match self.ping().await {
            Some(WorkersReport::Draining) => !bootstrap.ends_keep_alive,
            report => report == Some(WorkersReport::Closed),
        }
    }

    /// Whether Envoy's threads still run. They are compared with the last reading that showed them
    /// running, since a throttled worker does too little in one interval.
    async fn do_threads_run(&self) -> Option<bool> {
        let before = match self.threads_at_last_run.take() {
            Some(threads) => threads,
            None => self.threads().await?,
        };
        sleep(THREADS_INTERVAL).await;
        let verdict = self.threads().await?.has_run_since(&before);
        self.threads_at_last_run.set((verdict != Some(true)).then_some(before));
        verdict
    }

    async fn observe(&self) -> ParentObservation {
        let pending = hot_restart::terminate_pending(self.child.pid);
        let stopped_listening = match self.clients.has_stopped_listening().await {
            Some(has_stopped) => has_stopped,
            None => self.has_ping_listener.get() && self.pings.lock().await.is_refused().await,
        };
        ParentObservation {
            terminate_pending: pending.filter(|_| self.shows_handover.get()),
            stopped_listening,
        }
    }

    async fn listeners(&self) -> Option<Vec<String>> {
        let listed = self.admin.listeners().await.ok();
        self.clients.note_listeners(listed.as_deref()).await;
        let names: Vec<String> = listed?.into_iter().map(|listener| listener.name).collect();
        self.has_ping_listener.set(names.iter().any(|name| name == WORKERS));
        Some(names)
    }

    pub async fn count_connections(&self) -> Option<usize> {
        let is_replaced = self.shows_handover.get()
            && hot_restart::terminate_pending(self.child.pid) == Some(true);
        let is_stuck = is_replaced && self.pings.lock().await.has_stuck_worker();
        self.clients.count(&self.admin, is_replaced, is_stuck).await
    }
}
