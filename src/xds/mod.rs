//! The xDS stream between Envoy and Consul.

pub mod cache;
#[cfg(test)]
mod cache_tests;
mod chain;
mod chains;
mod codec;
pub mod content;
mod outline;
mod peer;
pub mod probe;
mod proto;
pub mod relay;
mod replay;
mod reply;
pub mod stream;
#[cfg(test)]
mod tests;
mod tracker;
pub mod upstream;
