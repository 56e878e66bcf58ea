//! What is remembered of Consul's answers about tokens.

use std::collections::HashSet;

use super::fixtures::*;

#[test]
fn a_token_that_consul_was_not_asked_about_is_neither_live_nor_dead() {
    let lookups = node().lookups;
    let state = |name| (lookups.is_live(&token(name)), lookups.is_dead(&token(name)));
    assert_eq!(state("new"), (true, false));
    assert_eq!(state("dead"), (false, true));
    assert_eq!(state("unasked"), (false, false));
}

#[test]
fn a_token_is_forgotten_once_neither_a_registration_nor_a_bootstrap_has_it() {
    let mut lookups = node().lookups;
    lookups.keep_too(vec![token("workload")]);
    lookups.keep_only(&HashSet::from([&token("new")]));
    let known: HashSet<_> = lookups.known.into_keys().collect();
    assert_eq!(known, HashSet::from([token("new"), token("workload")]));
}

#[test]
fn nomads_token_and_the_others_of_its_login_are_no_workload_tokens() {
    let mut node = node();
    let logins =
        [("new", Some("nomad")), ("old", Some("nomad")), ("next", None), ("workload", Some("web"))];
    for (name, login) in logins {
        node = node.with_info(name, |info| {
            info.is_workloads = true;
            info.login = login.map(Into::into);
        });
    }
    node.lookups.note_agents(&[token("new"), token("next")]);
    let is_workloads = |name| node.lookups.is_workloads(&token(name));
    assert_eq!(["new", "old", "next", "dead"].map(is_workloads), [false; 4]);
    assert!(is_workloads("workload"));
}
