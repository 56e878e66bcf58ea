//! Which token sources there are, and in what order.

use std::path::PathBuf;

use super::variable;
use crate::cli::options::TokenOptions;
use crate::config::nomad;
use crate::consul::acl::Credentials;
use crate::model::token::Token;
use crate::supervisor::settings::{Source, SourceKind, Supplier};

/// Where a token source gets its values.
pub enum Origin {
    Login(Credentials),
    File(PathBuf),
    Bootstrap,
    Value(Token),
}

/// Best first.
pub fn sources(
    options: &TokenOptions,
    supplier: Supplier,
    faults: &mut Vec<String>,
) -> Vec<(Source, Origin)> {
    let mut sources = Vec::new();
    let mut add = |kind, name, origin| sources.push((Source { kind, name }, origin));
    match (options.jwt_file.clone(), options.auth_method.clone()) {
        (Some(jwt_file), Some(auth_method)) => {
            let name = format!("the login to {auth_method}");
            add(SourceKind::Login, name, Origin::Login(Credentials { jwt_file, auth_method }));
        }
        (None, None) => {}
        _ => faults
            .push("a login needs both --jwt-file and --auth-method; give the other too".into()),
    }
    let mut files: Vec<_> =
        options.token_file.iter().map(|path| (SourceKind::TokenFile, path.clone())).collect();
    if files.is_empty() {
        files.extend(
            variable("CONSUL_HTTP_TOKEN_FILE").map(|path| (SourceKind::TokenFile, path.into())),
        );
        files.extend(nomad::token_files().map(|path| (SourceKind::NomadFile, path)));
    }
    files.extend(options.agent_token_file.clone().map(|path| (SourceKind::AgentTokenFile, path)));
    for (kind, path) in files {
        add(kind, path.display().to_string(), Origin::File(path));
    }
    if supplier != Supplier::Consul {
        add(SourceKind::Bootstrap, "the bootstrap".into(), Origin::Bootstrap);
    }
    // `docker run --env-file` leaves the quotes on.
    match variable("CONSUL_HTTP_TOKEN").map(|secret| Token::new(secret.trim_matches(['"', '\'']))) {
        Some(Some(token)) => {
            add(SourceKind::Environment, "CONSUL_HTTP_TOKEN".into(), Origin::Value(token));
        }
        Some(None) => faults.push(
            "CONSUL_HTTP_TOKEN cannot be a token (spaces, or not ASCII); correct or unset it"
                .into(),
        ),
        None => {}
    }
    sources
}
