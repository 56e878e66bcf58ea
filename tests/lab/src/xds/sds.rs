//! An SDS server of the kind that a user runs beside Consul, with one certificate.

use std::net::SocketAddr;
use std::pin::Pin;

use envoy_types::pb::envoy::extensions::transport_sockets::tls::v3 as tls;
use envoy_types::pb::envoy::service::discovery::v3::{
    DeltaDiscoveryRequest, DeltaDiscoveryResponse, DiscoveryRequest, DiscoveryResponse,
};
use envoy_types::pb::envoy::service::secret::v3::secret_discovery_service_server::{
    SecretDiscoveryService, SecretDiscoveryServiceServer,
};
use envoy_types::pb::google::protobuf::Any;
use prost::Message;
use tokio_stream::{Stream, StreamExt};
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

use super::Xds;
use super::resources::{EXTENSIONS, certificate};
use crate::pki::Pair;

struct Sds(DiscoveryResponse);

type Replies<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

/// Serves `pair` as the secret `certificate`, for as long as `xds` lives.
pub fn serve(xds: &Xds, at: SocketAddr, pair: &Pair) {
    let kind = Some(tls::secret::Type::TlsCertificate(certificate(pair)));
    let value = tls::Secret { name: "certificate".into(), r#type: kind }.encode_to_vec();
    let type_url = format!("{EXTENSIONS}.transport_sockets.tls.v3.Secret");
    let resources = vec![Any { type_url: type_url.clone(), value }];
    let service = SecretDiscoveryServiceServer::new(Sds(DiscoveryResponse {
        version_info: "1".into(),
        resources,
        type_url,
        ..Default::default()
    }));
    let incoming = xds.runtime.block_on(async { TcpIncoming::bind(at).unwrap() });
    xds.runtime.spawn(tonic::transport::Server::builder().serve_with_incoming(service, incoming));
}

#[tonic::async_trait]
impl SecretDiscoveryService for Sds {
    type DeltaSecretsStream = Replies<DeltaDiscoveryResponse>;
    type StreamSecretsStream = Replies<DiscoveryResponse>;

    async fn stream_secrets(
        &self,
        requests: Request<Streaming<DiscoveryRequest>>,
    ) -> Result<Response<Self::StreamSecretsStream>, Status> {
        let mut response = Some(self.0.clone());
        let replies = requests.into_inner().filter_map(move |_| response.take().map(Ok));
        Ok(Response::new(Box::pin(replies)))
    }

    async fn delta_secrets(
        &self,
        _: Request<Streaming<DeltaDiscoveryRequest>>,
    ) -> Result<Response<Self::DeltaSecretsStream>, Status> {
        Err(Status::unimplemented("only streams"))
    }

    async fn fetch_secrets(
        &self,
        _: Request<DiscoveryRequest>,
    ) -> Result<Response<DiscoveryResponse>, Status> {
        Err(Status::unimplemented("only streams"))
    }
}
