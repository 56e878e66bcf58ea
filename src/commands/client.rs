//! `wait`, `health` and `status`: the commands that ask a running keeper.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{say, status_view};
use crate::cli::KeeperOptions;
use crate::config::listen::{Listen, Socket};
use crate::config::nomad;
use crate::model::address::Address;
use crate::model::env::Env;
use crate::model::exit;
use crate::model::health::Condition;
use crate::model::proxy::socket_task;
use crate::net::http::Call;

pub(super) const TIMEOUT: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(100);

pub async fn wait(keeper: &KeeperOptions, env: &Env, limit: Duration) -> u8 {
    let Some(addresses) = KeeperAddresses::new(keeper, env) else { return exit::USAGE };
    let end = Instant::now() + limit;
    loop {
        let left = end.saturating_duration_since(Instant::now());
        let reason =
            match get::<Condition>(&addresses.best(), "ready", left.clamp(2 * POLL, TIMEOUT)).await
            {
                Ok(readiness) if !readiness.is_critical() => return 0,
                Ok(readiness) => readiness.to_string(),
                Err(error) => error.to_string(),
            };
        if Instant::now() >= end {
            eprintln!("not ready after {}: {reason}", humantime::format_duration(limit));
            return 1;
        }
        sleep(POLL.min(left)).await;
    }
}

pub async fn health(keeper: &KeeperOptions, env: &Env) -> u8 {
    let Some(addresses) = KeeperAddresses::new(keeper, env) else { return exit::USAGE };
    match get::<Condition>(&addresses.best(), "health", TIMEOUT).await {
        Ok(health) => {
            say(&health);
            // Consul's script checks take 1 for a warning, and Docker for a failure.
            if health.is_critical() { 2 } else { 0 }
        }
        Err(error) => {
            say(format!("critical: {error}"));
            2
        }
    }
}

pub async fn status(keeper: &KeeperOptions, env: &Env, json: bool) -> u8 {
    let Some(addresses) = KeeperAddresses::new(keeper, env) else { return exit::USAGE };
    let shown = if json {
        get::<Value>(&addresses.best(), "status", TIMEOUT).await.map(|status| format!("{status:#}"))
    } else {
        get(&addresses.best(), "status", TIMEOUT).await.map(|status| status_view::render(&status))
    };
    match &shown {
        Ok(text) => say(text),
        Err(error) => eprintln!("{error}"),
    }
    u8::from(shown.is_err())
}

/// Where this command's own keeper may be.
struct KeeperAddresses {
    socket: Option<Socket>,
    /// The allocation's folder of sockets, for a task that is not a proxy's and knows no port.
    shared_folder: Option<PathBuf>,
    port: Address,
}

impl KeeperAddresses {
    fn new(keeper: &KeeperOptions, env: &Env) -> Option<Self> {
        let given = keeper.addr.as_deref().or(env.get("ENVOY_KEEPER_LISTEN"));
        let listen =
            Listen::parse("--addr", given, env).inspect_err(|error| eprintln!("{error}")).ok()?;
        let is_other_task = listen.is_optional && nomad::proxy_task(env).is_none();
        Some(Self {
            socket: Socket::choose(keeper.socket.as_ref(), env).filter(|_| keeper.addr.is_none()),
            shared_folder: nomad::shared_folder(env).filter(|_| is_other_task),
            port: listen.address().reachable(),
        })
    }

    /// A socket comes first, since the default port may be another proxy's. A socket can appear at
    /// any time, so each call looks again.
    fn best(&self) -> Address {
        let own = self.socket.as_ref().filter(|socket| !socket.is_optional || socket.path.exists());
        let own = own.map(|socket| socket.path.clone());
        own.or_else(|| self.only_socket()).map_or_else(|| self.port.clone(), Address::Unix)
    }

    fn only_socket(&self) -> Option<PathBuf> {
        let entries = fs::read_dir(self.shared_folder.as_ref()?).ok()?.flatten();
        let mut sockets =
            entries.filter(|entry| entry.file_name().to_str().and_then(socket_task).is_some());
        sockets.next().filter(|_| sockets.next().is_none()).map(|only| only.path())
    }
}

pub(super) async fn get<T: DeserializeOwned>(
    address: &Address,
    route: &str,
    timeout: Duration,
) -> Result<T> {
    let reply = Call::get(address, &[route], timeout).send().await;
    let reply = reply
        .map_err(|error| anyhow!("no answer from {error}; start the keeper, or set --addr"))?;
    serde_json::from_slice(&reply.body)
        .map_err(|_| anyhow!("{address} does not answer as a keeper; check --addr"))
}
