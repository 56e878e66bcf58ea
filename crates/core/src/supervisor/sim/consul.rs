//! A simulated Consul agent, with the Nomad client that registers the proxy.

use std::time::{Duration, SystemTime};

use super::fixtures::token;
use crate::consul::{
    AgentStatus, ConsulError, InCatalog, LoginToken, RegistrationOp, RegistrationResult, Sighting,
    Takeover, TokenLookup,
};
use crate::grpc::{Code, StreamError};
use crate::proxy::Gateway;
use crate::token::Token;

/// How Consul treats the streams that have a valid token.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Xds {
    #[default]
    Works,
    Fails(Code),
    /// Consul answers each stream, and then ends it with this code.
    Flaps(Code),
    Silent,
    /// Consul sends an update that Envoy refuses.
    BadUpdate,
    /// Consul leaves each child without some routes that its parent has.
    Partial,
}

/// The truth about Consul and Nomad.
#[derive(Default)]
pub struct Consul {
    /// The tokens that exist.
    pub valid: Vec<Token>,
    /// The tokens that have no `service:write`.
    pub denied: Vec<Token>,
    pub acls_are_off: bool,
    pub xds: Xds,
    pub login_ttl: Option<Duration>,
    pub logins: usize,
    /// The expiry that the lookup of any valid token gives.
    pub tokens_expire: Option<SystemTime>,
    pub has_no_leader: bool,
    pub gateway: Option<Gateway>,
    /// Whether a check has another status in the catalog than on the agent.
    pub checks_differ: bool,
    pub nomad_is_silent: bool,
    /// What a takeover of the registration finds.
    pub takeover: Takeover,
    /// The error for every request about the registration.
    pub registration_error: Option<ConsulError>,
    /// Whether the proxy has a takeover in its `Meta` on the agent, and what the catalog has of it.
    pub is_taken_over: bool,
    pub catalog: Option<InCatalog>,
    pub declared: Option<String>,
    pub is_deregistered: bool,
    pub service_is_gone: bool,
    pub has_lost_a_token: bool,
}

impl Consul {
    pub fn new(valid: &[&str]) -> Self {
        Self {
            valid: valid.iter().map(|secret| token(secret)).collect(),
            takeover: Takeover { has_checks: true, ..Takeover::default() },
            ..Self::default()
        }
    }

    pub fn create(&mut self, secret: &str) {
        self.valid.push(token(secret));
    }

    pub fn delete(&mut self, secret: &str) {
        self.has_lost_a_token = true;
        self.valid.retain(|valid| valid.expose() != secret);
    }

    /// Whether Consul serves a stream that has `token`.
    pub fn admit(&self, token: Option<&Token>) -> Result<(), StreamError> {
        let code = match (token, self.xds) {
            (Some(token), _) if !self.valid.contains(token) => Code::UNAUTHENTICATED,
            (Some(token), _) if self.denied.contains(token) => Code::PERMISSION_DENIED,
            (None, _) if !self.acls_are_off => Code::PERMISSION_DENIED,
            (_, Xds::Fails(code)) => code,
            _ => return Ok(()),
        };
        Err(StreamError::Status(code, "no".into()))
    }

    /// The token of the first login is `login-1`, and so on.
    pub fn log_in(&mut self) -> LoginToken {
        self.logins += 1;
        let token = token(&format!("login-{}", self.logins));
        self.valid.push(token.clone());
        LoginToken { token, ttl: self.login_ttl }
    }

    pub fn register(
        &mut self,
        op: RegistrationOp,
        is_nomads: bool,
    ) -> Result<RegistrationResult, ConsulError> {
        match (op, &self.registration_error) {
            (_, Some(error)) => Err(error.clone()),
            (RegistrationOp::TakeOver { .. }, _) => {
                (self.is_taken_over, self.catalog) = (!is_nomads, None);
                let takeover = Takeover { is_in_meta: !is_nomads, ..self.takeover.clone() };
                Ok(RegistrationResult::TookOver(takeover))
            }
            (RegistrationOp::FollowService, _) => {
                self.is_deregistered |= self.service_is_gone;
                Ok(RegistrationResult::Followed { is_registered: !self.is_deregistered })
            }
            (RegistrationOp::PollResync, _) if !self.nomad_is_silent => {
                Ok(RegistrationResult::Resynced)
            }
            _ => Ok(RegistrationResult::ResyncPending),
        }
    }

    pub fn status(&self, tokens: Vec<Token>) -> AgentStatus {
        let look_up = |token| {
            let valid = TokenLookup::Valid { expires: self.tokens_expire };
            let lookup = if self.valid.contains(&token) { valid } else { TokenLookup::NotFound };
            (token, lookup)
        };
        let synced = if self.is_taken_over { InCatalog::TakenOver } else { InCatalog::Owners };
        let registered = Sighting::Registered {
            is_taken_over: self.is_taken_over,
            declared: self.declared.clone(),
            catalog: self.catalog.unwrap_or(synced),
        };
        AgentStatus {
            sighting: Some(if self.is_deregistered { Sighting::Missing } else { registered }),
            no_leader: self.has_no_leader.then(|| "No cluster leader".into()),
            lookups: tokens.into_iter().map(look_up).collect(),
            gateway: self.gateway,
            checks_differ: self.checks_differ,
        }
    }
}
