//! What `node release` must see of Consul before it says "safe", and what it makes of a slip.

use std::fs;
use std::os::unix::fs::symlink;

use lab::*;

use crate::node::{empty_node, node};

/// Each case also shows that it stops when waiting is of no use.
fn release(lab: &Lab, flags: &str) -> (i32, String) {
    let start = std::time::Instant::now();
    let line = format!("release --old-token-file old.token --timeout 60s {flags}");
    let (status, said) = node(lab, line.trim());
    assert!(start.elapsed() < secs(60), "it waited until its timeout: {said}");
    (status, said)
}

#[track_caller]
fn assert_says(lab: &Lab, flags: &str, expected: i32, words: &[&str]) {
    let (status, said) = release(lab, flags);
    let old = fs::read_to_string(lab.path("old.token")).unwrap();
    assert!(
        status == expected && words.iter().all(|word| said.contains(word)),
        "{words:?}: {said}"
    );
    assert!(!said.contains(&old), "the token was printed");
}

fn ordinary(token: &str) -> Value {
    let checks = json!([{"name": "one", "ttl": "1h"}, {"name": "two", "ttl": "1h"}]);
    json!({
        "service": {"name": "configured", "token": token, "checks": checks},
        "check": {"name": "disk", "ttl": "1h"},
    })
}

#[test]
fn an_ordinary_node_is_safe_with_no_ignore_and_says_what_that_rests_on() {
    let (lab, mut consul, old) = empty_node();
    consul.configure(&ordinary(&consul.token()));
    consul.restart();
    consul.put("agent/maintenance?enable=true", Value::Null);
    let accessor_id = consul.accessor_id(&old);
    assert_says(&lab, "", 0, &[&accessor_id, "Checked:", "3.json", "Not checked:", "other nodes"]);
    let report: Value = serde_json::from_str(&release(&lab, "--json").1).unwrap();
    assert_eq!((&report["safe"], &report["accessor_id"]), (&json!(true), &json!(accessor_id)));
    assert!(report["checked"][0].is_string() && report["unchecked"][0].is_string());

    consul.register(&old, json!({"Name": "by-hand"}));
    assert_says(&lab, "--ignore by-hand", 1, &["service  by-hand"]);
    // With its file gone, it could be on any token.
    let files = fs::read_dir(consul.data.join("services")).unwrap().flatten();
    files.for_each(|file| drop(fs::remove_file(file.path())));
    assert_says(&lab, "", 1, &["unknown  by-hand", "--ignore by-hand"]);
    assert_says(&lab, "--ignore by-hand", 0, &["by-hand, by --ignore"]);
}

#[test]
fn consul_is_a_holder_wherever_its_configuration_has_or_had_the_token() {
    let (lab, mut consul, old) = empty_node();
    let own = json!({"acl": {"tokens": {"agent": old, "default": old}}});
    for settings in [own, ordinary(&old)] {
        consul.configure(&settings);
        consul.restart();
        assert_says(&lab, "--ignore consul --ignore configured", 1, &["agent    Consul", "3.json"]);
    }
    let operator = fs::read(lab.path("operator.token")).unwrap();
    lab.write("operator.token", consul.token_with(r#"agent_prefix "" { policy = "read" }"#));
    assert_says(&lab, "", 1, &["agent    Consul", "service:read"]);
    lab.write("operator.token", operator);

    // The file is corrected, removed, or swapped for an older one, and Consul has not read it again.
    let (file, target) = (lab.path("consul/3.json"), lab.path("linked.json"));
    lab.write("older.json", "{}");
    let edits: [&dyn Fn(); 3] =
        [&|| fs::write(&file, "{}").unwrap(), &|| fs::remove_file(&file).unwrap(), &|| {
            fs::remove_file(&target).unwrap();
            symlink(lab.path("older.json"), &target).unwrap();
        }];
    for edit in edits {
        let _ = fs::remove_file(&file);
        fs::write(&target, json!({"acl": {"tokens": {"agent": old}}}).to_string()).unwrap();
        symlink(&target, &file).unwrap();
        consul.restart();
        edit();
        assert_says(&lab, "", 1, &["has changed since Consul read it", "--ignore consul"]);
    }
    consul.restart();
    assert_says(&lab, "", 0, &[]);
}

#[test]
fn a_configured_token_is_seen_through_an_escape_and_listed_once_it_is_dead() {
    let (lab, mut consul, old) = empty_node();
    let escaped = format!("\\u{:04x}{}", old.as_bytes()[0], &old[1..]);
    consul.configure(&ordinary(&old));
    lab.write("consul/3.json", ordinary("TOKEN").to_string().replace("TOKEN", &escaped));
    consul.restart();
    assert_says(&lab, "", 1, &["agent    Consul", "3.json"]);
    assert_eq!(node(&lab, "status").0, 0);
    consul.revoke(&old);
    let (status, said) = node(&lab, "status");
    assert!(status == 2 && said.contains("3.json: it is on the dead token"), "{said}");
    assert!(node(&lab, "metrics").1.contains("registrations{token=\"dead\"} 1"));
}

#[test]
fn a_token_that_is_typed_in_place_of_a_path_is_not_printed() {
    let (lab, _consul, old) = empty_node();
    for line in ["release --old-token-file", "release"] {
        let (status, said) = node(&lab, &format!("{line} {old}"));
        assert!(status != 0 && said.contains("may be a token") && !said.contains(&old), "{line}");
    }
}

#[test]
fn consul_is_a_holder_of_what_its_api_gave_it() {
    let (lab, mut consul, old) = empty_node();
    consul.put("agent/token/default", json!({"Token": old}));
    assert_says(&lab, "--ignore consul", 1, &["agent    Consul", "set-agent-token"]);

    consul.configure(&json!({"acl": {"enable_token_persistence": true}}));
    consul.restart();
    assert!(!release(&lab, "").1.contains("set-agent-token"), "nothing is left unchecked");
    consul.put("agent/token/agent", json!({"Token": old}));
    assert_says(&lab, "", 1, &["agent    Consul"]);
    for damaged in ["", r#"{"agent": "#, r#"{"tokens": {"agent": "x"}}"#, r#"{"sealed": "eA=="}"#] {
        fs::write(consul.data.join("acl-tokens.json"), damaged).unwrap();
        assert_says(&lab, "", 1, &["unknown", "acl-tokens.json"]);
    }
    fs::write(consul.data.join("acl-tokens.json"), format!(r#"{{"agent": "{old}"#)).unwrap();
    assert_says(&lab, "--ignore consul", 1, &["agent    Consul", "acl-tokens.json"]);
}

#[test]
fn an_agent_token_that_is_in_no_file_may_be_any_that_can_write_the_node() {
    let (lab, mut consul, old) = empty_node();
    consul.configure(&json!({"acl": {"tokens": {"agent": ""}}}));
    consul.restart();
    consul.put("agent/token/agent", json!({"Token": old}));
    assert_says(
        &lab,
        "",
        1,
        &["unknown  Consul", "enable_token_persistence", "--ignore consul-tokens"],
    );
    lab.write("old.token", consul.token_with(r#"service "web" { policy = "write" }"#));
    assert_says(&lab, "", 0, &["safe to delete"]);
}

#[test]
fn a_file_that_holds_something_other_than_the_token_is_named_as_a_slip() {
    let (lab, mut consul, old) = empty_node();
    consul.configure(&ordinary(&old));
    consul.restart();
    consul.register(&old, json!({"Name": "by-hand"}));
    let (used, unused) = (consul.accessor_id(&old), consul.accessor_id(&consul.token()));
    for (slip, words) in [
        (&*used, "it holds an AccessorID"),
        (&unused, "it holds an AccessorID"),
        (&old[..old.len() - 1], "mistyped"),
        ("changeme", "mistyped"),
    ] {
        lab.write("old.token", slip);
        assert_says(&lab, "--ignore consul", 1, &["old.token", words]);
    }

    // A dead token that something holds is no slip, and cannot be the command's own.
    consul.revoke(&old);
    lab.write("old.token", &old);
    assert_says(&lab, "", 1, &["service  by-hand"]);
    lab.write("operator.token", &old);
    assert_says(&lab, "", 1, &["--token-file"]);
    for line in ["status".into(), format!("status --consul-data-dir {}", consul.data.display())] {
        let (status, said) = node(&lab, &line);
        assert!(status == 2 && said.contains("403") && said.contains("--token-file"), "{said}");
    }
}

/// Consul 1.8 has no namespaces, so the test answers in the place of an agent that counts two
/// services, and shows one.
#[test]
fn a_list_that_lacks_a_namespace_proves_nothing() {
    for (namespaces, is_whole) in
        [(json!([]), false), (json!([{"Name": "a"}, {"Name": "b"}]), true)]
    {
        let lab = Lab::new();
        let agent = canned::Server::start(lab.at(8500), move |path| match path {
            "/v1/agent/self" => Some(json!({"Stats": {"agent": {"services": "2", "checks": "0"}}})),
            "/v1/namespaces" => Some(namespaces.clone()),
            "/v1/agent/services" => Some(json!({"web": {"ID": "web", "Service": "web"}})),
            "/v1/agent/checks" => Some(json!({})),
            "/v1/acl/token/self" => Some(json!({"AccessorID": fastrand::u64(..).to_string()})),
            _ => None,
        });
        for file in ["old.token", "operator.token", "data/node-id", "nomad/alloc/none"] {
            lab.write(file, "text-of-a-token");
        }
        assert_says(&lab, "--consul-data-dir data", 1, &["no agent is seen"]);
        let words = if is_whole { "safe" } else { "every namespace" };
        assert_says(&lab, "--consul-data-dir data --ignore consul", i32::from(!is_whole), &[words]);
        let asked = agent.heads().concat();
        assert_eq!(asked.contains("/v1/agent/services?ns=b"), is_whole);
    }
}
