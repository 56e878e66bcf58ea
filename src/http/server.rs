//! The keeper's own HTTP server. It only reads.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::model::health::{Condition, Status};

const MAX_CONNECTIONS: usize = 128;
const CONNECTION_LIFE: Duration = Duration::from_secs(5);
const MAX_REQUEST_HEAD: usize = 16 * 1024;

#[derive(Debug, Clone, Copy)]
pub enum Route {
    Health,
    Ready,
    Live,
    Status,
    Metrics,
}

pub type Page = Response<Full<Bytes>>;
/// Every route is answered by the supervisor's loop, so a stuck loop fails them all.
pub type Query = (Route, oneshot::Sender<Page>);

pub async fn serve(listener: TcpListener, queries: mpsc::Sender<Query>) {
    let mut connections: VecDeque<JoinHandle<()>> = VecDeque::new();
    loop {
        let accepted = listener.accept().await;
        connections.retain(|connection| !connection.is_finished());
        // A health check is quick and young, so it is the oldest connection that makes room.
        let full = connections.len() >= MAX_CONNECTIONS || accepted.is_err();
        if full && let Some(oldest) = connections.pop_front() {
            oldest.abort();
        }
        match accepted {
            Ok((socket, _)) => {
                connections.push_back(tokio::spawn(converse(socket, queries.clone())));
            }
            Err(_) => sleep(Duration::from_millis(20)).await,
        }
        tokio::task::yield_now().await;
    }
}

async fn converse(socket: TcpStream, queries: mpsc::Sender<Query>) {
    let service = service_fn(|request| answer(request, queries.clone()));
    let mut http = http1::Builder::new();
    http.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST_HEAD);
    // A client that is slow or speaks nonsense has only itself to blame.
    let _ = timeout(CONNECTION_LIFE, http.serve_connection(TokioIo::new(socket), service)).await;
}

async fn answer<B>(request: Request<B>, queries: mpsc::Sender<Query>) -> Result<Page, Infallible> {
    let route = match request.uri().path() {
        "/health" => Route::Health,
        "/ready" => Route::Ready,
        "/live" => Route::Live,
        "/status" => Route::Status,
        "/metrics" => Route::Metrics,
        _ => {
            return Ok(text(
                StatusCode::NOT_FOUND,
                "try /health, /ready, /live, /status or /metrics\n",
            ));
        }
    };
    if !matches!(*request.method(), Method::GET | Method::HEAD) {
        let mut page = text(StatusCode::METHOD_NOT_ALLOWED, "use GET or HEAD\n");
        page.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        return Ok(page);
    }
    let (reply, page) = oneshot::channel();
    let _ = queries.send((route, reply)).await;
    Ok(page.await.unwrap_or_else(|_| text(StatusCode::SERVICE_UNAVAILABLE, "stopping\n")))
}

pub fn page(status: StatusCode, content_type: &'static str, body: String) -> Page {
    let mut page = Response::new(body.into());
    *page.status_mut() = status;
    page.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    page.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    page
}

fn text(status: StatusCode, body: &str) -> Page {
    page(status, "text/plain", body.into())
}

pub fn json(status: StatusCode, body: &impl serde::Serialize) -> Page {
    page(status, "application/json", serde_json::to_string(body).unwrap_or_default() + "\n")
}

pub fn verdict(condition: &Condition) -> Page {
    let critical = condition.status == Status::Critical;
    json(if critical { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK }, condition)
}
