//! Envoy's admin API.
//!
//! A child takes the admin port from its parent as it starts, but connections that are open stay
//! with the parent. So the keeper holds a connection to each Envoy, and first checks which Envoy
//! answers on it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::HOST;
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;
use tokio::task::JoinSet;

use crate::model::address::Address;
use crate::model::envoy::Leaf;
use crate::model::text::one_line;
use crate::net::dial;
use crate::sys::blocking::timed_out;

/// A request that is given up takes the connection with it, so the timeout is long enough for
/// Envoy to load a large update.
const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_JSON: usize = 16 * 1024 * 1024;
const MAX_LINE: usize = 64 * 1024;

/// A client of one Envoy's admin API.
pub struct Admin {
    address: Address,
    base_id: u32,
    epoch: u32,
    kept: Mutex<Option<Connection>>,
}

struct Connection {
    sender: SendRequest<Empty<Bytes>>,
    /// The version of the Envoy at the other end, once that is known.
    version: String,
    _task: JoinSet<hyper::Result<()>>,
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

#[derive(Default, Deserialize)]
#[serde(default)]
struct Certificates {
    certificates: Vec<TlsContext>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TlsContext {
    cert_chain: Vec<Certificate>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Certificate {
    subject_alt_names: Vec<AltName>,
    valid_from: String,
    expiration_time: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AltName {
    uri: String,
}

impl Admin {
    pub fn new(bound_to: &Address, base_id: u32, epoch: u32) -> Self {
        Self { address: bound_to.reachable(), base_id, epoch, kept: Mutex::default() }
    }

    /// Runs `work` on a connection that leads to this very Envoy.
    async fn ask<T>(&self, work: impl AsyncFnOnce(&mut Connection) -> Result<T>) -> Result<T> {
        let mut kept = self.kept.lock().await;
        let exchange = async {
            let mut connection = match kept.take().filter(|kept| !kept.sender.is_closed()) {
                Some(connection) => connection,
                None => self.connect().await?,
            };
            let answer = work(&mut connection).await;
            *kept = Some(connection);
            answer
        };
        tokio::time::timeout(TIMEOUT, exchange).await.map_err(|_| timed_out(TIMEOUT))?
    }

    async fn connect(&self) -> Result<Connection> {
        let mut connection = Connection::open(&self.address).await?;
        let ServerInfo { version, command_line_options: options } =
            connection.json("/server_info").await?;
        let is_own =
            options.restart_epoch == self.epoch && options.base_id == self.base_id.to_string();
        ensure!(is_own, "another Envoy has its admin port");
        connection.version = version_number(&version).unwrap_or_default();
        Ok(connection)
    }

    /// Envoy's version, if it serves.
    pub async fn version_if_live(&self) -> Option<String> {
        // A starting Envoy answers `/ready` at less cost than `/server_info`, so that comes first.
        let is_any_live = async { Connection::open(&self.address).await?.ready().await };
        tokio::time::timeout(TIMEOUT, is_any_live).await.ok()?.ok()?;
        self.ask(async |admin| admin.ready().await.map(|()| admin.version.clone())).await.ok()
    }

    /// The listeners that have warmed. Envoy also lists those that were drained.
    pub async fn listeners(&self) -> Result<Vec<Listener>> {
        let listeners =
            self.ask(async |admin| admin.json::<Listeners>("/listeners?format=json").await);
        Ok(listeners.await?.listener_statuses)
    }

    /// The leaf certificate that runs out first. A terminating gateway has one for each service.
    pub async fn leaf(&self) -> Result<Option<Leaf>> {
        let all: Certificates = self.ask(async |admin| admin.json("/certs").await).await?;
        let time = |text: &str| humantime::parse_rfc3339(text).ok();
        let leaves = all.certificates.iter().flat_map(|context| &context.cert_chain);
        let leaves: BTreeSet<_> = leaves
            .filter_map(|leaf| {
                let mut names = leaf.subject_alt_names.iter().map(|name| &name.uri);
                let name = names.find(|uri| uri.contains("/svc/") || uri.contains("/gateway/"))?;
                // A new trust domain is still the same service.
                let service = name.splitn(4, '/').last()?;
                Some((service, time(&leaf.expiration_time)?, time(&leaf.valid_from)?))
            })
            .collect();
        // A listener that drains keeps its old leaf, so only each service's newest counts.
        let newest = leaves.into_iter().map(|(service, until, from)| (service, (until, from)));
        let newest: BTreeMap<_, _> = newest.collect();
        Ok(newest.into_values().min().map(|(until, from)| {
            let since = |start| until.duration_since(start).unwrap_or_default();
            Leaf { life: since(from), left: since(SystemTime::now()) }
        }))
    }

    /// Passes on what `/clusters` says of each host under these keys.
    pub async fn hosts(&self, keys: &[&str], mut each: impl FnMut(HostLine)) -> Result<()> {
        let each_line = |line: &str| HostLine::parse(line, keys).into_iter().for_each(&mut each);
        self.ask(async |admin| admin.lines("/clusters", each_line).await).await
    }

    /// The secrets that Envoy has asked an SDS server for, and not got.
    pub async fn warming_secrets(&self) -> Result<Vec<String>> {
        let path = "/config_dump?resource=dynamic_warming_secrets&mask=name";
        let dump: ConfigDump = self.ask(async |admin| admin.json(path).await).await?;
        Ok(dump.configs.into_iter().map(|secret| secret.name).collect())
    }

    /// The open connections of each listener, by its name in the statistics. Users can switch
    /// these statistics off.
    pub async fn connection_gauges(&self) -> Result<Vec<(String, usize)>> {
        let mut gauges = Vec::new();
        let each = |line: &str| {
            let gauge = line.strip_prefix("listener.").and_then(|line| {
                let (name, count) = line.split_once(".downstream_cx_active: ")?;
                Some((name.to_owned(), count.parse().ok()?))
            });
            gauges.extend(gauge);
        };
        let path = "/stats?type=Gauges&filter=%5Elistener.*downstream_cx_active";
        self.ask(async |admin| admin.lines(path, each).await).await?;
        Ok(gauges)
    }

    /// Has listeners ask their clients to leave, while the listeners go on accepting connections.
    pub async fn drain(&self, inbound_only: bool) -> Result<()> {
        let scope = if inbound_only { "&inboundonly" } else { "" };
        let path = format!("/drain_listeners?graceful&skip_exit{scope}");
        self.ask(async |admin| read(admin.send(Method::POST, &path).await?).await.map(drop)).await
    }
}

impl Connection {
    async fn open(address: &Address) -> Result<Self> {
        let socket = dial::connect(address).await?;
        let (sender, connection) =
            http1::Builder::new().max_buf_size(MAX_LINE).handshake(TokioIo::new(socket)).await?;
        let mut task = JoinSet::new();
        task.spawn(connection);
        Ok(Self { sender, version: String::new(), _task: task })
    }

    /// Sends a request, and returns the body of a successful answer.
    async fn send(&mut self, method: Method, path: &str) -> Result<Incoming> {
        self.sender.ready().await?;
        let request = Request::builder().method(method).uri(path).header(HOST, "localhost");
        let (head, body) =
            self.sender.send_request(request.body(Empty::new())?).await?.into_parts();
        if !head.status.is_success() {
            // The connection can be used again only once the body has been read.
            read(body).await?;
            anyhow::bail!("Envoy answered {}", head.status);
        }
        Ok(body)
    }

    async fn ready(&mut self) -> Result<()> {
        read(self.send(Method::GET, "/ready").await?).await.map(drop)
    }

    async fn json<T: DeserializeOwned>(&mut self, path: &str) -> Result<T> {
        Ok(serde_json::from_slice(&read(self.send(Method::GET, path).await?).await?)?)
    }

    /// Streams an answer that can be large.
    async fn lines(&mut self, path: &str, mut each: impl FnMut(&str)) -> Result<()> {
        let (mut body, mut unread) = (self.send(Method::GET, path).await?, Vec::new());
        while let Some(frame) = body.frame().await {
            unread.extend_from_slice(&frame?.into_data().unwrap_or_default());
            let whole = memchr::memrchr(b'\n', &unread).map_or(0, |last| last + 1);
            String::from_utf8_lossy(&unread[..whole]).lines().for_each(&mut each);
            unread.drain(..whole);
            ensure!(unread.len() <= MAX_LINE, "a line of {path} is too long");
        }
        Ok(())
    }
}

async fn read(body: Incoming) -> Result<Vec<u8>> {
    let (mut body, mut bytes) = (Limited::new(body, MAX_JSON), Vec::new());
    while let Some(frame) = body.frame().await {
        bytes.extend_from_slice(
            &frame.map_err(anyhow::Error::from_boxed)?.into_data().unwrap_or_default(),
        );
    }
    Ok(bytes)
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
