//! What the stand-in tells an Envoy to do.

use std::net::SocketAddr;

use envoy_types::pb::envoy::config::cluster::v3 as cluster;
use envoy_types::pb::envoy::config::core::v3 as core;
use envoy_types::pb::envoy::config::endpoint::v3 as endpoint;
use envoy_types::pb::envoy::config::listener::v3 as listener;
use envoy_types::pb::envoy::config::route::v3 as route;
use envoy_types::pb::envoy::extensions::filters::network::http_connection_manager::v3 as http;
use envoy_types::pb::envoy::extensions::filters::network::tcp_proxy::v3 as tcp;
use envoy_types::pb::google::protobuf::Any;
use prost::Message;

use crate::xds::Mesh;

const TYPES: &str = "type.googleapis.com/envoy";

/// Where a proxy listens, and where its application does.
#[derive(Clone, Copy)]
pub struct Layout {
    pub inbound: SocketAddr,
    /// Inbound too, but proxied as plain TCP.
    pub tcp: SocketAddr,
    pub outbound: Option<SocketAddr>,
    pub app: SocketAddr,
}

/// The named resources of one kind, or `None` for a kind that Consul does not know.
pub fn resources(kind: &str, layout: &Layout, mesh: &Mesh) -> Option<Vec<(String, Vec<u8>)>> {
    Some(match kind {
        "Cluster" => vec![("app".into(), app_cluster().encode_to_vec())],
        "ClusterLoadAssignment" => vec![("app".into(), endpoints(layout.app).encode_to_vec())],
        "RouteConfiguration" => vec![("routes".into(), routes(mesh))],
        "Listener" => {
            listeners(layout, mesh).map(|it| (it.name.clone(), it.encode_to_vec())).collect()
        }
        _ => return None,
    })
}

fn any(name: &str, message: &impl Message) -> Any {
    Any { type_url: format!("{TYPES}.extensions.filters.{name}"), value: message.encode_to_vec() }
}

fn address(address: SocketAddr) -> Option<core::Address> {
    let socket = core::SocketAddress {
        address: address.ip().to_string(),
        port_specifier: Some(core::socket_address::PortSpecifier::PortValue(address.port().into())),
        ..Default::default()
    };
    Some(core::Address { address: Some(core::address::Address::SocketAddress(socket)) })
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

fn app_cluster() -> cluster::Cluster {
    use cluster::cluster::{ClusterDiscoveryType, DiscoveryType, EdsClusterConfig};
    cluster::Cluster {
        name: "app".into(),
        cluster_discovery_type: Some(ClusterDiscoveryType::Type(DiscoveryType::Eds.into())),
        eds_cluster_config: Some(EdsClusterConfig { eds_config: from_ads(), ..Default::default() }),
        ..Default::default()
    }
}

fn endpoints(app: SocketAddr) -> endpoint::ClusterLoadAssignment {
    let host = endpoint::Endpoint { address: address(app), ..Default::default() };
    let host_identifier = Some(endpoint::lb_endpoint::HostIdentifier::Endpoint(host));
    let lb_endpoints = vec![endpoint::LbEndpoint { host_identifier, ..Default::default() }];
    endpoint::ClusterLoadAssignment {
        cluster_name: "app".into(),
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
    // Ballast goes in a field that Envoy does not know, and so ignores.
    let mut bytes = routes.encode_to_vec();
    prost::encoding::bytes::encode(9999, &vec![b'x'; mesh.ballast], &mut bytes);
    bytes.truncate(if mesh.ballast == 0 { routes.encoded_len() } else { bytes.len() });
    bytes
}

fn listeners(layout: &Layout, mesh: &Mesh) -> impl Iterator<Item = listener::Listener> {
    use core::TrafficDirection::{Inbound, Outbound};
    let router = Any {
        type_url: format!("{TYPES}.extensions.filters.http.router.v3.Router"),
        value: vec![],
    };
    let rds = http::Rds { config_source: from_ads(), route_config_name: "routes".into() };
    let manager = http::HttpConnectionManager {
        stat_prefix: "web".into(),
        route_specifier: Some(http::http_connection_manager::RouteSpecifier::Rds(rds)),
        http_filters: vec![http::HttpFilter {
            name: "router".into(),
            config_type: Some(http::http_filter::ConfigType::TypedConfig(router)),
            ..Default::default()
        }],
        ..Default::default()
    };
    let manager = any("network.http_connection_manager.v3.HttpConnectionManager", &manager);
    let pipe = tcp::TcpProxy {
        stat_prefix: if mesh.bad_listener { String::new() } else { "tcp".into() },
        cluster_specifier: Some(tcp::tcp_proxy::ClusterSpecifier::Cluster("app".into())),
        ..Default::default()
    };
    let all = [
        ("public_listener", Some(layout.inbound), Inbound, manager.clone()),
        ("tcp_listener", Some(layout.tcp), Inbound, any("network.tcp_proxy.v3.TcpProxy", &pipe)),
        ("outbound_listener", layout.outbound, Outbound, manager),
    ];
    all.into_iter().filter_map(|(name, at, direction, config)| {
        let config_type = Some(listener::filter::ConfigType::TypedConfig(config));
        let filters = vec![listener::Filter { name: "filter".into(), config_type }];
        Some(listener::Listener {
            name: format!("{name}:{}", at?),
            address: address(at?),
            traffic_direction: direction.into(),
            filter_chains: vec![listener::FilterChain { filters, ..Default::default() }],
            ..Default::default()
        })
    })
}
