//! Addresses, TLS and the HTTP client that every edge shares.

pub mod address;
pub mod http;
pub mod tls;
