//! Envoy's admin API.
//!
//! A connection counts against Envoy's global limit, so none is kept as a rule. But a child takes
//! the admin port from its parent as it starts (Envoy at 0035e40, `shutdownAdmin` in
//! `source/server/server.cc`), and only connections that are open stay with the parent. So from a
//! hot restart on the keeper keeps one, and checks which Envoy answers on it.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use bytes::Bytes;
use hyper::Method;
use keeper_core::address::Address;
use keeper_core::text::one_line;
use keeper_host::blocking::timed_out;
use keeper_host::dial;
use keeper_host::http::connection::Connection;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;

/// A request that is given up takes the connection with it, so the timeout is long enough for
/// Envoy to load a large update.
const TIMEOUT: Duration = Duration::from_secs(30);

const MAX_ANSWER: usize = 16 * 1024 * 1024;

/// A client of one Envoy's admin API.
pub struct Admin {
    address: Address,
    base_id: u32,
    epoch: u32,
    /// Envoy's version, once this very Envoy has answered.
    version: RefCell<Option<String>>,
    may_lose_port: Cell<bool>,
    kept: Mutex<Option<Connection>>,
}

/// A listener that Envoy has opened.
#[derive(Deserialize)]
pub struct Listener {
    pub name: String,
    #[serde(default)]
    pub local_address: serde_json::Value,
}

/// One line of `/clusters` about a host, such as its `hostname` or its `health_flags`.
pub struct HostLine<'a> {
    pub cluster: &'a str,
    pub address: &'a str,
    pub key: &'a str,
    pub value: &'a str,
}

#[derive(Deserialize)]
struct ServerInfo {
    version: String,
    command_line_options: CommandLine,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct CommandLine {
    base_id: String,
    restart_epoch: u32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Listeners {
    listener_statuses: Vec<Listener>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ConfigDump {
    configs: Vec<Named>,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

impl Admin {
    pub fn new(bound_to: &Address, base_id: u32, epoch: u32) -> Self {
        Self {
            address: bound_to.reachable(),
            base_id,
            epoch,
            version: RefCell::default(),
            may_lose_port: Cell::new(false),
            kept: Mutex::default(),
        }
    }

    /// Sets whether a child may take the port, so that a connection must be kept. Returns what was
    /// set before.
    pub async fn set_may_lose_port(&self, may_lose: bool) -> bool {
        if !may_lose {
            self.kept.lock().await.take();
        }
        self.may_lose_port.replace(may_lose)
    }

    /// Runs `work` on a connection that leads to this very Envoy.
    async fn ask<T>(&self, work: impl AsyncFnOnce(&mut Connection) -> Result<T>) -> Result<T> {
        let mut kept = self.kept.lock().await;
        let exchange = async {
            let mut connection = match kept.take().filter(|kept| !kept.is_closed()) {
                Some(connection) => connection,
                None => self.connect().await?,
            };
            let answer = work(&mut connection).await;
            *kept = self.may_lose_port.get().then_some(connection);
            answer
        };
        let answer = tokio::time::timeout(TIMEOUT, exchange)
            .await
            .unwrap_or_else(|_| Err(timed_out(TIMEOUT).into()));
        answer.inspect_err(|error| {
            tracing::debug!("Envoy's admin API at {}: {error:#}", self.address);
        })
    }

    async fn open(&self) -> Result<Connection> {
        Connection::new(dial::connect(&self.address).await?).await
    }

    async fn connect(&self) -> Result<Connection> {
        let mut connection = self.open().await?;
        if self.version.borrow().is_some() && !self.may_lose_port.get() {
            return Ok(connection);
        }
        let ServerInfo { version, command_line_options: options } =
            json(&mut connection, "/server_info").await?;
        let is_own =
            options.restart_epoch == self.epoch && options.base_id == self.base_id.to_string();
        ensure!(is_own, "another Envoy has its admin port");
        self.version.replace(Some(version_number(&version).unwrap_or_default()));
        Ok(connection)
    }

    /// Envoy's version, if it serves.
    pub async fn version_if_live(&self) -> Option<String> {
        // A starting Envoy answers `/ready` at less cost than `/server_info`, so that comes first.
        let is_any_live = async { is_ready(&mut self.open().await?).await };
        let is_live = matches!(tokio::time::timeout(TIMEOUT, is_any_live).await, Ok(Ok(true)))
            && self.ask(is_ready).await.ok()?;
        self.version.borrow().clone().filter(|_| is_live)
    }

    /// Whether this Envoy, which is live, has been told to fail its health checks.
    pub async fn is_draining(&self) -> bool {
        matches!(self.ask(is_ready).await, Ok(false))
    }

    /// The listeners that have warmed. Envoy also lists those that were drained.
    pub async fn listeners(&self) -> Result<Vec<Listener>> {
        let listeners =
            self.ask(async |admin| json::<Listeners>(admin, "/listeners?format=json").await);
        Ok(listeners.await?.listener_statuses)
    }

    /// Passes on what `/clusters` says of each host under these keys.
    pub async fn hosts(&self, keys: &[&str], mut each: impl FnMut(HostLine)) -> Result<()> {
        let each_line = |line: &str| HostLine::parse(line, keys).into_iter().for_each(&mut each);
        self.ask(async |admin| admin.lines("/clusters", each_line).await).await
    }

    /// The secrets that Envoy has asked an SDS server for, and not got.
    pub async fn warming_secrets(&self) -> Result<Vec<String>> {
        let path = "/config_dump?resource=dynamic_warming_secrets&mask=name";
        let dump: ConfigDump = self.ask(async |admin| json(admin, path).await).await?;
        Ok(dump.configs.into_iter().map(|secret| secret.name).collect())
    }

    /// Passes on each counter and gauge that `query` selects. Users can switch statistics off.
    pub async fn statistics(&self, query: &str, mut each: impl FnMut(&str, u64)) -> Result<()> {
        let each_line = |line: &str| {
            if let Some((name, Ok(value))) =
                line.rsplit_once(": ").map(|(name, value)| (name, value.parse()))
            {
                each(name, value);
            }
        };
        self.ask(async |admin| admin.lines(&format!("/stats?{query}"), each_line).await).await
    }

    /// Has listeners ask their clients to leave, while the listeners go on accepting connections.
    pub async fn drain(&self, inbound_only: bool) -> Result<()> {
        let scope = if inbound_only { "&inboundonly" } else { "" };
        let path = format!("/drain_listeners?graceful&skip_exit{scope}");
        self.ask(async |admin| send(admin, Method::POST, &path).await.map(drop)).await
    }
}

async fn is_ready(admin: &mut Connection) -> Result<bool> {
    Ok(admin.send(Method::GET, "/ready", MAX_ANSWER).await?.0.is_success())
}

async fn json<T: DeserializeOwned>(admin: &mut Connection, path: &str) -> Result<T> {
    keeper_core::json::parse(&send(admin, Method::GET, path).await?)
        .map_err(|error| anyhow!("{path} {error}"))
}

async fn send(admin: &mut Connection, method: Method, path: &str) -> Result<Bytes> {
    let (status, body) = admin.send(method, path, MAX_ANSWER).await?;
    ensure!(status.is_success(), "Envoy answered {status}");
    Ok(body)
}

impl<'a> HostLine<'a> {
    /// Parses `CLUSTER::ADDRESS::KEY::VALUE`, where an IPv6 address has `::` in it too.
    fn parse(line: &'a str, keys: &[&str]) -> Option<Self> {
        let (rest, value) = line.rsplit_once("::")?;
        let (rest, key) = rest.rsplit_once("::").filter(|(_, key)| keys.contains(key))?;
        let (cluster, address) = match rest.rfind("::[") {
            Some(at) => (&rest[..at], &rest[at + 2..]),
            None => rest.rsplit_once("::")?,
        };
        Some(Self { cluster, address, key, value })
    }
}

/// Takes `1.40.2` from `COMMIT/1.40.2/Clean/RELEASE/BoringSSL`.
pub fn version_number(build: &str) -> Option<String> {
    build.split('/').nth(1).map(one_line)
}
