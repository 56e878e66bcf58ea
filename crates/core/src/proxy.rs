//! A proxy as Consul knows it.

use serde::{Deserialize, Serialize};
use strum::{EnumString, VariantNames};

/// A proxy's ID on its agent. `None` is the default namespace or partition.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProxyId {
    pub id: String,
    pub namespace: Option<String>,
    pub partition: Option<String>,
}

impl ProxyId {
    pub fn is_registered_by_nomad(&self) -> bool {
        nomad_allocation(&self.id).is_some()
    }

    /// Whether the ID is one that Consul gives to a service's sidecar (Consul 1.8.7,
    /// `agent/sidecar_service.go`).
    pub fn is_sidecar(&self) -> bool {
        self.id.ends_with("-sidecar-proxy")
    }
}

/// The allocation that a service belongs to, if Nomad registered it (Nomad 2.0.5,
/// `client/serviceregistration/id.go`).
pub fn nomad_allocation(service_id: &str) -> Option<&str> {
    const UUID: usize = 36;
    let rest = service_id.strip_prefix("_nomad-task-")?;
    Some(rest.get(..UUID).unwrap_or(rest))
}

/// The service that Nomad registers a proxy with: a sidecar's parent, or a gateway itself.
pub fn nomad_service(proxy_id: &str) -> &str {
    proxy_id.strip_suffix("-sidecar-proxy").unwrap_or(proxy_id)
}

/// The name of the socket that a task's keeper has in the allocation.
pub fn socket_name(task: &str) -> String {
    format!("envoy-keeper-{task}.sock")
}

/// The task whose keeper has a socket of this name.
pub fn socket_task(name: &str) -> Option<&str> {
    name.strip_prefix("envoy-keeper-")?.strip_suffix(".sock")
}

/// Which proxy to build a bootstrap for.
#[derive(Debug, Clone)]
pub enum ProxySelector {
    /// The sidecar of the service with this ID or name.
    SidecarFor(String),
    ProxyId(String),
}

/// The kinds of gateway. A proxy that is none of them is a sidecar.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, EnumString, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Gateway {
    Ingress,
    Mesh,
    Terminating,
    Api,
}

impl Gateway {
    /// Reads the `Kind` of a registration.
    pub fn from_kind(kind: &str) -> Option<Self> {
        kind.strip_suffix("-gateway")?.parse().ok()
    }
}
