//! The manual's recipe for rotating without Nomad, run from its own text with real Vault.

use std::fs;
use std::net::UdpSocket;
use std::os::unix::fs::{MetadataExt, symlink};
use std::process::Command;

use lab::consul::Consul;
use lab::traffic::{App, Load};
use lab::*;

/// Whether Consul's DNS gives an address for `web`.
fn resolves() -> bool {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(SOON)).unwrap();
    let question = b"\0\x01\0\0\0\x01\0\0\0\0\0\0\x03web\x07service\x06consul\0\0\x01\0\x01";
    socket.send_to(question, "127.0.0.1:8600").unwrap();
    let mut answer = [0; 512];
    socket.recv(&mut answer).unwrap();
    answer[7] > 0
}

/// `variant` is the number of the manual's template for the service's definition.
fn follow_the_recipe(variant: usize, user: (&str, u32)) {
    let [vault, program] = ["vault", "consul"].map(tool);
    host::isolate();
    let lab = Lab::new();
    let mut consul = Consul::durable([127, 0, 0, 1].into(), &lab.path("consul"));
    consul.set_anonymous_rules(
        r#"service_prefix "" { policy = "read" } node_prefix "" { policy = "read" }"#,
    );
    consul.configure(&json!({"ports": {"dns": 8600}}));
    consul.restart();
    lab.xds.edit(|mesh| mesh.bridge = Some(consul.grpc()));
    lab.write("consul/reload.token", consul.token_with(r#"agent_prefix "" { policy = "write" }"#));
    lab.write(
        "passwd",
        fs::read_to_string("/etc/passwd").unwrap() + "envoy-keeper:x:987:987::/:/bin/false\n",
    );
    process::sh(&format!("mount --bind {} /etc/passwd", lab.arg("passwd")));
    fs::create_dir(lab.path("vault")).unwrap();
    symlink(program, lab.path("vault/consul")).unwrap();

    let blocks = vault::templates_in("docs/standalone.md");
    let templates = [&blocks[0], &blocks[variant]].map(String::as_str).concat();
    let templates = (templates.replace("/run/consul-tokens", &lab.arg("tokens")))
        .replace("/etc/consul.d", &lab.arg("consul"))
        .replace("\"envoy-keeper\"", &format!("{:?}", user.0));
    let app = App::start(([127, 0, 0, 1], 8080).into());
    let _vault =
        vault::start(|| Command::new(&vault), &lab.path("vault"), &consul, "web", &templates);
    let options = "--sidecar-for web --token-file tokens/web";
    let keeper = lab.bare_keeper().args(options).env("CONSUL_GRPC_ADDR", lab.xds.address).spawn();
    keeper.await_health_within(secs(60), 200, "ok");

    // A second service calls `web` through the mesh.
    let (caller, token) = (Lab::new(), consul.token());
    let upstream = json!({"DestinationName": "web", "LocalBindPort": 9191});
    let sidecar = json!({"Port": 21500, "Proxy": {"Upstreams": [upstream]}});
    consul.register(&token, json!({"Name": "caller", "Connect": {"SidecarService": sidecar}}));
    caller.xds.edit(|mesh| mesh.bridge = Some(consul.grpc()));
    caller.write_bootstrap(&token, |bootstrap| {
        bootstrap["node"]["id"] = "caller-sidecar-proxy".into();
    });
    let _callers = caller.keeper().start();
    let upstream = ([127, 0, 0, 1], 9191).into();
    within(secs(60), "the mesh reaches it", || traffic::get("http://127.0.0.1:9191").is_some());
    let load = Load::without_keep_alive(upstream);

    let mut leases: Vec<String> = Vec::new();
    within(secs(240), "Vault has revoked three leases", || {
        let token = fs::read_to_string(lab.path("tokens/web")).unwrap();
        if !leases.contains(&token) {
            leases.push(token);
        }
        assert!(keeper.has_health(200, "ok"), "{}", keeper.status());
        leases.len() > 3 && !consul.knows(&leases[2])
    });
    assert_eq!(fs::metadata(lab.path("tokens/web")).unwrap().uid(), user.1);
    throughout(secs(12), "the keeper has no cause to write", || {
        keeper.status()["registration"]["state"] == "untouched"
    });
    load.assert_nothing_lost();
    assert!(resolves());
    drop(app);
    within(secs(30), "DNS and the mesh drop a dead application", || {
        !resolves() && consul.in_mesh("web") == 0
    });
}

#[test]
fn for_the_unit_and_a_service_from_the_api() {
    follow_the_recipe(1, ("envoy-keeper", 987));
}

#[test]
fn for_a_container_and_a_service_in_consuls_configuration() {
    follow_the_recipe(2, ("101", 101));
}
