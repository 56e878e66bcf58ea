//! What a test can tell the stand-in about the mesh.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tonic::Status;

use super::delta::{CLUSTER, LISTENER, ROUTES, Snapshot};
use super::features::Feature;
use super::layout::Layout;
use crate::consul::Api;
use crate::pki::Leaf;

/// What the stand-in believes. Every edit is a new snapshot, at which tokens are checked again.
#[derive(Default, Clone)]
pub struct Mesh {
    pub proxies: HashMap<String, Layout>,
    pub acls_off: bool,
    /// Asked about tokens, and about proxies that are not in `proxies`.
    pub consul: Option<Api>,
    /// Real Consul's gRPC port. With one, every resource and every verdict comes from there.
    pub bridge: Option<SocketAddr>,
    /// As newer agents do, end streams with code 10 while the registration's token is dead.
    pub abort_on_dead_registration: bool,
    /// Ends every stream that a valid token opens.
    pub fault: Option<Status>,
    /// Streams from this number on get no resources of this kind.
    pub withhold: Option<(usize, &'static str)>,
    pub bad_listener: bool,
    /// Bytes to add to the routes.
    pub ballast: usize,
    /// Bytes to add to the endpoints of each of `upstreams`.
    pub endpoint_ballast: usize,
    /// Moves the first of those upstreams to this port.
    pub first_upstream_port: Option<u16>,
    pub edition: u64,
    /// Ends every stream once it has been answered.
    pub flap: Option<Status>,
    /// The pause before each response.
    pub delay: Duration,
    /// How many clusters to add, each with endpoints and with `leaf` inline.
    pub upstreams: usize,
    pub leaf: Option<Arc<Leaf>>,
    /// Streams from this number on get this leaf instead.
    pub leaf_from_stream: Option<(usize, Arc<Leaf>)>,
    /// Adds a cluster that never gets endpoints, as for a prepared query that does not exist.
    pub silent_upstream: bool,
    /// Adds a cluster that reads this file. A FIFO holds Envoy's main thread.
    pub ca_file: Option<PathBuf>,
    /// Lua code that the HTTP listeners run on each request.
    pub lua: Option<&'static str>,
    /// Marks every listener outbound, and answers with empty lists, as for an ingress gateway.
    pub gateway: bool,
    /// With `gateway`, answers only clusters with an empty list, as for a mesh gateway.
    pub is_mesh_gateway: bool,
    /// An intention denies every client of the inbound listeners.
    pub denies: bool,
    pub max_inbound_connections: Option<u64>,
    /// The endpoint sets and routes that Consul has lost. It neither sends nor removes them.
    pub lost: Vec<&'static str>,
    /// Leaves out the listeners of these names.
    pub without_listeners: Vec<&'static str>,
    pub features: Vec<Feature>,
    /// An extension has an `EnvoyVersion` constraint, so a `Node` without a version gets code 13.
    pub has_version_constraint: bool,
    /// How long a fresh stream is held, as an API gateway's is while a backend has no endpoints.
    pub hold: Duration,
    /// How many streams have ended while there was a bridge. Each makes the others renew theirs.
    pub(super) bridges_closed: usize,
    /// What the fields above come to, for each layout. A large mesh is slow to make.
    pub(super) snapshots: Arc<Mutex<HashMap<Layout, Arc<Snapshot>>>>,
}

impl Mesh {
    /// Whether Consul answers for this type when it has no resource of it.
    pub(super) fn answers_empty(&self, type_url: &str) -> bool {
        match type_url {
            CLUSTER => self.gateway,
            LISTENER | ROUTES => self.gateway && !self.is_mesh_gateway,
            _ => false,
        }
    }
}
