//! Decides whether a server is trusted: AWS-LC verifies its chain, and the settings say which
//! names and pins it must have.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use keeper_core::text::one_line;
use keeper_core::tls::{Pattern, Pin, SanMatcher, SanType};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, OtherError, SignatureScheme};

use super::x509::{Certificate, ChainError, SCHEMES, Store};

/// The checks of one connection. A check that is empty passes.
#[derive(Default)]
pub struct Verifier {
    pub authorities: Option<Authorities>,
    pub name: Option<String>,
    pub san_matchers: Vec<SanMatcher>,
    pub pins: Vec<Pin>,
}

/// The trusted CAs, and where they came from.
pub struct Authorities {
    pub store: Arc<Store>,
    pub origin: String,
}

/// Why a certificate is refused, with the remedy. Each text follows "the server's certificate".
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("is malformed; issue a new one")]
    Malformed,
    #[error("is not signed by a CA in {0}; supply the CA that signed it, and any intermediate CA")]
    UnknownIssuer(String),
    #[error("has expired, or its CA has; renew it, or correct this machine's clock")]
    Expired,
    #[error("is not valid yet, or its CA is not; correct this machine's clock")]
    NotYetValid,
    #[error("is revoked; issue a new one")]
    Revoked,
    #[error("cannot be checked for revocation ({0}); supply a current CRL for each CA")]
    RevocationList(String),
    #[error("fails verification ({0}); issue a new one for a TLS server")]
    Chain(String),
    #[error(
        "is not valid for name {expected}, and has {found}; set --tls-server-name to a name that it has"
    )]
    Name { expected: String, found: String },
    #[error(
        "has {0}, and the bootstrap asks for another; correct its match_typed_subject_alt_names"
    )]
    SanMatchers(String),
    #[error(
        "is not pinned; correct the bootstrap's verify_certificate_hash or verify_certificate_spki"
    )]
    Pins,
    #[error("has a key usage without digitalSignature; issue a new one with it")]
    KeyUsage,
    #[error("does not match the key that the server has used; check the server's key file")]
    Signature,
}

impl From<Refusal> for rustls::Error {
    fn from(refusal: Refusal) -> Self {
        Self::InvalidCertificate(rustls::CertificateError::Other(OtherError(Arc::new(refusal))))
    }
}

impl Verifier {
    fn verify(&self, der: &[u8], others: &[CertificateDer<'_>]) -> Result<(), Refusal> {
        let leaf = parse(der)?;
        if let Some(authorities) = &self.authorities {
            let others: Vec<_> = others.iter().map(|der| parse(der)).collect::<Result<_, _>>()?;
            authorities.verify(&leaf, &others)?;
        }
        if let Some(name) = self.name.as_ref().filter(|name| !has_name(&leaf, name)) {
            return Err(Refusal::Name { expected: name.clone(), found: list_names(&leaf) });
        }
        let has_match = self.san_matchers.iter().any(|matcher| matches(&leaf, matcher));
        if !has_match && !self.san_matchers.is_empty() {
            return Err(Refusal::SanMatchers(list_names(&leaf)));
        }
        let is_pinned = self.pins.iter().any(|pin| match pin {
            Pin::Certificate(hash) => digest(&SHA256, der).as_ref() == hash,
            Pin::Spki(hash) => digest(&SHA256, &leaf.spki()).as_ref() == hash,
        });
        if !is_pinned && !self.pins.is_empty() {
            return Err(Refusal::Pins);
        }
        if leaf.may_sign() { Ok(()) } else { Err(Refusal::KeyUsage) }
    }
}

impl Authorities {
    fn verify(&self, leaf: &Certificate, others: &[Certificate]) -> Result<(), Refusal> {
        self.store.verify(leaf, others).map_err(|error| match error {
            ChainError::UnknownIssuer => Refusal::UnknownIssuer(self.origin.clone()),
            ChainError::Expired => Refusal::Expired,
            ChainError::NotYetValid => Refusal::NotYetValid,
            ChainError::Revoked => Refusal::Revoked,
            ChainError::RevocationList(cause) => Refusal::RevocationList(cause),
            ChainError::Other(cause) => Refusal::Chain(cause),
        })
    }
}

fn parse(der: &[u8]) -> Result<Certificate, Refusal> {
    Certificate::parse(der).ok_or(Refusal::Malformed)
}

fn has_name(leaf: &Certificate, name: &str) -> bool {
    match name.parse::<IpAddr>() {
        Ok(ip) => leaf.alternative_names().contains(&(SanType::IpAddress, ip.to_string())),
        Err(_) => leaf.has_dns_name(name.trim_end_matches('.')),
    }
}

/// As in Envoy, an exact DNS name is also matched by a wildcard in the certificate.
fn matches(leaf: &Certificate, matcher: &SanMatcher) -> bool {
    let is_covered = match (matcher.san_type, &matcher.pattern) {
        (SanType::Dns, Pattern::Exact(name)) => leaf.has_dns_name(name),
        _ => false,
    };
    is_covered
        || leaf.alternative_names().iter().any(|(san_type, name)| matcher.matches(*san_type, name))
}

fn list_names(leaf: &Certificate) -> String {
    let names: Vec<String> = leaf.alternative_names().into_iter().map(|(_, name)| name).collect();
    match &names[..] {
        [] => "no subject alternative name".into(),
        [name] => format!("the name {}", one_line(name)),
        names => format!("the names {}", one_line(&names.join(", "))),
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        _sni: &ServerName<'_>,
        _ocsp: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.verify(leaf, others)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if !parse(leaf)?.has_signed(signed.scheme, message, signed.signature()) {
            return Err(Refusal::Signature.into());
        }
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if !SCHEMES
            .iter()
            .any(|scheme| scheme.name == signed.scheme && scheme.is_allowed_in_tls_1_3())
        {
            return Err(rustls::PeerMisbehaved::SignedHandshakeWithUnadvertisedSigScheme.into());
        }
        self.verify_tls12_signature(message, leaf, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        SCHEMES.iter().map(|scheme| scheme.name).collect()
    }
}

impl fmt::Debug for Verifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Verifier")
    }
}
