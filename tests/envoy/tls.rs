use lab::gateway::Gateway;
use lab::pki::Ca;
use lab::*;

use crate::{BRISK, tls_socket};

fn write_tls_bootstrap(lab: &Lab, address: Value, pem: String) {
    lab.write_bootstrap(FIRST, |bootstrap| {
        *agent_address(bootstrap) = address;
        bootstrap["static_resources"]["clusters"][0]["transport_socket"] =
            tls_socket(json!({"validation_context": {"trusted_ca": {"inline_string": pem}}}));
    });
}

#[test]
fn the_inline_ca_checks_the_chain_and_a_name_only_when_asked() {
    let lab = Lab::new();
    let ca = Ca::named("ours");
    let _tcp = Gateway::tcp(&lab.xds, lab.at(8600), ca.server("agent.dc1.consul", None));
    let _unix =
        Gateway::unix(&lab.xds, &lab.path("grpc.sock"), ca.server("agent.dc1.consul", None));
    for address in [socket_address(lab.at(8600)), json!({"pipe": {"path": lab.path("grpc.sock")}})]
    {
        write_tls_bootstrap(&lab, address, Ca::named("retired").pem() + &ca.pem());
        drop(lab.keeper().start());
        drop(lab.keeper().args("--tls-server-name agent.dc1.consul").start());
        let keeper = lab.keeper().args("--tls-server-name server.dc1.consul").spawn();
        keeper.await_condition("consul_unreachable", "not valid for name");
    }
}

#[test]
fn a_server_that_the_ca_did_not_sign_never_gets_the_token() {
    let lab = Lab::new();
    let impostor =
        Gateway::tcp(&lab.xds, lab.at(8600), Ca::named("theirs").server("localhost", None));
    write_tls_bootstrap(&lab, socket_address(lab.at(8600)), Ca::named("ours").pem());
    let keeper = lab.keeper().args(BRISK).spawn();
    keeper.await_condition("consul_unreachable", "is not signed by a CA in the bootstrap");
    soon("it has tried several times", || impostor.accepted() > 3);
    assert!(lab.xds.streams().is_empty());
}

#[test]
fn the_flags_check_the_name_show_a_client_certificate_and_pick_up_renewed_files() {
    for unix in [false, true] {
        let lab = Lab::new();
        let serve = |mode| {
            if unix {
                Gateway::unix(&lab.xds, &lab.path("grpc.sock"), mode)
            } else {
                Gateway::tcp(&lab.xds, lab.at(8600), mode)
            }
        };
        let (address, name) = if unix {
            (format!("unix://{}", lab.arg("grpc.sock")), "localhost".to_owned())
        } else {
            (format!("https://{}", lab.at(8600)), lab.ip.to_string())
        };
        let write_client = |ca: &Ca| {
            let pair = ca.issue("client");
            lab.write("client.pem", pair.certificate);
            lab.write("client.key", pair.key);
        };
        let (old, new) = (Ca::named("old"), Ca::named("new"));
        let server = serve(old.server("another.name", Some(&old)));
        let flags = format!(
            "--grpc-addr {address} --ca-file ca.pem --client-cert client.pem --client-key client.key"
        );
        let keeper = lab.keeper().args(BRISK).args(flags).spawn();
        keeper.await_condition("consul_unreachable", "ca.pem does not exist");
        lab.write("ca.pem", old.pem());
        write_client(&old);
        keeper.await_condition("consul_unreachable", "not valid for name");
        drop(server);
        let server = serve(old.server(&name, Some(&old)));
        keeper.await_health(200, "ok");

        drop(server);
        let _server = serve(new.server(&name, Some(&new)));
        lab.write("ca.pem", format!("\u{feff}{}", new.pem().replace('\n', "\r\n")));
        keeper.await_condition("consul_unreachable", "client certificate");
        write_client(&new);
        keeper.await_health(200, "ok");
    }
}

#[test]
fn consul_http_ssl_means_tls_whatever_the_address_says() {
    for (scheme, switch) in [("http://", "true"), ("", "1"), ("", "yes"), ("https://", "false")] {
        let lab = Lab::new();
        let listener = std::net::TcpListener::bind(lab.at(8500)).unwrap();
        let launch = lab.keeper().env("CONSUL_HTTP_ADDR", format!("{scheme}{}", lab.at(8500)));
        let _keeper =
            launch.env("CONSUL_HTTP_SSL", switch).env("CONSUL_HTTP_SSL_VERIFY", "false").spawn();
        let mut first = [0];
        std::io::Read::read_exact(&mut listener.accept().unwrap().0, &mut first).unwrap();
        assert_eq!(first, [0x16], "no TLS handshake with {scheme:?} and {switch}");
    }
}

#[test]
fn a_plain_port_that_gets_tls_is_named_and_never_gets_the_token() {
    let lab = Lab::new();
    lab.write("ca.pem", Ca::named("for HTTP").pem());
    let launch =
        || lab.keeper().env("CONSUL_CACERT", "ca.pem").option("GRPC_ADDR", lab.xds.address);
    let advice = "the port is plain; if that is intended, write the address with http://";
    assert!(launch().doctor().1.contains(advice));
    launch().spawn().await_condition("consul_unreachable", advice);
    assert!(lab.xds.streams().is_empty());
}

#[test]
fn once_the_bootstrap_has_tls_the_old_plain_port_gets_no_token() {
    let lab = Lab::new();
    let keeper = lab.keeper().envoy_args("--disable-hot-restart").start();
    write_tls_bootstrap(&lab, socket_address(lab.at(8600)), Ca::named("ours").pem());
    keeper.await_health(200, "restart_pending");
    lab.supply("second");
    keeper.await_log("is not taken");
    assert!(lab.xds.streams().iter().all(|stream| stream.tokens == [FIRST]));
}
