//! Lists all that an agent has registered, from every namespace, and tells whether that is all.

use std::collections::BTreeMap;

use keeper_core::consul::ConsulError;
use keeper_core::token::Token;
use keeper_host::consul::client::Consul;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::data_dir::{Key, ServiceBody};

/// The agent's services and checks, whether they came from its API or from its configuration.
#[derive(Default)]
pub struct Listing {
    pub services: Vec<ListedService>,
    pub checks: Vec<ListedCheck>,
    /// Whether the agent counts as many of each as it has shown to this token.
    pub is_complete: bool,
    /// Whether the agent saves the tokens that `consul acl set-agent-token` gives it.
    pub saves_tokens: bool,
    pub node_name: String,
    /// The IDs of the services and the checks that are listed in a form that the keeper does not know.
    pub not_understood: Vec<String>,
}

pub struct ListedService {
    pub key: Key,
    /// A sidecar goes by the name of its service.
    pub name: String,
    pub is_proxy: bool,
}

pub struct ListedCheck {
    pub key: Key,
    pub service_id: String,
    /// Whether the check is a TCP check that passes, which shows that something listens.
    pub connects: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct CheckBody {
    #[serde(rename = "CheckID")]
    id: String,
    #[serde(rename = "ServiceID")]
    service_id: String,
    namespace: Option<String>,
    status: String,
    r#type: String,
}

#[derive(Deserialize)]
struct Namespace {
    #[serde(rename = "Name")]
    name: String,
}

pub async fn node_id(consul: &Consul, token: Option<&Token>) -> Result<String, ConsulError> {
    let agent: Value = consul.get(&["agent", "self"], &[], token).await?;
    Ok(agent["Config"]["NodeID"].as_str().unwrap_or_default().to_owned())
}

/// Lists the services and the checks. The token needs `agent:read`, and for a complete list
/// also `service:read` and `node:read` on everything.
pub async fn listing(consul: &Consul, token: Option<&Token>) -> Result<Listing, ConsulError> {
    let agent: Value = consul.get(&["agent", "self"], &[], token).await?;
    // Only Consul Enterprise lists namespaces. The count below shows if a namespace is missed.
    let namespaces: Vec<Namespace> =
        consul.get(&["namespaces"], &[], token).await.unwrap_or_default();
    let mut scopes: Vec<Consul> =
        namespaces.iter().map(|namespace| consul.in_namespace(Some(&namespace.name))).collect();
    if scopes.is_empty() {
        scopes.push(consul.clone());
    }
    let config = &agent["DebugConfig"];
    let persistence =
        [&config["ACLEnableTokenPersistence"], &config["ACLTokens"]["EnablePersistence"]];
    let saves_tokens = persistence.contains(&&Value::Bool(true));
    let node_name = agent["Config"]["NodeName"].as_str().unwrap_or_default().to_owned();
    let mut listing = Listing { saves_tokens, node_name, is_complete: true, ..Listing::default() };
    for scope in scopes {
        for service in list::<ServiceBody>(&scope, "services", token, &mut listing).await? {
            let name = service.name();
            let is_proxy = service.is_proxy();
            listing.services.push(ListedService { key: service.key(), name, is_proxy });
        }
        for check in list::<CheckBody>(&scope, "checks", token, &mut listing).await? {
            listing.checks.push(ListedCheck {
                connects: check.r#type == "tcp" && check.status == "passing",
                key: Key::new(check.id, check.namespace),
                service_id: check.service_id,
            });
        }
    }
    // Older agents do not say that they have filtered a list, but every agent counts its services
    // and checks (Consul 1.8.7, `Stats` in `agent/local/state.go`).
    let count = |what: &str| agent["Stats"]["agent"][what].as_str()?.parse::<usize>().ok();
    let shown = listing.services.len() + listing.checks.len() + listing.not_understood.len();
    let counted = count("services").zip(count("checks"));
    listing.is_complete &= counted.is_some_and(|(services, checks)| services + checks == shown);
    Ok(listing)
}

async fn list<T: DeserializeOwned>(
    consul: &Consul,
    what: &str,
    token: Option<&Token>,
    listing: &mut Listing,
) -> Result<Vec<T>, ConsulError> {
    let reply = consul.send(consul.call(&["agent", what], token), token).await?;
    listing.is_complete &= !reply.headers.contains_key("x-consul-results-filtered-by-acls");
    let mut entries = Vec::new();
    for (id, entry) in consul.parse::<BTreeMap<String, Box<RawValue>>>(&reply)? {
        match serde_json::from_str(entry.get()) {
            Ok(entry) => entries.push(entry),
            Err(_) => listing.not_understood.push(id),
        }
    }
    Ok(entries)
}
