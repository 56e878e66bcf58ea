//! The commands. Each returns its exit status.

pub mod check_upgrade;
pub mod client;
pub mod doctor;
pub mod generate;
pub mod node;
pub mod run;
mod status_view;

use std::io::Write;

use crate::cli::options::Options;
use crate::config::{Config, Unfit, nomad};
use crate::model::env::Env;

fn parse_config(options: &Options, env: &Env) -> Result<Config, Box<Unfit>> {
    Config::parse(options, env, nomad::http_socket(env).filter(|socket| socket.exists()))
}

/// Prints a line, and does not mind a reader that has left, such as `head`.
fn say(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

const NO_HTTP: &str = "Consul's HTTP address is not known, so the keeper cannot renew the service's \
                       registration; set --http-addr or CONSUL_HTTP_ADDR";
