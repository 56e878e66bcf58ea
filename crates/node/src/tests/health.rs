//! The node's reasons, as the runbook gives them.

use keeper_core::health::Reason::AclNotFound;
use keeper_core::source::TokenFileError;

use super::assert_lines;
use super::fixtures::*;
use crate::health::{conditions, verdict};
use crate::inventory::{Inventory, Unseen};

const NOT_LOADED: &str = "warning token_not_loaded";
const EXPIRING: &str = "warning token_expiring";
const SUPERSEDED: &str = "warning token_superseded";
const NO_KEEPER: &str = "warning no_keeper: the proxy of web in 0e0e0e0e: …the keeper's image";

#[track_caller]
fn check(node: Inventory, expected: &[&str]) {
    assert_lines(conditions(&node).iter().map(ToString::to_string).collect(), expected);
}

fn expiring_at(seconds: u64) -> Inventory {
    node().with_info("new", |info| info.expires = Some(at(seconds)))
}

#[test]
fn a_sound_node_passes() {
    let node = node().with_token_file("new", 900).with_keeper(keeper("new"));
    assert_lines(vec![verdict(&conditions(&node)).to_string()], &["passing ok"]);
}

#[test]
fn the_reasons_come_worst_first_and_the_first_is_the_verdict() {
    let node = expiring_at(2010).with_token_file("dead", 900).with_service(WEB, "old");
    let node =
        node.with_service("db", "dead").with_bare_envoy(1002).with_problem(Unseen::Api, None);
    assert_lines(vec![verdict(&conditions(&node)).to_string()], &["critical acl_not_found"]);
    let unknown = "warning unknown: it is hidden";
    check(node, &["critical acl_not_found", NOT_LOADED, EXPIRING, SUPERSEDED, NO_KEEPER, unknown]);
}

#[test]
fn nomad_a_stream_or_a_registration_on_a_dead_token_is_critical() {
    let critical = |node, detail| check(node, &[&format!("critical acl_not_found: {detail}")]);
    critical(node().without_services().with_nomad_on("dead"), "…restart Nomad with a live one");
    critical(node().with_keeper(keeper("dead").critical(AclNotFound)), "…its own words");
    critical(node().with_service(WEB, "dead"), "web in 0e0e0e0e: it is on the dead token");
    critical(node().with_check("", "disk", "dead"), "the check disk");
    critical(node().with_consuls_file(r#"service { token = "secret-dead" }"#), "…more.hcl");
}

#[test]
fn a_dead_default_token_matters_only_to_a_nomad_that_has_none() {
    let on_default = || node().with_nomad_on(NONE).with_services_on(NONE);
    let kill = |node: &mut Inventory| node.is_default_dead = true;
    check(on_default(), &[]);
    check(on_default().with(kill), &["critical acl_not_found: …default token"]);
    check(node().with(kill), &[]);
}

#[test]
fn a_reason_gives_its_first_holder_and_counts_the_others() {
    let node = node().with_service("a", "dead").with_service("b", "dead").with_service("c", "dead");
    check(node, &["critical acl_not_found: a: …(and 2 more)"]);
}

#[test]
fn nomad_has_a_minute_to_load_its_file() {
    check(node().with_token_file("next", 1941), &[]);
    check(
        node().with_token_file("next", 1940),
        &["warning token_not_loaded: …does not run on…nomad.env"],
    );
    check(node().with_token_file("next", 900).with_nomad_since(1941), &[]);
}

#[test]
fn writing_the_file_again_does_not_start_the_minute_anew() {
    let rewritten = node().with_token_file("next", 1999);
    check(rewritten.with(|node| node.not_loaded_since = Some(at(1940))), &[NOT_LOADED]);
}

#[test]
fn nomad_may_be_down_for_a_minute() {
    let down_since = |time| node().without_nomad().with(|node| node.state_written = Some(at(time)));
    check(down_since(1941), &[]);
    check(down_since(1940), &["warning token_not_loaded: no Nomad client runs"]);
    check(down_since(900).with_token_file("next", 1941), &[]);
    check(node().without_nomad().without_services(), &[]);
}

#[test]
fn the_detail_says_what_keeps_the_file_from_being_loaded() {
    let says = |node, detail| check(node, &[&format!("{NOT_LOADED}: {detail}")]);
    let with_file = |name| node().with_token_file(name, 900);
    let empty = |node: &mut Inventory| {
        node.token_file.as_mut().unwrap().token = Err(TokenFileError::Empty);
    };
    says(with_file("next").with(empty), "…nomad.env is empty");
    says(with_file("dead"), "Consul does not know…write a live one");
    let overridden = with_file("next").with_nomad(|it| it.environment_token = Some(token("next")));
    says(overridden, "Nomad ignores its CONSUL_HTTP_TOKEN…nomad.hcl");
}

#[test]
fn a_dead_token_that_nomad_runs_on_counts_as_loaded() {
    let node = node().without_services().with_nomad_on("dead").with_token_file("dead", 900);
    check(node, &["critical acl_not_found"]);
}

#[test]
fn a_token_that_was_made_after_nomad_began_is_not_loaded() {
    let made_at = |seconds| {
        let node = node().with_token_file("new", 1500).with_changed_settings();
        node.with_info("new", |info| info.created = Some(at(seconds)))
    };
    check(made_at(1006).without_services(), &[NOT_LOADED]);
    // The clock of Consul's servers may be a little ahead.
    check(made_at(1005).without_services(), &[]);
    // A registration on the token shows that Nomad has it after all.
    check(made_at(1006), &[]);
}

#[test]
fn a_changed_file_with_the_services_on_another_token_is_no_rotation_yet() {
    let behind = || node().with_token_file("new", 1500).with_services_on("old");
    check(behind().with_changed_settings(), &[NOT_LOADED]);
    check(behind(), &[SUPERSEDED]);
}

/// The token lives for 1875 s, of which 375 s are left at the look.
#[test]
fn a_token_is_expiring_in_the_last_fifth_of_its_life() {
    check(expiring_at(2376), &[]);
    check(expiring_at(2375), &["warning token_expiring: …1970-01-01T00:39:35Z"]);
}

#[test]
fn only_a_live_token_that_lasts_longer_is_a_successor() {
    let with_file = |name| expiring_at(2010).with_token_file(name, 1999);
    let ending_at = |end| with_file("next").with_info("next", |info| info.expires = Some(at(end)));
    check(with_file("next"), &[]);
    check(ending_at(9000), &[]);
    check(ending_at(2005), &[EXPIRING]);
    check(with_file("new"), &[EXPIRING]);
    check(with_file("dead"), &[EXPIRING]);
}

#[test]
fn a_stream_or_a_registration_has_a_minute_to_leave_the_earlier_token() {
    let service = || node().with_service(WEB, "old");
    check(service().with_nomad_since(1941), &[]);
    check(service().with_nomad_since(1940), &["warning token_superseded: web in…node release"]);
    let stream = || node().with_keeper(keeper("old"));
    check(stream().with_nomad_since(1941), &[]);
    check(stream().with_nomad_since(1940), &["warning token_superseded: connect-proxy-web in"]);
}

#[test]
fn a_new_default_token_starts_the_minute_without_a_restart_of_nomad() {
    let node = node().with_nomad_on_default("next");
    check(node.with_info("next", |info| info.created = Some(at(1941))), &[]);
}

#[test]
fn a_proxy_needs_a_keeper_only_if_it_runs_on_nomads_token() {
    check(node().with_bare_envoy(1002), &[NO_KEEPER]);
    check(node().with_bare_envoy(400), &[SUPERSEDED, NO_KEEPER]);
    check(node().with_bare_envoy(1002).with_bootstrap("workload", 1001), &[]);
    check(node().with_bare_envoy(1002).with_bootstrap(NONE, 1001), &[]);
    check(node().with_service("db-sidecar-proxy", "next"), &[]);
}

#[test]
fn an_envoy_that_is_no_younger_than_its_bootstrap_may_have_read_a_token() {
    for started in [900, 1001] {
        check(node().with_bare_envoy(started).with_bootstrap(NONE, 1001), &[NO_KEEPER]);
    }
}

#[test]
fn a_task_has_a_minute_to_show_its_keeper() {
    check(node().with_process(place(TASK), 1941), &[]);
    check(node().with_process(place(TASK), 1940), &[NO_KEEPER]);
    check(node().with_process(place(TASK), 1940).without_nomad(), &[NOT_LOADED]);
}

#[test]
fn what_cannot_be_seen_is_a_warning() {
    let unknown = |node, detail| check(node, &[&format!("warning unknown: {detail}")]);
    unknown(node().without_allocations(), "…--nomad-alloc-dir");
    unknown(node().with_keeper(silent_keeper()), "…its keeper does not answer (it timed out)");
    unknown(node().with_nomad(|it| it.agent.unreadable.push("a file".into())), "Nomad: a file");
    let mut unread = node();
    unread.consul.as_mut().unwrap().unreadable.push("a file".into());
    unknown(unread, "Consul: a file");
    unknown(Inventory { consul: None, ..node() }, "Consul: no agent is seen");
    unknown(
        node().with_nomad(|it| {
            it.tokens.clear();
            it.agent.unreadable.push("a file".into());
        }),
        "Nomad: a file",
    );
    unknown(node().with_nomad_on(NONE), "Nomad: its services are on a token that is in none");
}
