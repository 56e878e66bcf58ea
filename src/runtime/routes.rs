//! The keeper's routes. The loop itself answers each, so a stuck loop fails them all.

use std::io;
use std::time::{Duration, SystemTime};

use hyper::StatusCode;
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::Runtime;
use super::host::Host;
use crate::http::metrics::OPENMETRICS;
use crate::http::server::{self, Listener, Response};
use crate::model::health::Condition;
use crate::model::ids::EnvoyId;

/// How long `/status` waits for a count of connections, before it leaves that out.
const COUNT_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
enum Route {
    Health,
    Ready,
    Live,
    Status,
    Metrics,
}

/// A request that waits for the loop.
pub struct Query(Route, oneshot::Sender<Response>);

pub fn serve(host: &mut Host, queries: &mpsc::Sender<Query>) -> io::Result<()> {
    let port = host.listener.take().map(Listener::tcp).transpose()?;
    for listener in port {
        let queries = queries.clone();
        spawn_local(server::serve(listener, async move |path: &str| ask(path, &queries).await));
    }
    Ok(())
}

async fn ask(path: &str, queries: &mpsc::Sender<Query>) -> Response {
    let route = match path {
        "/health" => Route::Health,
        "/ready" => Route::Ready,
        "/live" => Route::Live,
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

impl Runtime {
    pub(super) fn answer(&self, Query(route, reply): Query) {
        let response = match route {
            Route::Health => server::health_response(&self.supervisor.health()),
            Route::Ready => server::health_response(&self.supervisor.readiness()),
            Route::Live => server::health_response(&Condition::ok("The keeper's loop runs.")),
            Route::Metrics => server::response(StatusCode::OK, OPENMETRICS, self.render_metrics()),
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
                    let count = timeout(COUNT_TIMEOUT, process.count_connections()).await;
                    generation.connections = count.ok().flatten();
                }
            }
            let _ = reply.send(server::json(StatusCode::OK, &status));
        });
    }
}
