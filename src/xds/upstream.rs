//! Connections to Consul's gRPC port: one for each stream, to whichever address answers.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use h2::{Ping, PingPong, RecvStream, SendStream};
use http::{HeaderMap, HeaderValue, Request, StatusCode, Uri};
use keeper_core::address::Address;
use keeper_core::grpc::StreamError;
use keeper_core::policy::{
    CONNECT_TIMEOUT, FIRST_ANSWER_TIMEOUT, KEEPALIVE_INTERVAL, KEEPALIVE_TIMEOUT, LONGEST_HOLD,
};
use keeper_core::text::root_cause;
use keeper_core::tls::{Target, Tls};
use keeper_core::token::{self, Token};
use keeper_host::dial::{self, Io};
use keeper_host::http::client::token_header;
use keeper_host::tls::{failure, load_config, sni};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::codec::read_status;
use super::proto::ADS_METHOD;

/// The window bounds what Consul can send ahead of Envoy's reading, and so what the keeper holds.
const WINDOW: u32 = 1024 * 1024;

/// Makes connections, and remembers which address to try first.
#[derive(Default)]
pub struct Dialer {
    first: Cell<usize>,
    has_timed_out: Cell<bool>,
}

impl Dialer {
    /// Resolves the names again, and tries each of their addresses until one speaks HTTP/2.
    pub async fn dial(&self, targets: &[Target]) -> Result<Connection, StreamError> {
        let mut errors = Vec::new();
        let mut routes = Vec::new();
        for target in targets {
            match dial::resolve(&target.address).await {
                Ok(addresses) => routes.extend(addresses.into_iter().map(|to| (target, to))),
                Err(error) => {
                    errors.push(format!(
                        "cannot resolve {}: {}; check the name and the system's name servers",
                        target.address,
                        root_cause(&error)
                    ));
                }
            }
        }
        let first = self.first.get();
        for index in (0..routes.len()).map(|step| (first + step) % routes.len()) {
            let (target, address) = &routes[index];
            match connect(target, address).await {
                Ok(connection) => {
                    errors.iter().for_each(|error| tracing::debug!("passing over {error}"));
                    self.first.set(index);
                    return Ok(Connection { has_alternatives: routes.len() > 1, ..connection });
                }
                Err(error) => errors.push(format!("{address}: {error:#}")),
            }
        }
        Err(StreamError::Transport(errors.join("; ")))
    }

    /// How long a stream may go unanswered before another address is tried. Only the first timeout
    /// is short, since Consul may delay its answer at every address.
    pub fn answer_timeout(&self) -> Duration {
        if self.has_timed_out.get() { LONGEST_HOLD } else { FIRST_ANSWER_TIMEOUT }
    }

    pub fn move_on_after_timeout(&self) {
        self.has_timed_out.set(true);
        self.move_on();
    }

    /// Makes the next stream start at another address.
    fn move_on(&self) {
        self.first.set(self.first.get() + 1);
    }

    /// Moves on to another address, unless the token was at fault.
    pub fn move_on_after_error(&self, error: &StreamError) {
        if !error.is_auth_failure() {
            self.move_on();
        }
    }
}

async fn connect(target: &Target, address: &Address) -> Result<Connection> {
    let secured = match &target.tls {
        Some(tls) => Some((tls, connector(tls).await.context("TLS failed")?)),
        None => None,
    };
    let attempt = async {
        let mut io = dial::connect(address).await?;
        if let Some((tls, connector)) = secured {
            let handshake = connector.connect(sni(tls), io).await;
            io = Box::new(handshake.map_err(|error| anyhow!(failure::describe(&error, tls)))?);
        }
        start_http2(io, address, target.tls.is_some()).await.with_context(|| match &target.tls {
            Some(tls) => failure::hung_up(tls),
            None => "the connection closed at once; Consul is down, or it expects TLS".into(),
        })
    };
    match timeout(CONNECT_TIMEOUT, attempt).await {
        Ok(connection) => connection,
        Err(_) => bail!("no answer in {}s", CONNECT_TIMEOUT.as_secs()),
    }
}

async fn connector(tls: &Tls) -> Result<TlsConnector> {
    let mut config = load_config(tls).await?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(Arc::new(config).into())
}

/// Returns `None` if the server hangs up, or does not speak HTTP/2.
async fn start_http2(io: Box<dyn Io>, address: &Address, tls: bool) -> Option<Connection> {
    let (sender, mut connection) = h2::client::Builder::new()
        .initial_window_size(WINDOW)
        .initial_connection_window_size(WINDOW)
        .handshake(io)
        .await
        .ok()?;
    let mut pings = connection.ping_pong()?;
    let mut task = JoinSet::new();
    task.spawn(connection);
    // Nomad's socket accepts even while Consul is down (Nomad 2.0.5,
    // `client/allocrunner/consul_grpc_sock_hook.go`), so only an answer shows a connection.
    pings.ping(Ping::opaque()).await.ok()?;
    Some(Connection {
        address: address.clone(),
        has_alternatives: false,
        tls,
        sender,
        pings,
        _task: task,
    })
}

/// One HTTP/2 connection to Consul.
pub struct Connection {
    pub address: Address,
    /// Whether there are other addresses to try.
    pub has_alternatives: bool,
    tls: bool,
    sender: SendRequest<Bytes>,
    pings: PingPong,
    _task: JoinSet<Result<(), h2::Error>>,
}

impl Connection {
    /// Opens the stream with Envoy's `headers`, but with `token` as the only token. The header `host`
    /// becomes the stream's `:authority`.
    pub fn open(
        &mut self,
        mut headers: HeaderMap,
        token: Option<&Token>,
    ) -> Result<(Responses, SendStream<Bytes>), StreamError> {
        headers.remove(token::HEADER);
        if let Some(token) = token {
            headers.insert(token::HEADER, token_header(token));
        }
        let scheme = if self.tls { "https" } else { "http" };
        let host = headers.remove(http::header::HOST);
        let authority = host.as_ref().map_or(&b"local_agent"[..], HeaderValue::as_bytes);
        let uri = Uri::builder().scheme(scheme).authority(authority).path_and_query(ADS_METHOD);
        let mut request =
            (uri.build().and_then(|uri| Request::post(uri).body(()))).map_err(|_| {
                StreamError::Transport("the bootstrap's authority is not a name".into())
            })?;
        *request.headers_mut() = headers;
        let (head, requests) = self.sender.send_request(request, false).map_err(lost)?;
        Ok((Responses { head, body: None, unreleased: 0, token: token.cloned() }, requests))
    }

    /// Returns once the connection has gone silent. An idle connection that answers pings is not silent.
    pub async fn keepalive(&mut self) -> StreamError {
        loop {
            sleep(KEEPALIVE_INTERVAL).await;
            if timeout(KEEPALIVE_TIMEOUT, self.pings.ping(Ping::opaque())).await.is_err() {
                return StreamError::Transport(format!(
                    "{}: the connection went silent",
                    self.address
                ));
            }
        }
    }
}

/// The text of an `h2::Error` can hold a dump of bytes, so only its kind is shown.
fn lost(error: h2::Error) -> StreamError {
    let cause = match (error.get_io(), error.reason()) {
        (Some(error), _) => error.kind().to_string(),
        (None, None | Some(h2::Reason::NO_ERROR)) => "it was closed".into(),
        (None, Some(reason)) => reason.description().into(),
    };
    StreamError::Transport(format!("the connection was lost: {cause}"))
}

/// Consul's half of a stream.
pub struct Responses {
    head: ResponseFuture,
    body: Option<RecvStream>,
    unreleased: usize,
    token: Option<Token>,
}

impl Responses {
    /// Returns the next bytes, or the stream's end. Each call lets Consul send more.
    pub async fn next(&mut self) -> Result<Bytes, StreamError> {
        let token = self.token.as_ref();
        let body = match &mut self.body {
            Some(body) => body,
            None => {
                let (head, body) = (&mut self.head).await.map_err(lost)?.into_parts();
                if let Some(error) = read_status(&head.headers, token) {
                    return Err(error);
                }
                let kind = head.headers.get("content-type").map(|kind| kind.as_bytes());
                let grpc = kind.is_some_and(|kind| kind.starts_with(b"application/grpc"));
                if head.status != StatusCode::OK || !grpc {
                    let status = head.status;
                    return Err(StreamError::Transport(format!(
                        "HTTP {status} from a port without gRPC"
                    )));
                }
                self.body.insert(body)
            }
        };
        // Releasing fails only once the stream is gone, which the reading below reports.
        let _ = body.flow_control().release_capacity(std::mem::take(&mut self.unreleased));
        while let Some(chunk) = body.data().await.transpose().map_err(lost)? {
            if !chunk.is_empty() {
                self.unreleased = chunk.len();
                return Ok(chunk);
            }
        }
        let trailers = body.trailers().await.map_err(lost)?.unwrap_or_default();
        Err(read_status(&trailers, token)
            .unwrap_or_else(|| StreamError::Transport("the stream ended without a status".into())))
    }
}
