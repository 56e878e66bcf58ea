//! What runs on this node, and which tokens it holds.
//!
//! `observer` looks at the node and gives an `inventory`. The `verdict` on a token, the `marks`
//! that are due and the doctor's `findings` are pure functions of that.
//!
//! This runs as root among folders that tasks can write to. So it follows no link there, sends no
//! token to a socket, and bounds the size and the time of every answer.

pub mod agents;
pub mod allocations;
pub mod findings;
mod folder;
pub mod inventory;
pub mod keepers;
mod lookups;
pub mod marker;
pub mod marks;
pub mod observer;
pub mod processes;
pub mod remedies;
mod settings;
pub mod socket;
mod streams;
#[cfg(test)]
mod tests;
pub mod verdict;

use tokio::task::JoinSet;

/// An agent allows 200 connections from one address, and Nomad needs some.
const REQUESTS_AT_ONCE: usize = 16;

/// The results of all `requests` to Consul, in any order.
async fn in_turns<T: 'static>(
    requests: impl IntoIterator<Item = impl Future<Output = T> + 'static>,
) -> Vec<T> {
    let (mut running, mut results) = (JoinSet::new(), Vec::new());
    for request in requests {
        if running.len() == REQUESTS_AT_ONCE {
            results.extend(running.join_next().await.and_then(Result::ok));
        }
        running.spawn_local(request);
    }
    results.extend(running.join_all().await);
    results
}

/// An allocation's ID as Nomad shows it.
pub fn short(allocation: &str) -> &str {
    allocation.get(..8).unwrap_or(allocation)
}
