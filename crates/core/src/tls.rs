//! How a connection to Consul is secured.

use std::fmt;
use std::path::PathBuf;

use crate::address::Address;

/// A server to connect to: with TLS, or else in clear text.
#[derive(Debug, Clone, PartialEq)]
pub struct Target {
    pub address: Address,
    pub tls: Option<Tls>,
}

/// The settings of one TLS connection.
#[derive(Debug, Clone, PartialEq)]
pub struct Tls {
    pub trust: Trust,
    /// The name that the server's certificate must carry, if any must.
    pub name: Option<String>,
    /// The name by which the keeper asks for a certificate. An IP address is never sent.
    pub sni: Option<String>,
    pub client: ClientCertificate,
    pub requires_tls_1_3: bool,
}

impl Tls {
    /// TLS as the `consul` command sets it up: `name` is both sent and checked.
    pub fn named(trust: Trust, name: &str) -> Self {
        Self { name: Some(name.into()), sni: Some(name.into()), ..Self::trusting(trust) }
    }

    pub fn trusting(trust: Trust) -> Self {
        let client = ClientCertificate::None;
        Self { trust, name: None, sni: None, client, requires_tls_1_3: false }
    }
}

/// Which servers the keeper trusts.
#[derive(Debug, Clone, PartialEq)]
pub enum Trust {
    /// The servers that a CA of the system's store has signed.
    System,
    /// The servers that a CA in this PEM file, or in this folder of them, has signed.
    Path(PathBuf),
    /// The servers that pass the bootstrap's checks.
    Bootstrap(Box<ValidationContext>),
    /// Every server, as with `CONSUL_HTTP_SSL_VERIFY=false` or a bootstrap that has no checks.
    Anyone,
    /// No server, because the keeper cannot repeat the named check of the bootstrap.
    Unsupported(String),
}

/// Envoy's `CertificateValidationContext`. A certificate must pass every check that is set.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ValidationContext {
    pub trusted_ca: Option<DataSource>,
    pub crl: Option<DataSource>,
    pub only_verify_leaf_cert_crl: bool,
    pub allow_expired_certificate: bool,
    /// One subject alternative name must match one of these, unless there are none.
    pub san_matchers: Vec<SanMatcher>,
    /// The certificate must match one of these, unless there are none.
    pub pins: Vec<Pin>,
}

/// The SHA-256 of a certificate, or of its public key.
#[derive(Debug, Clone, PartialEq)]
pub enum Pin {
    Certificate([u8; 32]),
    Spki([u8; 32]),
}

/// Envoy's `SubjectAltNameMatcher`.
#[derive(Debug, Clone, PartialEq)]
pub struct SanMatcher {
    pub san_type: SanType,
    pub pattern: Pattern,
    pub ignore_case: bool,
}

/// The type of a subject alternative name.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SanType {
    Email,
    Dns,
    Uri,
    IpAddress,
}

/// The pattern of Envoy's `StringMatcher`.
#[derive(Debug, Clone, PartialEq)]
pub enum Pattern {
    Exact(String),
    Prefix(String),
    Suffix(String),
    Contains(String),
    /// A regular expression that is anchored at both ends.
    Regex(String),
}

impl SanMatcher {
    pub fn matches(&self, san_type: SanType, name: &str) -> bool {
        let fold =
            |text: &str| if self.ignore_case { text.to_ascii_lowercase() } else { text.to_owned() };
        san_type == self.san_type
            && match &self.pattern {
                Pattern::Exact(text) => fold(name) == fold(text),
                Pattern::Prefix(text) => fold(name).starts_with(&fold(text)),
                Pattern::Suffix(text) => fold(name).ends_with(&fold(text)),
                Pattern::Contains(text) => fold(name).contains(&fold(text)),
                Pattern::Regex(regex) => {
                    regex_lite::Regex::new(regex).is_ok_and(|regex| regex.is_match(name))
                }
            }
    }
}

/// What the keeper shows to a server that asks for a certificate.
#[derive(Debug, Clone, PartialEq)]
pub enum ClientCertificate {
    None,
    Pem(Identity),
    /// The certificate may be meant for another program, so none is shown if it cannot be read.
    IfReadable(Identity),
    /// The bootstrap has one in a form that the keeper cannot read, so none is shown.
    /// The text names the form and the remedy.
    Unsupported(&'static str),
}

/// A client certificate and its key, both in PEM form.
#[derive(Debug, Clone, PartialEq)]
pub struct Identity {
    pub certificate: DataSource,
    pub key: DataSource,
}

/// Envoy's `DataSource`: where certificates or a key are to be found.
#[derive(Clone, PartialEq)]
pub enum DataSource {
    File(PathBuf),
    Inline(Vec<u8>),
    Variable(String),
}

impl fmt::Display for DataSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Inline(_) => f.write_str("the bootstrap"),
            Self::Variable(name) => write!(f, "the variable {name}"),
        }
    }
}

/// Inline bytes can be a private key, so they are never printed.
impl fmt::Debug for DataSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
