//! Envoy reads neither Consul's variables nor Nomad's, so none may keep a job from serving.

use lab::*;

use crate::job::{Case, isolate, run_table};

const CONSULS: [Case; 3] = [
    ("a bad address", |job| job.variables.push(("CONSUL_HTTP_ADDR", "tcp://127.0.0.1:8500"))),
    ("a certificate without a key", |job| job.variables.push(("CONSUL_CLIENT_CERT", "web.pem"))),
    ("a CA that is no CA", |job| job.variables.push(("CONSUL_CACERT", "bootstrap.json"))),
];

#[test]
fn a_bad_variable_of_consuls_does_not_stop_a_swapped_job() {
    run_table(&CONSULS);
}

#[test]
fn the_keeper_leaves_its_default_port_to_a_job_that_nomad_has_given_it() {
    isolate();
    let mut lab = Lab::new();
    lab.layout.inbound = "127.0.0.1:20400".parse().unwrap();
    lab.set_layout(Some(lab.layout));
    let launch = lab.keeper().option("LISTEN", "").env("NOMAD_PORT_connect_proxy_web", 20400);
    let keeper = launch.spawn();
    keeper.await_log("health is passing");
    assert!(traffic::edition(lab.layout.inbound).is_some());
}
