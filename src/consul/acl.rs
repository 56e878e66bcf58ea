//! Logging in and out, and asking about a token.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use reqwest::{Method, StatusCode};
use serde_json::{Value, json};

use super::{Consul, Error, Request};
use crate::model::token::Token;
use crate::model::token_file as forms;
use crate::supervisor::protocol::{LoginToken, TokenLookup};

#[derive(Debug, Clone)]
pub struct Credentials {
    pub jwt_file: PathBuf,
    pub auth_method: String,
}

impl Credentials {
    pub fn jwt(&self) -> Result<Token, String> {
        let found = forms::read(&self.jwt_file);
        let mut found = found.map_err(|fault| format!("{} {fault}", self.jwt_file.display()))?;
        Ok(found.swap_remove(0))
    }
}

impl Consul {
    pub async fn log_in(&self, credentials: Credentials) -> Result<LoginToken, String> {
        let method = credentials.auth_method.clone();
        let jwt = tokio::task::spawn_blocking(move || credentials.jwt());
        let jwt = jwt.await.map_err(|error| error.to_string())??;
        let meta = json!({"client": "envoy-keeper"});
        let body = json!({"AuthMethod": method, "BearerToken": jwt.expose(), "Meta": meta});
        let request = Request::new(Method::POST, &["acl", "login"], None);
        let reply = self.send(Request { body: Some(&body), secret: Some(&jwt), ..request }).await;
        let made = match reply {
            Ok(reply) => reply.json,
            Err(error) if error.is(StatusCode::FORBIDDEN) => {
                return Err(format!("{error}; check that {method} exists and has a binding rule"));
            }
            Err(error) => return Err(error.to_string()),
        };
        let token = made["SecretID"].as_str().and_then(Token::new).ok_or("Consul gave no token")?;
        // Both times are from Consul's clock, so a skewed local one does no harm.
        let created = time(&made["CreateTime"]).unwrap_or_else(SystemTime::now);
        let life = time(&made["ExpirationTime"]).and_then(|end| end.duration_since(created).ok());
        Ok(LoginToken { token, life })
    }

    pub async fn log_out(&self, token: &Token) -> Result<(), Error> {
        match self.send(Request::new(Method::POST, &["acl", "logout"], Some(token))).await {
            Err(error) if !is_gone(&error) => Err(error),
            _ => Ok(()),
        }
    }

    pub async fn standing(&self, token: &Token) -> Result<TokenLookup, Error> {
        let request = Request::new(Method::GET, &["acl", "token", "self"], Some(token));
        match self.send(Request { query: &[("stale", "")], ..request }).await {
            Ok(reply) => Ok(TokenLookup::Alive { expires: time(&reply.json["ExpirationTime"]) }),
            Err(error) if is_gone(&error) => Ok(TokenLookup::Dead),
            // ACLs are off.
            Err(error) if error.is(StatusCode::UNAUTHORIZED) => {
                Ok(TokenLookup::Alive { expires: None })
            }
            Err(error) => Err(error),
        }
    }
}

fn is_gone(error: &Error) -> bool {
    error.is(StatusCode::FORBIDDEN) || error.is(StatusCode::NOT_FOUND)
}

/// Consul writes times in its servers' zone, and humantime reads only UTC.
fn time(value: &Value) -> Option<SystemTime> {
    let text = value.as_str()?;
    if text.ends_with('Z') {
        return humantime::parse_rfc3339(text).ok();
    }
    let (local, zone) = text.split_at_checked(text.len().checked_sub("+00:00".len())?)?;
    let local = humantime::parse_rfc3339_weak(local).ok()?;
    let (hours, minutes) = zone.get(1..)?.split_once(':')?;
    let offset =
        Duration::from_secs(hours.parse::<u64>().ok()? * 3600 + minutes.parse::<u64>().ok()? * 60);
    if zone.starts_with('-') { local.checked_add(offset) } else { local.checked_sub(offset) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_in_any_zone() {
        let noon = time(&json!("2030-01-01T12:00:00.5Z")).unwrap();
        assert_eq!(time(&json!("2030-01-01T17:30:00.5+05:30")), Some(noon));
        assert_eq!(time(&json!("2030-01-01T04:00:00.5-08:00")), Some(noon));
        assert_eq!(time(&Value::Null), None);
    }
}
