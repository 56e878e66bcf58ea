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
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_with::As;
use sha2::{Digest, Sha256};

pub use self::security::Security;
use crate::address::Address;
use crate::consul::ConsulError;
use crate::dependencies::Dependencies;
use crate::file::FileError;
use crate::grpc::StreamError;
use crate::json::{self, JsonError, field, items, put};
use crate::look::Mentions;
use crate::proxy::{Gateway, ProxyId};
use crate::saved::SavedToken;
use crate::text;
use crate::token::{self, MIN_UNMISTAKABLE, Token};

pub const MAX_SIZE: u64 = 16 * 1024 * 1024;
/// The mark stands for the token in a document, so that two documents which differ only in their
/// tokens are equal.
const TOKEN_MARK: &str = r"\u0000token\u0000";

const NO_ADS: ParseError = ParseError::Missing("DELTA_GRPC ads_config");
/// The messages that the keeper rewrites or merges, whose keys it puts in snake_case.
const REWRITTEN: [&str; 19] = [
    "address",
    "admin",
    "ads_config",
    "api_config_source",
    "cds_config",
    "clusters",
    "dynamic_resources",
    "endpoint",
    "endpoints",
    "envoy_grpc",
    "grpc_services",
    "lb_endpoints",
    "lds_config",
    "load_assignment",
    "locality",
    "node",
    "pipe",
    "socket_address",
    "static_resources",
];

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
    #[error("{}; check that it is the right one", JsonError::PastLimit)]
    PastLimit,
    #[error(
        "is YAML of more than 4 MiB or 300,000 punctuation marks, or has aliases that copy more than 16 MiB; check that it is the right one, or write it as JSON"
    )]
    YamlPastLimit,
    #[error("has a token that is longer than 32 KiB; check the template that renders it")]
    LongToken,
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
            | Self::PastLimit
            | Self::LongToken
            | Self::YamlPastLimit
            | Self::Protobuf
            | Self::Missing(_)
            | Self::RestrictedAdmin => true,
        }
    }
}

impl From<JsonError> for ParseError {
    fn from(error: JsonError) -> Self {
        match error {
            JsonError::CutOff => Self::Incomplete,
            JsonError::Syntax(line) => Self::NotJson(line),
            JsonError::OtherForm => Self::NotBootstrap,
            JsonError::PastLimit => Self::PastLimit,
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
    #[serde(with = "As::<Option<SavedToken>>")]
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
    /// The name of the cluster that leads to the relay.
    relay_cluster: String,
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

impl Bootstrap {
    /// Parses a bootstrap's JSON, and takes its token out.
    pub fn parse(bytes: &[u8]) -> Result<LoadedBootstrap, ParseError> {
        Self::from_tree(tree(bytes)?)
    }

    fn from_tree(mut tree: Value) -> Result<LoadedBootstrap, ParseError> {
        if ["dynamic_resources", "static_resources", "admin"].iter().all(|key| tree[key].is_null())
        {
            return Err(ParseError::NotBootstrap);
        }
        let token = take_token(ads_service(&mut tree).ok_or(NO_ADS)?)?;
        let mut document = tree.to_string();
        drop(tree);
        if let Some(token) = token.as_ref().filter(|token| token.expose().len() >= MIN_UNMISTAKABLE)
        {
            document = document.replace(&json::escape(token.expose()), TOKEN_MARK);
        }
        Ok(LoadedBootstrap::new(Self::describe(document.into())?, token))
    }

    /// The bootstrap's JSON text, which [`Self::parse`] turns into an equal bootstrap.
    pub fn document(&self) -> &str {
        &self.document
    }

    pub fn digest(&self) -> &str {
        &self.digest
    }

    /// Reads the facts from the document itself, which shows that it can be read after a crash too.
    fn describe(document: Arc<str>) -> Result<Self, ParseError> {
        let mentions = Mentions::of(&document);
        let mut tree: Value = json::parse(within_size(&document)?.as_bytes())?;
        // This tree is only read, so it does not matter that the user's own keys change.
        json::settle(&mut tree, |_| true);
        let service = ads_service(&mut tree).ok_or(NO_ADS)?;
        let agent_name = string(field(service, &["envoy_grpc", "cluster_name"]))
            .ok_or(ParseError::Missing("envoy_grpc.cluster_name in its ads_config"))?;
        let agent = items(field(&tree, &["static_resources", "clusters"]))
            .find(|cluster| cluster["name"] == agent_name)
            .ok_or(ParseError::Missing("static cluster for its ads_config"))?;
        let consul: Vec<Address> = items(field(agent, &["load_assignment", "endpoints"]))
            .flat_map(|locality| items(field(locality, &["lb_endpoints"])))
            .flat_map(|member| endpoint_addresses(&member["endpoint"]))
            .filter(|address| !matches!(address, Address::Tcp { port: 0, .. }))
            .collect();
        if consul.is_empty() {
            return Err(ParseError::Missing("address in the cluster of its ads_config"));
        }
        if items(field(&tree, &["admin", "allow_paths"])).next().is_some() {
            return Err(ParseError::RestrictedAdmin);
        }
        let metadata = |key| string(field(&tree, &["node", "metadata", key]));
        let relay_cluster = relay_cluster_name(&document, agent, agent_name);
        Ok(Self {
            proxy: ProxyId {
                id: string(field(&tree, &["node", "id"])).ok_or(ParseError::Missing("node.id"))?,
                namespace: metadata("namespace").filter(|name| name != "default"),
                partition: metadata("partition").filter(|name| name != "default"),
            },
            node_name: metadata("node_name"),
            admin: field(&tree, &["admin", "address"]).and_then(admin_address),
            has_own_resolvers: consul.iter().any(Address::is_name)
                && [agent, &tree].into_iter().any(lists_resolvers),
            security: security::of(agent),
            consul,
            static_listeners: items(field(&tree, &["static_resources", "listeners"])).len(),
            uses_lds: field(&tree, &["dynamic_resources", "lds_config"]).is_some(),
            repeats_token: document.contains(TOKEN_MARK),
            mentions,
            dependencies: dependencies::of(&tree, &relay_cluster).into(),
            relay_cluster,
            digest: BASE64_STANDARD_NO_PAD.encode(Sha256::digest(&*document)),
            document,
        })
    }
}

/// Parses a bootstrap's JSON as protobuf does, and settles the spelling of what the keeper rewrites.
fn tree(bytes: &[u8]) -> Result<Value, ParseError> {
    let text = text::decode(bytes);
    let mut tree = match json::parse(within_size(&text)?.as_bytes()) {
        Err(JsonError::Syntax(line)) if text.trim_start().starts_with('{') => {
            match json::parse(json::to_strict(&text).as_bytes()) {
                // A stray quote makes a whole file look cut off, and waiting would not mend that.
                Err(JsonError::CutOff) => Err(JsonError::Syntax(line)),
                parsed => parsed,
            }
        }
        parsed => parsed,
    }?;
    json::settle(&mut tree, |key| REWRITTEN.contains(&key));
    Ok(tree)
}

/// Decoding, YAML's aliases and the mark of the token can each make a text longer than its file.
fn within_size(text: &str) -> Result<&str, FileError> {
    if text.len() as u64 > MAX_SIZE { Err(FileError::TooLarge(MAX_SIZE)) } else { Ok(text) }
}

/// The relay takes over the name of Consul's cluster, and so its statistics, unless something
/// other than the xDS stream refers to that cluster.
fn relay_cluster_name(document: &str, agent: &Value, name: String) -> String {
    let quoted = Value::from(&*name).to_string();
    let in_definition = agent.to_string().matches(&quoted).count();
    let in_stream = 1;
    let is_referenced = document.matches(&quoted).count() > in_definition + in_stream;
    if is_referenced { "envoy_keeper".into() } else { name }
}

/// Whether a cluster, or the bootstrap for all clusters, lists name servers of its own.
fn lists_resolvers(config: &Value) -> bool {
    let paths: [&[&str]; 3] = [
        &["dns_resolvers"],
        &["dns_resolution_config", "resolvers"],
        &["typed_dns_resolver_config", "typed_config", "resolvers"],
    ];
    paths.iter().any(|path| items(field(config, path)).next().is_some())
}

fn string(value: Option<&Value>) -> Option<String> {
    value?.as_str().map(str::to_owned)
}

/// Finds the gRPC service of the xDS stream. Consul writes `grpc_services` as an object
/// (Consul at 30938f1, `command/connect/envoy/bootstrap_tpl.go`), and people write it as an array.
fn ads_service(bootstrap: &mut Value) -> Option<&mut Value> {
    let ads = bootstrap.pointer_mut("/dynamic_resources/ads_config")?;
    // JSON may give an enum by its number, or by its name in any case.
    let api_type = field(ads, &["api_type"])?;
    if api_type != 3 && !api_type.as_str()?.eq_ignore_ascii_case("DELTA_GRPC") {
        return None;
    }
    match ads.get_mut("grpc_services")? {
        Value::Array(services) => services.first_mut(),
        service => Some(service),
    }
}

fn take_token(service: &mut Value) -> Result<Option<Token>, ParseError> {
    let (tokens, others): (Vec<Value>, _) =
        items(field(service, &["initial_metadata"])).cloned().partition(|entry| {
            entry["key"].as_str().is_some_and(|key| key.eq_ignore_ascii_case(token::HEADER))
        });
    put(service, "initial_metadata", others.into());
    let secret =
        tokens.first().and_then(|entry| entry["value"].as_str()).unwrap_or_default().trim();
    if secret.len() > token::MAX_LENGTH {
        Err(ParseError::LongToken)
    } else {
        Ok(Token::new(secret))
    }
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
