//! Names the states, so that the simulation can show that it has visited each.

use super::{Registration, Resync};

impl Registration {
    pub fn state_names(&self) -> [&'static str; 2] {
        let resync = match self.resync {
            Resync::Idle => "Idle",
            Resync::Due => "Due",
            Resync::Requested { .. } => "Requested",
        };
        [if self.takeover().is_some() { "Keeper" } else { "Original" }, resync]
    }
}
