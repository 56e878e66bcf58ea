//! `wait`, `health` and `status`: the commands that ask a running keeper.

use std::fs;
use std::os::unix::process::parent_id;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use keeper_core::address::Address;
use keeper_core::exit;
use keeper_core::health::Condition;
use keeper_core::proxy::socket_task;
use keeper_host::config::listen::{Listen, Socket};
use keeper_host::config::nomad;
use keeper_host::env::Env;
use keeper_host::http::client::Call;
use keeper_host::report::say;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::status_view;
use crate::cli::KeeperOptions;
use crate::runtime::abstract_socket;

pub(super) const TIMEOUT: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(100);
const SOURCES: [&str; 4] = ["BOOTSTRAP", "BOOTSTRAP_COMMAND", "SIDECAR_FOR", "PROXY_ID"];

pub async fn wait(keeper: &KeeperOptions, env: &Env, limit: Duration) -> u8 {
    let Some(addresses) = KeeperAddresses::new(keeper, env) else { return exit::USAGE };
    let end = Instant::now() + limit;
    loop {
        let left = end.saturating_duration_since(Instant::now());
        let reason = match addresses
            .ask::<Condition<String>>("ready", left.clamp(2 * POLL, TIMEOUT))
            .await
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
    match addresses.ask::<Condition<String>>("health", TIMEOUT).await {
        Ok(health) => {
            say(&health);
            // Consul's script checks take 1 for a warning (Consul 1.8.7, `agent/checks/check.go`),
            // and Docker for a failure.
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
        addresses.ask::<Value>("status", TIMEOUT).await.map(|status| format!("{status:#}"))
    } else {
        addresses.ask("status", TIMEOUT).await.map(|status| status_view::render(&status))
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
    listen: Listen,
    is_under_nomad: bool,
    /// The source of its bootstrap, if this command has the keeper's variables.
    source: Option<String>,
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
            listen,
            source: SOURCES
                .into_iter()
                .find_map(|name| env.get(&format!("ENVOY_KEEPER_{name}")))
                .map(String::from),
            is_under_nomad: nomad::shared_folder(env).is_some(),
        })
    }

    async fn ask<T: DeserializeOwned>(&self, route: &str, timeout: Duration) -> Result<T> {
        get(&self.find()?, route, timeout).await
    }

    /// A keeper can start at any time, so each call looks again.
    fn find(&self) -> Result<Address> {
        let own = self.socket.as_ref().filter(|socket| !socket.is_optional || socket.path.exists());
        if let Some(path) = own.map(|socket| socket.path.clone()).or_else(|| self.only_socket()) {
            return Ok(Address::Unix(path));
        }
        if !self.listen.is_optional {
            return Ok(self.listen.address().reachable());
        }
        let mut keepers = abstract_socket::neighbours(self.source.as_deref()).unwrap_or_default();
        // A command that was run in a container from outside, such as a health check, has no parent.
        let is_in_container = parent_id() == 0 && std::process::id() != 1;
        let is_in_keepers_unit = (self.socket.iter().filter_map(|socket| socket.path.parent()))
            .any(|folder| folder.to_string_lossy().contains("envoy-keeper"));
        let is_placed = is_in_container || self.is_under_nomad || is_in_keepers_unit;
        keepers.retain(|keeper| match &self.source {
            _ if is_placed => is_in_container && keeper.shares_pid_namespace,
            Some(_) => keeper.has_source,
            None => keeper.wants_default_port,
        });
        if keepers.iter().any(|keeper| keeper.shares_pid_namespace) {
            keepers.retain(|keeper| keeper.shares_pid_namespace);
        }
        match &keepers[..] {
            [only] => Ok(only.address.clone()),
            [] if is_placed || self.source.is_some() => {
                bail!("this proxy's own keeper does not answer; start it, or set --addr")
            }
            [] => Ok(self.listen.address()),
            _ => bail!("several keepers run here; give each its own --listen, and set --addr"),
        }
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
