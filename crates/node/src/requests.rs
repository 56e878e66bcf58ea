//! Bounds the number and the time of the requests to Consul.

use keeper_core::consul::ConsulError;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

/// An agent allows 200 connections from one address (Consul 1.8.7, `agent/config/default.go`), and
/// Nomad needs some.
const REQUESTS_AT_ONCE: usize = 16;

/// Sends `requests` a few at a time, and returns their results in any order.
pub async fn in_batches<T: 'static>(
    requests: impl IntoIterator<Item = impl Future<Output = T> + 'static>,
) -> Vec<T> {
    let mut running = JoinSet::new();
    let mut results = Vec::new();
    for request in requests {
        if running.len() == REQUESTS_AT_ONCE {
            results.extend(running.join_next().await.and_then(Result::ok));
        }
        running.spawn_local(request);
    }
    results.extend(running.join_all().await);
    results
}

/// Gives up on a request to Consul at `deadline`.
pub async fn until<T>(
    deadline: Instant,
    request: impl Future<Output = Result<T, ConsulError>>,
) -> Result<T, ConsulError> {
    let late = || ConsulError::Unreachable("the agent does not answer in time".into());
    if Instant::now() >= deadline {
        return Err(late());
    }
    timeout_at(deadline, request).await.unwrap_or_else(|_| Err(late()))
}
