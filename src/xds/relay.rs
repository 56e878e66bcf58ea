//! The server that Envoy takes for Consul. It passes Envoy's stream on with the active token, and
//! reports how it fares.
//!
//! It decides nothing: a stream waits here until the supervisor has it connected.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::os::unix::net::UnixListener as StdListener;
use std::rc::Rc;
use std::time::Duration;

use h2::{Ping, RecvStream};
use nix::unistd::{Pid, getpgid};
use prost::Message;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::cache::Cache;
use super::probe::Introduction;
use super::proto::{Any, DiscoveryResponse, RouteConfiguration};
use super::reply::Responder;
use super::stream::{AdsStream, Upstream};
use super::upstream::Dialer;
use super::{ADS_METHOD, codec};
use crate::model::bootstrap::render::HANDOVER;
use crate::model::envoy::PING_INTERVAL;
use crate::model::grpc::Code;
use crate::model::ids::{EnvoyId, StreamId};
use crate::model::xds::StreamEvent;

const RDS_METHOD: &str = "/envoy.service.route.v3.RouteDiscoveryService/StreamRoutes";
const ROUTES: &str = "type.googleapis.com/envoy.config.route.v3.RouteConfiguration";

/// What the relay has seen of one Envoy.
#[derive(Debug)]
pub enum RelayEvent {
    /// Its main thread has answered a ping. That works also while it has no admin port.
    Pong,
    /// It was not the allowed process that connected, but a child of it.
    Wrapped,
    Stream(StreamId, StreamEvent),
}

/// An Envoy that the relay serves.
pub(super) struct Peer {
    pub id: EnvoyId,
    pub cache: Rc<RefCell<Cache>>,
    /// How it introduces itself to Consul, once it has.
    pub introduction: RefCell<Option<Introduction>>,
    may_take_over: watch::Sender<bool>,
}

/// The relay's state.
pub struct Relay {
    pub dialer: Dialer,
    pub(super) recheck_interval: Duration,
    pub(super) report: Box<dyn Fn(EnvoyId, RelayEvent)>,
    /// Responses hold private keys, so only these processes are served.
    allowed_pids: RefCell<HashMap<u32, Rc<Peer>>>,
    /// A message connects the stream, and dropping the sender ends it.
    pub(super) streams: RefCell<HashMap<StreamId, mpsc::Sender<Upstream>>>,
    stream_count: Cell<u64>,
}

/// Binds an abstract socket, which needs no writable folder and leaves nothing behind. Returns its
/// name as Envoy writes it.
pub fn bind() -> io::Result<(StdListener, String)> {
    use std::os::linux::net::SocketAddrExt;
    let name = format!("envoy-keeper-{:016x}", fastrand::u64(..));
    let address = std::os::unix::net::SocketAddr::from_abstract_name(&name)?;
    Ok((StdListener::bind_addr(&address)?, format!("@{name}")))
}

impl Relay {
    pub fn start(
        listener: StdListener,
        recheck_interval: Duration,
        report: impl Fn(EnvoyId, RelayEvent) + 'static,
    ) -> io::Result<Rc<Self>> {
        listener.set_nonblocking(true)?;
        let relay = Rc::new(Self {
            dialer: Dialer::default(),
            recheck_interval,
            report: Box::new(report),
            allowed_pids: RefCell::default(),
            streams: RefCell::default(),
            stream_count: Cell::new(0),
        });
        spawn_local(relay.clone().accept(listener.try_into()?));
        Ok(relay)
    }

    pub fn allow(&self, pid: u32, id: EnvoyId, cache: Rc<RefCell<Cache>>) {
        let peer = Peer {
            id,
            cache,
            introduction: RefCell::default(),
            may_take_over: watch::Sender::new(false),
        };
        self.allowed_pids.borrow_mut().insert(pid, Rc::new(peer));
    }

    pub fn revoke(&self, id: EnvoyId) {
        self.allowed_pids.borrow_mut().retain(|_, peer| peer.id != id);
    }

    pub fn connect(&self, stream: StreamId, upstream: Upstream) {
        if let Some(orders) = self.streams.borrow().get(&stream) {
            // It fails only for a stream that is ending.
            let _ = orders.try_send(upstream);
        }
    }

    pub fn end(&self, stream: StreamId) {
        self.streams.borrow_mut().remove(&stream);
    }

    pub fn allow_handover(&self, child: EnvoyId) {
        if let Some(peer) = self.peer(child) {
            peer.may_take_over.send_replace(true);
        }
    }

    pub fn cache(&self, id: EnvoyId) -> Option<Rc<RefCell<Cache>>> {
        Some(self.peer(id)?.cache.clone())
    }

    pub fn introduction(&self, id: EnvoyId) -> Option<Introduction> {
        self.peer(id)?.introduction.borrow().clone()
    }

    fn peer(&self, id: EnvoyId) -> Option<Rc<Peer>> {
        self.allowed_pids.borrow().values().find(|peer| peer.id == id).cloned()
    }

    async fn accept(self: Rc<Self>, listener: UnixListener) {
        let allowed =
            |pid: Pid| self.allowed_pids.borrow().get(&pid.as_raw().cast_unsigned()).cloned();
        loop {
            let Ok((socket, _)) = listener.accept().await else {
                // Out of descriptors: trying again at once would spin.
                sleep(Duration::from_millis(50)).await;
                continue;
            };
            let pid = socket.peer_cred().ok().and_then(|peer| peer.pid()).map(Pid::from_raw);
            if let Some(peer) = pid.and_then(allowed) {
                spawn_local(self.clone().serve(peer, socket));
            } else if let Some(wrapper) = pid.and_then(|pid| allowed(getpgid(Some(pid)).ok()?)) {
                (self.report)(wrapper.id, RelayEvent::Wrapped);
            } else {
                tracing::debug!("the relay turned away process {pid:?}");
            }
        }
    }

    async fn serve(self: Rc<Self>, peer: Rc<Peer>, socket: UnixStream) {
        let Ok(mut connection) = h2::server::handshake(socket).await else { return };
        let Some(mut pings) = connection.ping_pong() else { return };
        let pongs = async {
            while pings.ping(Ping::opaque()).await.is_ok() {
                (self.report)(peer.id, RelayEvent::Pong);
                sleep(PING_INTERVAL).await;
            }
        };
        let streams = async {
            while let Some(Ok((request, head))) = connection.accept().await {
                let responder = Responder::new(head);
                match request.uri().path() {
                    ADS_METHOD => {
                        let id = StreamId(self.stream_count.replace(self.stream_count.get() + 1));
                        spawn_local(
                            AdsStream::new(self.clone(), peer.clone(), id).run(request, responder),
                        );
                    }
                    RDS_METHOD => {
                        let allowed = peer.may_take_over.subscribe();
                        spawn_local(serve_handover(allowed, request.into_body(), responder));
                    }
                    _ => responder.finish(Code::UNIMPLEMENTED, "only delta ADS is relayed"),
                }
            }
        };
        tokio::select! { () = pongs => {}, () = streams => {} }
    }
}

/// Gives a child the route that it waits for, once it may take over. See [`HANDOVER`].
async fn serve_handover(
    mut allowed: watch::Receiver<bool>,
    mut requests: RecvStream,
    mut responder: Responder,
) {
    let answer = async {
        if allowed.wait_for(|allowed| *allowed).await.is_ok() {
            let value = RouteConfiguration { name: HANDOVER.into() }.encode_to_vec();
            let resources = vec![Any { type_url: ROUTES.into(), value }];
            responder
                .send(codec::frame(&DiscoveryResponse { resources, type_url: ROUTES.into() }))
                .await;
        }
        // Envoy would only open the stream again.
        std::future::pending::<()>().await;
    };
    let until_envoy_leaves = async {
        while let Some(Ok(chunk)) = requests.data().await {
            let _ = requests.flow_control().release_capacity(chunk.len());
        }
    };
    tokio::select! { () = answer => {}, () = until_envoy_leaves => {} }
}
