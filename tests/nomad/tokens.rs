//! Nomad's token, where it is not a plain one in Nomad's environment.

use lab::nomad::Cluster;
use lab::pki::Issuer;
use lab::*;

use crate::node::{self, run, unchanged_job};

#[test]
fn a_nomad_on_consuls_default_token_follows_that_token() {
    let mut cluster = Cluster::durable();
    let old = std::mem::take(&mut cluster.token);
    cluster.restart_client();
    // Consul's `token/self` has the same words for no default token as for a dead one.
    cluster.await_node("status", |status, _| status == 0);
    let set_default =
        |token: &str| cluster.consul.put("agent/token/default", json!({"Token": token}));
    set_default(&old);
    // The stand-in knows no default token.
    cluster.xds.edit(|mesh| mesh.acls_off = true);
    run(&cluster, &unchanged_job(&cluster, "", ""));
    let (status, said) = node::release(&cluster, &old, "0s");
    assert!(status == 1 && said.contains("default token") && !said.contains("as root"), "{said}");

    let new = cluster.consul.token();
    set_default(&new);
    let (status, said) = node::release(&cluster, &old, "90s");
    assert_eq!(status, 0, "{said}");
    cluster.consul.revoke(&old);
    node::assert_failing_checks_arrive(&cluster);
    cluster.consul.revoke(&new);
    cluster.await_node("status", |_, said| said.contains("critical acl_not_found: Nomad works on"));
}

/// Consul 1.8 has no templated policies. A role and a workload's description look as much like one.
#[test]
fn a_token_from_a_login_is_no_workloads_once_nomad_has_run_on_it() {
    let (mut cluster, issuer) = (Cluster::durable(), Issuer::default());
    let keys = json!({"JWTValidationPubKeys": [issuer.public_key()], "JWTSupportedAlgs": ["ES256"],
        "BoundAudiences": ["envoy-keeper"]});
    cluster.consul.auth_method("clients", "", keys);
    cluster.consul.put("acl/role", json!({"Name": "client", "Policies": [{"Name": "mesh"}]}));
    cluster.consul.put(
        "acl/binding-rule",
        json!({"AuthMethod": "clients", "BindType": "role", "BindName": "client"}),
    );
    run(&cluster, &unchanged_job(&cluster, "", ""));
    let _watch = cluster.watch();
    for _ in 0..2 {
        let login = json!({"AuthMethod": "clients", "BearerToken": issuer.jwt(3600), "Meta": {"requested_by": "nomad_service_web"}});
        let (_, made) = cluster.consul.send(consul::Method::POST, "acl/login", "", &login);
        let next = made["SecretID"].as_str().unwrap().to_owned();
        let old = std::mem::replace(&mut cluster.token, next);
        cluster.write_token_file();
        cluster.restart_client();
        within(secs(70), "the services move", || !cluster.consul.has_saved(&old));
    }
}

#[test]
fn release_judges_a_stream_that_no_registration_shows() {
    let mut cluster = Cluster::durable();
    let identity = node::workload_identity(&cluster);
    let job = crate::job(&cluster, &crate::bare_envoy(), identity);
    run(&cluster, &node::with_plain_service(&job, identity));
    let (status, said) = cluster.node("release --json");
    assert!(status == 0 && said.contains("\"safe\": false"), "{said}");
    // This Nomad gives its own token to the stream, though the services are on workload tokens.
    cluster.await_node("status", |_, said| said.contains("warning no_keeper"));
    cluster.rotate_agent_token();
    let (status, said) = cluster.node("release --timeout 0s");
    assert!(status == 1 && said.contains("nomad alloc restart -task connect-proxy-web"), "{said}");

    cluster.hide_token = true;
    cluster.restart_client();
    crate::doctor::replace(&cluster, &node::with_plain_service(&job, identity));
    let says = |line: &str| line.starts_with("ok   proxy") && line.contains("needs no keeper");
    let said = cluster.await_node("doctor", |status, said| status == 0 && said.lines().any(says));
    assert!(!said.contains("no_keeper"), "{said}");
}

#[test]
fn a_job_that_works_on_consuls_default_token_needs_no_change_on_nomad_1_11_3() {
    let program = tool("nomad-1.11.3");
    let mut cluster = Cluster::durable();
    cluster.program = program;
    cluster.restart_client();
    cluster.consul.put("agent/token/default", json!({"Token": cluster.consul.token()}));
    // The stand-in knows no default token.
    cluster.xds.edit(|mesh| mesh.acls_off = true);
    run(&cluster, &unchanged_job(&cluster, "", ""));
    let _watch = cluster.watch();
    cluster.await_node("doctor", |status, _| status == 0);
    let old = cluster.rotate_agent_token();
    let (status, said) = node::release(&cluster, &old, "90s");
    assert_eq!(status, 0, "{said}");
    cluster.consul.revoke(&old);
    cluster.assert_updates_arrive();
    node::assert_failing_checks_arrive(&cluster);
}
