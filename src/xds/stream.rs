//! One ADS stream through the relay, from Envoy's request to its end.

use std::cell::{Cell, RefCell};
use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use h2::{RecvStream, SendStream};
use http::HeaderMap;
use http::header::HOST;
use keeper_core::grpc::{Code, StreamError};
use keeper_core::ids::StreamId;
use keeper_core::tls::Target;
use keeper_core::token::{Token, name_of};
use keeper_core::xds::StreamEvent;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

use super::cache::Cache;
use super::codec::{self, FrameDecoder, Piece};
use super::peer::{Peer, RelayEvent};
use super::probe::InitialRequest;
use super::proto::DeltaRequest;
use super::replay::Replayer;
use super::reply::Responder;
use super::tracker::Tracker;
use super::upstream::{Dialer, Responses};

/// Consul ignores a type that it does not know, but checks the token as for any request
/// (Consul at 01ca6e2, `processDelta` in `agent/xds/delta.go`).
const RECHECK_TYPE: &str = "type.googleapis.com/envoy_keeper.Recheck";
/// The queue has room for Envoy's first request of each type, which are read while the stream waits.
const QUEUED_REQUESTS: usize = 8;

/// Where a stream gets its responses.
pub enum ResponseSource {
    Consul {
        token: Option<Token>,
        targets: Vec<Target>,
    },
    /// The cache of an earlier Envoy.
    Replay(Rc<RefCell<Cache>>),
}

/// One stream that Envoy has opened.
pub(super) struct AdsStream {
    id: StreamId,
    peer: Rc<Peer>,
    dialer: Rc<Dialer>,
    recheck_interval: Duration,
    tracker: RefCell<Tracker>,
    is_answered: Cell<bool>,
}

impl AdsStream {
    pub fn new(
        id: StreamId,
        peer: Rc<Peer>,
        dialer: Rc<Dialer>,
        recheck_interval: Duration,
    ) -> Self {
        let tracker = Tracker::new(peer.cache.clone()).into();
        Self { id, peer, dialer, recheck_interval, tracker, is_answered: Cell::new(false) }
    }

    fn report(&self, event: StreamEvent) {
        self.peer.report(RelayEvent::Stream(self.id, event));
    }

    /// Waits for `orders` to name an upstream, and serves the stream until `orders` is closed.
    pub async fn run(
        self,
        request: http::Request<RecvStream>,
        mut responder: Responder,
        mut orders: mpsc::Receiver<ResponseSource>,
    ) {
        self.report(StreamEvent::Opened);
        let (mut head, body) = request.into_parts();
        // A proxy in front of Consul may route by Envoy's `:authority`, so that goes with the headers.
        if let Some(authority) = head.uri.authority().and_then(|name| name.as_str().parse().ok()) {
            head.headers.insert(HOST, authority);
        }
        let (queue, requests) = mpsc::channel(QUEUED_REQUESTS);
        let serve = async {
            let (token, targets) = match orders.recv().await? {
                ResponseSource::Consul { token, targets } => (token, targets),
                ResponseSource::Replay(source) => {
                    let replayer = Replayer::new(source, self.peer.cache.clone());
                    self.replay(replayer, requests, &mut orders, &mut responder).await;
                    return None;
                }
            };
            self.tracker.borrow_mut().token.clone_from(&token);
            tokio::select! {
                result = self.forward(head.headers.clone(), token, &targets, requests, &mut responder) => result.err(),
                _ = orders.recv() => None,
            }
        };
        let error = tokio::select! {
            biased;
            () = self.read_requests(&head.headers, body, queue) => None,
            error = serve => {
                self.tracker.borrow_mut().on_cut();
                error
            }
        };
        match &error {
            Some(error) => {
                responder.finish(error.code().unwrap_or(Code::UNAVAILABLE), error.message());
            }
            None => responder.finish(Code::OK, ""),
        }
        self.report(StreamEvent::Closed(error));
    }

    /// Reads Envoy's half, no faster than it is passed on. Returns when Envoy closes it.
    async fn read_requests(
        &self,
        headers: &HeaderMap,
        mut body: RecvStream,
        queue: mpsc::Sender<Piece>,
    ) {
        let mut decoder = FrameDecoder::new(self.tracker.borrow().read_limit());
        while let Some(Ok(chunk)) = body.data().await {
            let length = chunk.len();
            for mut piece in decoder.feed(chunk) {
                if let Piece::Frame(frame) = &mut piece {
                    if self.peer.initial_request.borrow().is_none() {
                        self.peer
                            .initial_request
                            .replace(InitialRequest::from_request(headers, frame));
                    }
                    let event = self.tracker.borrow_mut().on_request(frame);
                    event.into_iter().for_each(|event| self.report(event));
                } else {
                    self.tracker.borrow_mut().on_unread_request();
                }
                // If Consul has closed the stream, the other half is about to say why.
                let _ = queue.send(piece).await;
            }
            let _ = body.flow_control().release_capacity(length);
        }
    }

    /// Answers Envoy in Consul's place, until the stream is ended and all is acknowledged.
    async fn replay(
        &self,
        mut replayer: Replayer,
        mut requests: mpsc::Receiver<Piece>,
        orders: &mut mpsc::Receiver<ResponseSource>,
        responder: &mut Responder,
    ) -> Option<()> {
        loop {
            let piece = tokio::select! {
                piece = requests.recv() => piece?,
                _ = orders.recv(), if replayer.is_settled() => return None,
            };
            let Piece::Frame(frame) = piece else { return None };
            if let Some(response) = replayer
                .respond(codec::decode(&frame)?)
                .inspect_err(|error| tracing::warn!("cannot read the replay: {error}"))
                .ok()?
            {
                let frame = codec::frame(&response);
                drop(response);
                // A replayed response enters this Envoy's own cache like any other.
                self.tracker.borrow_mut().on_response(&frame);
                responder.send(frame).await?;
            }
        }
    }

    /// Connects the stream to Consul. Returns `Ok` if the stream ends through no fault of Consul's.
    async fn forward(
        &self,
        headers: HeaderMap,
        token: Option<Token>,
        targets: &[Target],
        requests: mpsc::Receiver<Piece>,
        responder: &mut Responder,
    ) -> Result<(), StreamError> {
        let dialer = &self.dialer;
        let mut connection = dialer.dial(targets).await?;
        tracing::debug!(
            "{} is connected to {}, with token {}",
            self.peer.id,
            connection.address,
            name_of(token.as_ref())
        );
        self.report(StreamEvent::Connected);
        let (responses, to_consul) = connection.open(headers, token.as_ref())?;
        let has_alternatives = connection.has_alternatives;
        let unanswered = async {
            sleep(dialer.answer_timeout()).await;
            // Consul is silent on a proxy that is not registered, so silence is no failure.
            if self.is_answered.get() || !has_alternatives {
                pending::<()>().await;
            } else {
                dialer.move_on_after_timeout();
            }
        };
        let result = tokio::select! {
            biased;
            result = self.pass_responses(responses, responder) => result,
            () = self.pass_requests(requests, to_consul) => Ok(()),
            () = unanswered => Ok(()),
            error = connection.keepalive() => Err(error),
        };
        result.inspect_err(|error| dialer.move_on_after_error(error))
    }

    async fn pass_responses(
        &self,
        mut responses: Responses,
        responder: &mut Responder,
    ) -> Result<(), StreamError> {
        let mut decoder = FrameDecoder::new(self.tracker.borrow().read_limit());
        loop {
            let chunk = responses.next().await?;
            if !self.is_answered.replace(true) {
                self.report(StreamEvent::Established);
            }
            for piece in decoder.feed(chunk) {
                if let Piece::Frame(frame) = &piece {
                    self.tracker.borrow_mut().on_response(frame);
                }
                if responder.send(piece.into_bytes()).await.is_none() {
                    return Ok(());
                }
            }
        }
    }

    /// Passes Envoy's requests on, and between them has Consul recheck the token.
    async fn pass_requests(
        &self,
        mut requests: mpsc::Receiver<Piece>,
        mut to_consul: SendStream<Bytes>,
    ) {
        let mut recheck_at = Instant::now() + self.recheck_interval;
        let mut is_between_messages = true;
        loop {
            let bytes = tokio::select! {
                piece = requests.recv() => {
                    let Some(piece) = piece else { return };
                    is_between_messages = piece.ends_message();
                    piece.into_bytes()
                }
                () = sleep_until(recheck_at), if is_between_messages => {
                    recheck_at = Instant::now() + self.recheck_interval;
                    if !self.is_answered.get() {
                        continue;
                    }
                    codec::frame(&DeltaRequest { type_url: RECHECK_TYPE.into(), ..Default::default() })
                }
            };
            if codec::send(&mut to_consul, bytes).await.is_none() {
                // Consul has closed the stream, and the other half is about to say why.
                return pending().await;
            }
        }
    }
}
