//! A Consul ACL token.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use secrecy::{ExposeSecret, SecretString};
use sha2::{Digest, Sha256};

use crate::text::one_line;

pub const HEADER: &str = "x-consul-token";
pub const MAX_LENGTH: usize = 32 * 1024;
/// A shorter token, such as `root`, can turn up in a text by chance.
pub const MIN_UNMISTAKABLE: usize = 16;

/// A secret that fits an HTTP header. A token prints as the first 8 hex digits of its SHA-256.
#[derive(Clone)]
pub struct Token {
    secret: Arc<SecretString>,
    digest: [u8; 32],
}

impl Token {
    /// Tokens are opaque, so any run of visible ASCII is one.
    pub fn new(secret: &str) -> Option<Self> {
        let fits = (1..=MAX_LENGTH).contains(&secret.len());
        if !fits || !secret.bytes().all(|byte| byte.is_ascii_graphic()) {
            return None;
        }
        Some(Self { digest: Sha256::digest(secret).into(), secret: Arc::new(secret.into()) })
    }

    pub fn expose(&self) -> &str {
        self.secret.expose_secret()
    }

    /// Whether `text` gives this token away.
    pub fn is_in(&self, text: &str) -> bool {
        let secret = self.expose();
        text.trim() == secret || secret.len() >= MIN_UNMISTAKABLE && text.contains(secret)
    }

    pub fn redact(&self, text: &str) -> String {
        text.replace(self.expose(), "[redacted]")
    }
}

/// Returns a message of a program that was given `token`, on one line and without the token.
pub fn sanitize(message: &str, token: Option<&Token>) -> String {
    match token {
        Some(token) => one_line(&token.redact(message)),
        None => one_line(message),
    }
}

/// How the log names the token of a request.
pub fn name_of(token: Option<&Token>) -> String {
    token.map_or("none".into(), Token::to_string)
}

impl PartialEq for Token {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl Eq for Token {}

impl Hash for Token {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.digest.hash(state);
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.digest[..4].iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_prints_as_its_digest() {
        let token = Token::new("abc").unwrap();
        assert_eq!(format!("{token} {token:?}"), "ba7816bf ba7816bf");
        assert_eq!(sanitize("bad\nabc", Some(&token)), "bad [redacted]");
    }
}
