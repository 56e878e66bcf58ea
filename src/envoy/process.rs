//! Follows each Envoy from its start to its end, and reports what happens to it.

use std::collections::HashMap;
use std::future::pending;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::sys::signal::Signal;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::admin::Admin;
use super::command::{Flushed, Launcher};
use super::connections::Sockets;
use super::hot_restart::{RestartDomain, dismissed};
use crate::locked;
use crate::model::bootstrap::Bootstrap;
use crate::supervisor::protocol::{
    EnvoyCommand, EnvoyEvent, EnvoyId, Event, Events, ExitInfo, Spawn,
};
use crate::sys::cgroup::Cgroups;
use crate::sys::process::{Child, Exit};

const QUICK: Duration = Duration::from_millis(2);
const SLOW: Duration = Duration::from_secs(1);

pub struct Processes {
    launcher: Launcher,
    cgroups: Cgroups,
    events: Events,
    members: Mutex<HashMap<EnvoyId, Arc<EnvoyProcess>>>,
}

struct EnvoyProcess {
    child: Child,
    epoch: u32,
    lineage: Arc<RestartDomain>,
    admin: Admin,
    sockets: Arc<tokio::sync::Mutex<Sockets>>,
    /// Rung on xDS traffic, after which a starting Envoy may be live.
    stirred: Notify,
}

impl Processes {
    pub fn new(launcher: Launcher, events: Events) -> Arc<Self> {
        Arc::new(Self { launcher, cgroups: Cgroups::own(), events, members: Mutex::default() })
    }

    fn member(&self, id: EnvoyId) -> Option<Arc<EnvoyProcess>> {
        locked(&self.members).get(&id).cloned()
    }

    fn report(&self, id: EnvoyId, event: EnvoyEvent) {
        self.events.send(Event::Envoy(id, event));
    }

    pub fn stir(&self, id: EnvoyId) {
        if let Some(member) = self.member(id) {
            member.stirred.notify_one();
        }
    }

    pub async fn connections(&self, id: EnvoyId) -> Option<usize> {
        timeout(SLOW, self.member(id)?.ask(Sockets::connections)).await.ok()?
    }

    /// Whether `serving` can be replaced.
    pub async fn vet(
        &self,
        serving: EnvoyId,
        bootstrap: &Bootstrap,
        token_only: bool,
    ) -> Result<(), String> {
        let serving = self.member(serving).ok_or("the serving Envoy has ended")?;
        self.cgroups.check_room(serving.child.pid)?;
        // Its ports must be noted while it still listens on them.
        serving.has_stopped_listening().await;
        // Envoy's check takes as long as the restart. It is left out only where `serving` shows
        // that it would pass: the same program, on the same bootstrap, with no file to lose.
        if token_only && !bootstrap.reads_files() && self.launcher.is_run_by(serving.child.pid) {
            return Ok(());
        }
        self.launcher.validate(bootstrap).await
    }

    pub async fn spawn(self: &Arc<Self>, Spawn { id, parent, bootstrap, token }: Spawn) {
        let parent = parent.and_then(|id| Some((id, self.member(id)?)));
        let (lineage, epoch) = match &parent {
            Some((_, parent)) => (parent.lineage.clone(), parent.epoch + 1),
            None => (Arc::new(RestartDomain::new()), 0),
        };
        match self.launcher.spawn(&bootstrap, token.as_ref(), &lineage, epoch).await {
            Ok((child, flushed)) => {
                self.report(id, EnvoyEvent::Spawned { pid: child.pid, epoch });
                let admin = Admin(bootstrap.admin.reachable());
                let sockets = Arc::new(Sockets::new(child.pid, admin.0.clone()).into());
                let member = Arc::new(EnvoyProcess {
                    child,
                    epoch,
                    lineage,
                    admin,
                    sockets,
                    stirred: Notify::new(),
                });
                locked(&self.members).insert(id, member.clone());
                tokio::spawn(self.clone().follow(id, member, parent, flushed));
            }
            Err(error) => {
                let death = ExitInfo { status: 127, words: self.launcher.failed(&error) };
                self.report(id, EnvoyEvent::Exited(death));
            }
        }
    }

    async fn follow(
        self: Arc<Self>,
        id: EnvoyId,
        member: Arc<EnvoyProcess>,
        mut parent: Option<(EnvoyId, Arc<EnvoyProcess>)>,
        flushed: Flushed,
    ) {
        let oom_kills = self.cgroups.oom_kills();
        let start = async {
            self.await_live(id, &member, parent.as_ref().map(|(_, parent)| parent.as_ref())).await;
            parent = None;
            self.report(id, EnvoyEvent::Live);
            pending().await
        };
        let exit = tokio::select! { exit = member.child.wait() => exit, exit = start => exit };
        if parent.is_some()
            && let Err(error) = member.lineage.stand_in_for(member.epoch)
        {
            tracing::warn!("cannot take the socket of the failed Envoy: {error}");
        }
        let _ = timeout(SLOW / 4, flushed).await;
        locked(&self.members).remove(&id);
        drop(member);
        self.report(id, EnvoyEvent::Exited(self.death(exit, oom_kills)));
        // It may have told its parent to drain just before it died.
        if let Some((id, parent)) = parent
            && patiently(15 * SLOW, || parent.has_stopped_listening()).await
        {
            self.report(id, EnvoyEvent::Displaced);
        }
    }

    async fn await_live(&self, id: EnvoyId, member: &EnvoyProcess, parent: Option<&EnvoyProcess>) {
        let mut pause = SLOW;
        loop {
            let stirred = timeout(pause, member.stirred.notified()).await.is_ok();
            pause = if stirred { QUICK } else { SLOW.min(pause * 3 / 2) };
            match member.admin.is_live(member.lineage.base_id, member.epoch).await {
                Some(true) => break,
                // Name lookups can keep a sound Envoy from the relay for a long time.
                Some(false) => self.report(id, EnvoyEvent::Pulse),
                None => {}
            }
            // Whatever its admin port says, one that has taken over must not be killed as late.
            if let Some(parent) = parent
                && dismissed(parent.child.pid)
                && parent.has_stopped_listening().await
            {
                return;
            }
        }
        if let Some(parent) = parent {
            // Some sandboxes do not show pending signals. There the time limit has to do.
            patiently(2 * SLOW, async || dismissed(parent.child.pid)).await;
        }
    }

    fn death(&self, exit: Exit, oom_kills_before: u64) -> ExitInfo {
        let starved =
            exit == Exit::Signal(Signal::SIGKILL) && self.cgroups.oom_kills() > oom_kills_before;
        let words = match self.cgroups.limit().filter(|_| starved) {
            Some(limit) => {
                format!("{exit} at the memory limit of {} MiB; raise the limit", limit.mib)
            }
            None => exit.to_string(),
        };
        ExitInfo { status: exit.status(), words }
    }

    pub fn order(self: &Arc<Self>, id: EnvoyId, order: EnvoyCommand) {
        let Some(member) = self.member(id) else { return };
        let fleet = self.clone();
        tokio::spawn(async move {
            match order {
                EnvoyCommand::Kill => member.child.signal(Signal::SIGKILL),
                EnvoyCommand::ReopenLogs => member.child.signal(Signal::SIGUSR1),
                EnvoyCommand::End => {
                    member.child.signal(Signal::SIGINT);
                    let _ = timeout(SLOW / 2, member.child.wait()).await;
                    member.child.signal(Signal::SIGKILL);
                }
                EnvoyCommand::DrainInbound => {
                    if let Err(error) = member.admin.drain_inbound().await {
                        tracing::warn!("cannot ask clients to leave, so waiting for them: {error}");
                    }
                }
                EnvoyCommand::ListListeners => {
                    if let Some(names) = member.admin.listeners().await {
                        fleet.report(id, EnvoyEvent::Listeners(names));
                    }
                }
                EnvoyCommand::ReadLeaf => {
                    if let Some(expiring) = member.admin.leaf_is_expiring().await {
                        fleet.events.send(Event::Leaf { expiring });
                    }
                }
                EnvoyCommand::CountConnections => {
                    let count = member.ask(Sockets::connections).await;
                    fleet.report(id, EnvoyEvent::Connections(count));
                }
            }
        });
    }
}

impl EnvoyProcess {
    async fn has_stopped_listening(&self) -> bool {
        self.ask(Sockets::has_stopped_listening).await == Some(true)
    }

    /// Reads `/proc` off the loop's thread, one reading at a time.
    async fn ask<T: Send + 'static>(
        &self,
        question: fn(&mut Sockets) -> io::Result<T>,
    ) -> Option<T> {
        let mut sockets = self.sockets.clone().lock_owned().await;
        tokio::task::spawn_blocking(move || question(&mut sockets)).await.ok()?.ok()
    }
}

/// Asks ever more slowly, until the answer is yes or `limit` has passed.
async fn patiently<F: Future<Output = bool>>(limit: Duration, ask: impl Fn() -> F) -> bool {
    let (end, mut pause) = (Instant::now() + limit, QUICK);
    while !ask().await {
        if Instant::now() >= end {
            return false;
        }
        sleep(pause).await;
        pause = (SLOW / 10).min(pause * 3 / 2);
    }
    true
}
