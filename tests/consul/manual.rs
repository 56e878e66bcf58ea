//! The manual and the shipped files say what the program does.

use std::collections::BTreeSet;
use std::process::Command;

use lab::*;

fn read(path: &str) -> String {
    std::fs::read_to_string(repository().join(path)).unwrap()
}

/// The words of `text` that begin with `start`.
fn words(text: &str, start: &str) -> BTreeSet<String> {
    let all = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != '-');
    all.filter(|word| word.starts_with(start) && word.len() > start.len())
        .map(String::from)
        .collect()
}

/// The cells of each table row whose first cell begins with `start`.
fn rows(text: &str, start: &str) -> Vec<Vec<String>> {
    let rows = text.lines().filter(|line| line.starts_with(&format!("| `{start}")));
    rows.map(|row| row.split(" | ").map(String::from).collect()).collect()
}

#[test]
fn the_reference_has_every_option_with_its_default() {
    let reference = rows(&read("docs/reference.md"), "--");
    let mut options = BTreeSet::new();
    for command in ["run", "wait", "health", "status"] {
        let help =
            process::run(Command::new(keeper::program()).args([command, "--help"]).env_clear());
        for entry in help.split("\nExample").next().unwrap().split("\n      --").skip(1) {
            let name = format!("--{}", entry.split_whitespace().next().unwrap());
            let row = reference.iter().find(|row| words(&row[0], "--").contains(&name));
            let row = row.unwrap_or_else(|| panic!("{name} is not in the reference"));
            let entry = entry.split_whitespace().collect::<Vec<_>>().join(" ");
            let default = entry.split("[default: ").nth(1).and_then(|rest| rest.split(']').next());
            if let Some(default) = default.filter(|default| !default.contains(' ')) {
                assert_eq!(row[1], format!("`{default}`"), "{name}");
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
    let consul = lab.consul();
    let expiring = consul.put("acl/token", json!({"ExpirationTTL": "1h"}));
    lab.write("token", expiring.to_string());
    let keeper = lab.keeper().args(crate::http(&lab)).start();
    let expiry = || keeper.metric("token_expiry_seconds{source=\"token_file\",fate=\"active\"}");
    assert!((3500.0..=3600.0).contains(&await_some("the expiry is known", SOON, expiry)));
    let metrics = keeper.get("/metrics").1;
    let family = |line: &str| match line.strip_prefix("# TYPE ")?.split_once(' ')? {
        (name, "counter") => Some(format!("{name}_total")),
        (name, _) => Some(name.to_owned()),
    };
    let served: BTreeSet<String> = metrics.lines().filter_map(family).collect();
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
