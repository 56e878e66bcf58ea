//! The main job on real Consul's own certificates, clusters, endpoints, listeners and routes.

use lab::lasting::Lasting;
use lab::sidecars::Sidecars;
use lab::traffic::{App, Connection, Load};
use lab::*;

/// The serial numbers of the leaves that an Envoy holds.
fn serials(lab: &Lab) -> Vec<Value> {
    let certs: Value = serde_json::from_str(&lab.admin("/certs").unwrap()).unwrap();
    let contexts = certs["certificates"].as_array().unwrap().iter();
    contexts.map(|context| context["cert_chain"][0]["serial_number"].clone()).collect()
}

fn handshakes(lab: &Lab) -> u64 {
    let line = lab.admin("/stats?filter=^listener.*21000.ssl.handshake$").unwrap();
    line.trim().rsplit(' ').next().unwrap().parse().unwrap()
}

fn carry_mutual_tls_through_rotations_and_a_new_root(mode: &str) {
    let mesh = Sidecars::register();
    let flags = format!("--rotation {mode} --reregister always");
    let keepers = mesh.labs().map(|lab| mesh.keeper(lab).args(&flags).start());
    let loads = mesh.load();
    assert!(mesh.labs().iter().all(|lab| handshakes(lab) > 0), "the traffic is encrypted");

    let mut old = mesh.token.clone();
    let mut rotate = || {
        let (new, envoys) = (mesh.consul.token(), keepers.each_ref().map(|keeper| keeper.envoy()));
        mesh.labs().iter().for_each(|lab| lab.write("token", &new));
        for (keeper, envoy) in keepers.iter().zip(envoys) {
            keeper.await_token(&new);
            match mode {
                "hot-restart" => drop(keeper.await_successor(envoy)),
                _ => assert_eq!(keeper.envoy(), envoy),
            }
        }
        for id in ["web-sidecar-proxy", "db-sidecar-proxy"] {
            soon("it has moved", || mesh.consul.registration_token(id).as_ref() == Some(&new));
        }
        mesh.consul.revoke(&std::mem::replace(&mut old, new));
        loads.iter().for_each(Load::await_more);
    };
    (0..3).for_each(|_| rotate());

    let leaves = mesh.labs().map(serials);
    let root = mesh.consul.get("connect/ca/roots")["ActiveRootID"].clone();
    let key = json!({"PrivateKey": pki::ec_key(), "LeafCertTTL": "72h"});
    mesh.consul.put("connect/ca/configuration", json!({"Provider": "consul", "Config": key}));
    soon("Consul has a new root", || mesh.consul.get("connect/ca/roots")["ActiveRootID"] != root);
    for (lab, before) in mesh.labs().iter().zip(leaves) {
        within(secs(90), "a leaf of the new root arrives", || {
            serials(lab).iter().any(|serial| !before.contains(serial))
        });
    }
    rotate();
    keepers.iter().for_each(|keeper| drop(keeper.await_health(200, "ok")));
    loads.into_iter().for_each(Load::assert_nothing_lost);
}

/// No option is set but the bootstrap, the token file and Consul's address.
#[test]
fn on_the_defaults_short_and_lasting_connections_outlive_every_token() {
    let mesh = Sidecars::register();
    let start = |lab: &Lab| lab.keeper().env("CONSUL_HTTP_ADDR", mesh.consul.address).start();
    let (keepers, loads) = (mesh.labs().map(start), mesh.load());
    let envoys = || keepers.each_ref().map(|keeper| keeper.envoy());

    // Only `db` has short clients alone. Those of `web` stay in the other Envoy's pool.
    let [_, db] = &keepers;
    let (first, mut old) = (db.envoy(), vec![mesh.token.clone(), mesh.consul.token()]);
    mesh.db.write("token", &old[1]);
    db.await_successor(first);
    db.await_one_generation();

    let mut rotate = || {
        let new = mesh.consul.token();
        mesh.labs().iter().for_each(|lab| lab.write("token", &new));
        keepers.iter().for_each(|keeper| keeper.await_token(&new));
        std::mem::replace(&mut old, vec![new]).iter().for_each(|old| mesh.consul.revoke(old));
        loads.iter().for_each(Load::await_more);
    };
    let (mut lasting, before) =
        ([Lasting::plain(mesh.tcp()), Lasting::half_closed(mesh.tcp())], envoys());
    for _ in 0..3 {
        rotate();
        keepers.iter().for_each(|keeper| keeper.await_in_place("lasting connections"));
        assert!(lasting.iter_mut().all(Lasting::flows));
    }
    assert!(envoys() == before && mesh.labs().iter().all(|lab| handshakes(lab) > 0));
    keepers.iter().for_each(|keeper| drop(keeper.await_health(200, "ok")));
    loads.into_iter().for_each(Load::assert_nothing_lost);
}

#[test]
fn mutual_tls_survives_hot_restarts_and_a_new_root() {
    carry_mutual_tls_through_rotations_and_a_new_root("hot-restart");
}

#[test]
fn mutual_tls_survives_rotations_in_place_and_a_new_root() {
    carry_mutual_tls_through_rotations_and_a_new_root("in-place");
}

#[test]
fn a_terminating_gateway_whose_service_has_a_host_name_still_hot_restarts() {
    let (mesh, lab) = (Sidecars::register(), Lab::new());
    let free = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let _external = App::start(free);
    let service = json!({"Service": "billing", "Port": free.port()});
    mesh.consul.put(
        "catalog/register",
        json!({"Node": "external", "Address": "localhost", "Service": service}),
    );
    mesh.consul.put(
        "config",
        json!({"Kind": "terminating-gateway", "Name": "exit", "Services": [{"Name": "billing"}]}),
    );
    let gateway =
        json!({"Name": "exit", "Kind": "terminating-gateway", "Address": lab.ip, "Port": 8443});
    mesh.consul.register(&mesh.token, gateway);
    mesh.register_service(&mesh.web, "web", &["billing"]);
    lab.xds.edit(|stand_in| stand_in.bridge = Some(mesh.consul.grpc()));
    lab.write("token", &mesh.token);
    lab.write_bootstrap("", |bootstrap| {
        bootstrap["node"] = json!({"id": "exit", "cluster": "exit"});
    });
    let _sidecar = mesh.keeper(&mesh.web).start();
    let keeper = mesh.keeper(&lab).args("--gateway terminating --rotation hot-restart").start();
    soon("requests pass", || {
        Connection::open(mesh.tcp()).and_then(|mut open| open.request()).is_ok()
    });
    assert!(lab.admin("/clusters").unwrap().contains("::hostname::localhost"));

    let (load, old) = (Load::without_keep_alive(mesh.tcp()), keeper.envoy());
    lab.write("token", mesh.consul.token());
    keeper.await_successor(old);
    keeper.await_one_generation();
    soon("the new Envoy's leaf has been read", || {
        keeper.status()["leaf_expires_in_seconds"].is_u64()
    });
    assert!(keeper.status()["in_place_because"].is_null());
    load.assert_nothing_lost();
}
