//! The stand-in's ADS service: one stream, from the check of its token to its end.

use std::collections::HashMap;
use std::future::pending;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use envoy_types::pb::envoy::config::core::v3::Node;
use envoy_types::pb::envoy::config::core::v3::node::UserAgentVersionType::UserAgentBuildVersion;
use envoy_types::pb::envoy::service::discovery::v3::aggregated_discovery_service_server::AggregatedDiscoveryService;
use envoy_types::pb::envoy::service::discovery::v3::{
    DeltaDiscoveryRequest, DeltaDiscoveryResponse, DiscoveryRequest, DiscoveryResponse,
};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Request, Response, Status, Streaming};

use super::bridge::Bridge;
use super::delta::{Session, kind};
use super::layout::Layout;
use super::mesh::Mesh;
use super::snapshot::snapshot;

pub const ABORTED: &str = "xDS stream terminated due to an irrecoverable error, please try again";
/// What Consul says with code 3, when it cannot apply an extension that is `Required`.
pub const BAD_EXTENSION: &str =
    "failed to patch xDS resources in the \"builtin/ext-authz\" extension: no such upstream";
/// What Consul says with code 14, when it cannot turn a proxy's settings into resources.
pub const NOT_GENERATED: &str =
    "failed to generate all xDS resources from the snapshot: invalid envoy_listener_json";
/// How Consul 1.8 ends a stream whose number another has taken and given back.
const WATCH_LOST: &str = "no config snapshot";

/// What the stand-in has seen of one stream.
#[derive(Debug, Clone)]
pub struct Seen {
    pub opened: Instant,
    /// Every value of `x-consul-token`.
    pub tokens: Vec<String>,
    /// Kept for a lab's first hundred streams.
    pub node: Option<Arc<Node>>,
    /// How many requests had a `Node`.
    pub nodes: usize,
    pub answered: bool,
    pub answered_at: Option<Instant>,
    pub rechecks: usize,
    pub open: bool,
    /// The status with which the stand-in ended it.
    pub ending: Option<Code>,
}

/// The state that all streams share.
#[derive(Clone, Default)]
pub struct Shared {
    pub mesh: watch::Sender<Mesh>,
    /// Whether each token has `service:write`. Changes here wake no stream, as in Consul.
    pub tokens: Arc<Mutex<HashMap<String, bool>>>,
    pub seen: Arc<Mutex<Vec<Seen>>>,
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
                nodes: 0,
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
        if request.node.is_some() {
            self.note(|seen| seen.nodes += 1);
        }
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
                    Some((_, leaf)) => snapshot(
                        &Mesh { leaf: Some(leaf), snapshots: Arc::default(), ..mesh.clone() },
                        layout,
                    ),
                    None => snapshot(mesh, layout),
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
        let answers_empty = |type_url: &str| mesh.answers_empty(type_url);
        for response in self.session.responses(snapshot, answers_empty, allowed) {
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
