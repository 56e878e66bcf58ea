//! Where the bootstrap comes from.

use std::path::PathBuf;

use keeper_core::address::Address;
use keeper_core::bootstrap::format::Format;
use keeper_core::bootstrap::overlay::Overlay;
use keeper_core::bootstrap::{BootstrapError, LoadedBootstrap, ParseError};
use keeper_core::file::FileError;
use keeper_core::proxy::ProxySelector;
use keeper_core::supervisor::settings::BootstrapKind;

use super::address::SchemeAddress;
use super::envoy_args::EnvoyArgs;
use super::error::ConfigError;
use super::nomad;
use super::options::BootstrapOptions;
use crate::consul::client::HttpConfig;
use crate::env::Env;

/// The source of the bootstrap.
#[derive(Clone)]
pub enum BootstrapConfig {
    File(BootstrapFile),
    /// Envoy's `--config-yaml` holds the whole bootstrap.
    ConfigYaml,
    Command(String),
    Agent(Box<AgentBootstrap>),
}

/// A file that holds the bootstrap.
#[derive(Clone)]
pub struct BootstrapFile {
    pub path: PathBuf,
    /// Whether Nomad writes the file.
    pub is_nomads: bool,
}

/// A bootstrap that is built from the proxy's registration.
#[derive(Clone)]
pub struct AgentBootstrap {
    pub http: HttpConfig,
    pub selector: ProxySelector,
    pub admin: Address,
}

/// The source that the options name, before it is known how to reach the agent.
pub(super) enum Choice {
    Complete(BootstrapConfig),
    Agent(ProxySelector),
}

impl BootstrapFile {
    /// Makes a bootstrap of what reading the file gave.
    pub fn parse(
        &self,
        content: Result<Vec<u8>, FileError>,
        overlay: &Overlay,
    ) -> Result<LoadedBootstrap, ParseError> {
        overlay.apply(&Format::of(&self.path).to_json(&content?)?)
    }

    /// Names the file, and tells an error that waiting can mend from one that it cannot.
    pub fn explain(&self, error: &ParseError) -> BootstrapError {
        let name = self.path.display();
        match error {
            ParseError::Incomplete if self.is_nomads => BootstrapError::Transient(format!(
                "{name} is empty or cut off; Nomad is writing it, so wait"
            )),
            ParseError::Unreadable(FileError::Missing) if self.is_nomads => {
                BootstrapError::Transient(format!(
                    "{name} does not exist; wait for Nomad to write it"
                ))
            }
            ParseError::Incomplete | ParseError::Unreadable(FileError::Missing) => {
                BootstrapError::Transient(format!("{name} {error}"))
            }
            _ => BootstrapError::Invalid(format!("{name} {error}")),
        }
    }
}

/// Takes the source from the keeper's flags, or else from Envoy's arguments, or else from variables.
pub(super) fn choose(
    options: &BootstrapOptions,
    envoy_args: &EnvoyArgs,
    env: &Env,
    errors: &mut Vec<ConfigError>,
) -> Option<Choice> {
    let file = |path: PathBuf| {
        let is_nomads =
            nomad::bootstrap(env).is_some_and(|nomads| nomads.file_name() == path.file_name());
        Choice::Complete(BootstrapConfig::File(BootstrapFile { path, is_nomads }))
    };
    let command = |script| Choice::Complete(BootstrapConfig::Command(script));
    let proxy = |id: &str| Choice::Agent(ProxySelector::ProxyId(id.into()));
    let sidecar = |name: &str| Choice::Agent(ProxySelector::SidecarFor(name.into()));
    let config_yaml = || Choice::Complete(BootstrapConfig::ConfigYaml);
    let flags = [
        ("--bootstrap", options.bootstrap.clone().map(file)),
        ("--bootstrap-command", options.bootstrap_command.clone().map(command)),
        ("--proxy-id", options.proxy_id.as_deref().map(proxy)),
        ("--sidecar-for", options.sidecar_for.as_deref().map(sidecar)),
    ];
    let mut given = flags.into_iter().filter_map(|(flag, choice)| Some((flag, choice?)));
    if let Some((flag, choice)) = given.next() {
        errors.extend(given.map(|(other, _)| ConfigError::TwoBootstraps(flag, other)));
        return Some(choice);
    }
    let implied = (envoy_args.bootstrap.clone().map(file))
        .or_else(|| envoy_args.overlay.alone().is_ok().then(config_yaml))
        .or_else(|| env.get("CONNECT_PROXY_ID").map(proxy))
        .or_else(|| env.get("CONNECT_SIDECAR_FOR").map(sidecar))
        .or_else(|| nomad::bootstrap(env).map(file))
        .or_else(|| envoy_args.has_config_yaml.then(config_yaml));
    errors.extend(implied.is_none().then_some(ConfigError::NoBootstrap));
    implied
}

impl Choice {
    pub fn kind(&self) -> BootstrapKind {
        match self {
            Self::Complete(BootstrapConfig::File(_) | BootstrapConfig::ConfigYaml) => {
                BootstrapKind::File
            }
            Self::Complete(BootstrapConfig::Command(_)) => BootstrapKind::Command,
            Self::Complete(BootstrapConfig::Agent(_)) | Self::Agent(_) => BootstrapKind::Agent,
        }
    }

    /// Adds what a built bootstrap needs: the agent's HTTP API, and the admin address.
    pub fn finish(
        self,
        options: &BootstrapOptions,
        http: Option<&HttpConfig>,
        errors: &mut Vec<ConfigError>,
    ) -> Option<BootstrapConfig> {
        let selector = match self {
            Self::Complete(config) => return Some(config),
            Self::Agent(selector) => selector,
        };
        let Ok(SchemeAddress { address: admin @ Address::Tcp { .. }, tls: None }) =
            options.admin_bind.parse()
        else {
            let problem = "is not an address with a port; write it like 127.0.0.1:19000";
            errors.push(ConfigError::BadValue("--admin-bind", problem));
            return None;
        };
        Some(BootstrapConfig::Agent(Box::new(AgentBootstrap {
            http: http?.clone(),
            selector,
            admin,
        })))
    }
}
