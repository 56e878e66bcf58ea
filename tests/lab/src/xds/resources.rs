//! Builds single messages of Envoy's API.

use std::net::SocketAddr;

use envoy_types::pb::envoy::config::cluster::v3 as cluster;
use envoy_types::pb::envoy::config::core::v3 as core;
use envoy_types::pb::envoy::config::core::v3::data_source::Specifier::InlineString;
use envoy_types::pb::envoy::config::endpoint::v3 as endpoint;
use envoy_types::pb::envoy::config::listener::v3 as listener;
use envoy_types::pb::envoy::config::rbac::v3::{Rbac, rbac};
use envoy_types::pb::envoy::extensions::filters::network::connection_limit::v3::ConnectionLimit;
use envoy_types::pb::envoy::extensions::filters::network::rbac::v3::Rbac as RbacFilter;
use envoy_types::pb::envoy::extensions::filters::network::tcp_proxy::v3 as tcp;
use envoy_types::pb::envoy::extensions::transport_sockets::tls::v3 as tls;
use envoy_types::pb::google::protobuf::{Any, UInt64Value};
use prost::Message;

use crate::pki::{Leaf, Pair};

pub const EXTENSIONS: &str = "type.googleapis.com/envoy.extensions";

pub fn any(name: &str, message: &impl Message) -> Any {
    Any { type_url: format!("{EXTENSIONS}.filters.{name}"), value: message.encode_to_vec() }
}

/// `side` is `Upstream` or `Downstream`.
pub fn tls_socket(side: &str, context: Vec<u8>) -> core::TransportSocket {
    let type_url = format!("{EXTENSIONS}.transport_sockets.tls.v3.{side}TlsContext");
    let config = core::transport_socket::ConfigType::TypedConfig(Any { type_url, value: context });
    core::TransportSocket { name: "tls".into(), config_type: Some(config) }
}

fn data(specifier: core::data_source::Specifier) -> Option<core::DataSource> {
    Some(core::DataSource { specifier: Some(specifier), ..Default::default() })
}

pub fn upstream_tls(
    ca: core::data_source::Specifier,
    tls_certificates: Vec<tls::TlsCertificate>,
) -> core::TransportSocket {
    use tls::common_tls_context::ValidationContextType::ValidationContext;
    let checks = tls::CertificateValidationContext { trusted_ca: data(ca), ..Default::default() };
    let common_tls_context = Some(tls::CommonTlsContext {
        tls_certificates,
        validation_context_type: Some(ValidationContext(checks)),
        ..Default::default()
    });
    let context = tls::UpstreamTlsContext { common_tls_context, ..Default::default() };
    tls_socket("Upstream", context.encode_to_vec())
}

pub fn certificate(pair: &Pair) -> tls::TlsCertificate {
    tls::TlsCertificate {
        certificate_chain: data(InlineString(pair.certificate.clone())),
        private_key: data(InlineString(pair.key.clone())),
        ..Default::default()
    }
}

pub fn mutual_tls(leaf: &Leaf) -> core::TransportSocket {
    upstream_tls(InlineString(leaf.root.clone()), vec![certificate(&leaf.pair)])
}

pub fn socket(address: SocketAddr) -> core::Address {
    host_and_port(address.ip().to_string(), address.port())
}

fn host_and_port(address: String, port: u16) -> core::Address {
    let port_specifier = Some(core::socket_address::PortSpecifier::PortValue(port.into()));
    let socket = core::SocketAddress { address, port_specifier, ..Default::default() };
    core::Address { address: Some(core::address::Address::SocketAddress(socket)) }
}

pub fn from_ads() -> Option<core::ConfigSource> {
    Some(core::ConfigSource {
        config_source_specifier: Some(core::config_source::ConfigSourceSpecifier::Ads(
            Default::default(),
        )),
        resource_api_version: core::ApiVersion::V3.into(),
        ..Default::default()
    })
}

pub fn eds_cluster(
    name: &str,
    transport_socket: Option<core::TransportSocket>,
) -> cluster::Cluster {
    use cluster::cluster::{ClusterDiscoveryType, DiscoveryType, EdsClusterConfig};
    cluster::Cluster {
        name: name.into(),
        transport_socket,
        cluster_discovery_type: Some(ClusterDiscoveryType::Type(DiscoveryType::Eds.into())),
        eds_cluster_config: Some(EdsClusterConfig { eds_config: from_ads(), ..Default::default() }),
        ..Default::default()
    }
}

pub fn endpoints(cluster: &str, app: SocketAddr) -> Vec<u8> {
    assignment(cluster, [(app.ip().to_string(), app.port())]).encode_to_vec()
}

pub fn assignment(
    cluster: &str,
    hosts: impl IntoIterator<Item = (String, u16)>,
) -> endpoint::ClusterLoadAssignment {
    let lb_endpoints = hosts.into_iter().map(|(host, port)| {
        let host =
            endpoint::Endpoint { address: Some(host_and_port(host, port)), ..Default::default() };
        let host_identifier = Some(endpoint::lb_endpoint::HostIdentifier::Endpoint(host));
        endpoint::LbEndpoint { host_identifier, ..Default::default() }
    });
    let lb_endpoints = lb_endpoints.collect();
    endpoint::ClusterLoadAssignment {
        cluster_name: cluster.into(),
        endpoints: vec![endpoint::LocalityLbEndpoints { lb_endpoints, ..Default::default() }],
        ..Default::default()
    }
}

pub fn listener(name: String, address: core::Address, filter: Any) -> listener::Listener {
    let config_type = Some(listener::filter::ConfigType::TypedConfig(filter));
    let filters = vec![listener::Filter { name: "filter".into(), config_type }];
    listener::Listener {
        name,
        address: Some(address),
        filter_chains: vec![listener::FilterChain { filters, ..Default::default() }],
        ..Default::default()
    }
}

/// The filter in which Consul puts intentions. Its rules list the exceptions, and there are none.
pub fn intentions(denies: bool) -> listener::Filter {
    let action = if denies { rbac::Action::Allow } else { rbac::Action::Deny };
    let rules = Some(Rbac { action: action.into(), ..Default::default() });
    let filter = RbacFilter { rules, stat_prefix: "connect_authz".into(), ..Default::default() };
    let config = listener::filter::ConfigType::TypedConfig(any("network.rbac.v3.RBAC", &filter));
    listener::Filter { name: "envoy.filters.network.rbac".into(), config_type: Some(config) }
}

/// The filter that Consul adds for `max_inbound_connections`.
pub fn connection_limit(most: u64) -> listener::Filter {
    let max_connections = Some(UInt64Value { value: most });
    let limit = ConnectionLimit {
        stat_prefix: "inbound_connection_limit".into(),
        max_connections,
        ..Default::default()
    };
    let config = listener::filter::ConfigType::TypedConfig(any(
        "network.connection_limit.v3.ConnectionLimit",
        &limit,
    ));
    listener::Filter {
        name: "envoy.filters.network.connection_limit".into(),
        config_type: Some(config),
    }
}

pub fn tcp_proxy(stat_prefix: &str, cluster: &str) -> Any {
    let cluster_specifier = Some(tcp::tcp_proxy::ClusterSpecifier::Cluster(cluster.into()));
    let proxy =
        tcp::TcpProxy { stat_prefix: stat_prefix.into(), cluster_specifier, ..Default::default() };
    any("network.tcp_proxy.v3.TcpProxy", &proxy)
}
