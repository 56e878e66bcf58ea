//! Makes Envoy connect to one of its own listeners, as Consul's telemetry collector does.

use serde_json::json;

use crate::process::is_running;
use crate::traffic::Connection;
use crate::xds::Feature;
use crate::{FIRST, Keeper, Lab, SOON, Signal, secs, socket_address, soon, throughout};

impl Lab {
    /// Has Envoy stream its metrics to a listener of its own, on a TCP port or on a unix socket.
    pub fn stream_metrics_to_itself(&self, over_tcp: bool) {
        crate::process::sh(&format!("mkdir -m 777 {}", self.arg("shared")));
        let pipe = self.path("shared/collector.sock");
        let (to, listener) = match over_tcp {
            true => (socket_address(self.at(9191)), Feature::TcpListener(self.at(9191))),
            false => (json!({"pipe": {"path": pipe}}), Feature::PipeListener(pipe)),
        };
        // Any gRPC server will do, since Envoy keeps the connection whatever the answer.
        self.switch_on([Feature::Server(self.xds.address), listener]);
        self.write_bootstrap(FIRST, |bootstrap| {
            let hosts = json!([{"lb_endpoints": [{"endpoint": {"address": to}}]}]);
            let cluster = json!({"name": "own", "http2_protocol_options": {},
                "load_assignment": {"cluster_name": "own", "endpoints": hosts}});
            bootstrap["static_resources"]["clusters"].as_array_mut().unwrap().push(cluster);
            bootstrap["stats_sinks"] = json!([{"name": "own", "typed_config": {
                "@type": "type.googleapis.com/envoy.config.metrics.v3.MetricsServiceConfig",
                "grpc_service": {"envoy_grpc": {"cluster_name": "own"}},
            }}]);
            bootstrap["stats_flush_interval"] = "0.5s".into();
        });
    }

    /// Takes the keeper through a hot restart and a stop, each with one real client.
    #[track_caller]
    pub fn assert_waits_only_for_clients(&self, mut keeper: Keeper) {
        let await_own_connection = || {
            soon("Envoy has connected to itself", || {
                let hosts = self.admin("/clusters").unwrap_or_default();
                let is_open = |line: &str| line.contains("::cx_active::") && !line.ends_with("::0");
                hosts.lines().any(|line| line.starts_with("own::") && is_open(line))
            });
        };
        await_own_connection();
        let (old, load) = (keeper.envoy(), self.load());
        let mut client = Connection::established(self.layout.tcp);
        self.supply("second");
        keeper.await_successor(old);
        throughout(secs(2), "the client outlives the restart", || client.request().is_ok());
        let mut later = Connection::established(self.layout.tcp);
        drop(client);
        soon("the old Envoy is gone", || !is_running(old));
        load.assert_nothing_lost();

        await_own_connection();
        keeper.signal(Signal::SIGTERM);
        throughout(secs(2), "the client outlives the stop", || later.request().is_ok());
        drop(later);
        assert_eq!(keeper.process.exit_code(SOON), Some(0));
    }
}
