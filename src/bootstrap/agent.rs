//! Follows the proxy's registration at the agent, from which a bootstrap is built.

use std::collections::BTreeMap;
use std::time::Duration;

use keeper_core::bootstrap::{BootstrapError, QueryCursor};
use keeper_core::policy::CONSUL_TIMEOUT;
use keeper_core::proxy::ProxySelector;
use keeper_core::text::one_line;
use keeper_core::token::Token;
use keeper_host::consul::client::Consul;
use serde::Deserialize;

use super::build::RegisteredProxy;

/// A service of the agent, in outline.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct ServiceOutline {
    proxy: Option<Destination>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Destination {
    #[serde(rename = "DestinationServiceID")]
    id: String,
    #[serde(rename = "DestinationServiceName")]
    name: String,
}

/// A proxy's registration: at once, or when it has changed from `after` or `wait` is over.
pub async fn proxy(
    consul: &Consul,
    selector: &ProxySelector,
    token: Option<&Token>,
    after: Option<QueryCursor>,
    wait: Duration,
) -> Result<(RegisteredProxy, Option<QueryCursor>), BootstrapError> {
    let (id, hash) = match (after, selector) {
        (Some(QueryCursor { id, hash }), _) => (id, hash),
        (None, ProxySelector::ProxyId(id)) => (id.clone(), String::new()),
        (None, ProxySelector::SidecarFor(name)) => {
            (sidecar_of(consul, name, token).await?, String::new())
        }
    };
    let wait_text = format!("{}ms", wait.as_millis());
    let mut call = consul.call(&["agent", "service", &id], token);
    call.query.extend([("hash", hash.as_str()), ("wait", &wait_text)]);
    if !hash.is_empty() {
        // Consul adds up to a sixteenth to the wait (Consul 1.8.7, `LocalBlockingQuery` in
        // `agent/agent.go`).
        call.timeout = CONSUL_TIMEOUT + wait * 17 / 16;
    }
    let reply = match consul.send(call, token).await {
        Err(error) if error.has_status(404) => return Err(unregistered(&id)),
        reply => reply?,
    };
    let registered: RegisteredProxy = consul.parse(&reply)?;
    if registered.kind.is_empty() {
        let id = one_line(&id);
        return Err(BootstrapError::Invalid(format!(
            "{id} is not a proxy; try --sidecar-for {id}"
        )));
    }
    let hash = reply.headers.get("x-consul-contenthash").and_then(|hash| hash.to_str().ok());
    Ok((registered, hash.map(|hash| QueryCursor { id, hash: hash.to_owned() })))
}

/// Finds the sidecar of a service by that service's ID, as Consul does (Consul 1.8.7,
/// `command/connect/proxy/proxy.go`), or else by its name.
async fn sidecar_of(
    consul: &Consul,
    name: &str,
    token: Option<&Token>,
) -> Result<String, BootstrapError> {
    let services: BTreeMap<String, ServiceOutline> =
        consul.get(&["agent", "services"], &[], token).await?;
    let keys: [fn(&Destination) -> &str; 2] = [|to| &to.id, |to| &to.name];
    for key in keys {
        let matching = services.iter().filter(|(_, service)| {
            service.proxy.as_ref().is_some_and(|to| key(to).eq_ignore_ascii_case(name))
        });
        let ids: Vec<&str> = matching.map(|(id, _)| id.as_str()).collect();
        match ids[..] {
            [] => {}
            [id] => return Ok(id.to_owned()),
            // During a deployment, the old sidecar and the new one overlap.
            _ => {
                let message =
                    one_line(&format!("{name} has several sidecars ({})", ids.join(", ")));
                return Err(BootstrapError::Transient(message + "; choose with --proxy-id"));
            }
        }
    }
    Err(unregistered(&format!("a sidecar for {name}")))
}

fn unregistered(what: &str) -> BootstrapError {
    let what = one_line(what);
    BootstrapError::Transient(format!(
        "{what} is not registered with the agent, or the token cannot read it"
    ))
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;
    use keeper_core::tls::Target;
    use keeper_host::consul::client::HttpConfig;

    #[tokio::test]
    async fn the_longest_wait_that_consul_allows_is_not_cut_short() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let here = listener.local_addr().unwrap();
        let target = Target { address: here.into(), tls: None };
        let consul =
            Consul::new(HttpConfig { target, basic_auth: None, namespace: None, partition: None });
        let after = Some(QueryCursor { id: "a/b".into(), hash: "1".into() });
        let query = tokio::spawn(async move {
            let selector = ProxySelector::ProxyId("a/b".into());
            proxy(&consul, &selector, None, after, Duration::from_secs(600)).await
        });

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
        assert_eq!(query.await.unwrap().unwrap().0.id, "a/b");
    }
}
