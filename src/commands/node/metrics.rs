//! `node metrics`: the node's own metrics and every keeper's, labelled by allocation and task.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::rc::Rc;

use hyper::{StatusCode, Uri};
use tokio::sync::Mutex;

use super::token_source::TokenSource;
use crate::commands::say;
use crate::config::listen::Listen;
use crate::http::exposition::{CLASSIC_TEXT, classic, escape};
use crate::http::server::{self, Listener};
use crate::model::env::Env;
use crate::model::exit;
use crate::model::json::label;
use crate::node::inventory::{Inventory, Subject, TokenKind};
use crate::node::observer::Observer;
use crate::node::socket::{KeeperSocket, SocketError, ask_all};
use crate::runtime::host::bind;

const UP: &str = "envoy_keeper_scrape_up";
const REGISTRATIONS: &str = "envoy_keeper_node_registrations";
const OWN_LABELS: [&str; 2] = ["allocation", "task"];

pub async fn metrics(
    mut observer: Observer,
    source: TokenSource,
    listen: Option<&str>,
    env: &Env,
) -> u8 {
    let (inventory, sockets) = look(&mut observer, &source).await;
    inventory.problems.iter().for_each(|problem| eprintln!("{}", problem.detail));
    let Some(listen) = listen else {
        say(gather(inventory, sockets).await.trim_end());
        return 0;
    };
    drop((inventory, sockets));
    let Some(listener) = listen_on(listen, env) else { return exit::CONFIG };
    serve(listener, Rc::new(Mutex::new(observer)), source).await;
    0
}

/// Binds `address`, and prints the cause if that fails.
pub fn listen_on(address: &str, env: &Env) -> Option<Listener> {
    let listen = Listen::parse("--listen", Some(address), env).map_err(anyhow::Error::from);
    let listener = listen.and_then(|listen| Ok(Listener::tcp(bind(&listen)?)?));
    listener.map_err(|error| eprintln!("{error}")).ok()
}

pub async fn serve(listener: Listener, observer: Rc<Mutex<Observer>>, source: TokenSource) {
    let one_at_a_time = Mutex::new(());
    let respond = async move |uri: &Uri| {
        if uri.path() != "/metrics" {
            return server::text(StatusCode::NOT_FOUND, "try /metrics\n");
        }
        let _turn = one_at_a_time.lock().await;
        let (inventory, sockets) = look(&mut *observer.lock().await, &source).await;
        server::response(StatusCode::OK, CLASSIC_TEXT, gather(inventory, sockets).await)
    };
    server::serve(listener, respond).await;
}

async fn look(observer: &mut Observer, source: &TokenSource) -> (Inventory, Vec<KeeperSocket>) {
    let token = source.unattended_token(observer);
    let mut inventory = observer.look_at_registrations(token.as_ref(), &[]).await;
    let sockets = observer.sockets(&mut inventory);
    (inventory, sockets)
}

/// The node's own series. Counts that could not be taken are absent, and never zero.
fn registrations(inventory: &Inventory) -> Vec<Family> {
    let is_complete =
        inventory.problems.iter().all(|problem| problem.subject == Subject::Allocations);
    let up = format!("{UP}{{source=\"consul\"}} {}\n", u8::from(is_complete));
    let services = inventory.services_by_token();
    let configured = inventory.dead_in_configuration().len();
    let count = |wanted: TokenKind| {
        let count = services.iter().filter(|(_, kind, _)| *kind == wanted).count();
        let count = count + if wanted == TokenKind::Dead { configured } else { 0 };
        format!("{REGISTRATIONS}{{token=\"{}\"}} {count}\n", label(wanted))
    };
    let counts = Family::gauge(REGISTRATIONS, TokenKind::ALL.map(count).concat());
    let counts = inventory.consul_data_dir.is_some().then_some(counts);
    counts.into_iter().chain([Family::gauge(UP, up)]).collect()
}

async fn gather(inventory: Inventory, sockets: Vec<KeeperSocket>) -> String {
    // The lines of a family must stand together, and begin with its type.
    let mut families: BTreeMap<String, String> = BTreeMap::new();
    let mut add = |Family { name, kind, lines }| {
        let head = format!("# TYPE {name} {kind}\n");
        families.entry(name).or_insert(head).push_str(&lines);
    };
    registrations(&inventory).into_iter().for_each(&mut add);
    drop(inventory);
    for (place, answer) in ask_all(sockets, "/metrics").await {
        let allocation = escape(place.allocation.as_deref().unwrap_or_default());
        let labels = format!("allocation=\"{allocation}\",task=\"{}\"", escape(&place.task));
        let samples = match answer {
            Err(SocketError::Closed) => continue,
            answer => answer
                .ok()
                .and_then(|answer| relabel(&classic(str::from_utf8(&answer.body).ok()?), &labels)),
        };
        let up = format!("{UP}{{{labels},source=\"keeper\"}} {}\n", u8::from(samples.is_some()));
        samples.into_iter().flatten().chain([Family::gauge(UP, up)]).for_each(&mut add);
    }
    families.into_values().collect()
}

struct Family {
    name: String,
    kind: &'static str,
    lines: String,
}

impl Family {
    fn gauge(name: &str, lines: String) -> Self {
        Self { name: name.into(), kind: "gauge", lines }
    }
}

/// Adds `labels` to each sample. The result is `None` if anything is not as a keeper writes it,
/// since one bad line would spoil the scrape of the whole node.
fn relabel(text: &str, labels: &str) -> Option<Vec<Family>> {
    let mut families: Vec<Family> = Vec::new();
    for line in text.lines().filter(|line| !line.starts_with("# HELP ")) {
        if let Some(declared) = line.strip_prefix("# TYPE ") {
            let (name, kind) = declared.split_once(' ')?;
            let kind =
                ["counter", "gauge", "histogram"].into_iter().find(|known| *known == kind)?;
            let is_own = name.starts_with("envoy_keeper_")
                && is_name(name)
                && ![UP, REGISTRATIONS].contains(&name);
            families.push(is_own.then(|| Family {
                name: name.into(),
                kind,
                lines: String::new(),
            })?);
            continue;
        }
        let family = families.last_mut()?;
        let (series, value) = line.rsplit_once(' ')?;
        let (name, own) = match series.split_once('{') {
            Some((name, rest)) => (name, rest.strip_suffix('}')?),
            None => (series, ""),
        };
        (is_name(name) && name.starts_with(&family.name) && are_labels(own)).then_some(())?;
        let (comma, value) = (if own.is_empty() { "" } else { "," }, value.parse::<f64>().ok()?);
        writeln!(family.lines, "{name}{{{labels}{comma}{own}}} {value}").ok()?;
    }
    (!families.is_empty()).then_some(families)
}

fn is_name(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_lowercase())
        && text
            .bytes()
            .all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_')
}

/// Whether `text` is `name="value",…`, with each name once, and none of the node's own.
fn are_labels(text: &str) -> bool {
    let plain = text.replace(r"\\", "").replace(r#"\""#, "").replace(r"\n", "");
    let mut seen = OWN_LABELS.to_vec();
    let mut rest = plain.as_str();
    while let Some((name, after)) = rest.split_once("=\"") {
        let Some((_, after)) = after.split_once('"') else { return false };
        if !is_name(name) || seen.contains(&name) || !(after.is_empty() || after.starts_with(',')) {
            return false;
        }
        seen.push(name);
        rest = after.strip_prefix(',').unwrap_or(after);
    }
    rest.is_empty()
        && !plain.contains(|character: char| character == '\\' || character.is_control())
}
