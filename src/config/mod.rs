//! Turns options and variables into a configuration, or into all of its faults at once.

pub mod consul;
pub mod listen;

use std::env;
use std::net::ToSocketAddrs;
use std::path::PathBuf;

use self::consul::Grpc;
use self::listen::Listen;
use crate::bootstrap::{self, Bootstrap};
use crate::cli::Options;
use crate::consul::Consul;
use crate::consul::acl::Credentials;
use crate::consul::proxy::{MAX_WAIT, Recipe, Wanted};
use crate::envoy::args::Args;
use crate::envoy::hot_restart::check_shared_memory;
use crate::envoy::launch::{Launcher, locate};
use crate::nomad;
use crate::process::Reaper;
use crate::supervisor::protocol::{Supplied, SupplyFault, Version};
use crate::supervisor::settings::{Reregister, Rotation, Settings, Source, SourceKind, Supplier};
use crate::token::Token;

const DISABLED: &str =
    "Envoy's arguments have --disable-hot-restart; set --rotation to override that";

/// An empty variable counts as unset.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub enum BootstrapFrom {
    File(PathBuf),
    Command(String),
    Consul(Recipe),
}

/// Where a token source gets its values.
pub enum Origin {
    Login(Credentials),
    File(PathBuf),
    Bootstrap,
    Value(Token),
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
        let bootstrap = bootstrap_from(options, &envoy_args, &mut faults);
        let (sources, origins): (Vec<_>, Vec<_>) =
            sources(options, &bootstrap, &mut faults).into_iter().unzip();
        let needs_http = options.jwt_file.is_some()
            || options.reregister == Reregister::Always
            || matches!(bootstrap, BootstrapFrom::Consul(_));
        let (grpc, consul) = consul::connections(options, &bootstrap, needs_http, &mut faults);
        let disabled = envoy_args.disable_hot_restart && options.rotation.is_none();
        let settings = Settings {
            sources,
            supplier: match bootstrap {
                BootstrapFrom::File(_) => Supplier::File,
                BootstrapFrom::Command(_) => Supplier::Command,
                BootstrapFrom::Consul(_) => Supplier::Consul,
            },
            rotation: options.rotation.unwrap_or(if disabled {
                Rotation::InPlace
            } else {
                Rotation::HotRestart
            }),
            no_hot_restart: if disabled {
                Some(DISABLED.into())
            } else {
                check_shared_memory().err()
            },
            reregister: options.reregister,
            has_http: consul.is_some(),
            recheck_interval: options.recheck_interval,
            auth_grace: options.auth_grace,
            outage_grace: options.outage_grace,
            retry_attempts: options.retry_attempts,
            retry_backoff: options.retry_backoff,
            retry_max_backoff: options.retry_max_backoff,
            drain_timeout: options.drain_timeout,
            shutdown_delay: options.shutdown_delay,
            shutdown_timeout: options.shutdown_timeout,
            required_listeners: options.require_listener.clone(),
        };
        let listen = Listen::new("--listen", options.listen.as_deref()).unwrap_or_else(|fault| {
            faults.push(fault);
            Listen::default()
        });
        let envoy = options.envoy.clone();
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
        let hot_restart = self.settings.no_hot_restart.is_none();
        Launcher {
            reaper,
            program: self.envoy.clone(),
            args: self.envoy_args.passed.clone(),
            relay_socket: relay_socket.to_owned(),
            hot_restart,
            shares_token: hot_restart && self.settings.rotation == Rotation::HotRestart,
        }
    }

    pub async fn fetch_bootstrap(
        &self,
        reaper: &Reaper,
        token: Option<&Token>,
        after: Option<Version>,
    ) -> Result<Supplied, SupplyFault> {
        match (&self.bootstrap, &self.consul) {
            (BootstrapFrom::File(path), _) => bootstrap::supply_from(path),
            (BootstrapFrom::Command(script), _) => {
                Ok(bootstrap::command::run(reaper, script, token).await?.into())
            }
            (BootstrapFrom::Consul(recipe), Some(consul)) => {
                consul.bootstrap(recipe, token, after).await
            }
            (BootstrapFrom::Consul(_), None) => {
                Err(SupplyFault::Invalid("correct --http-addr".into()))
            }
        }
    }
}

fn bootstrap_from(options: &Options, envoy_args: &Args, faults: &mut Vec<String>) -> BootstrapFrom {
    let mut build = |wanted| {
        let admin = options.admin_bind.to_socket_addrs().ok().and_then(|found| found.min());
        let admin = admin.filter(|admin| admin.port() != 0).unwrap_or_else(|| {
            faults.push(
                "--admin-bind is not an address with a port; write it like 127.0.0.1:19000".into(),
            );
            ([127, 0, 0, 1], 19000).into()
        });
        let wait = (options.recheck_interval * 30).min(MAX_WAIT);
        BootstrapFrom::Consul(Recipe { wanted, admin, grpc: consul::default_grpc_address(), wait })
    };
    let mut given = [
        ("--bootstrap", options.bootstrap.clone().map(BootstrapFrom::File)),
        ("--bootstrap-command", options.bootstrap_command.clone().map(BootstrapFrom::Command)),
        ("--proxy-id", options.proxy_id.clone().map(Wanted::ProxyId).map(&mut build)),
        ("--sidecar-for", options.sidecar_for.clone().map(Wanted::SidecarFor).map(&mut build)),
    ]
    .into_iter()
    .filter_map(|(flag, from)| Some((flag, from?)));
    if let Some((flag, from)) = given.next() {
        faults.extend(
            given.map(|(other, _)| format!("{flag} and {other} both name a bootstrap; keep one")),
        );
        return from;
    }
    let from_consul = || {
        variable("CONNECT_PROXY_ID")
            .map(Wanted::ProxyId)
            .or_else(|| variable("CONNECT_SIDECAR_FOR").map(Wanted::SidecarFor))
    };
    let found = (envoy_args.bootstrap.clone().map(BootstrapFrom::File))
        .or_else(|| from_consul().map(build))
        .or_else(|| nomad::bootstrap().map(BootstrapFrom::File));
    found.unwrap_or_else(|| {
        faults.push("there is no bootstrap; give --bootstrap, --sidecar-for, --proxy-id or --bootstrap-command".into());
        BootstrapFrom::File(PathBuf::new())
    })
}

/// Best first.
fn sources(
    options: &Options,
    bootstrap: &BootstrapFrom,
    faults: &mut Vec<String>,
) -> Vec<(Source, Origin)> {
    let mut sources = Vec::new();
    let mut add = |kind, name, origin| sources.push((Source { kind, name }, origin));
    match (options.jwt_file.clone(), options.auth_method.clone()) {
        (Some(jwt_file), Some(auth_method)) => {
            let name = format!("the login to {auth_method}");
            add(SourceKind::Login, name, Origin::Login(Credentials { jwt_file, auth_method }));
        }
        (None, None) => {}
        _ => faults
            .push("a login needs both --jwt-file and --auth-method; give the other too".into()),
    }
    let mut files: Vec<_> =
        options.token_file.iter().map(|path| (SourceKind::TokenFile, path.clone())).collect();
    if files.is_empty() {
        files.extend(
            variable("CONSUL_HTTP_TOKEN_FILE").map(|path| (SourceKind::TokenFile, path.into())),
        );
        files.extend(nomad::token_files().map(|path| (SourceKind::NomadFile, path)));
    }
    files.extend(options.agent_token_file.clone().map(|path| (SourceKind::AgentTokenFile, path)));
    for (kind, path) in files {
        add(kind, path.display().to_string(), Origin::File(path));
    }
    if !matches!(bootstrap, BootstrapFrom::Consul(_)) {
        add(SourceKind::Bootstrap, "the bootstrap".into(), Origin::Bootstrap);
    }
    // `docker run --env-file` leaves the quotes on.
    match variable("CONSUL_HTTP_TOKEN").map(|secret| Token::new(secret.trim_matches(['"', '\'']))) {
        Some(Some(token)) => {
            add(SourceKind::Environment, "CONSUL_HTTP_TOKEN".into(), Origin::Value(token))
        }
        Some(None) => faults.push(
            "CONSUL_HTTP_TOKEN cannot be a token (spaces, or not ASCII); correct or unset it"
                .into(),
        ),
        None => {}
    }
    sources
}
