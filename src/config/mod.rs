//! Turns options and variables into a configuration, or into all of its faults at once.

mod bootstrap;
mod consul;
pub mod listen;
pub mod nomad;
mod sources;

use std::env;
use std::path::PathBuf;

pub use self::bootstrap::BootstrapFrom;
use self::consul::Grpc;
use self::listen::Listen;
pub use self::sources::Origin;
use crate::cli::options::Options;
use crate::consul::Consul;
use crate::consul::acl::Credentials;
use crate::envoy::args::Args;
use crate::envoy::command::{Launcher, locate};
use crate::envoy::hot_restart::check_shared_memory;
use crate::model::bootstrap::{Bootstrap, command, supply_from};
use crate::model::token::Token;
use crate::supervisor::protocol::{BootstrapError, LoadedBootstrap, Version};
use crate::supervisor::settings::{Reregister, Rotation, Settings, Supplier};
use crate::sys::process::Reaper;

const DISABLED: &str =
    "Envoy's arguments have --disable-hot-restart; set --rotation to override that";

/// An empty variable counts as unset.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub struct Config {
    pub settings: Settings,
    /// One for each of `settings.sources`.
    pub origins: Vec<Origin>,
    pub bootstrap: BootstrapFrom,
    pub envoy: PathBuf,
    pub envoy_args: Args,
    pub grpc: Grpc,
    pub consul: Option<Consul>,
    /// Whether an option cannot work without Consul's HTTP API.
    pub needs_http: bool,
    pub listen: Listen,
}

impl Config {
    /// The configuration is fit to run only if there are no faults; `doctor` looks at it anyway.
    pub fn new(options: &Options) -> (Self, Vec<String>) {
        let mut faults = Vec::new();
        let envoy_args = Args::sort(options.envoy_args.clone(), &mut faults);
        let bootstrap = BootstrapFrom::new(options, &envoy_args, &mut faults);
        let supplier = bootstrap.supplier();
        let (sources, origins) =
            sources::sources(&options.tokens, supplier, &mut faults).into_iter().unzip();
        let needs_http = options.tokens.jwt_file.is_some()
            || options.tokens.reregister == Reregister::Always
            || supplier == Supplier::Consul;
        let (grpc, consul) =
            consul::connections(&options.consul, supplier, needs_http, &mut faults);
        let (rotation, no_hot_restart) = match options.tokens.rotation {
            None if envoy_args.disable_hot_restart => (Rotation::InPlace, Some(DISABLED.into())),
            given => (given.unwrap_or(Rotation::HotRestart), check_shared_memory().err()),
        };
        let settings = Settings {
            sources,
            supplier,
            rotation,
            no_hot_restart,
            reregister: options.tokens.reregister,
            has_http: consul.is_some(),
            recheck_interval: options.tokens.recheck_interval,
            auth_grace: options.health.auth_grace,
            outage_grace: options.health.outage_grace,
            retry_attempts: options.consul.retry_attempts,
            retry_backoff: options.consul.retry_backoff,
            retry_max_backoff: options.consul.retry_max_backoff,
            drain_timeout: options.envoy.drain_timeout,
            shutdown_delay: options.envoy.shutdown_delay,
            shutdown_timeout: options.envoy.shutdown_timeout,
            required_listeners: options.health.require_listener.clone(),
        };
        let listen =
            Listen::new("--listen", options.health.listen.as_deref()).unwrap_or_else(|fault| {
                faults.push(fault);
                Listen::default()
            });
        let envoy = options.envoy.envoy.clone();
        let config = Self {
            settings,
            origins,
            bootstrap,
            envoy,
            envoy_args,
            grpc,
            consul,
            needs_http,
            listen,
        };
        (config, faults)
    }

    /// Faults in files that will not go away by waiting.
    pub fn file_faults(&self) -> Vec<String> {
        let mut faults = Vec::new();
        if locate(&self.envoy).is_none() {
            faults.push(format!(
                "{} is not a program that can be run; install Envoy, or set --envoy",
                self.envoy.display()
            ));
        }
        if let BootstrapFrom::File(path) = &self.bootstrap {
            match Bootstrap::read(path) {
                Ok((bootstrap, _)) => faults.extend(self.grpc.fault(&bootstrap)),
                Err(fault) if fault.may_pass() => {}
                Err(fault) => faults.push(format!("the bootstrap {} {fault}", path.display())),
            }
        }
        faults
    }

    pub fn credentials(&self) -> Option<&Credentials> {
        match self.origins.first() {
            Some(Origin::Login(credentials)) => Some(credentials),
            _ => None,
        }
    }

    pub fn launcher(&self, reaper: Reaper, relay_socket: &str) -> Launcher {
        Launcher {
            reaper,
            program: self.envoy.clone(),
            args: self.envoy_args.passed.clone(),
            relay_socket: relay_socket.to_owned(),
            hot_restart: self.settings.no_hot_restart.is_none(),
            shares_token: self.settings.rotates_by_restart(),
        }
    }

    pub async fn fetch_bootstrap(
        &self,
        reaper: &Reaper,
        token: Option<&Token>,
        after: Option<Version>,
    ) -> Result<LoadedBootstrap, BootstrapError> {
        match (&self.bootstrap, &self.consul) {
            (BootstrapFrom::File(path), _) => supply_from(path),
            (BootstrapFrom::Command(script), _) => {
                Ok(command::run(reaper, script, token).await?.into())
            }
            (BootstrapFrom::Consul(recipe), Some(consul)) => {
                consul.bootstrap(recipe, token, after).await
            }
            (BootstrapFrom::Consul(_), None) => {
                Err(BootstrapError::Invalid("correct --http-addr".into()))
            }
        }
    }
}
