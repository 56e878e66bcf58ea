//! The supervisor of one proxy, and the values that it decides on.
//!
//! Nothing here does I/O. No dependency could, and `clippy.toml` bars that of `std`.

#![cfg_attr(not(test), deny(clippy::unwrap_used))]

pub mod address;
pub mod bootstrap;
pub mod consul;
pub mod dependencies;
pub mod envoy;
pub mod exit;
pub mod file;
pub mod grpc;
pub mod health;
pub mod ids;
pub mod json;
pub mod look;
pub mod notice;
pub mod policy;
pub mod proxy;
pub mod saved;
pub mod source;
pub mod status;
pub mod supervisor;
pub mod text;
pub mod time;
pub mod tls;
pub mod token;
pub mod xds;
