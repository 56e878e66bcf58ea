//! Where Nomad has its token from, and which versions pass it on to a proxy.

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
/// token of Nomad's settings, which never hold a file's (Nomad 1.11.2, 1.11.3 and 2.0.4,
/// `client/allocrunner/taskrunner/envoy_bootstrap_hook.go`).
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
