//! Connections to Consul's gRPC port: one for each stream, to whichever address answers.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use h2::{Ping, PingPong, RecvStream, SendStream};
use http::{HeaderMap, Request, StatusCode};
use tokio::task::{JoinSet, spawn_local};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::ADS_METHOD;
use super::codec::read_status;
use crate::model::address::Address;
use crate::model::grpc::StreamError;
use crate::model::text::root_cause;
use crate::model::tls::{Target, Tls};
use crate::model::token::{self, Token};
use crate::net::dial::{self, CONNECT_TIMEOUT, Io};
use crate::net::http::token_header;
use crate::net::tls::{load_config, server_name};

/// Consul hangs up on pings that come much more often.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(30);
const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(15);
/// The most that Consul can send ahead of Envoy's reading, and so the most that is held here.
const WINDOW: u32 = 1024 * 1024;
/// Consul holds an API gateway's fresh stream for up to 30 s, while a backend has no endpoints.
pub const LONGEST_HOLD: Duration = Duration::from_secs(35);
/// How long one of several addresses may at first leave a stream unanswered.
const FIRST_PATIENCE: Duration = Duration::from_secs(15);
/// How long a probe's connection is kept for the stream that follows it.
const SPARE_LIFE: Duration = Duration::from_millis(500);

/// Makes connections, and remembers which address to try first.
#[derive(Default)]
pub struct Dialer {
    first: Cell<usize>,
    has_met_silence: Cell<bool>,
    spare: Rc<RefCell<Option<Spare>>>,
}

/// A connection that a probe has left, and the targets that it was made for.
type Spare = (Vec<Target>, Connection);

impl Dialer {
    /// Resolves the names again, and tries each of their addresses until one speaks HTTP/2.
    pub async fn dial(&self, targets: &[Target]) -> Result<Connection, StreamError> {
        if let Some((_, spare)) = self.spare.take().filter(|(made_for, _)| made_for == targets) {
            return Ok(spare);
        }
        let mut errors = Vec::new();
        let mut routes = Vec::new();
        for target in targets {
            match dial::resolve(&target.address).await {
                Ok(addresses) => routes.extend(addresses.into_iter().map(|to| (target, to))),
                Err(error) => {
                    errors.push(format!(
                        "cannot resolve {}: {}",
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
                    self.first.set(index);
                    return Ok(Connection { has_alternatives: routes.len() > 1, ..connection });
                }
                Err(error) => errors.push(format!("{address}: {error}")),
            }
        }
        Err(StreamError::Transport(errors.join("; ")))
    }

    /// Offers `connection` to the next stream. That saves a handshake, and leads the stream to the
    /// very server that has just accepted its token.
    pub fn keep(&self, targets: &[Target], connection: Connection) {
        self.spare.replace(Some((targets.to_vec(), connection)));
        let spare = self.spare.clone();
        spawn_local(async move {
            sleep(SPARE_LIFE).await;
            spare.take();
        });
    }

    /// How long a stream may go unanswered before another address is tried. Every address may be
    /// holding streams, so only the first is left early.
    pub fn patience(&self) -> Duration {
        if self.has_met_silence.get() { LONGEST_HOLD } else { FIRST_PATIENCE }
    }

    pub fn rotate_on_silence(&self) {
        self.has_met_silence.set(true);
        self.rotate();
    }

    /// Makes the next stream start at another address.
    fn rotate(&self) {
        self.first.set(self.first.get() + 1);
    }

    /// Moves on to another address, unless it was the token that failed.
    pub fn rotate_on_error(&self, error: &StreamError) {
        if !error.is_auth_failure() {
            self.rotate();
        }
    }
}

async fn connect(target: &Target, address: &Address) -> Result<Connection, String> {
    let connector = match &target.tls {
        Some(tls) => Some(connector(tls).await.map_err(|error| format!("TLS failed: {error}"))?),
        None => None,
    };
    let attempt = async {
        let io = dial::connect(address).await.map_err(|error| root_cause(&error))?;
        match connector.zip(target.tls.as_ref()) {
            Some((connector, tls)) => {
                let name = server_name(tls.name.as_deref().unwrap_or(target.address.host()))?;
                let secured =
                    connector.connect(name, io).await.map_err(|error| tls_failure(&error))?;
                start_http2(Box::new(secured), address, true).await
            }
            None => start_http2(io, address, false).await,
        }
    };
    timeout(CONNECT_TIMEOUT, attempt).await.unwrap_or_else(|_| Err("no answer in 5s".into()))
}

async fn connector(tls: &Tls) -> Result<TlsConnector, String> {
    let mut config = load_config(tls).await?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(Arc::new(config).into())
}

fn tls_failure(error: &std::io::Error) -> String {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        // The token must never fall back to clear text, so the choice is the operator's.
        Some(rustls::Error::InvalidMessage(_)) => {
            "TLS failed, as the port is plain; if that is intended, write the address with http://"
                .into()
        }
        _ => format!("TLS failed: {}", root_cause(error)),
    }
}

async fn start_http2(io: Box<dyn Io>, address: &Address, tls: bool) -> Result<Connection, String> {
    let hint = if tls {
        "TLS failed: the server hung up; it may want a client certificate"
    } else {
        "the connection closed at once; Consul is down, or it expects TLS"
    };
    let (sender, mut connection) = h2::client::Builder::new()
        .initial_window_size(WINDOW)
        .initial_connection_window_size(WINDOW)
        .handshake(io)
        .await
        .map_err(|_| hint)?;
    let mut pings = connection.ping_pong().ok_or("no pings on this connection")?;
    let mut task = JoinSet::new();
    task.spawn(connection);
    // Nomad's socket accepts even while Consul is down, so only an answer shows a connection.
    pings.ping(Ping::opaque()).await.map_err(|_| hint)?;
    Ok(Connection {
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
    /// Opens the stream with Envoy's `headers`, but with `token` as the only token.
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
        let mut request = Request::post(format!("{scheme}://local_agent{ADS_METHOD}"))
            .body(())
            .expect("a constant address");
        *request.headers_mut() = headers;
        let (head, requests) = self.sender.send_request(request, false).map_err(lost)?;
        Ok((Responses { head, body: None, unreleased: 0, token: token.cloned() }, requests))
    }

    /// Returns once the connection has gone silent. An idle stream that answers pings never does.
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

fn lost(error: h2::Error) -> StreamError {
    StreamError::Transport(format!("the connection was lost: {}", root_cause(&error)))
}

/// Consul's half of a stream.
pub struct Responses {
    head: ResponseFuture,
    body: Option<RecvStream>,
    unreleased: usize,
    token: Option<Token>,
}

impl Responses {
    /// The next bytes, or the stream's end. Consul may send more only as these are asked for.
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
        // It can only fail once the stream is gone, which the reading below reports.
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
