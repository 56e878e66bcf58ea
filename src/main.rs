//! A supervisor for one Envoy sidecar in a Consul mesh. `docs/architecture.md` is the map.

#![cfg_attr(not(test), deny(clippy::unwrap_used))]

mod cli;
mod commands;
mod config;
mod consul;
mod envoy;
mod http;
mod model;
mod net;
mod runtime;
mod supervisor;
mod sys;
mod xds;

use std::process::ExitCode;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use cli::Command;

mod exit {
    pub const USAGE: u8 = 2;
    pub const UNAVAILABLE: u8 = 69;
    pub const CONFIG: u8 = 78;
}

fn main() -> std::io::Result<ExitCode> {
    let command = cli::parse();
    net::use_built_in_resolver();
    // The few other threads look up names and read `/proc`.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .max_blocking_threads(8)
        .thread_keep_alive(Duration::MAX)
        .enable_all()
        .build()?;
    let status = runtime.block_on(async {
        match command {
            Command::Run(options) => commands::run::run(&options).await,
            Command::Doctor(options) => commands::doctor::doctor(&options).await,
            Command::Wait { keeper, timeout } => commands::client::wait(&keeper, timeout).await,
            Command::Health(keeper) => commands::client::health(&keeper).await,
            Command::Status { keeper, json } => commands::client::status(&keeper, json).await,
            Command::Generate { folder } => commands::generate::generate(&folder),
        }
    });
    // A name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    Ok(status.into())
}

/// No lock here guards anything that a panic could leave half done.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
