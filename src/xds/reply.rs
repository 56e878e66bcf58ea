//! The keeper's half of a stream that Envoy has opened.

use bytes::Bytes;
use h2::SendStream;
use h2::server::SendResponse;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response};
use keeper_core::grpc::Code;

use super::codec;

/// Sends responses to Envoy. Like Consul, a responder sends no headers before the first response.
pub struct Responder {
    head: SendResponse<Bytes>,
    body: Option<SendStream<Bytes>>,
}

impl Responder {
    pub fn new(head: SendResponse<Bytes>) -> Self {
        Self { head, body: None }
    }

    /// Returns `None` if Envoy has left.
    pub async fn send(&mut self, bytes: Bytes) -> Option<()> {
        let body = match &mut self.body {
            Some(body) => body,
            None => self.body.insert(self.head.send_response(grpc_head(), false).ok()?),
        };
        codec::send(body, bytes).await
    }

    pub fn finish(mut self, code: Code, message: &str) {
        let status = codec::write_status(code, message);
        // Sending the status fails only if Envoy has left.
        let _ = match &mut self.body {
            Some(body) => body.send_trailers(status),
            None => {
                let mut head = grpc_head();
                head.headers_mut().extend(status);
                self.head.send_response(head, true).map(drop)
            }
        };
    }
}

fn grpc_head() -> Response<()> {
    let mut head = Response::new(());
    head.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    head
}
