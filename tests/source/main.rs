//! What the source and the manual must keep to: the released interface, and the docs.

mod interface;
mod manual;

use std::collections::BTreeSet;
use std::process::Command;

use lab::{keeper, process, repository};

const COMMANDS: [&str; 10] = [
    "run",
    "doctor",
    "wait",
    "health",
    "status",
    "node status",
    "node release",
    "node metrics",
    "node watch",
    "node doctor",
];

fn read(path: &str) -> String {
    std::fs::read_to_string(repository().join(path)).unwrap()
}

fn help(command: &str) -> String {
    process::run(Command::new(keeper::program()).args(command.split(' ')).arg("--help").env_clear())
}

/// The words of `text` that begin with `start`.
fn words(text: &str, start: &str) -> BTreeSet<String> {
    let all = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != '-');
    all.filter(|word| word.starts_with(start) && word.len() > start.len())
        .map(String::from)
        .collect()
}
