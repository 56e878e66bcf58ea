//! The lines of `node doctor`.

use keeper_core::health::Reason;
use keeper_core::source::SourceKind;
use keeper_host::report::{Finding, Severity, Subject};

use super::assert_lines;
use super::fixtures::*;
use crate::bare_envoys::BareEnvoy;
use crate::findings::{Answers, findings};
use crate::inventory::{Inventory, Unseen};
use crate::keepers::Keeper;
use crate::origin::Origin;

const RUNS_ON: &str = "ok   token…Nomad runs on";

fn answers() -> Answers {
    Answers {
        nomad_version: Some([1, 11, 2]),
        unwritable: Some(Ok(Vec::new())),
        unreadable: Vec::new(),
        bare_envoys: Vec::new(),
        watch_pid: Some(4),
        unit_kills_tasks: false,
    }
}

#[track_caller]
fn check_with(node: Inventory, answers: Answers, subject: Subject, expected: &[&str]) {
    let found = findings(&node, &answers).into_iter().filter(|found| found.subject == subject);
    assert_lines(found.map(|found| found.to_string()).collect(), expected);
}

/// Checks the lines about one subject.
#[track_caller]
fn check(node: Inventory, subject: Subject, expected: &[&str]) {
    check_with(node, answers(), subject, expected);
}

#[test]
fn a_node_with_a_bare_envoy_reads_as_in_the_manual() {
    let node = node().with_bare_envoy(1002).with_nomad(|nomad| {
        nomad.tokens[0].origin = Origin::Variable;
        nomad.tokens[0].source = "its environment".into();
    });
    let envoy = BareEnvoy { pid: 5, place: Some(place(TASK)), findings: Vec::new() };
    let found = findings(&node, &Answers { bare_envoys: vec![envoy], ..answers() });
    let expected = [
        "ok   nomad        version 1.11.2, pid 1",
        &format!("ok   token        Nomad runs on {}, from its environment", token("new")),
        "ok   sidecars     this Nomad puts its token in their bootstraps",
        "ok   watch        `node watch` runs, with pid 4",
        "ok   nomad data   allocations in /opt/alloc: 1",
        "ok   consul data  services in /opt/consul: 2",
        "ok   acl          this command's token can list all on the agent",
        "ok   acl          Nomad's token may register its services",
        "FAIL proxy        the proxy of web in 0e0e0e0e: it has no keeper; …`nomad alloc stop 0e0e0e0e`",
        "ok   envoy        bare Envoys that the keeper could run: 1",
    ];
    assert_lines(found.iter().map(ToString::to_string).collect(), &expected);
}

#[test]
fn nomad_must_run_and_be_readable() {
    check(node().without_nomad(), Subject::Nomad, &["FAIL…no client is seen to run"]);
    let unreadable = node().with_nomad(|nomad| nomad.agent.unreadable.push("a file".into()));
    check(unreadable, Subject::Nomad, &["ok", "FAIL…a file"]);
    let answers = Answers { nomad_version: None, ..answers() };
    check_with(node(), answers, Subject::Nomad, &["warn…unknown version"]);
}

#[test]
fn a_node_without_watch_gets_a_warning() {
    let answers = Answers { watch_pid: None, ..answers() };
    check_with(node(), answers, Subject::Watch, &["warn…enable envoy-keeper-node.service"]);
}

#[test]
fn nomads_token_must_be_seen_and_live_if_it_has_one() {
    check(node().with_nomad_on("dead"), Subject::Token, &["FAIL…Consul does not know"]);
    check(node().with_nomad_on(NONE), Subject::Token, &["FAIL…in none of its arguments"]);
    let has_none = || node().with_nomad_on(NONE).with_services_on(NONE);
    check(has_none(), Subject::Token, &["ok…none to rotate"]);
    check(has_none().with(|node| node.is_default_dead = true), Subject::Token, &[]);
}

#[test]
fn whatever_shares_nomads_token_fails() {
    let shares = |node, who| {
        check(node, Subject::Token, &[RUNS_ON, &format!("FAIL…{who} has Nomad's token too")]);
    };
    let saved = || node().with(|node| node.consuls_tokens.push(token("new")));
    let text = r#"acl_agent_token = "secret-new""#;
    shares(node().with_server("new", |_| {}), "Nomad (pid 3), in nomad.hcl,");
    shares(saved().with_consuls_file(text), "Consul (pid 2), in more.hcl,");
    shares(saved(), "Consul, by `consul acl set-agent-token`,");
    shares(node().with_service("db", "new"), "service db");
    shares(node().with_check("", "disk", "new"), "check disk");
    let apart = node().with_service("db", "next").with_check("", "disk", "next");
    check(apart, Subject::Token, &[RUNS_ON]);
    check(saved().with_consuls_file(text).with_nomad_on_default("new"), Subject::Token, &[RUNS_ON]);
}

#[test]
fn a_problem_replaces_its_folders_line_and_fails_unless_it_hides_only_one_thing() {
    let cases = [
        (Unseen::Api, None, Subject::Consul, "FAIL…it is hidden"),
        (Unseen::Token, Some("a token"), Subject::Consul, "warn…it is hidden"),
        (Unseen::Registrations, None, Subject::ConsulData, "FAIL…it is hidden"),
        (Unseen::Registrations, Some("a file"), Subject::ConsulData, "warn…it is hidden"),
        (Unseen::Allocations, None, Subject::NomadData, "FAIL…it is hidden"),
    ];
    for (unseen, id, subject, expected) in cases {
        check(node().with_problem(unseen, id), subject, &[expected]);
    }
    let saved_tokens = node().with_problem(Unseen::ConsulsTokens, Some("consul"));
    check(saved_tokens, Subject::ConsulData, &["FAIL…it is hidden", "ok"]);
}

#[test]
fn a_wrong_folder_fails_once_and_names_its_option() {
    let no_allocation = || node().without_allocations();
    check(no_allocation(), Subject::NomadData, &["FAIL…allocation 0e0e0e0e…--nomad-alloc-dir"]);
    check(no_allocation(), Subject::Proxy, &[]);
    check(Inventory { consul: None, ..node() }, Subject::ConsulData, &["FAIL…--consul-data-dir"]);
}

#[test]
fn a_missing_right_is_named() {
    let incomplete = node().with_listing(|listing| listing.is_complete = false);
    check(incomplete, Subject::Acl, &["FAIL…service:read and node:read", "ok"]);
    let told = |answer| Answers { unwritable: Some(answer), ..answers() };
    let refused = told(Ok(vec!["web".into(), "db".into()]));
    check_with(node(), refused, Subject::Acl, &["ok", "FAIL…web, db; give it service:write"]);
    check_with(node(), told(Err(answer(500))), Subject::Acl, &["ok", "warn…500"]);
}

#[test]
fn a_keeper_fails_if_it_is_critical_or_would_get_no_next_token() {
    let says =
        |keeper, expected: &[&str]| check(node().with_keeper(keeper), Subject::Proxy, expected);
    says(keeper("new"), &[]);
    says(keeper("new").critical(Reason::EnvoyDown), &["FAIL…its own words"]);
    says(keeper("new").without_source(), &["FAIL…--agent-token-file"]);
    says(silent_keeper(), &["FAIL…does not answer (it timed out)…nomad alloc stop 0e0e0e0e"]);
}

#[test]
fn a_keeper_has_a_minute_to_start_with_or_without_an_envoy() {
    let cases = [
        (Reason::Starting, 59, "warn…still starting"),
        (Reason::Starting, 60, "FAIL…its own words"),
        (Reason::EnvoyDown, 59, "FAIL…its own words"),
    ];
    for (reason, uptime, expected) in cases {
        for has_envoy in [true, false] {
            let keeper = keeper("new").critical(reason).with(|it| it.uptime_seconds = uptime);
            check(node().with_keeper(Keeper { has_envoy, ..keeper }), Subject::Proxy, &[expected]);
        }
    }
}

#[test]
fn a_keeper_with_a_copy_of_nomads_token_gets_a_warning() {
    let from_file = |on| node().with_keeper(keeper(on).on(on, SourceKind::TokenFile));
    let copy = || from_file("new").with_token_file("new", 900);
    check(copy(), Subject::Proxy, &["warn…Nomad's token from token_file"]);
    check(from_file("next"), Subject::Proxy, &[]);
    let original = copy().with(|node| node.token_file.as_mut().unwrap().name = "token_file".into());
    check(original, Subject::Proxy, &[]);
}

#[test]
fn a_proxy_without_a_keeper_passes_only_on_a_workload_token() {
    let envoy = |started, on| node().with_bare_envoy(started).with_bootstrap(on, 1001);
    check(envoy(1002, "workload"), Subject::Proxy, &["ok…needs no keeper"]);
    check(envoy(900, "workload"), Subject::Proxy, &["warn…started on an earlier bootstrap"]);
    check(envoy(900, "new"), Subject::Proxy, &["FAIL…it has no keeper"]);
    let by_hand = node().with_service("db-sidecar-proxy", "next");
    check(by_hand, Subject::Proxy, &["warn…nothing runs it now", "warn…the keeper's unit"]);
}

#[test]
fn an_envoy_that_the_keeper_could_not_run_fails_only_if_the_image_would_reach_it() {
    let cases = [
        (Some(TASK), Severity::Fail, "FAIL…could not run the Envoy of connect-proxy-web in"),
        (Some(TASK), Severity::Warn, "warn…may not be able to run"),
        (Some("edge"), Severity::Fail, "warn…could not run the Envoy of edge in"),
        (None, Severity::Fail, "warn…could not run the Envoy with pid 5: why"),
    ];
    for (task, result, expected) in cases {
        let findings = vec![Finding::new(result, Subject::Bootstrap, "why")];
        let bare_envoys = vec![BareEnvoy { pid: 5, place: task.map(place), findings }];
        check_with(node(), Answers { bare_envoys, ..answers() }, Subject::Envoy, &[expected]);
    }
}

#[test]
fn a_service_on_a_superseded_token_is_a_warning_and_one_on_a_dead_token_fails() {
    check(node().with_service(WEB, "old"), Subject::Service, &["warn…superseded"]);
    check(node().with_service(WEB, "dead"), Subject::Service, &["FAIL…dead"]);
}

#[test]
fn a_service_that_could_take_no_mark_fails_unless_it_will_need_none() {
    let on = |name| node().with_services_on(name).with_check(WEB, "by-hand", NONE);
    check(on("new"), Subject::Service, &["FAIL…web in 0e0e0e0e: …its check by-hand"]);
    check(on("workload"), Subject::Service, &[]);
}
