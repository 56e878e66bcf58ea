use tokio::time::timeout;

use super::stream::send;
use super::*;
use crate::xds::codec::Request;

/// No real Envoy sends enough to show this, so the test takes its place.
#[tokio::test]
async fn a_consul_that_does_not_read_holds_envoy_back() {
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
    let relay = Relay::start(Events(events), Duration::from_secs(10)).unwrap();
    relay.invite(Pid::this(), EnvoyId(1));
    let socket = UnixStream::connect(relay.socket.replace('@', "\0")).await.unwrap();
    let (mut envoy, connection) = h2::client::handshake(socket).await.unwrap();
    tokio::spawn(connection);
    let post = |path| hyper::Request::post(format!("http://relay{path}")).body(()).unwrap();

    let (other, _) =
        envoy.send_request(post("/hashicorp.consul.acl.ACLService/Login"), true).unwrap();
    assert_eq!(other.await.unwrap().headers()["grpc-status"], "12");

    let (_response, mut stream) = envoy.send_request(post(METHOD), false).unwrap();
    while !matches!(heard.recv().await, Some(Event::Stream(..))) {}
    relay.admit(StreamId(0), None, vec![target]);
    let (request, _respond) = requests.recv().await.unwrap();
    let message = Request { node: vec![7; 8 << 20], ..Request::default() }.frame();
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
