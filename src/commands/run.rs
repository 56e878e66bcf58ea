//! `run`: check everything, say what will be missing, then supervise.

use tracing::{error, info, warn};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::cli::options::{LogFormat, Options};
use crate::config::Config;
use crate::supervisor::settings::{Reregister, Rotation};
use crate::{exit, runtime};

pub async fn run(options: &Options) -> u8 {
    start_logging(options);
    let (config, mut faults) = Config::new(options);
    faults.extend(config.file_faults());
    let listener = match config.listen.bind() {
        Ok(listener) => Some(listener),
        Err(fault) if config.listen.optional => {
            warn!("running without a health endpoint: {fault}");
            None
        }
        Err(fault) => {
            faults.push(fault);
            None
        }
    };
    for fault in &faults {
        error!("{fault}");
    }
    if !faults.is_empty() {
        return exit::CONFIG;
    }
    if let Some(address) = listener.as_ref().and_then(|listener| listener.local_addr().ok()) {
        info!("envoy-keeper {} serves its health on {address}", env!("CARGO_PKG_VERSION"));
    }
    state_limits(&config);
    runtime::run(config, listener).await.unwrap_or_else(|fault| {
        error!("cannot start: {fault}; check the limits on threads and open files");
        exit::CONFIG
    })
}

fn start_logging(options: &Options) {
    // Libraries log whole requests at their lower levels, tokens included.
    let own = Targets::new().with_target("envoy_keeper", options.health.log_level);
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    let lines = lines.log_internal_errors(false);
    let lines = match options.health.log_format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(own).init();
}

fn state_limits(Config { settings, envoy_args, .. }: &Config) {
    match (&settings.no_hot_restart, settings.rotation) {
        (Some(cause), Rotation::HotRestart) => {
            warn!("tokens rotate in place, as Envoy cannot hot-restart: {cause}");
        }
        (Some(cause), Rotation::InPlace) => {
            info!("tokens rotate in place, and Envoy is never restarted: {cause}");
        }
        (None, _) => {}
    }
    if !settings.has_http && settings.reregister != Reregister::Never {
        warn!("{}", super::NO_HTTP);
    }
    if !envoy_args.dropped.is_empty() {
        warn!(
            "ignoring Envoy's {}: the keeper manages hot restarts itself",
            envoy_args.dropped.join(", ")
        );
    }
    if settings.shutdown_delay > settings.shutdown_timeout {
        warn!("--shutdown-timeout will cut --shutdown-delay short; raise the timeout");
    }
}
