//! The one stand-in: a delta ADS v3 server that treats tokens and streams as Consul does.
//!
//! The only Consul that can be had as a package speaks xDS v2, which Envoy has dropped.

pub(crate) mod bridge;
mod delta;
mod features;
mod resources;
pub mod sds;
mod typed_struct;

use std::collections::HashMap;
use std::future::pending;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use envoy_types::pb::envoy::config::core::v3::Node;
use envoy_types::pb::envoy::config::core::v3::node::UserAgentVersionType::UserAgentBuildVersion;
use envoy_types::pb::envoy::service::discovery::v3::aggregated_discovery_service_server::{
    AggregatedDiscoveryService, AggregatedDiscoveryServiceServer,
};
use envoy_types::pb::envoy::service::discovery::v3::{
    DeltaDiscoveryRequest, DeltaDiscoveryResponse, DiscoveryRequest, DiscoveryResponse,
};
use tokio::runtime::Runtime;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::server::TcpIncoming;
pub use tonic::{Code, Status};
use tonic::{Request, Response, Streaming};

use self::bridge::Bridge;
use self::delta::{Session, Snapshot};
pub use self::features::{Feature, SERVER};
pub use self::resources::Layout;
use crate::consul::Api;
use crate::pki::Leaf;

pub const ABORTED: &str = "xDS stream terminated due to an irrecoverable error, please try again";
/// How Consul 1.8 ends a stream whose number another has taken and given back.
const WATCH_LOST: &str = "no config snapshot";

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
    /// Leaves out the listeners of these names.
    pub without_listeners: Vec<&'static str>,
    pub features: Vec<Feature>,
    /// An extension has an `EnvoyVersion` constraint, so a `Node` without a version gets code 13.
    pub has_version_constraint: bool,
    /// How long a fresh stream is held, as an API gateway's is while a backend has no endpoints.
    pub hold: Duration,
    /// How many streams have ended while there was a bridge. See [`Stream::renew_bridge`].
    bridges_closed: usize,
    /// What the fields above come to, for each layout. A large mesh is slow to make.
    snapshots: Arc<Mutex<HashMap<Layout, Arc<Snapshot>>>>,
}

impl Mesh {
    fn snapshot(&self, layout: Layout) -> Arc<Snapshot> {
        let make = || Arc::new(resources::snapshot(&layout, self));
        self.snapshots.lock().unwrap().entry(layout).or_insert_with(make).clone()
    }
}

#[derive(Debug, Clone)]
pub struct Seen {
    pub opened: Instant,
    /// Every value of `x-consul-token`.
    pub tokens: Vec<String>,
    /// Kept for a lab's first hundred streams.
    pub node: Option<Arc<Node>>,
    pub answered: bool,
    pub answered_at: Option<Instant>,
    pub rechecks: usize,
    pub open: bool,
    /// The status with which the stand-in ended it.
    pub ending: Option<Code>,
}

#[derive(Clone, Default)]
struct Shared {
    mesh: watch::Sender<Mesh>,
    /// Whether each token has `service:write`. Changes here wake no stream, as in Consul.
    tokens: Arc<Mutex<HashMap<String, bool>>>,
    seen: Arc<Mutex<Vec<Seen>>>,
}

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

type Replies<T> = ReceiverStream<Result<T, Status>>;

#[tonic::async_trait]
impl AggregatedDiscoveryService for Shared {
    type StreamAggregatedResourcesStream = Replies<DiscoveryResponse>;
    type DeltaAggregatedResourcesStream = Replies<DeltaDiscoveryResponse>;

    async fn stream_aggregated_resources(
        &self,
        _: Request<Streaming<DiscoveryRequest>>,
    ) -> Result<Response<Self::StreamAggregatedResourcesStream>, Status> {
        Err(Status::unimplemented("only delta"))
    }

    async fn delta_aggregated_resources(
        &self,
        request: Request<Streaming<DeltaDiscoveryRequest>>,
    ) -> Result<Response<Self::DeltaAggregatedResourcesStream>, Status> {
        let tokens = request.metadata().get_all("x-consul-token");
        let tokens: Vec<String> =
            tokens.iter().map(|token| token.to_str().unwrap().to_owned()).collect();
        let token = tokens.first().cloned().unwrap_or_default();
        let number = {
            let mut seen = self.seen.lock().unwrap();
            seen.push(Seen {
                opened: Instant::now(),
                tokens,
                node: None,
                answered: false,
                answered_at: None,
                rechecks: 0,
                open: true,
                ending: None,
            });
            seen.len() - 1
        };
        let (replies, outgoing) = mpsc::channel(1);
        let (verdict, first) = tokio::sync::oneshot::channel();
        let mut stream = Stream {
            shared: self.clone(),
            number,
            token,
            node: None,
            has_version: false,
            opened: Instant::now(),
            is_resumed: false,
            session: Session::default(),
            bridge: None,
            bridges_closed: 0,
            replies,
            verdict: Some(verdict),
        };
        tokio::spawn(async move {
            let ending = stream.run(request.into_inner()).await.err();
            stream
                .note(|seen| (seen.open, seen.ending) = (false, ending.as_ref().map(Status::code)));
            match (ending, stream.verdict.take()) {
                (Some(status), Some(verdict)) => drop(verdict.send(Err(status))),
                (Some(status), None) => drop(stream.replies.send(Err(status)).await),
                (None, _) => {}
            }
            if stream.bridge.take().is_some() {
                stream.shared.mesh.send_modify(|mesh| mesh.bridges_closed += 1);
            }
        });
        // Like Consul, send no headers before the first response.
        first.await.unwrap_or_else(|_| Err(Status::cancelled("the client left")))?;
        Ok(Response::new(ReceiverStream::new(outgoing)))
    }
}

struct Stream {
    shared: Shared,
    number: usize,
    token: String,
    node: Option<String>,
    has_version: bool,
    opened: Instant,
    /// Whether a request has said what Envoy has already.
    is_resumed: bool,
    session: Session,
    bridge: Option<Bridge>,
    bridges_closed: usize,
    replies: mpsc::Sender<Result<DeltaDiscoveryResponse, Status>>,
    verdict: Option<tokio::sync::oneshot::Sender<Result<(), Status>>>,
}

impl Stream {
    fn note(&self, note: impl FnOnce(&mut Seen)) {
        note(&mut self.shared.seen.lock().unwrap()[self.number]);
    }

    async fn run(&mut self, mut requests: Streaming<DeltaDiscoveryRequest>) -> Result<(), Status> {
        let mut snapshots = self.shared.mesh.subscribe();
        // Consul sends a refused update again at the next request or snapshot, not at once.
        let mut just_refused = false;
        loop {
            let mesh = snapshots.borrow_and_update().clone();
            let time_held = self.time_held(&mesh);
            if !std::mem::take(&mut just_refused) {
                self.push(&mesh).await?;
            }
            let from_consul = async {
                match &mut self.bridge {
                    Some(bridge) => bridge.receive().await,
                    None => pending().await,
                }
            };
            tokio::select! {
                _ = snapshots.changed() => {}
                () = tokio::time::sleep(time_held), if !time_held.is_zero() => {}
                received = from_consul => match received {
                    Err(status) if status.message().contains(WATCH_LOST) => self.bridge = None,
                    received => received?,
                },
                () = self.replies.closed() => return Ok(()),
                request = requests.message() => match request {
                    Ok(Some(request)) => {
                        just_refused = request.error_detail.is_some();
                        self.take(request)?;
                    }
                    _ => return Ok(()),
                },
            }
        }
    }

    fn time_held(&self, mesh: &Mesh) -> Duration {
        let is_fresh = !self.is_resumed && self.verdict.is_some();
        if is_fresh { mesh.hold.saturating_sub(self.opened.elapsed()) } else { Duration::ZERO }
    }

    /// The proxy's layout, or `None` while there is nothing to send.
    fn authorize(&self, mesh: &Mesh) -> Result<Option<Layout>, Status> {
        let may_write = match &mesh.consul {
            _ if mesh.acls_off => Some(true),
            _ if self.token.is_empty() => Some(false),
            Some(consul) => consul.knows(&self.token).then_some(true),
            None => self.shared.tokens.lock().unwrap().get(&self.token).copied(),
        };
        let may_write =
            may_write.ok_or_else(|| Status::unauthenticated("unauthenticated: ACL not found"))?;
        if let Some(fault) = &mesh.fault {
            return Err(fault.clone());
        }
        let Some(node) = &self.node else { return Ok(None) };
        if mesh.has_version_constraint && !self.has_version {
            return Err(Status::internal("rpc: panic serving request"));
        }
        if let Some(consul) = mesh.consul.as_ref().filter(|_| mesh.abort_on_dead_registration)
            && consul.registration_token(node).is_some_and(|token| !consul.knows(&token))
        {
            return Err(Status::aborted(ABORTED));
        }
        let layout = mesh.proxies.get(node).copied().or_else(|| mesh.consul.as_ref()?.layout(node));
        if layout.is_some() && !may_write {
            return Err(Status::permission_denied(
                "Permission denied: lacks service:write on \"web\"",
            ));
        }
        Ok(layout)
    }

    fn take(&mut self, mut request: DeltaDiscoveryRequest) -> Result<(), Status> {
        if let Some(node) = request.node.take().filter(|_| self.node.is_none()) {
            self.node = Some(node.id.clone());
            self.has_version = node.user_agent_name == "envoy"
                && matches!(&node.user_agent_version_type, Some(UserAgentBuildVersion(build)) if build.version.is_some());
            if self.number < 100 {
                self.note(|seen| seen.node = Some(node.into()));
            }
        }
        self.is_resumed |= !request.initial_resource_versions.is_empty();
        if request.type_url.is_empty() {
            return Err(Status::invalid_argument("type URL is required for ADS"));
        }
        if Session::knows(&request.type_url) {
            self.session.take(request);
        } else {
            self.note(|seen| seen.rechecks += 1);
            self.bridge.iter().for_each(|bridge| bridge.pass_on(request.type_url.clone()));
        }
        Ok(())
    }

    /// Consul 1.8 numbers a proxy's streams by how many are open, so one can take another's number
    /// and leave it silent. Later versions do not. So when a stream ends, the others start afresh.
    async fn renew_bridge(&mut self, mesh: &Mesh) -> Result<(), Status> {
        let is_in_doubt = self.bridges_closed != mesh.bridges_closed;
        self.bridges_closed = mesh.bridges_closed;
        if self.bridge.take_if(|_| is_in_doubt).is_some() {
            // Consul should have seen the old ones close.
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        while let (Some(consul), Some(node), None) = (mesh.bridge, &self.node, &self.bridge) {
            match Bridge::open(consul, &self.token, node).await {
                Err(status) if status.message().contains(WATCH_LOST) => {}
                opened => self.bridge = Some(opened?),
            }
        }
        Ok(())
    }

    async fn push(&mut self, mesh: &Mesh) -> Result<(), Status> {
        self.renew_bridge(mesh).await?;
        let made;
        let snapshot = match &self.bridge {
            Some(bridge) => &bridge.snapshot,
            None if mesh.bridge.is_some() => return Ok(()),
            None => {
                let Some(layout) = tokio::task::block_in_place(|| self.authorize(mesh))? else {
                    return Ok(());
                };
                made = match mesh.leaf_from_stream.clone().filter(|(from, _)| self.number >= *from)
                {
                    Some((_, leaf)) => {
                        Mesh { leaf: Some(leaf), snapshots: Arc::default(), ..mesh.clone() }
                            .snapshot(layout)
                    }
                    None => mesh.snapshot(layout),
                };
                &made
            }
        };
        if !self.time_held(mesh).is_zero() {
            return Ok(());
        }
        let allowed = |type_url: &str| {
            !mesh.withhold.is_some_and(|(from, held)| self.number >= from && held == kind(type_url))
        };
        for response in self.session.responses(snapshot, mesh.gateway, allowed) {
            if !mesh.delay.is_zero() {
                tokio::time::sleep(mesh.delay).await;
            }
            self.verdict.take().map(|verdict| verdict.send(Ok(())));
            self.note(|seen| {
                seen.answered = true;
                seen.answered_at.get_or_insert_with(Instant::now);
            });
            let _ = self.replies.send(Ok(response)).await;
        }
        match &mesh.flap {
            Some(status) if self.verdict.is_none() => {
                // The response must be on its way before the status, or tonic would drop it.
                tokio::time::sleep(Duration::from_millis(20)).await;
                Err(status.clone())
            }
            _ => Ok(()),
        }
    }
}

fn kind(type_url: &str) -> &str {
    type_url.rsplit('.').next().unwrap_or_default()
}
