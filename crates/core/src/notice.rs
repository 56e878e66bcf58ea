//! Things that are worth a line in the log. One value gives the line, its fields and its metric.

use std::time::Duration;

use crate::bootstrap::BootstrapError;
use crate::consul::ConsulError;
use crate::envoy::RestartError;
use crate::grpc::StreamError;
use crate::health::{Condition, Reason};
use crate::ids::EnvoyId;
use crate::source::{TokenFileError, TokenSource};
use crate::token::Token;

/// Something that has happened. A `repeated` failure is counted, but logged only at debug level.
#[derive(Debug, Clone)]
pub enum Notice {
    TokenAccepted { token: Token, source: TokenSource },
    Rotated { from: Token, to: Token, source: TokenSource, took: Duration },
    ProbeFailed { token: Token, source: TokenSource, error: StreamError },
    SourceFailed { source: TokenSource, error: TokenFileError },
    BootstrapFailed { error: BootstrapError, has_older: bool },
    SettingsIgnored { message: String },
    StreamFailed(StreamError),
    LoggedIn(Token),
    LoginFailed { error: ConsulError, repeated: bool },
    LoggedOut(Token),
    LogoutFailed(ConsulError),
    TokenLeft(Token),
    AgentUnreachable(ConsulError),
    ResyncRequested,
    Resynced,
    RegistrationMoved(Token),
    RegistrationIncomplete { loss: String },
    RegistrationFailed(ConsulError),
    Serving(EnvoyId),
    RestartBegun { child: EnvoyId, cause: &'static str },
    InPlace { because: String },
    NotCompared { child: EnvoyId, parts: String },
    TookOver { child: EnvoyId, parent: EnvoyId },
    RestartFailed { error: RestartError, repeated: bool },
    ChildDiedAfterHandover(EnvoyId),
    Ended { envoy: EnvoyId, message: String },
    Crashed { envoy: EnvoyId, message: String },
    Replaying(EnvoyId),
    KeeperCrashed { signal: &'static str },
    Upgraded,
    UpgradeRefused { error: String },
    Stopping { cause: String, status: u8 },
    HealthChanged(Condition),
}

/// How much a log line matters.
#[derive(Debug, Clone, Copy, PartialEq, Default)]
pub enum Level {
    Debug,
    #[default]
    Info,
    Warn,
    Error,
}

/// A notice as the log shows it: a sentence, and the fields that `--log-format json` adds.
#[derive(Default)]
pub struct LogLine {
    pub level: Level,
    pub event: &'static str,
    pub message: String,
    pub envoy: Option<u64>,
    pub token: Option<String>,
    pub source: Option<String>,
    pub error: Option<String>,
    pub reason: Option<Reason>,
}

impl LogLine {
    fn info(event: &'static str, message: impl Into<String>) -> Self {
        Self { event, message: message.into(), ..Self::default() }
    }

    fn warn(event: &'static str, message: impl Into<String>) -> Self {
        Self::info(event, message).at(Level::Warn)
    }

    /// Returns a warning whose message ends in `error`.
    fn failure(event: &'static str, what: &str, error: &impl ToString) -> Self {
        let error = error.to_string();
        Self { error: Some(error.clone()), ..Self::warn(event, format!("{what}: {error}")) }
    }

    fn at(self, level: Level) -> Self {
        Self { level, ..self }
    }

    fn quiet_if(self, repeated: bool) -> Self {
        if repeated { self.at(Level::Debug) } else { self }
    }

    fn envoy(self, envoy: &EnvoyId) -> Self {
        Self { envoy: Some(envoy.0), ..self }
    }

    fn token(self, token: &Token) -> Self {
        Self { token: Some(token.to_string()), ..self }
    }

    fn source(self, source: &TokenSource) -> Self {
        Self { source: Some(source.name.clone()), ..self }
    }
}

/// The `outcome` of a rotation whose probe failed.
pub fn probe_outcome(error: &StreamError) -> &'static str {
    if error.is_auth_failure() { "refused" } else { "inconclusive" }
}

impl Notice {
    pub fn line(&self) -> LogLine {
        match self {
            Self::TokenAccepted { token, source } => {
                let message = format!("Consul accepts token {token}, given by {}", source.name);
                LogLine::info("token_accepted", message).token(token).source(source)
            }
            Self::Rotated { from, to, source, .. } => {
                let name = &source.name;
                let message = format!("rotated from token {from} to token {to}, given by {name}");
                LogLine::info("rotated", message).token(to).source(source)
            }
            Self::ProbeFailed { token, source, error } => {
                let name = &source.name;
                let outcome = probe_outcome(error);
                let what =
                    format!("token {token} from {name} is not taken, as its probe was {outcome}");
                LogLine::failure("probe_failed", &what, error).token(token).source(source)
            }
            Self::SourceFailed { source, error } => {
                let what = format!("no token is taken from {}", source.name);
                LogLine::failure("source_failed", &what, &format!("it {error}")).source(source)
            }
            Self::BootstrapFailed { error, has_older: true } => {
                LogLine::failure("bootstrap_failed", "keeping the last bootstrap", error)
            }
            Self::BootstrapFailed { error, has_older: false } => {
                LogLine::failure("bootstrap_failed", "waiting for a bootstrap", error)
            }
            Self::SettingsIgnored { message } => LogLine::warn("settings_ignored", message),
            Self::StreamFailed(error) => {
                LogLine::failure("stream_failed", "the xDS stream ended", error).at(Level::Debug)
            }
            Self::LoggedIn(token) => {
                LogLine::info("logged_in", format!("logged in, and got token {token}")).token(token)
            }
            Self::LoginFailed { error, repeated } => {
                LogLine::failure("login_failed", "cannot log in", error).quiet_if(*repeated)
            }
            Self::LoggedOut(token) => {
                LogLine::info("logged_out", format!("logged out token {token}")).token(token)
            }
            Self::LogoutFailed(error) => {
                LogLine::failure("logout_failed", "cannot log out an old token yet", error)
            }
            Self::TokenLeft(token) => {
                let message = format!("token {token} is left until it expires");
                LogLine::warn("token_left", message).token(token)
            }
            Self::AgentUnreachable(error) => {
                LogLine::failure("agent_unreachable", "Consul's HTTP API does not answer", error)
            }
            Self::ResyncRequested => LogLine::info(
                "resync_requested",
                "asked Nomad to register the service again with its current token",
            ),
            Self::Resynced => LogLine::info("resynced", "Nomad has registered the service again"),
            Self::RegistrationMoved(token) => {
                let message = format!("moved the registration of the proxy to token {token}");
                LogLine::info("registration_moved", message).token(token)
            }
            Self::RegistrationIncomplete { loss } => {
                let what = "the registration may have lost something";
                LogLine::failure("registration_incomplete", what, loss)
            }
            Self::RegistrationFailed(error) => {
                LogLine::failure("registration_failed", "cannot renew the registration yet", error)
            }
            Self::Serving(envoy) => {
                LogLine::info("serving", format!("{envoy} is serving")).envoy(envoy)
            }
            Self::RestartBegun { child, cause } => {
                let message = format!("hot-restarting into {child}, because {cause}");
                LogLine::info("restart_begun", message).envoy(child)
            }
            Self::InPlace { because } => {
                LogLine::info("in_place", format!("the token moves in place, because {because}"))
            }
            Self::NotCompared { child, parts } => {
                let message =
                    format!("{child} takes over, though these were not compared: {parts}");
                LogLine::warn("not_compared", message).envoy(child)
            }
            Self::TookOver { child, parent } => {
                let message = format!("{child} has taken over, and {parent} drains");
                LogLine::info("took_over", message).envoy(child)
            }
            Self::RestartFailed { error, repeated } => {
                let what = "Envoy was not hot-restarted, and serves on";
                LogLine::failure("restart_failed", what, error).quiet_if(*repeated)
            }
            Self::ChildDiedAfterHandover(parent) => {
                let message = "starting another Envoy: the new Envoy died as it took over";
                LogLine::warn("child_died_after_handover", message).envoy(parent)
            }
            Self::Ended { envoy, message } => {
                LogLine::info("ended", format!("{envoy} has ended: it {message}")).envoy(envoy)
            }
            Self::Crashed { envoy, message } => {
                LogLine::warn("crashed", format!("{envoy} {message}")).envoy(envoy)
            }
            Self::Replaying(envoy) => {
                let message =
                    format!("Consul does not answer, so {envoy} starts on the last configuration");
                LogLine::warn("replaying", message).envoy(envoy)
            }
            Self::KeeperCrashed { signal } => {
                let message = format!(
                    "the keeper crashed by {signal} and has started again; Envoy served on"
                );
                LogLine::info("keeper_crashed", message).at(Level::Error)
            }
            Self::Upgraded => LogLine::info(
                "upgraded",
                concat!("upgraded to envoy-keeper ", env!("CARGO_PKG_VERSION")),
            ),
            Self::UpgradeRefused { error } => LogLine::failure(
                "upgrade_refused",
                "the keeper is not upgraded, and carries on",
                error,
            ),
            Self::Stopping { cause, status } => {
                let level = if *status == 0 { Level::Info } else { Level::Error };
                LogLine::info("stopping", format!("stopping: {cause}")).at(level)
            }
            Self::HealthChanged(health) => {
                let routine =
                    matches!(health.reason, Reason::Ok | Reason::Starting | Reason::Stopping);
                let line = LogLine::info("health_changed", format!("health is {health}"));
                let level = if routine { Level::Info } else { Level::Warn };
                LogLine { reason: Some(health.reason), ..line.at(level) }
            }
        }
    }
}
