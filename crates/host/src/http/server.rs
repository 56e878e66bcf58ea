//! A small HTTP server that only reads. No client can keep another waiting.

use std::cell::Cell;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use keeper_core::health::Condition;
use keeper_core::policy::{REQUEST_TIMEOUT, RESPONSE_TIMEOUT};
use socket2::{Domain, Type};
use tokio::net::{TcpListener, UnixListener};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{sleep, timeout};

use crate::config::listen::Listen;
use crate::dial::{Io, look_up};

const MAX_CONNECTIONS: usize = 128;
const MAX_REQUEST_HEAD: usize = 16 * 1024;

pub type Response = hyper::Response<UnsyncBoxBody<Bytes, io::Error>>;

thread_local! {
    /// Each open connection holds a clone of this counter.
    static OPEN: Rc<()> = Rc::new(());
}

/// A socket to serve on.
pub enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl Listener {
    pub fn tcp(listener: std::net::TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self::Tcp(listener.try_into()?))
    }

    pub fn unix(listener: std::os::unix::net::UnixListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self::Unix(listener.try_into()?))
    }

    async fn accept(&self) -> io::Result<Box<dyn Io>> {
        Ok(match self {
            Self::Tcp(listener) => Box::new(listener.accept().await?.0),
            Self::Unix(listener) => Box::new(listener.accept().await?.0),
        })
    }
}

/// Answers GET and HEAD with what `respond` gives for the URI.
pub async fn serve(listener: Listener, respond: impl AsyncFn(&Uri) -> Response + 'static) {
    let respond = Rc::new(respond);
    let mut connections: VecDeque<JoinHandle<()>> = VecDeque::new();
    loop {
        let accepted = listener.accept().await;
        connections.retain(|connection| !connection.is_finished());
        // A health check is quick and young, so the oldest connection makes room.
        let is_full = connections.len() >= max_connections() || accepted.is_err();
        if is_full && let Some(oldest) = connections.pop_front() {
            oldest.abort();
        }
        match accepted {
            Ok(socket) => {
                let open = OPEN.with(Rc::clone);
                let work = serve_connection(socket, respond.clone());
                connections.push_back(spawn_local(async move {
                    work.await;
                    drop(open);
                }));
            }
            Err(_) => sleep(Duration::from_millis(20)).await,
        }
        tokio::task::yield_now().await;
    }
}

/// Whether some client has been accepted, and still waits for its answer.
pub fn has_clients() -> bool {
    OPEN.with(Rc::strong_count) > 1
}

/// Clients must never use up the descriptors that Envoy's stream needs.
fn max_connections() -> usize {
    let limit = nix::sys::resource::getrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE);
    limit.map_or(MAX_CONNECTIONS, |(soft, _)| MAX_CONNECTIONS.min(soft as usize / 8))
}

async fn serve_connection(socket: Box<dyn Io>, respond: Rc<impl AsyncFn(&Uri) -> Response>) {
    let has_asked = Cell::new(false);
    let service = service_fn(|request: Request<_>| {
        has_asked.set(true);
        let respond = respond.clone();
        async move {
            if matches!(*request.method(), Method::GET | Method::HEAD) {
                return Ok::<_, Infallible>(respond(request.uri()).await);
            }
            let mut response = text(StatusCode::METHOD_NOT_ALLOWED, "use GET or HEAD\n");
            response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
            Ok(response)
        }
    });
    let mut http = http1::Builder::new();
    http.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST_HEAD);
    let mut exchange = std::pin::pin!(http.serve_connection(TokioIo::new(socket), service));
    // A client that is slow, or that does not speak HTTP, is dropped without a report.
    if timeout(REQUEST_TIMEOUT, &mut exchange).await.is_err() && has_asked.get() {
        let _ = timeout(RESPONSE_TIMEOUT, exchange).await;
    }
}

pub fn streamed(
    content_type: &'static str,
    body: impl hyper::body::Body<Data = Bytes, Error = io::Error> + Send + 'static,
) -> Response {
    let mut response = Response::new(body.boxed_unsync());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

pub fn response(status: StatusCode, content_type: &'static str, body: String) -> Response {
    let mut response = streamed(content_type, Full::from(body).map_err(|never| match never {}));
    *response.status_mut() = status;
    response
}

pub fn text(status: StatusCode, body: &str) -> Response {
    response(status, "text/plain", body.into())
}

pub fn json(status: StatusCode, body: &impl serde::Serialize) -> Response {
    response(status, "application/json", serde_json::to_string(body).unwrap_or_default() + "\n")
}

pub fn health_response(condition: &Condition) -> Response {
    json(
        if condition.is_critical() { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK },
        condition,
    )
}

/// Opens the keeper's port.
pub fn bind(listen: &Listen) -> Result<std::net::TcpListener> {
    bind_port(listen).map_err(|error| {
        anyhow!("cannot listen on {}: {error}; {}", listen.address(), listen.remedy)
    })
}

fn bind_port(listen: &Listen) -> io::Result<std::net::TcpListener> {
    // A machine may have no IPv6, and then IPv4 alone will do.
    if listen.is_every_address
        && let Ok(listener) = bind_ipv4_and_ipv6(listen.port)
    {
        return Ok(listener);
    }
    let found = look_up(&listen.host, listen.port)?;
    std::net::TcpListener::bind(&found[..found.len().min(1)])
}

fn bind_ipv4_and_ipv6(port: u16) -> io::Result<std::net::TcpListener> {
    let socket = socket2::Socket::new(Domain::IPV6, Type::STREAM, None)?;
    socket.set_only_v6(false)?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into())?;
    // The kernel lowers the length of the queue to its own limit.
    socket.listen(i32::MAX)?;
    Ok(socket.into())
}
