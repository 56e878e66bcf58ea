//! How a connection to Consul is secured.

use std::path::PathBuf;

use super::address::Address;

/// The certificate authorities to trust.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Trust {
    System,
    Inline(String),
    /// A PEM file, or a folder of them.
    Path(PathBuf),
    /// Only for the HTTP API, and only with `CONSUL_HTTP_SSL_VERIFY=false`.
    Anyone,
}

/// A client certificate and its key, as PEM files.
#[derive(Debug, Clone, PartialEq)]
pub struct Identity {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// The settings of one TLS connection.
#[derive(Debug, Clone, PartialEq)]
pub struct Tls {
    pub trust: Trust,
    /// The name that the server's certificate must carry, if any must.
    pub name: Option<String>,
    pub identity: Option<Identity>,
}

/// A server to connect to: with TLS, or else in clear text.
#[derive(Debug, Clone, PartialEq)]
pub struct Target {
    pub address: Address,
    pub tls: Option<Tls>,
}
