//! Passes Envoy's xDS stream to Consul, with the active token, and reports how it fares.
//!
//! It decides nothing: a stream waits here until the supervisor admits it.

use std::collections::HashMap;
use std::future::{pending, poll_fn};
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use h2::server::SendResponse;
use h2::{Ping, RecvStream, SendStream};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{HeaderMap, Response};
use nix::unistd::{Pid, getpgid};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep, sleep_until};

use super::frames::{Framer, Request};
use super::upstream::{Dialer, Responses, Target};
use super::{Code, Ending, METHOD, probe};
use crate::locked;
use crate::supervisor::protocol::{
    EnvoyEvent, EnvoyId, Event, Events, PULSE, StreamEvent, StreamId,
};
use crate::text::without_dump;
use crate::token::{Token, quote};

/// Consul ignores a type that it does not know, but checks the token as for any request.
const RECHECK_TYPE: &str = "type.googleapis.com/envoy_keeper.Recheck";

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
    pub async fn prove(&self, token: &Token, targets: &[Target]) -> Result<(), Ending> {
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
                let reply = Reply { respond, body: None };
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

struct Stream {
    relay: Arc<Relay>,
    envoy: EnvoyId,
    id: StreamId,
}

impl Stream {
    fn report(&self, event: StreamEvent) {
        self.relay.events.send(Event::Stream(self.envoy, self.id, event));
    }

    async fn run(self, request: hyper::Request<RecvStream>, mut reply: Reply) {
        let (sender, mut orders) = mpsc::unbounded_channel();
        locked(&self.relay.streams).insert(self.id, sender);
        self.report(StreamEvent::Opened);
        let admission = tokio::select! {
            admission = orders.recv() => admission,
            _ = poll_fn(|cx| reply.respond.poll_reset(cx)) => None,
        };
        let ending = match admission {
            Some(admission) => tokio::select! {
                ending = self.forward(admission, request, &mut reply) => ending.err(),
                _ = orders.recv() => None,
            },
            None => None,
        };
        self.relay.end(self.id);
        match &ending {
            Some(ending) => reply.finish(ending.code.unwrap_or(Code::UNAVAILABLE), &ending.words),
            None => reply.finish(Code::OK, ""),
        }
        self.report(StreamEvent::Closed(ending));
    }

    /// `Ok` when it was Envoy that left.
    async fn forward(
        &self,
        Admission { token, targets }: Admission,
        request: hyper::Request<RecvStream>,
        reply: &mut Reply,
    ) -> Result<(), Ending> {
        let mut connection = self.relay.dialer.dial(&targets).await?;
        tracing::debug!("{} is connected to {}", self.envoy, connection.address);
        self.report(StreamEvent::Connected);
        let (head, body) = request.into_parts();
        let (responses, requests) = connection.open(head.headers, token.as_ref())?;
        let answered = Notify::new();
        let result = tokio::select! {
            biased;
            result = self.pass_responses(responses, reply, &answered) => result,
            () = self.pass_requests(body, requests, &answered, token.as_ref()) => Ok(()),
            ending = connection.silence() => Err(ending),
        };
        result.inspect_err(|ending| self.relay.dialer.learn(ending))
    }

    async fn pass_responses(
        &self,
        mut responses: Responses,
        reply: &mut Reply,
        answered: &Notify,
    ) -> Result<(), Ending> {
        let mut chunk = responses.next().await?;
        self.report(StreamEvent::Answered);
        answered.notify_one();
        let Ok(body) = reply.respond.send_response(grpc_head(), false) else { return Ok(()) };
        let body = reply.body.insert(body);
        while send(body, chunk).await.is_some() {
            chunk = responses.next().await?;
        }
        Ok(())
    }

    /// Returns when Envoy closes its half.
    async fn pass_requests(
        &self,
        mut body: RecvStream,
        mut requests: SendStream<Bytes>,
        answered: &Notify,
        token: Option<&Token>,
    ) {
        let mut framer = Framer::default();
        let mut recheck_at = None;
        let mut first = true;
        loop {
            let recheck = recheck_at.filter(|_| framer.at_boundary());
            let chunk = tokio::select! {
                chunk = body.data() => {
                    let Some(Ok(chunk)) = chunk else { return };
                    let _ = body.flow_control().release_capacity(chunk.len());
                    for frame in framer.feed(&chunk) {
                        self.read(frame, std::mem::take(&mut first), token);
                    }
                    chunk
                }
                () = answered.notified() => {
                    recheck_at = Some(Instant::now() + self.relay.recheck);
                    continue;
                }
                () = sleep_until(recheck.unwrap_or_else(Instant::now)), if recheck.is_some() => {
                    recheck_at = Some(Instant::now() + self.relay.recheck);
                    Request { type_url: RECHECK_TYPE.into(), ..Request::default() }.frame()
                }
            };
            if send(&mut requests, chunk).await.is_none() {
                // Consul has closed the stream, and the other half is about to say why.
                return pending().await;
            }
        }
    }

    fn read(&self, frame: Bytes, first: bool, token: Option<&Token>) {
        let Some(request) = Request::from_frame(&frame) else { return };
        if !request.response_nonce.is_empty() {
            let kind = quote(request.type_url.rsplit('.').next().unwrap_or_default(), None);
            let error =
                request.error_detail.map(|status| quote(&without_dump(&status.message), token));
            self.report(StreamEvent::Verdict { kind, error });
        } else if first {
            *locked(&self.relay.first_request) = frame;
        }
    }
}

/// Sends no faster than the peer reads. `None` if the stream is gone.
async fn send(stream: &mut SendStream<Bytes>, mut chunk: Bytes) -> Option<()> {
    while !chunk.is_empty() {
        stream.reserve_capacity(chunk.len());
        while stream.capacity() == 0 {
            poll_fn(|cx| stream.poll_capacity(cx)).await?.ok()?;
        }
        stream.send_data(chunk.split_to(stream.capacity().min(chunk.len())), false).ok()?;
    }
    Some(())
}

fn grpc_head() -> Response<()> {
    let mut head = Response::new(());
    head.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    head
}

/// The keeper's half of Envoy's stream.
struct Reply {
    respond: SendResponse<Bytes>,
    body: Option<SendStream<Bytes>>,
}

impl Reply {
    fn finish(mut self, Code(code): Code, words: &str) {
        let mut status = HeaderMap::new();
        status.insert("grpc-status", u16::from(code).into());
        let words = percent_encoding::utf8_percent_encode(words, percent_encoding::CONTROLS);
        if let Ok(words) = words.to_string().try_into() {
            status.insert("grpc-message", words);
        }
        // Either fails only if Envoy has left.
        let _ = match &mut self.body {
            Some(body) => body.send_trailers(status),
            None => {
                let mut head = grpc_head();
                head.headers_mut().extend(status);
                self.respond.send_response(head, true).map(drop)
            }
        };
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::timeout;

    use super::*;

    /// No real Envoy sends enough to show this, so the test takes its place.
    #[tokio::test]
    async fn a_consul_that_does_not_read_holds_envoy_back() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let target = Target { address: listener.local_addr().unwrap().into(), tls: None };
        let (accepted, mut requests) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            let mut consul =
                h2::server::handshake(listener.accept().await.unwrap().0).await.unwrap();
            while let Some(Ok(request)) = consul.accept().await {
                accepted.send(request).unwrap();
            }
        });
        let (events, mut heard) = mpsc::unbounded_channel();
        let relay = Relay::start(Events(events), Duration::from_secs(10)).unwrap();
        relay.invite(Pid::this(), EnvoyId(1));
        let socket = UnixStream::connect(relay.socket.replace('@', "\0")).await.unwrap();
        let (mut envoy, connection) = h2::client::handshake(socket).await.unwrap();
        tokio::spawn(connection);
        let post = |path| hyper::Request::post(format!("http://relay{path}")).body(()).unwrap();

        let (other, _) =
            envoy.send_request(post("/hashicorp.consul.acl.ACLService/Login"), true).unwrap();
        assert_eq!(other.await.unwrap().headers()["grpc-status"], "12");

        let (_response, mut stream) = envoy.send_request(post(METHOD), false).unwrap();
        while !matches!(heard.recv().await, Some(Event::Stream(..))) {}
        relay.admit(StreamId(0), None, vec![target]);
        let (request, _respond) = requests.recv().await.unwrap();
        let message = Request { node: vec![7; 8 << 20], ..Request::default() }.frame();
        let mut sending = std::pin::pin!(send(&mut stream, message.clone()));
        assert!(
            timeout(Duration::from_secs(1), &mut sending).await.is_err(),
            "the relay took it all"
        );

        let (mut body, mut received) = (request.into_body(), Vec::new());
        let reading = async {
            while received.len() < message.len() {
                let chunk = body.data().await.unwrap().unwrap();
                body.flow_control().release_capacity(chunk.len()).unwrap();
                received.extend(chunk);
            }
        };
        tokio::join!(sending, reading);
        assert!(received == message);
    }
}
