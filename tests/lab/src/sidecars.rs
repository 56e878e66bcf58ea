//! Two services that call each other through mutual TLS, configured by real Consul alone.

use std::net::SocketAddr;

use serde_json::json;

use crate::Lab;
use crate::consul::Consul;
use crate::keeper::Launch;
use crate::traffic::{Connection, Load};

const UPSTREAM: u16 = 9191;

/// `web` speaks HTTP and calls `db`, which speaks TCP and calls `web`.
pub struct Sidecars {
    pub consul: Consul,
    pub web: Lab,
    pub db: Lab,
    /// The token that both services are registered with at first.
    pub token: String,
}

impl Sidecars {
    pub fn register() -> Self {
        let (web, db) = (Lab::new(), Lab::new());
        let consul = Consul::durable(web.ip.into(), &web.path("consul"));
        consul
            .put("config", json!({"Kind": "service-defaults", "Name": "web", "Protocol": "http"}));
        // With a router, Consul sends the routes over RDS.
        let route =
            json!({"Match": {"HTTP": {"PathPrefix": "/"}}, "Destination": {"Service": "web"}});
        consul.put("config", json!({"Kind": "service-router", "Name": "web", "Routes": [route]}));
        let token = consul.token();
        let sidecars = Self { consul, web, db, token };
        for (lab, name, upstream) in [(&sidecars.web, "web", "db"), (&sidecars.db, "db", "web")] {
            sidecars.register_service(lab, name, &[upstream]);
            lab.xds.edit(|mesh| mesh.bridge = Some(sidecars.consul.grpc()));
            lab.write("token", &sidecars.token);
            lab.write_bootstrap("", |bootstrap| {
                bootstrap["node"] = json!({"id": format!("{name}-sidecar-proxy"), "cluster": name});
            });
        }
        sidecars
    }

    /// Registers `name` and its sidecar. The upstreams listen on port 9191 and upwards.
    pub fn register_service(&self, lab: &Lab, name: &str, upstreams: &[&str]) {
        let upstreams = upstreams.iter().zip(UPSTREAM..).map(|(name, port)| {
            json!({"DestinationName": name, "LocalBindAddress": lab.ip, "LocalBindPort": port})
        });
        let proxy = json!({
            "DestinationServiceName": name,
            "DestinationServiceID": name,
            "LocalServiceAddress": lab.ip,
            "LocalServicePort": lab.layout.app.port(),
            "Upstreams": upstreams.collect::<Vec<_>>(),
        });
        self.consul.register(&self.token, json!({"Name": name, "Address": lab.ip, "Port": 8080}));
        self.consul.register(
            &self.token,
            json!({"Name": format!("{name}-sidecar-proxy"), "Kind": "connect-proxy",
                "Address": lab.ip, "Port": 21000, "Proxy": proxy}),
        );
    }

    pub fn labs(&self) -> [&Lab; 2] {
        [&self.web, &self.db]
    }

    /// Prepares a keeper for one of the two services, with the address of Consul's HTTP API.
    pub fn keeper<'a>(&self, lab: &'a Lab) -> Launch<'a> {
        let flags = "--recheck-interval 1s --retry-max-backoff 1s";
        lab.keeper().args(format!("--http-addr {} {flags}", self.consul.address))
    }

    /// Returns the address at which `web` calls `db`, over TCP.
    pub fn tcp(&self) -> SocketAddr {
        self.web.at(UPSTREAM)
    }

    /// Returns the address at which `db` calls `web`, over HTTP.
    pub fn http(&self) -> SocketAddr {
        self.db.at(UPSTREAM)
    }

    pub fn carry_traffic(&self) -> bool {
        let answers = |to| Connection::open(to).and_then(|mut client| client.request()).is_ok();
        answers(self.tcp()) && answers(self.http())
    }

    /// Starts steady traffic in both directions.
    #[track_caller]
    pub fn load(&self) -> [Load; 2] {
        crate::soon("the sidecars reach each other", || self.carry_traffic());
        [Load::without_keep_alive(self.tcp()), Load::start(self.http())]
    }
}
