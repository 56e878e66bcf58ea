//! The Envoy processes.

pub mod admin;
mod admin_address;
mod clients;
pub mod command;
mod compare;
mod connections;
pub mod handover;
pub mod hot_restart;
mod log;
pub mod log_filter;
pub mod process;
pub mod room;
mod sockets;
mod threads;
mod workers;
