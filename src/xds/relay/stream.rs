//! One stream through the relay, from Envoy's request to its ending.

use std::future::{pending, poll_fn};
use std::sync::Arc;

use bytes::Bytes;
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{HeaderMap, Response};
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep_until};

use super::{Admission, Relay};
use crate::locked;
use crate::model::text::without_dump;
use crate::model::token::{Token, quote};
use crate::supervisor::protocol::{EnvoyId, Event, StreamEvent, StreamId};
use crate::xds::codec::{FrameDecoder, Request};
use crate::xds::upstream::Responses;
use crate::xds::{Code, StreamError};

/// Consul ignores a type that it does not know, but checks the token as for any request.
const RECHECK_TYPE: &str = "type.googleapis.com/envoy_keeper.Recheck";

pub struct Stream {
    pub relay: Arc<Relay>,
    pub envoy: EnvoyId,
    pub id: StreamId,
}

impl Stream {
    fn report(&self, event: StreamEvent) {
        self.relay.events.send(Event::Stream(self.envoy, self.id, event));
    }

    pub async fn run(self, request: hyper::Request<RecvStream>, mut reply: Reply) {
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
    ) -> Result<(), StreamError> {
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
    ) -> Result<(), StreamError> {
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
        let mut framer = FrameDecoder::default();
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
pub async fn send(stream: &mut SendStream<Bytes>, mut chunk: Bytes) -> Option<()> {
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
pub struct Reply {
    respond: SendResponse<Bytes>,
    body: Option<SendStream<Bytes>>,
}

impl Reply {
    pub fn new(respond: SendResponse<Bytes>) -> Self {
        Self { respond, body: None }
    }

    pub fn finish(mut self, Code(code): Code, words: &str) {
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
