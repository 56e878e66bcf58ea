//! One HTTP exchange on a connection of its own, so that names and sockets are looked up afresh.

use std::time::Duration;

use reqwest::header::HeaderMap;
use reqwest::{Client, Method, RequestBuilder, StatusCode, Url, redirect};
use rustls::ClientConfig;

use crate::model::address::{Address, SocketPath};
use crate::model::text::root_cause;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_BODY: usize = 16 * 1024 * 1024;

pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

pub struct Call<'a> {
    pub address: &'a Address,
    pub tls: Option<ClientConfig>,
    pub method: Method,
    /// Each segment is escaped, so that an ID stays one segment.
    pub path: &'a [&'a str],
    pub timeout: Duration,
}

impl<'a> Call<'a> {
    pub fn get(address: &'a Address, path: &'a [&'a str], timeout: Duration) -> Self {
        Self { address, tls: None, method: Method::GET, path, timeout }
    }

    pub async fn send(self) -> Result<Reply, String> {
        self.send_with(|request| request).await
    }

    /// Sends the request once `finish` has added its query, headers and body.
    pub async fn send_with(
        self,
        finish: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Reply, String> {
        let failed =
            |error: &dyn std::error::Error| format!("{}: {}", self.address, root_cause(error));
        // A proxy or a redirect would carry the token somewhere else.
        let client = Client::builder()
            .no_proxy()
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(self.timeout);
        let (client, scheme) = match self.tls {
            Some(tls) => (client.tls_backend_preconfigured(tls), "https"),
            None => (client.tls_certs_only([]), "http"),
        };
        let (client, authority, _socket) = match self.address {
            Address::Tcp { .. } => (client, self.address.to_string(), None),
            Address::Unix(path) => {
                let socket = SocketPath::new(path).map_err(|error| failed(&error))?;
                (client.unix_socket(socket.path.clone()), "localhost".into(), Some(socket))
            }
        };
        let mut url =
            Url::parse(&format!("{scheme}://{authority}")).map_err(|error| failed(&error))?;
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.clear().extend(self.path);
        }
        let request = client.build().map_err(|error| failed(&error))?.request(self.method, url);
        let mut response = finish(request).send().await.map_err(|error| failed(&error))?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| failed(&error))? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_BODY {
                return Err(format!("{}: the answer is larger than 16 MiB", self.address));
            }
        }
        Ok(Reply {
            status: response.status(),
            headers: std::mem::take(response.headers_mut()),
            body,
        })
    }
}
