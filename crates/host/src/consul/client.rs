//! Sends requests to the agent, and turns its answers into values or errors.

use keeper_core::address::Address;
use keeper_core::consul::ConsulError;
use keeper_core::json::{self, JsonError};
use keeper_core::policy::CONSUL_TIMEOUT;
use keeper_core::proxy::ProxyId;
use keeper_core::text::one_line;
use keeper_core::tls::Target;
use keeper_core::token::{Token, name_of, sanitize};
use reqwest::{Method, StatusCode};
use secrecy::SecretString;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::http::client::{Call, Reply};

/// How to reach the HTTP API.
#[derive(Clone)]
pub struct HttpConfig {
    pub target: Target,
    /// `user` or `user:password`.
    pub basic_auth: Option<SecretString>,
    pub namespace: Option<String>,
    pub partition: Option<String>,
}

/// A client of one agent, in one namespace and partition.
#[derive(Clone)]
pub struct Consul(HttpConfig);

impl Consul {
    pub fn new(config: HttpConfig) -> Self {
        Self(config)
    }

    pub fn address(&self) -> &Address {
        &self.0.target.address
    }

    pub fn uses_tls(&self) -> bool {
        self.0.target.tls.is_some()
    }

    /// The same agent, in the namespace and partition of `proxy` unless the flags name others.
    pub fn scoped(&self, proxy: &ProxyId) -> Self {
        Self(HttpConfig {
            namespace: self.0.namespace.clone().or_else(|| proxy.namespace.clone()),
            partition: self.0.partition.clone().or_else(|| proxy.partition.clone()),
            ..self.0.clone()
        })
    }

    /// The same agent in `namespace`, if one is given.
    pub fn in_namespace(&self, namespace: Option<&str>) -> Self {
        let namespace = namespace.map(str::to_owned).or_else(|| self.0.namespace.clone());
        Self(HttpConfig { namespace, ..self.0.clone() })
    }

    /// A request for `/v1/PATH`, to finish and [`Self::send`].
    pub fn call<'a>(&'a self, path: &[&'a str], token: Option<&'a Token>) -> Call<'a> {
        let scope = [("ns", &self.0.namespace), ("partition", &self.0.partition)];
        let scope = scope.into_iter().filter_map(|(key, name)| Some((key, name.as_deref()?)));
        Call {
            tls: self.0.target.tls.as_ref(),
            query: scope.collect(),
            token,
            basic_auth: self.0.basic_auth.as_ref(),
            ..Call::get(self.address(), &[&["v1"], path].concat(), CONSUL_TIMEOUT)
        }
    }

    /// Sends a request, and keeps `secret` out of the text of any error.
    pub async fn send(&self, call: Call<'_>, secret: Option<&Token>) -> Result<Reply, ConsulError> {
        let request = one_line(&format!(
            "{} /{} with token {}",
            call.method,
            call.path.join("/"),
            name_of(call.token)
        ));
        let result = exchange(call, secret).await;
        match &result {
            Ok(reply) => tracing::trace!("{request}: Consul answered {}", reply.status),
            Err(error) => tracing::debug!("{request}: {error}"),
        }
        result
    }

    pub fn parse<T: DeserializeOwned>(&self, reply: &Reply) -> Result<T, ConsulError> {
        json::parse(&reply.body).map_err(|error| {
            ConsulError::Unreachable(match error {
                JsonError::PastLimit => format!("the answer of {} {error}", self.address()),
                _ => format!("{} does not answer as Consul does", self.address()),
            })
        })
    }

    pub async fn get<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &[(&str, &str)],
        token: Option<&Token>,
    ) -> Result<T, ConsulError> {
        let mut call = self.call(path, token);
        call.query.extend(query);
        self.parse(&self.send(call, token).await?)
    }

    /// As [`Self::get`], but `None` for a 404.
    pub async fn find<T: DeserializeOwned>(
        &self,
        path: &[&str],
        token: Option<&Token>,
    ) -> Result<Option<T>, ConsulError> {
        match self.get(path, &[], token).await {
            Err(error) if error.has_status(404) => Ok(None),
            found => found,
        }
    }

    pub async fn put(
        &self,
        path: &[&str],
        body: Option<&Value>,
        token: Option<&Token>,
    ) -> Result<(), ConsulError> {
        self.send(Call { method: Method::PUT, body, ..self.call(path, token) }, token)
            .await
            .map(drop)
    }
}

async fn exchange(mut call: Call<'_>, secret: Option<&Token>) -> Result<Reply, ConsulError> {
    let unreachable = |error: anyhow::Error| ConsulError::Unreachable(format!("{error:#}"));
    let mut reply = call.send().await.map_err(unreachable)?;
    // Consul's community edition refuses these parameters, even set to `default`
    // (Consul at 53ed081, `agent/http_ce.go`).
    let is_default = |pair: &(&str, &str)| matches!(pair, ("ns" | "partition", "default"));
    if reply.status == StatusCode::BAD_REQUEST && call.query.iter().any(is_default) {
        call.query.retain(|pair| !is_default(pair));
        reply = call.send().await.map_err(unreachable)?;
    }
    if !reply.status.is_success() {
        let message = sanitize(&String::from_utf8_lossy(&reply.body), secret);
        return Err(ConsulError::Status { status: reply.status.as_u16(), message });
    }
    Ok(reply)
}
