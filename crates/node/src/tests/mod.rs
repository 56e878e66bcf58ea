//! The node's pure functions, on inventories that are written by hand. The expected values come from
//! `docs/node.md` and `docs/runbook.md`.

mod agents;
mod findings;
mod fixtures;
mod health;
mod holder;
mod inventory;
mod lookups;
mod marks;
mod remedies;
mod schedule;
mod spoilers;
mod streams;
mod verdict;

/// Asserts that there is one line for each pattern, which begins as that does. `…` stands for any text.
#[track_caller]
fn assert_lines(lines: Vec<String>, patterns: &[&str]) {
    let fits = |line: &str, pattern: &str| {
        let mut parts = pattern.split('…');
        let rest = line.strip_prefix(parts.next()?)?;
        parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1)).map(drop)
    };
    let all_fit = lines.iter().zip(patterns).all(|(line, pattern)| fits(line, pattern).is_some());
    assert!(lines.len() == patterns.len() && all_fit, "expected {patterns:#?}, found {lines:#?}");
    assert!(!lines.concat().contains("secret-"), "a token shows in {lines:#?}");
}
