//! Reads and rewrites the registration of a proxy and of the service behind it.
//!
//! A registration stays JSON, so that fields which the keeper does not know are written back too.

use serde::Deserialize;
use serde_json::Value;

use super::client::Consul;
use super::defaults::{CentralDefaults, keeps_all};
use crate::model::consul::{ConsulError, Takeover};
use crate::model::json::items;
use crate::model::token::Token;

/// Nomad registers a service again when it differs from the job, which wipes this key.
pub(super) const RESYNC_META_KEY: &str = "envoy-keeper-resync";

/// Writes registrations with one token.
pub struct Registrar<'a> {
    pub consul: &'a Consul,
    pub token: Option<&'a Token>,
}

/// One instance of a service in the catalog.
#[derive(Deserialize)]
struct CatalogEntry {
    #[serde(rename = "ServiceID")]
    id: String,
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
    /// Its own `EnvoyExtensions`, or why they are not known.
    extensions: Result<Vec<Value>, String>,
}

impl Registrar<'_> {
    /// Marks a service, so that Nomad registers it again with its proxy and its checks.
    pub async fn request_resync(&self, service_id: &str) -> Result<(), ConsulError> {
        let mut service = self.require(service_id).await?;
        if service["Proxy"].is_object() {
            // A gateway. Should Nomad stay away, it must not be left with pinned defaults.
            let defaults = CentralDefaults::read(self.consul, &service, self.token).await?;
            service = self.require(service_id).await?;
            defaults.remove_from(&mut service["Proxy"], &Value::Null);
        }
        if !service["Meta"].is_object() {
            service["Meta"] = Value::Null;
        }
        service["Meta"][RESYNC_META_KEY] = "pending".into();
        self.put(service).await
    }

    pub async fn is_resync_pending(&self, service_id: &str) -> Result<bool, ConsulError> {
        Ok(self.require(service_id).await?["Meta"].get(RESYNC_META_KEY).is_some())
    }

    /// Registers a proxy and its service again. `own` is the `Proxy` that was last written, and
    /// keeps a value from passing for a default when the defaults come to equal it.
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
        // Each write follows its own reading, to leave a job's stop the least room to come between.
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
            // This agent merges no defaults, so those values were the proxy's own.
            written = merged;
            self.put(written.clone()).await?;
        }
        *own = written["Proxy"].take();
        if !self.deregister_if_orphaned(proxy_id, parent_id.as_deref()).await? {
            return Err(ConsulError::NotRegistered);
        }
        let ids: Vec<&str> = parent_id.as_deref().into_iter().chain([proxy_id]).collect();
        let has_checks = !self.consul.checks(&ids, self.token).await?.is_empty();
        Ok(Takeover { parent_id, has_checks, loss: extensions.err() })
    }

    /// Whether the proxy now lacks a value of `before`, although the defaults are as they were.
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
        let name = proxy["Service"].as_str().unwrap_or_default();
        let listed: Vec<CatalogEntry> =
            self.consul.get(&["catalog", "service", name], &[], self.token).await?;
        let instances = listed.into_iter().filter(|entry| proxy["ID"] == entry.id);
        let mut found: Vec<Vec<Value>> = instances
            .map(|entry| entry.proxy.and_then(|it| it.extensions).unwrap_or_default())
            .collect();
        found.dedup();
        let extensions = match &found[..] {
            [only] => Ok(only
                .iter()
                .filter(|it| defaults.extensions().all(|other| other != *it))
                .cloned()
                .collect()),
            [] => Err("the catalog does not show whether it has EnvoyExtensions".into()),
            _ => {
                Err("proxies with its ID have different EnvoyExtensions on different nodes".into())
            }
        };
        Ok(Unmerged { defaults, extensions })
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

    async fn get(&self, id: &str) -> Result<Option<Value>, ConsulError> {
        let found: Option<Value> = self.consul.find(&["agent", "service", id], self.token).await?;
        Ok(found.filter(Value::is_object).map(without_central_upstreams))
    }

    async fn require(&self, id: &str) -> Result<Value, ConsulError> {
        self.get(id).await?.ok_or(ConsulError::NotRegistered)
    }

    async fn put(&self, service: Value) -> Result<(), ConsulError> {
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

/// Turns what the agent says of a service into what it takes. Its checks are left as they are.
fn definition(mut service: Value) -> Value {
    if let Some(fields) = service.as_object_mut() {
        let name = fields.remove("Service").unwrap_or_default();
        fields.insert("Name".into(), name);
        for key in ["ContentHash", "Datacenter", "PeerName", "CreateIndex", "ModifyIndex"] {
            fields.remove(key);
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
