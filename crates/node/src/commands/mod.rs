//! The `node` commands, which look at all of this machine. The files here loop and print, and
//! `src/node/` decides.

mod doctor;
mod metrics;
mod monitor;
mod release;
mod status;
mod watch;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use keeper_core::exit;
use keeper_host::env::Env;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::cli::NodeCommand;
use crate::observer::Observer;
use crate::options::Options;

pub async fn execute(command: NodeCommand, env: &Env) -> u8 {
    // Each keeper takes a descriptor or two. With too few descriptors, some keepers would show as
    // unanswering.
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
    let failure =
        if matches!(command, NodeCommand::Doctor { .. }) { exit::CONFIG } else { exit::USAGE };
    run(command, env).await.unwrap_or_else(|errors| {
        errors.iter().for_each(|error| eprintln!("{error}"));
        failure
    })
}

async fn run(command: NodeCommand, env: &Env) -> Result<u8, Vec<String>> {
    let lenient = |given| {
        let observer = Options::parse(given, env).and_then(Observer::new);
        observer.map_err(|errors| errors.iter().map(ToString::to_string).collect::<Vec<_>>())
    };
    // `node watch` and the doctor go on without their token file, and say what is wrong with it.
    let strict = |given| {
        let observer = lenient(given)?;
        observer.options.bad_token_file().map_or(Ok(observer), |error| Err(vec![error]))
    };
    Ok(match command {
        NodeCommand::Watch { listen, node } => {
            watch::watch(lenient(node)?, &listen, env, &stop_flag()).await
        }
        NodeCommand::Doctor { json, node } => doctor::doctor(lenient(node)?, json).await,
        NodeCommand::Status { json, node } => status::status(&strict(node)?.look(&[]).await, json),
        NodeCommand::Release { release, node } => {
            release::release(strict(node)?, &release, &stop_flag()).await
        }
        NodeCommand::Metrics { listen, node } => {
            metrics::metrics(strict(node)?, listen.as_deref(), env).await
        }
    })
}

/// A flag that a stop signal raises, so that marks can be taken back. A second signal ends the
/// process at once.
fn stop_flag() -> Arc<AtomicBool> {
    let flag = Arc::<AtomicBool>::default();
    for signal in [SIGINT, SIGTERM] {
        // Registering fails only for a signal that cannot be caught.
        let _ = signal_hook::flag::register_conditional_default(signal, flag.clone());
        let _ = signal_hook::flag::register(signal, flag.clone());
    }
    flag
}
