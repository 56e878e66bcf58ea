//! Whether a proxy's stream is off a token, with a keeper and without one.

use keeper_core::health::Reason;
use keeper_core::source::SourceKind::{AgentTokenFile, Bootstrap, TokenFile};
use keeper_core::status::{Status, StreamState};
use serde_json::json;

use super::assert_lines;
use super::fixtures::*;
use crate::inventory::{Inventory, Unseen};
use crate::keepers::Keeper;
use crate::place::Place;
use crate::socket::SocketError;
use crate::streams::{holders, stale};

const MAY_RUN: &str = "unknown PROXY, the proxy of web in 0e0e0e0e: no keeper is seen to run it";
const RESTART_TASK: &str = "run `nomad alloc restart -task connect-proxy-web 0e0e0e0e`";

/// Checks the streams that hold the token `old`.
#[track_caller]
fn check(node: Inventory, expected: &[&str]) {
    assert_lines(lines_of(holders(&node, &token("old"))), expected);
}

/// Checks the streams that are found with no token named.
#[track_caller]
fn check_stale(node: Inventory, expected: &[&str]) {
    assert_lines(lines_of(stale(&node).into_iter().map(|stale| stale.holder).collect()), expected);
}

fn elsewhere() -> Place {
    Place { allocation: Some("1f1f1f1f".into()), task: TASK.into() }
}

fn retrying(status: &mut Status) {
    status.stream.state = StreamState::Retrying;
}

#[test]
fn a_keeper_is_off_the_token_once_consul_has_answered_it_on_another() {
    check(node().with_keeper(keeper("new")), &[]);
    let unanswered = keeper("new").with(retrying).critical(Reason::NoConfig);
    let expected = "passing unknown PROXY, …has not answered…It says: its own words";
    check(node().with_keeper(unanswered), &[expected]);
}

#[test]
fn a_keeper_on_the_token_is_told_where_the_next_one_must_come_from() {
    let on_old = |keeper| node().with_keeper(keeper);
    let in_file =
        "stream PROXY, connect-proxy-web in 0e0e0e0e: …from token_file; write the new token";
    check(on_old(keeper("old").on("old", TokenFile)), &[in_file]);
    check(on_old(keeper("old")).with_nomad_on("old"), &["stream PROXY…restart Nomad"]);
    check(on_old(keeper("old")), &["stream PROXY…replace the allocation"]);
    check(on_old(keeper("old").without_source()), &["stream PROXY…--agent-token-file"]);
}

#[test]
fn a_keeper_is_waited_for_if_a_source_that_is_as_good_has_another_token() {
    let with = |sources| node().with_keeper(keeper("old").with(|status| status.sources = sources));
    let bootstrap = |tokens| source(Bootstrap, "bootstrap", tokens);
    let file = || source(TokenFile, "a file", &["new"]);
    let trying = "passing stream PROXY…it is trying the next";
    check(with(vec![bootstrap(&["new", "old"])]), &[trying]);
    check(with(vec![file(), bootstrap(&["old"])]), &[trying]);
    check(with(vec![bootstrap(&["old"]), file()]), &["stream PROXY…replace the allocation"]);
}

#[test]
fn a_keeper_is_waited_for_until_a_restarted_nomad_has_written_its_bootstrap() {
    let written = |time| node().with_keeper(keeper("old")).with_bootstrap("old", time);
    check(written(999), &["passing stream PROXY…has yet to write its bootstrap"]);
    check(written(1000), &["stream PROXY"]);
    check(written(999).without_nomad(), &["stream PROXY"]);
}

#[test]
fn a_keeper_that_gets_no_token_from_nomad_needs_its_token_file() {
    let starved = || node().with_keeper(keeper("new").without_source().with(retrying));
    check(starved(), &["unknown PROXY…--agent-token-file"]);
    check(starved().with_nomad_since(1500), &["passing unknown PROXY"]);
}

#[test]
fn an_envoy_whose_template_uses_the_token_holds_it() {
    let using = |name| {
        let token = token(name).to_string();
        let envoy = json!({ "id": 1, "state": "draining", "age_seconds": 9, "token": token });
        let envoy = serde_json::from_value(envoy).unwrap();
        node().with_keeper(keeper("new").with(|status| status.generations.push(envoy)))
    };
    check(using("old"), &["passing stream PROXY…outside xDS"]);
    check(using("new"), &[]);
}

#[test]
fn a_keeper_speaks_only_for_its_own_proxy_in_its_own_allocation() {
    let running = || node().with_process(place(TASK), 1002);
    check(running().with_keeper(Keeper { place: elsewhere(), ..keeper("new") }), &[MAY_RUN]);
    check(
        running().with_keeper(keeper("new").with(|it| it.proxy_id = Some(WEB.into()))),
        &[MAY_RUN],
    );
    check(running().with_keeper(Keeper { has_envoy: false, ..keeper("new") }), &[MAY_RUN]);
}

#[test]
fn a_silent_keeper_is_one_doubt_under_its_proxys_id_or_else_its_sockets() {
    let silent =
        "passing unknown PROXY…does not answer (it timed out)…nomad alloc restart 0e0e0e0e";
    check(node().with_keeper(silent_keeper()), &[silent]);
    let at = |place| node().with_keeper(Keeper { place, ..silent_keeper() });
    check(at(place("db")), &["passing unknown 0e0e0e0e/db, db in 0e0e0e0e: it timed out"]);
    check(at(elsewhere()), &["passing unknown 1f1f1f1f/connect-proxy-web"]);
}

#[test]
fn the_socket_of_a_keeper_that_has_ended_holds_nothing() {
    let ended = Keeper { status: Err(SocketError::Closed), ..silent_keeper() };
    check(node().with(|node| node.keepers.push(ended)), &[]);
}

#[test]
fn a_bare_envoy_is_off_the_token_only_if_it_read_another() {
    let envoy = |started, on| node().with_bare_envoy(started).with_bootstrap(on, 1001);
    check(envoy(1002, "new"), &[]);
    check(envoy(1002, NONE), &[]);
    let both = format!("stream PROXY…restart Nomad with the new token, then {RESTART_TASK}");
    check(envoy(1002, "old"), &[&both]);
    check(envoy(1001, "new"), &[&format!("stream PROXY…may hold the token; {RESTART_TASK}")]);
    check(envoy(900, "workload"), &["unknown PROXY"]);
    check(envoy(1002, "new").with_bare_envoy(900), &["stream PROXY"]);
}

#[test]
fn a_proxy_that_nothing_runs_holds_the_token_only_if_it_would_start_on_it() {
    check(node(), &[]);
    check(node().with_bootstrap("old", 1001), &["stream PROXY…would start on the old token"]);
    check(node().with_bootstrap("old", 999), &["passing stream PROXY"]);
}

#[test]
fn that_nothing_runs_a_proxy_needs_nomad_every_process_and_no_check_that_connects() {
    check(node().without_nomad(), &[MAY_RUN]);
    check(node().with(|node| node.tasks.is_complete = false), &[MAY_RUN]);
    check(node().with_listed_check(PROXY, "tcp", true), &["…no keeper is seen to run it"]);
    check(node().with_listed_check(PROXY, "tcp", false).with_listed_check(WEB, "tcp", true), &[]);
}

#[test]
fn only_a_process_of_the_proxys_own_task_may_run_it() {
    check(node().with_process(place(TASK), 1940), &[MAY_RUN]);
    check(node().with_process(place(TASK), 1941), &[&format!("passing {MAY_RUN}")]);
    check(node().with_process(place("web"), 1002).with_process(elsewhere(), 1002), &[]);
}

#[test]
fn without_its_bootstrap_a_proxy_may_be_run_by_any_proxy_task_that_has_no_other() {
    let running = |task| {
        let node = node().with_process(place(task), 1002);
        node.with(|node| node.allocations.get_mut(ALLOCATION).unwrap()[0].proxy_id = "db".into())
    };
    check(running("connect-proxy-api"), &[MAY_RUN]);
    check(running("custom").with(|node| node.tasks.processes[0].is_proxy = true), &[MAY_RUN]);
    check(running("custom"), &[]);
    check(running(TASK), &[]);
}

#[test]
fn a_proxy_outside_nomad_is_a_doubt_unless_a_units_keeper_answers_for_it() {
    let registered = || node().with_service("db-sidecar-proxy", "new");
    check(registered(), &["unknown db-sidecar-proxy…the keeper's unit"]);
    let of_unit = |on| {
        let keeper = keeper(on).with(|status| status.proxy_id = Some("db-sidecar-proxy".into()));
        Keeper { place: Place { allocation: None, task: "db".into() }, ..keeper }
    };
    check(registered().with_keeper(of_unit("new")), &[]);
    check(registered().with_keeper(of_unit("old")), &["stream db-sidecar-proxy, db: "]);
}

#[test]
fn a_missing_allocation_is_a_doubt_unless_a_problem_gives_the_cause() {
    let missing = || node().without_allocations();
    check(missing(), &["unknown PROXY…/opt/alloc; correct --nomad-alloc-dir"]);
    check(missing().with_problem(Unseen::Api, None), &["unknown PROXY"]);
    check(missing().with_problem(Unseen::Allocations, None), &[]);
}

#[test]
fn a_keeper_that_nomad_feeds_is_stale_on_any_token_but_nomads_present_or_next() {
    check_stale(node().with_keeper(keeper("new")), &[]);
    check_stale(node().with_keeper(keeper("next")).with_token_file("next", 1999), &[]);
    check_stale(node().with_keeper(keeper("old")), &["stream PROXY"]);
    check_stale(node().with_keeper(keeper("old").on("old", AgentTokenFile)), &["stream PROXY"]);
    check_stale(node().with_keeper(keeper("old")).with_nomad_on(NONE), &[]);
}

#[test]
fn a_keeper_with_a_source_of_its_own_is_stale_only_on_an_earlier_token_of_nomads() {
    let with_file = || {
        let keeper = keeper("old").on("old", TokenFile);
        node().with_keeper(
            keeper.with(|it| it.sources.push(source(Bootstrap, "bootstrap", &["new"]))),
        )
    };
    check_stale(with_file(), &[]);
    check_stale(with_file().with_service(WEB, "old"), &["stream PROXY"]);
    check_stale(with_file().with(|node| node.nomads_tokens.push(token("old"))), &["stream PROXY"]);
}

#[test]
fn a_workload_token_or_one_that_the_running_nomad_wrote_is_the_allocations_own() {
    let on = |name, written| node().with_keeper(keeper(name)).with_bootstrap(name, written);
    check_stale(on("workload", 900), &[]);
    check_stale(on("unasked", 1001), &[]);
    check_stale(on("unasked", 1000), &["stream PROXY"]);
    check_stale(on("unasked", 900), &["passing stream PROXY"]);
}

#[test]
fn a_keeper_says_itself_that_its_token_is_dead() {
    let saying = |reason| node().with_keeper(keeper("new").critical(reason));
    check_stale(saying(Reason::AclNotFound), &["stream PROXY…its own words"]);
    check_stale(saying(Reason::EnvoyDown), &[]);
}

/// The tokens were made at 500, and the bootstrap was written at 1001.
#[test]
fn a_bare_envoy_is_judged_by_the_bootstrap_that_it_read() {
    let dead = format!("stream PROXY…is on a dead token; {RESTART_TASK}");
    let earlier = "stream PROXY…is on an earlier token";
    let unknown = "unknown PROXY…may be on an earlier token";
    let cases: [(_, _, &[&str]); 11] = [
        (1002, "new", &[]),
        (1002, "workload", &[]),
        (1002, NONE, &[]),
        (1002, "dead", &[&dead]),
        (1002, "old", &[earlier]),
        (1001, "new", &[unknown]),
        (900, "dead", &[unknown]),
        (900, NONE, &[unknown]),
        (900, "workload", &[]),
        (500, "new", &[unknown]),
        (499, "new", &[earlier]),
    ];
    for (started, on, expected) in cases {
        check_stale(node().with_bare_envoy(started).with_bootstrap(on, 1001), expected);
    }
}
