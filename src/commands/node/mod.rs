//! The `node` commands, which look at all of this machine. The files here loop and print, and
//! `src/node/` decides.

mod doctor;
mod metrics;
mod release;
mod status;
mod token;
mod watch;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use signal_hook::consts::{SIGINT, SIGTERM};

use self::token::CommandToken;
use crate::cli::node::{NodeCommand, NodeOptions};
use crate::config::{self, error::ConfigError};
use crate::consul::client::Consul;
use crate::model::env::Env;
use crate::model::exit;
use crate::node::observer::{Node, Observer};

pub async fn execute(command: NodeCommand, env: &Env) -> u8 {
    let (NodeCommand::Status { node, .. }
    | NodeCommand::Release { node, .. }
    | NodeCommand::Watch { node, .. }
    | NodeCommand::Doctor { node, .. }
    | NodeCommand::Metrics { node, .. }) = &command;
    let (mut observer, source) = match parse(node, env) {
        Ok((node, source)) => (Observer::new(node), source),
        Err(errors) => {
            errors.iter().for_each(|error| eprintln!("{error}"));
            let is_doctor = matches!(command, NodeCommand::Doctor { .. });
            return if is_doctor { exit::CONFIG } else { exit::USAGE };
        }
    };
    // Each keeper takes a descriptor or two. With too few descriptors, some keepers would show as
    // unanswering.
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
    match (command, source.read()) {
        (NodeCommand::Watch { listen, .. }, _) => {
            watch::watch(observer, source, listen.as_deref(), env, &stop_flag()).await
        }
        (NodeCommand::Doctor { json, .. }, token) => doctor::doctor(observer, token, json).await,
        (_, Err(error)) => {
            eprintln!("{error}");
            exit::USAGE
        }
        (NodeCommand::Status { json, .. }, Ok(token)) => {
            status::status(&observer.look(token.as_ref(), &[]).await, json)
        }
        (NodeCommand::Release { release, .. }, Ok(token)) => {
            release::release(observer, token, &release, &stop_flag()).await
        }
        (NodeCommand::Metrics { listen, .. }, Ok(_)) => {
            metrics::metrics(observer, source, listen.as_deref(), env).await
        }
    }
}

fn parse(options: &NodeOptions, env: &Env) -> Result<(Node, CommandToken), Vec<ConfigError>> {
    let mut errors = Vec::new();
    let default = config::consul::default_http(None, true);
    let http = config::consul::parse_http(&options.consul, default, env, &mut errors);
    let file = options.token_file.clone().or(env.get("CONSUL_HTTP_TOKEN_FILE").map(PathBuf::from));
    let variable = file.is_none().then(|| config::sources::environment_token(env));
    let variable = variable.and_then(|read| read.map_err(|error| errors.push(error)).ok()?);
    let Some(http) = http.filter(|_| errors.is_empty()) else { return Err(errors) };
    let node = Node {
        nomad_data_dir: options.nomad_data_dir.clone(),
        nomad_alloc_dir: options.nomad_alloc_dir.clone(),
        consul_data_dir: options.consul_data_dir.clone(),
        consul: Consul::new(http),
    };
    Ok((node, CommandToken { file, variable }))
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
