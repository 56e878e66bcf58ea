//! The statistics sinks and tags of a built bootstrap, under the names that Consul's dashboards use.

use std::net::SocketAddr;

use serde_json::{Value, json};

use super::build::{Settings, address};
use super::json::items;
use crate::config::variable;
use crate::model::address::Address;

/// How Consul names clusters and upstream listeners, after the prefix that stays in a metric's
/// name. Each `<part>` becomes a tag, and `<target>` and `<full_target>` span several parts.
const NAMINGS: [(&str, &str, &str); 4] = [
    (
        "consul.destination",
        r"^cluster\.(?:passthrough~)?",
        r"(?:<custom_hash>~)?(?:<service_subset>\.)?<service>\.<namespace>\.(?:<partition>\.)?<datacenter>\.<routing_type>\.<trust_domain>\.consul\.",
    ),
    ("consul.destination", r"^cluster\.", r"<>\.(?:<>\.)?<peer>\.external\.<>\.consul\."),
    (
        "consul.upstream",
        r"^(?:tcp|http)\.upstream\.",
        r"<service>(?:\.<namespace>)?(?:\.<partition>)?\.<datacenter>\.",
    ),
    ("consul.upstream", r"^(?:tcp|http)\.upstream_peered\.", r"<>(?:\.<>)?\.<peer>\."),
];
/// Tags that span from the start of a cluster's name up to the end of a part.
const SPANS: [(&str, &str); 2] = [("target", "<datacenter>"), ("full_target", "<trust_domain>")];

pub struct Source {
    pub service: String,
    pub namespace: String,
    pub partition: String,
    pub datacenter: String,
}

pub fn sinks(settings: &Settings) -> Result<Vec<Value>, String> {
    let mut sinks = Vec::new();
    for (key, name, kind) in [
        ("envoy_statsd_url", "statsd", "StatsdSink"),
        ("envoy_dogstatsd_url", "dog_statsd", "DogStatsdSink"),
    ] {
        let Some(url) = settings.text(key)? else { continue };
        let to = sink_address(url).ok_or_else(|| {
            format!("{key} is not udp://IP:port or unix:///path, or a variable that holds one")
        })?;
        sinks.push(json!({
            "name": format!("envoy.stat_sinks.{name}"),
            "typed_config": {
                "@type": format!("type.googleapis.com/envoy.config.metrics.v3.{kind}"),
                "address": address(&to),
            },
        }));
    }
    sinks.extend(settings.objects("envoy_extra_stats_sinks_json")?);
    Ok(sinks)
}

/// As in Consul, the whole URL may be `$VARIABLE`, and `${HOST_IP}` may stand inside one.
fn sink_address(url: &str) -> Option<Address> {
    let url = match url.strip_prefix('$') {
        Some(name) => variable(name)?,
        None => url.replace("${HOST_IP}", &variable("HOST_IP").unwrap_or_default()),
    };
    match url.split_once("://")? {
        ("udp", to) => to.parse::<SocketAddr>().ok().map(Address::from),
        ("unix", path) => Some(Address::Unix(path.into())),
        _ => None,
    }
}

pub fn tags(settings: &Settings, source: &Source) -> Result<Vec<Value>, String> {
    let mut fixed = Vec::new();
    for tag in items(settings.0.get("envoy_stats_tags")) {
        let tag = tag.as_str().ok_or("envoy_stats_tags is not a list of name=value strings")?;
        let (name, value) = tag.split_once('=').unwrap_or((tag, "1"));
        fixed.push((name.to_lowercase(), value));
    }
    for (name, value) in [
        ("local_cluster", &source.service),
        ("consul.source.service", &source.service),
        ("consul.source.namespace", &source.namespace),
        ("consul.source.partition", &source.partition),
        ("consul.source.datacenter", &source.datacenter),
    ] {
        if !value.is_empty() && !fixed.iter().any(|(given, _)| given == name) {
            fixed.push((name.into(), value));
        }
    }
    let fixed = fixed.iter().map(|(name, value)| json!({"tag_name": name, "fixed_value": value}));
    Ok(fixed.chain(extractors()).collect())
}

/// Envoy cuts the first group of each expression out of the name, and takes the second as the tag.
fn extractors() -> Vec<Value> {
    let mut tags = Vec::new();
    for (family, prefix, naming) in NAMINGS {
        let mut add = |part: &str, marked: String| {
            let pieces = marked.split(['<', '>']).enumerate();
            let regex: String =
                pieces.map(|(at, it)| if at % 2 == 0 { it } else { "[^.]+" }).collect();
            tags.push(json!({"tag_name": format!("{family}.{part}"), "regex": format!("{prefix}({regex})")}));
        };
        for part in naming.split(['<', '>']).skip(1).step_by(2).filter(|part| !part.is_empty()) {
            add(part, naming.replace(&format!("<{part}>"), "(<>)"));
        }
        for (span, last) in SPANS.iter().filter(|_| naming.contains("<trust_domain>")) {
            add(span, format!("({}", naming.replace(last, "<>)")));
        }
    }
    tags
}
