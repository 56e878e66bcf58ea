//! Which kind of token each registration is on, and what could not be seen.

use std::time::Duration;

use super::assert_lines;
use super::fixtures::*;
use crate::inventory::TokenKind::{self, Current, Dead, Other, Superseded, Workload};
use crate::inventory::{Inventory, Unseen, name_of};
use crate::verdict;

const SERVER: &str = "_nomad-server-1";

fn kind(node: Inventory, id: &str) -> TokenKind {
    node.services_by_token().iter().find(|(service, ..)| service.key.id == id).unwrap().1
}

#[test]
fn a_service_counts_under_the_kind_of_its_token() {
    let cases = [
        (WEB, "new", Current),
        (WEB, "workload", Workload),
        (WEB, "old", Superseded),
        (PROXY, "old", Superseded),
        (WEB, "dead", Dead),
        (WEB, "unasked", Other),
        (WEB, NONE, Other),
        ("by-hand", "old", Other),
        ("by-hand", "dead", Dead),
    ];
    for (id, on, expected) in cases {
        assert_eq!(kind(node().with_service(id, on), id), expected, "{id} on {on}");
    }
}

#[test]
fn a_service_is_dead_or_superseded_if_one_of_its_checks_is() {
    for (on, expected) in [("dead", Dead), ("old", Superseded), ("workload", Current)] {
        assert_eq!(kind(node().with_check(WEB, "_nomad-check-2", on), WEB), expected, "{on}");
    }
}

#[test]
fn a_token_that_nomad_was_seen_on_is_superseded_wherever_it_is() {
    let seen =
        || node().with_service("by-hand", "old").with(|n| n.nomads_tokens = vec![token("old")]);
    assert_eq!(kind(seen(), "by-hand"), Superseded);
    // Nomad may come back on that very token.
    assert_eq!(kind(seen().without_nomad(), "by-hand"), Other);
    // A file that cannot be read may hold it too, unless Nomad's token is seen elsewhere.
    let unread = || seen().with_nomad(|nomad| nomad.agent.unreadable.push("a file".into()));
    assert_eq!(kind(unread(), "by-hand"), Superseded);
    assert_eq!(kind(unread().with_nomad(|nomad| nomad.tokens.clear()), "by-hand"), Other);
    assert_eq!(kind(seen().with_nomad(|nomad| nomad.tokens.clear()), "by-hand"), Superseded);
}

#[test]
fn while_nomad_is_down_only_a_live_token_in_its_file_supersedes_another() {
    assert_eq!(kind(node().without_nomad(), WEB), Other);
    assert_eq!(kind(node().with_next_token("new"), WEB), Current);
    assert_eq!(kind(node().with_next_token("next"), WEB), Superseded);
    assert_eq!(node().with_next_token("new").earlier_tokens(), []);
    assert_eq!(node().with_next_token("dead").earlier_tokens(), []);
}

#[test]
fn each_earlier_token_is_named_once() {
    let node = node().with_services_on("old").with_check(WEB, "_nomad-check-2", "dead");
    assert_eq!(node.earlier_tokens(), [token("old"), token("dead")]);
}

#[test]
fn the_token_of_somebody_elses_check_is_no_earlier_one_of_nomads() {
    assert_eq!(node().with_check(WEB, "by-hand", "old").earlier_tokens(), []);
}

#[test]
fn where_nomads_token_is_not_seen_only_a_dead_one_is_known_to_be_earlier() {
    assert_eq!(
        node().with_nomad_on(NONE).with_service(WEB, "dead").earlier_tokens(),
        [token("dead")]
    );
}

#[test]
fn a_servers_own_service_is_judged_by_that_servers_token() {
    let registered = || node().with_service(SERVER, "old");
    assert_eq!(kind(registered().with_server("old", |_| {}), SERVER), Current);
    assert_eq!(kind(registered().with_server("old", |_| {}), WEB), Current);
    assert_eq!(kind(registered().with_server("next", |_| {}), SERVER), Superseded);
    let of_another_node = registered().with_server("old", |server| server.is_local = false);
    assert_eq!(kind(of_another_node, SERVER), Superseded);
}

#[test]
fn nomad_has_sidecars_only_with_their_services_and_gateways_by_themselves() {
    let gateway = "_nomad-task-gateway";
    let node = node().with_service("by-hand", "new").with_service(gateway, "new");
    let node = node.with_saved(gateway, |service| service.is_proxy = true);
    let ids: Vec<_> = node.nomads_services().map(|service| &service.key.id).collect();
    assert_eq!(ids, [WEB, gateway]);
}

#[test]
fn nomad_is_down_only_where_it_has_left_a_trace() {
    assert!(!node().is_nomad_down());
    assert!(node().without_services().has_nomad());
    assert!(node().without_nomad().is_nomad_down());
    let without_trace = || node().without_nomad().without_services();
    assert!(!without_trace().is_nomad_down());
    assert!(without_trace().with(|node| node.has_nomad_state = true).is_nomad_down());
}

#[test]
fn nomads_token_is_hidden_if_it_shows_none_and_its_services_have_one() {
    let shows_none = || node().with_nomad_on(NONE);
    assert!(shows_none().is_token_hidden());
    assert!(!node().is_token_hidden());
    assert!(!shows_none().with_services_on(NONE).is_token_hidden());
    assert!(!shows_none().with_services_on("workload").is_token_hidden());
    assert!(!shows_none().without_services().with_service(SERVER, "new").is_token_hidden());
    assert!(!shows_none().with(|node| node.is_default_dead = true).is_token_hidden());
}

#[test]
fn the_time_that_nomads_token_has_left_ends_at_zero() {
    let left = |end| node().with_info("new", |info| info.expires = Some(at(end))).expires_in();
    assert_eq!(left(2090), Some(Duration::from_secs(90)));
    assert_eq!(left(1990), Some(Duration::ZERO));
    assert_eq!(node().expires_in(), None);
}

#[test]
fn each_proxy_counts_once_whether_it_is_saved_or_configured() {
    let node = node().with_listed_service(PROXY).with_listed_service("db");
    let node = node.with_listed_service("db-sidecar-proxy");
    let names: Vec<_> = node.proxies().map(|proxy| proxy.describe()).collect();
    assert_eq!(names, ["the proxy of web in 0e0e0e0e", "db-sidecar-proxy"]);
    assert_eq!(name_of(&node.registrations.services[&key(WEB)]), "web in 0e0e0e0e");
}

#[test]
fn one_line_stands_for_all_failed_requests_and_only_an_outage_passes() {
    let after = |status| {
        let mut node = node();
        node.note_failure(&answer(status));
        node.note_failure(&answer(status));
        lines_of(verdict::unknowns(&node))
    };
    assert_lines(after(500), &["passing unknown -, Consul's API: …500…--http-addr"]);
    assert_lines(after(403), &["unknown -, Consul's API: …403…agent:read"]);
}

#[test]
fn a_token_that_consul_gives_no_word_on_is_named_once_by_its_fingerprint() {
    let (mut node, old) = (node(), token("old"));
    node.note_failure_about(&old, &answer(400));
    node.note_failure_about(&old, &answer(400));
    assert_lines(lines_of(verdict::unknowns(&node)), &[&format!("unknown {old}, a token: …400")]);
}

#[test]
fn an_outage_is_not_blamed_on_the_token_that_was_asked_about() {
    let mut node = node();
    node.note_failure_about(&token("old"), &answer(500));
    assert!(matches!(&node.problems[..], [only] if only.subject == Unseen::Api));
}
