//! Reads what the agent knows: its leader, its ports, and its services and their checks.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use super::client::{Consul, TIMEOUT};
use crate::model::bootstrap::build::RegisteredProxy;
use crate::model::bootstrap::{BootstrapError, QueryCursor};
use crate::model::consul::ConsulError;
use crate::model::proxy::ProxySelector;
use crate::model::text::one_line;
use crate::model::token::Token;

/// A service of the agent, in outline.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct ServiceOutline {
    proxy: Option<Destination>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Destination {
    #[serde(rename = "DestinationServiceID")]
    id: String,
    #[serde(rename = "DestinationServiceName")]
    name: String,
}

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

impl From<ConsulError> for BootstrapError {
    fn from(error: ConsulError) -> Self {
        error.auth_failure().map_or_else(|| Self::Transient(error.to_string()), Self::Unauthorized)
    }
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
    pub(super) async fn catalog_checks(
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

    /// A proxy's registration: at once, or when it has changed from `after` or `wait` is over.
    pub async fn proxy(
        &self,
        selector: &ProxySelector,
        token: Option<&Token>,
        after: Option<QueryCursor>,
        wait: Duration,
    ) -> Result<(RegisteredProxy, Option<QueryCursor>), BootstrapError> {
        let (id, hash) = match (after, selector) {
            (Some(QueryCursor { id, hash }), _) => (id, hash),
            (None, ProxySelector::ProxyId(id)) => (id.clone(), String::new()),
            (None, ProxySelector::SidecarFor(name)) => {
                (self.sidecar_of(name, token).await?, String::new())
            }
        };
        let wait_text = format!("{}ms", wait.as_millis());
        let mut call = self.call(&["agent", "service", &id], token);
        call.query.extend([("hash", hash.as_str()), ("wait", &wait_text)]);
        if !hash.is_empty() {
            // Consul adds up to a sixteenth to the wait.
            call.timeout = TIMEOUT + wait * 17 / 16;
        }
        let reply = match self.send(call, token).await {
            Err(error) if error.has_status(404) => return Err(unregistered(&id)),
            reply => reply?,
        };
        let registered: RegisteredProxy = self.parse(&reply)?;
        if registered.kind.is_empty() {
            let id = one_line(&id);
            return Err(BootstrapError::Invalid(format!(
                "{id} is not a proxy; try --sidecar-for {id}"
            )));
        }
        let hash = reply.headers.get("x-consul-contenthash").and_then(|hash| hash.to_str().ok());
        Ok((registered, hash.map(|hash| QueryCursor { id, hash: hash.to_owned() })))
    }

    /// Finds the sidecar of a service by that service's ID, as Consul does, or else by its name.
    async fn sidecar_of(
        &self,
        name: &str,
        token: Option<&Token>,
    ) -> Result<String, BootstrapError> {
        let services: BTreeMap<String, ServiceOutline> =
            self.get(&["agent", "services"], &[], token).await?;
        let keys: [fn(&Destination) -> &str; 2] = [|to| &to.id, |to| &to.name];
        for key in keys {
            let matching = services.iter().filter(|(_, service)| {
                service.proxy.as_ref().is_some_and(|to| key(to).eq_ignore_ascii_case(name))
            });
            let ids: Vec<&str> = matching.map(|(id, _)| id.as_str()).collect();
            match ids[..] {
                [] => {}
                [id] => return Ok(id.to_owned()),
                // During a deployment, the old sidecar and the new one overlap.
                _ => {
                    let message =
                        one_line(&format!("{name} has several sidecars ({})", ids.join(", ")));
                    return Err(BootstrapError::Transient(message + "; choose with --proxy-id"));
                }
            }
        }
        Err(unregistered(&format!("a sidecar for {name}")))
    }
}

/// Consul's filters quote text as JSON does.
fn service_filter(service_ids: &[&str]) -> String {
    let terms = service_ids.iter().map(|id| format!("ServiceID == {}", Value::from(*id)));
    terms.collect::<Vec<_>>().join(" or ")
}

fn unregistered(what: &str) -> BootstrapError {
    let what = one_line(what);
    BootstrapError::Transient(format!(
        "{what} is not registered with the agent, or the token cannot read it"
    ))
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;
    use crate::model::consul::HttpConfig;
    use crate::model::tls::Target;

    #[tokio::test]
    async fn the_longest_wait_that_consul_allows_is_not_cut_short() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let here = listener.local_addr().unwrap();
        let target = Target { address: here.into(), tls: None };
        let consul =
            Consul::new(HttpConfig { target, basic_auth: None, namespace: None, partition: None });
        let after = Some(QueryCursor { id: "a/b".into(), hash: "1".into() });
        let query = tokio::spawn(async move {
            let selector = ProxySelector::ProxyId("a/b".into());
            consul.proxy(&selector, None, after, Duration::from_secs(600)).await
        });

        let (mut socket, _) = listener.accept().await.unwrap();
        let mut request = [0; 512];
        let length = socket.read(&mut request).await.unwrap();
        assert!(
            request[..length].starts_with(b"GET /v1/agent/service/a%2Fb?hash=1&wait=600000ms ")
        );
        tokio::time::pause();
        tokio::time::sleep(Duration::from_millis(637_500)).await;
        tokio::time::resume();
        let body = r#"{"ID":"a/b","Kind":"connect-proxy"}"#;
        let reply = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        socket.write_all(reply.as_bytes()).await.unwrap();
        assert_eq!(query.await.unwrap().unwrap().0.id, "a/b");
    }
}
