//! Envoy's bootstrap: what the keeper needs to know of one, and the rest kept as text.

mod dependencies;
pub mod format;
pub mod overlay;
pub mod render;
mod security;
#[cfg(test)]
mod tests;
mod yaml;

use std::fmt;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::error::Category;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

pub use self::security::Security;
use crate::address::Address;
use crate::consul::ConsulError;
use crate::dependencies::Dependencies;
use crate::file::FileError;
use crate::grpc::StreamError;
use crate::json::{self, Shallow, field, field_mut, items, put};
use crate::look::Mentions;
use crate::proxy::{Gateway, ProxyId};
use crate::text;
use crate::token::{self, MIN_UNMISTAKABLE, Token};

pub const MAX_SIZE: u64 = 16 * 1024 * 1024;
/// The mark stands for the token in a document, so that two documents which differ only in their
/// tokens are equal.
const TOKEN_MARK: &str = r"\u0000token\u0000";

/// What is wrong with a bootstrap's text. The message follows the name of the source, and quotes
/// none of the text, which may hold a token.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum ParseError {
    #[error(transparent)]
    Unreadable(#[from] FileError),
    #[error("is empty or cut off; write it again in full")]
    Incomplete,
    #[error("is not JSON (line {0}); generate it with `consul connect envoy -bootstrap`")]
    NotJson(usize),
    #[error("is not YAML that the keeper can read (line {0}); correct it, or write it as JSON")]
    NotYaml(usize),
    #[error("is not Envoy's bootstrap; generate it with `consul connect envoy -bootstrap`")]
    NotBootstrap,
    #[error("is in protobuf's format, which the keeper cannot read; write it as JSON or YAML")]
    Protobuf,
    #[error("has no {0}; generate it with `consul connect envoy -bootstrap`")]
    Missing(&'static str),
    #[error("has admin.allow_paths, which would lock the keeper out of the admin API; remove it")]
    RestrictedAdmin,
}

impl ParseError {
    /// Whether Envoy alone may be able to run on a bootstrap that has this error.
    pub fn envoy_may_take_it(&self) -> bool {
        match self {
            Self::Unreadable(FileError::Missing | FileError::Io(_))
            | Self::Incomplete
            | Self::NotJson(_)
            | Self::NotBootstrap => false,
            Self::Unreadable(FileError::NotRegular | FileError::TooLarge(_))
            | Self::NotYaml(_)
            | Self::Protobuf
            | Self::Missing(_)
            | Self::RestrictedAdmin => true,
        }
    }
}

impl From<serde_json::Error> for ParseError {
    fn from(error: serde_json::Error) -> Self {
        match error.classify() {
            Category::Eof => Self::Incomplete,
            Category::Data => Self::NotBootstrap,
            Category::Syntax | Category::Io => Self::NotJson(error.line()),
        }
    }
}

/// Why a source gave no bootstrap.
#[derive(Debug, Clone, PartialEq, thiserror::Error, Serialize, Deserialize)]
pub enum BootstrapError {
    /// The file is not written yet, the proxy is not registered yet, or Consul is away.
    #[error("{0}")]
    Transient(String),
    /// Somebody has to correct the bootstrap or its source.
    #[error("{0}")]
    Invalid(String),
    /// Consul refused the token.
    #[error("{0}")]
    Unauthorized(StreamError),
}

impl From<ConsulError> for BootstrapError {
    fn from(error: ConsulError) -> Self {
        error.auth_failure().map_or_else(|| Self::Transient(error.to_string()), Self::Unauthorized)
    }
}

/// A bootstrap as its source gave it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LoadedBootstrap {
    pub bootstrap: Arc<Bootstrap>,
    /// The token that was in the bootstrap.
    pub token: Option<Token>,
    /// The registration that a built bootstrap was made from.
    pub cursor: Option<QueryCursor>,
    /// The kind of gateway that a built bootstrap is for.
    pub gateway: Option<Gateway>,
    /// A sentence that names the proxy's settings which a built bootstrap leaves out.
    pub ignored: Option<String>,
}

impl LoadedBootstrap {
    pub fn new(bootstrap: impl Into<Arc<Bootstrap>>, token: Option<Token>) -> Self {
        Self { bootstrap: bootstrap.into(), token, cursor: None, gateway: None, ignored: None }
    }
}

/// The registration that a blocking query waits to see changed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct QueryCursor {
    pub id: String,
    pub hash: String,
}

/// A bootstrap without its token.
#[derive(Clone)]
pub struct Bootstrap {
    /// The whole bootstrap, as compact JSON.
    document: Arc<str>,
    /// The document's SHA-256, by which two bootstraps compare at no cost.
    digest: String,
    /// The static cluster that leads to Consul.
    agent_cluster: String,
    pub proxy: ProxyId,
    /// The agent's node, which only a Consul server needs to be told.
    pub node_name: Option<String>,
    /// Where the admin API listens. With port 0, or with no address, the keeper chooses.
    pub admin: Option<Address>,
    pub consul: Vec<Address>,
    /// Whether Envoy looks Consul's name up at name servers that the bootstrap lists.
    pub has_own_resolvers: bool,
    pub security: Security,
    pub static_listeners: usize,
    /// Whether Envoy asks Consul for listeners.
    pub uses_lds: bool,
    /// Whether a custom template also uses the token outside the xDS stream.
    pub repeats_token: bool,
    pub mentions: Mentions,
    pub dependencies: Arc<Dependencies>,
}

impl PartialEq for Bootstrap {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl fmt::Debug for Bootstrap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the bootstrap of {}", self.proxy.id)
    }
}

/// The sections that tell a bootstrap from other JSON. Reading them allocates nothing.
#[derive(Deserialize)]
struct Outline<'a> {
    #[serde(borrow, alias = "dynamicResources")]
    dynamic_resources: Option<&'a RawValue>,
    #[serde(borrow, alias = "staticResources")]
    static_resources: Option<&'a RawValue>,
    #[serde(borrow)]
    admin: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

impl Bootstrap {
    /// Parses a bootstrap's JSON, and takes its token out.
    pub fn parse(bytes: &[u8]) -> Result<LoadedBootstrap, ParseError> {
        let text = text::decode(bytes);
        match Self::parse_strict(&text) {
            Err(ParseError::NotJson(line)) if text.trim_start().starts_with('{') => {
                // A stray quote makes a whole file look cut off, and waiting would not mend that.
                Self::parse_strict(&json::to_strict(&text)).map_err(|error| match error {
                    ParseError::Incomplete => ParseError::NotJson(line),
                    error => error,
                })
            }
            parsed => parsed,
        }
    }

    fn parse_strict(text: &str) -> Result<LoadedBootstrap, ParseError> {
        const NO_ADS: ParseError = ParseError::Missing("DELTA_GRPC ads_config");
        // serde would take a list for a struct too.
        if text.trim_start().starts_with('[') {
            return Err(ParseError::NotBootstrap);
        }
        let Outline { dynamic_resources, static_resources, admin } = serde_json::from_str(text)?;
        dynamic_resources.or(static_resources).or(admin).ok_or(ParseError::NotBootstrap)?;
        let mut dynamic = dynamic_resources.and_then(json::tree).ok_or(NO_ADS)?;
        let service = ads_service(&mut dynamic).ok_or(NO_ADS)?;
        let token = take_token(service);
        let agent_cluster = string(field(service, &["envoy_grpc", "cluster_name"]))
            .ok_or(ParseError::Missing("envoy_grpc.cluster_name in its ads_config"))?;

        let mut text = text.to_owned();
        json::minify(&mut text);
        let mut sections: Shallow = serde_json::from_str(&text).map_err(|_| NO_ADS)?;
        drop(text);
        sections.set("dynamic_resources", &dynamic);
        let mut document = sections.to_text();
        if let Some(token) = token.as_ref().filter(|token| token.expose().len() >= MIN_UNMISTAKABLE)
        {
            document = document.replace(&json::escape(token.expose()), TOKEN_MARK);
        }
        // A token that stands where no string does would leave the mark outside a string.
        serde_json::from_str::<IgnoredAny>(&document).map_err(|_| ParseError::NotJson(1))?;
        let uses_lds = field(&dynamic, &["lds_config"]).is_some();
        let bootstrap = Self::describe(document, &sections, agent_cluster, uses_lds)?;
        Ok(LoadedBootstrap::new(bootstrap, token))
    }

    /// The bootstrap's JSON text, which [`Self::parse`] turns into an equal bootstrap.
    pub fn document(&self) -> &str {
        &self.document
    }

    pub fn digest(&self) -> &str {
        &self.digest
    }

    fn describe(
        document: String,
        sections: &Shallow,
        agent_cluster: String,
        uses_lds: bool,
    ) -> Result<Self, ParseError> {
        let statics = sections.object("static_resources").unwrap_or_default();
        let clusters = statics.list("clusters");
        let agent = (named_items(&clusters).into_iter())
            .find(|(name, _)| *name == agent_cluster)
            .and_then(|(_, cluster)| json::tree(cluster))
            .ok_or(ParseError::Missing("static cluster for its ads_config"))?;
        let consul: Vec<Address> = items(field(&agent, &["load_assignment", "endpoints"]))
            .flat_map(|locality| items(field(locality, &["lb_endpoints"])))
            .flat_map(|member| endpoint_addresses(&member["endpoint"]))
            .filter(|address| !matches!(address, Address::Tcp { port: 0, .. }))
            .collect();
        if consul.is_empty() {
            return Err(ParseError::Missing("address in the cluster of its ads_config"));
        }
        let node = sections.tree("node").unwrap_or_default();
        let metadata = |key| string(field(&node, &["metadata", key]));
        let admin = sections.tree("admin").unwrap_or_default();
        if items(field(&admin, &["allow_paths"])).next().is_some() {
            return Err(ParseError::RestrictedAdmin);
        }
        let listeners = serde_json::from_str::<Vec<IgnoredAny>>(&statics.list("listeners"));
        let mut bootstrap = Self {
            proxy: ProxyId {
                id: string(field(&node, &["id"])).ok_or(ParseError::Missing("node.id"))?,
                namespace: metadata("namespace").filter(|name| name != "default"),
                partition: metadata("partition").filter(|name| name != "default"),
            },
            node_name: metadata("node_name"),
            admin: field(&admin, &["address"]).and_then(admin_address),
            has_own_resolvers: consul.iter().any(Address::is_name)
                && lists_resolvers(sections, &agent),
            security: security::of(&agent),
            consul,
            agent_cluster,
            static_listeners: listeners.map_or(0, |listeners| listeners.len()),
            uses_lds,
            repeats_token: document.contains(TOKEN_MARK),
            mentions: Mentions::of(&document),
            dependencies: Arc::default(),
            digest: BASE64_STANDARD_NO_PAD.encode(Sha256::digest(&document)),
            document: document.into(),
        };
        let relay = bootstrap.relay_cluster_name(&clusters);
        bootstrap.dependencies = dependencies::of(sections, relay).into();
        Ok(bootstrap)
    }

    /// The relay takes over the name of Consul's cluster, and so its statistics, unless something
    /// other than the xDS stream refers to that cluster.
    fn relay_cluster_name(&self, clusters: &str) -> &str {
        let quoted = Value::from(&*self.agent_cluster).to_string();
        let mentions = |text: &str| text.matches(&quoted).count();
        let definition =
            named_items(clusters).into_iter().find(|(name, _)| *name == self.agent_cluster);
        let in_definition = definition.map_or(0, |(_, cluster)| mentions(cluster.get()));
        let in_stream = 1;
        let is_referenced = mentions(&self.document) > in_definition + in_stream;
        if is_referenced { "envoy_keeper" } else { &self.agent_cluster }
    }
}

/// Whether the cluster, or the bootstrap for all clusters, lists name servers of its own.
fn lists_resolvers(sections: &Shallow, cluster: &Value) -> bool {
    let in_cluster_or_bootstrap = |section, path: &[&str]| {
        let for_all = sections.tree(section);
        let mut configs = field(cluster, &[section]).into_iter().chain(&for_all);
        configs.any(|config| items(field(config, path)).next().is_some())
    };
    items(field(cluster, &["dns_resolvers"])).next().is_some()
        || in_cluster_or_bootstrap("dns_resolution_config", &["resolvers"])
        || in_cluster_or_bootstrap("typed_dns_resolver_config", &["typed_config", "resolvers"])
}

fn string(value: Option<&Value>) -> Option<String> {
    value?.as_str().map(str::to_owned)
}

/// The items of a JSON list with their names, or none if one of them has no name.
fn named_items(list: &str) -> Vec<(String, &RawValue)> {
    let Ok(names) = serde_json::from_str::<Vec<Named>>(list) else { return Vec::new() };
    let items: Vec<&RawValue> = serde_json::from_str(list).unwrap_or_default();
    names.into_iter().map(|named| named.name).zip(items).collect()
}

/// Finds the gRPC service of the xDS stream. Consul writes `grpc_services` as an object,
/// and people write it as an array.
fn ads_service(dynamic_resources: &mut Value) -> Option<&mut Value> {
    let ads = field_mut(dynamic_resources, &["ads_config"])?;
    // JSON may give an enum by its number, or by its name in any case.
    let api_type = field(ads, &["api_type"])?;
    if api_type != 3 && !api_type.as_str()?.eq_ignore_ascii_case("DELTA_GRPC") {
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

/// Reads an `Address` of Envoy's API.
pub fn address(value: &Value) -> Option<Address> {
    if let Some(path) = field(value, &["pipe", "path"]) {
        return Some(Address::Unix(path.as_str()?.into()));
    }
    let host = string(field(value, &["socket_address", "address"]))?;
    let port = field(value, &["socket_address", "port_value"])?.to_string();
    Some(Address::Tcp { host, port: port.trim_matches('"').parse().ok()? })
}

/// An endpoint's address and its additional addresses, which Envoy tries in turn.
fn endpoint_addresses(endpoint: &Value) -> impl Iterator<Item = Address> {
    let holders = [endpoint].into_iter().chain(items(field(endpoint, &["additional_addresses"])));
    holders.filter_map(|holder| address(&holder["address"]))
}

/// With `ipv4_compat`, the address `::` takes IPv4 too. The keeper then uses IPv4, since the
/// loopback of many containers has no IPv6 address.
fn admin_address(value: &Value) -> Option<Address> {
    let takes_ipv4 = field(value, &["socket_address", "ipv4_compat"]) == Some(&Value::Bool(true));
    match address(value)? {
        Address::Tcp { host, port } if takes_ipv4 && host == "::" => {
            Some(Address::Tcp { host: "0.0.0.0".into(), port })
        }
        address => Some(address),
    }
}
