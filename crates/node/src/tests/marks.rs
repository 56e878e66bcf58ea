//! Which services get a mark.

use keeper_host::consul::mark::Mark;

use super::fixtures::*;
use crate::inventory::Inventory;
use crate::marks::{due, has_synced, mark_to_show_sync};

fn due_on(node: Inventory) -> Vec<String> {
    due(&node, &node.earlier_tokens()).iter().map(|service| service.key.id.clone()).collect()
}

fn is_synced(node: Inventory) -> bool {
    has_synced(&node, node.client.as_ref().unwrap())
}

#[test]
fn only_what_nomad_has_on_an_earlier_agent_token_is_due() {
    let cases: [(_, _, &[&str]); 8] = [
        (WEB, "old", &[WEB]),
        (WEB, "dead", &[WEB]),
        (PROXY, "old", &[WEB]),
        (WEB, "new", &[]),
        (WEB, "workload", &[]),
        (WEB, "unasked", &[]),
        ("by-hand", "old", &[]),
        ("by-hand", "dead", &[]),
    ];
    for (id, on, expected) in cases {
        assert_eq!(due_on(node().with_service(id, on)), expected, "{id} on {on}");
    }
}

#[test]
fn the_services_are_marked_before_nomad_is_back() {
    assert_eq!(due_on(node().with_next_token("next")), [WEB]);
}

#[test]
fn a_service_that_would_lose_something_gets_no_mark() {
    let on_old = || node().with_services_on("old");
    assert!(due_on(on_old().with_check(WEB, "_service_maintenance:web", NONE)).is_empty());
    assert!(due_on(on_old().with_check(WEB, "by-hand", NONE)).is_empty());
    assert!(due_on(on_old().with_check(PROXY, "by-hand", NONE)).is_empty());
    assert!(due_on(on_old().with_saved(WEB, |web| web.has_full_meta = true)).is_empty());
}

#[test]
fn no_mark_is_set_that_could_not_move_the_service() {
    assert!(due_on(node().with_nomad_on("dead")).is_empty());
    assert!(due(&node(), &[token("new")]).is_empty());
    assert!(due(&node().with_services_on("workload"), &[token("workload")]).is_empty());
}

#[test]
fn nomad_has_synced_once_it_has_written_a_check_with_its_own_token() {
    assert!(is_synced(node()));
    assert!(is_synced(node().with_services_on(NONE)));
    assert!(!is_synced(node().with_nomad_since(1001)));
    assert!(!is_synced(node().with_nomad_since(1500)));
    assert!(!is_synced(node().with_services_on("old")));
    assert!(!is_synced(
        node().with_nomad_since(1500).with_saved(WEB, |web| web.written = at(1600))
    ));
}

#[test]
fn somebody_elses_check_shows_no_sync() {
    assert!(!is_synced(node().with_services_on("old").with_check(WEB, "by-hand", "new")));
}

#[test]
fn a_service_without_checks_shows_a_sync_unless_a_mark_wrote_it() {
    let unchecked = || node().with_saved(WEB, |web| web.checks.clear());
    assert!(is_synced(unchecked()));
    assert!(!is_synced(unchecked().with_nomad_since(1500)));
    assert!(!is_synced(unchecked().with_saved(WEB, |web| web.mark = Some(Mark::ByKeeper))));
}

#[test]
fn a_nomad_with_nothing_to_register_on_its_own_token_need_not_sync() {
    assert!(is_synced(node().with_nomad_since(1500).with_services_on("workload")));
}

#[test]
fn a_nomad_that_has_shown_no_sync_gets_one_mark_where_nothing_else_would_show_it() {
    let marked = |node| mark_to_show_sync(&node, &[token("old")]).map(|web| web.key.clone());
    let restarted = || node().with_nomad_since(1500);
    assert!(marked(restarted()) == Some(key(WEB)));
    assert!(marked(node()).is_none());
    assert!(marked(restarted().with_services_on("old")).is_none());
    assert!(marked(node().with_nomad_on("old")).is_none());
    assert!(marked(restarted().with_check(WEB, "by-hand", NONE)).is_none());
}
