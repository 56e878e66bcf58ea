//! HTTP: two clients, a small server, and Prometheus's text.

pub mod client;
pub mod connection;
pub mod exposition;
pub mod server;
