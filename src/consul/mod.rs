//! Consul's HTTP API.

mod acl;
pub mod agent;
pub mod client;
pub mod data_dir;
mod defaults;
pub mod registration;
