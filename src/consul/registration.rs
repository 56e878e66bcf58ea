//! Reads and rewrites the registration of a proxy and of the service behind it.
//!
//! A registration stays JSON, so that fields which the keeper does not know are written back too.

use serde::Deserialize;
use serde_json::Value;

use super::client::Consul;
use super::defaults::{CentralDefaults, keeps_all};
use crate::model::consul::{ConsulError, Takeover};
use crate::model::json::items;
use crate::model::text::one_line;
use crate::model::token::Token;

/// Writes registrations with one token.
pub struct Registrar<'a> {
    pub consul: &'a Consul,
    pub token: Option<&'a Token>,
}

/// One instance of a service in the catalog.
#[derive(Deserialize)]
struct CatalogEntry {
    #[serde(rename = "Node", default)]
    node: String,
    #[serde(rename = "ServiceID")]
    id: String,
    #[serde(rename = "ServiceTags")]
    tags: Option<Vec<String>>,
    #[serde(rename = "ServiceProxy")]
    proxy: Option<CatalogProxy>,
}

#[derive(Deserialize)]
struct CatalogProxy {
    #[serde(rename = "EnvoyExtensions")]
    extensions: Option<Vec<Value>>,
}

/// What it takes to write a proxy back as it was first registered.
struct Unmerged {
    defaults: CentralDefaults,
    /// The proxy's own `EnvoyExtensions`, or why they are not known.
    extensions: Result<Vec<Value>, UnknownExtensions>,
}

/// Why a proxy's own `EnvoyExtensions` are not known.
#[derive(Debug, Clone, thiserror::Error)]
enum UnknownExtensions {
    #[error("the catalog does not show whether it has EnvoyExtensions")]
    NotInCatalog,
    #[error("proxies with its ID have different EnvoyExtensions on different nodes")]
    Ambiguous,
}

impl Registrar<'_> {
    /// Registers a proxy and its service again. `own` is the `Proxy` that was last written. A value
    /// in `own` stays the proxy's even if the defaults come to equal it.
    pub async fn take_over(
        &self,
        proxy_id: &str,
        force: bool,
        own: &mut Value,
    ) -> Result<Takeover, ConsulError> {
        let proxy = self.require(proxy_id).await?;
        let Unmerged { defaults, extensions } = self.unmerged(&proxy).await?;
        if let (Err(loss), false) = (&extensions, force) {
            return Err(ConsulError::NotAttempted(format!(
                "it cannot be written back whole: {loss}"
            )));
        }
        // Each write comes just after its own read, so that a job's stop has little time to come
        // between the two.
        let mut parent_id = None;
        if let Some(id) =
            proxy["Proxy"]["DestinationServiceID"].as_str().filter(|id| !id.is_empty())
            && let Some(parent) = self.get(id).await?
        {
            self.put(parent).await?;
            parent_id = Some(id.to_owned());
        }
        let mut merged = self.require(proxy_id).await?;
        let before = merged["Proxy"].clone();
        if let Some(extensions) =
            extensions.clone().ok().filter(|own| !own.is_empty() && before.is_object())
        {
            merged["Proxy"]["EnvoyExtensions"] = extensions.into();
        }
        let mut written = merged.clone();
        defaults.remove_from(&mut written["Proxy"], own);
        self.put(written.clone()).await?;
        if written != merged && self.has_lost(&before, &merged, &defaults).await? {
            // The agent merges no defaults, so the values that were removed were the proxy's own.
            written = merged;
            self.put(written.clone()).await?;
        }
        *own = written["Proxy"].take();
        if !self.deregister_if_orphaned(proxy_id, parent_id.as_deref()).await? {
            return Err(ConsulError::NotRegistered);
        }
        let ids: Vec<&str> = parent_id.as_deref().into_iter().chain([proxy_id]).collect();
        let has_checks = !self.consul.checks(&ids, self.token).await?.is_empty();
        Ok(Takeover {
            parent_id,
            has_checks,
            loss: extensions.err().map(|cause| cause.to_string()),
        })
    }

    /// Whether the proxy has lost a value of `before`, although the defaults are as they were.
    async fn has_lost(
        &self,
        before: &Value,
        proxy: &Value,
        defaults: &CentralDefaults,
    ) -> Result<bool, ConsulError> {
        let after = self.require(proxy["ID"].as_str().unwrap_or_default()).await?;
        Ok(!keeps_all(before, &after["Proxy"])
            && CentralDefaults::read(self.consul, proxy, self.token).await? == *defaults)
    }

    async fn unmerged(&self, proxy: &Value) -> Result<Unmerged, ConsulError> {
        let defaults = CentralDefaults::read(self.consul, proxy, self.token).await?;
        // The agent leaves `EnvoyExtensions` out, but the catalog shows them.
        let instances = self.in_catalog(proxy).await?.into_iter();
        let mut found: Vec<Vec<Value>> = instances
            .map(|entry| entry.proxy.and_then(|proxy| proxy.extensions).unwrap_or_default())
            .collect();
        found.dedup();
        let extensions = match &found[..] {
            [only] => Ok(only
                .iter()
                .filter(|extension| defaults.extensions().all(|other| other != *extension))
                .cloned()
                .collect()),
            [] => Err(UnknownExtensions::NotInCatalog),
            _ => Err(UnknownExtensions::Ambiguous),
        };
        Ok(Unmerged { defaults, extensions })
    }

    /// The catalog's entries with the ID of `service`. Other nodes can use that ID too.
    async fn in_catalog(&self, service: &Value) -> Result<Vec<CatalogEntry>, ConsulError> {
        let name = service["Service"].as_str().unwrap_or_default();
        let mut listed: Vec<CatalogEntry> =
            self.consul.get(&["catalog", "service", name], &[], self.token).await?;
        listed.retain(|entry| service["ID"] == entry.id);
        Ok(listed)
    }

    /// The service's tags in the catalog, if `EnableTagOverride` has let them differ from the
    /// agent's. The agent learns of such tags within minutes, and until then any write undoes them.
    pub(super) async fn overriding_tags(
        &self,
        service: &Value,
    ) -> Result<Option<Vec<String>>, ConsulError> {
        if service["EnableTagOverride"] != true {
            return Ok(None);
        }
        let mut entries = self.in_catalog(service).await?;
        let unknown = |cause: &str| {
            let id = one_line(service["ID"].as_str().unwrap_or_default());
            ConsulError::NotAttempted(format!("{id} is left alone, as it could lose tags: {cause}"))
        };
        if entries.iter().any(|entry| entry.tags != entries[0].tags) {
            let agent = self.consul.agent_config(self.token).await.map_err(|_| {
                unknown("other nodes have its ID too; give a token with agent:read")
            })?;
            entries.retain(|entry| entry.node == agent.node_name);
        }
        let entry = entries.pop().ok_or_else(|| {
            unknown("the catalog does not show them; give a token with node:read")
        })?;
        let (tags, own) = (entry.tags.unwrap_or_default(), items(service.get("Tags")));
        Ok((!own.eq(tags.iter())).then_some(tags))
    }

    /// Removes the proxy if `parent_id` is gone, which Consul does not do for a proxy that was
    /// registered by itself. Tells whether the proxy is still there.
    pub async fn deregister_if_orphaned(
        &self,
        proxy_id: &str,
        parent_id: Option<&str>,
    ) -> Result<bool, ConsulError> {
        if self.get(proxy_id).await?.is_none() {
            return Ok(false);
        }
        match parent_id {
            Some(id) if self.get(id).await?.is_none() => {
                self.consul
                    .put(&["agent", "service", "deregister", proxy_id], None, self.token)
                    .await?;
                Ok(false)
            }
            _ => Ok(true),
        }
    }

    pub(super) async fn get(&self, id: &str) -> Result<Option<Value>, ConsulError> {
        let found: Option<Value> = self.consul.find(&["agent", "service", id], self.token).await?;
        Ok(found.filter(Value::is_object).map(without_central_upstreams))
    }

    pub(super) async fn require(&self, id: &str) -> Result<Value, ConsulError> {
        self.get(id).await?.ok_or(ConsulError::NotRegistered)
    }

    pub(super) async fn put(&self, mut service: Value) -> Result<(), ConsulError> {
        if let Some(tags) = self.overriding_tags(&service).await? {
            service["Tags"] = tags.into();
        }
        self.consul
            .put(&["agent", "service", "register"], Some(&definition(service)), self.token)
            .await
    }
}

/// Central defaults are merged in as upstreams that listen nowhere, which a PUT refuses.
fn without_central_upstreams(mut service: Value) -> Value {
    if let Some(upstreams) = service.pointer_mut("/Proxy/Upstreams") {
        let own = items(Some(upstreams)).filter(|upstream| {
            upstream["LocalBindPort"].as_u64().is_some_and(|port| port != 0)
                || upstream["LocalBindSocketPath"].as_str().is_some_and(|path| !path.is_empty())
        });
        *upstreams = own.cloned().collect();
    }
    service
}

/// Turns what the agent says of a service into the body of a PUT, which refuses unknown fields. The
/// service's checks are left as they are.
fn definition(mut service: Value) -> Value {
    // For older clients the agent repeats the default of `Ports` as `Port`, but a PUT takes only one
    // of the two fields.
    let is_port_repeated = items(service.get("Ports"))
        .any(|port| port["Default"] == true && port["Port"] == service["Port"]);
    if let Some(fields) = service.as_object_mut() {
        let name = fields.remove("Service").unwrap_or_default();
        fields.insert("Name".into(), name);
        for key in ["ContentHash", "Datacenter", "PeerName", "CreateIndex", "ModifyIndex"] {
            fields.remove(key);
        }
        if is_port_repeated {
            fields.remove("Port");
        }
    }
    service
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_definition_keeps_all_but_what_a_put_refuses() {
        let (port, path) = (json!({"LocalBindPort": 1}), json!({"LocalBindSocketPath": "/s"}));
        let upstreams = json!([port, {"DestinationName": "*"}, path]);
        let read = json!({"Service": "web", "ContentHash": "1", "Datacenter": "dc1", "New": 1,
            "Proxy": {"Upstreams": upstreams}});
        let written = json!({"Name": "web", "New": 1, "Proxy": {"Upstreams": [port, path]}});
        assert_eq!(definition(without_central_upstreams(read)), written);
    }
}
