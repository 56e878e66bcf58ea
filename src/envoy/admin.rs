//! Envoy's admin API.
//!
//! A child takes the admin port from its parent as it starts. So the port belongs to the youngest
//! Envoy, and after a failed restart to none.

use std::time::{Duration, SystemTime};

use reqwest::Method;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::model::address::Address;
use crate::model::envoy::Leaf;
use crate::model::text::one_line;
use crate::net::http::Call;

const TIMEOUT: Duration = Duration::from_secs(5);

/// A client of one admin address.
pub struct Admin(Address);

#[derive(Deserialize)]
struct ServerInfo {
    version: String,
    #[serde(default)]
    state: String,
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
    listener_statuses: Vec<ListenerStatus>,
}

#[derive(Deserialize)]
struct ListenerStatus {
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
    pub fn new(bound_to: &Address) -> Self {
        Self(bound_to.reachable())
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Option<T> {
        let call = Call { query: vec![("format", "json")], ..Call::get(&self.0, &[path], TIMEOUT) };
        serde_json::from_slice(&call.send().await.ok()?.body).ok()
    }

    /// The version of the Envoy with these ids, if it serves.
    pub async fn version_if_live(&self, base_id: u32, epoch: u32) -> Option<String> {
        // This is cheap for a starting Envoy, but does not tell which Envoy answers.
        let ready = Call::get(&self.0, &["ready"], TIMEOUT).send().await.ok()?;
        ready.status.is_success().then_some(())?;
        let ServerInfo { version, state, command_line_options: options } =
            self.get("server_info").await?;
        let is_it = options.restart_epoch == epoch && options.base_id == base_id.to_string();
        (is_it && state == "LIVE").then(|| version_number(&version).unwrap_or_default())
    }

    /// The names of the listeners that it listens on now.
    pub async fn listeners(&self) -> Option<Vec<String>> {
        let listeners: Listeners = self.get("listeners").await?;
        Some(listeners.listener_statuses.into_iter().map(|listener| listener.name).collect())
    }

    /// The newest certificate of a service in the mesh.
    pub async fn leaf(&self) -> Option<Leaf> {
        let all: Certificates = self.get("certs").await?;
        let time = |text: &str| humantime::parse_rfc3339(text).ok();
        let (until, from) = (all.certificates.iter().flat_map(|context| &context.cert_chain))
            .filter(|cert| cert.subject_alt_names.iter().any(|name| name.uri.contains("/svc/")))
            .filter_map(|cert| Some((time(&cert.expiration_time)?, time(&cert.valid_from)?)))
            .max()?;
        let since = |start| until.duration_since(start).unwrap_or_default();
        Some(Leaf { life: since(from), left: since(SystemTime::now()) })
    }

    /// Has listeners ask their clients to leave. They go on accepting connections meanwhile.
    pub async fn drain(&self, inbound_only: bool) -> Result<(), String> {
        let mut call = Call::get(&self.0, &["drain_listeners"], TIMEOUT);
        call.method = Method::POST;
        call.query = vec![("graceful", ""), ("skip_exit", "")];
        call.query.extend(inbound_only.then_some(("inboundonly", "")));
        let status = call.send().await?.status;
        if status.is_success() { Ok(()) } else { Err(format!("Envoy answered {status}")) }
    }
}

/// `1.40.2` from `COMMIT/1.40.2/Clean/RELEASE/BoringSSL`.
pub fn version_number(build: &str) -> Option<String> {
    build.split('/').nth(1).map(one_line)
}
