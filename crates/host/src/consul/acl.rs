//! Logging in and out, and asking about a token.

use std::time::SystemTime;

use keeper_core::consul::{ConsulError, LoginToken, TokenLookup};
use keeper_core::text::one_line;
use keeper_core::token::Token;
use reqwest::Method;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::client::Consul;
use crate::http::client::Call;

/// The most questions that Consul takes in one request (Consul 1.8.7, `agent/acl_endpoint.go`).
const MAX_AUTHORIZATIONS: usize = 64;
const ANONYMOUS: &str = "anonymous";

/// What Consul says of a token that it knows. With ACLs off, every field is empty.
#[derive(Clone, Default)]
pub struct TokenInfo {
    pub accessor_id: Option<String>,
    pub created: Option<SystemTime>,
    pub expires: Option<SystemTime>,
    /// Whether a login made the token for one workload: Nomad's login for a service, or a keeper's.
    pub is_workloads: bool,
    /// The auth method and the description, which are the same for each token of one login.
    pub login: Option<String>,
    /// Whether the agent blocks its ACL endpoints, so that only the token's rights could be seen.
    pub is_blocked: bool,
    /// `None` if that has not been asked.
    pub reads: Option<Reads>,
}

/// Whether a token may read every service, and every node. Consul silently hides an endpoint from a
/// proxy whose registration's token may not read that endpoint's node, or the name of its own proxy
/// (Consul 1.8.7, `filterCheckServiceNodes` in `agent/consul/acl.go`).
#[derive(Clone, Copy, PartialEq)]
pub struct Reads {
    pub services: bool,
    pub nodes: bool,
}

impl Reads {
    pub const ALL: Self = Self { services: true, nodes: true };
    /// What is wrong with a token that reads less, and the remedy.
    pub const HIDES_ENDPOINTS: &str =
        "would hide endpoints from a proxy; give it service:read and node:read on everything";

    pub fn lacks_some_of(self, other: Self) -> bool {
        other.services && !self.services || other.nodes && !self.nodes
    }
}

/// The token that a request was made with.
#[derive(Clone)]
pub struct OwnToken {
    /// This is `None` for the anonymous token, and where the agent does not show the secret.
    pub token: Option<Token>,
    pub info: TokenInfo,
}

#[derive(Deserialize)]
struct TemplatedPolicy {
    #[serde(rename = "TemplateName")]
    name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Authorization {
    #[serde(default)]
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
    node_identities: Option<Vec<IgnoredAny>>,
    templated_policies: Option<Vec<TemplatedPolicy>>,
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
            Err(error) if !error.has_status(403) && !error.has_status(404) => Err(error),
            _ => Ok(()),
        }
    }

    pub async fn look_up(&self, token: &Token) -> Result<TokenLookup, ConsulError> {
        let found = self.describe(token).await?;
        Ok(found.map_or(TokenLookup::NotFound, |info| TokenLookup::Valid { expires: info.expires }))
    }

    /// The result is `None` if Consul says that it does not know the token.
    pub async fn describe(&self, token: &Token) -> Result<Option<TokenInfo>, ConsulError> {
        Ok(self.read_self(Some(token)).await?.map(|found| found.info))
    }

    /// The token that the agent uses for a request that has none, or `None` if that is dead.
    pub async fn default_token(&self) -> Result<Option<OwnToken>, ConsulError> {
        self.read_self(None).await
    }

    async fn read_self(&self, token: Option<&Token>) -> Result<Option<OwnToken>, ConsulError> {
        let path = ["acl", "token", "self"];
        let mut answer = self.get::<AclToken>(&path, &[("stale", "")], token).await;
        // A follower may not have a new token yet, so the leader has the last word if there is one.
        if answer.as_ref().is_err_and(is_gone) {
            answer = self.get(&path, &[], token).await.or(answer);
        }
        let unnamed = |info| Ok(Some(OwnToken { token: None, info }));
        match answer {
            Ok(found) => {
                let token = Token::new(&found.secret).filter(|_| found.secret != ANONYMOUS);
                Ok(Some(OwnToken { token, info: found.into() }))
            }
            Err(error) if is_gone(&error) && token.is_some() => Ok(None),
            // ACLs are off.
            Err(error) if error.has_status(401) => unnamed(TokenInfo::default()),
            // Either `http_config.block_endpoints` covers the path, or the agent may have no default
            // token. Any other endpoint names only a dead token, and an agent's token may read this
            // one, unlike a workload's.
            Err(error) if error.has_status(403) || is_gone(&error) => {
                let is_blocked = !is_gone(&error);
                let is_workloads =
                    match self.get::<IgnoredAny>(&["agent", "self"], &[], token).await {
                        Ok(_) => false,
                        Err(error) if is_gone(&error) => return Ok(None),
                        Err(error) if error.auth_failure().is_some() => true,
                        Err(error) => return Err(error),
                    };
                unnamed(TokenInfo { is_workloads, is_blocked, ..TokenInfo::default() })
            }
            Err(error) => Err(error),
        }
    }

    /// Lists the AccessorID of every token, which needs `acl:read`.
    pub async fn accessor_ids(&self, token: Option<&Token>) -> Result<Vec<String>, ConsulError> {
        let all: Vec<AclToken> = self.get(&["acl", "tokens"], &[("stale", "")], token).await?;
        Ok(all.into_iter().filter_map(|listed| listed.accessor_id).collect())
    }

    pub async fn reads(&self, token: Option<&Token>) -> Result<Reads, ConsulError> {
        // Only a rule for all names covers the empty one.
        let services = self.denied("service", "read", &[""], token).await?.is_empty();
        let nodes = self.denied("node", "read", &[""], token).await?.is_empty();
        Ok(Reads { services, nodes })
    }

    /// Those of the services or the nodes in `names` to which `token` has no `access`. Asking
    /// changes nothing.
    pub async fn denied(
        &self,
        resource: &str,
        access: &str,
        names: &[&str],
        token: Option<&Token>,
    ) -> Result<Vec<String>, ConsulError> {
        let mut denied = Vec::new();
        for names in names.chunks(MAX_AUTHORIZATIONS) {
            let ask = |name| json!({"Resource": resource, "Segment": name, "Access": access});
            let body: Value = names.iter().map(ask).collect();
            let call = self.call(&["internal", "acl", "authorize"], token);
            let call = Call { method: Method::POST, body: Some(&body), ..call };
            let answers: Vec<Authorization> = self.parse(&self.send(call, token).await?)?;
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
        let is_for_services = |policy: &TemplatedPolicy| {
            ["builtin/service", "builtin/api-gateway"].contains(&policy.name.as_str())
        };
        let others = [token.policies, token.roles, token.node_identities];
        let has_only_services = others.iter().flatten().all(Vec::is_empty)
            && token.templated_policies.iter().flatten().all(is_for_services);
        let is_for_a_service = has_only_services
            || ["\"nomad_service_", "\"envoy-keeper\""].iter().any(|by| description.contains(by));
        let method = token.auth_method.filter(|method| !method.is_empty());
        Self {
            accessor_id: token.accessor_id.as_deref().map(one_line),
            created: token.create_time.map(SystemTime::from),
            expires: token.expiration_time.map(SystemTime::from),
            // Before workload identity, Nomad's servers made a token for each sidecar (Nomad 1.9.7,
            // `nomad/consul.go`).
            is_workloads: is_for_a_service && method.is_some()
                || description.starts_with("_nomad_si "),
            login: method.map(|method| format!("{method} {description}")),
            is_blocked: false,
            reads: None,
        }
    }
}

/// Whether Consul itself says that it does not know the token. A blocked endpoint or a proxy in
/// front of the agent gives the same statuses.
fn is_gone(error: &ConsulError) -> bool {
    matches!(error, ConsulError::Status { status: 403 | 404, message }
        if ["ACL not found", "token does not exist"].iter().any(|words| message.contains(words)))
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
    fn a_templated_policy_is_a_workloads_only_if_it_is_a_services() {
        let is_workloads = |name: &str| {
            let token = json!({"AuthMethod": "jwt", "TemplatedPolicies": [{"TemplateName": name}]});
            TokenInfo::from(serde_json::from_value::<AclToken>(token).unwrap()).is_workloads
        };
        assert!(is_workloads("builtin/service") && !is_workloads("builtin/nomad-client"));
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
