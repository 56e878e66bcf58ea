//! What the stand-in tells an Envoy to do.

use std::net::SocketAddr;

use envoy_types::pb::envoy::config::cluster::v3 as cluster;
use envoy_types::pb::envoy::config::core::v3 as core;
use envoy_types::pb::envoy::config::core::v3::data_source::Specifier::InlineString;
use envoy_types::pb::envoy::config::endpoint::v3 as endpoint;
use envoy_types::pb::envoy::config::listener::v3 as listener;
use envoy_types::pb::envoy::config::route::v3 as route;
use envoy_types::pb::envoy::extensions::filters::network::http_connection_manager::v3 as http;
use envoy_types::pb::envoy::extensions::filters::network::tcp_proxy::v3 as tcp;
use envoy_types::pb::envoy::extensions::transport_sockets::tls::v3 as tls;
use envoy_types::pb::google::protobuf::Any;
use prost::Message;

use super::Mesh;
use super::delta::{CLUSTER, ENDPOINTS, LISTENER, ROUTES, Snapshot};
use crate::pki::{Leaf, Pair};

pub const EXTENSIONS: &str = "type.googleapis.com/envoy.extensions";

/// Where a proxy listens, and where its application does.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Layout {
    pub inbound: SocketAddr,
    /// Inbound too, but proxied as plain TCP.
    pub tcp: SocketAddr,
    pub outbound: Option<SocketAddr>,
    pub app: SocketAddr,
}

pub fn snapshot(layout: &Layout, mesh: &Mesh) -> Snapshot {
    let upstream = |number| format!("service-{number}.default.dc1.internal.0f1e2d3c.consul");
    let upstreams: Vec<String> = (0..mesh.upstreams).map(upstream).collect();
    let mutual_tls = mesh.leaf.as_deref().map(mutual_tls);
    let mut clusters = vec![eds_cluster("app", None)];
    clusters.extend(upstreams.iter().map(|name| eds_cluster(name, mutual_tls.clone())));
    clusters.extend(mesh.silent_upstream.then(|| eds_cluster("missing.query.consul", None)));
    clusters.extend(mesh.ca_file.iter().map(|path| {
        let file = core::data_source::Specifier::Filename(path.display().to_string());
        let transport_socket = Some(upstream_tls(file, Vec::new()));
        cluster::Cluster { name: "external".into(), transport_socket, ..Default::default() }
    }));
    mesh.features.iter().for_each(|feature| feature.edit_clusters(&mut clusters, layout));
    let of_upstream = |(number, name): (usize, String)| {
        let port = mesh.first_upstream_port.filter(|_| number == 0).unwrap_or(layout.app.port());
        let bytes = endpoints(&name, SocketAddr::new(layout.app.ip(), port));
        (name, with_ballast(bytes, mesh.endpoint_ballast))
    };
    let of_app = ("app".into(), endpoints("app", layout.app));

    let mut snapshot = Snapshot::default();
    snapshot.set(CLUSTER, clusters.iter().map(|it| (it.name.clone(), it.encode_to_vec())));
    snapshot.set(ENDPOINTS, upstreams.into_iter().enumerate().map(of_upstream).chain([of_app]));
    snapshot.set(LISTENER, listeners(layout, mesh).map(|it| (it.name.clone(), it.encode_to_vec())));
    snapshot.set(ROUTES, [("routes".into(), routes(mesh))]);
    snapshot
}

fn any(name: &str, message: &impl Message) -> Any {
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

fn mutual_tls(leaf: &Leaf) -> core::TransportSocket {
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

fn from_ads() -> Option<core::ConfigSource> {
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

fn endpoints(cluster: &str, app: SocketAddr) -> Vec<u8> {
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

fn routes(mesh: &Mesh) -> Vec<u8> {
    let to_app = route::RouteAction {
        cluster_specifier: Some(route::route_action::ClusterSpecifier::Cluster("app".into())),
        ..Default::default()
    };
    let path_specifier = Some(route::route_match::PathSpecifier::Prefix("/".into()));
    let everything = route::Route {
        r#match: Some(route::RouteMatch { path_specifier, ..Default::default() }),
        action: Some(route::route::Action::Route(to_app)),
        ..Default::default()
    };
    let header = core::HeaderValue {
        key: "x-edition".into(),
        value: mesh.edition.to_string(),
        ..Default::default()
    };
    let routes = route::RouteConfiguration {
        name: "routes".into(),
        response_headers_to_add: vec![core::HeaderValueOption {
            header: Some(header),
            ..Default::default()
        }],
        virtual_hosts: vec![route::VirtualHost {
            name: "web".into(),
            domains: vec!["*".into()],
            routes: vec![everything],
            ..Default::default()
        }],
        ..Default::default()
    };
    with_ballast(routes.encode_to_vec(), mesh.ballast)
}

/// Ballast goes in a field that Envoy does not know, and so ignores.
fn with_ballast(mut message: Vec<u8>, size: usize) -> Vec<u8> {
    if size > 0 {
        prost::encoding::bytes::encode(9999, &vec![b'x'; size], &mut message);
    }
    message
}

fn listeners(layout: &Layout, mesh: &Mesh) -> impl Iterator<Item = listener::Listener> {
    use core::TrafficDirection::{Inbound, Outbound};
    let inbound = if mesh.gateway { Outbound } else { Inbound };
    // The code is the first field of Lua's configuration, just as a lone string is encoded.
    let lua = mesh.lua.map(|code| any("http.lua.v3.Lua", &code.to_owned()));
    let http_filters = lua.into_iter().chain([any("http.router.v3.Router", &())]).map(|config| {
        let config_type = Some(http::http_filter::ConfigType::TypedConfig(config));
        http::HttpFilter { name: "filter".into(), config_type, ..Default::default() }
    });
    let rds = http::Rds { config_source: from_ads(), route_config_name: "routes".into() };
    let mut manager = http::HttpConnectionManager {
        stat_prefix: "web".into(),
        route_specifier: Some(http::http_connection_manager::RouteSpecifier::Rds(rds)),
        http_filters: http_filters.collect(),
        ..Default::default()
    };
    mesh.features.iter().for_each(|feature| feature.edit_manager(&mut manager));
    let manager = any("network.http_connection_manager.v3.HttpConnectionManager", &manager);
    let pipe = tcp_proxy(if mesh.bad_listener { "" } else { "tcp" }, "app");
    let all = [
        ("public_listener", Some(layout.inbound), inbound, manager.clone()),
        ("tcp_listener", Some(layout.tcp), inbound, pipe),
        ("outbound_listener", layout.outbound, Outbound, manager),
    ];
    let wanted = all.into_iter().filter(|(name, ..)| !mesh.without_listeners.contains(name));
    let usual = wanted.filter_map(|(name, at, direction, config)| {
        let made = listener(format!("{name}:{}", at?), socket(at?), config);
        Some(listener::Listener { traffic_direction: direction.into(), ..made })
    });
    usual.chain(mesh.features.iter().filter_map(|feature| feature.listener()))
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

pub fn tcp_proxy(stat_prefix: &str, cluster: &str) -> Any {
    let cluster_specifier = Some(tcp::tcp_proxy::ClusterSpecifier::Cluster(cluster.into()));
    let proxy =
        tcp::TcpProxy { stat_prefix: stat_prefix.into(), cluster_specifier, ..Default::default() };
    any("network.tcp_proxy.v3.TcpProxy", &proxy)
}
