//! Consul's HTTP API.

pub mod acl;
pub mod agent;
pub mod client;
pub mod data_dir;
mod defaults;
pub mod listing;
pub mod mark;
pub mod registration;
pub mod rewrite;
mod sidecar_checks;
pub mod takeover;
