//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser};
use keeper_host::config::options::{Options, duration};
use keeper_node::cli::NodeCommand;

const EXAMPLES: &str = "\
Examples:
  As Nomad's sidecar, with its stock arguments:
    envoy-keeper run -- -c /secrets/envoy_bootstrap.json -l info --concurrency 1
  On a plain host, with a token that something else renews:
    envoy-keeper run --sidecar-for web --token-file /run/secrets/consul-token
  With a login of its own:
    envoy-keeper run --sidecar-for web --jwt-file /run/secrets/web.jwt --auth-method workloads
  Before the first start, and when a proxy is unwell:
    envoy-keeper doctor --sidecar-for web --token-file /run/secrets/consul-token
    envoy-keeper status
  On a Nomad client, to follow each rotation of its token:
    envoy-keeper node watch

Every option is also a variable: --token-file is ENVOY_KEEPER_TOKEN_FILE. Lists are
comma-separated there. Durations are like 250ms or 1h30m, or never.";

/// Supervises an Envoy sidecar in a Consul mesh, and rotates its ACL token without dropping a request
#[derive(Parser)]
#[command(name = "envoy-keeper", version, after_help = EXAMPLES, max_term_width = 100)]
pub enum Command {
    /// Supervise Envoy
    #[command(after_help = EXAMPLES)]
    Run(Options),
    /// Test what `run` needs, a line each, changing nothing
    #[command(after_help = EXAMPLES)]
    Doctor {
        /// Print the findings as JSON
        #[arg(long, value_parser = clap::builder::BoolishValueParser::new())]
        json: bool,
        #[command(flatten)]
        options: Options,
    },
    /// Block until Envoy can carry traffic: for a prestart task
    #[command(after_help = "Example:\n  envoy-keeper wait --timeout 2m && exec my-app")]
    Wait {
        #[command(flatten)]
        keeper: KeeperOptions,
        /// How long to wait
        #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = duration)]
        timeout: Duration,
    },
    /// Print the verdict in one line, and exit 2 if it is critical
    #[command(after_help = "Example:\n  envoy-keeper health --addr 127.0.0.1:20400")]
    Health(KeeperOptions),
    /// Show what is going on, and what to do about it
    #[command(
        after_help = "Example:\n  nomad alloc exec -task connect-proxy-web ALLOC envoy-keeper status"
    )]
    Status {
        #[command(flatten)]
        keeper: KeeperOptions,
        /// Print the JSON of /status
        #[arg(long, value_parser = clap::builder::BoolishValueParser::new())]
        json: bool,
    },
    /// Look at every proxy on this machine, or move them all off a token
    Node {
        #[command(subcommand)]
        command: NodeCommand,
    },
    /// Say whether this file can take over from the running keeper that asks
    #[command(hide = true)]
    CheckUpgrade {
        state: PathBuf,
        #[arg(last = true)]
        arguments: Vec<OsString>,
    },
    /// Write the man pages and shell completions, for packaging
    #[command(hide = true)]
    Generate { folder: PathBuf },
}

/// Where a running keeper is.
#[derive(Args)]
pub struct KeeperOptions {
    /// The keeper's address [default: where --listen would put it]
    #[arg(long)]
    pub addr: Option<String>,
    /// The keeper's unix socket, which is tried first [default: where run would put it]
    #[arg(long, value_name = "PATH")]
    pub socket: Option<PathBuf>,
}
