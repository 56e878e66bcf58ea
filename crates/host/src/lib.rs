//! What the keeper and the `node` commands both use: files, `/proc`, sockets, TLS, Consul's API and
//! the options.

#![cfg_attr(not(test), deny(clippy::unwrap_used))]

pub mod blocking;
pub mod config;
pub mod consul;
pub mod dial;
pub mod env;
pub mod file;
pub mod hcl;
pub mod http;
pub mod nomad;
pub mod procfs;
pub mod report;
pub mod root;
pub mod sockets;
pub mod sync;
pub mod tls;
pub mod token_file;
