//! Without Nomad and on the defaults, the token that registered the service is replaced and deleted.

use lab::consul::{Consul, Method};
use lab::traffic::App;
use lab::*;

/// Where a service's definition is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Defined {
    ByApi,
    InFile,
}

impl Defined {
    pub fn register(self, consul: &Consul, token: &str, mut service: Value) {
        if self == Self::ByApi {
            return consul.register(token, service);
        }
        let name = format!("{}.json", service["name"].as_str().unwrap());
        service["token"] = token.into();
        consul.set_file(&name, Some(&json!({"service": service})));
        consul.reload();
    }

    pub fn deregister(self, consul: &Consul, name: &str) {
        if self == Self::ByApi {
            return drop(consul.put(&format!("agent/service/deregister/{name}"), Value::Null));
        }
        consul.set_file(&format!("{name}.json"), None);
        consul.reload();
    }
}

/// A service with a check of its application on port 8081, and a sidecar on `port`.
pub fn definition(lab: &Lab, name: &str, port: u16) -> Value {
    let upstream = json!({"destination_name": "db", "local_bind_address": lab.ip, "local_bind_port": port + 5000});
    let proxy = json!({"local_service_address": lab.ip, "upstreams": [upstream]});
    json!({
        "name": name, "address": lab.ip, "port": 8080,
        "check": {"tcp": lab.at(8081), "interval": "500ms"},
        "connect": {"sidecar_service": {"port": port, "proxy": proxy}},
    })
}

struct Mesh {
    keeper: Keeper,
    consul: Consul,
    lab: Lab,
    app: Option<App>,
    token: String,
}

impl Mesh {
    /// Envoy gets real Consul's configuration, unless streams are to end with code 10.
    fn start(defined: Defined, aborts: bool) -> Self {
        let lab = Lab::new();
        let consul = Consul::durable(lab.ip.into(), &lab.path("consul"));
        let (token, app) = (consul.token(), Some(App::start(lab.at(8081))));
        defined.register(&consul, &token, definition(&lab, "web", 21000));
        lab.write("token", &token);
        lab.xds.edit(|mesh| {
            mesh.bridge = (!aborts).then(|| consul.grpc());
            (mesh.consul, mesh.abort_on_dead_registration) = (Some(consul.clone()), aborts);
        });
        let keeper = Self::launch(&lab).start();
        soon("it is in the mesh", || consul.in_mesh("web") == 1);
        Self { keeper, consul, lab, app, token }
    }

    fn launch(lab: &Lab) -> keeper::Launch<'_> {
        let options =
            format!("--sidecar-for web --token-file token --admin-bind {}", lab.at(19000));
        let launch = lab.bare_keeper().args(options).env("CONSUL_HTTP_ADDR", lab.at(8500));
        launch.env("CONSUL_GRPC_ADDR", lab.xds.address)
    }

    fn rotate(&mut self) {
        self.rotate_to(self.consul.token());
    }

    fn rotate_to(&mut self, token: String) {
        let old = std::mem::replace(&mut self.token, token);
        self.lab.write("token", &self.token);
        self.consul.revoke(&old);
    }

    /// A new endpoint arrives, and the mesh follows the application down and up.
    #[track_caller]
    fn assert_is_whole(&mut self) {
        let Self { consul, lab, token, .. } = &*self;
        let address = format!("127.9.{}.{}", fastrand::u8(1..), fastrand::u8(1..));
        let proxy = json!({"DestinationServiceName": "db"});
        consul.put("agent/service/register", json!({"Name": "db-proxy", "Kind": "connect-proxy", "Address": address, "Port": 1, "Proxy": proxy}));
        let mut is_bridged = false;
        lab.xds.edit(|mesh| is_bridged = mesh.bridge.is_some());
        within(secs(45), "a new endpoint arrives", || {
            if is_bridged {
                lab.admin("/clusters")
                    .is_some_and(|hosts| hosts.contains(&format!("::{address}:1::")))
            } else {
                consul.offers_endpoint(lab, token, &address)
            }
        });
        within(secs(30), "it is in the mesh", || consul.in_mesh("web") == 1);
        self.app = None;
        soon("a dead application leaves the mesh", || self.consul.in_mesh("web") == 0);
        self.app = Some(App::start(self.lab.at(8081)));
        soon("and comes back", || self.consul.in_mesh("web") == 1);
    }
}

fn at_once<T: Send>(cases: impl IntoIterator<Item = T>, test: impl Fn(T) + Sync) {
    std::thread::scope(|scope| cases.into_iter().for_each(|case| drop(scope.spawn(|| test(case)))));
}

#[test]
fn the_proxy_heals_by_itself_and_stays_healed_through_each_restart_and_a_reload() {
    let cases =
        [Defined::ByApi, Defined::InFile].map(|defined| [(defined, false), (defined, true)]);
    at_once(cases.concat(), |(defined, aborts)| {
        let mut mesh = Mesh::start(defined, aborts);
        let service =
            |consul: &Consul| (consul.get("agent/service/web"), consul.registration_token("web"));
        let before = service(&mesh.consul);
        mesh.rotate();
        mesh.assert_is_whole();
        assert_eq!(service(&mesh.consul), before, "only the proxy is written");
        assert!(
            mesh.keeper.await_health(200, "checks_stale").contains("register the service again")
        );

        mesh.consul.reload();
        mesh.assert_is_whole();
        mesh.consul.restart();
        mesh.assert_is_whole();
        mesh.keeper.process.kill();
        mesh.rotate();
        mesh.keeper = Mesh::launch(&mesh.lab).spawn();
        mesh.assert_is_whole();

        defined.deregister(&mesh.consul, "web");
        soon("the proxy follows its service", || {
            mesh.consul.get("agent/services")[PROXY_ID].is_null()
        });
        soon("nothing of it passes", || mesh.consul.in_mesh("web") == 0);
        mesh.keeper.await_condition("no_config", "no longer registered");
    });
}

/// The lab's Consul has no intentions in its xDS. It fetches them with the token that fetches
/// endpoints, so the test asks whether the agent's token for the proxy may read them.
#[test]
fn the_token_that_the_proxy_moves_to_sees_a_new_intention() {
    let mut mesh = Mesh::start(Defined::ByApi, true);
    mesh.rotate();
    let deny = json!({"SourceName": "*", "DestinationName": "web", "Action": "deny"});
    let root =
        mesh.consul.token_with(r#"service_prefix "" { policy = "write" intentions = "write" }"#);
    assert_eq!(mesh.consul.send(Method::POST, "connect/intentions", &root, &deny).0, 200);
    mesh.lab.xds.edit(|stand_in| stand_in.denies = true);
    within(secs(45), "a new client is denied", || {
        traffic::edition(mesh.lab.layout.inbound).is_none()
    });
    let holder = mesh.consul.registration_token(PROXY_ID).unwrap();
    let (_, matched) = mesh.consul.send(
        Method::GET,
        "connect/intentions/match?by=destination&name=web",
        &holder,
        &Value::Null,
    );
    assert_eq!(matched["web"][0]["Action"], "deny");
}

#[test]
fn where_the_keeper_cannot_heal_it_health_names_the_remedy() {
    let mut mesh = Mesh::start(Defined::ByApi, false);
    let only_the_stream = r#"service "web" { policy = "write" } service_prefix "" { policy = "read" } node_prefix "" { policy = "read" }"#;
    mesh.rotate_to(mesh.consul.token_with(only_the_stream));
    mesh.keeper.await_health_within(secs(45), 200, "registration_stale");
    mesh.keeper.await_condition("registration_stale", "Register it again");
    mesh.keeper.await_condition("registration_stale", "mesh:write if the proxy");
}

/// The rights for the stream and the takeover, and for the upstream by its own name.
const NARROW: &str =
    r#"service_prefix "web" { policy = "write" } service "db" { policy = "read" }"#;

#[test]
fn a_token_that_would_hide_an_endpoint_does_not_get_the_proxy() {
    let reads = |resource, prefix| format!(r#"{resource}_prefix "{prefix}" {{ policy = "read" }}"#);
    let (services, nodes) = (reads("service", ""), reads("node", ""));
    let cases = [
        format!("{services} {}", reads("node", "node-")),
        format!(r#"{services} {nodes} service_prefix "db-" {{ policy = "deny" }}"#),
        nodes,
    ];
    at_once(cases, |rules| {
        let mut mesh = Mesh::start(Defined::ByApi, false);
        // During a hot restart, the admin port would show the child's endpoints.
        mesh.keeper.process.kill();
        mesh.keeper = Mesh::launch(&mesh.lab).args("--rotation in-place").start();
        let db = json!({"Service": "db-sidecar-proxy", "Kind": "connect-proxy", "Port": 1,
            "Proxy": {"DestinationServiceName": "db"}});
        mesh.consul
            .put("catalog/register", json!({"Node": "far", "Address": "127.9.0.1", "Service": db}));
        let has_endpoint = |lab: &Lab| lab.admin("/clusters").unwrap().contains("127.9.0.1:1::");
        soon("the endpoint arrives", || has_endpoint(&mesh.lab));

        mesh.rotate_to(mesh.consul.token_with(&format!("{NARROW} {rules}")));
        throughout(secs(20), "Envoy keeps the endpoint", || has_endpoint(&mesh.lab));
        mesh.keeper
            .await_condition("registration_stale", "service:read and node:read on everything");
        mesh.rotate();
        mesh.assert_is_whole();
    });
}

#[test]
fn a_moved_proxy_that_no_later_token_can_take_is_reported_and_goes_with_its_service() {
    let mut mesh = Mesh::start(Defined::ByApi, false);
    mesh.rotate();
    mesh.assert_is_whole();
    mesh.rotate_to(mesh.consul.token_with(NARROW));
    mesh.keeper.await_health_within(secs(45), 200, "registration_stale");
    Defined::ByApi.deregister(&mesh.consul, "web");
    within(secs(45), "the proxy follows its service", || {
        mesh.consul.get("agent/services")[PROXY_ID].is_null()
    });
    within(secs(45), "it leaves the catalog", || {
        mesh.consul.get("catalog/connect/web") == json!([])
    });
}

#[test]
fn a_definition_without_a_token_is_named_as_the_cause() {
    let lab = Lab::new();
    let consul = Consul::durable(lab.ip.into(), &lab.path("consul"));
    Defined::InFile.register(&consul, "", definition(&lab, "web", 21000));
    lab.write("token", consul.token());
    lab.xds.edit(|mesh| mesh.bridge = Some(consul.grpc()));
    Mesh::launch(&lab)
        .spawn()
        .await_condition("no_config", "the registration's token may be missing");
}
