//! What Nomad registers in Consul, and which token it gives to a proxy.

use super::grpc::Code;
use super::source::SourceKind;
use super::status::{Fate, Status, StreamState};

pub const NEEDS_TOKEN_FILE: &str = "Nomad puts no token in the bootstrap; mount its token file \
                                    into the sidecar, and name it with --agent-token-file";
pub const NEEDS_NO_HTTP: &str =
    "not needed, since `envoy-keeper node` on the host renews the registration";

/// Whether Nomad registered a service. Nomad's own services count too, whose IDs begin with
/// `_nomad-client-` and `_nomad-server-`.
pub fn is_nomads(service_id: &str) -> bool {
    service_id.starts_with("_nomad-")
}

/// Whether a check comes back when Nomad registers its service again. Consul drops all
/// other checks.
pub fn is_nomads_check(check_id: &str, service_id: &str) -> bool {
    // Consul names the checks of a sidecar `service:ID`, or `service:ID:1` and so on.
    let number = check_id.strip_prefix("service:").and_then(|rest| rest.strip_prefix(service_id));
    let is_numbered = |rest: &str| {
        rest.is_empty() || rest.strip_prefix(':').is_some_and(|digits| digits.parse::<u8>().is_ok())
    };
    check_id.starts_with("_nomad-check-")
        || service_id.ends_with("-sidecar-proxy") && number.is_some_and(is_numbered)
}

/// Whether a keeper under Nomad needs a token, and has no source that could bring the next one.
pub fn gets_no_token(status: &Status) -> bool {
    let is_denied = status.stream.state != StreamState::Answered
        && status.stream.last_ending.as_ref().and_then(|ending| ending.code)
            == Some(Code::PERMISSION_DENIED.0);
    let gives_none = status.sources.iter().all(|source| {
        if source.kind == SourceKind::Bootstrap.label() {
            source.problem.as_deref() == Some("has no token")
        } else {
            // Nomad's workload token files are sources even where they are absent or lack rights.
            source.kind == SourceKind::NomadFile.label()
                && source.tokens.iter().all(|token| token.fate == Fate::Refused)
        }
    });
    status.proxy_id.as_deref().is_some_and(is_nomads)
        && gives_none
        && (is_denied || status.active_token.is_some())
}

/// Where Nomad has its Consul token from.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Origin {
    /// `CONSUL_HTTP_TOKEN`.
    Variable,
    /// The file that `CONSUL_HTTP_TOKEN_FILE` names.
    TokenFile,
    /// Its configuration, a flag, or the variable for one cluster.
    Settings,
    /// Nomad has none, so the Consul agent uses its default token.
    ConsulsDefault,
}

/// Whether this Nomad puts its agent token in the bootstrap of a proxy without a workload token.
///
/// At first `consul connect envoy` simply inherited Nomad's environment. Later releases pass it the
/// token of Nomad's settings, which never hold a file's (`envoy_bootstrap_hook.go`).
pub fn passes_on_token(version: [u32; 3], origin: Origin) -> bool {
    let passes_settings = match version {
        [1, 10, patch] if patch > 8 => patch >= 14,
        [1, 11, patch] if patch > 2 => patch >= 8,
        _ if version <= [1, 11, 2] => {
            return matches!(origin, Origin::Variable | Origin::TokenFile);
        }
        _ => version >= [2, 0, 4],
    };
    passes_settings && matches!(origin, Origin::Variable | Origin::Settings)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_checks_that_nomad_makes_are_its_own() {
        let (service, proxy) = ("_nomad-task-a", "_nomad-task-a-sidecar-proxy");
        assert!(is_nomads_check("_nomad-check-1f", service));
        assert!(is_nomads_check(&format!("service:{proxy}"), proxy));
        assert!(is_nomads_check(&format!("service:{proxy}:2"), proxy));
        assert!(!is_nomads_check(&format!("service:{proxy}:mine"), proxy));
        assert!(!is_nomads_check(&format!("service:{service}"), service));
        assert!(!is_nomads_check(&format!("_service_maintenance:{proxy}"), proxy));
    }

    #[test]
    fn the_versions_that_pass_on_the_token_are_the_manuals() {
        let passes = |version| {
            [Origin::Variable, Origin::TokenFile, Origin::Settings]
                .map(|origin| passes_on_token(version, origin))
        };
        for version in [[1, 9, 7], [1, 10, 8], [1, 11, 2]] {
            assert_eq!(passes(version), [true, true, false], "{version:?}");
        }
        for version in [[1, 10, 9], [1, 10, 13], [1, 11, 3], [1, 11, 7], [2, 0, 0], [2, 0, 3]] {
            assert_eq!(passes(version), [false; 3], "{version:?}");
        }
        for version in [[1, 10, 14], [1, 11, 8], [2, 0, 4], [2, 1, 0]] {
            assert_eq!(passes(version), [true, false, true], "{version:?}");
        }
    }
}
