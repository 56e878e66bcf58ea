//! Reads and writes one registration at the agent, and finds it in the catalog.
//!
//! A registration stays JSON, so that fields which the keeper does not know are written back too.

use std::time::Duration;

use keeper_core::consul::ConsulError;
use keeper_core::json::items;
use keeper_core::text::one_line;
use keeper_core::token::Token;
use serde::Deserialize;
use serde_json::Value;

use super::client::Consul;

/// Writes registrations with one token.
pub struct Registrar<'a> {
    pub consul: &'a Consul,
    pub token: Option<&'a Token>,
}

/// One instance of a service in the catalog.
#[derive(Deserialize)]
pub struct CatalogEntry {
    #[serde(rename = "Node", default)]
    node: String,
    #[serde(rename = "ServiceID")]
    id: String,
    #[serde(rename = "ServiceTags")]
    tags: Option<Vec<String>>,
    #[serde(rename = "ServiceMeta", default)]
    pub meta: Value,
    #[serde(rename = "ServiceProxy", default)]
    pub proxy: Value,
}

impl Registrar<'_> {
    /// The catalog's entries with the ID of `service`: on `node`, or else on every node.
    pub async fn in_catalog(
        &self,
        service: &Value,
        node: Option<&str>,
    ) -> Result<Vec<CatalogEntry>, ConsulError> {
        let name = service["Service"].as_str().unwrap_or_default();
        let filter = node.map(|node| format!("Node == {}", Value::from(node))).unwrap_or_default();
        let path = ["catalog", "service", name];
        let query = [("filter", filter.as_str())];
        let mut listed: Vec<CatalogEntry> = self.consul.get(&path, &query, self.token).await?;
        listed.retain(|entry| service["ID"] == entry.id);
        Ok(listed)
    }

    /// The service's tags in the catalog, if `EnableTagOverride` has let them differ from the
    /// agent's. The agent learns of such tags within minutes, and until then any write undoes them
    /// (Consul 1.8.7, `updateSyncState` in `agent/local/state.go`).
    pub async fn overriding_tags(
        &self,
        service: &Value,
    ) -> Result<Option<Vec<String>>, ConsulError> {
        if service["EnableTagOverride"] != true {
            return Ok(None);
        }
        let mut entries = self.in_catalog(service, None).await?;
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
        let tags = entry.tags.unwrap_or_default();
        let own = items(service.get("Tags"));
        Ok((!own.eq(tags.iter())).then_some(tags))
    }

    pub async fn with_catalogs_tags(&self, mut service: Value) -> Result<Value, ConsulError> {
        if let Some(tags) = self.overriding_tags(&service).await? {
            service["Tags"] = tags.into();
        }
        Ok(service)
    }

    pub async fn get(&self, id: &str) -> Result<Option<Value>, ConsulError> {
        self.get_after(id, None).await
    }

    /// Waits a few seconds at most for the service to differ from `last`.
    pub async fn get_after(
        &self,
        id: &str,
        last: Option<&Value>,
    ) -> Result<Option<Value>, ConsulError> {
        let hash = last.and_then(|last| last["ContentHash"].as_str());
        let query = hash.map(|hash| vec![("hash", hash), ("wait", "5s")]).unwrap_or_default();
        match self.consul.get::<Value>(&["agent", "service", id], &query, self.token).await {
            Err(error) if error.has_status(404) => Ok(None),
            found => Ok(Some(found?).filter(Value::is_object).map(without_central_upstreams)),
        }
    }

    /// Looks a second time after `patience`, if the service is not there.
    pub async fn get_patiently(
        &self,
        id: &str,
        patience: Duration,
    ) -> Result<Option<Value>, ConsulError> {
        if let Some(service) = self.get(id).await? {
            return Ok(Some(service));
        }
        tokio::time::sleep(patience).await;
        self.get(id).await
    }

    pub async fn has(&self, id: &str) -> Result<bool, ConsulError> {
        Ok(!id.is_empty() && self.get(id).await?.is_some())
    }

    pub async fn require(&self, id: &str) -> Result<Value, ConsulError> {
        self.get(id).await?.ok_or(ConsulError::NotRegistered)
    }

    /// Registers `service`, or without one deregisters `id`.
    pub async fn write(&self, id: &str, service: Option<&Value>) -> Result<(), ConsulError> {
        let body = service.cloned().map(definition);
        let path: &[&str] = match body {
            Some(_) => &["agent", "service", "register"],
            None => &["agent", "service", "deregister", id],
        };
        self.consul.put(path, body.as_ref(), self.token).await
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

/// Turns what the agent says of a service into the body of a PUT, which refuses unknown fields
/// (Consul 1.8.7, `lib/json.go`). The checks that it does not list are left as they are.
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
