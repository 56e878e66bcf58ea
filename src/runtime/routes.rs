//! The keeper's routes. The loop itself answers each, so a stuck loop fails them all.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixListener;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use hyper::{StatusCode, Uri};
use keeper_core::health::Condition;
use keeper_core::ids::EnvoyId;
use keeper_core::supervisor::Supervisor;
use keeper_host::blocking::ThreadPool;
use keeper_host::config::Config;
use keeper_host::config::listen::Socket;
use keeper_host::http::server::{self, Listener, Response};
use tokio::sync::{mpsc, oneshot};
use tokio::task::{JoinSet, spawn_local};
use tokio::time::{sleep, timeout};

use super::abstract_socket;
use super::execute::Adapters;
use super::host::{Host, bind_socket};
use super::log::EventLog;
use super::merge::Merger;
use super::metrics::{Metrics, OPENMETRICS};
use crate::process::reexec;

/// How long `/status` waits for a count of connections, before it leaves the count out.
const COUNT_TIMEOUT: Duration = Duration::from_millis(500);
const SOCKET_POLL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
enum Route {
    Health,
    Ready,
    Live,
    Status,
    /// The status without the connections and the events, which are slow to get.
    BriefStatus,
    Metrics,
    MergedMetrics,
}

/// A request that waits for the loop.
pub struct Query(Route, oneshot::Sender<Response>);

/// Serves the routes. Returns the socket's descriptor, which changes if the socket is bound again.
pub fn serve(
    host: &mut Host,
    socket: Option<Socket>,
    queries: &mpsc::Sender<Query>,
) -> io::Result<Rc<Cell<Option<RawFd>>>> {
    if let Some(listener) = host.listener.take() {
        spawn_local(serve_on(Listener::tcp(listener)?, queries.clone()));
    }
    let descriptor = Rc::new(Cell::new(host.socket.as_ref().map(AsRawFd::as_raw_fd)));
    if let Some(socket) = socket {
        spawn_local(serve_socket(socket, host.socket.take(), descriptor.clone(), queries.clone()));
    }
    Ok(descriptor)
}

/// Serves the routes on the abstract socket, and returns its descriptor. The keeper can do without.
pub fn serve_abstract(
    saved: Option<RawFd>,
    config: &Config,
    queries: &mpsc::Sender<Query>,
) -> Option<RawFd> {
    let wants_default_port = config.listen.as_ref().is_some_and(|listen| listen.is_optional);
    let bind = || {
        abstract_socket::bind(wants_default_port, config.bootstrap_source.as_deref())
            .inspect_err(|error| tracing::debug!("cannot bind the abstract socket: {error}"))
            .ok()
    };
    let socket: UnixListener = saved.and_then(reexec::inherited).or_else(bind)?;
    let descriptor = socket.as_raw_fd();
    spawn_local(serve_on(Listener::unix(socket).ok()?, queries.clone()));
    Some(descriptor)
}

async fn serve_on(listener: Listener, queries: mpsc::Sender<Query>) {
    server::serve(listener, async move |uri: &Uri| ask(uri, &queries).await).await;
}

/// Serves on the unix socket, and binds it again whenever its file has gone.
async fn serve_socket(
    socket: Socket,
    mut bound: Option<UnixListener>,
    descriptor: Rc<Cell<Option<RawFd>>>,
    queries: mpsc::Sender<Query>,
) {
    static BINDERS: ThreadPool = ThreadPool::new(1);
    // The listener before this one stays open, since the saved state may still name it.
    let mut servers = [JoinSet::new(), JoinSet::new()];
    loop {
        let number = bound.as_ref().map(AsRawFd::as_raw_fd);
        if let Some(Ok(listener)) = bound.take().map(Listener::unix) {
            descriptor.set(number);
            servers.reverse();
            servers[0].abort_all();
            while servers[0].join_next().await.is_some() {}
            servers[0].spawn_local(serve_on(listener, queries.clone()));
            // Any step saves the state.
            ask(&Uri::from_static("/live"), &queries).await;
        }
        sleep(SOCKET_POLL).await;
        let socket = socket.clone();
        let bind = move || {
            socket.path.symlink_metadata().is_err().then(|| {
                bind_socket(&socket)
                    .inspect_err(|error| {
                        tracing::debug!("cannot bind {} again: {error}", socket.path.display());
                    })
                    .ok()
            })
        };
        bound = BINDERS.run(Duration::MAX, bind).await.ok().flatten().flatten();
    }
}

async fn ask(uri: &Uri, queries: &mpsc::Sender<Query>) -> Response {
    let route = match uri.path() {
        "/health" => Route::Health,
        "/ready" => Route::Ready,
        "/live" => Route::Live,
        "/status" if uri.query() == Some("brief") => Route::BriefStatus,
        "/stats/prometheus" => Route::MergedMetrics,
        "/status" => Route::Status,
        "/metrics" => Route::Metrics,
        _ => {
            return server::text(
                StatusCode::NOT_FOUND,
                "try /health, /ready, /live, /status or /metrics\n",
            );
        }
    };
    let (reply, response) = oneshot::channel();
    let _ = queries.send(Query(route, reply)).await;
    response.await.unwrap_or_else(|_| server::text(StatusCode::SERVICE_UNAVAILABLE, "stopping\n"))
}

/// The parts of the loop's state that a response is made from.
pub struct Responder<'a> {
    pub supervisor: &'a Supervisor,
    pub adapters: &'a Adapters,
    pub metrics: &'a Metrics,
    pub merger: Option<&'a Rc<Merger>>,
    pub log: &'a EventLog,
}

impl Responder<'_> {
    pub fn answer(&self, Query(route, reply): Query) {
        let response = match route {
            Route::Health => server::health_response(&self.supervisor.health()),
            Route::Ready => server::health_response(&self.supervisor.readiness()),
            Route::Live => server::health_response(&Condition::ok("The keeper's loop runs.")),
            Route::Metrics => server::response(StatusCode::OK, OPENMETRICS, self.render_metrics()),
            Route::MergedMetrics => match self.merger.cloned() {
                Some(merger) => {
                    merger.scrape(self.render_metrics(), self.supervisor.admin_address())
                }
                None => {
                    server::text(StatusCode::NOT_FOUND, "set --merge-metrics, or try /metrics\n")
                }
            },
            Route::BriefStatus => {
                server::json(StatusCode::OK, &self.supervisor.status(SystemTime::now()))
            }
            Route::Status => return self.answer_status(reply),
        };
        // The client may have left.
        let _ = reply.send(response);
    }

    fn render_metrics(&self) -> String {
        self.metrics.render(&self.supervisor.status(SystemTime::now()))
    }

    fn answer_status(&self, reply: oneshot::Sender<Response>) {
        let mut status = self.supervisor.status(SystemTime::now());
        status.events = self.log.recent();
        let processes: Vec<_> = status
            .generations
            .iter()
            .map(|envoy| self.adapters.process(EnvoyId(envoy.id)))
            .collect();
        spawn_local(async move {
            for (generation, process) in status.generations.iter_mut().zip(processes) {
                if let Some(process) = process {
                    // The count has its own task, as cancelling it can cost the admin connection.
                    let count = spawn_local(async move { process.count_connections(false).await });
                    let count = timeout(COUNT_TIMEOUT, count).await;
                    generation.connections =
                        count.ok().and_then(Result::ok).flatten().map(|count| count.total);
                }
            }
            let _ = reply.send(server::json(StatusCode::OK, &status));
        });
    }
}
