//! One Envoy process: starts it, carries out commands on it, and waits for its end.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::{Rc, Weak};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use keeper_core::address::Address;
use keeper_core::bootstrap::Bootstrap;
use keeper_core::bootstrap::render::Rendering;
use keeper_core::envoy::{
    ClientCount, EnvoyCommand, EnvoyEvent, ExitInfo, ParentObservation, ProcessInfo,
};
use keeper_core::ids::EnvoyId;
use keeper_core::look::Look;
use keeper_core::saved::{NotedListeners, SavedProcess};
use keeper_core::token::Token;
use keeper_host::procfs::read_proc;
use keeper_host::sync::locked;
use nix::sys::signal::Signal;
use tokio::time::{sleep, timeout};

use super::admin::Admin;
use super::cgroup::Cgroups;
use super::clients::Clients;
use super::command::Launcher;
use super::compare::Report;
use super::hot_restart::{self, RestartDomain};
use super::threads::{self, Threads};
use super::{admin_address, room, statistics};
use crate::process::children::{Child, ExitStatus, Reaper};

/// How long an Envoy that is ended gets to flush its logs.
const FLUSH: Duration = Duration::from_millis(500);

/// A running Envoy, which is killed when this value is dropped.
pub struct EnvoyProcess {
    child: Child,
    epoch: u32,
    pub(super) domain: Rc<RestartDomain>,
    parent: Weak<Self>,
    /// Where this Envoy's admin API listens.
    admin_address: Address,
    pub(super) admin: Admin,
    pub(super) clients: Clients,
    threads: Arc<Mutex<Threads>>,
    has_read_statistics: Cell<bool>,
    pub(super) last_report: RefCell<Option<Report>>,

    /// Whether a pending SIGTERM will mean a finished handover. Anybody can send one earlier.
    shows_handover: Cell<bool>,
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
            token,
            chosen_admin: (bootstrap.admin.as_ref() != Some(&admin_address))
                .then(|| admin_address.clone()),
            is_child: parent.is_some(),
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
        if let Some(parent) = &parent {
            parent
                .shows_handover
                .set(hot_restart::terminate_pending(parent.child.pid) == Some(false));
        }
        let child = launcher.reaper.spawn(command, Some(file.as_raw_fd()))?;
        if parent.is_some() {
            child.set_expendable(true);
        }
        let parent = parent.as_ref().map(Rc::downgrade).unwrap_or_default();
        Ok(Self { parent, ..Self::new(child, epoch, domain, admin_address, Arc::default()) })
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
        let child = reaper.adopt(pid, descriptor(saved.lifeline)?)?;
        // The earlier keeper may have ended in the middle of `kill_unless_serving`.
        child.signal(Signal::SIGCONT);
        let parent = parent.map(Rc::downgrade).unwrap_or_default();
        let shows_handover = saved.shows_handover.into();
        Some(Self {
            parent,
            shows_handover,
            ..Self::new(child, epoch, domain, admin, saved.listeners)
        })
    }

    pub fn save(&self, id: EnvoyId) -> SavedProcess {
        let base_id = self.domain.base_id;
        let listeners = self.clients.noted();
        SavedProcess {
            id,
            info: self.info(),
            base_id,
            lifeline: self.child.lifeline(),
            listeners,
            shows_handover: self.shows_handover.get(),
        }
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
            threads: Arc::new(Threads::new(child.pid).into()),
            has_read_statistics: Cell::new(false),
            admin: Admin::new(&admin_address, domain.base_id, epoch),
            child,
            epoch,
            domain,
            parent: Weak::new(),
            admin_address,
            last_report: RefCell::default(),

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
        let exit = self.child.wait().await;
        if let Some(parent) = self.parent.upgrade() {
            parent.hold_child_socket();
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
            EnvoyCommand::Look => return Some(EnvoyEvent::Looked(self.look().await)),
            EnvoyCommand::ReadStatistics => {
                let reading = statistics::read(&self.admin, !self.has_read_statistics.get()).await;
                self.has_read_statistics.update(|has_read| has_read || reading.is_ok());
                return Some(EnvoyEvent::Statistics(reading));
            }
            EnvoyCommand::ObserveHandover => {
                return Some(EnvoyEvent::Handover(self.observe().await));
            }
            EnvoyCommand::ListListeners => {
                return Some(EnvoyEvent::Listeners(self.listeners().await));
            }
            EnvoyCommand::CountConnections | EnvoyCommand::CountEstablishedConnections => {
                let is_stuck = command == EnvoyCommand::CountEstablishedConnections;
                return Some(EnvoyEvent::Connections(self.count_connections(is_stuck).await));
            }
            // The relay has the connection and the certificates, so these two go there.
            EnvoyCommand::Ping | EnvoyCommand::ReadLeaf => return command.unanswered(),
        }
        None
    }

    /// Stops Envoy before looking at it, so that it cannot take over between the look and the kill.
    async fn kill_unless_serving(&self) {
        self.child.signal(Signal::SIGSTOP);
        let pid = self.child.pid;
        let mut is_safe = false;
        for _ in 0..100 {
            let read = move || Ok((threads::are_stopped(pid)?, threads::workers(pid)?));
            let Ok((is_stopped, workers)) = read_proc("a child's threads", read).await else {
                break;
            };
            is_safe = workers.is_empty();
            if is_stopped || !is_safe {
                break;
            }
            sleep(Duration::from_millis(2)).await;
        }
        self.child.signal(if is_safe { Signal::SIGKILL } else { Signal::SIGCONT });
    }

    /// Looks at Envoy from outside, which adds nothing to what Envoy does.
    async fn look(&self) -> Option<Look> {
        let pid = self.child.pid;
        let threads = self.threads.clone();
        let connections = self.clients.connections.clone();
        let look = read_proc("Envoy's threads and listeners", move || {
            Ok(Look {
                threads: locked(&threads).look()?,
                closed: locked(&connections).closed_listeners()?,
                without_file: None,
                is_out_of_descriptors: room::is_out_of_descriptors(pid),
            })
        });
        let look = look.await.ok()?;
        Some(Look { without_file: self.clients.listener_without_file().await, ..look })
    }

    async fn observe(&self) -> ParentObservation {
        let pending = hot_restart::terminate_pending(self.child.pid);
        let terminate_pending = pending.filter(|_| self.shows_handover.get());
        let stopped_listening = self.clients.has_stopped_listening().await;
        ParentObservation { terminate_pending, stopped_listening }
    }

    pub(super) async fn listeners(&self) -> Option<Vec<String>> {
        let listed = self.admin.listeners().await.ok();
        self.clients.note_listeners(listed.as_deref()).await;
        Some(listed?.into_iter().map(|listener| listener.name).collect())
    }

    pub async fn count_connections(&self, has_stuck_worker: bool) -> Option<ClientCount> {
        let is_replaced = self.shows_handover.get()
            && hot_restart::terminate_pending(self.child.pid) == Some(true);
        self.clients.count(is_replaced, has_stuck_worker).await
    }
}
