//! What a configuration has Envoy fetch from elsewhere than Consul.
//!
//! A child of a hot restart starts without any of that. So this file lists what is known to be safe or
//! comparable, and everything else is `unknown`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde_json::Value;

use crate::json::{field, items};
use crate::text::one_line;

/// The extensions that Consul emits by itself, and that keep nothing from outside.
const KNOWN_EXTENSIONS: [&str; 28] = [
    "envoy.config.metrics.v3.DogStatsdSink",
    "envoy.config.metrics.v3.MetricsServiceConfig",
    "envoy.config.metrics.v3.StatsdSink",
    "envoy.extensions.access_loggers.file.v3.FileAccessLog",
    "envoy.extensions.access_loggers.stream.v3.StderrAccessLog",
    "envoy.extensions.access_loggers.stream.v3.StdoutAccessLog",
    "envoy.extensions.clusters.aggregate.v3.ClusterConfig",
    "envoy.extensions.filters.http.grpc_http1_bridge.v3.Config",
    "envoy.extensions.filters.http.grpc_stats.v3.FilterConfig",
    "envoy.extensions.filters.http.header_to_metadata.v3.Config",
    "envoy.extensions.filters.http.rbac.v3.RBAC",
    "envoy.extensions.filters.http.router.v3.Router",
    "envoy.extensions.filters.listener.http_inspector.v3.HttpInspector",
    "envoy.extensions.filters.listener.original_dst.v3.OriginalDst",
    "envoy.extensions.filters.listener.tls_inspector.v3.TlsInspector",
    "envoy.extensions.filters.network.connection_limit.v3.ConnectionLimit",
    "envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager",
    "envoy.extensions.filters.network.rbac.v3.RBAC",
    "envoy.extensions.filters.network.sni_cluster.v3.SniCluster",
    "envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy",
    "envoy.extensions.filters.udp.dns_filter.v3.DnsFilterConfig",
    "envoy.extensions.transport_sockets.raw_buffer.v3.RawBuffer",
    "envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext",
    "envoy.extensions.transport_sockets.tls.v3.SPIFFECertValidatorConfig",
    "envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext",
    "envoy.extensions.upstreams.http.v3.HttpProtocolOptions",
    // These two only wrap another extension's settings, and name it in `type_url`.
    "udpa.type.v1.TypedStruct",
    "xds.type.v3.TypedStruct",
];
/// The fields of Envoy's core that fetch or learn something without being an extension.
const FETCHING_FIELDS: [&str; 12] = [
    "admin_layer",
    "api_listener",
    "config_discovery",
    "disk_layer",
    "fcds_config",
    "health_checks",
    "leds_cluster_locality_config",
    "lrs_server",
    "on_demand",
    "rtds_layer",
    "scoped_routes",
    "vhds",
];
/// Fields whose keys are the user's own, and mean nothing to Envoy.
const FREE_FORM_FIELDS: [&str; 3] = ["filter_metadata", "node", "static_layer"];
/// The key that stands for a field newer than these lists. The key's value names that field.
pub const NEW_FIELD: &str = "@field";

/// A name that a cluster looks up in DNS.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct DnsHost {
    pub cluster: String,
    pub hostname: String,
}

/// All that some configuration depends on, besides Consul.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Dependencies {
    pub dns_hosts: BTreeSet<DnsHost>,
    /// Whether a secret comes from an SDS server other than Consul.
    pub has_sds: bool,
    pub has_connection_limit: bool,
    /// The files that Envoy reads.
    pub files: BTreeSet<PathBuf>,
    /// What the keeper cannot compare between two Envoys, each as a noun phrase.
    pub unknown: BTreeSet<String>,
}

impl Dependencies {
    /// Adds what a part of Envoy's configuration, as JSON with keys in snake_case, depends on.
    pub fn add(&mut self, config: &Value) {
        match config {
            Value::Array(parts) => parts.iter().for_each(|part| self.add(part)),
            Value::Object(fields) => {
                self.add_dns_hosts(config);
                fields.iter().for_each(|(key, value)| self.add_field(key, value));
            }
            _ => {}
        }
    }

    pub fn add_field(&mut self, key: &str, value: &Value) {
        let is_config_source =
            key != "ads_config" && (key.ends_with("ds_config") || key.ends_with("config_source"));
        match (key, value.as_str()) {
            ("@type" | "type_url", Some(url)) => {
                let name = url.rsplit('/').next().unwrap_or_default();
                self.has_connection_limit |= name.ends_with(".ConnectionLimit");
                if !KNOWN_EXTENSIONS.contains(&name) {
                    self.unknown.insert(format!("the extension {}", one_line(name)));
                }
            }
            ("filename", Some(path)) => drop(self.files.insert(path.into())),
            (NEW_FIELD, _) => {
                self.unknown.extend(items(Some(value)).filter_map(Value::as_str).map(Into::into));
            }
            ("cluster_type", _) if field(value, &["typed_config"]).is_none() => {
                self.unknown.insert("a custom cluster_type".into());
            }
            _ if FREE_FORM_FIELDS.contains(&key) || value.is_null() => {}
            _ if FETCHING_FIELDS.contains(&key) => {
                self.unknown.extend(items(Some(value)).next().map(|_| format!("the field {key}")));
            }
            _ if is_config_source && value.get("ads").is_some() => {}
            ("sds_config", _) => self.has_sds = true,
            _ if is_config_source => {
                self.unknown.insert(format!("a source other than Consul in {}", one_line(key)));
            }
            _ => self.add(value),
        }
    }

    fn add_dns_hosts(&mut self, cluster: &Value) {
        // JSON may give an enum by its name or by its number.
        let kind = &cluster["type"];
        if !(kind == "STRICT_DNS" || kind == "LOGICAL_DNS" || kind == 1 || kind == 2) {
            return;
        }
        let Some(name) = cluster["name"].as_str() else { return };
        let localities = items(field(cluster, &["load_assignment", "endpoints"]));
        for member in localities.flat_map(|locality| items(field(locality, &["lb_endpoints"]))) {
            // Envoy reports a host by its `hostname`, if it has one.
            let names = [&["hostname"][..], &["address", "socket_address", "address"]];
            let hostname = (names.iter())
                .filter_map(|path| field(&member["endpoint"], path)?.as_str())
                .find(|hostname| !hostname.is_empty());
            self.dns_hosts.extend(
                hostname.map(|host| DnsHost { cluster: name.into(), hostname: host.into() }),
            );
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.dns_hosts.extend(other.dns_hosts.iter().cloned());
        self.has_sds |= other.has_sds;
        self.has_connection_limit |= other.has_connection_limit;
        self.files.extend(other.files.iter().cloned());
        self.unknown.extend(other.unknown.iter().cloned());
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn of(mut config: Value) -> Dependencies {
        crate::json::settle(&mut config, |_| true);
        let mut found = Dependencies::default();
        found.add(&config);
        found
    }

    #[test]
    fn what_is_not_on_the_list_is_unknown() {
        for (config, what) in [
            (json!({"typedConfig": {"@type": "example.org/a.New"}}), "the extension a.New"),
            (json!({"a": [{"type_url": "type.googleapis.com/b.New"}]}), "the extension b.New"),
            (json!({"healthChecks": [{}]}), "the field health_checks"),
            (json!({"cluster_type": {"name": "x"}}), "a custom cluster_type"),
            (json!({"newds_config": {"path": "/a"}}), "a source other than Consul in newds_config"),
        ] {
            assert_eq!(
                of(config),
                Dependencies { unknown: [what.into()].into(), ..Default::default() }
            );
        }
        let harmless = json!({"eds_config": {"ads": {}}, "sds_config": {"ads": {}},
            "health_checks": [], "node": {"metadata": {"filename": "a", "vhds": 1}}});
        assert_eq!(of(harmless), Dependencies::default());
    }

    #[test]
    fn names_secrets_and_files_are_noted() {
        let host = |address, hostname| json!({"endpoint": {"hostname": hostname, "address": {"socketAddress": {"address": address}}}});
        let found = of(json!({"name": "db", "type": "STRICT_DNS",
            "loadAssignment": {"endpoints": {"lbEndpoints": [host("a.test", ""), host("b.test", "b")]}},
            "tls": [{"sdsConfig": {"api_config_source": {}}}, {"filename": "/ca.pem"}]}));
        let hostnames: Vec<&str> = found.dns_hosts.iter().map(|host| &*host.hostname).collect();
        assert_eq!(hostnames, ["a.test", "b"]);
        assert!(found.has_sds && found.unknown.is_empty());
        assert_eq!(found.files, ["/ca.pem".into()].into());
    }
}
