//! The Envoy processes.

pub mod admin;
pub mod args;
pub mod fleet;
pub mod hot_restart;
pub mod launch;
pub mod memory;
mod sockets;
