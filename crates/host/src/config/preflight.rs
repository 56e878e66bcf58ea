//! The preflight: whether the keeper can run Envoy with these options and this bootstrap.
//!
//! `run`, `doctor` and `node doctor` share the preflight. Each caller says how files are read, since
//! `node doctor` reads them inside another process's container.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use keeper_core::bootstrap::BootstrapError;
use keeper_core::file::FileError;
use keeper_core::token::Token;

use super::bootstrap::BootstrapConfig;
use super::envoy_args::config_yaml_error;
use super::options::Options;
use super::{Config, variables};
use crate::env::Env;
use crate::report::{Finding, Severity, Subject};

const NOT_SERVING: &str =
    "Envoy's arguments have it print or check something and exit; to serve, take out that option";

/// Reads a file whose path may be relative to the proxy's working directory.
pub type ReadFile<'a> = &'a dyn Fn(&Path) -> Result<Vec<u8>, FileError>;

/// What the preflight found.
pub struct Preflight {
    /// The configuration, without any value that did not parse.
    pub config: Config,
    pub source: Option<BootstrapConfig>,
    /// What is wrong. A finding that fails stops `run`, and one that warns does not.
    pub findings: Vec<Finding>,
    /// Why `run` would leave Envoy to run alone: Envoy may take what it was given, but the keeper
    /// cannot follow it. The same reason is among the findings.
    pub runs_bare: Option<String>,
    /// The token in a bootstrap that is at hand.
    pub bootstrap_token: Option<Token>,
}

impl Preflight {
    /// `allocation_socket` is Consul's HTTP socket in the allocation, if that exists.
    pub fn check(
        options: &Options,
        env: &Env,
        allocation_socket: Option<PathBuf>,
        read: ReadFile,
    ) -> Self {
        let mut errors = Vec::new();
        let (config, source) = Config::parse(options, env, allocation_socket, &mut errors);
        let runs_bare = config.envoy_args.unsupported.clone();
        let not_serving = config.envoy_args.only_prints_or_checks.then(|| NOT_SERVING.to_owned());
        let errors =
            errors.iter().map(ToString::to_string).chain(runs_bare.clone()).chain(not_serving);
        let failures = errors.map(|error| Finding::new(Severity::Fail, Subject::Options, error));
        let warnings = config.warnings.iter().map(|error| {
            Finding::new(
                Severity::Warn,
                Subject::Options,
                format!("a variable is ignored: {error}"),
            )
        });
        let findings = failures.chain(warnings).collect();
        let mut preflight = Self { config, source, findings, runs_bare, bootstrap_token: None };
        preflight.check_bootstrap(read);
        // The keeper's own flag for a bootstrap or a token shows that the keeper is wanted.
        preflight
            .runs_bare
            .take_if(|_| options.bootstrap.source().is_some() || options.tokens.names_a_source());
        preflight
    }

    /// Checks a bootstrap that is at hand. One from a command or from Consul comes only later.
    fn check_bootstrap(&mut self, read: ReadFile) {
        let overlay = &self.config.envoy_args.overlay;
        let parsed = match &self.source {
            Some(BootstrapConfig::File(file)) => {
                file.parse(read(&file.path), overlay).map_err(|error| (file.explain(&error), error))
            }
            Some(BootstrapConfig::ConfigYaml) if self.runs_bare.is_none() => (overlay.alone())
                .map_err(|error| (BootstrapError::Invalid(config_yaml_error(&error)), error)),
            _ => return,
        };
        self.bootstrap_token = parsed.as_ref().ok().and_then(|loaded| loaded.token.clone());
        let (error, envoy_may_take_it) = match parsed {
            Ok(loaded) => match self.config.grpc.check(&loaded.bootstrap) {
                Ok(()) => {
                    let doubt = self.config.grpc.doubt(&loaded.bootstrap);
                    let warning =
                        doubt.map(|doubt| Finding::new(Severity::Warn, Subject::Options, doubt));
                    return self.findings.extend(warning);
                }
                Err(error) => (BootstrapError::Invalid(format!("{error:#}")), true),
            },
            Err((explained, error)) => (explained, error.envoy_may_take_it()),
        };
        let mark = Severity::warn_if(matches!(error, BootstrapError::Transient(_)));
        self.findings.push(Finding::new(mark, Subject::Bootstrap, error.to_string()));
        if envoy_may_take_it {
            self.runs_bare = Some(error.to_string());
        }
    }
}

/// What would keep the keeper from running a bare Envoy that has these arguments and variables.
///
/// `arguments` do not include the program's name. No finding means that the keeper could run it.
pub fn check_bare_envoy(arguments: &[OsString], env: &Env, read: ReadFile) -> Vec<Finding> {
    let start = ["run", "--"].map(OsString::from);
    match variables::parse(start.into_iter().chain(arguments.iter().cloned()), env) {
        Ok(options) => Preflight::check(&options, env, None, read).findings,
        _ => {
            let detail = "one of its ENVOY_KEEPER_ variables has a bad value; \
                          `envoy-keeper doctor` in the task says which";
            vec![Finding::new(Severity::Fail, Subject::Options, detail)]
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STOCK: &str = include_str!("../../../../tests/lab/bootstrap.json");

    fn check(line: &str, variables: &[(&str, &str)]) -> Vec<String> {
        let arguments: Vec<OsString> = line.split(' ').map(OsString::from).collect();
        let env = Env::new(variables.iter().map(|(name, value)| ((*name).into(), (*value).into())));
        let read = |path: &Path| match path.to_str() {
            Some("good.json") => Ok(STOCK.replace("@ADMIN_PORT@", "19001").into()),
            Some("static.json") => Ok(br#"{"static_resources": {}}"#.into()),
            _ => Err(FileError::Missing),
        };
        check_bare_envoy(&arguments, &env, &read).iter().map(ToString::to_string).collect()
    }

    #[test]
    fn a_bare_envoy_is_named_only_with_a_reason() {
        assert_eq!(check("-c good.json -l info --base-id 1", &[]), [""; 0]);
        for (findings, start, reason) in [
            (check("-c static.json", &[]), "FAIL", "ads_config"),
            (check("-c gone.json", &[]), "warn", "does not exist"),
            (check("-c good.json --config-yaml [", &[]), "FAIL", "--config-yaml"),
            (check("-c good.json", &[("CONSUL_HTTP_ADDR", "a b")]), "warn", "CONSUL_HTTP_ADDR"),
            (check("-c good.json", &[("CONSUL_GRPC_CACERT", "ca.pem")]), "warn", "has no TLS"),
            (check("-c good.json", &[("ENVOY_KEEPER_ROTATION", "x")]), "FAIL", "ENVOY_KEEPER_"),
        ] {
            let [finding] = &findings[..] else { panic!("{findings:?}") };
            assert!(finding.starts_with(start) && finding.contains(reason), "{finding}");
        }
    }
}
