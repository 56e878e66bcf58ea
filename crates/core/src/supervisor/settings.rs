//! The part of the configuration that decisions depend on.

use std::time::Duration;

use strum::{EnumString, VariantNames};

use crate::look::Mentions;
use crate::policy::LONGEST_AGENT_POLL;
use crate::proxy::Gateway;
use crate::source::TokenSource;

/// The options that steer the supervisor. `docs/reference.md` describes them.
#[derive(Debug, Clone, Default)]
pub struct Settings {
    /// The token sources, best first.
    pub sources: Vec<TokenSource>,
    pub bootstrap_kind: BootstrapKind,
    /// Whether the bootstrap command has `-register`, with which Consul's registers a gateway.
    pub command_registers: bool,
    pub gateway: Option<Gateway>,
    pub rotation: Rotation,
    /// Why Envoy cannot hot-restart here at all.
    pub no_hot_restart: Option<String>,
    /// Whether Envoy's arguments add to its bootstrap, with `--config-yaml`.
    pub has_config_yaml: bool,
    pub config_yaml_mentions: Mentions,
    /// Envoy's `--drain-time-s`: how long Envoy keeps the clients of a listener that has changed.
    pub drain_time: Duration,
    /// A transparent proxy's rules catch the keeper's connections, so Envoy may only seem silent.
    pub is_redirected: bool,
    pub reregister: Reregister,
    /// Whether the address of Consul's HTTP API is known.
    pub has_http: bool,
    pub recheck_interval: Duration,
    pub auth_grace: Duration,
    pub outage_grace: Duration,
    /// How many failures in a row end the keeper. With zero, the keeper tries for ever.
    pub retry_attempts: u32,
    pub retry_backoff: Duration,
    pub retry_max_backoff: Duration,
    pub hang_timeout: Duration,
    pub restart_timeout: Duration,
    pub drain_timeout: Duration,
    pub shutdown_delay: Duration,
    pub shutdown_timeout: Duration,
    pub required_listeners: Vec<String>,
}

impl Settings {
    /// Whether new tokens may get a hot restart: `--rotation` allows one, and Envoy can do it here.
    pub fn allows_restart_for_tokens(&self) -> bool {
        self.rotation != Rotation::InPlace && self.no_hot_restart.is_none()
    }

    /// How often the agent is asked for its leader and for the checks.
    pub fn poll_interval(&self) -> Duration {
        self.recheck_interval.min(LONGEST_AGENT_POLL)
    }

    /// How often each token is looked up.
    pub fn slow_poll_interval(&self) -> Duration {
        self.poll_interval() * 6
    }
}

/// What follows once the stream has moved to a new token.
#[derive(Debug, Clone, Copy, PartialEq, Default, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Rotation {
    /// A hot restart, if it costs nothing.
    #[default]
    Auto,
    HotRestart,
    InPlace,
}

/// Where the bootstrap comes from.
#[derive(Debug, Clone, Copy, PartialEq, Default)]
pub enum BootstrapKind {
    #[default]
    File,
    Command,
    Agent,
}

/// When the keeper renews the proxy's registration.
#[derive(Debug, Clone, Copy, PartialEq, Default, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Reregister {
    #[default]
    Auto,
    Always,
    Never,
}
