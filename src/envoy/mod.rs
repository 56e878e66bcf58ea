//! The Envoy processes.

pub mod admin;
mod admin_address;
pub mod cgroup;
mod clients;
pub mod command;
mod compare;
mod connections;
pub mod handover;
pub mod hot_restart;
mod listening;
pub mod process;
pub mod room;
mod statistics;
mod threads;
mod unix_peers;
