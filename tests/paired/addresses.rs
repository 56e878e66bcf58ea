//! Every form of admin, agent and listener address.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use lab::gateway::{Gateway, Mode};
use lab::keeper::Routes;
use lab::process::sh;
use lab::*;

use crate::job::{Case, Job, Outcome, isolate, run_table};

const ADMINS: [Case; 12] = [
    ("every IPv4 address", |job| admin(job, socket("0.0.0.0", 19000), "127.0.0.1:19000")),
    ("IPv6", |job| admin(job, socket("::1", 19000), "[::1]:19000")),
    ("every IPv6 address", |job| admin(job, socket("::", 19000), "[::1]:19000")),
    ("IPv4 within IPv6", |job| admin(job, dual("::ffff:127.0.0.1", 19000), "127.0.0.1:19000")),
    ("port 0, as text", |job| admin(job, socket("::1", "0"), "file:admin.txt")),
    ("no port", |job| {
        admin(job, json!({"socket_address": {"address": "127.0.0.1"}}), "file:admin.txt");
        job.outcome = Outcome::Refused;
    }),
    ("a link-local address with its zone", |job| {
        sh("ip address add fe80::1/64 dev lo nodad");
        admin(job, socket("fe80::1%lo", 19000), "[fe80::1%1]:19000");
    }),
    ("a pipe", |job| admin(job, pipe(&job.lab.arg("admin.sock")), &job.lab.arg("admin.sock"))),
    ("an abstract pipe", |job| admin(job, pipe("@admin"), "@admin")),
    ("no admin at all", |job| {
        job.bootstrap.as_object_mut().unwrap().remove("admin");
        job.admin = None;
    }),
    ("a host name", |job| {
        admin(job, socket("localhost", 19000), "127.0.0.1:19000");
        job.outcome = Outcome::Refused;
    }),
    // This case comes last, since it changes the network.
    ("ipv4_compat, where the loopback has no IPv6 address", |job| {
        sh("ip address del ::1/128 dev lo");
        admin(job, dual("::", 19000), "127.0.0.1:19000");
    }),
];

const AGENTS: [Case; 10] = [
    ("IPv6", |job| agent(job, socket("::1", 8502), "[::1]:8502")),
    ("the unspecified address", |job| agent(job, socket("0.0.0.0", "8503"), "127.0.0.1:8503")),
    ("a link-local address with its zone", |job| {
        sh("ip address add fe80::1/64 dev lo nodad");
        agent(job, socket("fe80::1%lo", 8502), "[fe80::1%1]:8502");
    }),
    ("a relative pipe", |job| agent(job, pipe("grpc.sock"), &job.lab.arg("grpc.sock"))),
    ("an abstract pipe", |job| agent(job, pipe("@grpc"), "\0grpc")),
    ("a name in a STRICT_DNS cluster", |job| {
        agent(job, socket("localhost", 8502), "127.0.0.1:8502");
        cluster(job)["type"] = "STRICT_DNS".into();
        cluster(job)["dns_lookup_family"] = "V4_ONLY".into();
    }),
    ("a name in a LOGICAL_DNS cluster", |job| {
        agent(job, socket("localhost", 8502), "127.0.0.1:8502");
        cluster(job)["type"] = "LOGICAL_DNS".into();
        cluster(job)["dns_lookup_family"] = "V4_ONLY".into();
    }),
    ("a name, with name servers of the cluster's own", |job| {
        agent(job, socket("localhost", 8502), "127.0.0.1:8502");
        cluster(job)["type"] = "STRICT_DNS".into();
        cluster(job)["dns_lookup_family"] = "V4_ONLY".into();
        cluster(job)["typed_dns_resolver_config"] = json!({"name": "cares", "typed_config": {
            "@type": "type.googleapis.com/envoy.extensions.network.dns_resolver.cares.v3.CaresDnsResolverConfig",
            "resolvers": [socket("127.0.0.1", 8600)],
        }});
        job.outcome = Outcome::Bare("name servers");
    }),
    ("two endpoints, of which the first is dead", |job| {
        let live = json!({"endpoint": {"address": socket_address(job.lab.xds.address)}});
        let dead = json!({"endpoint": {"address": socket("::1", 1)}});
        cluster(job)["loadAssignment"]["endpoints"][0]["lbEndpoints"] = json!([dead, live]);
    }),
    ("an additional address behind a dead one", |job| {
        let additional = json!([{"address": socket_address(job.lab.xds.address)}]);
        cluster(job)["loadAssignment"]["endpoints"][0]["lbEndpoints"][0]["endpoint"] =
            json!({"address": socket("::1", 1), "additional_addresses": additional});
    }),
];

const LISTENERS: [Case; 3] = [
    ("each form in the bootstrap", |job| {
        listener(job, socket("0.0.0.0", 30001), &["127.0.0.1:30001"]);
        listener(job, socket("::1", 30002), &["[::1]:30002"]);
        listener(job, socket("::", 30003), &["[::1]:30003"]);
        listener(job, dual("::", 30004), &["[::1]:30004", "127.0.0.1:30004"]);
        listener(job, dual("::ffff:127.0.0.1", 30005), &["127.0.0.1:30005"]);
        listener(job, socket("127.0.0.1", 30006), &["127.0.0.1:30006"])["enable_reuse_port"] =
            false.into();
        listener(job, pipe(&job.lab.arg("in.sock")), &[&job.lab.arg("in.sock")]);
        listener(job, pipe("@in"), &["@in"]);
        listener(job, socket("127.0.0.1", 30007), &["127.0.0.1:30007", "[::1]:30008"])["additional_addresses"] =
            json!([{"address": socket("::1", 30008)}]);
    }),
    ("IPv6 from Consul", |job| {
        let at = |address: &str| address.parse().unwrap();
        job.lab.layout =
            Layout { inbound: at("[::1]:21000"), tcp: at("[::]:21001"), ..job.lab.layout };
        job.lab.set_layout(Some(job.lab.layout));
        job.listeners.push("[::1]:21001".into());
    }),
    ("port 0", |job| {
        listener(job, socket("127.0.0.1", 0), &["listener:any"])["name"] = "any".into();
        job.outcome = Outcome::InPlace;
    }),
];

fn socket(host: &str, port: impl Into<Value>) -> Value {
    json!({"socket_address": {"address": host, "port_value": port.into()}})
}

fn dual(host: &str, port: u16) -> Value {
    json!({"socket_address": {"address": host, "port_value": port, "ipv4_compat": true}})
}

fn pipe(path: &str) -> Value {
    json!({"pipe": {"path": path}})
}

fn admin(job: &mut Job, address: Value, reached_at: &str) {
    job.bootstrap["admin"]["address"] = address;
    job.add_args(&["--admin-address-path", "admin.txt"]);
    job.admin = Some(reached_at.into());
    // With a client to count, a connection to the admin API that is taken for one shows.
    job.listeners.push(job.lab.layout.tcp.to_string());
}

/// Gives the bootstrap this address for Consul, and has the stand-in listen on `bound_to`.
fn agent(job: &mut Job, address: Value, bound_to: &str) {
    *agent_address(&mut job.bootstrap) = address;
    job.pipes.push(if bound_to.starts_with(['/', '\0']) {
        Gateway::unix(&job.lab.xds, bound_to.as_ref(), Mode::Pass)
    } else {
        Gateway::tcp(&job.lab.xds, bound_to, Mode::Pass)
    });
}

fn cluster(job: &mut Job) -> &mut Value {
    &mut job.bootstrap["static_resources"]["clusters"][0]
}

/// Adds a listener that leads to the application, and returns it.
pub fn listener<'a>(job: &'a mut Job, address: Value, reached_at: &[&str]) -> &'a mut Value {
    job.listeners.extend(reached_at.iter().map(|at| at.to_string()));
    let kind = "type.googleapis.com/envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy";
    let proxy = json!({"@type": kind, "stat_prefix": "static", "cluster": "app"});
    let chain = json!({"filters": [{"name": "tcp", "typed_config": proxy}]});
    let statics = job.bootstrap["static_resources"].as_object_mut().unwrap();
    let listeners = statics.entry("listeners").or_insert(json!([])).as_array_mut().unwrap();
    listeners.push(json!({"address": address, "filter_chains": [chain]}));
    listeners.last_mut().unwrap()
}

#[test]
fn every_admin_address_that_envoy_takes_works_under_the_keeper() {
    run_table(&ADMINS);
}

#[test]
fn every_agent_address_that_envoy_takes_works_under_the_keeper() {
    run_table(&AGENTS);
}

#[test]
fn every_listener_address_that_envoy_takes_works_under_the_keeper() {
    run_table(&LISTENERS);
}

#[test]
fn a_bootstrap_without_an_admin_address_gets_a_private_socket_that_goes_with_the_keeper() {
    isolate();
    let lab = Lab::new();
    lab.write_bootstrap(FIRST, |bootstrap| bootstrap["admin"] = json!({}));
    let keeper = lab.keeper().start();
    let admin = keeper.generations()[0]["admin"].as_str().unwrap().replace("unix://", "");
    assert_eq!(fs::metadata(&admin).unwrap().permissions().mode() & 0o777, 0o600);
    drop(keeper);
    assert!(fs::metadata(&admin).is_err());
}

#[test]
fn nomads_keeper_port_answers_on_ipv4_and_on_ipv6() {
    isolate();
    // With this setting, a socket takes IPv4 too only if it asks for that.
    sh("echo 1 >/proc/sys/net/ipv6/bindv6only");
    let lab = Lab::new();
    let _keeper = lab.keeper().option("LISTEN", "").env("NOMAD_PORT_keeper", 20400).start();
    assert!(Routes("[::1]:20400".parse().unwrap()).is_ready());
}
