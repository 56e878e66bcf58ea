//! The part of the configuration that decisions depend on.

use std::time::Duration;

#[derive(Debug, Clone)]
pub struct Settings {
    /// Best first.
    pub sources: Vec<Source>,
    pub supplier: Supplier,
    pub rotation: Rotation,
    /// Why Envoy cannot hot-restart here at all.
    pub no_hot_restart: Option<String>,
    pub reregister: Reregister,
    pub has_http: bool,
    pub recheck_interval: Duration,
    pub auth_grace: Duration,
    pub outage_grace: Duration,
    /// Zero is for ever.
    pub retry_attempts: u32,
    pub retry_backoff: Duration,
    pub retry_max_backoff: Duration,
    pub drain_timeout: Duration,
    pub shutdown_delay: Duration,
    pub shutdown_timeout: Duration,
    pub required_listeners: Vec<String>,
}

impl Settings {
    /// Whether new tokens get a hot restart: it is asked for, and Envoy can do one here.
    pub fn rotates_by_restart(&self) -> bool {
        self.rotation == Rotation::HotRestart && self.no_hot_restart.is_none()
    }
}

#[derive(Debug, Clone)]
pub struct Source {
    pub kind: SourceKind,
    /// The file, the variable or the auth method.
    pub name: String,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SourceKind {
    Login,
    TokenFile,
    /// A file that nobody asked for, so nothing is wrong if it is absent or lacks rights.
    NomadFile,
    AgentTokenFile,
    Bootstrap,
    Environment,
}

impl SourceKind {
    pub fn label(self) -> &'static str {
        match self {
            Self::Login => "login",
            Self::TokenFile | Self::NomadFile => "token_file",
            Self::AgentTokenFile => "agent_token_file",
            Self::Bootstrap => "bootstrap",
            Self::Environment => "environment",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Supplier {
    File,
    Command,
    Consul,
}

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Rotation {
    HotRestart,
    InPlace,
}

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Reregister {
    Auto,
    Always,
    Never,
}
