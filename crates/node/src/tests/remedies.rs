//! What moves a registration off its token, and whether that needs the operator.

use std::time::{Duration, Instant};

use keeper_core::consul::ConsulError;
use keeper_host::consul::mark::Mark;

use super::assert_lines;
use super::fixtures::*;
use crate::inventory::Inventory;
use crate::marks::{self, Schedule, Step};
use crate::remedies;

fn on_old() -> Inventory {
    node().with_service(WEB, "old")
}

/// The remedy, after `wait` if it comes by itself and after `act` if it does not.
fn remedy(node: &Inventory, id: &str, on: &str, schedule: &Schedule) -> Vec<String> {
    let service = &node.registrations.services[&key(id)];
    let (remedy, may_clear) = remedies::remedy(node, service, &token(on), schedule);
    vec![format!("{}: {remedy}", if may_clear { "wait" } else { "act" })]
}

#[track_caller]
fn check(node: Inventory, id: &str, on: &str, expected: &str) {
    assert_lines(remedy(&node, id, on, &Schedule::default()), &[expected]);
}

fn after_failure(error: ConsulError) -> Schedule {
    let (node, mut schedule, now) = (on_old(), Schedule::default(), Instant::now());
    schedule.steps(&node, &marks::due(&node, &[token("old")]), now);
    schedule.on_done(&key(WEB), Step::Mark, Err(error), now);
    schedule
}

fn advice(node: Inventory, schedule: &Schedule) -> Vec<String> {
    let stale = remedies::stale(&node, schedule);
    stale.iter().map(|stale| format!("{}: {}", stale.name, stale.advice())).collect()
}

#[test]
fn a_mark_moves_a_service_and_its_sidecar() {
    check(on_old(), WEB, "old", "wait: …within 30 s");
    check(node().with_service(PROXY, "old"), PROXY, "old", "wait: …within 30 s");
}

#[test]
fn what_nomad_will_not_register_again_is_left_to_the_operator() {
    check(node().with_service("db", "old"), "db", "old", "act: Nomad did not register it");
    check(node().with_check(WEB, "by-hand", "old"), WEB, "old", "act: …one of its checks");
    check(node().without_service(WEB), PROXY, "new", "act: …consul services deregister");
    check(node().with_services_on("workload"), WEB, "workload", "act: …nomad alloc stop");
}

#[test]
fn nomad_must_first_run_on_a_live_new_token() {
    check(on_old().with_nomad_on("old"), WEB, "old", "act: restart Nomad with the new token");
    check(on_old().with_nomad_on_default("old"), WEB, "old", "act: …give Consul the new one");
    check(on_old().with_nomad_on("dead"), WEB, "old", "act: restart Nomad with a live token");
    check(on_old().without_nomad(), WEB, "old", "act: start Nomad with the new token");
}

#[test]
fn a_changed_file_needs_a_restart_unless_a_registration_shows_that_nomad_read_it() {
    let changed = || on_old().with_changed_settings();
    check(changed().with_service(PROXY, "old"), WEB, "old", "act: nomad.hcl has changed…restart");
    check(changed(), WEB, "old", "wait");
}

#[test]
fn a_service_that_can_take_no_mark_is_told_what_to_give_up() {
    let with_check = |id| on_old().with_check(WEB, id, NONE);
    check(with_check("_service_maintenance:web"), WEB, "old", "act: …maintenance mode");
    check(with_check("by-hand"), WEB, "old", "act: …its check by-hand; remove");
    check(
        on_old().with_saved(WEB, |web| web.has_full_meta = true),
        WEB,
        "old",
        "act: …take a key out",
    );
}

#[test]
fn the_remedy_for_a_failed_mark_follows_its_cause() {
    let cases = [
        (ConsulError::NotAttempted("its tags differ".into()), "wait: its tags differ"),
        (answer(500), "wait: …500…check the agent"),
        (answer(403), "act: …403…service:write"),
        (answer(400), "act: …400…nomad alloc stop"),
    ];
    for (error, expected) in cases {
        assert_lines(remedy(&on_old(), WEB, "old", &after_failure(error)), &[expected]);
    }
}

#[test]
fn a_mark_that_nomad_has_not_answered_points_to_its_log_and_a_new_allocation() {
    let node = on_old().with_saved(WEB, |web| web.mark = Some(Mark::ByNodeCommand));
    let (mut schedule, start) = (Schedule::default(), Instant::now());
    schedule.steps(&node, &[], start);
    schedule.steps(&node, &[], start + Duration::from_secs(75));
    assert_lines(remedy(&node, WEB, "old", &schedule), &["act: …Nomad's log…nomad alloc stop"]);
}

#[test]
fn node_release_is_advised_only_where_a_mark_is_all_that_it_takes() {
    let (untried, old) = (Schedule::default(), token("old"));
    let release = format!(
        "web in 0e0e0e0e: it is on the superseded token {old}; run `envoy-keeper node release`"
    );
    assert_lines(advice(on_old(), &untried), &[&release]);
    assert_lines(advice(on_old().with_check(WEB, "by-hand", NONE), &untried), &["…remove that"]);
    assert_lines(advice(on_old(), &after_failure(answer(500))), &["…check the agent"]);
}

#[test]
fn checks_of_the_node_and_consuls_files_are_named_only_on_a_dead_or_superseded_token() {
    let node = on_old().with_check("", "a", "old").with_check("", "b", "dead");
    let node = node.with_check("", "c", "new").with_check("", "d", "next");
    let node = node
        .with_consuls_file(r#"checks = [{ token = "secret-dead" }, { token = "secret-next" }]"#);
    let expected = [
        "web in 0e0e0e0e",
        "the check a: it is on the superseded token…register it again",
        "the check b: it is on the dead token…register it again",
        "a service or a check in more.hcl: it is on the dead token…restart Consul",
    ];
    assert_lines(advice(node, &Schedule::default()), &expected);
}
