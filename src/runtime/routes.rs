//! The keeper's routes. The loop itself answers each, so a stuck loop fails them all.

use std::io;
use std::time::{Duration, SystemTime};

use hyper::{StatusCode, Uri};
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
    /// Without the connections and the events, which are slow to get.
    BriefStatus,
    Metrics,
    MergedMetrics,
}

/// A request that waits for the loop.
pub struct Query(Route, oneshot::Sender<Response>);

pub fn serve(host: &mut Host, queries: &mpsc::Sender<Query>) -> io::Result<()> {
    let port = host.listener.take().map(Listener::tcp).transpose()?;
    let socket = host.socket.take().map(Listener::unix).transpose()?;
    for listener in port.into_iter().chain(socket) {
        let queries = queries.clone();
        spawn_local(server::serve(listener, async move |uri: &Uri| ask(uri, &queries).await));
    }
    Ok(())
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

impl Runtime {
    pub(super) fn answer(&self, Query(route, reply): Query) {
        let response = match route {
            Route::Health => server::health_response(&self.supervisor.health()),
            Route::Ready => server::health_response(&self.supervisor.readiness()),
            Route::Live => server::health_response(&Condition::ok("The keeper's loop runs.")),
            Route::Metrics => server::response(StatusCode::OK, OPENMETRICS, self.render_metrics()),
            Route::MergedMetrics => match self.merger.clone() {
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
                    // A task of its own, since a count that is cut short can cost the admin connection.
                    let count = spawn_local(async move { process.count_connections().await });
                    let count = timeout(COUNT_TIMEOUT, count).await;
                    generation.connections = count.ok().and_then(Result::ok).flatten();
                }
            }
            let _ = reply.send(server::json(StatusCode::OK, &status));
        });
    }
}
