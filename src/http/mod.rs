//! The routes.

pub mod metrics;
pub mod server;
