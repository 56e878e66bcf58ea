//! The token with which a `node` command talks to Consul.

use std::path::PathBuf;

use crate::model::text::without_secrets;
use crate::model::token::Token;
use crate::model::token_file::TokenFileError;
use crate::node::observer::Observer;
use crate::sys::file::read_tokens;

/// Where a command gets its token for Consul.
#[derive(Clone)]
pub struct CommandToken {
    pub file: Option<PathBuf>,
    /// The token in `CONSUL_HTTP_TOKEN`, which counts only where there is no file.
    pub variable: Option<Token>,
}

/// A token file that gives no token.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("--token-file {} {}", without_secrets(&.0.to_string_lossy()), .1)]
pub struct BadTokenFile(PathBuf, TokenFileError);

impl CommandToken {
    pub fn read(&self) -> Result<Option<Token>, BadTokenFile> {
        let Some(path) = &self.file else { return Ok(self.variable.clone()) };
        let tokens = read_tokens(path).map_err(|error| BadTokenFile(path.clone(), error))?;
        Ok(tokens.into_iter().next())
    }

    /// The token for a command that runs unattended. Nomad's token stands in if the source has no
    /// live one.
    pub fn unattended_token(&self, observer: &mut Observer) -> Option<Token> {
        let own = self.read().ok().flatten().filter(|token| !observer.is_dead(token));
        own.or_else(|| {
            observer.client_pid();
            observer.client()?.token().cloned()
        })
    }
}
