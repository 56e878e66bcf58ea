//! The command line, and the variable that goes with each option.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args, CommandFactory, FromArgMatches, Parser, ValueEnum};

use crate::config::variable;
use crate::supervisor::settings::{Reregister, Rotation};

/// What `never` stands for: long enough, and still safe to add to the clock.
const NEVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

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
    Doctor(Options),
    /// Block until Envoy can carry traffic: for a prestart task
    #[command(after_help = "Example:\n  envoy-keeper wait --timeout 2m && exec my-app")]
    Wait {
        #[command(flatten)]
        keeper: Keeper,
        /// How long to wait
        #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = duration)]
        timeout: Duration,
    },
    /// Print the verdict in one line, and exit 2 if it is critical
    #[command(after_help = "Example:\n  envoy-keeper health --addr 127.0.0.1:20400")]
    Health(Keeper),
    /// Show what is going on, and what to do about it
    #[command(
        after_help = "Example:\n  nomad alloc exec -task connect-proxy-web ALLOC envoy-keeper status"
    )]
    Status {
        #[command(flatten)]
        keeper: Keeper,
        /// Print the JSON of /status
        #[arg(long, value_parser = clap::builder::BoolishValueParser::new())]
        json: bool,
    },
    /// Write the man pages and shell completions, for packaging
    #[command(hide = true)]
    Generate { folder: PathBuf },
}

#[derive(Args)]
pub struct Keeper {
    /// The keeper's address [default: where --listen would put it]
    #[arg(long)]
    pub addr: Option<String>,
}

#[derive(Args)]
pub struct Options {
    /// Bootstrap to adopt and watch [default: -c in ENVOY_ARGS, else Nomad's]
    #[arg(long, value_name = "FILE", help_heading = "Bootstrap")]
    pub bootstrap: Option<PathBuf>,
    /// Shell command that prints a bootstrap; run for each new token, given in CONSUL_HTTP_TOKEN
    #[arg(long, value_name = "CMD", help_heading = "Bootstrap")]
    pub bootstrap_command: Option<String>,
    /// Build the bootstrap for this service's sidecar from Consul's HTTP API
    #[arg(long, value_name = "NAME", help_heading = "Bootstrap")]
    pub sidecar_for: Option<String>,
    /// Build the bootstrap for this proxy from Consul's HTTP API
    #[arg(long, value_name = "ID", help_heading = "Bootstrap")]
    pub proxy_id: Option<String>,
    /// Envoy's admin address in a built bootstrap
    #[arg(
        long,
        value_name = "ADDR",
        default_value = "127.0.0.1:19000",
        help_heading = "Bootstrap"
    )]
    pub admin_bind: String,

    /// File with a workload token; repeat it for more, best first [default: CONSUL_HTTP_TOKEN_FILE]
    #[arg(long, value_name = "FILE", help_heading = "Tokens")]
    pub token_file: Vec<PathBuf>,
    /// File with the Consul token of the node's Nomad agent
    #[arg(long, value_name = "FILE", help_heading = "Tokens")]
    pub agent_token_file: Option<PathBuf>,
    /// Workload identity to log in with
    #[arg(long, value_name = "FILE", help_heading = "Tokens")]
    pub jwt_file: Option<PathBuf>,
    /// Consul auth method to log in to
    #[arg(long, value_name = "NAME", help_heading = "Tokens")]
    pub auth_method: Option<String>,
    /// How Envoy gets a new token [default: hot-restart; in-place with Envoy's --disable-hot-restart]
    #[arg(long, value_name = "MODE", help_heading = "Tokens")]
    pub rotation: Option<Rotation>,
    /// When to renew the service's registration
    #[arg(long, value_name = "WHEN", default_value = "auto", help_heading = "Tokens")]
    pub reregister: Reregister,
    /// How often Consul is made to recheck the token
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = period, help_heading = "Tokens")]
    pub recheck_interval: Duration,

    /// Consul's gRPC address; repeat it for more [default: the bootstrap's]
    #[arg(long, value_name = "ADDR", help_heading = "Consul")]
    pub grpc_addr: Vec<String>,
    /// Consul's HTTP address [default: CONSUL_HTTP_ADDR, else the allocation's socket]
    #[arg(long, value_name = "ADDR", help_heading = "Consul")]
    pub http_addr: Option<String>,
    /// CA that signed Consul's certificate [default: CONSUL_CACERT]
    #[arg(long, value_name = "FILE", help_heading = "Consul")]
    pub ca_file: Option<PathBuf>,
    /// CA for the gRPC port alone [default: CONSUL_GRPC_CACERT]
    #[arg(long, value_name = "FILE", help_heading = "Consul")]
    pub grpc_ca_file: Option<PathBuf>,
    /// Certificate to show to Consul [default: CONSUL_CLIENT_CERT]
    #[arg(long, value_name = "FILE", help_heading = "Consul")]
    pub client_cert: Option<PathBuf>,
    /// Key of that certificate [default: CONSUL_CLIENT_KEY]
    #[arg(long, value_name = "FILE", help_heading = "Consul")]
    pub client_key: Option<PathBuf>,
    /// Name that Consul's certificate must carry [default: CONSUL_TLS_SERVER_NAME]
    #[arg(long, value_name = "NAME", help_heading = "Consul")]
    pub tls_server_name: Option<String>,
    /// Consul Enterprise namespace [default: CONSUL_NAMESPACE]
    #[arg(long, value_name = "NAME", help_heading = "Consul")]
    pub namespace: Option<String>,
    /// Consul Enterprise partition [default: CONSUL_PARTITION]
    #[arg(long, value_name = "NAME", help_heading = "Consul")]
    pub partition: Option<String>,
    /// Failures in a row to get configuration before exiting with 69; 0 is for ever
    #[arg(long, value_name = "N", default_value = "0", help_heading = "Consul")]
    pub retry_attempts: u32,
    /// First pause before any retry
    #[arg(long, value_name = "DURATION", default_value = "250ms", value_parser = period, help_heading = "Consul")]
    pub retry_backoff: Duration,
    /// Longest pause before any retry
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = period, help_heading = "Consul")]
    pub retry_max_backoff: Duration,

    /// The Envoy program
    #[arg(long, value_name = "PATH", default_value = "envoy", help_heading = "Envoy")]
    pub envoy: PathBuf,
    /// Longest that a replaced Envoy keeps its connections
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = duration, help_heading = "Envoy")]
    pub drain_timeout: Duration,
    /// Least time that Envoy serves after a stop signal
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = duration, help_heading = "Envoy")]
    pub shutdown_delay: Duration,
    /// Most time that Envoy serves after a stop signal
    #[arg(long, value_name = "DURATION", default_value = "4s", value_parser = duration, help_heading = "Envoy")]
    pub shutdown_timeout: Duration,

    /// Where to serve health [default: Nomad's port keeper, else 127.0.0.1:20400]
    #[arg(long, value_name = "ADDR", help_heading = "Health")]
    pub listen: Option<String>,
    /// How long denied permission or a stale registration is only a warning
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration, help_heading = "Health")]
    pub auth_grace: Duration,
    /// How long an outage of Consul is only a warning
    #[arg(long, value_name = "DURATION", default_value = "never", value_parser = duration, help_heading = "Health")]
    pub outage_grace: Duration,
    /// Listener without which Envoy is not ready; repeat it for more
    #[arg(long, value_name = "NAME", help_heading = "Health")]
    pub require_listener: Vec<String>,
    /// error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "info", help_heading = "Health")]
    pub log_level: tracing::Level,
    /// Form of the keeper's own log
    #[arg(long, value_name = "FORMAT", default_value = "text", help_heading = "Health")]
    pub log_format: LogFormat,

    /// Arguments for Envoy
    #[arg(last = true)]
    pub envoy_args: Vec<OsString>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

fn duration(text: &str) -> Result<Duration, String> {
    match text.trim() {
        "never" => Ok(NEVER),
        text => humantime::parse_duration(text)
            .map(|duration| duration.min(NEVER))
            .map_err(|error| format!("{error}; write it like 250ms, 1h30m or never")),
    }
}

/// A duration that something repeats after, so zero would spin.
fn period(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|it| it.as_millis() > 0)
        .ok_or_else(|| "it must be at least 1ms".into())
}

/// Exits with status 2 on bad usage.
pub fn parse() -> Command {
    let command = Command::command().mut_subcommands(|command| command.mut_args(with_variable));
    Command::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit())
}

/// Makes an option's variable its default. clap's own way would keep stray spaces and empty
/// values, and would split flags at commas as well.
fn with_variable(arg: clap::Arg) -> clap::Arg {
    let name = |long: &str| format!("ENVOY_KEEPER_{}", long.to_uppercase().replace('-', "_"));
    let Some(value) = arg.get_long().and_then(|long| variable(&name(long))) else { return arg };
    let values: Vec<&str> = match arg.get_action() {
        ArgAction::Append => value.split(',').map(str::trim).filter(|it| !it.is_empty()).collect(),
        _ => vec![&value],
    };
    let shown_in_help = arg.get_action().takes_values();
    arg.default_values(values.into_iter().map(str::to_owned)).hide_default_value(shown_in_help)
}
