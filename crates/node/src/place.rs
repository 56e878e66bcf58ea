//! Where on the node a keeper or an Envoy runs.

use std::fmt;

/// A task of a Nomad allocation, or an instance of the keeper's unit.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// A keeper under systemd has no allocation.
    pub allocation: Option<String>,
    /// The task, or the unit's instance.
    pub task: String,
}

impl Place {
    /// What `--ignore` takes for a socket here that names no proxy.
    pub fn id(&self) -> String {
        format!("{}/{}", self.allocation.as_deref().map_or("unit", short), self.task)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.allocation {
            Some(allocation) => write!(f, "{} in {}", self.task, short(allocation)),
            None => f.write_str(&self.task),
        }
    }
}

/// An allocation's ID as Nomad shows it.
pub fn short(allocation: &str) -> &str {
    allocation.get(..8).unwrap_or(allocation)
}
