//! Reads what the agent knows: its leader, its ports, and its services and their checks.

use std::collections::BTreeMap;

use keeper_core::consul::ConsulError;
use keeper_core::token::Token;
use serde::Deserialize;
use serde_json::Value;

use super::client::Consul;

/// A health check, on the agent or in the catalog.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Check {
    pub node: String,
    #[serde(rename = "CheckID")]
    pub id: String,
    #[serde(rename = "ServiceID")]
    pub service_id: String,
    pub name: String,
    #[serde(rename = "Type")]
    pub kind: String,
    pub notes: String,
    pub output: String,
    pub interval: String,
    pub timeout: String,
    pub status: String,
}

/// What the agent says of its own configuration.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct AgentConfig {
    #[serde(rename = "DataDir")]
    pub data_dir: String,
    #[serde(rename = "NodeName")]
    pub node_name: String,
    /// A port that is off is -1.
    #[serde(rename = "GRPCPort")]
    pub grpc_port: i32,
    #[serde(rename = "GRPCTLSPort")]
    pub grpc_tls_port: i32,
}

#[derive(Deserialize)]
struct AgentSelf {
    #[serde(rename = "DebugConfig")]
    config: AgentConfig,
}

impl Consul {
    /// Consul's message, if the agent answers but has no leader to work with.
    pub async fn no_leader(&self) -> Result<Option<String>, ConsulError> {
        match self.get::<String>(&["status", "leader"], &[], None).await {
            Ok(leader) => Ok(leader.is_empty().then(|| "the servers have no leader".into())),
            Err(ConsulError::Status { status: 500, message }) => Ok(Some(message)),
            Err(error) => Err(error),
        }
    }

    /// Reads the agent's configuration, which needs `agent:read`.
    pub async fn agent_config(&self, token: Option<&Token>) -> Result<AgentConfig, ConsulError> {
        Ok(self.get::<AgentSelf>(&["agent", "self"], &[], token).await?.config)
    }

    /// The checks of these services, or with none named all checks, as the agent has them.
    pub async fn checks(
        &self,
        service_ids: &[&str],
        token: Option<&Token>,
    ) -> Result<Vec<Check>, ConsulError> {
        let filter = service_filter(service_ids);
        let checks: BTreeMap<String, Check> =
            self.get(&["agent", "checks"], &[("filter", &filter)], token).await?;
        Ok(checks.into_values().collect())
    }

    /// The checks of `node` and of its services, as the catalog has them.
    pub async fn catalog_checks(
        &self,
        node: &str,
        token: Option<&Token>,
    ) -> Result<Vec<Check>, ConsulError> {
        self.get(&["health", "node", node], &[("stale", "")], token).await
    }

    /// Whether the catalog has each of the agent's `checks` with the same status.
    pub async fn catalog_agrees(
        &self,
        checks: &[Check],
        token: Option<&Token>,
    ) -> Result<bool, ConsulError> {
        let Some(node) = checks.first().map(|check| &check.node) else { return Ok(true) };
        let listed = self.catalog_checks(node, token).await?;
        // A check that is not listed may only be hidden from this token.
        let differs = |own: &Check| {
            listed.iter().any(|check| check.id == own.id && check.status != own.status)
        };
        Ok(!checks.iter().any(differs))
    }
}

/// Consul's filters quote text as JSON does.
fn service_filter(service_ids: &[&str]) -> String {
    let terms = service_ids.iter().map(|id| format!("ServiceID == {}", Value::from(*id)));
    terms.collect::<Vec<_>>().join(" or ")
}
