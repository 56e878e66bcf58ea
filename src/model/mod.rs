//! Values and parsers that every other layer shares. Nothing here does I/O.

pub mod address;
pub mod bootstrap;
pub mod consul;
pub mod dependencies;
pub mod env;
pub mod envoy;
pub mod exit;
pub mod file;
pub mod finding;
pub mod grpc;
pub mod hcl;
pub mod health;
pub mod ids;
pub mod json;
pub mod look;
pub mod nack;
pub mod nomad;
pub mod notice;
pub mod proxy;
pub mod saved;
pub mod source;
pub mod status;
pub mod text;
pub mod time;
pub mod tls;
pub mod token;
pub mod token_file;
pub mod xds;
pub mod yaml;

/// The same cases of a property test on every run.
#[cfg(test)]
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
