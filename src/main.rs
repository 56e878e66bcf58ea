//! A supervisor for one Envoy proxy in a Consul mesh. `docs/architecture.md` is the map.

#![cfg_attr(not(test), deny(clippy::unwrap_used))]

mod bootstrap;
mod cli;
mod commands;
mod envoy;
mod process;
mod runtime;
mod xds;

use std::process::ExitCode;
use std::time::Duration;
use std::{env, io};

use keeper_host::config::variables;
use keeper_host::env::Env;

use crate::cli::Command;
use crate::process::reexec::{self, Inheritance};
use crate::runtime::resume::{PAUSE_WHILE_STOPPING, must_give_up};

fn main() -> io::Result<ExitCode> {
    let inherited = reexec::inherit();
    let env = capture_env();
    if let Some(status) = commands::image::run_script(&env) {
        return Ok(status.into());
    }
    // Bad usage exits with status 2.
    let command = variables::parse(env::args_os(), &env).unwrap_or_else(|error| {
        retry_if_inherited(&inherited);
        let message = error.to_string();
        let said = keeper_core::text::without_secrets(&message);
        if said != message {
            eprint!("{said}");
            std::process::exit(error.exit_code());
        }
        error.exit()
    });
    process::signals::survive_file_size_limit();
    process::memory::return_freed_memory();
    keeper_host::dial::use_built_in_resolver();
    // The loop has one thread. A few others look up names and read files.
    let threads = tokio::runtime::Builder::new_current_thread()
        .max_blocking_threads(keeper_host::blocking::MAX_THREADS)
        .thread_keep_alive(Duration::MAX)
        .enable_all()
        .build()
        .inspect_err(|_| retry_if_inherited(&inherited))?;
    let status = tokio::task::LocalSet::new().block_on(&threads, execute(command, &env, inherited));
    // A name lookup that hangs must not hold up the exit.
    threads.shutdown_background();
    Ok(status.into())
}

/// How long a stop waits for a keeper that does not get as far as its options.
const LONGEST_RETRY: Duration = Duration::from_secs(5);

/// After an exec there may be an Envoy, which an exit would end.
fn retry_if_inherited(inherited: &Option<Inheritance>) {
    if inherited.as_ref().is_some_and(|inherited| !must_give_up(inherited, LONGEST_RETRY)) {
        std::thread::sleep(PAUSE_WHILE_STOPPING);
        reexec::retry();
    }
}

fn capture_env() -> Env {
    let variables = env::vars_os().map(|(name, value)| (name.into_string(), value.into_string()));
    Env::new(variables.filter_map(|(name, value)| name.ok().zip(value.ok())))
}

async fn execute(command: Command, env: &Env, inherited: Option<Inheritance>) -> u8 {
    match command {
        Command::Run(options) => commands::run::run(&options, env, inherited).await,
        Command::CheckUpgrade { state, arguments } => {
            commands::check_upgrade::check_upgrade(&state, arguments, env)
        }
        Command::Doctor { options, json } => commands::doctor::doctor(&options, env, json).await,
        Command::Wait { keeper, timeout } => commands::client::wait(&keeper, env, timeout).await,
        Command::Health(keeper) => commands::client::health(&keeper, env).await,
        Command::Status { keeper, json } => commands::client::status(&keeper, env, json).await,
        Command::Node { command } => keeper_node::commands::execute(command, env).await,
        Command::Generate { folder } => commands::generate::generate(&folder),
    }
}
