use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, TcpListener};

use lab::consul::Consul;
use lab::pki::Ca;
use lab::*;

#[test]
fn an_agent_that_has_lost_its_servers_shows_with_consuls_words() {
    let lab = Lab::new();
    let elsewhere = Ipv4Addr::from_bits(lab.ip.to_bits() ^ 0x100).into();
    let mut server = Consul::server(elsewhere, &lab.path("server"), json!({}));
    let _agent = Consul::client(lab.ip.into(), &lab.path("agent"), &server);
    let keeper = lab.keeper().args(crate::http(&lab)).start();
    let load = lab.load();
    server.process.kill();
    within(secs(60), "Consul's words show", || {
        keeper.get("/health").1.contains("No known Consul servers")
    });
    keeper.await_health(200, "consul_unreachable");
    let _server =
        Consul::server(elsewhere, &lab.path("server-again"), json!({"retry_join": [lab.ip]}));
    keeper.await_health_within(secs(60), 200, "ok");
    load.assert_nothing_lost();
}

#[test]
fn real_consul_is_reached_over_tls_and_over_a_unix_socket() {
    let lab = Lab::new();
    let ca = Ca::named("consul");
    for (name, pair) in [("server", ca.issue("server.dc1.consul")), ("client", ca.issue("client"))]
    {
        lab.write(&format!("{name}.pem"), pair.certificate);
        lab.write(&format!("{name}.key"), pair.key);
    }
    lab.write("cas/ca.pem", ca.pem());
    let socket = format!("unix://{}", lab.arg("http.sock"));
    let consul = lab.consul_with(json!({
        "ports": {"https": 8501},
        "addresses": {"http": format!("{} {socket}", lab.ip)},
        "ca_file": lab.path("cas/ca.pem"),
        "cert_file": lab.path("server.pem"),
        "key_file": lab.path("server.key"),
        "verify_incoming_https": true,
    }));
    let token = consul.token();
    lab.register(&consul, &token, json!({}));
    let base = || {
        let flags = format!(
            "--sidecar-for web --grpc-addr http://{} --admin-bind {}",
            lab.xds.address,
            lab.at(19000)
        );
        lab.bare_keeper()
            .args(flags)
            .env("CONSUL_HTTP_TOKEN", &token)
            .env("HTTP_PROXY", format!("http://{}", lab.at(1)))
    };
    let tls = || {
        (base().env("CONSUL_HTTP_ADDR", lab.at(8501)).env("CONSUL_HTTP_SSL", "true"))
            .env("CONSUL_CLIENT_CERT", "client.pem")
            .env("CONSUL_CLIENT_KEY", "client.key")
    };
    drop(base().env("CONSUL_HTTP_ADDR", &socket).start());
    drop(
        tls()
            .env("CONSUL_CAPATH", "cas")
            .env("CONSUL_TLS_SERVER_NAME", "server.dc1.consul")
            .start(),
    );
    drop(tls().env("CONSUL_HTTP_SSL_VERIFY", "false").start());
    tls()
        .env("CONSUL_CACERT", "cas/ca.pem")
        .spawn()
        .await_condition("starting", "not valid for name");

    // Consul 1.8 has no xDS v3, but it says so only after TLS and HTTP/2 have worked.
    let grpc = format!(
        "--grpc-addr https://{} --ca-file cas/ca.pem --tls-server-name server.dc1.consul",
        lab.at(8503)
    );
    let keeper = lab.keeper().args(grpc).spawn();
    keeper.await_condition("consul_unreachable", "AggregatedDiscoveryService (code 12)");
}

/// Namespaces and partitions need Consul Enterprise, so this looks at the request itself.
#[test]
fn namespace_partition_and_password_go_with_each_request() {
    let lab = Lab::new();
    let listener = TcpListener::bind(lab.at(8500)).unwrap();
    let launch = lab
        .keeper()
        .args(crate::http(&lab))
        .args("--namespace a&b")
        .env("CONSUL_PARTITION", "west");
    let _keeper = launch.env("CONSUL_HTTP_AUTH", "user:pass").spawn();
    let lines = BufReader::new(listener.accept().unwrap().0).lines().map(Result::unwrap);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    assert!(head[0].contains("?ns=a%26b&partition=west "), "{head:?}");
    assert!(head.contains(&"authorization: Basic dXNlcjpwYXNz".into()), "{head:?}");
}
