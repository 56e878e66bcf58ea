//! How a bootstrap secures the connection to Consul.

use serde_json::Value;

use crate::model::json::field;
use crate::model::tls::Trust;

/// How the bootstrap would have Envoy reach Consul.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Security {
    Plain,
    Tls(Trust),
    /// TLS with checks that the keeper cannot repeat, so the flags must say whom to trust.
    Custom,
}

/// Any other way of setting up a transport counts as TLS: a token must not go out in clear.
pub(super) fn of(cluster: &Value) -> Security {
    if ["transport_socket_matches", "tls_context"]
        .iter()
        .any(|key| field(cluster, &[key]).is_some())
    {
        return Security::Custom;
    }
    let Some(socket) = field(cluster, &["transport_socket"]) else { return Security::Plain };
    let checks = field(socket, &["typed_config", "common_tls_context", "validation_context"])
        .filter(|checks| checks.as_object().is_some_and(|checks| checks.len() == 1));
    let ca = |form| field(checks?, &["trusted_ca", form])?.as_str();
    match (ca("inline_string"), ca("filename")) {
        (Some(pem), _) => Security::Tls(Trust::Inline(pem.into())),
        (_, Some(path)) => Security::Tls(Trust::Path(path.into())),
        _ => Security::Custom,
    }
}
