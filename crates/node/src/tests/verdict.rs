//! What "safe" rests on, apart from the streams.

use keeper_host::consul::acl::TokenInfo;

use super::assert_lines;
use super::fixtures::*;
use crate::inventory::{Inventory, Unseen};
use crate::marks::Schedule;
use crate::verdict::{
    checked, holders, is_held, sees_all_tokens, unchecked, unknowns, unnamed_holders,
};

/// Checks the holders of the token `old`.
#[track_caller]
fn check(node: Inventory, expected: &[&str]) {
    assert_lines(lines_of(holders(&node, &token("old"), &Schedule::default())), expected);
}

fn with_default(node: Inventory, default: TokenInfo) -> Inventory {
    Inventory { default_token: Some(default), ..node }
}

#[test]
fn a_node_that_has_moved_is_safe() {
    check(node(), &[]);
    check(node().with_keeper(keeper("new")).with_server("new", |_| {}), &[]);
}

#[test]
fn a_host_without_nomad_can_be_safe() {
    let host = || node().without_nomad().without_services();
    check(host(), &[]);
    assert!(unknowns(&host()).is_empty());
}

#[test]
fn an_inventory_of_nothing_proves_nothing() {
    check(Inventory::default(), &["unknown consul", "unknown -, Consul's registrations"]);
}

#[test]
fn nomad_must_run_on_a_live_token_that_can_be_seen() {
    let cases = [
        (node().without_nomad(), "unknown nomad, Nomad: no client is seen to run"),
        (node().with_nomad_on("dead"), "unknown nomad, Nomad: Consul does not know its token"),
        (node().with_nomad_on(NONE), "unknown nomad, Nomad: its services are on a token that"),
    ];
    for (node, expected) in cases {
        let node = node.without_service(PROXY);
        assert_lines(lines_of(unknowns(&node)), &[expected]);
        check(node, &[expected]);
    }
    check(node().with_nomad_on(NONE).with_services_on(NONE), &[]);
}

#[test]
fn nomad_must_have_synced_and_is_waited_for_only_if_a_mark_can_ask_it() {
    let restarted = || node().with_nomad_since(1500);
    let asked = "passing unknown nomad, Nomad: it has registered nothing";
    check(restarted(), &[asked]);
    check(restarted().with_service(WEB, "old"), &[asked, "passing service WEB"]);
    check(restarted().with_check(WEB, "by-hand", NONE), &["unknown nomad"]);
}

#[test]
fn any_nomad_agent_that_has_the_token_holds_it() {
    let client = "agent nomad, Nomad (pid 1): the old token is in nomad.hcl; restart Nomad";
    check(node().with_nomad_on("old"), &[client]);
    check(node().with_server("old", |_| {}), &["agent nomad, Nomad (pid 3)"]);
    check(node().with_server("old", |it| it.is_local = false), &["agent nomad, Nomad (pid 3)"]);
}

#[test]
fn a_source_that_cannot_be_read_is_a_doubt_only_for_this_nodes_agents() {
    let unreadable = || vec!["a file".to_owned()];
    check(node().with_nomad(|it| it.agent.unreadable = unreadable()), &["unknown nomad…a file"]);
    check(node().with_consul(|it| it.unreadable = unreadable()), &["unknown consul…a file"]);
    let server = || node().with_server("new", |it| it.agent.unreadable = unreadable());
    check(server(), &["unknown nomad, Nomad (pid 3): a file"]);
    check(server().with(|node| node.other_nomads[0].is_local = false), &[]);
}

/// The clocks of the node and of Consul's servers may differ by a minute.
#[test]
fn a_changed_file_proves_nothing_unless_the_token_is_younger_than_the_change() {
    let made = |time| node().with_changed_settings().with_info("old", |info| info.created = time);
    let doubt = "unknown nomad, Nomad (pid 1): nomad.hcl has changed…restart Nomad";
    check(made(None), &[doubt]);
    check(made(Some(at(500))), &[doubt]);
    check(made(Some(at(1559))), &[doubt]);
    check(made(Some(at(1560))), &[]);
}

#[test]
fn consul_holds_a_token_that_is_in_its_files_or_saved_or_its_default() {
    let in_file = || node().with_consuls_file(r#"service { token = "secret-old" }"#);
    let save = |node: &mut Inventory| node.consuls_tokens.push(token("old"));
    let own = "agent consul, Consul: …consul acl set-agent-token";
    check(in_file(), &["agent consul, Consul (pid 2): …more.hcl…restart Consul"]);
    check(in_file().with(save), &["agent consul, Consul (pid 2): …more.hcl"]);
    check(node().with(save), &[own]);
    check(node().with(save).with_consul(|it| it.unreadable.push("a file".into())), &[own]);
    let default = |id: &str| TokenInfo { accessor_id: Some(id.into()), ..TokenInfo::default() };
    check(with_default(node(), default("old")), &[own]);
    check(with_default(node(), default("next")), &[]);
}

#[test]
fn a_token_without_an_accessor_id_is_not_taken_for_an_absent_default() {
    check(node().with_info("old", |info| info.accessor_id = None), &[]);
}

#[test]
fn an_unseen_consul_is_named_unless_a_problem_gives_the_cause() {
    let unseen = || Inventory { consul: None, ..node() };
    let no_agent = "unknown consul, Consul: …--consul-data-dir";
    check(unseen(), &[no_agent]);
    check(unseen().with_problem(Unseen::Api, None), &["unknown -, Consul's API", no_agent]);
    let no_folder = Inventory { consul_data_dir: None, ..unseen() };
    check(no_folder.with_problem(Unseen::Registrations, None), &["unknown -, …it is hidden"]);
}

#[test]
fn an_agent_token_that_is_in_no_file_may_be_any_live_token_that_can_write_the_node() {
    let hidden = || node().without_agent_token();
    check(hidden(), &["unknown consul-tokens, Consul: …enable_token_persistence"]);
    check(hidden().with_listing(|listing| listing.saves_tokens = true), &[]);
    check(hidden().with(|node| node.unfit_for_the_agent.push(token("old"))), &[]);
    assert!(holders(&hidden(), &token("dead"), &Schedule::default()).is_empty());
}

#[test]
fn a_default_token_behind_blocked_endpoints_may_be_any_token_of_its_kind() {
    let blocked =
        |is_workloads| TokenInfo { is_blocked: true, is_workloads, ..TokenInfo::default() };
    check(with_default(node(), blocked(false)), &["unknown consul-tokens, Consul: it blocks"]);
    check(with_default(node(), blocked(true)), &[]);
}

#[test]
fn one_line_does_for_a_service_and_the_checks_that_move_with_it() {
    check(node().with_service("_nomad-client-1", "old"), &["passing service _nomad-client-1"]);
    check(node().with_service("db", "old"), &["service db, db: Nomad did not register it"]);
}

#[test]
fn a_check_that_stays_behind_has_its_own_line() {
    let of_nomads = node().with_check(WEB, "_nomad-check-2", "old");
    check(of_nomads, &["passing check _nomad-check-2, _nomad-check-2 of web in 0e0e0e0e"]);
    let by_hand = node().with_check(PROXY, "disk", "old").without_service(WEB);
    check(
        by_hand,
        &["check disk, disk of the proxy of web in 0e0e0e0e: Nomad did not register it"],
    );
    let both = node().with_service("db", "old").with_check("db", "_nomad-check-2", "old");
    check(both, &["service db", "check _nomad-check-2"]);
    check(node().with_check("", "disk", "old"), &["check disk, disk of the node"]);
    check(node().with_check("db", "disk", "old"), &["check disk, disk of db"]);
    check(node().with_check("", "disk", "new"), &[]);
}

#[test]
fn the_agent_must_have_listed_everything() {
    check(Inventory { listing: None, ..node() }, &["unknown -, …they were not read"]);
    check(node().with_listing(|it| it.is_complete = false), &["unknown -, …service:read"]);
}

#[test]
fn an_entry_in_a_strange_form_is_a_doubt_unless_it_is_saved() {
    let strange = |id: &str| node().with_listing(|listing| listing.not_understood.push(id.into()));
    check(strange("db"), &["unknown db, db: …form"]);
    check(strange(WEB), &[]);
    check(strange("_nomad-check-1"), &[]);
}

#[test]
fn what_is_neither_saved_nor_configured_is_a_doubt_under_its_services_id() {
    let listed = || node().with_listed_service("db").with_listed_check("db", "ping", false);
    check(listed(), &["unknown db, db: no readable file"]);
    check(listed().with_consuls_file(r#"service { name = "db" }"#), &[]);
    check(node().with_listed_service(WEB).with_listed_check(WEB, "_nomad-check-1", false), &[]);
    check(node().with_listed_check(WEB, "ping", false), &["unknown WEB"]);
    check(node().with_listed_check("", "ping", false), &["unknown ping"]);
    check(
        node().with_listed_check("", "ping", false).with_consuls_file(r#"check { id = "ping" }"#),
        &[],
    );
}

#[test]
fn a_file_of_consuls_that_cannot_be_read_may_define_anything_but_nomads_services() {
    let node = node().with_consul(|consul| consul.unreadable.push("a file".into()));
    let node = node.with_listed_service("db").with_listed_service("_nomad-client-1");
    check(node, &["unknown consul", "unknown _nomad-client-1"]);
}

#[test]
fn with_no_token_named_an_unloaded_file_and_a_stream_still_hold() {
    let lines = |node| lines_of(unnamed_holders(&node));
    assert_lines(lines(node()), &[]);
    assert_lines(lines(node().with_token_file("next", 1999)), &["agent nomad, Nomad: …nomad.env"]);
    assert_lines(lines(node().with_keeper(keeper("old"))), &["stream PROXY"]);
}

#[test]
fn a_token_that_consul_does_not_know_is_judged_only_if_something_has_it() {
    let holding = [
        node().with_service("db", "dead"),
        node().with_check("", "disk", "dead"),
        node().with(|node| node.consuls_tokens.push(token("dead"))),
        node().with_bootstrap("dead", 1001),
        node().with_keeper(keeper("dead")),
        node().with_nomad_on("dead"),
        node().with_server("dead", |_| {}),
        node().with_consuls_file(r#"acl_agent_token = "secret-dead""#),
    ];
    for (index, node) in holding.iter().enumerate() {
        assert!(is_held(node, &token("dead")), "{index}");
        assert!(!is_held(node, &token("dea")), "{index}");
    }
}

#[test]
fn a_token_may_be_unseen_only_behind_a_problem_that_cannot_be_ignored() {
    assert!(sees_all_tokens(&node().with_problem(Unseen::Registrations, Some("a file"))));
    assert!(!sees_all_tokens(&node().with_problem(Unseen::Registrations, None)));
}

#[test]
fn the_verdict_lists_what_it_rests_on() {
    let node = node().with_server("new", |_| {}).with_server("new", |it| it.is_local = false);
    let expected = [
        "Nomad (pid 1): nomad.hcl",
        "Nomad (pid 3): nomad.hcl",
        "Consul (pid 2): consul.hcl",
        "Consul's default token, and those that it has saved",
        "the services (2) and the checks (3) in /opt/consul",
        "the streams of the proxies (1)",
    ];
    assert_eq!(checked(&node.with_check("", "disk", NONE)), expected);
    assert!(checked(&Inventory::default()).is_empty());
}

#[test]
fn the_verdict_lists_what_it_cannot_see() {
    let lines =
        ["other nodes", "applications", "files", "tokens from `consul acl set-agent-token`"];
    assert_lines(unchecked(&node()), &lines);
    assert_lines(unchecked(&node().with_listing(|it| it.saves_tokens = true)), &lines[..3]);
}
