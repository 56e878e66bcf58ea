//! Feeds a stream from real Consul's own xDS, which is v2, by translating its resources to v3.
//!
//! The two versions share their field numbers, so only what v3 dropped needs a hand.

use std::net::SocketAddr;

use envoy_types::pb::envoy::config::cluster::v3::Cluster;
use envoy_types::pb::envoy::config::core::v3 as core;
use envoy_types::pb::envoy::config::listener::v3::{Listener, filter, listener_filter};
use envoy_types::pb::envoy::service::discovery::v3::{DiscoveryRequest, DiscoveryResponse};
use envoy_types::pb::google::protobuf::{Any, Struct, Value as Field, value::Kind};
use prost::Message;
use serde_json::json;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Status, Streaming};

use super::delta::{CLUSTER, ENDPOINTS, LISTENER, ROUTES, Snapshot, kind};
use super::resources::{EXTENSIONS, tls_socket};
use super::typed_struct::{field, wrap};

const METHOD: &str =
    "/envoy.service.discovery.v2.AggregatedDiscoveryService/StreamAggregatedResources";
const TYPES: [&str; 4] = [CLUSTER, ENDPOINTS, LISTENER, ROUTES];

/// One v2 stream to Consul, with the token and the node of one v3 stream.
pub struct Bridge {
    requests: mpsc::UnboundedSender<DiscoveryRequest>,
    responses: Streaming<DiscoveryResponse>,
    /// Consul 1.8 ends a gateway's stream that asks for routes, so they wait for a listener's word.
    has_asked_for_routes: bool,
    pub snapshot: Snapshot,
}

impl Bridge {
    pub async fn open(consul: SocketAddr, token: &str, node: &str) -> Result<Self, Status> {
        let away = |error: tonic::transport::Error| Status::unavailable(error.to_string());
        let endpoint = tonic::transport::Endpoint::new(format!("http://{consul}")).map_err(away)?;
        let mut grpc = tonic::client::Grpc::new(endpoint.connect().await.map_err(away)?);
        let (requests, outgoing) = mpsc::unbounded_channel();
        for type_url in [CLUSTER, ENDPOINTS, LISTENER] {
            let node = Some(core::Node { id: node.into(), ..Default::default() });
            requests.send(DiscoveryRequest { node, ..first_request(type_url) }).unwrap();
        }
        let mut request = tonic::Request::new(UnboundedReceiverStream::new(outgoing));
        request.metadata_mut().insert("x-consul-token", token.parse().unwrap());
        grpc.ready().await.map_err(away)?;
        let codec = tonic_prost::ProstCodec::default();
        let responses = grpc.streaming(request, METHOD.parse().unwrap(), codec).await?.into_inner();
        Ok(Self { requests, responses, has_asked_for_routes: false, snapshot: Snapshot::default() })
    }

    /// Passes on a request of a type that Consul does not know, which makes it check the token.
    pub fn pass_on(&self, type_url: String) {
        let _ = self.requests.send(DiscoveryRequest { type_url, ..Default::default() });
    }

    /// Takes Consul's next response into the snapshot, or gives the status that ended the stream.
    pub async fn receive(&mut self) -> Result<(), Status> {
        let response = self.responses.message().await?;
        let response = response.ok_or_else(|| Status::unavailable("Consul closed the stream"))?;
        let type_url =
            TYPES.into_iter().find(|known| kind(known) == kind(&response.type_url)).unwrap();
        let uses_rds =
            |listener: &Any| String::from_utf8_lossy(&listener.value).contains("route_config_name");
        if !self.has_asked_for_routes && response.resources.iter().any(uses_rds) {
            self.has_asked_for_routes = self.requests.send(first_request(ROUTES)).is_ok();
        }
        let translated = response.resources.into_iter().map(|Any { value, .. }| {
            let name = Named::decode(&value[..]).unwrap().name;
            match type_url {
                CLUSTER => (name, cluster(&value)),
                LISTENER => (name, listener(&value)),
                _ => (name, value),
            }
        });
        self.snapshot.set(type_url, translated);
        let _ = self.requests.send(DiscoveryRequest {
            type_url: response.type_url,
            version_info: response.version_info,
            response_nonce: response.nonce,
            ..Default::default()
        });
        Ok(())
    }
}

fn first_request(type_url: &str) -> DiscoveryRequest {
    let type_url = format!("type.googleapis.com/envoy.api.v2.{}", kind(type_url));
    DiscoveryRequest { type_url, ..Default::default() }
}

#[derive(Message)]
struct Named {
    #[prost(string, tag = "1")]
    name: String,
}

#[derive(Message)]
struct OldCluster {
    #[prost(bytes, optional, tag = "11")]
    tls_context: Option<Vec<u8>>,
}

#[derive(Message)]
struct OldListener {
    #[prost(message, repeated, tag = "3")]
    filter_chains: Vec<OldFilterChain>,
}

#[derive(Message)]
struct OldFilterChain {
    #[prost(bytes, optional, tag = "2")]
    tls_context: Option<Vec<u8>>,
    #[prost(message, repeated, tag = "3")]
    filters: Vec<OldFilter>,
}

#[derive(Message)]
struct OldFilter {
    #[prost(message, optional, tag = "2")]
    config: Option<Struct>,
}

fn cluster(bytes: &[u8]) -> Vec<u8> {
    let mut cluster = Cluster::decode(bytes).unwrap();
    let context = OldCluster::decode(bytes).unwrap().tls_context;
    cluster.transport_socket = context.map(|context| tls_socket("Upstream", context));
    if let Some(source) =
        cluster.eds_cluster_config.as_mut().and_then(|eds| eds.eds_config.as_mut())
    {
        source.resource_api_version = core::ApiVersion::V3.into();
    }
    cluster.encode_to_vec()
}

fn listener(bytes: &[u8]) -> Vec<u8> {
    let mut listener = Listener::decode(bytes).unwrap();
    let old = OldListener::decode(bytes).unwrap();
    for (chain, old) in listener.filter_chains.iter_mut().zip(old.filter_chains) {
        chain.transport_socket = old.tls_context.map(|context| tls_socket("Downstream", context));
        for (filter, old) in chain.filters.iter_mut().zip(old.filters) {
            filter.config_type = typed_config(&filter.name, old.config.unwrap_or_default());
        }
        chain.filters.retain(|filter| filter.config_type.is_some());
    }
    for filter in &mut listener.listener_filters {
        assert!(filter.name.ends_with("tls_inspector"), "{}", filter.name);
        let type_url = format!("{EXTENSIONS}.filters.listener.tls_inspector.v3.TlsInspector");
        let config = Any { type_url, value: Vec::new() };
        filter.config_type = Some(listener_filter::ConfigType::TypedConfig(config));
    }
    listener.set_traffic_direction(match listener.name.starts_with("public_listener") {
        true => core::TrafficDirection::Inbound,
        false => core::TrafficDirection::Outbound,
    });
    listener.encode_to_vec()
}

/// Returns `None` for `ext_authz`, which speaks v2, so intentions are not enforced.
fn typed_config(name: &str, mut config: Struct) -> Option<filter::ConfigType> {
    let type_name = match name {
        "envoy.tcp_proxy" => "tcp_proxy.v3.TcpProxy",
        "envoy.filters.network.sni_cluster" => "sni_cluster.v3.SniCluster",
        "envoy.http_connection_manager" => {
            let router = format!("{EXTENSIONS}.filters.http.router.v3.Router");
            let filters = json!([{"name": "router", "typed_config": {"@type": router}}]);
            config.fields.insert("http_filters".into(), field(filters));
            config.fields.remove("tracing");
            if let Some(Field { kind: Some(Kind::StructValue(rds)) }) = config.fields.get_mut("rds")
            {
                let source = json!({"ads": {}, "resource_api_version": "V3"});
                rds.fields.insert("config_source".into(), field(source));
            }
            "http_connection_manager.v3.HttpConnectionManager"
        }
        _ => return None,
    };
    let type_url = format!("{EXTENSIONS}.filters.network.{type_name}");
    Some(filter::ConfigType::TypedConfig(wrap(&type_url, &config)))
}
