//! Turns a mesh into the resources of one proxy.

use std::net::SocketAddr;
use std::sync::Arc;

use envoy_types::pb::envoy::config::cluster::v3 as cluster;
use envoy_types::pb::envoy::config::core::v3 as core;
use envoy_types::pb::envoy::config::listener::v3 as listener;
use envoy_types::pb::envoy::config::route::v3 as route;
use envoy_types::pb::envoy::extensions::filters::network::http_connection_manager::v3 as http;
use prost::Message;

use super::delta::{CLUSTER, ENDPOINTS, LISTENER, ROUTES, Snapshot};
use super::layout::Layout;
use super::mesh::Mesh;
use super::resources::{
    any, connection_limit, eds_cluster, endpoints, from_ads, intentions, listener, mutual_tls,
    socket, tcp_proxy, upstream_tls,
};

/// The resources of the proxy at `layout`, which are made once for each edit of the mesh.
pub fn snapshot(mesh: &Mesh, layout: Layout) -> Arc<Snapshot> {
    let mut made = mesh.snapshots.lock().unwrap();
    made.entry(layout).or_insert_with(|| make(&layout, mesh).into()).clone()
}

fn make(layout: &Layout, mesh: &Mesh) -> Snapshot {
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
    snapshot.set(
        CLUSTER,
        clusters.iter().map(|cluster| (cluster.name.clone(), cluster.encode_to_vec())),
    );
    let is_known = |(name, _): &(String, Vec<u8>)| !mesh.lost.contains(&name.as_str());
    let all_endpoints = upstreams.into_iter().enumerate().map(of_upstream).chain([of_app]);
    snapshot.set(ENDPOINTS, all_endpoints.filter(is_known));
    snapshot.set(
        LISTENER,
        listeners(layout, mesh).map(|listener| (listener.name.clone(), listener.encode_to_vec())),
    );
    snapshot.set(ROUTES, [("routes".into(), routes(mesh))].into_iter().filter(is_known));
    snapshot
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
        upgrade_configs: vec![http::http_connection_manager::UpgradeConfig {
            upgrade_type: "websocket".into(),
            ..Default::default()
        }],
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
        let mut made = listener(format!("{name}:{}", at?), socket(at?), config);
        if direction == Inbound {
            made.filter_chains[0].filters.insert(0, intentions(mesh.denies));
            made.filter_chains[0]
                .filters
                .splice(..0, mesh.max_inbound_connections.map(connection_limit));
        }
        Some(listener::Listener { traffic_direction: direction.into(), ..made })
    });
    usual.chain(mesh.features.iter().filter_map(|feature| feature.listener()))
}
