//! `node metrics`: every keeper's metrics as one page, labelled by allocation and task.

use std::collections::BTreeMap;
use std::fmt::Write;

use hyper::{StatusCode, Uri};

use super::Node;
use crate::commands::say;
use crate::config::listen::Listen;
use crate::http::exposition::{CLASSIC_TEXT, classic, escape};
use crate::http::server::{self, Listener};
use crate::model::env::Env;
use crate::model::exit;
use crate::node::socket::{SocketError, ask_all};
use crate::runtime::host::bind;

const UP: &str = "envoy_keeper_scrape_up";
const OWN_LABELS: [&str; 2] = ["allocation", "task"];

pub async fn metrics(node: Node, listen: Option<&str>, env: &Env) -> u8 {
    if let Err(error) = node.allocations() {
        eprintln!("{error}");
    }
    let Some(listen) = listen else {
        say(gather(&node).await.trim_end());
        return 0;
    };
    let listen = Listen::parse("--listen", Some(listen), env).map_err(|error| error.to_string());
    let listener =
        listen.and_then(|listen| Listener::tcp(bind(&listen)?).map_err(|error| error.to_string()));
    let listener = match listener {
        Ok(listener) => listener,
        Err(error) => {
            eprintln!("{error}");
            return exit::CONFIG;
        }
    };
    let one_at_a_time = tokio::sync::Mutex::new(node);
    let respond = async move |uri: &Uri| match uri.path() {
        "/metrics" => server::response(
            StatusCode::OK,
            CLASSIC_TEXT,
            gather(&*one_at_a_time.lock().await).await,
        ),
        _ => server::text(StatusCode::NOT_FOUND, "try /metrics\n"),
    };
    server::serve(listener, respond).await;
    0
}

async fn gather(node: &Node) -> String {
    // The lines of each family, which must stand together, beginning with its type.
    let mut families: BTreeMap<String, String> = BTreeMap::new();
    for (place, answer) in ask_all(node.sockets().0, "/metrics").await {
        let allocation = escape(place.allocation.as_deref().unwrap_or_default());
        let labels = format!("allocation=\"{allocation}\",task=\"{}\"", escape(&place.task));
        let samples = match answer {
            Err(SocketError::Closed) => continue,
            answer => answer
                .ok()
                .and_then(|answer| relabel(&classic(str::from_utf8(&answer.body).ok()?), &labels)),
        };
        let up = format!("{UP}{{{labels},source=\"keeper\"}} {}\n", u8::from(samples.is_some()));
        for Family { name, kind, lines } in samples.into_iter().flatten().chain([Family {
            name: UP.into(),
            kind: "gauge",
            lines: up,
        }]) {
            let head = format!("# TYPE {name} {kind}\n");
            families.entry(name).or_insert(head).push_str(&lines);
        }
    }
    families.into_values().collect()
}

struct Family {
    name: String,
    kind: &'static str,
    lines: String,
}

/// Adds `labels` to each sample. `None` if anything is not as a keeper writes it, since one bad
/// line would spoil the scrape of the whole node.
fn relabel(text: &str, labels: &str) -> Option<Vec<Family>> {
    let mut families: Vec<Family> = Vec::new();
    for line in text.lines().filter(|line| !line.starts_with("# HELP ")) {
        if let Some(declared) = line.strip_prefix("# TYPE ") {
            let (name, kind) = declared.split_once(' ')?;
            let kind =
                ["counter", "gauge", "histogram"].into_iter().find(|known| *known == kind)?;
            let is_own = name.starts_with("envoy_keeper_") && is_name(name) && name != UP;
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
    rest.is_empty() && !plain.contains(|it: char| it == '\\' || it.is_control())
}
