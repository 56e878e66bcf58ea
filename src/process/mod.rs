//! The keeper's own process: its children, its signals, its memory, and its exec of itself.

pub mod children;
pub mod memory;
pub mod reexec;
pub mod signals;
