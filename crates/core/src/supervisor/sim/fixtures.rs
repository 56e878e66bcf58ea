//! The settings, tokens and bootstraps that the simulation starts from.

use std::time::Duration;

use serde_json::{Value, json};

use crate::bootstrap::{Bootstrap, LoadedBootstrap};
use crate::ids::Rank;
use crate::source::{SourceKind, TokenSource};
use crate::supervisor::event::Event;
use crate::supervisor::settings::Settings;
use crate::token::Token;

pub const YEAR: Duration = Duration::from_secs(365 * 86_400);
/// A leaf certificate with this life is late in its last hour.
pub const LEAF_LIFE: Duration = Duration::from_secs(20 * 3600);
pub const PROXY: &str = "_nomad-task-1-sidecar-proxy";

pub fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub fn token(secret: &str) -> Token {
    Token::new(secret).unwrap()
}

/// The event for a token that is written to the source at `rank`.
pub fn write(rank: usize, secret: &str) -> Event {
    Event::SourceRead(Rank(rank), Ok(vec![token(secret)]))
}

/// The defaults of `docs/reference.md`, with Consul's HTTP API. Each source is named by its kind.
pub fn settings(sources: &[SourceKind]) -> Settings {
    let source = |&kind| TokenSource { kind, name: format!("{kind:?}") };
    Settings {
        sources: sources.iter().map(source).collect(),
        has_http: true,
        recheck_interval: secs(10),
        auth_grace: secs(300),
        outage_grace: YEAR,
        retry_backoff: millis(250),
        retry_max_backoff: secs(15),
        hang_timeout: secs(600),
        restart_timeout: secs(120),
        drain_time: secs(600),
        drain_timeout: secs(900),
        shutdown_timeout: secs(4),
        ..Settings::default()
    }
}

/// A bootstrap of [`PROXY`] without a token. Each `edition` differs from the others.
pub fn bootstrap(edition: u8) -> LoadedBootstrap {
    edited_bootstrap(|document| document["node"]["cluster"] = edition.to_string().into())
}

/// The bootstrap of another proxy, which Nomad did not register.
pub fn other_bootstrap() -> LoadedBootstrap {
    edited_bootstrap(|document| document["node"]["id"] = "other".into())
}

/// Consul's stock bootstrap, after `edit`.
pub fn edited_bootstrap(edit: impl FnOnce(&mut Value)) -> LoadedBootstrap {
    let text = include_str!("../../../../../tests/lab/bootstrap.json")
        .replace("@ADMIN_HOST@", "127.0.0.2")
        .replace("@ADMIN_PORT@", "19001")
        .replace("@SOCKET@", "/run/grpc.sock")
        .replace("@TOKEN@", "");
    let mut document: Value = serde_json::from_str(&text).unwrap();
    document["node"] = json!({ "id": PROXY });
    edit(&mut document);
    Bootstrap::parse(document.to_string().as_bytes()).unwrap()
}
