//! Names the states, so that the simulation can show that it has visited each.

use super::{Rotation, Tokens};

impl Tokens {
    pub fn state_name(&self) -> &'static str {
        match self.rotation {
            Rotation::Searching { .. } => "Searching",
            Rotation::Steady { .. } => "Steady",
            Rotation::Probing { .. } => "Probing",
            Rotation::Switching { .. } => "Switching",
        }
    }
}
