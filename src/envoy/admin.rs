//! Envoy's admin port. It belongs to the youngest Envoy, and to none after a failed restart.

use std::time::{Duration, SystemTime};

use reqwest::{Method, StatusCode};
use serde_json::Value;

use crate::model::address::Address;
use crate::net::http::Call;

const TIMEOUT: Duration = Duration::from_secs(5);

pub struct Admin(pub Address);

impl Admin {
    async fn json(&self, path: &str) -> Option<Value> {
        let path = [path];
        let call = Call::get(&self.0, &path, TIMEOUT);
        let reply = call.send_with(|request| request.query(&[("format", "json")])).await.ok()?;
        serde_json::from_slice(&reply.body).ok()
    }

    /// Whether the Envoy with these ids serves. `None` if nothing answers.
    pub async fn is_live(&self, base_id: u32, epoch: u32) -> Option<bool> {
        // This is cheap for a starting Envoy, but does not tell which Envoy answers.
        if Call::get(&self.0, &["ready"], TIMEOUT).send().await.ok()?.status != StatusCode::OK {
            return Some(false);
        }
        let info = self.json("server_info").await?;
        let options = &info["command_line_options"];
        let same = options["restart_epoch"] == epoch
            && options["base_id"].as_str() == Some(&base_id.to_string());
        Some(same && info["state"] == "LIVE")
    }

    pub async fn listeners(&self) -> Option<Vec<String>> {
        let listeners = self.json("listeners").await?;
        let names = list(&listeners["listener_statuses"]).filter_map(|it| it["name"].as_str());
        Some(names.map(str::to_owned).collect())
    }

    pub async fn leaf_is_expiring(&self) -> Option<bool> {
        Some(leaf_is_expiring(&self.json("certs").await?, SystemTime::now()))
    }

    pub async fn drain_inbound(&self) -> Result<(), String> {
        let call =
            Call { method: Method::POST, ..Call::get(&self.0, &["drain_listeners"], TIMEOUT) };
        let query = [("inboundonly", ""), ("graceful", ""), ("skip_exit", "")];
        let status = call.send_with(|request| request.query(&query)).await?.status;
        if status.is_success() { Ok(()) } else { Err(format!("Envoy answered {status}")) }
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// Consul renews a certificate by 90% of its life, so the last 5% shows that it no longer does.
fn leaf_is_expiring(certs: &Value, now: SystemTime) -> bool {
    let time = |value: &Value| humantime::parse_rfc3339(value.as_str()?).ok();
    let from_mesh = |name: &Value| name["uri"].as_str().is_some_and(|uri| uri.contains("/svc/"));
    let newest = list(&certs["certificates"])
        .flat_map(|context| list(&context["cert_chain"]))
        .filter(|cert| list(&cert["subject_alt_names"]).any(from_mesh))
        .filter_map(|cert| Some((time(&cert["expiration_time"])?, time(&cert["valid_from"])?)))
        .max();
    newest.is_some_and(|(end, start)| {
        end.duration_since(now).unwrap_or_default()
            <= end.duration_since(start).unwrap_or_default() / 20
    })
}
