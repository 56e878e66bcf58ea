//! `wait`, `health` and `status`: the commands that ask a running keeper.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{say, status_view};
use crate::cli::Keeper;
use crate::config::listen::Listen;
use crate::config::variable;
use crate::exit;
use crate::model::address::Address;
use crate::model::health::{Condition, Status};
use crate::net::http::Call;

const TIMEOUT: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(100);

pub async fn wait(keeper: &Keeper, limit: Duration) -> u8 {
    let Some(address) = find(keeper) else { return exit::USAGE };
    let end = Instant::now() + limit;
    loop {
        let left = end.saturating_duration_since(Instant::now());
        let reason = match get::<Condition>(&address, "ready", left.clamp(2 * POLL, TIMEOUT)).await
        {
            Ok(readiness) if readiness.status == Status::Passing => return 0,
            Ok(readiness) => readiness.to_string(),
            Err(fault) => fault,
        };
        if Instant::now() >= end {
            eprintln!("not ready after {}: {reason}", humantime::format_duration(limit));
            return 1;
        }
        sleep(POLL.min(left)).await;
    }
}

pub async fn health(keeper: &Keeper) -> u8 {
    let Some(address) = find(keeper) else { return exit::USAGE };
    match get::<Condition>(&address, "health", TIMEOUT).await {
        Ok(health) => {
            say(&health);
            // Consul's script checks take 1 for a warning, and Docker for a failure.
            if health.status == Status::Critical { 2 } else { 0 }
        }
        Err(fault) => {
            say(format!("critical: {fault}"));
            2
        }
    }
}

pub async fn status(keeper: &Keeper, json: bool) -> u8 {
    let Some(address) = find(keeper) else { return exit::USAGE };
    let shown = if json {
        get::<Value>(&address, "status", TIMEOUT).await.map(|report| format!("{report:#}"))
    } else {
        get(&address, "status", TIMEOUT).await.map(|report| status_view::render(&report))
    };
    match &shown {
        Ok(text) => say(text),
        Err(fault) => eprintln!("{fault}"),
    }
    u8::from(shown.is_err())
}

fn find(keeper: &Keeper) -> Option<Address> {
    let given = keeper.addr.clone().or_else(|| variable("ENVOY_KEEPER_LISTEN"));
    let listen =
        Listen::new("--addr", given.as_deref()).inspect_err(|fault| eprintln!("{fault}")).ok()?;
    Some(Address::from(listen.address).reachable())
}

async fn get<T: DeserializeOwned>(
    address: &Address,
    route: &str,
    timeout: Duration,
) -> Result<T, String> {
    let reply = Call::get(address, &[route], timeout).send().await;
    let reply = reply
        .map_err(|fault| format!("no answer from {fault}; start the keeper, or set --addr"))?;
    serde_json::from_slice(&reply.body)
        .map_err(|_| format!("{address} does not answer as a keeper; check --addr"))
}
