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

    /// The values of the variables whose names start with `prefix`.
    pub fn starting_with(&self, prefix: &str) -> impl Iterator<Item = &str> {
        let matching = self.0.iter().filter(move |(name, _)| name.starts_with(prefix));
        matching.map(|(_, value)| value.as_str())
    }
}
