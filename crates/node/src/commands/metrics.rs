//! `node metrics`: the node's own metrics and every keeper's, labelled by allocation and task.

use std::rc::Rc;

use hyper::{StatusCode, Uri};
use keeper_core::exit;
use keeper_core::health::HealthStatus;
use keeper_core::json::label;
use keeper_host::config::listen::Listen;
use keeper_host::env::Env;
use keeper_host::http::exposition::{CLASSIC_TEXT, Family, SCRAPE_UP, page, relabel};
use keeper_host::http::server::{self, Listener, Response, bind};
use keeper_host::report::say;
use strum::IntoEnumIterator;
use tokio::sync::Mutex;

use super::monitor::Monitor;
use crate::health::{Condition, Reason};
use crate::inventory::{Inventory, TokenKind, Unseen};
use crate::observer::Observer;
use crate::socket::{SocketError, ask_all};

const REGISTRATIONS: &str = "envoy_keeper_node_registrations";
const HEALTH: &str = "envoy_keeper_node_health";
const EXPIRY: &str = "envoy_keeper_node_token_expiry_seconds";

pub async fn metrics(observer: Observer, listen: Option<&str>, env: &Env) -> u8 {
    let monitor = Rc::new(Monitor::new(observer));
    let inventory = monitor.look().await;
    inventory.problems.iter().for_each(|problem| eprintln!("{}", problem.detail));
    let Some(listen) = listen else {
        say(gather(&monitor, inventory).await.trim_end());
        return 0;
    };
    drop(inventory);
    let listen = Listen::parse("--listen", Some(listen), env).map_err(anyhow::Error::from);
    match listen.and_then(|listen| listen_on(&listen)) {
        Ok(listener) => serve(listener, monitor, None).await,
        Err(error) => eprintln!("{error}"),
    }
    exit::CONFIG
}

pub fn listen_on(listen: &Listen) -> anyhow::Result<Listener> {
    Ok(Listener::tcp(bind(listen)?)?)
}

/// Serves `/metrics`, and `/health` if there is a function for it.
pub async fn serve(
    listener: Listener,
    monitor: Rc<Monitor>,
    health: Option<fn(&Monitor) -> Response>,
) {
    let one_at_a_time = Mutex::new(());
    let respond = async move |uri: &Uri| match (uri.path(), health) {
        ("/health", Some(health)) => health(&monitor),
        ("/metrics", _) => {
            let _turn = one_at_a_time.lock().await;
            let page = gather(&monitor, monitor.look().await).await;
            server::response(StatusCode::OK, CLASSIC_TEXT, page)
        }
        _ => server::text(StatusCode::NOT_FOUND, "try /metrics, or /health of `node watch`\n"),
    };
    server::serve(listener, respond).await;
}

/// As for a keeper: 1 for a warning and 2 for critical, and `ok` is 1 while all is well.
fn health(conditions: &[Condition]) -> impl Iterator<Item = Family> {
    Reason::iter().map(|reason| {
        let found = conditions.iter().find(|condition| condition.reason == reason);
        let level = match found.map(|condition| condition.status) {
            Some(HealthStatus::Critical) => 2,
            Some(_) => 1,
            None => u8::from(reason == Reason::Ok && conditions.is_empty()),
        };
        Family::gauge(HEALTH, &[("reason", &label(reason))], level)
    })
}

/// The node's own series. Counts that could not be taken are absent, and never zero.
fn registrations(inventory: &Inventory) -> Vec<Family> {
    let is_complete =
        inventory.problems.iter().all(|problem| problem.subject == Unseen::Allocations);
    let up = Family::gauge(SCRAPE_UP, &[("source", "consul")], u8::from(is_complete));
    let services = inventory.services_by_token();
    let configured = inventory.dead_in_configuration().len();
    let count = |wanted: TokenKind| {
        let count = services.iter().filter(|(_, kind, _)| *kind == wanted).count();
        let count = count + if wanted == TokenKind::Dead { configured } else { 0 };
        Family::gauge(REGISTRATIONS, &[("token", &label(wanted))], count)
    };
    let counts = TokenKind::iter().map(count);
    let counts = inventory.consul_data_dir.is_some().then_some(counts);
    counts.into_iter().flatten().chain([up]).collect()
}

async fn gather(monitor: &Monitor, inventory: Inventory) -> String {
    let mut families = registrations(&inventory);
    families.extend(health(&monitor.conditions()));
    families.extend(inventory.expires_in().map(|left| Family::gauge(EXPIRY, &[], left.as_secs())));
    drop(inventory);
    let sockets = monitor.observer.lock().await.sockets();
    for (place, answer) in ask_all(sockets, "/metrics").await {
        let allocation = ("allocation", place.allocation.as_deref().unwrap_or_default());
        let task = ("task", place.task.as_str());
        let samples = match answer {
            Err(SocketError::Closed) => continue,
            answer => answer.ok().and_then(|answer| {
                let text = str::from_utf8(&answer.body).ok()?;
                relabel(text, &[allocation, task], &[SCRAPE_UP, REGISTRATIONS, HEALTH, EXPIRY])
            }),
        };
        let labels = [allocation, task, ("source", "keeper")];
        families.push(Family::gauge(SCRAPE_UP, &labels, u8::from(samples.is_some())));
        families.extend(samples.into_iter().flatten());
    }
    page(families)
}
