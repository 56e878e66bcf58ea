//! The one stand-in: a delta ADS v3 server that treats tokens and streams as Consul does.
//!
//! The only Consul that can be had as a package speaks xDS v2, which Envoy has dropped.

pub(crate) mod bridge;
mod delta;
mod features;
mod layout;
mod mesh;
mod resources;
pub mod sds;
mod snapshot;
mod stream;
mod typed_struct;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use envoy_types::pb::envoy::service::discovery::v3::aggregated_discovery_service_server::AggregatedDiscoveryServiceServer;
use tokio::runtime::Runtime;
use tonic::transport::server::TcpIncoming;
pub use tonic::{Code, Status};

pub use self::features::{Feature, SERVER};
pub use self::layout::Layout;
pub use self::mesh::Mesh;
use self::stream::Shared;
pub use self::stream::{ABORTED, BAD_EXTENSION, NOT_GENERATED, Seen};
use crate::pki::Leaf;

pub struct Xds {
    pub address: SocketAddr,
    pub(crate) runtime: tokio::runtime::Handle,
    owned: Option<Runtime>,
    shared: Shared,
}

impl Xds {
    pub fn start(address: SocketAddr) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(2)
            .enable_all()
            .build()
            .unwrap();
        let shared = Shared::default();
        let incoming = runtime
            .block_on(async { TcpIncoming::bind(address).unwrap().with_nodelay(Some(true)) });
        let service = AggregatedDiscoveryServiceServer::new(shared.clone())
            .max_decoding_message_size(usize::MAX);
        runtime.spawn(tonic::transport::Server::builder().serve_with_incoming(service, incoming));
        Self { address, runtime: runtime.handle().clone(), owned: Some(runtime), shared }
    }

    pub fn edit(&self, edit: impl FnOnce(&mut Mesh)) {
        self.shared.mesh.send_modify(|mesh| {
            edit(mesh);
            mesh.snapshots = Arc::default();
        });
    }

    /// Gives the proxy this many upstreams with mutual TLS, each with its certificates inline.
    pub fn grow(&self, upstreams: usize) {
        let leaf = Arc::new(Leaf::new(Duration::from_secs(72 * 3600)));
        self.edit(|mesh| (mesh.upstreams, mesh.leaf) = (upstreams, Some(leaf)));
    }

    /// Changes the routes, and returns the number that answers will carry once Envoy has them.
    pub fn publish(&self) -> u64 {
        self.edit(|mesh| mesh.edition += 1);
        self.shared.mesh.borrow().edition
    }

    /// Keeps every stream that opens from now on from getting resources of this kind.
    pub fn withhold(&self, kind: &'static str) {
        let from = self.streams().len();
        self.edit(|mesh| mesh.withhold = Some((from, kind)));
    }

    pub fn grant(&self, token: &str) {
        self.shared.tokens.lock().unwrap().insert(token.into(), true);
    }

    /// Makes a token that exists but lacks `service:write`.
    pub fn restrict(&self, token: &str) {
        self.shared.tokens.lock().unwrap().insert(token.into(), false);
    }

    pub fn revoke(&self, token: &str) {
        self.shared.tokens.lock().unwrap().remove(token);
    }

    pub fn streams(&self) -> Vec<Seen> {
        self.shared.seen.lock().unwrap().clone()
    }

    pub fn streams_ended_with(&self, code: Code) -> usize {
        self.streams().iter().filter(|stream| stream.ending == Some(code)).count()
    }

    /// Whether some stream is being fed, and all that are carry `token` alone.
    pub fn feeds_only(&self, token: &str) -> bool {
        let seen = self.shared.seen.lock().unwrap();
        let mut fed = seen.iter().filter(|stream| stream.open && stream.answered).peekable();
        fed.peek().is_some() && fed.all(|stream| stream.tokens == [token])
    }
}

impl Drop for Xds {
    fn drop(&mut self) {
        self.owned.take().unwrap().shutdown_background();
    }
}
