//! What runs on this node: Nomad's allocations, their keepers' sockets, and their processes.
//!
//! This runs as root among folders that tasks can write to. So it follows no link there, sends no
//! token to a socket, and bounds the size and the time of every answer.

pub mod allocations;
mod folder;
pub mod processes;
pub mod socket;
