//! The commands under `node`, and their options.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{Args, Subcommand};

use super::options::{ConsulOptions, duration};

/// A command that looks at every proxy on this machine.
#[derive(Subcommand)]
pub enum NodeCommand {
    /// Show a row for each proxy on this node, and exit 2 if any is unwell
    #[command(after_help = "Example:\n  sudo -E envoy-keeper node status")]
    Status {
        /// Print JSON
        #[arg(long, value_parser = BoolishValueParser::new())]
        json: bool,
        #[command(flatten)]
        node: NodeOptions,
    },
    /// Move this node off a token, and exit 0 once that is safe to delete
    #[command(after_help = "Example, after Nomad has been restarted with a new token:\n  \
                            envoy-keeper node release --old-token-file old.token && consul acl token delete ...")]
    Release {
        #[command(flatten)]
        release: ReleaseOptions,
        #[command(flatten)]
        node: NodeOptions,
    },
    /// Print every keeper's metrics, labelled by allocation and task, or serve them
    #[command(after_help = "Example:\n  envoy-keeper node metrics --listen 127.0.0.1:20401")]
    Metrics {
        /// Serve them on this address, at /metrics
        #[arg(long, value_name = "ADDR")]
        listen: Option<String>,
        #[command(flatten)]
        node: NodeOptions,
    },
}

/// Where this machine's Nomad and Consul agent are.
#[derive(Args)]
pub struct NodeOptions {
    /// The Nomad client's data folder
    #[arg(long, value_name = "DIR", default_value = "/opt/nomad/data")]
    pub nomad_data_dir: PathBuf,
    /// The Consul agent's data folder [default: ask the agent]
    #[arg(long, value_name = "DIR")]
    pub consul_data_dir: Option<PathBuf>,
    /// File with a token for Consul [default: CONSUL_HTTP_TOKEN_FILE, else CONSUL_HTTP_TOKEN]
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Consul")]
    pub consul: ConsulOptions,
}

/// The options of `node release`.
#[derive(Args)]
pub struct ReleaseOptions {
    /// File with the token that is to be deleted
    #[arg(long, value_name = "FILE")]
    pub old_token_file: PathBuf,
    /// How long to wait
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = duration)]
    pub timeout: Duration,
    /// ID of a service or check that you know not to hold the token; repeat it for more
    #[arg(long, value_name = "ID")]
    pub ignore: Vec<String>,
    /// Print JSON
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub json: bool,
}
