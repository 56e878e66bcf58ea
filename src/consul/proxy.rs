//! Finds a proxy's registration, follows its changes, and turns it into a bootstrap.

use std::net::SocketAddr;
use std::time::Duration;

use reqwest::{Method, StatusCode};
use serde_json::Value;

use super::{Consul, Error, Request, TIMEOUT};
use crate::model::address::Address;
use crate::model::bootstrap::build::build;
use crate::model::text::one_line;
use crate::model::token::Token;
use crate::supervisor::protocol::{BootstrapError, LoadedBootstrap, Version};
use crate::xds::StreamError;

/// Consul cuts a longer wait down to this.
pub const MAX_WAIT: Duration = Duration::from_secs(600);

#[derive(Debug, Clone)]
pub enum Wanted {
    SidecarFor(String),
    ProxyId(String),
}

/// What a bootstrap is built from.
#[derive(Debug, Clone)]
pub struct BuildParams {
    pub wanted: Wanted,
    pub admin: SocketAddr,
    pub grpc: Address,
    /// How long one blocking query waits.
    pub wait: Duration,
}

impl From<Error> for BootstrapError {
    fn from(error: Error) -> Self {
        let ending = StreamError::from_words(error.to_string());
        if error.is(StatusCode::FORBIDDEN) && ending.is_auth_failure() {
            Self::Refused(ending)
        } else {
            Self::Passing(ending.words)
        }
    }
}

impl Consul {
    /// The proxy's bootstrap: at once, or when it has changed from `after` or the wait is over.
    pub async fn bootstrap(
        &self,
        recipe: &BuildParams,
        token: Option<&Token>,
        after: Option<Version>,
    ) -> Result<LoadedBootstrap, BootstrapError> {
        let (id, hash) = match (after, &recipe.wanted) {
            (Some(Version { id, hash }), _) => (id, hash),
            (None, Wanted::ProxyId(id)) => (id.clone(), String::new()),
            (None, Wanted::SidecarFor(name)) => {
                (self.sidecar_of(name, token).await?, String::new())
            }
        };
        let wait = format!("{}ms", recipe.wait.as_millis());
        let path = ["agent", "service", &id];
        let request = Request {
            query: &[("hash", &hash), ("wait", &wait)],
            // Consul adds up to a sixteenth to the wait.
            timeout: TIMEOUT + if hash.is_empty() { Duration::ZERO } else { recipe.wait * 17 / 16 },
            ..Request::new(Method::GET, &path, token)
        };
        let reply = match self.send(request).await {
            Err(error) if error.is(StatusCode::NOT_FOUND) => return Err(unregistered(&id)),
            reply => reply?,
        };
        if reply.json["Kind"].as_str().is_none_or(str::is_empty) {
            let id = one_line(&id);
            return Err(BootstrapError::Invalid(format!(
                "{id} is not a proxy; try --sidecar-for {id}"
            )));
        }
        let bootstrap =
            build(&reply.json, recipe.admin, &recipe.grpc).map_err(BootstrapError::Invalid)?;
        let version = reply.content_hash.map(|hash| Version { id, hash });
        Ok(LoadedBootstrap { version, ..(bootstrap, None).into() })
    }

    /// Matches the service's ID as Consul does, or else its name.
    async fn sidecar_of(
        &self,
        name: &str,
        token: Option<&Token>,
    ) -> Result<String, BootstrapError> {
        let services = self.get(&["agent", "services"], token).await?;
        for key in ["DestinationServiceID", "DestinationServiceName"] {
            let fronts = |service: &Value| {
                service["Proxy"][key].as_str().is_some_and(|it| it.eq_ignore_ascii_case(name))
            };
            let all = services.as_object().into_iter().flatten();
            let ids: Vec<&str> =
                all.filter(|(_, it)| fronts(it)).map(|(id, _)| id.as_str()).collect();
            match ids[..] {
                [] => {}
                [id] => return Ok(id.to_owned()),
                _ => {
                    let words = format!("{name} has several sidecars ({})", ids.join(", "));
                    return Err(BootstrapError::Invalid(
                        one_line(&words) + "; choose with --proxy-id",
                    ));
                }
            }
        }
        Err(unregistered(&format!("a sidecar for {name}")))
    }
}

fn unregistered(what: &str) -> BootstrapError {
    let what = one_line(what);
    BootstrapError::Passing(format!(
        "{what} is not registered with the agent, or the token cannot read it"
    ))
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn the_longest_wait_that_consul_allows_is_not_cut_short() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let here = listener.local_addr().unwrap();
        let consul = Consul {
            address: here.into(),
            tls: None,
            basic_auth: None,
            namespace: None,
            partition: None,
        };
        let wanted = Wanted::ProxyId("a/b".into());
        let recipe = BuildParams { wanted, admin: here, grpc: here.into(), wait: MAX_WAIT };
        let after = Version { id: "a/b".into(), hash: "1".into() };
        let query = tokio::spawn(async move { consul.bootstrap(&recipe, None, Some(after)).await });

        let (mut socket, _) = listener.accept().await.unwrap();
        let mut request = [0; 512];
        let length = socket.read(&mut request).await.unwrap();
        assert!(
            request[..length].starts_with(b"GET /v1/agent/service/a%2Fb?hash=1&wait=600000ms ")
        );
        tokio::time::pause();
        tokio::time::sleep(Duration::from_millis(637_500)).await;
        tokio::time::resume();
        let body = r#"{"ID":"a/b","Kind":"connect-proxy"}"#;
        let reply = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        socket.write_all(reply.as_bytes()).await.unwrap();
        assert_eq!(query.await.unwrap().unwrap().bootstrap.proxy.id, "a/b");
    }
}
