//! A TLS server that presents any certificate from a file, however weak or wrong it is.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{aws_lc_rs, verify_tls13_signature_with_raw_key};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::{CertifiedKey, Signer, SigningKey};
use rustls::{DigitallySignedStruct, Error, ServerConfig, SignatureScheme};
use tokio_rustls::rustls;

use crate::gateway::Mode;
use crate::process::run;

#[derive(Clone, Default)]
pub struct TlsServer {
    /// The PEM file of the chain. The key is in the file beside it that ends in `.key`.
    pub certificate: PathBuf,
    /// The PEM file of the one chain that a client must show, if it must show any.
    pub client: Option<PathBuf>,
    /// The SNI that a client must send, if it must send any.
    pub sni: Option<&'static str>,
    pub has_only_tls_1_2: bool,
}

impl TlsServer {
    pub fn mode(&self) -> Mode {
        let versions =
            if self.has_only_tls_1_2 { &[&rustls::version::TLS12] } else { rustls::ALL_VERSIONS };
        let builder = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into());
        let builder = builder.with_protocol_versions(versions).unwrap();
        let builder = match &self.client {
            Some(path) => builder.with_client_cert_verifier(Arc::new(OneClient::new(path))),
            None => builder.with_no_client_auth(),
        };
        let path = self.certificate.with_extension("key");
        let key =
            aws_lc_rs::sign::any_supported_type(&PrivateKeyDer::from_pem_file(&path).unwrap());
        let key = key.unwrap_or_else(|_| Arc::new(ShortRsaKey(path)));
        let certificate = CertifiedKey::new(chain(&self.certificate), key).into();
        let mut config = builder.with_cert_resolver(Arc::new(BySni { certificate, sni: self.sni }));
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Mode::Tls(Arc::new(config).into())
    }
}

fn chain(path: &Path) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_file_iter(path).unwrap().map(Result::unwrap).collect()
}

#[derive(Debug)]
struct BySni {
    certificate: Arc<CertifiedKey>,
    sni: Option<&'static str>,
}

impl ResolvesServerCert for BySni {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        (self.sni.is_none() || hello.server_name() == self.sni).then(|| self.certificate.clone())
    }
}

/// rustls does not sign with an RSA key of fewer than 2,048 bits, so the `openssl` command does.
#[derive(Debug, Clone)]
struct ShortRsaKey(PathBuf);

impl SigningKey for ShortRsaKey {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        offered.contains(&self.scheme()).then(|| Box::new(self.clone()) as _)
    }

    fn algorithm(&self) -> rustls::SignatureAlgorithm {
        rustls::SignatureAlgorithm::RSA
    }
}

impl Signer for ShortRsaKey {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        let options =
            "dgst -sha256 -sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:digest -sign";
        let mut command = Command::new("openssl");
        command.args(options.split(' ')).arg(&self.0).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut openssl = command.spawn().unwrap();
        openssl.stdin.take().unwrap().write_all(message).unwrap();
        Ok(openssl.wait_with_output().unwrap().stdout)
    }

    fn scheme(&self) -> SignatureScheme {
        SignatureScheme::RSA_PSS_SHA256
    }
}

/// Admits the client that shows exactly this chain, and holds its key.
#[derive(Debug)]
struct OneClient {
    chain: Vec<CertificateDer<'static>>,
    key: SubjectPublicKeyInfoDer<'static>,
}

impl OneClient {
    fn new(path: &Path) -> Self {
        let key = run(Command::new("openssl").args(["x509", "-noout", "-pubkey", "-in"]).arg(path));
        Self { chain: chain(path), key: PemObject::from_pem_slice(key.as_bytes()).unwrap() }
    }
}

impl ClientCertVerifier for OneClient {
    fn root_hint_subjects(&self) -> &[rustls::DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        if self.chain.split_first() != Some((leaf, others)) {
            return Err(rustls::CertificateError::UnknownIssuer.into());
        }
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.verify_tls13_signature(message, leaf, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        _: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = aws_lc_rs::default_provider().signature_verification_algorithms;
        verify_tls13_signature_with_raw_key(message, &self.key, signed, &algorithms)
    }

    /// Both versions of TLS have these schemes.
    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        use SignatureScheme::*;
        vec![ECDSA_NISTP256_SHA256, ECDSA_NISTP384_SHA384, RSA_PSS_SHA256]
    }
}
