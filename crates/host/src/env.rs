//! A snapshot of the environment variables, so that parsing does not depend on the process.

use std::collections::BTreeMap;

/// The variables by name. Spaces around a value do not count, and an empty variable is unset.
#[derive(Clone, Default)]
pub struct Env(BTreeMap<String, String>);

impl Env {
    pub fn new(variables: impl IntoIterator<Item = (String, String)>) -> Self {
        let trimmed = variables.into_iter().map(|(name, value)| (name, value.trim().to_owned()));
        Self(trimmed.filter(|(_, value)| !value.is_empty()).collect())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// These variables, and those of `fallback` that are not among them.
    pub fn or(&self, fallback: &Self) -> Self {
        Self(fallback.0.clone().into_iter().chain(self.0.clone()).collect())
    }

    /// The values of the variables whose names start with `prefix`.
    pub fn starting_with(&self, prefix: &str) -> impl Iterator<Item = &str> {
        let matching = self.0.iter().filter(move |(name, _)| name.starts_with(prefix));
        matching.map(|(_, value)| value.as_str())
    }
}

/// The `NAME=value` lines of a unit or an environment file, as systemd reads them.
pub fn assignments(text: &str) -> Vec<(String, String)> {
    let text = text.replace("\r\n", "\n");
    let lines =
        text.split(['\n', '\r']).map(str::trim).filter(|line| !line.starts_with(['#', ';']));
    let joined = lines.collect::<Vec<_>>().join("\n").replace("\\\n", " ");
    let pairs = joined.lines().filter_map(|line| line.split_once('=')).map(|(name, value)| {
        let value = value.trim();
        let inside = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
        (name.trim().to_owned(), inside('"').or(inside('\'')).unwrap_or(value).to_owned())
    });
    pairs.collect()
}
