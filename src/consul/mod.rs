//! Consul's HTTP API.

pub mod acl;
pub mod proxy;
pub mod registration;

use std::time::Duration;

use reqwest::{Method, StatusCode};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

use crate::model::address::Address;
use crate::model::token::{self, Token, quote};
use crate::net::http::Call;
use crate::net::tls::Tls;

const TIMEOUT: Duration = Duration::from_secs(10);

/// A proxy as its agent knows it. `None` is the default namespace or partition.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ProxyId {
    pub id: String,
    pub namespace: Option<String>,
    pub partition: Option<String>,
}

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Unreachable(String),
    #[error("Consul answered {status}: {words}")]
    Status { status: StatusCode, words: String },
}

impl Error {
    fn is(&self, wanted: StatusCode) -> bool {
        matches!(self, Self::Status { status, .. } if *status == wanted)
    }
}

#[derive(Clone)]
pub struct Consul {
    pub address: Address,
    pub tls: Option<Tls>,
    /// `user` or `user:password`.
    pub basic_auth: Option<SecretString>,
    pub namespace: Option<String>,
    pub partition: Option<String>,
}

struct Request<'a> {
    method: Method,
    path: &'a [&'a str],
    query: &'a [(&'a str, &'a str)],
    token: Option<&'a Token>,
    body: Option<&'a Value>,
    /// A secret in the body, to keep out of the error's text.
    secret: Option<&'a Token>,
    timeout: Duration,
}

impl<'a> Request<'a> {
    fn new(method: Method, path: &'a [&'a str], token: Option<&'a Token>) -> Self {
        Self { method, path, query: &[], token, body: None, secret: token, timeout: TIMEOUT }
    }
}

struct Reply {
    json: Value,
    content_hash: Option<String>,
}

impl Consul {
    /// The same agent, in the namespace and partition of `proxy` unless the flags name others.
    fn scoped(&self, proxy: &ProxyId) -> Self {
        Self {
            namespace: self.namespace.clone().or_else(|| proxy.namespace.clone()),
            partition: self.partition.clone().or_else(|| proxy.partition.clone()),
            ..self.clone()
        }
    }

    async fn get(&self, path: &[&str], token: Option<&Token>) -> Result<Value, Error> {
        Ok(self.send(Request::new(Method::GET, path, token)).await?.json)
    }

    async fn send(&self, request: Request<'_>) -> Result<Reply, Error> {
        let Request { method, path, query, token, body, secret, timeout } = request;
        let tls = self.tls.as_ref().map(Tls::config).transpose().map_err(Error::Unreachable)?;
        // Consul's community edition refuses these parameters, even set to `default`.
        let scope = [("ns", &self.namespace), ("partition", &self.partition)];
        let scope = scope.iter().filter_map(|(key, name)| Some((*key, name.as_deref()?)));
        let query: Vec<_> =
            scope.filter(|(_, name)| *name != "default").chain(query.iter().copied()).collect();
        let path = [&["v1"], path].concat();
        let call = Call { address: &self.address, tls, method, path: &path, timeout };
        let reply = call.send_with(|mut request| {
            if let Some(token) = token {
                request = request.header(token::HEADER, token.header());
            }
            if let Some(auth) = self.basic_auth.as_ref().map(ExposeSecret::expose_secret) {
                let (user, password) = auth.split_once(':').unwrap_or((auth, ""));
                request = request.basic_auth(user, Some(password));
            }
            if let Some(body) = body {
                request = request.json(body);
            }
            request.query(&query)
        });
        let reply = reply.await.map_err(Error::Unreachable)?;
        if !reply.status.is_success() {
            let words = quote(&String::from_utf8_lossy(&reply.body), secret);
            return Err(Error::Status { status: reply.status, words });
        }
        let hash = reply.headers.get("x-consul-contenthash").and_then(|hash| hash.to_str().ok());
        let json = match reply.body.trim_ascii() {
            [] => Value::Null,
            body => serde_json::from_slice(body).map_err(|_| {
                Error::Unreachable(format!(
                    "{} does not answer in JSON; is it Consul?",
                    self.address
                ))
            })?,
        };
        Ok(Reply { json, content_hash: hash.map(str::to_owned) })
    }

    /// `Some` with Consul's words if the agent answers but has no servers to work with.
    pub async fn servers_lost(&self) -> Result<Option<String>, Error> {
        match self.get(&["status", "leader"], None).await {
            Ok(leader) => Ok((leader == "").then(|| "the servers have no leader".into())),
            Err(Error::Status { status: StatusCode::INTERNAL_SERVER_ERROR, words }) => {
                Ok(Some(words))
            }
            Err(error) => Err(error),
        }
    }
}
