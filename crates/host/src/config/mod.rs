//! Turns options and variables into a configuration, or into all of its errors at once.
//!
//! This layer does no I/O. The keeper checks afterwards what depends on the machine.

pub mod address;
pub mod bootstrap;
pub mod consul;
pub mod envoy_args;
pub mod error;
pub mod listen;
pub mod nomad;
pub mod options;
pub mod preflight;
pub mod sources;
pub mod variables;

use std::path::PathBuf;

use keeper_core::source::TokenSource;
use keeper_core::supervisor::settings::{BootstrapKind, Reregister, Rotation, Settings};

use self::address::MetricsUrl;
use self::bootstrap::BootstrapConfig;
use self::consul::GrpcConfig;
use self::envoy_args::EnvoyArgs;
use self::error::ConfigError;
use self::listen::{Listen, Socket};
use self::options::{HealthOptions, Options};
use self::sources::{LoginConfig, SourceConfig};
use crate::consul::client::HttpConfig;
use crate::env::Env;

const DISABLED: &str =
    "Envoy's arguments have --disable-hot-restart; set --rotation to override that";

/// All that `run` needs to know, apart from where the bootstrap comes from. A value that did not parse is left out.
pub struct Config {
    pub settings: Settings,
    /// The token sources, best first.
    pub sources: Vec<(TokenSource, SourceConfig)>,
    pub envoy: PathBuf,
    pub envoy_args: EnvoyArgs,
    pub grpc: GrpcConfig,
    pub http: Option<HttpConfig>,
    /// Whether an option cannot work without Consul's HTTP API.
    pub needs_http: bool,
    pub listen: Option<Listen>,
    pub socket: Option<Socket>,
    /// What tells this keeper from the others on its host.
    pub bootstrap_source: Option<String>,
    pub replay_limit: usize,
    pub merge_metrics: bool,
    pub app_metrics: Option<MetricsUrl>,
    pub env: Env,
    /// The faults in variables that the keeper does without.
    pub warnings: Vec<ConfigError>,
}

impl Config {
    /// `allocation_socket` is Consul's HTTP socket in the allocation, if that exists.
    pub fn parse(
        options: &Options,
        env: &Env,
        allocation_socket: Option<PathBuf>,
        errors: &mut Vec<ConfigError>,
    ) -> (Self, Option<BootstrapConfig>) {
        let envoy_args = EnvoyArgs::parse(options.envoy_args.clone(), errors);
        let choice = bootstrap::choose(&options.bootstrap, &envoy_args, env, errors);
        let kind = choice.as_ref().map_or(BootstrapKind::File, bootstrap::Choice::kind);
        let needs_http = options.tokens.jwt_file.is_some()
            || options.tokens.reregister == Reregister::Always
            || kind == BootstrapKind::Agent;
        let sources = sources::parse(&options.tokens, kind, env, errors);
        let grpc = GrpcConfig::parse(options, kind, env, errors);
        let default_http = consul::default_http(allocation_socket, needs_http);
        let http = consul::parse_http(&options.consul, default_http, env, errors);
        // Envoy reads none of Consul's variables, so a bad one must not stop a job that ran on it.
        let can_do_without = !needs_http && consul::is_envoys_own(options, kind);
        let is_harmless =
            |error: &mut ConfigError| can_do_without && error.is_in_consuls_variable();
        let warnings = errors.extract_if(.., is_harmless).collect();
        let bootstrap =
            choice.and_then(|choice| choice.finish(&options.bootstrap, http.as_ref(), errors));
        let listen = Listen::parse("--listen", options.health.listen.as_deref(), env);
        let config = Self {
            settings: settings(options, &envoy_args, &sources, kind, http.is_some(), env),
            listen: listen
                .map_err(|error| errors.push(error))
                .ok()
                .filter(|listen| !listen.may_be_nomads(env)),
            socket: Socket::choose(options.health.socket.as_ref(), env),
            bootstrap_source: options.bootstrap.source(),
            replay_limit: options.grpc.replay_limit,
            merge_metrics: options.health.merge_metrics,
            app_metrics: app_metrics(&options.health)
                .map_err(|error| errors.push(error))
                .ok()
                .flatten(),
            envoy: options.envoy.envoy.clone(),
            env: env.clone(),
            sources,
            envoy_args,
            grpc,
            http,
            needs_http,
            warnings,
        };
        (config, bootstrap)
    }

    pub fn login(&self) -> Option<&LoginConfig> {
        match self.sources.first() {
            Some((_, SourceConfig::Login(login))) => Some(login),
            _ => None,
        }
    }
}

fn app_metrics(options: &HealthOptions) -> Result<Option<MetricsUrl>, ConfigError> {
    const FLAG: &str = "--app-metrics-url";
    let Some(text) = &options.app_metrics_url else { return Ok(None) };
    if !options.merge_metrics {
        return Err(ConfigError::Unpaired(FLAG, "--merge-metrics"));
    }
    let problem = "is not a URL without a password; write it like http://127.0.0.1:8080/metrics";
    MetricsUrl::parse(text).map(Some).ok_or(ConfigError::BadValue(FLAG, problem))
}

fn settings(
    options: &Options,
    envoy_args: &EnvoyArgs,
    sources: &[(TokenSource, SourceConfig)],
    bootstrap_kind: BootstrapKind,
    has_http: bool,
    env: &Env,
) -> Settings {
    let Options { tokens, grpc, envoy, health, .. } = options;
    let (rotation, no_hot_restart) = match tokens.rotation {
        None if envoy_args.disable_hot_restart => (Rotation::InPlace, Some(DISABLED.into())),
        given => (given.unwrap_or_default(), None),
    };
    Settings {
        sources: sources.iter().map(|(source, _)| source.clone()).collect(),
        bootstrap_kind,
        command_registers: (options.bootstrap.bootstrap_command.iter())
            .flat_map(|command| command.split_whitespace())
            .any(|word| matches!(word.trim_start_matches('-'), "register" | "register=true")),
        gateway: options.bootstrap.gateway.or_else(|| nomad::proxy_task(env)?.gateway),
        rotation,
        no_hot_restart,
        has_config_yaml: envoy_args.has_config_yaml,
        config_yaml_mentions: envoy_args.config_yaml_mentions,
        drain_time: envoy_args.drain_time,
        is_redirected: false,
        reregister: tokens.reregister,
        has_http,
        recheck_interval: tokens.recheck_interval,
        auth_grace: health.auth_grace,
        outage_grace: health.outage_grace,
        retry_attempts: grpc.retry_attempts,
        retry_backoff: grpc.retry_backoff,
        retry_max_backoff: grpc.retry_max_backoff,
        hang_timeout: envoy.hang_timeout,
        restart_timeout: envoy.restart_timeout,
        drain_timeout: envoy.drain_timeout,
        shutdown_delay: envoy.shutdown_delay,
        shutdown_timeout: envoy.shutdown_timeout,
        required_listeners: health.require_listener.clone(),
    }
}
