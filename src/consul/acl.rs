//! Logging in and out, and asking about a token.

use std::time::SystemTime;

use reqwest::Method;
use serde::Deserialize;
use serde_json::json;

use super::client::Consul;
use crate::model::consul::{ConsulError, LoginToken, TokenLookup};
use crate::model::token::Token;
use crate::net::http::Call;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AclToken {
    #[serde(rename = "SecretID", default)]
    secret: String,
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
}

fn is_gone(error: &ConsulError) -> bool {
    error.has_status(403) || error.has_status(404)
}

#[cfg(test)]
mod tests {
    use super::*;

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
