//! The options of `run` and `doctor`, grouped as `--help` shows them.
//!
//! `-h` shows only the options that most people need. The others have `hide_short_help`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, ValueEnum};
use keeper_core::proxy::Gateway;
use keeper_core::supervisor::settings::{Reregister, Rotation};
use strum::VariantNames;

/// The duration that `never` stands for. A century is long enough, and still safe to add to the clock.
const NEVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// All options of `run` and `doctor`.
#[derive(Parser)]
pub struct Options {
    /// Arguments for Envoy
    #[arg(last = true)]
    pub envoy_args: Vec<OsString>,
    #[command(flatten, next_help_heading = "Bootstrap")]
    pub bootstrap: BootstrapOptions,
    #[command(flatten, next_help_heading = "Tokens")]
    pub tokens: TokenOptions,
    #[command(flatten, next_help_heading = "Consul")]
    pub consul: ConsulOptions,
    #[command(flatten, next_help_heading = "The xDS stream")]
    pub grpc: GrpcOptions,
    #[command(flatten, next_help_heading = "Envoy")]
    pub envoy: EnvoyOptions,
    #[command(flatten, next_help_heading = "Health")]
    pub health: HealthOptions,
}

/// Where the bootstrap comes from.
#[derive(Args)]
pub struct BootstrapOptions {
    /// Bootstrap to adopt and watch [default: -c in ENVOY_ARGS, else Nomad's]
    #[arg(long, value_name = "FILE")]
    pub bootstrap: Option<PathBuf>,
    /// Shell command that prints a bootstrap; run for each new token, given in CONSUL_HTTP_TOKEN
    #[arg(long, hide_short_help = true, value_name = "CMD")]
    pub bootstrap_command: Option<String>,
    /// Build the bootstrap for this service's sidecar from Consul's HTTP API
    #[arg(long, value_name = "NAME")]
    pub sidecar_for: Option<String>,
    /// Build the bootstrap for this proxy from Consul's HTTP API
    #[arg(long, value_name = "ID")]
    pub proxy_id: Option<String>,
    /// Envoy's admin address in a built bootstrap; port 0 takes any that is free
    #[arg(long, hide_short_help = true, value_name = "ADDR", default_value = "127.0.0.1:19000")]
    pub admin_bind: String,
    /// The proxy is a gateway of this kind [default: from Nomad's task name, or the registration]
    #[arg(long, value_name = "KIND", value_parser = one_of::<Gateway>())]
    pub gateway: Option<Gateway>,
}

impl BootstrapOptions {
    /// The value of the option that says where the bootstrap comes from.
    pub fn source(&self) -> Option<String> {
        let file = self.bootstrap.as_ref().map(|path| path.display().to_string());
        let others = [&self.bootstrap_command, &self.sidecar_for, &self.proxy_id];
        file.or_else(|| others.into_iter().flatten().next().cloned())
    }
}

/// Where tokens come from, and how they rotate.
#[derive(Args)]
pub struct TokenOptions {
    /// File with a workload token; repeat it for more, best first [default: CONSUL_HTTP_TOKEN_FILE]
    #[arg(long, value_name = "FILE")]
    pub token_file: Vec<PathBuf>,
    /// File with the Consul token of the node's Nomad agent
    #[arg(long, value_name = "FILE")]
    pub agent_token_file: Option<PathBuf>,
    /// Workload identity to log in with
    #[arg(long, value_name = "FILE")]
    pub jwt_file: Option<PathBuf>,
    /// Consul auth method to log in to
    #[arg(long, value_name = "NAME")]
    pub auth_method: Option<String>,
    /// Consul Enterprise namespace of that auth method [default: as for --namespace]
    #[arg(long, hide_short_help = true, value_name = "NAME")]
    pub login_namespace: Option<String>,
    /// Whether a hot restart follows a new token [default: auto; in-place with Envoy's --disable-hot-restart]
    #[arg(long, hide_short_help = true, value_name = "MODE", value_parser = one_of::<Rotation>())]
    pub rotation: Option<Rotation>,
    /// When to renew the service's registration
    #[arg(long, hide_short_help = true, value_name = "WHEN", default_value = "auto", value_parser = one_of::<Reregister>())]
    pub reregister: Reregister,
    /// How often Consul is made to recheck the token
    #[arg(long, hide_short_help = true, value_name = "DURATION", default_value = "10s", value_parser = period)]
    pub recheck_interval: Duration,
}

impl TokenOptions {
    /// Whether one of these options says where a token comes from.
    pub fn names_a_source(&self) -> bool {
        !self.token_file.is_empty() || self.agent_token_file.is_some() || self.jwt_file.is_some()
    }
}

/// How to reach Consul's HTTP API.
#[derive(Args)]
pub struct ConsulOptions {
    /// Consul's HTTP address [default: CONSUL_HTTP_ADDR, else the allocation's socket]
    #[arg(long, value_name = "ADDR")]
    pub http_addr: Option<String>,
    /// CA that signed Consul's certificate [default: CONSUL_CACERT]
    #[arg(long, value_name = "FILE")]
    pub ca_file: Option<PathBuf>,
    /// Certificate to show to Consul [default: CONSUL_CLIENT_CERT]
    #[arg(long, hide_short_help = true, value_name = "FILE")]
    pub client_cert: Option<PathBuf>,
    /// Key of that certificate [default: CONSUL_CLIENT_KEY]
    #[arg(long, hide_short_help = true, value_name = "FILE")]
    pub client_key: Option<PathBuf>,
    /// Name that Consul's certificate must carry [default: CONSUL_TLS_SERVER_NAME]
    #[arg(long, hide_short_help = true, value_name = "NAME")]
    pub tls_server_name: Option<String>,
    /// Consul Enterprise namespace [default: CONSUL_NAMESPACE]
    #[arg(long, hide_short_help = true, value_name = "NAME")]
    pub namespace: Option<String>,
    /// Consul Enterprise partition [default: CONSUL_PARTITION]
    #[arg(long, hide_short_help = true, value_name = "NAME")]
    pub partition: Option<String>,
}

/// How to reach Consul's gRPC port.
#[derive(Args)]
pub struct GrpcOptions {
    /// Consul's gRPC address; repeat it for more [default: the bootstrap's]
    #[arg(long, value_name = "ADDR")]
    pub grpc_addr: Vec<String>,
    /// CA for the gRPC port alone [default: CONSUL_GRPC_CACERT]
    #[arg(long, hide_short_help = true, value_name = "FILE")]
    pub grpc_ca_file: Option<PathBuf>,
    /// Most configuration to keep for an Envoy that starts without Consul; 0 is off
    #[arg(long, hide_short_help = true, value_name = "SIZE", default_value = "16MiB", value_parser = size)]
    pub replay_limit: usize,
    /// Failures in a row to get configuration before exiting with 69; 0 is for ever
    #[arg(long, hide_short_help = true, value_name = "N", default_value = "0")]
    pub retry_attempts: u32,
    /// First pause before any retry
    #[arg(long, hide_short_help = true, value_name = "DURATION", default_value = "250ms", value_parser = period)]
    pub retry_backoff: Duration,
    /// Longest pause before any retry
    #[arg(long, hide_short_help = true, value_name = "DURATION", default_value = "15s", value_parser = period)]
    pub retry_max_backoff: Duration,
}

/// How Envoy is run.
#[derive(Args)]
pub struct EnvoyOptions {
    /// The Envoy program
    #[arg(long, value_name = "PATH", default_value = "envoy")]
    pub envoy: PathBuf,
    /// How long a silent main thread of Envoy is only a warning
    #[arg(long, hide_short_help = true, value_name = "DURATION", default_value = "10m", value_parser = period)]
    pub hang_timeout: Duration,
    /// Longest that a new Envoy may take to replace the serving one
    #[arg(long, hide_short_help = true, value_name = "DURATION", default_value = "2m", value_parser = period)]
    pub restart_timeout: Duration,
    /// Longest that a replaced Envoy holds up a restart that is needed
    #[arg(long, hide_short_help = true, value_name = "DURATION", default_value = "15m", value_parser = duration)]
    pub drain_timeout: Duration,
    /// Least time that Envoy serves after a stop signal
    #[arg(long, hide_short_help = true, value_name = "DURATION", default_value = "0s", value_parser = duration)]
    pub shutdown_delay: Duration,
    /// Most time that Envoy serves after a stop signal
    #[arg(long, hide_short_help = true, value_name = "DURATION", default_value = "4s", value_parser = duration)]
    pub shutdown_timeout: Duration,
}

/// How the keeper reports.
#[derive(Args)]
pub struct HealthOptions {
    /// Where to serve health [default: Nomad's port keeper, else 127.0.0.1:20400]
    #[arg(long, value_name = "ADDR")]
    pub listen: Option<String>,
    /// Unix socket to serve on too [default: in the allocation, or in the unit's runtime folder]
    #[arg(long, hide_short_help = true, value_name = "PATH")]
    pub socket: Option<PathBuf>,
    /// Serve the keeper's and Envoy's metrics together, at /stats/prometheus
    #[arg(long, hide_short_help = true, value_parser = clap::builder::BoolishValueParser::new())]
    pub merge_metrics: bool,
    /// The application's metrics, to merge in too
    #[arg(long, hide_short_help = true, value_name = "URL")]
    pub app_metrics_url: Option<String>,
    /// How long denied permission or a stale registration is only a warning
    #[arg(long, hide_short_help = true, value_name = "DURATION", default_value = "5m", value_parser = duration)]
    pub auth_grace: Duration,
    /// How long an outage of Consul is only a warning
    #[arg(long, hide_short_help = true, value_name = "DURATION", default_value = "never", value_parser = duration)]
    pub outage_grace: Duration,
    /// Listener without which Envoy is not ready; repeat it for more
    #[arg(long, hide_short_help = true, value_name = "NAME")]
    pub require_listener: Vec<String>,
    /// How much the keeper logs: error, warn, info, debug or trace
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub log_level: tracing::Level,
    /// Form of the keeper's own log
    #[arg(long, hide_short_help = true, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
}

/// The values of `--log-format`.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

fn one_of<T>() -> impl TypedValueParser<Value = T>
where
    T: VariantNames + FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|name| name.parse())
}

fn size(text: &str) -> Result<usize> {
    let size = text.trim().parse::<bytesize::ByteSize>().ok();
    let size = size.context("write it like 16MiB, 500KB or 0")?;
    Ok(size.as_u64().min(u32::MAX.into()) as usize)
}

pub fn duration(text: &str) -> Result<Duration> {
    match text.trim() {
        "never" => Ok(NEVER),
        text => humantime::parse_duration(text)
            .map(|duration| duration.min(NEVER))
            .map_err(|error| anyhow!("{error}; write it like 250ms, 1h30m or never")),
    }
}

/// Parses the duration after which something repeats. Zero would make the keeper spin.
fn period(text: &str) -> Result<Duration> {
    let period = duration(text)?;
    ensure!(period.as_millis() > 0, "it must be at least 1ms");
    Ok(period)
}
