//! The xDS stream between Envoy and Consul.

mod codec;
pub mod probe;
pub mod relay;
pub mod upstream;

use std::fmt;

use hyper::HeaderMap;

use crate::model::token::{Token, quote};

const METHOD: &str =
    "/envoy.service.discovery.v3.AggregatedDiscoveryService/DeltaAggregatedResources";

/// A gRPC status code.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Code(pub u8);

impl Code {
    pub const OK: Self = Self(0);
    pub const UNKNOWN: Self = Self(2);
    pub const PERMISSION_DENIED: Self = Self(7);
    /// The agent's own watches for the proxy died.
    pub const ABORTED: Self = Self(10);
    pub const UNIMPLEMENTED: Self = Self(12);
    pub const UNAVAILABLE: Self = Self(14);
    pub const UNAUTHENTICATED: Self = Self(16);
}

/// How a stream ended, when neither Envoy nor the keeper ended it.
#[derive(Debug, Clone, PartialEq)]
pub struct StreamError {
    /// Absent if the connection failed before Consul gave a status.
    pub code: Option<Code>,
    pub words: String,
}

impl StreamError {
    pub fn broken(words: impl Into<String>) -> Self {
        Self { code: None, words: words.into() }
    }

    /// The status in a response's headers or trailers, if they hold one.
    fn from_headers(headers: &HeaderMap, token: Option<&Token>) -> Option<Self> {
        let code = headers.get("grpc-status")?.to_str().ok().and_then(|code| code.parse().ok());
        let message = headers.get("grpc-message").map(|message| message.as_bytes());
        let message = percent_encoding::percent_decode(message.unwrap_or_default());
        Some(Self {
            code: Some(code.filter(|code| *code <= 16).map_or(Code::UNKNOWN, Code)),
            words: quote(&message.decode_utf8_lossy(), token),
        })
    }

    /// Reads a refusal out of text, for the HTTP API and for commands, which give no finer code.
    pub fn from_words(words: String) -> Self {
        let lower = words.to_lowercase();
        let refusals = [
            ("acl not found", Code::UNAUTHENTICATED),
            ("permission denied", Code::PERMISSION_DENIED),
        ];
        let code =
            refusals.into_iter().find(|(text, _)| lower.contains(text)).map(|(_, code)| code);
        Self { code, words }
    }

    /// Whether the token is at fault.
    pub fn is_auth_failure(&self) -> bool {
        matches!(self.code, Some(Code::UNAUTHENTICATED | Code::PERMISSION_DENIED))
    }
}

impl fmt::Display for StreamError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.code {
            Some(Code(code)) => write!(f, "{} (code {code})", self.words),
            None => f.write_str(&self.words),
        }
    }
}
