//! The xDS stream between Envoy and Consul.

pub mod cache;
#[cfg(test)]
mod cache_tests;
mod codec;
pub mod content;
mod outline;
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

const ADS_METHOD: &str =
    "/envoy.service.discovery.v3.AggregatedDiscoveryService/DeltaAggregatedResources";
