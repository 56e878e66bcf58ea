//! What can be wrong with the options and the variables.

/// One fault in the options or the variables.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ConfigError {
    #[error(
        "there is no bootstrap; give --bootstrap, --sidecar-for, --proxy-id or --bootstrap-command"
    )]
    NoBootstrap,
    #[error("{0} and {1} both name a bootstrap; keep one")]
    TwoBootstraps(&'static str, &'static str),
    #[error("{0} and {1} go together; give the other too")]
    Unpaired(&'static str, &'static str),
    /// The name of a flag or a variable, and the rest of a sentence about its value.
    #[error("{0} {1}")]
    BadValue(&'static str, &'static str),
    #[error("Envoy does not take {0}=VALUE; write {0} VALUE")]
    EnvoyFlagWithEquals(String),
}

impl ConfigError {
    /// Whether the fault is in one of Consul's variables, and not in an option of the keeper's.
    pub fn is_in_consuls_variable(&self) -> bool {
        matches!(self, Self::Unpaired(name, _) | Self::BadValue(name, _) if name.starts_with("CONSUL_"))
    }
}
