//! The Envoy processes.

pub mod admin;
pub mod args;
pub mod command;
mod connections;
pub mod hot_restart;
pub mod process;
