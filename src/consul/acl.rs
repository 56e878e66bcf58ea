//! Logging in and out, and asking about a token.

use std::time::SystemTime;

use reqwest::Method;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::client::Consul;
use crate::model::consul::{ConsulError, LoginToken, TokenLookup};
use crate::model::text::one_line;
use crate::model::token::Token;
use crate::net::http::Call;

/// The most questions that Consul takes in one request.
const MAX_AUTHORIZATIONS: usize = 64;

/// What Consul says of a token that it knows. With ACLs off, every field is empty.
#[derive(Clone, Default)]
pub struct TokenInfo {
    pub accessor_id: Option<String>,
    pub created: Option<SystemTime>,
    /// Whether a login made the token for one workload: Nomad's login for a service, or a keeper's.
    pub is_workloads: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Authorization {
    segment: String,
    allow: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AclToken {
    #[serde(rename = "SecretID", default)]
    secret: String,
    #[serde(rename = "AccessorID")]
    accessor_id: Option<String>,
    /// After a login, the description quotes that login's `Meta`.
    description: Option<String>,
    auth_method: Option<String>,
    policies: Option<Vec<IgnoredAny>>,
    roles: Option<Vec<IgnoredAny>>,
    /// Consul writes times in its servers' zone.
    create_time: Option<jiff::Timestamp>,
    expiration_time: Option<jiff::Timestamp>,
}

impl Consul {
    pub async fn log_in(&self, auth_method: &str, jwt: &Token) -> Result<LoginToken, ConsulError> {
        let meta = json!({"client": "envoy-keeper"});
        let body = json!({"AuthMethod": auth_method, "BearerToken": jwt.expose(), "Meta": meta});
        let call =
            Call { method: Method::POST, body: Some(&body), ..self.call(&["acl", "login"], None) };
        let made: AclToken = match self.send(call, Some(jwt)).await {
            Err(ConsulError::Status { status: status @ 403, message }) => {
                let message =
                    format!("{message}; check that {auth_method} exists and has a binding rule");
                return Err(ConsulError::Status { status, message });
            }
            reply => self.parse(&reply?)?,
        };
        let token = Token::new(&made.secret);
        let token = token.ok_or_else(|| ConsulError::Unreachable("Consul gave no token".into()))?;
        // Both times are from Consul's clock, so a skewed local one does no harm.
        let created = made.create_time.map_or_else(SystemTime::now, SystemTime::from);
        let ttl =
            made.expiration_time.and_then(|end| SystemTime::from(end).duration_since(created).ok());
        Ok(LoginToken { token, ttl })
    }

    pub async fn log_out(&self, token: &Token) -> Result<(), ConsulError> {
        let call = Call { method: Method::POST, ..self.call(&["acl", "logout"], Some(token)) };
        match self.send(call, Some(token)).await {
            Err(error) if !is_gone(&error) => Err(error),
            _ => Ok(()),
        }
    }

    pub async fn look_up(&self, token: &Token) -> Result<TokenLookup, ConsulError> {
        match self.get::<AclToken>(&["acl", "token", "self"], &[("stale", "")], Some(token)).await {
            Ok(found) => {
                Ok(TokenLookup::Valid { expires: found.expiration_time.map(SystemTime::from) })
            }
            Err(error) if is_gone(&error) => Ok(TokenLookup::NotFound),
            // ACLs are off.
            Err(error) if error.has_status(401) => Ok(TokenLookup::Valid { expires: None }),
            Err(error) => Err(error),
        }
    }

    /// Describes `token`, or without one the agent's default token. The result is `None` if Consul
    /// does not know the token.
    pub async fn describe(&self, token: Option<&Token>) -> Result<Option<TokenInfo>, ConsulError> {
        match self.get::<AclToken>(&["acl", "token", "self"], &[("stale", "")], token).await {
            Ok(found) => Ok(Some(found.into())),
            Err(error) if is_gone(&error) => Ok(None),
            Err(error) if error.has_status(401) => Ok(Some(TokenInfo::default())),
            Err(error) => Err(error),
        }
    }

    /// Lists the AccessorID of every token, which needs `acl:read`.
    pub async fn accessor_ids(&self, token: Option<&Token>) -> Result<Vec<String>, ConsulError> {
        let all: Vec<AclToken> = self.get(&["acl", "tokens"], &[("stale", "")], token).await?;
        Ok(all.into_iter().filter_map(|listed| listed.accessor_id).collect())
    }

    /// The services among `names` that `token` may not register. Asking changes nothing.
    pub async fn unwritable(
        &self,
        names: &[&str],
        token: &Token,
    ) -> Result<Vec<String>, ConsulError> {
        let mut denied = Vec::new();
        for names in names.chunks(MAX_AUTHORIZATIONS) {
            let ask = |name| json!({"Resource": "service", "Segment": name, "Access": "write"});
            let body: Value = names.iter().map(ask).collect();
            let call = self.call(&["internal", "acl", "authorize"], Some(token));
            let call = Call { method: Method::POST, body: Some(&body), ..call };
            let answers: Vec<Authorization> = self.parse(&self.send(call, Some(token)).await?)?;
            let refused = answers.iter().filter(|answer| !answer.allow);
            denied.extend(refused.map(|answer| one_line(&answer.segment)));
        }
        Ok(denied)
    }
}

impl From<AclToken> for TokenInfo {
    fn from(token: AclToken) -> Self {
        // An agent's own token can come from a login too, but needs more than a service identity.
        let description = token.description.unwrap_or_default();
        let is_for_a_service = [token.policies, token.roles].iter().flatten().all(Vec::is_empty)
            || ["\"nomad_service_", "\"envoy-keeper\""].iter().any(|by| description.contains(by));
        Self {
            accessor_id: token.accessor_id.as_deref().map(one_line),
            created: token.create_time.map(SystemTime::from),
            is_workloads: is_for_a_service
                && token.auth_method.is_some_and(|method| !method.is_empty()),
        }
    }
}

fn is_gone(error: &ConsulError) -> bool {
    error.has_status(403) || error.has_status(404)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_login_for_one_service_makes_a_workload_token() {
        let is_workloads = |method: &str, roles: Value, description: &str| {
            let token = json!({"AuthMethod": method, "Roles": roles, "Description": description});
            TokenInfo::from(serde_json::from_value::<AclToken>(token).unwrap()).is_workloads
        };
        let by_nomad = r#"token created via login: {"requested_by":"nomad_service_web"}"#;
        assert!(is_workloads("nomad-workloads", json!([{}]), by_nomad));
        assert!(is_workloads("nomad-workloads", Value::Null, ""));
        assert!(!is_workloads("aws", json!([{}]), "token created via login"));
        assert!(!is_workloads("", Value::Null, by_nomad));
    }

    #[test]
    fn times_are_read_in_any_zone() {
        let time = |text: Option<&str>| {
            serde_json::from_value::<AclToken>(json!({"CreateTime": text})).unwrap().create_time
        };
        let noon = time(Some("2030-01-01T12:00:00.5Z")).unwrap();
        assert_eq!(time(Some("2030-01-01T17:30:00.5+05:30")), Some(noon));
        assert_eq!(time(Some("2030-01-01T04:00:00.5-08:00")), Some(noon));
        assert_eq!(time(None), None);
    }
}
