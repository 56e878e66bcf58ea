//! Every option in `envoy --help`, in each form that Envoy takes.

use std::collections::BTreeSet;
use std::process::Command;

use lab::process::outcome;
use lab::*;

use crate::job::{Job, Outcome, isolate, run_table};

/// Options that can share one Envoy, each with a value if it takes one.
const SERVING: [(Outcome, &[&str]); 2] = [
    (
        Outcome::HotRestart,
        &[
            "--admin-address-path admin.txt",
            "--allow-unknown-fields",
            "--allow-unknown-static-fields",
            "--base-id 7",
            "--base-id-path base-id.txt",
            "--component-log-level upstream:warn,config:info",
            "--concurrency 1",
            "--config-path bootstrap.json",
            "--cpuset-threads",
            "--disable-extensions envoy.filters.http/envoy.filters.http.lua",
            "--drain-strategy gradual",
            "--drain-time-s 30",
            "--enable-core-dump",
            "--enable-mutex-tracing",
            "--file-flush-interval-msec 500",
            "--file-flush-min-size-kb 1",
            "--ignore-unknown-dynamic-fields",
            "--local-address-ip-version v6",
            "--log-format --level=%l --version %v",
            "--log-format-escaped",
            "--log-level warn",
            "--log-path envoy-own.log",
            "--log-stacktrace-single-entry",
            "--mode serve",
            "--parent-shutdown-time-s 60",
            "--restart-epoch 0",
            "--service-cluster --help",
            "--service-node web-sidecar-proxy",
            "--service-zone -c",
            "--skip-deprecated-logs",
            "--skip-hot-restart-on-no-parent",
            "--skip-hot-restart-parent-stats",
            "--socket-mode 600",
            "--socket-path hot-restart",
            "--stats-tag one:1",
            "--stats-tag two:2",
            "--use-dynamic-base-id",
        ],
    ),
    (
        Outcome::InPlace,
        &[
            "-c bootstrap.json",
            "-l error",
            "--config-yaml node: {id: web-sidecar-proxy}",
            "--disable-hot-restart",
            "--enable-fine-grain-logging",
            "--reject-unknown-dynamic-fields",
        ],
    ),
];
/// Writes an option and its value as words.
type Form = fn(&str, &str) -> Vec<String>;
/// The forms of an option with a value, and whether Envoy takes each.
const FORMS: [(Form, bool); 5] = [
    (|option, value| vec![option.into(), value.into()], true),
    (|option, value| vec![format!("{option} {value}")], true),
    (|option, value| vec![format!("{option} "), value.into()], true),
    (|option, value| vec![format!("{option}={value}")], false),
    (|option, value| vec![format!("{option}{value}")], false),
];
/// What Envoy ignores at the end of its arguments. The runs take these in turn.
const ENDINGS: [&[&str]; 4] = [
    &["--", "-c", "absent.json", "--version"],
    &["--ignore_rest", "--mode", "validate", "stray"],
    &["", "-"],
    &[],
];
/// Arguments with which Envoy prints or checks something and exits, and its exit status.
const NOT_SERVING: [(&[&str], i32); 9] = [
    (&["--version"], 0),
    (&["--help"], 0),
    (&["-c", "bootstrap.json", "-h"], 0),
    (&["-lh"], 0),
    (&["--hot-restart-version"], 0),
    (&["--mode", "validate", "-c", "bootstrap.json"], 0),
    (&["--mode validate", "-c absent.json"], 1),
    (&["--mode", "init_only", "-c", "bootstrap.json"], 0),
    (&["--mode", "nonsense"], 1),
];

fn options_in_help(envoy: &str) -> BTreeSet<String> {
    let (_, (help, _)) = outcome(Command::new(tool(envoy)).arg("--help"));
    let headings = help.lines().filter(|line| line.starts_with("   -"));
    let words = headings.flat_map(str::split_whitespace).filter(|word| word.starts_with('-'));
    words.map(|word| word.trim_end_matches(',').to_owned()).collect()
}

#[test]
fn the_tables_have_every_option_that_envoy_has() {
    let serving = SERVING.iter().flat_map(|(_, options)| *options);
    let others = ENDINGS.into_iter().chain(NOT_SERVING.map(|(args, _)| args)).flatten();
    let known: BTreeSet<&str> =
        serving.chain(others).flat_map(|row| row.split(' ').next()).collect();
    for envoy in ENVOYS {
        let offered = options_in_help(envoy);
        assert!(offered.contains("--concurrency") && offered.contains("-l"), "{offered:?}");
        let new: Vec<_> =
            offered.iter().filter(|option| !known.contains(option.as_str())).collect();
        assert!(new.is_empty(), "{envoy} has options that the tables do not: {new:?}");
    }
}

#[test]
fn every_option_in_every_form_has_the_same_effect_under_the_keeper() {
    isolate();
    for envoy in ENVOYS {
        let (offered, mut endings) = (options_in_help(envoy), ENDINGS.into_iter().cycle());
        for (outcome, options) in SERVING {
            for (form, is_taken) in FORMS {
                let mut job = Job::on(envoy);
                job.args.clear();
                for row in options {
                    match row.split_once(' ') {
                        _ if !offered.contains(row.split(' ').next().unwrap()) => {}
                        Some((option, value)) => job.args.extend(form(option, value)),
                        None => job.add_args(&[row]),
                    }
                }
                job.add_args(endings.next().unwrap());
                job.bootstrap["node"]["id"] = "replaced-by-an-option".into();
                job.outcome = if is_taken { outcome } else { Outcome::Refused };
                println!("{envoy} {:?}", job.args);
                job.compare();
            }
        }
    }
}

#[test]
fn options_that_do_not_serve_do_what_they_do_on_bare_envoy() {
    isolate();
    let mut job = Job::on(ENVOYS[1]);
    for (args, status) in NOT_SERVING {
        job.args = vec!["-l".into(), "off".into()];
        job.add_args(args);
        let bare = outcome(&mut job.bare_command());
        assert_eq!(bare.0, status, "{args:?}: {bare:?}");
        assert_eq!(outcome(&mut job.keeper_command()), bare, "{args:?}");
    }
}

#[test]
fn an_envoy_without_an_extension_that_the_keeper_needs_still_serves() {
    run_table(&[("no HTTP router", |job| {
        job.add_args(&["--disable-extensions", "envoy.filters.http/envoy.filters.http.router"]);
        // Only the TCP listener can do without the router.
        job.lab
            .xds
            .edit(|mesh| mesh.without_listeners = vec!["public_listener", "outbound_listener"]);
        job.lab.layout.inbound = job.lab.layout.tcp;
        job.outcome = Outcome::Bare("--disable-extensions");
    })]);
}
