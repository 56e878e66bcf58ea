//! The keeper's own HTTP server, and its metrics.

pub mod exposition;
pub mod merge;
pub mod metrics;
pub mod server;
