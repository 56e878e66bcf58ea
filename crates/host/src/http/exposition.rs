//! Prometheus's classic text format, which Envoy and most applications write.
//!
//! No other file writes or parses that format.

use std::collections::{BTreeMap, HashSet};
use std::fmt::{Display, Write};

pub const CLASSIC_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";
/// The gauge that says whether a source's metrics are on a page.
pub const SCRAPE_UP: &str = "envoy_keeper_scrape_up";

/// Labels, each as its name and its value.
pub type Labels<'a> = &'a [(&'a str, &'a str)];

/// Samples of one metric.
pub struct Family {
    name: String,
    kind: &'static str,
    help: Option<&'static str>,
    samples: String,
}

impl Family {
    fn new(name: &str, kind: &'static str) -> Self {
        Self { name: name.into(), kind, help: None, samples: String::new() }
    }

    /// A gauge with one sample.
    pub fn gauge(name: &str, labels: Labels, value: impl Display) -> Self {
        let labels =
            if labels.is_empty() { "".into() } else { format!("{{{}}}", label_text(labels)) };
        let samples = format!("{name}{labels} {value}\n");
        Self { samples, ..Self::new(name, "gauge") }
    }

    pub fn with_help(self, help: &'static str) -> Self {
        Self { help: Some(help), ..self }
    }
}

/// One page. The format requires that all samples of a metric stand together, under one type.
pub fn page(families: impl IntoIterator<Item = Family>) -> String {
    let mut metrics: BTreeMap<String, String> = BTreeMap::new();
    for Family { name, kind, help, samples } in families {
        let help = help.map(|help| format!("# HELP {name} {help}\n")).unwrap_or_default();
        let head = format!("{help}# TYPE {name} {kind}\n");
        metrics.entry(name).or_insert(head).push_str(&samples);
    }
    metrics.into_values().collect()
}

/// The keeper's own OpenMetrics in the classic format, where a counter's family ends in `_total`.
pub fn classic(openmetrics: &str) -> String {
    let counter = |line| str::strip_prefix(line, "# TYPE ")?.strip_suffix(" counter");
    let counters: HashSet<&str> = openmetrics.lines().filter_map(counter).collect();
    let mut text = String::new();
    for line in openmetrics.lines().filter(|line| *line != "# EOF") {
        match line.splitn(4, ' ').collect::<Vec<_>>()[..] {
            ["#", keyword, name, rest] if counters.contains(name) => {
                text += &format!("# {keyword} {name}_total {rest}");
            }
            _ => text += line,
        }
        text.push('\n');
    }
    text
}

/// Parses a keeper's OpenMetrics, and adds `labels` to each sample.
///
/// One bad line would spoil a page that holds many keepers. So the result is `None` if anything
/// is not as a keeper writes it, or if a metric has one of the `reserved` names.
pub fn relabel(openmetrics: &str, labels: Labels, reserved: &[&str]) -> Option<Vec<Family>> {
    let added = label_text(labels);
    let mut families: Vec<Family> = Vec::new();
    for line in classic(openmetrics).lines().filter(|line| !line.starts_with("# HELP ")) {
        if let Some(declared) = line.strip_prefix("# TYPE ") {
            let (name, kind) = declared.split_once(' ')?;
            let kind =
                ["counter", "gauge", "histogram"].into_iter().find(|known| *known == kind)?;
            if !name.starts_with("envoy_keeper_") || !is_name(name) || reserved.contains(&name) {
                return None;
            }
            families.push(Family::new(name, kind));
            continue;
        }
        let family = families.last_mut()?;
        let (series, value) = line.rsplit_once(' ')?;
        let (name, own) = match series.split_once('{') {
            Some((name, rest)) => (name, rest.strip_suffix('}')?),
            None => (series, ""),
        };
        if !is_name(name) || !name.starts_with(&family.name) || !are_labels(own, labels) {
            return None;
        }
        let comma = if own.is_empty() { "" } else { "," };
        let value = value.parse::<f64>().ok()?;
        writeln!(family.samples, "{name}{{{added}{comma}{own}}} {value}").ok()?;
    }
    (!families.is_empty()).then_some(families)
}

fn label_text(labels: Labels) -> String {
    let escape = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    let pairs = labels.iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value)));
    pairs.collect::<Vec<_>>().join(",")
}

fn is_name(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_';
    text.starts_with(|first: char| first.is_ascii_lowercase()) && text.bytes().all(is_allowed)
}

/// Whether `text` is `name="value",…`, with each name once, and with none of those in `added`.
fn are_labels(text: &str, added: Labels) -> bool {
    let plain = text.replace(r"\\", "").replace(r#"\""#, "").replace(r"\n", "");
    let mut seen: Vec<&str> = added.iter().map(|(name, _)| *name).collect();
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
