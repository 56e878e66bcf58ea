//! Reads and rewrites the registration of a proxy and of the service behind it.

use reqwest::{Method, StatusCode};
use serde_json::Value;

use super::{Consul, Error, ProxyId, Request};
use crate::model::token::Token;
use crate::supervisor::protocol::{Outcome, RegistrationOp};

/// Nomad registers a service again when it differs from the job, which wipes this key.
const MARK: &str = "envoy-keeper-resync";

pub struct Registration<'a> {
    consul: Consul,
    proxy_id: &'a str,
    token: &'a Token,
}

impl<'a> Registration<'a> {
    pub fn new(consul: &Consul, proxy: &'a ProxyId, token: &'a Token) -> Self {
        Self { consul: consul.scoped(proxy), proxy_id: &proxy.id, token }
    }

    pub async fn perform(&self, chore: RegistrationOp) -> Result<Outcome, String> {
        let done = match chore {
            RegistrationOp::AskNomad => self.ask_nomad().await,
            RegistrationOp::LookForReceipt => self.look_for_receipt().await,
            RegistrationOp::TakeOver => self.take_over().await,
        };
        done.map_err(|error| error.to_string())?
            .ok_or_else(|| "the service is not registered".into())
    }

    fn nomad_parent(&self) -> &str {
        self.proxy_id.trim_end_matches("-sidecar-proxy")
    }

    async fn ask_nomad(&self) -> Result<Option<Outcome>, Error> {
        let Some(mut parent) = self.get(self.nomad_parent()).await? else { return Ok(None) };
        if !parent["Meta"].is_object() {
            parent["Meta"] = Value::Null;
        }
        parent["Meta"][MARK] = "pending".into();
        self.put(parent).await?;
        Ok(Some(Outcome::Asked))
    }

    async fn look_for_receipt(&self) -> Result<Option<Outcome>, Error> {
        Ok(self.get(self.nomad_parent()).await?.map(|parent| match parent["Meta"].get(MARK) {
            Some(_) => Outcome::NoReceipt,
            None => Outcome::Receipt,
        }))
    }

    /// Each write follows its own reading, to leave a job's stop the least room to come between.
    async fn take_over(&self) -> Result<Option<Outcome>, Error> {
        let Some(proxy) = self.get(self.proxy_id).await? else { return Ok(None) };
        let mut parent_id = None;
        if let Some(id) =
            proxy["Proxy"]["DestinationServiceID"].as_str().filter(|id| !id.is_empty())
            && let Some(mut parent) = self.get(id).await?
        {
            if let Some(meta) = parent["Meta"].as_object_mut() {
                meta.remove(MARK);
            }
            self.put(parent).await?;
            parent_id = Some(id.to_owned());
        }
        let Some(proxy) = self.get(self.proxy_id).await? else { return Ok(None) };
        self.put(proxy).await?;
        if !self.tidy(parent_id.as_deref()).await? {
            return Ok(None);
        }
        let checks = self.consul.get(&["agent", "checks"], Some(self.token)).await?;
        let mut owners =
            checks.as_object().into_iter().flatten().map(|(_, it)| it["ServiceID"].as_str());
        let has_checks = owners
            .any(|id| id.is_some() && (id == Some(self.proxy_id) || id == parent_id.as_deref()));
        Ok(Some(Outcome::TookOver { parent_id, has_checks }))
    }

    /// Removes the proxy if `parent_id` is gone, which Consul does not do for a proxy that was
    /// registered by itself. Tells whether the proxy is still there.
    pub async fn tidy(&self, parent_id: Option<&str>) -> Result<bool, Error> {
        if self.get(self.proxy_id).await?.is_none() {
            return Ok(false);
        }
        match parent_id {
            Some(id) if self.get(id).await?.is_none() => {
                let path = ["agent", "service", "deregister", self.proxy_id];
                self.consul.send(Request::new(Method::PUT, &path, Some(self.token))).await?;
                Ok(false)
            }
            _ => Ok(true),
        }
    }

    async fn get(&self, id: &str) -> Result<Option<Value>, Error> {
        match self.consul.get(&["agent", "service", id], Some(self.token)).await {
            Err(error) if error.is(StatusCode::NOT_FOUND) => Ok(None),
            service => Ok(Some(service?).filter(Value::is_object)),
        }
    }

    async fn put(&self, service: Value) -> Result<(), Error> {
        let request =
            Request::new(Method::PUT, &["agent", "service", "register"], Some(self.token));
        self.consul.send(Request { body: Some(&definition(service)), ..request }).await.map(drop)
    }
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
    if let Some(Value::Array(upstreams)) = service.pointer_mut("/Proxy/Upstreams") {
        // Central defaults are merged in as upstreams that listen nowhere, which a PUT refuses.
        upstreams.retain(|upstream| {
            upstream["LocalBindPort"].as_u64().is_some_and(|port| port != 0)
                || upstream["LocalBindSocketPath"].as_str().is_some_and(|path| !path.is_empty())
        });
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
        assert_eq!(definition(read), written);
    }
}
