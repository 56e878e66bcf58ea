//! The keeper's own HTTP server, and its metrics.

pub mod client;
pub mod exposition;
pub mod server;
