//! What a Consul user can switch on, as far as it has Envoy depend on something besides Consul.

use std::net::SocketAddr;
use std::path::PathBuf;

use envoy_types::pb::envoy::config::accesslog::v3::{AccessLog, access_log};
use envoy_types::pb::envoy::config::cluster::v3 as cluster;
use envoy_types::pb::envoy::config::core::v3 as core;
use envoy_types::pb::envoy::config::endpoint::v3::ClusterLoadAssignment;
use envoy_types::pb::envoy::config::listener::v3 as listener;
use envoy_types::pb::envoy::config::trace::v3::tracing;
use envoy_types::pb::envoy::extensions::filters::network::http_connection_manager::v3 as http;
use envoy_types::pb::envoy::extensions::transport_sockets::tls::v3 as tls;
use envoy_types::pb::google::protobuf::{Any, Duration, UInt32Value};
use prost::Message;
use serde_json::Value;

use super::layout::Layout;
use super::resources::{
    EXTENSIONS, assignment, eds_cluster, listener, socket, tcp_proxy, tls_socket, upstream_tls,
};
use super::typed_struct::typed_struct;

/// The cluster that [`Feature::Server`] makes.
pub const SERVER: &str = "server";

/// One change to a lab's mesh. An extension is its type's name below `envoy.`, and its settings.
#[derive(Clone)]
pub enum Feature {
    /// The application is found by these names, as on a terminating gateway.
    Dns {
        is_strict: bool,
        hostnames: Vec<&'static str>,
    },
    /// Requests pass through a TLS listener here, whose certificate comes from the cluster `sds`.
    Sds(SocketAddr),
    /// The application is reached over TLS at this address, and trusted by the CA in this file.
    CaFile(SocketAddr, PathBuf),
    /// The application has a second instance here, and one that fails is ejected.
    SecondInstance(SocketAddr),
    HealthChecks,
    /// A cluster for an extension to call.
    Server(SocketAddr),
    HttpFilter(&'static str, Value),
    /// An optional filter of a type that not even Envoy knows.
    UnheardOfFilter,
    AccessLog(&'static str, Value),
    Tracing(&'static str, Value),
    /// A listener on a unix socket that leads to [`SERVER`], as for a telemetry collector.
    PipeListener(PathBuf),
    /// The same on a TCP port, as for an upstream.
    TcpListener(SocketAddr),
    /// A listener that waits for ever for its routes.
    WarmingListener(SocketAddr),
}

fn extension(name: &str, settings: &Value) -> Any {
    typed_struct(&format!("type.googleapis.com/envoy.{name}"), settings)
}

fn seconds(seconds: i64) -> Option<Duration> {
    Some(Duration { seconds, nanos: 0 })
}

/// Gives `cluster` these hosts, in place of those from Consul.
fn fix_hosts(cluster: &mut cluster::Cluster, hosts: ClusterLoadAssignment) {
    (cluster.cluster_discovery_type, cluster.eds_cluster_config) = (None, None);
    cluster.load_assignment = Some(hosts);
}

fn static_cluster(name: &str, to: SocketAddr) -> cluster::Cluster {
    let mut cluster = eds_cluster(name, None);
    fix_hosts(&mut cluster, assignment(name, [(to.ip().to_string(), to.port())]));
    cluster
}

impl Feature {
    /// The first cluster is the application's.
    pub(super) fn edit_clusters(&self, clusters: &mut Vec<cluster::Cluster>, layout: &Layout) {
        use cluster::cluster::{ClusterDiscoveryType, DiscoveryType, DnsLookupFamily};
        let app = &mut clusters[0];
        match self {
            Self::Dns { is_strict, hostnames } => {
                let hosts = hostnames.iter().map(|name| (name.to_string(), layout.app.port()));
                fix_hosts(app, assignment("app", hosts));
                let kind =
                    if *is_strict { DiscoveryType::StrictDns } else { DiscoveryType::LogicalDns };
                app.cluster_discovery_type = Some(ClusterDiscoveryType::Type(kind.into()));
                app.set_dns_lookup_family(DnsLookupFamily::V4Only);
            }
            Self::Sds(at) => {
                *app = static_cluster("app", *at);
                app.transport_socket = Some(tls_socket("Upstream", Vec::new()));
                clusters.push(static_cluster("plain", layout.app));
            }
            Self::CaFile(at, path) => {
                let file = core::data_source::Specifier::Filename(path.display().to_string());
                *app = static_cluster("app", *at);
                app.transport_socket = Some(upstream_tls(file, Vec::new()));
            }
            Self::SecondInstance(at) => {
                let hosts = [layout.app, *at].map(|host| (host.ip().to_string(), host.port()));
                fix_hosts(app, assignment("app", hosts));
                app.outlier_detection = Some(cluster::OutlierDetection {
                    base_ejection_time: seconds(300),
                    max_ejection_percent: Some(UInt32Value { value: 50 }),
                    ..Default::default()
                });
            }
            Self::HealthChecks => {
                let tcp = core::health_check::HealthChecker::TcpHealthCheck(Default::default());
                app.health_checks = vec![core::HealthCheck {
                    timeout: seconds(5),
                    interval: seconds(1),
                    healthy_threshold: Some(UInt32Value { value: 1 }),
                    unhealthy_threshold: Some(UInt32Value { value: 3 }),
                    health_checker: Some(tcp),
                    ..Default::default()
                }];
            }
            Self::Server(at) => clusters.push(static_cluster(SERVER, *at)),
            _ => {}
        }
    }

    pub(super) fn edit_manager(&self, manager: &mut http::HttpConnectionManager) {
        let mut add_filter = |config, is_optional| {
            let config_type = Some(http::http_filter::ConfigType::TypedConfig(config));
            let filter =
                http::HttpFilter { name: "more".into(), config_type, is_optional, disabled: false };
            manager.http_filters.insert(manager.http_filters.len() - 1, filter);
        };
        match self {
            Self::HttpFilter(name, settings) => add_filter(extension(name, settings), false),
            Self::UnheardOfFilter => {
                let type_url = format!("{EXTENSIONS}.filters.http.unheard_of.v3.Config");
                add_filter(Any { type_url, value: Vec::new() }, true);
            }
            Self::AccessLog(name, settings) => {
                let config = access_log::ConfigType::TypedConfig(extension(name, settings));
                manager.access_log.push(AccessLog {
                    name: "log".into(),
                    filter: None,
                    config_type: Some(config),
                });
            }
            Self::Tracing(name, settings) => {
                let config = tracing::http::ConfigType::TypedConfig(extension(name, settings));
                let provider = tracing::Http { name: "tracer".into(), config_type: Some(config) };
                manager.tracing = Some(http::http_connection_manager::Tracing {
                    provider: Some(provider),
                    ..Default::default()
                });
            }
            _ => {}
        }
    }

    pub(super) fn listener(&self) -> Option<listener::Listener> {
        match self {
            Self::Sds(at) => {
                let mut made =
                    listener("tls_listener".into(), socket(*at), tcp_proxy("tcp", "plain"));
                made.filter_chains[0].transport_socket = Some(tls_socket("Downstream", from_sds()));
                Some(made)
            }
            Self::PipeListener(path) => {
                let pipe = core::Pipe { path: path.display().to_string(), mode: 0 };
                let address = core::Address { address: Some(core::address::Address::Pipe(pipe)) };
                Some(listener("collector".into(), address, tcp_proxy("tcp", SERVER)))
            }
            Self::TcpListener(at) => {
                Some(listener("collector".into(), socket(*at), tcp_proxy("tcp", SERVER)))
            }
            Self::WarmingListener(at) => {
                let source = serde_json::json!({"ads": {}, "initial_fetch_timeout": "0s"});
                let settings = serde_json::json!({"stat_prefix": "warming",
                    "rds": {"route_config_name": "missing", "config_source": source}});
                let name =
                    "extensions.filters.network.http_connection_manager.v3.HttpConnectionManager";
                Some(listener("warming".into(), socket(*at), extension(name, &settings)))
            }
            _ => None,
        }
    }
}

/// A `DownstreamTlsContext` whose certificate is the secret `certificate` of the cluster `sds`.
fn from_sds() -> Vec<u8> {
    use core::grpc_service::{EnvoyGrpc, TargetSpecifier};
    let target = EnvoyGrpc { cluster_name: "sds".into(), ..Default::default() };
    let service = core::GrpcService {
        target_specifier: Some(TargetSpecifier::EnvoyGrpc(target)),
        ..Default::default()
    };
    let source =
        core::config_source::ConfigSourceSpecifier::ApiConfigSource(core::ApiConfigSource {
            api_type: core::api_config_source::ApiType::Grpc.into(),
            transport_api_version: core::ApiVersion::V3.into(),
            grpc_services: vec![service],
            ..Default::default()
        });
    // Envoy's own 15 s would only make the tests wait.
    let sds_config = Some(core::ConfigSource {
        config_source_specifier: Some(source),
        initial_fetch_timeout: seconds(2),
        ..Default::default()
    });
    let common_tls_context = Some(tls::CommonTlsContext {
        tls_certificate_sds_secret_configs: vec![tls::SdsSecretConfig {
            name: "certificate".into(),
            sds_config,
        }],
        ..Default::default()
    });
    tls::DownstreamTlsContext { common_tls_context, ..Default::default() }.encode_to_vec()
}
