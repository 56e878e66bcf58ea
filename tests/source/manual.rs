//! The manual and the shipped files say what the program does.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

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
    let of_the_node = ["registrations", "health", "token_expiry_seconds"];
    served.extend(of_the_node.map(|name| format!("envoy_keeper_node_{name}")));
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

#[test]
fn each_reason_of_the_node_has_a_runbook_entry_and_an_alert() {
    let mut command = std::process::Command::new(keeper::program());
    command.env_clear().args(["node", "metrics", "--http-addr", &Lab::new().at(1).to_string()]);
    let page = process::run(&mut command);
    let series = page.lines().filter(|line| line.starts_with("envoy_keeper_node_health{"));
    let faults: Vec<&str> = series
        .filter_map(|line| line.split(' ').next())
        .filter(|name| !name.contains("\"ok\""))
        .collect();
    assert_eq!(faults.len(), 6, "{page}");
    for series in faults {
        let entry = format!("### Node: `{}`", series.split('"').nth(1).unwrap());
        assert!(
            read("docs/runbook.md").contains(&entry)
                && read("packaging/alerts.yml").contains(series),
            "{series}"
        );
    }
}

/// The README, the changelog and every page of the manual.
fn pages() -> Vec<PathBuf> {
    let docs = fs::read_dir(repository().join("docs")).unwrap();
    let others = ["README.md", "CHANGELOG.md"].map(|name| repository().join(name));
    docs.map(|entry| entry.unwrap().path()).chain(others).collect()
}

/// The anchors that GitHub gives to the headings of a page.
fn anchors(page: &Path) -> Vec<String> {
    let text = fs::read_to_string(page).unwrap();
    let outside_code = text.split("```").step_by(2).flat_map(str::lines);
    let headings = outside_code.filter(|line| line.starts_with('#'));
    let anchor = |heading: &str| {
        let title = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        title.replace(|c: char| !c.is_alphanumeric() && c != '-' && c != '_', "")
    };
    headings.map(anchor).collect()
}

#[test]
fn every_link_in_the_manual_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for page in pages() {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_anchor = || anchor.is_empty() || anchors(&target).contains(&anchor.into());
            if !target.exists() || !has_anchor() {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}

#[test]
fn the_readme_has_at_most_1300_words() {
    let count = read("README.md").split_whitespace().count();
    assert!(count <= 1300, "it has {count}; move what a new user does not need to a page");
}
