//! `run`: check everything, say what will be missing, then supervise.

use std::os::unix::process::CommandExt;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use keeper_core::exit;
use keeper_core::supervisor::settings::{Reregister, Rotation};
use keeper_host::config::Config;
use keeper_host::config::bootstrap::BootstrapConfig;
use keeper_host::config::options::{LogFormat, Options};
use keeper_host::config::preflight::Preflight;
use keeper_host::env::Env;
use keeper_host::report::{Finding, Subject};
use tracing::{error, info, warn};

use crate::process::children;
use crate::process::memory::forbid_core_dumps;
use crate::process::reexec::{self, Inheritance};
use crate::runtime::host::Host;
use crate::runtime::log_queue::LogQueue;
use crate::runtime::resume::{back_off, must_give_up};
use crate::runtime::{self, log};

/// How long the last lines of the log may hold the exit up.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(200);
const LIMITS: &str = "check the limits on threads and open files";

/// Runs the keeper. `inherited` is what the keeper before it left, after a crash or an upgrade.
pub async fn run(options: &Options, env: &Env, inherited: Option<Inheritance>) -> u8 {
    if let Some(inherited) = &inherited {
        let longest_stop =
            options.envoy.shutdown_delay.saturating_add(options.envoy.shutdown_timeout);
        if must_give_up(inherited, longest_stop) {
            eprintln!("the keeper cannot start again, so it stops without a drain; {LIMITS}");
            return 0;
        }
        back_off(inherited);
    }
    let as_json = options.health.log_format == LogFormat::Json;
    let log = match log::start(options.health.log_level, as_json) {
        Ok(log) => log,
        // The log may be stalled, so nothing is written without its thread.
        Err(_) if inherited.is_some() => reexec::retry(),
        Err(error) => {
            eprintln!("cannot start: {error}; {LIMITS}");
            return exit::CONFIG;
        }
    };
    abort_on_panic(log.clone());
    if let Err(error) = forbid_core_dumps() {
        warn!("a core dump of the keeper would hold tokens and keys: {error}");
    }
    let outcome = match &inherited {
        Some(inherited) => resume(options, env, &log, inherited).await,
        None => start(options, env, &log).await,
    };
    let status = outcome.unwrap_or_else(|error| {
        error!("{error:#}");
        if inherited.is_some() {
            runtime::start_again(&log);
        }
        exit::CONFIG
    });
    log.flush(FLUSH_TIMEOUT);
    status
}

/// Every panic becomes a SIGABRT, which starts the keeper again with nothing dropped.
fn abort_on_panic(log: LogQueue) {
    std::panic::set_hook(Box::new(move |panic| {
        error!("the keeper {panic}");
        log.flush(FLUSH_TIMEOUT / 4);
        std::process::abort();
    }));
}

/// Checks everything, and supervises Envoy if nothing stands in the way.
async fn start(options: &Options, env: &Env, log: &LogQueue) -> Result<u8> {
    let preflight = super::preflight(options, env);
    let only_prints_or_checks = preflight.config.envoy_args.only_prints_or_checks;
    if let Some(cause) = preflight.runs_bare.as_ref().filter(|_| !only_prints_or_checks) {
        warn!(
            "Envoy runs without the keeper, so nothing rotates its token or serves its health: {cause}"
        );
        log.flush(FLUSH_TIMEOUT);
    }
    if preflight.runs_bare.is_some() || only_prints_or_checks {
        return become_envoy(&preflight);
    }
    let Preflight { config, source, mut findings, .. } = preflight;
    // The keeper waits for a bootstrap that is not written yet, and its health says so.
    findings.retain(|finding| finding.has_failed() || finding.subject != Subject::Bootstrap);
    let mut host = Host::check(&config);
    let has_failed = findings.iter().chain(&host.findings).any(Finding::has_failed);
    if let Some(socket) = config.socket.as_ref().filter(|_| !has_failed) {
        host.open_socket(socket);
    }
    findings.append(&mut host.findings);
    findings.iter().for_each(log_finding);
    let Some(source) = source.filter(|_| !findings.iter().any(Finding::has_failed)) else {
        return Ok(exit::CONFIG);
    };
    supervise(config, &source, host, log, None).await
}

/// Goes on supervising the Envoys that the last keeper in this process left.
async fn resume(
    options: &Options,
    env: &Env,
    log: &LogQueue,
    inherited: &Inheritance,
) -> Result<u8> {
    let (config, source) = super::parse_config(options, env)?;
    let host = Host::inherited(&config, &inherited.state()?);
    supervise(config, &source, host, log, Some(inherited)).await
}

/// Replaces this process with Envoy, on the arguments as they were given. Only an error returns.
fn become_envoy(preflight: &Preflight) -> Result<u8> {
    let config = &preflight.config;
    let mut command =
        super::private_variables(preflight).remove_from(children::command(&config.envoy));
    let error = command.args(&config.envoy_args.given).exec();
    bail!("cannot run {}: {error}; check --envoy", config.envoy.display())
}

fn log_finding(finding: &Finding) {
    match (finding.subject, finding.has_failed()) {
        (Subject::Bootstrap, true) => error!("cannot use the bootstrap: {}", finding.detail),
        (_, true) => error!("{}", finding.detail),
        (Subject::Listen, false) => warn!("running without a health endpoint: {}", finding.detail),
        (_, false) => warn!("{}", finding.detail),
    }
}

async fn supervise(
    config: Config,
    source: &BootstrapConfig,
    host: Host,
    log: &LogQueue,
    inherited: Option<&Inheritance>,
) -> Result<u8> {
    if let Some(address) = host.listener.as_ref().and_then(|listener| listener.local_addr().ok()) {
        info!("envoy-keeper {} serves its health on {address}", env!("CARGO_PKG_VERSION"));
    }
    log_limits(&config, source, &host);
    let socket = config.socket.as_ref().map(|socket| socket.path.clone());
    let status = runtime::run(config, source, host, log, inherited).await;
    let status = status.map_err(|error| anyhow!("cannot start: {error:#}; {LIMITS}"))?;
    // The socket may be gone already, along with its folder.
    let _ = socket.map(std::fs::remove_file);
    Ok(status)
}

/// Says what the keeper will not be able to do with this configuration on this machine.
fn log_limits(config: &Config, source: &BootstrapConfig, host: &Host) {
    let settings = host.settings(config);
    match (&settings.no_hot_restart, settings.rotation) {
        (Some(cause), Rotation::HotRestart) => {
            warn!("tokens rotate in place, as Envoy cannot hot-restart: {cause}");
        }
        (Some(cause), Rotation::Auto | Rotation::InPlace) => {
            info!("tokens rotate in place, and Envoy is never restarted: {cause}");
        }
        (None, _) => {}
    }
    // Under Nomad, the `node` commands renew the registration.
    let by_nomad = matches!(source, BootstrapConfig::File(file) if file.is_nomads);
    if !settings.has_http && settings.reregister != Reregister::Never && !by_nomad {
        warn!("{}", super::NO_HTTP);
    }
    let dropped = config.envoy_args.dropped.join(", ");
    if !dropped.is_empty() {
        warn!("ignoring Envoy's {dropped}: the keeper manages hot restarts itself");
    }
    if settings.shutdown_delay > settings.shutdown_timeout {
        warn!("--shutdown-timeout will cut --shutdown-delay short; raise the timeout");
    }
}
