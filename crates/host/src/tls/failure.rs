//! Says in plain words why a TLS connection failed. The texts of rustls are meant for programmers.

use std::error::Error;
use std::io;

use keeper_core::text::root_cause;
use keeper_core::tls::{ClientCertificate, Tls};
use rustls::{AlertDescription as Alert, CertificateError};

use super::verifier::Refusal;

/// The cause of `error` and its remedy. `error` may have come from any layer above TLS.
pub fn describe(error: &(dyn Error + 'static), tls: &Tls) -> String {
    let mut next = Some(error);
    while let Some(error) = next {
        if let Some(error) = error.downcast_ref() {
            return describe_rustls(error, tls);
        }
        // The `source` of an `io::Error` skips the error that it wraps.
        next = match error.downcast_ref::<io::Error>() {
            Some(error) if error.kind() == io::ErrorKind::UnexpectedEof => return hung_up(tls),
            Some(error) => error.get_ref().map(|inner| inner as &dyn Error),
            None => error.source(),
        };
    }
    root_cause(error)
}

/// In TLS 1.3 a server refuses a client's certificate only after the handshake, by hanging up.
pub fn hung_up(tls: &Tls) -> String {
    format!("TLS failed: the server hung up; it may {}", want_client_certificate(tls))
}

fn want_client_certificate(tls: &Tls) -> String {
    match &tls.client {
        ClientCertificate::None => {
            "want a client certificate, so give --client-cert and --client-key".into()
        }
        ClientCertificate::Pem(identity) => format!(
            "want another client certificate than the one in {}, so give one that its CA has signed",
            identity.certificate
        ),
        ClientCertificate::IfReadable(identity) => format!(
            "want a client certificate, so check that the keeper can read {} and {}, and that the \
             server's CA has signed them",
            identity.certificate, identity.key
        ),
        ClientCertificate::Unsupported(remedy) => {
            format!("want a client certificate, and {remedy}")
        }
    }
}

fn describe_rustls(error: &rustls::Error, tls: &Tls) -> String {
    if let rustls::Error::InvalidCertificate(CertificateError::Other(other)) = error
        && let Some(refusal) = other.0.downcast_ref::<Refusal>()
    {
        return format!("TLS failed: the server's certificate {refusal}");
    }
    let cause = match error {
        // A token must never fall back to clear text, so the choice is the operator's.
        rustls::Error::InvalidMessage(_) => {
            return "TLS failed, as the port is plain; if that is intended, write the address with http://"
                .into();
        }
        rustls::Error::AlertReceived(Alert::ProtocolVersion | Alert::InsufficientSecurity)
        | rustls::Error::PeerIncompatible(_) => {
            let version = if tls.requires_tls_1_3 { "1.3" } else { "1.2" };
            format!("the server shares no version or cipher with the keeper; allow TLS {version} there, with ECDHE")
        }
        rustls::Error::AlertReceived(Alert::UnrecognisedName) => {
            "the server does not know the name that it was sent; correct --tls-server-name, or the bootstrap's sni".into()
        }
        rustls::Error::AlertReceived(Alert::NoApplicationProtocol) => {
            "the port does not speak HTTP/2; give Consul's gRPC port".into()
        }
        rustls::Error::AlertReceived(Alert::HandshakeFailure) => format!(
            "the server refused the handshake; it may {}, or it may need an ECDHE cipher with GCM switched on",
            want_client_certificate(tls)
        ),
        rustls::Error::AlertReceived(_) => {
            format!("the server refused the handshake; it may {}", want_client_certificate(tls))
        }
        _ => "the server broke the protocol; check that the address leads to Consul".into(),
    };
    format!("TLS failed: {cause}")
}
