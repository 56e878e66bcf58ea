//! The node's keepers, and what each says of itself.

use keeper_core::proxy::nomad_allocation;
use keeper_core::status::Status;
use keeper_host::config::nomad::ProxyTask;

use crate::place::Place;
use crate::processes::is_keeper;
use crate::socket::{KeeperSocket, SocketError, ask_all};

/// One keeper's socket, and what came of asking it for its status.
pub struct Keeper {
    pub place: Place,
    /// Whether the process that answered has an Envoy of the same task as its child.
    pub has_envoy: bool,
    pub status: Result<Status, SocketError>,
}

impl Keeper {
    pub async fn ask_all(sockets: Vec<KeeperSocket>) -> Vec<Self> {
        let answers = ask_all(sockets, "/status?brief").await.into_iter();
        let keepers = answers.map(|(place, answer)| {
            let pid = answer.as_ref().ok().and_then(|answer| answer.pid);
            let unknown =
                |_| SocketError::Unanswered("its socket does not answer as a keeper".into());
            let status =
                answer.and_then(|answer| serde_json::from_slice(&answer.body).map_err(unknown));
            Self { has_envoy: pid.is_some_and(|pid| is_keeper(pid, &place)), place, status }
        });
        keepers.collect()
    }

    pub fn proxy_id(&self) -> Option<&str> {
        self.status.as_ref().ok()?.proxy_id.as_deref()
    }

    /// Whether this keeper says that it runs the proxy. A keeper's answer counts only for proxies
    /// in its own allocation, so one task cannot speak for another.
    pub fn runs(&self, proxy_id: &str) -> bool {
        self.proxy_id() == Some(proxy_id)
            && self.place.allocation.as_deref() == nomad_allocation(proxy_id)
    }

    /// Whether this keeper gave no answer, and its task is named after the proxy's service.
    pub fn may_run(&self, proxy_id: &str, service: &str) -> bool {
        self.place.allocation.as_deref() == nomad_allocation(proxy_id)
            && self.status.is_err()
            && service_of(&self.place.task) == service
    }
}

/// The service that a task or a unit's instance is named after.
pub fn service_of(task: &str) -> &str {
    ProxyTask::from_name(task).map_or(task, |task| task.service)
}
