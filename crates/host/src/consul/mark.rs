//! Marks a service, so that Nomad registers it again with its proxy and its checks.
//!
//! When Nomad registers a service again, it drops whatever it does not know of (Nomad 2.0.5, `sync`
//! in `command/agent/consul/service_client.go`). So a service that would lose something gets no
//! mark, and a mark is taken back if its service comes to have something to lose.

use keeper_core::consul::ConsulError;
use keeper_core::text::one_line;
use serde_json::Value;
use tokio::time::sleep;

use super::defaults::CentralDefaults;
use super::registration::Registrar;
use super::rewrite::RELOAD_GAP;
use crate::nomad::is_nomads_check;

/// Nomad registers a service again when it differs from the job, which wipes this key of `Meta`
/// (Nomad 2.0.5, `different` in `command/agent/consul/service_client.go`).
pub const META_KEY: &str = "envoy-keeper-resync";

/// Who has marked a service. A keeper and a `node` command each wait for their own mark to go.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Mark {
    ByKeeper,
    ByNodeCommand,
}

impl Mark {
    fn value(self) -> &'static str {
        match self {
            Self::ByKeeper => "pending",
            Self::ByNodeCommand => "node",
        }
    }

    pub fn from_value(value: &str) -> Self {
        if value == Self::ByNodeCommand.value() { Self::ByNodeCommand } else { Self::ByKeeper }
    }
}

/// What a service with this check would lose by a mark, and the remedy. The result is `None` if
/// Nomad brings the check back.
pub fn loss_of(check_id: &str, service_id: &str) -> Option<String> {
    if is_nomads_check(check_id, service_id) {
        None
    } else if check_id.starts_with("_service_maintenance:") {
        Some("it is left alone, as Nomad would end its maintenance mode; end that first".into())
    } else {
        let check = one_line(check_id);
        Some(format!("it is left alone, as Nomad would drop its check {check}; remove that first"))
    }
}

impl Registrar<'_> {
    /// Marks the service, or fails with [`ConsulError::NotAttempted`] if it would lose something.
    pub async fn mark(&self, service_id: &str, mark: Mark) -> Result<(), ConsulError> {
        let service = self.require(service_id).await?;
        self.guard(service_id, &service).await?;
        self.write_mark(service_id, Some(mark)).await
    }

    /// Tells whether the service is still marked. If the service would now lose something, the call
    /// takes the mark back, and fails with [`ConsulError::NotAttempted`].
    pub async fn keep_mark(&self, service_id: &str) -> Result<bool, ConsulError> {
        let service = self.require(service_id).await?;
        self.guard(service_id, &service).await?;
        Ok(is_marked(&service))
    }

    pub async fn unmark(&self, service_id: &str) -> Result<(), ConsulError> {
        self.write_mark(service_id, None).await
    }

    async fn guard(&self, service_id: &str, service: &Value) -> Result<(), ConsulError> {
        let Some(loss) = self.loss(service_id, service).await? else { return Ok(()) };
        if is_marked(service) {
            self.unmark(service_id).await?;
        }
        Err(ConsulError::NotAttempted(loss))
    }

    /// What the service or its sidecar would lose if Nomad registered them again now.
    async fn loss(&self, service_id: &str, service: &Value) -> Result<Option<String>, ConsulError> {
        let sidecar_id = format!("{service_id}-sidecar-proxy");
        let checks = self.consul.checks(&[service_id, &sidecar_id], self.token).await?;
        if let Some(loss) = checks.iter().find_map(|check| loss_of(&check.id, &check.service_id)) {
            return Ok(Some(loss));
        }
        for service in [service].into_iter().chain(&self.get(&sidecar_id).await?) {
            if self.overriding_tags(service).await?.is_some() {
                let loss = "it is left alone, as Nomad would undo its tags in the catalog; \
                            wait until the agent has them too";
                return Ok(Some(loss.into()));
            }
        }
        Ok(None)
    }

    /// A write that crosses a job's stop brings the service back, with no check to fail. So the
    /// service is watched during the write, and looked at again after it.
    async fn write_mark(&self, id: &str, mark: Option<Mark>) -> Result<(), ConsulError> {
        let had = self.belongings(id).await?;
        let service = self.require(id).await?;
        if mark.is_none() && !is_marked(&service) {
            return Ok(());
        }
        let change = async |service| self.with_mark(service, mark).await;
        // With nothing else to go by, a doubt ends in a removal, which Nomad would undo.
        let was_removed = async || !had.has_checks && !had.has_sidecar;
        let result =
            self.rewrite(id, Some(service.clone()), Some(service), change, was_removed).await;
        if self.has_lost(id, &had).await? {
            sleep(RELOAD_GAP).await;
            if self.has_lost(id, &had).await? && self.has(id).await? {
                self.write(id, None).await?;
                return Err(ConsulError::NotRegistered);
            }
        }
        result?.map(drop).ok_or(ConsulError::NotRegistered)
    }

    async fn with_mark(
        &self,
        mut service: Value,
        mark: Option<Mark>,
    ) -> Result<Value, ConsulError> {
        if service["Proxy"].is_object() {
            // The service is a gateway. Writing the central defaults back would pin them until
            // Nomad registers the gateway again.
            let defaults = CentralDefaults::read(self.consul, &service, self.token).await?;
            defaults.remove_from(&mut service["Proxy"], &Value::Null);
        }
        let mut meta = service["Meta"].as_object().cloned().unwrap_or_default();
        match mark {
            Some(mark) => meta.insert(META_KEY.into(), mark.value().into()),
            None => meta.remove(META_KEY),
        };
        service["Meta"] = meta.into();
        Ok(service)
    }

    async fn belongings(&self, id: &str) -> Result<Belongings, ConsulError> {
        let checks = self.consul.checks(&[id], self.token).await?;
        Ok(Belongings {
            has_checks: checks.iter().any(|check| is_nomads_check(&check.id, id)),
            has_sidecar: self.has(&format!("{id}-sidecar-proxy")).await?,
        })
    }

    async fn has_lost(&self, id: &str, had: &Belongings) -> Result<bool, ConsulError> {
        let has = self.belongings(id).await?;
        Ok(!has.has_checks && (had.has_checks || had.has_sidecar && !has.has_sidecar))
    }
}

/// What goes when Nomad deregisters a service, and what no mark brings back.
struct Belongings {
    has_checks: bool,
    has_sidecar: bool,
}

fn is_marked(service: &Value) -> bool {
    service["Meta"].get(META_KEY).is_some()
}
