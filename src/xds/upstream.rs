//! Connections to Consul's gRPC port: one for each stream, to whichever address answers.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use h2::{Ping, PingPong, RecvStream, SendStream};
use hyper::{HeaderMap, Request, StatusCode};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream, lookup_host};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::{METHOD, StreamError};
use crate::model::address::{Address, SocketPath};
use crate::model::text::root_cause;
use crate::model::token::{self, Token};
use crate::net::tls::{Tls, server_name};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Consul hangs up on pings that come much more often.
const PING_INTERVAL: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(15);
/// The most that Consul can send ahead of Envoy's reading, and so the most that is held here.
const WINDOW: u32 = 1024 * 1024;

#[derive(Debug, Clone, PartialEq)]
pub struct Target {
    pub address: Address,
    pub tls: Option<Tls>,
}

/// Remembers which address to try first.
#[derive(Default)]
pub struct Dialer {
    first: AtomicUsize,
}

impl Dialer {
    /// Resolves the names again, and tries each of their addresses until one speaks HTTP/2.
    pub async fn dial(&self, targets: &[Target]) -> Result<Connection, StreamError> {
        let mut faults = Vec::new();
        let mut routes = Vec::new();
        for target in targets {
            match resolve(&target.address).await {
                Ok(addresses) => routes.extend(addresses.into_iter().map(|to| (target, to))),
                Err(fault) => faults.push(format!("cannot resolve {}: {fault}", target.address)),
            }
        }
        let first = self.first.load(Relaxed);
        for index in (0..routes.len()).map(|step| (first + step) % routes.len()) {
            let (target, address) = &routes[index];
            let attempt = timeout(CONNECT_TIMEOUT, connect(target, address)).await;
            match attempt.unwrap_or_else(|_| Err("no answer in 5s".into())) {
                Ok(connection) => {
                    self.first.store(index, Relaxed);
                    return Ok(connection);
                }
                Err(fault) => faults.push(format!("{address}: {fault}")),
            }
        }
        Err(StreamError::broken(faults.join("; ")))
    }

    /// Makes the next stream start at another address, unless it was the token that failed.
    pub fn learn(&self, ending: &StreamError) {
        self.first.fetch_add(usize::from(!ending.is_auth_failure()), Relaxed);
    }
}

async fn resolve(address: &Address) -> Result<Vec<Address>, String> {
    let Address::Tcp { host, port } = address else { return Ok(vec![address.clone()]) };
    let found = timeout(CONNECT_TIMEOUT, lookup_host((host.as_str(), *port))).await;
    let found = found.map_err(|_| "no answer in 5s")?.map_err(|error| root_cause(&error))?;
    // Name servers shuffle their answers, and moving on needs a steady order.
    let mut found: Vec<_> = found.collect();
    found.sort();
    found.dedup();
    Ok(found.into_iter().map(Address::from).collect())
}

trait Io: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Io for T {}

async fn open(address: &Address) -> std::io::Result<Box<dyn Io>> {
    Ok(match address {
        Address::Unix(path) => Box::new(UnixStream::connect(&SocketPath::new(path)?.path).await?),
        Address::Tcp { host, port } => {
            let stream = TcpStream::connect((host.as_str(), *port)).await?;
            stream.set_nodelay(true)?;
            Box::new(stream)
        }
    })
}

async fn connect(target: &Target, address: &Address) -> Result<Connection, String> {
    let mut io = open(address).await.map_err(|error| root_cause(&error))?;
    let mut hint = "the connection closed at once; Consul is down, or it expects TLS";
    if let Some(tls) = &target.tls {
        let failed = |words| format!("TLS failed: {words}");
        let mut config = tls.config().map_err(failed)?;
        config.alpn_protocols = vec![b"h2".to_vec()];
        let name = server_name(tls.name.as_deref().unwrap_or(target.address.host()));
        let handshake = TlsConnector::from(std::sync::Arc::new(config));
        let secured = handshake.connect(name.map_err(failed)?, io).await;
        io = Box::new(secured.map_err(|error| failed(root_cause(&error)))?);
        hint = "TLS failed: the server hung up; it may want a client certificate";
    }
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
        tls: target.tls.is_some(),
        sender,
        pings,
        _task: task,
    })
}

pub struct Connection {
    pub address: Address,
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
            headers.insert(token::HEADER, token.header());
        }
        let scheme = if self.tls { "https" } else { "http" };
        let mut request = Request::post(format!("{scheme}://local_agent{METHOD}"))
            .body(())
            .expect("a constant address");
        *request.headers_mut() = headers;
        let (head, requests) = self.sender.send_request(request, false).map_err(lost)?;
        Ok((Responses { head, body: None, unreleased: 0, token: token.cloned() }, requests))
    }

    /// Returns once the connection has gone silent. An idle stream that answers pings never does.
    pub async fn silence(&mut self) -> StreamError {
        loop {
            sleep(PING_INTERVAL).await;
            if timeout(PING_TIMEOUT, self.pings.ping(Ping::opaque())).await.is_err() {
                return StreamError::broken(format!(
                    "{}: the connection went silent",
                    self.address
                ));
            }
        }
    }
}

fn lost(error: h2::Error) -> StreamError {
    StreamError::broken(format!("the connection was lost: {}", root_cause(&error)))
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
                if let Some(ending) = StreamError::from_headers(&head.headers, token) {
                    return Err(ending);
                }
                let kind = head.headers.get("content-type").map(|kind| kind.as_bytes());
                let grpc = kind.is_some_and(|kind| kind.starts_with(b"application/grpc"));
                if head.status != StatusCode::OK || !grpc {
                    let status = head.status;
                    return Err(StreamError::broken(format!(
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
        Err(StreamError::from_headers(&trailers, token)
            .unwrap_or_else(|| StreamError::broken("the stream ended without a status")))
    }
}
