//! Consul's HTTP API.

mod acl;
pub mod agent;
pub mod client;
mod defaults;
pub mod registration;
