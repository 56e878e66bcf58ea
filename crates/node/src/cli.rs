//! The commands under `node`, and their options.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{Args, Subcommand};
use keeper_host::config::options::{ConsulOptions, duration};

/// A command that looks at every proxy on this machine.
#[derive(Subcommand)]
pub enum NodeCommand {
    /// Show each proxy, and each service on a stale token; exit 2 if any is unwell
    #[command(after_help = "Example:\n  sudo envoy-keeper node status")]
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
    /// Move this node off each earlier token of Nomad's, and serve its health, for ever
    #[command(
        after_help = "Example, which envoy-keeper-node.service runs:\n  envoy-keeper node watch"
    )]
    Watch {
        /// Serve /health and /metrics on this address
        #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:19401")]
        listen: String,
        #[command(flatten)]
        node: NodeOptions,
    },
    /// Test what a rotation of Nomad's token needs, a line each, changing nothing
    #[command(after_help = "Example:\n  sudo envoy-keeper node doctor")]
    Doctor {
        /// Print the findings as JSON
        #[arg(long, value_parser = BoolishValueParser::new())]
        json: bool,
        #[command(flatten)]
        node: NodeOptions,
    },
    /// Print every keeper's metrics, labelled by allocation and task, or serve them
    #[command(after_help = "Example:\n  envoy-keeper node metrics --listen 127.0.0.1:19401")]
    Metrics {
        /// Serve them on this address, at /metrics
        #[arg(long, value_name = "ADDR")]
        listen: Option<String>,
        #[command(flatten)]
        node: NodeOptions,
    },
}

/// Where this machine's Nomad and Consul agent are. What is not given comes from the settings of
/// the node's unit, or else from the agents.
#[derive(Args)]
pub struct NodeOptions {
    /// The Nomad client's data folder [default: the client's own, else /opt/nomad/data]
    #[arg(long, value_name = "DIR")]
    pub nomad_data_dir: Option<PathBuf>,
    /// Nomad's client { alloc_dir } [default: the running client's, else alloc in its data folder]
    #[arg(long, value_name = "DIR")]
    pub nomad_alloc_dir: Option<PathBuf>,
    /// The Consul agent's data folder [default: ask the agent]
    #[arg(long, value_name = "DIR")]
    pub consul_data_dir: Option<PathBuf>,
    /// File with a token for Consul [default: CONSUL_HTTP_TOKEN_FILE or CONSUL_HTTP_TOKEN, else Nomad's]
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    #[command(flatten, next_help_heading = "Consul")]
    pub consul: ConsulOptions,
}

/// The options of `node release`.
#[derive(Args)]
pub struct ReleaseOptions {
    /// File with the token that is to be deleted [default: each earlier token of Nomad's]
    #[arg(long, value_name = "FILE")]
    pub old_token_file: Option<PathBuf>,
    /// How long to wait
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = duration)]
    pub timeout: Duration,
    /// The ID on the line of something unknown, which you know not to hold the token; repeat it for
    /// more
    #[arg(long, value_name = "ID")]
    pub ignore: Vec<String>,
    /// Print JSON
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub json: bool,
}
