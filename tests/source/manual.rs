//! The manual and the shipped files say what the program does.

use std::collections::BTreeSet;

use lab::*;

use crate::{COMMANDS, help, read, words};

/// The cells of each table row whose first cell begins with `start`.
fn rows(text: &str, start: &str) -> Vec<Vec<String>> {
    let rows = text.lines().filter(|line| line.starts_with(&format!("| `{start}")));
    rows.map(|row| row.split(" | ").map(String::from).collect()).collect()
}

#[test]
fn the_reference_has_every_option_with_its_default() {
    let reference = rows(&read("docs/reference.md"), "--");
    let mut options = BTreeSet::new();
    for command in COMMANDS {
        let help = help(command);
        for entry in help.split("\nExample").next().unwrap().split("\n      --").skip(1) {
            let name = format!("--{}", entry.split_whitespace().next().unwrap());
            let rows: Vec<_> =
                reference.iter().filter(|row| words(&row[0], "--").contains(&name)).collect();
            assert!(!rows.is_empty(), "{name} is not in the reference");
            let entry = entry.split_whitespace().collect::<Vec<_>>().join(" ");
            let default = entry.split("[default: ").nth(1).and_then(|rest| rest.split(']').next());
            if let Some(default) = default.filter(|default| !default.contains(' ')) {
                assert!(rows.iter().any(|row| row[1] == format!("`{default}`")), "{name}");
            }
            options.insert(name);
        }
    }
    assert_eq!(options, reference.iter().flat_map(|row| words(&row[0], "--")).collect());

    let shipped = [
        "systemd/example.env",
        "packaging/nomad/login.nomad.hcl",
        "packaging/nomad/transparent-proxy.nomad.hcl",
    ];
    for variable in words(&shipped.map(read).concat(), "ENVOY_KEEPER_") {
        let option = variable.replace("ENVOY_KEEPER_", "--").to_lowercase().replace('_', "-");
        assert!(options.contains(&option), "{variable} is no option");
    }
}

#[test]
fn the_manual_has_every_metric_reason_and_status_field() {
    let lab = Lab::new();
    let keeper = lab.keeper().start();
    let metrics = keeper.get("/metrics").1;
    let family = |line: &str| match line.strip_prefix("# TYPE ")?.split_once(' ')? {
        (name, "counter") => Some(format!("{name}_total")),
        (name, _) => Some(name.to_owned()),
    };
    let mut served: BTreeSet<String> = metrics.lines().filter_map(family).collect();
    // These need Consul, a leaf and `--merge-metrics`, and are served in other tiers' tests.
    let elsewhere = ["token_expiry_seconds", "leaf_expiry_seconds", "scrape_up"];
    served.extend(elsewhere.map(|name| format!("envoy_keeper_{name}")));
    served.insert("envoy_keeper_node_registrations".into());
    let reference = read("docs/reference.md");
    assert_eq!(served, words(&reference, "envoy_keeper_"));
    assert!(words(&read("packaging/alerts.yml"), "envoy_keeper_").is_subset(&served));

    let reasons = metrics
        .lines()
        .filter_map(|line| line.strip_prefix("envoy_keeper_health{reason=\"")?.split('"').next());
    let runbook = read("docs/runbook.md");
    let entries = runbook.lines().filter_map(|line| line.strip_prefix("## `")?.strip_suffix('`'));
    assert_eq!(reasons.collect::<BTreeSet<_>>(), entries.collect());

    for field in keeper.status().as_object().unwrap().keys() {
        assert!(reference.contains(&format!("`{field}`")), "{field} is not in the reference");
    }
}
