//! Passes Envoy's xDS stream to Consul, with the active token, and reports how it fares.
//!
//! It decides nothing: a stream waits here until the supervisor admits it.

mod stream;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use h2::Ping;
use nix::unistd::{Pid, getpgid};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::time::sleep;

use self::stream::{Reply, Stream};
use super::upstream::{Dialer, Target};
use super::{Code, METHOD, StreamError, probe};
use crate::locked;
use crate::model::token::Token;
use crate::supervisor::protocol::{EnvoyEvent, EnvoyId, Event, Events, PULSE, StreamId};

struct Admission {
    token: Option<Token>,
    targets: Vec<Target>,
}

pub struct Relay {
    /// An abstract socket, which needs no writable folder and leaves nothing behind.
    pub socket: String,
    events: Events,
    recheck: Duration,
    dialer: Dialer,
    /// Responses hold private keys, so only these processes are served.
    guests: Mutex<HashMap<Pid, EnvoyId>>,
    /// A message admits the stream; dropping the sender ends it.
    streams: Mutex<HashMap<StreamId, mpsc::UnboundedSender<Admission>>>,
    stream_count: AtomicU64,
    first_request: Mutex<Bytes>,
}

impl Relay {
    pub fn start(events: Events, recheck: Duration) -> io::Result<Arc<Self>> {
        let name = format!("envoy-keeper-{:016x}", fastrand::u64(..));
        let listener = UnixListener::bind(format!("\0{name}"))?;
        let relay = Arc::new(Self {
            socket: format!("@{name}"),
            events,
            recheck,
            dialer: Dialer::default(),
            guests: Mutex::default(),
            streams: Mutex::default(),
            stream_count: AtomicU64::new(0),
            first_request: Mutex::default(),
        });
        tokio::spawn(relay.clone().accept(listener));
        Ok(relay)
    }

    pub fn invite(&self, pid: Pid, envoy: EnvoyId) {
        locked(&self.guests).insert(pid, envoy);
    }

    pub fn dismiss(&self, envoy: EnvoyId) {
        locked(&self.guests).retain(|_, guest| *guest != envoy);
    }

    pub fn admit(&self, stream: StreamId, token: Option<Token>, targets: Vec<Target>) {
        if let Some(orders) = locked(&self.streams).get(&stream) {
            let _ = orders.send(Admission { token, targets });
        }
    }

    pub fn end(&self, stream: StreamId) {
        locked(&self.streams).remove(&stream);
    }

    /// Replays Envoy's first request on a second stream.
    pub async fn prove(&self, token: &Token, targets: &[Target]) -> Result<(), StreamError> {
        let request = locked(&self.first_request).clone();
        let proof = probe::prove(&self.dialer, targets, Some(token), request).await;
        proof.inspect_err(|ending| self.dialer.learn(ending))
    }

    async fn accept(self: Arc<Self>, listener: UnixListener) {
        loop {
            let Ok((socket, _)) = listener.accept().await else {
                // Out of descriptors: trying again at once would spin.
                sleep(Duration::from_millis(50)).await;
                continue;
            };
            let pid = socket.peer_cred().ok().and_then(|peer| peer.pid()).map(Pid::from_raw);
            if let Some(envoy) = self.guest(pid) {
                tokio::spawn(self.clone().serve(envoy, socket));
            } else if let Some(wrapper) = self.guest(pid.and_then(|pid| getpgid(Some(pid)).ok())) {
                self.events.send(Event::Envoy(wrapper, EnvoyEvent::Wrapped));
            } else {
                tracing::debug!("the relay turned away process {pid:?}");
            }
        }
    }

    fn guest(&self, pid: Option<Pid>) -> Option<EnvoyId> {
        locked(&self.guests).get(&pid?).copied()
    }

    async fn serve(self: Arc<Self>, envoy: EnvoyId, socket: UnixStream) {
        let Ok(mut connection) = h2::server::handshake(socket).await else { return };
        let Some(mut pings) = connection.ping_pong() else { return };
        // Envoy's main thread answers these, also while it has no admin port.
        let pulse = async {
            while pings.ping(Ping::opaque()).await.is_ok() {
                self.events.send(Event::Envoy(envoy, EnvoyEvent::Pulse));
                sleep(PULSE).await;
            }
        };
        let streams = async {
            while let Some(Ok((request, respond))) = connection.accept().await {
                let reply = Reply::new(respond);
                if request.uri().path() == METHOD {
                    let id = StreamId(self.stream_count.fetch_add(1, Relaxed));
                    tokio::spawn(Stream { relay: self.clone(), envoy, id }.run(request, reply));
                } else {
                    reply.finish(Code::UNIMPLEMENTED, "only delta ADS is relayed");
                }
            }
        };
        tokio::select! { () = pulse => {}, () = streams => {} }
    }
}
