//! The token rotates while a server that Envoy depends on, other than Consul, is down.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use lab::dns::NameServer;
use lab::gateway::{Gateway, Mode};
use lab::pki::{Ca, Issuer};
use lab::xds::{Feature, SERVER, sds};
use lab::*;

use crate::{Side, compare_prepared};

const PLAIN: [&str; 2] = [":"; 2];

impl Side<'_> {
    /// Rotates, and checks that the child waits for what is `missing` until `mend` brings it back.
    fn rotate_with_child_held(&self, missing: &str, mend: impl FnOnce()) {
        self.rotate();
        // Without the comparison, the child would have taken over by now.
        self.endure(secs(5));
        if let Some(keeper) = &self.keeper {
            keeper.await_condition("restart_pending", missing);
            assert!(self.lab.xds.feeds_only("second") && keeper.is_ready());
        }
        mend();
        if let Some(keeper) = &self.keeper {
            within(secs(60), "the child takes over", || keeper.envoy() != self.envoy);
        }
    }

    fn rotate_in_place(&self, because: &str) {
        self.rotate();
        self.endure(secs(3));
        if let Some(keeper) = &self.keeper {
            soon("the token has moved", || self.lab.xds.feeds_only("second"));
            keeper.await_in_place(because);
            assert_eq!(keeper.envoys(), [self.envoy]);
            keeper.await_health(200, "ok");
        }
    }
}

fn by_dns(lab: &Lab, is_strict: bool, hostnames: &[&'static str]) -> NameServer {
    lab.switch_on([Feature::Dns { is_strict, hostnames: hostnames.into() }]);
    NameServer::start(lab, &["a.test", "b.test"])
}

#[test]
fn dns_for_a_logical_dns_cluster() {
    compare_prepared(
        PLAIN,
        |lab| by_dns(lab, false, &["a.test"]),
        |side, dns| {
            dns.answer_only(&[]);
            side.rotate_with_child_held("a.test", || dns.answer_only(&["a.test"]));
        },
    );
}

/// The child does not wait for a name that the parent never resolved.
#[test]
fn dns_for_one_name_of_a_strict_dns_cluster() {
    let prepare = |lab: &Lab| by_dns(lab, true, &["a.test", "b.test", "never.test"]);
    compare_prepared(PLAIN, prepare, |side, dns| {
        dns.answer_only(&["a.test"]);
        side.rotate_with_child_held("b.test", || dns.answer_only(&["a.test", "b.test"]));
    });
}

#[test]
fn dns_through_a_child_that_gives_up() {
    let setups = ["export ENVOY_KEEPER_RESTART_TIMEOUT=3s"; 2];
    compare_prepared(
        setups,
        |lab| by_dns(lab, false, &["a.test"]),
        |side, dns| {
            dns.answer_only(&[]);
            side.rotate_with_child_held("a.test", || {
                side.endure(secs(3));
                dns.answer_only(&["a.test"]);
            });
        },
    );
}

#[test]
fn an_sds_server() {
    let serve = |lab: &Lab| Gateway::tcp_to(&lab.xds, lab.at(8600), lab.at(8601), Mode::Pass);
    let prepare = |lab: &Lab| {
        sds::serve(&lab.xds, lab.at(8601), &Ca::named("sds").issue("web"));
        lab.write_bootstrap(FIRST, |bootstrap| {
            let mut cluster = bootstrap["static_resources"]["clusters"][0].clone();
            cluster["name"] = "sds".into();
            cluster["loadAssignment"]["endpoints"][0]["lbEndpoints"][0]["endpoint"]["address"] =
                socket_address(lab.at(8600));
            bootstrap["static_resources"]["clusters"].as_array_mut().unwrap().push(cluster);
            bootstrap["stats_config"] = json!({"stats_matcher": {"reject_all": true}});
        });
        lab.switch_on([Feature::Sds(lab.at(8443))]);
        serve(lab)
    };
    compare_prepared(PLAIN, prepare, |side, server| {
        drop(server);
        let mut back = None;
        side.rotate_with_child_held("the secret certificate", || back = Some(serve(side.lab)));
    });
}

/// Starts a server that answers every request with `body`, until the returned flag is cleared.
fn serve(lab: &Lab, body: Vec<u8>) -> Arc<AtomicBool> {
    let (listener, is_up) = (TcpListener::bind(lab.at(8600)).unwrap(), Arc::new(true.into()));
    let flag: Arc<AtomicBool> = Arc::clone(&is_up);
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten().take_while(|_| flag.load(Relaxed)) {
            BufReader::new(&socket).lines().map_while(Result::ok).find(String::is_empty);
            let head = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", body.len());
            let _ = socket.write_all(&[head.as_bytes(), &body].concat());
        }
    });
    lab.switch_on([Feature::Server(lab.at(8600))]);
    is_up
}

fn server_uri() -> Value {
    json!({"uri": "http://server/", "cluster": SERVER, "timeout": "5s"})
}

#[test]
fn a_jwks_endpoint() {
    let prepare = |lab: &Lab| {
        let issuer = Issuer::default();
        let is_up = serve(lab, issuer.jwks().to_string().into());
        let header =
            json!({"key": "authorization", "value": format!("Bearer {}", issuer.jwt(3600))});
        let sign = json!({"mutations": {"request_mutations": [{"append": {"header": header}}]}});
        let check = json!({
            "providers": {"lab": {"remote_jwks": {"http_uri": server_uri()}}},
            "rules": [{"match": {"prefix": "/"}, "requires": {"provider_name": "lab"}}],
        });
        lab.switch_on([
            Feature::HttpFilter("extensions.filters.http.header_mutation.v3.HeaderMutation", sign),
            Feature::HttpFilter("extensions.filters.http.jwt_authn.v3.JwtAuthentication", check),
        ]);
        is_up
    };
    compare_prepared(PLAIN, prepare, |side, is_up| {
        is_up.store(false, Relaxed);
        side.rotate_in_place("the extension envoy.extensions.filters.http.");
    });
}

/// The smallest Wasm plugin that Envoy accepts has a memory, the ABI's marker and an allocator.
const PLUGIN: &[u8] = b"\0asm\x01\0\0\0\
    \x01\x09\x02\x60\0\0\x60\x01\x7f\x01\x7f\
    \x03\x03\x02\0\x01\
    \x05\x03\x01\0\x01\
    \x07\x2d\x03\x06memory\x02\0\x17proxy_abi_version_0_2_1\0\0\x06malloc\0\x01\
    \x0a\x09\x02\x02\0\x0b\x04\0\x41\x08\x0b";

#[test]
fn a_server_of_wasm_code() {
    let prepare = |lab: &Lab| {
        let is_up = serve(lab, PLUGIN.into());
        let code = json!({"remote": {"http_uri": server_uri(), "sha256": sha256(PLUGIN)}});
        let plugin =
            json!({"config": {"vm_config": {"runtime": "envoy.wasm.runtime.v8", "code": code}}});
        lab.switch_on([Feature::HttpFilter("extensions.filters.http.wasm.v3.Wasm", plugin)]);
        is_up
    };
    compare_prepared(PLAIN, prepare, |side, is_up| {
        is_up.store(false, Relaxed);
        side.rotate_in_place("wasm");
    });
}

#[test]
fn servers_that_extensions_call_for_each_request() {
    let grpc = json!({"envoy_grpc": {"cluster_name": SERVER}});
    let fail_open = json!({"grpc_service": grpc, "failure_mode_allow": true});
    let otel = json!({"common_config": {"log_name": "web", "grpc_service": grpc}});
    let zipkin = json!({"collector_cluster": SERVER, "collector_endpoint": "/", "collector_endpoint_version": "HTTP_JSON"});
    let lambda =
        json!({"arn": "arn:aws:lambda:eu-west-1:1:function:web", "payload_passthrough": true});
    let filter = Feature::HttpFilter;
    for (because, feature) in [
        ("ext_authz", filter("extensions.filters.http.ext_authz.v3.ExtAuthz", fail_open.clone())),
        ("ext_proc", filter("extensions.filters.http.ext_proc.v3.ExternalProcessor", fail_open)),
        ("aws_lambda", filter("extensions.filters.http.aws_lambda.v3.Config", lambda)),
        (
            "open_telemetry",
            Feature::AccessLog(
                "extensions.access_loggers.open_telemetry.v3.OpenTelemetryAccessLogConfig",
                otel,
            ),
        ),
        ("Zipkin", Feature::Tracing("config.trace.v3.ZipkinConfig", zipkin)),
        ("health_checks", Feature::HealthChecks),
    ] {
        // Nothing listens at the server's address.
        let prepare = |lab: &Lab| lab.switch_on([Feature::Server(lab.at(8600)), feature.clone()]);
        let setups = ["export AWS_EC2_METADATA_DISABLED=true"; 2];
        compare_prepared(setups, prepare, |side, ()| side.rotate_in_place(because));
    }
}

/// Envoy's CA file is `current/ca.pem`, where `current` is a link to the folder `good`.
fn compare_with_changed_ca(change: fn(&Lab)) {
    let prepare = |lab: &Lab| {
        let ca = Ca::named("external");
        process::sh(&format!("cd {} && mkdir good bad && ln -s good current", lab.arg("")));
        lab.write("good/ca.pem", ca.pem());
        lab.write("bad/ca.pem", Ca::named("another").pem());
        lab.switch_on([Feature::CaFile(lab.at(8443), lab.path("current/ca.pem"))]);
        Gateway::tcp_to(&lab.xds, lab.at(8443), lab.layout.app, ca.server("app", None))
    };
    compare_prepared(PLAIN, prepare, |side, app| {
        // The application must serve until the test has its outcome, and ends with the lab.
        std::mem::forget(app);
        change(side.lab);
        side.rotate_in_place("ca.pem has changed");
    });
}

#[test]
fn a_ca_file_that_has_been_replaced() {
    compare_with_changed_ca(|lab| lab.write("good/ca.pem", Ca::named("another").pem()));
}

#[test]
fn a_link_or_a_folder_on_the_way_to_it_that_has_been_swapped() {
    fn run(lab: &Lab, command: &str) {
        process::sh(&format!("cd {} && {command}", lab.arg("")));
    }
    compare_with_changed_ca(|lab| run(lab, "ln -sfn bad current"));
    compare_with_changed_ca(|lab| run(lab, "mv good old && mv bad good"));
}

#[test]
fn an_instance_that_has_been_ejected() {
    let prepare = |lab: &Lab| lab.switch_on([Feature::SecondInstance(lab.at(8081))]);
    compare_prepared(PLAIN, prepare, |side, ()| side.rotate_in_place("ejected"));
}

#[test]
fn by_default_a_token_does_not_cost_the_admin_port_while_dns_is_down() {
    let prepare = |lab: &Lab| by_dns(lab, false, &["a.test"]);
    compare_prepared(["unset ENVOY_KEEPER_ROTATION"; 2], prepare, |side, dns| {
        dns.answer_only(&[]);
        side.rotate();
        throughout(secs(8), "Envoy is ready", || {
            side.lab.admin("/ready").is_some_and(|state| state.contains("LIVE"))
        });
        side.keeper.iter().for_each(|keeper| keeper.await_in_place("a.test"));
    });
}
