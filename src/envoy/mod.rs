//! The Envoy processes.

pub mod admin;
pub mod command;
mod connections;
pub mod hot_restart;
pub mod log_filter;
pub mod process;
mod threads;
