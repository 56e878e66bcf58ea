//! The runbook's samples of `status` and `doctor` are what those commands print.

use std::process::Command;
use std::time::Instant;

use lab::process::run;
use lab::*;

const RUNBOOK: &str = "docs/runbook.md";

/// Prepares a keeper whose only token is in the file `token`.
fn launch(lab: &Lab) -> keeper::Launch<'_> {
    lab.write_bootstrap("", |_| {});
    lab.supply(FIRST);
    lab.keeper()
}

#[test]
fn the_runbook_shows_what_status_prints_when_a_new_token_is_refused() {
    let lab = Lab::new();
    let keeper = launch(&lab).start();
    lab.write("token", "mistyped");
    keeper.await_health(200, "candidate_rejected");

    let mut status = Command::new(keeper::program());
    status.env_clear().args(["status", "--addr", &lab.at(20400).to_string()]);
    // The sample leaves out the events, whose order depends on timing.
    let mut screen = || run(&mut status).split_once("\nEvents ").unwrap().0.to_owned();
    // On a busy machine the count of connections can be late, and `status` then leaves it out.
    let (command, start) = ("envoy-keeper status", Instant::now());
    let mut printed = screen();
    while !sample::matches(RUNBOOK, command, &printed) && start.elapsed() < SOON {
        printed = screen();
    }
    sample::assert_matches(RUNBOOK, command, &printed);
}

#[test]
fn the_runbook_shows_what_doctor_prints() {
    let lab = Lab::new();
    let (status, printed) = launch(&lab).doctor();
    assert_eq!(status, 0, "{printed}");
    let command =
        "envoy-keeper doctor --bootstrap bootstrap.json --token-file /run/consul-tokens/web";
    sample::assert_matches(RUNBOOK, command, &printed);
}
