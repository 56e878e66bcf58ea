//! The keeper with real Envoy and the xDS stand-in. It needs no root.

mod commands;
mod crashes;
mod outages;
mod relay;
mod restarts;
mod rotation;
mod secrets;
mod sources;
mod stopping;
mod tls;

/// A retry schedule that keeps a test from waiting.
const BRISK: &str = "--retry-backoff 50ms --retry-max-backoff 200ms";
