//! Adopts an Envoy bootstrap, and renders it again with its xDS stream led through the relay.

pub mod build;
pub mod command;
mod json;
mod stats;

use std::path::Path;

use serde_json::{Value, json};

use self::json::{each_string, field, field_mut, items, put};
use crate::config::nomad;
use crate::consul::ProxyId;
use crate::model::address::Address;
use crate::model::text;
use crate::model::token::{self, Token};
use crate::net::tls::Trust;
use crate::supervisor::protocol::{BootstrapError, LoadedBootstrap};
use crate::sys::file::{self as files, Unreadable};

pub const MAX_SIZE: u64 = 16 * 1024 * 1024;
/// Stands for the token in a document, so that two which differ only in it are equal.
const TOKEN_MARK: &str = "\0token\0";
/// A shorter token, such as `root`, can turn up in a bootstrap by chance.
const MIN_UNMISTAKABLE: usize = 16;
const ADS: [&str; 2] = ["dynamic_resources", "ads_config"];
const CLUSTERS: [&str; 2] = ["static_resources", "clusters"];

/// What is wrong with a bootstrap, in words that follow its name and quote none of it.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Fault {
    #[error(transparent)]
    Unreadable(#[from] Unreadable),
    #[error("is empty or cut off; write it again in full")]
    Incomplete,
    #[error("is not JSON (line {0}); generate it with `consul connect envoy -bootstrap`")]
    NotJson(usize),
    #[error("has no {0}; generate it with `consul connect envoy -bootstrap`")]
    Lacks(&'static str),
}

impl Fault {
    /// Whether a writer may just not have got there yet.
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Incomplete | Self::Unreadable(Unreadable::Missing))
    }
}

/// How the bootstrap would have Envoy reach Consul.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Security {
    Plain,
    Tls(Trust),
    /// TLS with checks that the keeper cannot repeat, so the flags must say whom to trust.
    Custom,
}

/// A bootstrap without its token. `Eq` lets two handles to one of them compare at no cost.
#[derive(PartialEq, Eq)]
pub struct Bootstrap {
    /// As compact text with sorted keys, which is a small part of the tree's size.
    document: String,
    cluster: String,
    pub proxy: ProxyId,
    pub admin: Address,
    pub consul: Vec<Address>,
    pub security: Security,
    /// Whether a custom template also uses the token outside the xDS stream.
    pub repeats_token: bool,
}

impl std::fmt::Debug for Bootstrap {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the bootstrap of {}", self.proxy.id)
    }
}

/// What differs from one Envoy to the next on the same bootstrap.
#[derive(Clone, Copy, Default)]
pub struct Rendering<'a> {
    /// For wherever a custom template had the token.
    pub token: Option<&'a Token>,
    /// For the stream's metadata.
    pub stream_token: Option<&'a Token>,
    pub takes_over: bool,
}

pub type Adopted = (Bootstrap, Option<Token>);

pub fn supply_from(path: &Path) -> Result<LoadedBootstrap, BootstrapError> {
    Bootstrap::read(path).map(LoadedBootstrap::from).map_err(|fault| {
        let kind = if fault.may_pass() { BootstrapError::Passing } else { BootstrapError::Invalid };
        kind(format!("{} {fault}", path.display()))
    })
}

impl Bootstrap {
    pub fn read(path: &Path) -> Result<Adopted, Fault> {
        Self::parse(&files::read(path, MAX_SIZE)?)
    }

    pub fn parse(bytes: &[u8]) -> Result<Adopted, Fault> {
        Self::adopt(serde_json::from_str(&text::decode(bytes)).map_err(|error| {
            if error.is_eof() { Fault::Incomplete } else { Fault::NotJson(error.line()) }
        })?)
    }

    fn adopt(mut document: Value) -> Result<Adopted, Fault> {
        let text = |value: Option<&Value>| value.and_then(Value::as_str).map(str::to_owned);
        let service = ads_service(&mut document).ok_or(Fault::Lacks("DELTA_GRPC ads_config"))?;
        let token = take_token(service);
        let cluster = text(field(service, &["envoy_grpc", "cluster_name"]))
            .ok_or(Fault::Lacks("envoy_grpc.cluster_name in its ads_config"))?;
        let mut repeats_token = false;
        if let Some(secret) = token.as_ref().map(Token::expose) {
            each_string(&mut document, &mut |text| {
                if secret.len() >= MIN_UNMISTAKABLE && text.contains(secret) {
                    *text = text.replace(secret, TOKEN_MARK);
                    repeats_token = true;
                }
            });
        }
        let agent = items(field(&document, &CLUSTERS))
            .find(|candidate| candidate["name"] == cluster)
            .ok_or(Fault::Lacks("static cluster for its ads_config"))?;
        let consul: Vec<Address> = items(field(agent, &["load_assignment", "endpoints"]))
            .flat_map(|locality| items(field(locality, &["lb_endpoints"])))
            .filter_map(|member| address(field(member, &["endpoint", "address"])?))
            .collect();
        if consul.is_empty() {
            return Err(Fault::Lacks("address in the cluster of its ads_config"));
        }
        let scope = |key| {
            text(field(&document, &["node", "metadata", key])).filter(|name| name != "default")
        };
        let bootstrap = Self {
            proxy: ProxyId {
                id: text(field(&document, &["node", "id"])).ok_or(Fault::Lacks("node.id"))?,
                namespace: scope("namespace"),
                partition: scope("partition"),
            },
            admin: field(&document, &["admin", "address"])
                .and_then(address)
                .ok_or(Fault::Lacks("admin.address with a fixed port"))?,
            security: security(agent),
            consul,
            cluster,
            repeats_token,
            document: document.to_string(),
        };
        Ok((bootstrap, token))
    }

    /// Whether Envoy loads something, such as a certificate, from a file that it names.
    pub fn reads_files(&self) -> bool {
        self.document.contains("\"filename\":")
    }

    /// The JSON for an Envoy that talks to the relay at `socket`.
    pub fn render(&self, socket: &str, rendering: Rendering) -> String {
        let Rendering { token, stream_token, takes_over } = rendering;
        let mut document: Value = serde_json::from_str(&self.document).expect("its own JSON");
        if takes_over {
            // When its wait ran out, it would replace the serving Envoy with nothing.
            for source in ["lds_config", "cds_config"] {
                if let Some(source) = field_mut(&mut document, &["dynamic_resources", source]) {
                    put(source, "initial_fetch_timeout", "0s".into());
                }
            }
        }
        let mut mentions = 0;
        each_string(&mut document, &mut |text| {
            if self.repeats_token {
                *text = text.replace(TOKEN_MARK, token.map_or("", Token::expose));
            }
            mentions += usize::from(*text == self.cluster);
        });
        // The relay takes over the cluster's name, and so its statistics, unless something
        // besides its own two names and the stream refers to it.
        let name = if mentions > 3 { "envoy_keeper" } else { &self.cluster };
        if let Some(Value::Array(clusters)) = field_mut(&mut document, &CLUSTERS) {
            clusters.retain(|cluster| cluster["name"] != name);
            clusters.insert(0, relay_cluster(name, socket));
        }
        if let Some(service) = ads_service(&mut document) {
            let mut metadata: Vec<Value> =
                items(field(service, &["initial_metadata"])).cloned().collect();
            metadata
                .extend(stream_token.map(|it| json!({"key": token::HEADER, "value": it.expose()})));
            put(service, "initial_metadata", metadata.into());
            if let Some(grpc) = field_mut(service, &["envoy_grpc"]) {
                put(grpc, "cluster_name", name.into());
                // Envoy should come back at once: the relay holds it to the retry schedule.
                let back_off = json!({"base_interval": "0.004s", "max_interval": "0.05s"});
                put(grpc, "retry_policy", json!({"retry_back_off": back_off}));
            }
        }
        document.to_string()
    }
}

/// Consul writes `grpc_services` as an object, and people write it as an array.
fn ads_service(document: &mut Value) -> Option<&mut Value> {
    let ads = field_mut(document, &ADS)?;
    if field(ads, &["api_type"])? != "DELTA_GRPC" {
        return None;
    }
    match field_mut(ads, &["grpc_services"])? {
        Value::Array(services) => services.first_mut(),
        service => Some(service),
    }
}

fn take_token(service: &mut Value) -> Option<Token> {
    let (tokens, others): (Vec<Value>, _) =
        items(field(service, &["initial_metadata"])).cloned().partition(|entry| {
            entry["key"].as_str().is_some_and(|key| key.eq_ignore_ascii_case(token::HEADER))
        });
    put(service, "initial_metadata", others.into());
    Token::new(tokens.first()?["value"].as_str()?.trim())
}

fn address(value: &Value) -> Option<Address> {
    if let Some(path) = field(value, &["pipe", "path"]) {
        return Some(Address::Unix(nomad::resolve_socket(Path::new(path.as_str()?))));
    }
    let host = field(value, &["socket_address", "address"])?.as_str()?.to_owned();
    let port = field(value, &["socket_address", "port_value"])?.to_string();
    Some(Address::Tcp {
        host,
        port: port.trim_matches('"').parse().ok().filter(|port| *port != 0)?,
    })
}

fn security(cluster: &Value) -> Security {
    let Some(socket) = field(cluster, &["transport_socket"]) else { return Security::Plain };
    let checks = field(socket, &["typed_config", "common_tls_context", "validation_context"])
        .filter(|checks| checks.as_object().is_some_and(|checks| checks.len() == 1));
    let ca = |form| field(checks?, &["trusted_ca", form])?.as_str();
    match (ca("inline_string"), ca("filename")) {
        (Some(pem), _) => Security::Tls(Trust::Inline(pem.into())),
        (_, Some(path)) => Security::Tls(Trust::Path(path.into())),
        _ => Security::Custom,
    }
}

fn static_cluster(name: &str, address: Value) -> Value {
    json!({
        "name": name,
        "type": "STATIC",
        "connect_timeout": "5s",
        "load_assignment": {
            "cluster_name": name,
            "endpoints": [{"lb_endpoints": [{"endpoint": {"address": address}}]}],
        },
    })
}

fn relay_cluster(name: &str, socket: &str) -> Value {
    const OPTIONS: &str = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions";
    let mut cluster = static_cluster(name, json!({"pipe": {"path": socket}}));
    cluster["typed_extension_protocol_options"] = json!({OPTIONS: {
        "@type": format!("type.googleapis.com/{OPTIONS}"),
        "explicit_http_config": {"http2_protocol_options": {}},
    }});
    cluster
}

#[cfg(test)]
pub mod tests;
