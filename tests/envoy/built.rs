//! Built bootstraps, for registrations and agents that the lab's Consul cannot supply.

use lab::canned::Server;
use lab::gateway::Gateway;
use lab::keeper::Launch;
use lab::pki::Ca;
use lab::*;

/// An agent that has this registration of the lab's proxy, and this `DebugConfig`.
fn agent(lab: &Lab, mut registration: Value, debug_config: Value) -> Server {
    registration["ID"] = PROXY_ID.into();
    Server::start(lab.at(8500), move |path| match path.strip_prefix("/v1/")? {
        "agent/self" => Some(json!({"DebugConfig": debug_config})),
        "status/leader" => Some(json!("leader:8300")),
        "agent/service/web-sidecar-proxy" => Some(registration.clone()),
        _ => None,
    })
}

fn launch(lab: &Lab) -> Launch<'_> {
    let flags = format!("--proxy-id {PROXY_ID} --http-addr {}", lab.at(8500));
    lab.bare_keeper()
        .args(flags)
        .option("ADMIN_BIND", lab.at(19000))
        .env("CONSUL_HTTP_TOKEN", FIRST)
}

#[test]
fn an_agent_with_only_a_tls_port_is_asked_for_it() {
    let (lab, ca) = (Lab::new(), Ca::named("consul"));
    lab.write("ca.pem", ca.pem());
    let secure = Gateway::tcp(&lab.xds, lab.at(8503), ca.server("consul.test", None));
    let sidecar = json!({"Kind": "connect-proxy", "Proxy": {"DestinationServiceName": "web"}});
    let _agent = agent(&lab, sidecar, json!({"GRPCPort": -1, "GRPCTLSPort": 8503}));
    let _keeper = launch(&lab).args("--grpc-ca-file ca.pem --tls-server-name consul.test").start();
    assert!(secure.accepted() > 0);
}

#[test]
fn an_ingress_gateway_gets_its_ready_listener() {
    let lab = Lab::new();
    lab.xds.edit(|mesh| mesh.gateway = true);
    let ingress =
        json!({"Kind": "ingress-gateway", "Service": "web", "Address": lab.ip, "Port": 8888});
    let _agent = agent(&lab, ingress, json!({"GRPCPort": 8502}));
    let _keeper = launch(&lab).args("--gateway ingress").start();
    assert_eq!(traffic::get(&format!("http://{}/ready", lab.at(8888))).unwrap().0, 200);
}

#[test]
fn admin_port_0_works_through_hot_restarts() {
    let lab = Lab::new();
    let sidecar = json!({"Kind": "connect-proxy", "Proxy": {"DestinationServiceName": "web"}});
    let _agent = agent(&lab, sidecar, json!({"GRPCPort": 8502}));
    lab.write_bootstrap(FIRST, |bootstrap| {
        bootstrap["admin"]["address"] = socket_address(lab.at(0));
    });
    for launch in [launch(&lab).option("ADMIN_BIND", lab.at(0)), lab.keeper()] {
        let keeper = launch.start();
        let load = lab.load();
        for _ in 0..2 {
            let envoy = keeper.envoy();
            keeper.signal(Signal::SIGHUP);
            keeper.await_successor(envoy);
            keeper.await_one_generation();
        }
        let admin = keeper.generations()[0]["admin"].as_str().unwrap().to_owned();
        assert_eq!(traffic::get(&format!("http://{admin}/ready")).unwrap().0, 200);
        load.assert_nothing_lost();
    }
}

#[test]
fn a_login_goes_to_its_own_namespace_and_default_is_sent_as_given() {
    let lab = Lab::new();
    lab.write("jwt", pki::Issuer::default().jwt(3600));
    let agent = agent(&lab, json!({}), json!({}));
    let flags = "--jwt-file jwt --auth-method workloads --namespace default --login-namespace auth";
    let _keeper = lab.keeper().args(format!("{flags} --http-addr {}", lab.at(8500))).start();
    for request in ["POST /v1/acl/login?ns=auth ", "GET /v1/status/leader?ns=default "] {
        soon(request, || agent.heads().iter().any(|head| head.starts_with(request)));
    }
}
