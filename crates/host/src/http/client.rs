//! One HTTP exchange on a connection of its own, so that names and sockets are looked up afresh.

use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use keeper_core::address::Address;
use keeper_core::policy::CONNECT_TIMEOUT;
use keeper_core::text::root_cause;
use keeper_core::tls::Tls;
use keeper_core::token::{self, Token};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::{HOST, HeaderMap, HeaderValue};
use reqwest::{Client, Method, StatusCode, Url, redirect};
use rustls::pki_types::ServerName;
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

use crate::dial::{SocketPath, resolve_name};
use crate::tls::{failure, load_config, sni};

const MAX_BODY: usize = 16 * 1024 * 1024;

/// One request.
#[derive(Clone)]
pub struct Call<'a> {
    pub address: &'a Address,
    pub tls: Option<&'a Tls>,
    pub method: Method,
    /// The segments of the path. Each is escaped, so that an ID stays one segment.
    pub path: Vec<&'a str>,
    pub query: Vec<(&'a str, &'a str)>,
    pub token: Option<&'a Token>,
    /// The credentials, as `user` or `user:password`.
    pub basic_auth: Option<&'a SecretString>,
    pub body: Option<&'a Value>,
    pub timeout: Duration,
    pub max_body: usize,
}

/// The whole answer to a [`Call`].
pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl<'a> Call<'a> {
    pub fn get(address: &'a Address, path: &[&'a str], timeout: Duration) -> Self {
        Self {
            address,
            tls: None,
            method: Method::GET,
            path: path.to_vec(),
            query: Vec::new(),
            token: None,
            basic_auth: None,
            body: None,
            timeout,
            max_body: MAX_BODY,
        }
    }

    pub async fn send(&self) -> Result<Reply> {
        let mut response = self.open().await?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| self.failed(&error))? {
            if body.len() + chunk.len() > self.max_body {
                let limit = self.max_body / 1024;
                bail!("{}: the answer is larger than {limit} KiB", self.address);
            }
            body.extend_from_slice(&chunk);
        }
        let headers = std::mem::take(response.headers_mut());
        Ok(Reply { status: response.status(), headers, body })
    }

    /// Sends the request, and leaves the body to be read.
    pub async fn open(&self) -> Result<reqwest::Response> {
        let (client, _socket) = self.client().await?;
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let authority = match self.address {
            Address::Tcp { .. } => self.address.to_string(),
            Address::Unix(_) => "localhost".into(),
        };
        // reqwest sends the URL's host as SNI, so the URL has that name, and `Resolver` the true host.
        let url = match (self.tls.map(sni), self.address) {
            (Some(ServerName::DnsName(name)), Address::Tcp { port, .. }) => {
                format!("https://{}:{port}", name.as_ref())
            }
            (Some(ServerName::DnsName(name)), Address::Unix(_)) => {
                format!("https://{}", name.as_ref())
            }
            _ => format!("{scheme}://{authority}"),
        };
        let url = Url::parse(&url);
        let mut url = url.map_err(|error| self.failed(&error))?;
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.clear().extend(&self.path);
        }
        let mut request = client
            .request(self.method.clone(), url)
            .timeout(self.timeout)
            .query(&self.query)
            .header(HOST, authority);
        if let Some(token) = self.token {
            request = request.header(token::HEADER, token_header(token));
        }
        if let Some(auth) = self.basic_auth.map(ExposeSecret::expose_secret) {
            let (user, password) = auth.split_once(':').unwrap_or((auth, ""));
            request = request.basic_auth(user, Some(password));
        }
        if let Some(body) = self.body {
            request = request.json(body);
        }
        request.send().await.map_err(|error| self.failed(&error))
    }

    /// The client, and the socket's path that it needs. Only a client with TLS has files to read again.
    async fn client(&self) -> Result<(Client, Option<SocketPath>)> {
        static PLAIN: OnceLock<Client> = OnceLock::new();
        let is_plain = self.tls.is_none() && matches!(self.address, Address::Tcp { .. });
        if let Some(client) = PLAIN.get().filter(|_| is_plain) {
            return Ok((client.clone(), None));
        }
        // A proxy or a redirect would carry the token somewhere else. No connection is kept, since
        // Consul takes only 200 from one address (Consul 1.8.7, `agent/config/default.go`).
        let builder = Client::builder()
            .no_proxy()
            .dns_resolver(Resolver(self.tls.map(|_| self.address.host().into())))
            .redirect(redirect::Policy::none())
            .pool_max_idle_per_host(0)
            .connect_timeout(CONNECT_TIMEOUT);
        let builder = match self.tls {
            Some(tls) => builder.tls_backend_preconfigured(load_config(tls).await?),
            None => builder.tls_certs_only([]),
        };
        let (builder, socket) = match self.address {
            Address::Tcp { .. } => (builder, None),
            Address::Unix(path) => {
                let socket = SocketPath::new(path).map_err(|error| self.failed(&error))?;
                (builder.unix_socket(socket.path.clone()), Some(socket))
            }
        };
        let client = builder.build().map_err(|error| self.failed(&error))?;
        if is_plain {
            PLAIN.get_or_init(|| client.clone());
        }
        Ok((client, socket))
    }

    fn failed(&self, error: &(dyn std::error::Error + 'static)) -> anyhow::Error {
        let cause = self.tls.map_or_else(|| root_cause(error), |tls| failure::describe(error, tls));
        anyhow!("{}: {cause}", self.address)
    }
}

/// Looks up its own host if it has one, whatever name it is asked for. The resolver that comes with reqwest would
/// start a thread for each lookup, without a bound.
struct Resolver(Option<String>);

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let host = self.0.clone().unwrap_or_else(|| name.as_str().into());
        Box::pin(async move { Ok(Box::new(resolve_name(host, 0).await?.into_iter()) as Addrs) })
    }
}

pub fn token_header(token: &Token) -> HeaderValue {
    let mut value = HeaderValue::from_str(token.expose()).expect("a token is visible ASCII");
    value.set_sensitive(true);
    value
}
