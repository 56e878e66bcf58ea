//! `run`: check everything, say what will be missing, then supervise.

use std::time::Duration;

use tracing::{error, info, warn};

use crate::cli::options::{LogFormat, Options};
use crate::config::Config;
use crate::config::bootstrap::BootstrapConfig;
use crate::model::env::Env;
use crate::model::exit;
use crate::model::notice::Notice;
use crate::model::saved::SavedState;
use crate::model::status::RotationMode;
use crate::runtime::host::Host;
use crate::runtime::resume::{back_off, must_give_up};
use crate::runtime::{self, Start, log};
use crate::supervisor::settings::Reregister;
use crate::sys::log_queue::LogQueue;
use crate::sys::memory::forbid_core_dumps;
use crate::sys::reexec::{self, Inheritance};

/// How long the last lines of the log may hold the exit up.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(200);
const LIMITS: &str = "check the limits on threads and open files";

/// `inherited` is there if this process was a keeper before, until a crash or an upgrade.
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
    let status =
        supervise(options, env, log.clone(), inherited.as_ref()).await.unwrap_or_else(|errors| {
            errors.iter().for_each(|message| error!("{message}"));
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

async fn supervise(
    options: &Options,
    env: &Env,
    log: LogQueue,
    inherited: Option<&Inheritance>,
) -> Result<u8, Vec<String>> {
    if let Err(error) = forbid_core_dumps() {
        warn!("a core dump of the keeper would hold tokens and keys: {error}");
    }
    let mut start = Start { log, saved: None, notice: None, own_crashes: 0 };
    if let Some(inherited) = inherited {
        start.notice =
            Some(inherited.crash.map_or(Notice::Upgraded, |signal| Notice::KeeperCrashed {
                signal: signal.as_str(),
            }));
        start.own_crashes = inherited.crashes;
        start.saved = Some(SavedState::parse(&inherited.json).map_err(|it| vec![it.to_string()])?);
    }
    let config = super::parse_config(options, env).map_err(|unfit| {
        let host = Host::check(&unfit.common, unfit.bootstrap.as_ref());
        unfit.errors.iter().map(ToString::to_string).chain(host.errors).collect::<Vec<_>>()
    })?;
    let host = match &start.saved {
        Some(state) => Host::inherited(&config.common, state),
        None => Host::check(&config.common, Some(&config.bootstrap)),
    };
    if !host.errors.is_empty() {
        return Err(host.errors);
    }
    if let Some(address) = host.listener.as_ref().and_then(|listener| listener.local_addr().ok()) {
        info!("envoy-keeper {} serves its health on {address}", env!("CARGO_PKG_VERSION"));
    }
    state_limits(&config, &host);
    let socket = config.common.socket.as_ref().map(|socket| socket.path.clone());
    let status = runtime::run(config, host, start).await;
    let status = status.map_err(|error| vec![format!("cannot start: {error:#}; {LIMITS}")])?;
    // It may be gone already, along with its folder.
    let _ = socket.map(std::fs::remove_file);
    Ok(status)
}

fn state_limits(config: &Config, host: &Host) {
    host.warnings.iter().for_each(|message| warn!("{message}"));
    let settings = host.settings(config);
    match (&settings.no_hot_restart, settings.rotation) {
        (Some(cause), RotationMode::HotRestart) => {
            warn!("tokens rotate in place, as Envoy cannot hot-restart: {cause}");
        }
        (Some(cause), RotationMode::InPlace) => {
            info!("tokens rotate in place, and Envoy is never restarted: {cause}");
        }
        (None, _) => {}
    }
    // Under Nomad, the `node` commands renew the registration.
    let by_nomad = matches!(config.bootstrap, BootstrapConfig::File { is_nomads: true, .. });
    if !settings.has_http && settings.reregister != Reregister::Never && !by_nomad {
        warn!("{}", super::NO_HTTP);
    }
    let dropped = config.common.envoy_args.dropped.join(", ");
    if !dropped.is_empty() {
        warn!("ignoring Envoy's {dropped}: the keeper manages hot restarts itself");
    }
    if settings.shutdown_delay > settings.shutdown_timeout {
        warn!("--shutdown-timeout will cut --shutdown-delay short; raise the timeout");
    }
}
