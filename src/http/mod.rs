//! The keeper's own HTTP server, and its metrics.

pub mod metrics;
pub mod server;
