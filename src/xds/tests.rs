use std::time::Duration;

use keeper_core::ids::{EnvoyId, StreamId};
use keeper_core::tls::Target;
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::task::LocalSet;
use tokio::time::timeout;

use super::codec::{frame, send};
use super::proto::{ADS_METHOD, DeltaRequest};
use super::relay::{self, Relay, RelayEvent};
use super::stream::ResponseSource;

/// No real Envoy sends enough to fill the relay, so the test plays Envoy's part.
#[tokio::test]
async fn a_consul_that_does_not_read_holds_envoy_back() {
    LocalSet::new().run_until(send_to_a_consul_that_does_not_read()).await;
}

async fn send_to_a_consul_that_does_not_read() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let target = Target { address: listener.local_addr().unwrap().into(), tls: None };
    let (accepted, mut requests) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        let mut consul = h2::server::handshake(listener.accept().await.unwrap().0).await.unwrap();
        while let Some(Ok(request)) = consul.accept().await {
            accepted.send(request).unwrap();
        }
    });
    let (events, mut heard) = mpsc::unbounded_channel();
    let (listener, socket) = relay::bind().unwrap();
    let report = move |_, event| events.send(event).unwrap();
    let relay = Relay::start(listener, Duration::from_secs(10), report).unwrap();
    relay.allow(std::process::id(), EnvoyId(1), Default::default());
    let socket = UnixStream::connect(socket.replace('@', "\0")).await.unwrap();
    let (mut envoy, connection) = h2::client::handshake(socket).await.unwrap();
    tokio::spawn(connection);
    let post = |path| hyper::Request::post(format!("http://relay{path}")).body(()).unwrap();

    let (other, _) =
        envoy.send_request(post("/hashicorp.consul.acl.ACLService/Login"), true).unwrap();
    assert_eq!(other.await.unwrap().headers()["grpc-status"], "12");

    let (_response, mut stream) = envoy.send_request(post(ADS_METHOD), false).unwrap();
    while !matches!(heard.recv().await, Some(RelayEvent::Stream(..))) {}
    relay.connect(StreamId(0), ResponseSource::Consul { token: None, targets: vec![target] });
    let (request, _respond) = requests.recv().await.unwrap();
    assert_eq!(request.uri().host(), Some("relay"), "Consul gets Envoy's authority");
    let message = frame(&DeltaRequest { node: vec![7; 24 << 20].into(), ..Default::default() });
    let mut sending = std::pin::pin!(send(&mut stream, message.clone()));
    assert!(timeout(Duration::from_secs(1), &mut sending).await.is_err(), "the relay took it all");

    let (mut body, mut received) = (request.into_body(), Vec::new());
    let reading = async {
        while received.len() < message.len() {
            let chunk = body.data().await.unwrap().unwrap();
            body.flow_control().release_capacity(chunk.len()).unwrap();
            received.extend(chunk);
        }
    };
    tokio::join!(sending, reading);
    assert!(received == message);
}
