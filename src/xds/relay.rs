//! The server that Envoy takes for Consul. The relay passes Envoy's stream on with the active
//! token, and reports what happens on the stream.
//!
//! The relay decides nothing: a stream waits here until the supervisor has it connected.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::os::unix::net::UnixListener as StdListener;
use std::rc::Rc;
use std::time::Duration;

use h2::{Ping, RecvStream};
use keeper_core::bootstrap::render::HANDOVER;
use keeper_core::grpc::Code;
use keeper_core::ids::{EnvoyId, StreamId};
use keeper_core::xds::TypeUrl;
use nix::unistd::{Pid, getpgid};
use prost::Message;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::cache::Cache;
use super::codec;
use super::peer::Peer;
pub use super::peer::RelayEvent;
use super::probe::InitialRequest;
use super::proto::{ADS_METHOD, Any, DiscoveryResponse, RouteConfiguration};
use super::reply::Responder;
use super::stream::{AdsStream, ResponseSource};
use super::upstream::Dialer;

const RDS_METHOD: &str = "/envoy.service.route.v3.RouteDiscoveryService/StreamRoutes";

/// The relay's state.
pub struct Relay {
    pub dialer: Rc<Dialer>,
    recheck_interval: Duration,
    report: Rc<dyn Fn(EnvoyId, RelayEvent)>,
    /// The Envoys by pid. Responses hold private keys, so no other process is served.
    allowed_pids: RefCell<HashMap<u32, Rc<Peer>>>,
    /// The open streams. A message connects a stream, and dropping the sender ends it.
    streams: RefCell<HashMap<StreamId, mpsc::Sender<ResponseSource>>>,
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
            dialer: Rc::default(),
            recheck_interval,
            report: Rc::new(report),
            allowed_pids: RefCell::default(),
            streams: RefCell::default(),
            stream_count: Cell::new(0),
        });
        spawn_local(relay.clone().accept(listener.try_into()?));
        Ok(relay)
    }

    pub fn allow(&self, pid: u32, id: EnvoyId, cache: Rc<RefCell<Cache>>) {
        let report = self.report.clone();
        let peer = Peer::new(id, cache, move |event| report(id, event));
        self.allowed_pids.borrow_mut().insert(pid, Rc::new(peer));
    }

    pub fn revoke(&self, id: EnvoyId) {
        self.allowed_pids.borrow_mut().retain(|_, peer| peer.id != id);
    }

    pub fn connect(&self, stream: StreamId, upstream: ResponseSource) {
        if let Some(orders) = self.streams.borrow().get(&stream) {
            // Sending fails only for a stream that is ending.
            let _ = orders.try_send(upstream);
        }
    }

    pub fn end(&self, stream: StreamId) {
        self.streams.borrow_mut().remove(&stream);
    }

    pub fn ping(&self, id: EnvoyId) {
        if let Some(peer) = self.peer(id) {
            peer.ping.notify_waiters();
        }
    }

    pub fn allow_handover(&self, child: EnvoyId) {
        if let Some(peer) = self.peer(child) {
            peer.may_take_over.send_replace(true);
        }
    }

    pub fn cache(&self, id: EnvoyId) -> Option<Rc<RefCell<Cache>>> {
        Some(self.peer(id)?.cache.clone())
    }

    pub fn initial_request(&self, id: EnvoyId) -> Option<InitialRequest> {
        self.peer(id)?.initial_request.borrow().clone()
    }

    fn peer(&self, id: EnvoyId) -> Option<Rc<Peer>> {
        self.allowed_pids.borrow().values().find(|peer| peer.id == id).cloned()
    }

    async fn accept(self: Rc<Self>, listener: UnixListener) {
        let allowed =
            |pid: Pid| self.allowed_pids.borrow().get(&pid.as_raw().cast_unsigned()).cloned();
        loop {
            let accepted = listener
                .accept()
                .await
                .inspect_err(|error| tracing::debug!("the relay cannot accept: {error}"));
            let Ok((socket, _)) = accepted else {
                // The keeper is out of descriptors, so trying again at once would spin.
                sleep(Duration::from_millis(50)).await;
                continue;
            };
            let pid = socket.peer_cred().ok().and_then(|peer| peer.pid()).map(Pid::from_raw);
            if let Some(peer) = pid.and_then(allowed) {
                spawn_local(self.clone().serve(peer, socket));
            } else if let Some(wrapper) = pid.and_then(|pid| allowed(getpgid(Some(pid)).ok()?)) {
                wrapper.report(RelayEvent::Wrapped);
            } else {
                let pid = pid.map_or(0, Pid::as_raw);
                tracing::debug!("the relay turned away process {pid}");
            }
        }
    }

    async fn serve(self: Rc<Self>, peer: Rc<Peer>, socket: UnixStream) {
        let Ok(mut connection) = h2::server::handshake(socket).await else {
            return tracing::debug!("{} left the relay during its handshake", peer.id);
        };
        let Some(mut pings) = connection.ping_pong() else { return };
        let pongs = async {
            while pings.ping(Ping::opaque()).await.is_ok() {
                peer.report(RelayEvent::Pong);
                peer.ping.notified().await;
            }
        };
        let streams = async {
            while let Some(Ok((request, head))) = connection.accept().await {
                let responder = Responder::new(head);
                match request.uri().path() {
                    ADS_METHOD => {
                        let id = StreamId(self.stream_count.replace(self.stream_count.get() + 1));
                        let stream = AdsStream::new(
                            id,
                            peer.clone(),
                            self.dialer.clone(),
                            self.recheck_interval,
                        );
                        let (sender, orders) = mpsc::channel(1);
                        self.streams.borrow_mut().insert(id, sender);
                        let relay = self.clone();
                        spawn_local(async move {
                            stream.run(request, responder, orders).await;
                            relay.end(id);
                        });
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
            let resources = vec![Any { type_url: TypeUrl::ROUTES.into(), value }];
            responder
                .send(codec::frame(&DiscoveryResponse {
                    resources,
                    type_url: TypeUrl::ROUTES.into(),
                }))
                .await;
        }
        // The stream stays open, since Envoy would only open another.
        std::future::pending::<()>().await;
    };
    let until_envoy_leaves = async {
        while let Some(Ok(chunk)) = requests.data().await {
            let _ = requests.flow_control().release_capacity(chunk.len());
        }
    };
    tokio::select! { () = answer => {}, () = until_envoy_leaves => {} }
}
