//! The two checks of a hot restart: before the child starts, and before it may take over.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use keeper_core::bootstrap::Bootstrap;
use keeper_core::dependencies::Dependencies;
use keeper_core::envoy::{RestartCause, RestartError};
use keeper_core::policy::AUTO_PATIENCE;
use keeper_core::text::one_line;
use tokio::time::{Instant, sleep};

use super::command::Launcher;
use super::compare::{Report, changed_file};
use super::process::EnvoyProcess;
use super::{hot_restart, room};

/// How long the parent's report stays valid while its child starts.
const REPORT_LIFE: Duration = Duration::from_secs(5);

/// An Envoy, and what its configuration depends on.
pub struct Side {
    pub process: Rc<EnvoyProcess>,
    pub dependencies: Dependencies,
}

/// Checks that a child on `bootstrap` can replace `parent`, which has run for `age`.
pub async fn check_start(
    launcher: &Launcher,
    parent: Side,
    age: Duration,
    bootstrap: &Arc<Bootstrap>,
    cause: RestartCause,
) -> Result<(), RestartError> {
    let process = parent.process.clone();
    process.domain.check_layout().map_err(|error| RestartError::Unsupported(error.to_string()))?;
    let had_child = process.admin.set_may_lose_port(true).await;
    let checked = check_replaceable(launcher, parent, age, bootstrap, cause).await;
    process.admin.set_may_lose_port(had_child || checked.is_ok()).await;
    checked
}

/// What a hot restart would cost that is only there for a new token. The text is a clause.
pub async fn cost(parent: &Side, not_sent_again: impl Fn() -> Option<String>) -> Option<String> {
    if let Some(host) = parent.dependencies.dns_hosts.first() {
        let name = one_line(&host.hostname);
        return Some(format!("a new Envoy would hold the admin port while it looks up {name}"));
    }
    if parent.dependencies.has_sds {
        return Some("a new Envoy would hold the admin port while it waits for SDS".into());
    }
    if hot_restart::ends_at_handover(parent.process.pid()) {
        return Some(
            "Envoy's wrapper has unblocked SIGTERM, so Envoy would not drain; write it for bash"
                .into(),
        );
    }
    let began = Instant::now();
    let deadline = began + AUTO_PATIENCE;
    let resent = async {
        while not_sent_again().is_some() && Instant::now() < deadline {
            sleep(began.elapsed() / 8).await;
        }
        not_sent_again()
    };
    match tokio::join!(resent, parent.process.clients.count_lasting(deadline)) {
        (Some(resource), _) => Some(format!("Consul has not sent {resource} again")),
        (None, None) => Some("Envoy's connections cannot be counted".into()),
        (None, Some(0)) => None,
        (None, Some(count)) => Some(format!("Envoy has lasting connections ({count})")),
    }
}

async fn check_replaceable(
    launcher: &Launcher,
    parent: Side,
    age: Duration,
    bootstrap: &Arc<Bootstrap>,
    cause: RestartCause,
) -> Result<(), RestartError> {
    let pid = parent.process.pid();
    let room = async {
        room::check(pid, None).await.map_err(|no_room| RestartError::NoRoom(no_room.advice()))
    };
    let loss = async { if cause.is_optional() { loss(&parent, age, cause).await } else { None } };
    let (room, loss, is_same_program) = tokio::join!(room, loss, launcher.is_run_by(pid));
    room?;
    // Envoy's validation takes as long as the restart itself. The keeper skips it only where the
    // parent shows that it would pass: the program and the bootstrap are the same, and name no file
    // that could have changed.
    let Dependencies { files, unknown, has_sds, .. } = &*bootstrap.dependencies;
    let is_same = matches!(
        cause,
        RestartCause::Token | RestartCause::TokenIfFree | RestartCause::TemplateToken
    );
    let may_read_files = !files.is_empty() || !unknown.is_empty() || *has_sds;
    if !is_same || may_read_files || !is_same_program {
        launcher
            .validate(bootstrap)
            .await
            .map_err(|error| RestartError::Invalid(format!("{error:#}")))?;
    }
    if !cause.is_optional() {
        // The report is needed only at the handover, but the admin port is about to change hands.
        tokio::task::spawn_local(async move { parent.report().await });
    }
    loss.map_or(Ok(()), |loss| Err(RestartError::WouldLose(loss)))
}

/// What `parent` has that a new Envoy would lose. The text is a clause.
async fn loss(parent: &Side, age: Duration, cause: RestartCause) -> Option<String> {
    let (report, is_drained, file) = tokio::join!(
        parent.report(),
        parent.is_drained(),
        changed_file(&parent.dependencies, SystemTime::now() - age),
    );
    let loss = match report {
        // Only a new Envoy brings the admin port back.
        Err(_) if cause == RestartCause::LostAdmin => None,
        Err(error) => Some(format!("Envoy's admin port does not say what Envoy has: {error}")),
        Ok(report) => report.ejected.map(|host| format!("Envoy has ejected {host}")),
    };
    let drained = is_drained.then(|| "its listeners were drained through the admin port".into());
    loss.or(drained).or(file)
}

/// What `child` still needs before it may take over, besides Consul's configuration. The text is a
/// noun phrase.
pub async fn check_handover(child: &Side, parent: &Side, cause: RestartCause) -> Option<String> {
    let is_old = |report: &Report| report.at.elapsed() > REPORT_LIFE;
    if parent.process.last_report.borrow().as_ref().is_none_or(is_old) {
        // If the parent can no longer be asked, its last report has to do.
        let _ = parent.report().await;
    }
    let parents_report = parent.process.last_report.borrow().clone();
    if let Some(Report { ejected: Some(host), .. }) =
        parents_report.as_ref().filter(|report| cause.is_optional() && !is_old(report))
    {
        return Some(format!("the ejection of {host}"));
    }
    if !child.dependencies.dns_hosts.is_empty() || child.dependencies.has_sds {
        let missing = match Report::read(&child.process.admin, &child.dependencies).await {
            Ok(report) => report.missing,
            Err(error) => return Some(format!("an admin port that says what it has ({error})")),
        };
        // The child need not have what the parent is missing too. Without a report from the parent,
        // the child must have everything.
        let parent_misses = parents_report.map(|report| report.missing).unwrap_or_default();
        if let Some(first) = missing.difference(&parent_misses).next() {
            return Some(first.clone());
        }
    }
    let parent = &parent.process;
    let child = child.process.pid();
    let (room, ()) =
        tokio::join!(room::check(parent.pid(), Some(child)), parent.clients.note_child(child));
    room.err().map(|no_room| no_room.to_string())
}

impl Side {
    /// Whether someone has taken this Envoy out of service, which a new Envoy would undo.
    async fn is_drained(&self) -> bool {
        let process = &self.process;
        if process.admin.is_draining().await {
            return true;
        }
        let closed = process.clients.closed_addresses().await;
        if closed.is_empty() {
            return false;
        }
        // An update closes a listener too, but only once Envoy no longer lists its address.
        process.listeners().await;
        process.clients.closed_addresses().await.iter().any(|address| closed.contains(address))
    }

    async fn report(&self) -> anyhow::Result<Report> {
        let report = Report::read(&self.process.admin, &self.dependencies).await?;
        self.process.last_report.replace(Some(report.clone()));
        Ok(report)
    }
}
