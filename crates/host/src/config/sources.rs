//! Which token sources there are, and in what order.

use std::path::PathBuf;

use keeper_core::source::{SourceKind, TokenSource};
use keeper_core::supervisor::settings::BootstrapKind;
use keeper_core::text::without_secrets;
use keeper_core::token::Token;

use super::error::ConfigError;
use super::nomad;
use super::options::TokenOptions;
use crate::env::Env;

/// Where a token source gets its values.
pub enum SourceConfig {
    Login(LoginConfig),
    File(PathBuf),
    Bootstrap,
    Value(Token),
}

/// What the keeper logs in with.
#[derive(Clone)]
pub struct LoginConfig {
    pub jwt_file: PathBuf,
    pub auth_method: String,
    /// The auth method's namespace, where that is not the service's.
    pub namespace: Option<String>,
}

/// The token sources that the options and the variables name, best first.
pub(super) fn parse(
    options: &TokenOptions,
    bootstrap: BootstrapKind,
    env: &Env,
    errors: &mut Vec<ConfigError>,
) -> Vec<(TokenSource, SourceConfig)> {
    let mut sources = Vec::new();
    let mut add = |kind, name, config| sources.push((TokenSource { kind, name }, config));
    match (options.jwt_file.clone(), options.auth_method.clone()) {
        (Some(jwt_file), Some(auth_method)) => {
            let name = format!("the login to {auth_method}");
            let login =
                LoginConfig { jwt_file, auth_method, namespace: options.login_namespace.clone() };
            add(SourceKind::Login, name, SourceConfig::Login(login));
        }
        (None, None) => {}
        _ => errors.push(ConfigError::Unpaired("--jwt-file", "--auth-method")),
    }
    let mut files: Vec<_> =
        options.token_file.iter().map(|path| (SourceKind::TokenFile, path.clone())).collect();
    if files.is_empty() {
        files.extend(
            env.get("CONSUL_HTTP_TOKEN_FILE").map(|path| (SourceKind::TokenFile, path.into())),
        );
        files.extend(nomad::token_files(env).map(|path| (SourceKind::NomadFile, path)));
    }
    files.extend(options.agent_token_file.clone().map(|path| (SourceKind::AgentTokenFile, path)));
    for (kind, path) in files {
        add(kind, without_secrets(&path.to_string_lossy()), SourceConfig::File(path));
    }
    if bootstrap != BootstrapKind::Agent {
        add(SourceKind::Bootstrap, "the bootstrap".into(), SourceConfig::Bootstrap);
    }
    match environment_token(env) {
        Ok(Some(token)) => {
            add(SourceKind::Environment, "CONSUL_HTTP_TOKEN".into(), SourceConfig::Value(token));
        }
        Ok(None) => {}
        Err(error) => errors.push(error),
    }
    sources
}

pub fn environment_token(env: &Env) -> Result<Option<Token>, ConfigError> {
    const NAME: &str = "CONSUL_HTTP_TOKEN";
    let Some(secret) = env.get(NAME) else { return Ok(None) };
    let problem = "cannot be a token (spaces, not ASCII, or over 32 KiB); correct or unset it";
    // `docker run --env-file` leaves the quotes on.
    Token::new(secret.trim_matches(['"', '\'']))
        .map(Some)
        .ok_or(ConfigError::BadValue(NAME, problem))
}
