//! What Nomad registers in Consul, and whether it has given a proxy a token.

use keeper_core::grpc::Code;
use keeper_core::source::SourceKind;
use keeper_core::status::{Fate, SourceProblem, Status, StreamState};

pub const NEEDS_TOKEN_FILE: &str = "Nomad puts no token in the bootstrap; mount its token file \
                                    into the sidecar, and name it with --agent-token-file";
pub const NEEDS_NO_HTTP: &str =
    "not needed, since `envoy-keeper node` on the host renews the registration";

/// Whether Nomad registered a service. Nomad's own services count too, whose IDs begin with
/// `_nomad-client-` and `_nomad-server-` (Nomad 2.0.5, `command/agent/consul/service_client.go`).
pub fn is_nomads(service_id: &str) -> bool {
    service_id.starts_with("_nomad-")
}

/// Whether a check comes back when Nomad registers its service again. Consul drops all other checks
/// (Consul 1.8.7, `addServiceInternal` in `agent/agent.go`).
pub fn is_nomads_check(check_id: &str, service_id: &str) -> bool {
    // Consul names the checks of a sidecar `service:ID`, or `service:ID:1` and so on (Consul 1.8.7,
    // `addServiceInternal` in `agent/agent.go`).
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
            source.problem == Some(SourceProblem::NoToken)
        } else {
            // Nomad's workload token files are sources even where they are absent or lack rights.
            source.implied
                && source.kind == SourceKind::NomadFile.label()
                && source.tokens.iter().all(|token| token.fate == Fate::Refused)
        }
    });
    status.proxy_id.as_deref().is_some_and(is_nomads)
        && gives_none
        && (is_denied || status.active_token.is_some())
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
}
