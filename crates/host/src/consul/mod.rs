//! Consul's HTTP API.

pub mod acl;
pub mod agent;
pub mod client;
pub mod defaults;
pub mod mark;
pub mod registration;
pub mod rewrite;
