//! The settings that would spoil a rotation.

use keeper_core::source::SourceKind;
use keeper_host::consul::acl::Reads;
use keeper_host::hcl::Block;
use keeper_host::report::Finding;

use super::assert_lines;
use super::fixtures::*;
use crate::agents::Nomad;
use crate::inventory::Inventory;
use crate::origin::Origin;
use crate::spoilers::{of_a_restart, of_the_token, sidecars};

/// This Nomad passes a token on to a proxy only from its environment.
const OLDER: [u32; 3] = [1, 11, 2];
/// This one passes on none.
const NEWER: [u32; 3] = [1, 11, 3];

#[track_caller]
fn check(findings: Vec<Finding>, expected: &[&str]) {
    assert_lines(findings.iter().map(ToString::to_string).collect(), expected);
}

fn configured(text: &str) -> Nomad {
    Nomad { agent: agent(1, "nomad.hcl", text), ..nomad("new") }
}

fn of_sidecars(node: Inventory, version: [u32; 3], unreadable: &[&str]) -> Vec<Finding> {
    let unreadable: Vec<String> = unreadable.iter().map(ToString::to_string).collect();
    vec![sidecars(&node, node.client.as_ref().unwrap(), version, &unreadable)]
}

#[test]
fn a_restart_that_would_cost_allocations_fails() {
    check(of_a_restart(&nomad("new"), false), &[]);
    let drains = configured(r#"client { drain_on_shutdown { deadline = "1h" } }"#);
    check(of_a_restart(&drains, false), &["FAIL restart…drain_on_shutdown"]);
    check(of_a_restart(&Nomad { is_dev: true, ..nomad("new") }, false), &["FAIL restart…-dev"]);
}

#[test]
fn a_unit_that_ends_the_executors_and_settings_that_are_not_known_are_warnings() {
    check(of_a_restart(&nomad("new"), true), &["warn restart…KillMode=process"]);
    let changed = node().with_changed_settings().client.unwrap();
    check(of_a_restart(&changed, false), &["warn restart…nomad.hcl has changed"]);
}

#[test]
fn leaving_the_cluster_matters_only_to_a_server() {
    let server = |text| Nomad { is_server: true, ..configured(text) };
    check(of_a_restart(&server(""), false), &[]);
    for text in ["leave_on_terminate = true", "leave_on_interrupt = true"] {
        check(of_a_restart(&server(text), false), &["warn restart…leaves its cluster"]);
        check(of_a_restart(&configured(text), false), &[]);
    }
}

#[test]
fn what_would_keep_the_next_token_from_nomad_is_named() {
    check(of_the_token(&node()), &[]);
    let overridden = node().with_nomad(|nomad| nomad.environment_token = Some(token("next")));
    check(of_the_token(&overridden), &["FAIL token…ignores its CONSUL_HTTP_TOKEN…nomad.hcl"]);
    check(of_the_token(&node().with_token_file("next", 1999)), &["warn token…nomad.env"]);
}

const SOME_NODES: Reads = Reads { nodes: false, ..Reads::ALL };
const SOME_SERVICES: Reads = Reads { services: false, ..Reads::ALL };

#[test]
fn a_next_token_that_is_dead_or_reads_less_fails_before_the_restart() {
    check(
        of_the_token(&node().with_token_file("dead", 1999)),
        &["FAIL token…before Nomad restarts"],
    );
    for (present, next, line) in [
        (Reads::ALL, Some(SOME_NODES), "FAIL token…give it service:read and node:read"),
        (Reads::ALL, Some(SOME_SERVICES), "FAIL token…give it service:read and node:read"),
        (Reads::ALL, Some(Reads::ALL), "warn token"),
        (Reads::ALL, None, "warn token"),
    ] {
        let node = node().with_token_file("next", 1999);
        let node = node.with_info("new", |info| info.reads = Some(present));
        check(of_the_token(&node.with_info("next", |info| info.reads = next)), &[line]);
    }
}

#[test]
fn a_token_reads_less_only_if_it_lacks_what_the_other_has() {
    assert!(SOME_NODES.lacks_some_of(SOME_SERVICES) && SOME_SERVICES.lacks_some_of(SOME_NODES));
    assert!(!SOME_NODES.lacks_some_of(SOME_NODES) && !Reads::ALL.lacks_some_of(SOME_SERVICES));
}

#[test]
fn a_present_token_that_reads_only_some_nodes_is_a_warning_where_proxies_are_on_it() {
    let narrow = || node().with_info("new", |info| info.reads = Some(SOME_NODES));
    check(of_the_token(&narrow()), &["warn token…node:read on everything"]);
    check(of_the_token(&narrow().without_services()), &[]);
}

#[test]
fn blocked_endpoints_would_hide_the_tokens_expiry() {
    let blocked = node().with_info("new", |info| info.is_blocked = true);
    check(of_the_token(&blocked), &["warn token…block_endpoints"]);
}

#[test]
fn a_doubt_that_release_would_have_about_consul_is_told_beforehand() {
    let hidden = || node().without_agent_token();
    check(of_the_token(&hidden()), &["warn token…Consul: …enable_token_persistence"]);
    check(of_the_token(&hidden().with_nomad_on_default("new")), &[]);
    // The doctor has other lines for these two.
    check(of_the_token(&node().with(|node| node.consuls_tokens.push(token("new")))), &[]);
    check(of_the_token(&Inventory { consul: None, ..node() }), &[]);
}

#[test]
fn the_sidecars_pass_if_they_follow_nomads_token() {
    let on_default = node().with_nomad_on_default("new");
    check(of_sidecars(on_default, NEWER, &[]), &["ok   sidecars…default token"]);
    let from_variable = || node().with_nomad(|nomad| nomad.tokens[0].origin = Origin::Variable);
    check(of_sidecars(from_variable(), OLDER, &["web"]), &["ok   sidecars…in their bootstraps"]);
    check(of_sidecars(from_variable(), NEWER, &[]), &["warn sidecars…--agent-token-file"]);
}

#[test]
fn moving_the_token_is_advised_only_where_nomad_would_pass_it_on() {
    let is_advised =
        |version| of_sidecars(node(), version, &[])[0].detail.contains("CONSUL_HTTP_TOKEN");
    assert_eq!([OLDER, NEWER].map(is_advised), [true, false]);
}

#[test]
fn the_sidecars_pass_if_workload_identity_is_in_use_and_none_lacks_it() {
    let identity = Block::parse(r#"consul { service_identity { aud = ["consul.io"] } }"#).unwrap();
    let empty = || node().without_services();
    let passing = [
        node().with_bootstrap("workload", 1001),
        node().with_service(PROXY, "workload"),
        empty().with_service(WEB, "workload"),
        empty().with_server("new", |server| server.agent.settings = identity),
    ];
    for node in passing {
        check(of_sidecars(node, NEWER, &["web"]), &["ok   sidecars…only workload tokens"]);
    }
    check(of_sidecars(empty(), NEWER, &[]), &["warn sidecars"]);
    check(of_sidecars(node().with_service(WEB, "workload"), NEWER, &[]), &["warn sidecars"]);
}

#[test]
fn a_sidecar_that_could_not_start_fails_unless_nothing_shows_whether_jobs_get_identities() {
    let hidden = |node| of_sidecars(node, NEWER, &["web", "db"]);
    check(hidden(node()), &["FAIL sidecars…service:read on web, db"]);
    let empty = || node().without_services().without_allocations();
    check(hidden(empty()), &["warn sidecars"]);
    check(hidden(empty().with_server("new", |_| {})), &["FAIL sidecars"]);
}

#[test]
fn where_nomad_gives_no_token_each_keeper_needs_a_source() {
    let fed = || node().with_keeper(keeper("new").on("new", SourceKind::AgentTokenFile));
    check(of_sidecars(fed(), NEWER, &[]), &["ok   sidecars…each keeper has one"]);
    let starved = fed().with_keeper(keeper("new").without_source());
    check(of_sidecars(starved, NEWER, &[]), &["FAIL sidecars…--agent-token-file"]);
}
