//! The commands. Each command returns its exit status.

pub mod check_upgrade;
pub mod client;
pub mod doctor;
pub mod generate;
pub mod image;
pub mod run;
mod status_view;

use std::path::PathBuf;

use keeper_core::bootstrap::MAX_SIZE;
use keeper_host::config::bootstrap::BootstrapConfig;
use keeper_host::config::error::ConfigError;
use keeper_host::config::options::Options;
use keeper_host::config::preflight::Preflight;
use keeper_host::config::sources::SourceConfig;
use keeper_host::config::{Config, nomad};
use keeper_host::env::Env;
use keeper_host::file::{self, read_tokens};
use keeper_host::report::say;

use crate::envoy::command::PrivateVariables;

/// The configuration of a keeper that runs already, or its first error.
fn parse_config(options: &Options, env: &Env) -> Result<(Config, BootstrapConfig), ConfigError> {
    let mut errors = Vec::new();
    let (config, source) = Config::parse(options, env, allocation_socket(env), &mut errors);
    errors.into_iter().next().map_or(Ok((config, source.ok_or(ConfigError::NoBootstrap)?)), Err)
}

/// Runs the preflight on this process's own files.
fn preflight(options: &Options, env: &Env) -> Preflight {
    Preflight::check(options, env, allocation_socket(env), &|path| file::read(path, MAX_SIZE))
}

fn allocation_socket(env: &Env) -> Option<PathBuf> {
    nomad::http_socket(env).filter(|socket| socket.exists())
}

const NO_HTTP: &str = "Consul's HTTP address is not known, so the keeper cannot renew the service's \
                       registration; set --http-addr or CONSUL_HTTP_ADDR";

/// The variables that no run of Envoy gets, as far as that is known without asking Consul.
fn private_variables(preflight: &Preflight) -> PrivateVariables {
    let private = PrivateVariables::new();
    let of_files = preflight.config.sources.iter().filter_map(|(_, source)| match source {
        SourceConfig::File(path) => read_tokens(path).ok(),
        _ => None,
    });
    of_files
        .flatten()
        .chain(preflight.bootstrap_token.clone())
        .for_each(|token| private.add(&token));
    private
}
