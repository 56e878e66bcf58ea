//! TLS towards Consul. Files are read for each connection, so renewed ones are picked up.

use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};

use crate::model::text;
use crate::model::tls::{Identity, Tls, Trust};
use crate::sys::blocking::Workers;
use crate::sys::file;
use crate::sys::sync::locked;

const MAX_PEM: u64 = 4 * 1024 * 1024;

/// The system's store is large, so it is read again only after this long.
const SYSTEM_ROOTS_LIFE: Duration = Duration::from_secs(600);

/// As [`read_config`], but off the loop's thread.
pub async fn load_config(tls: &Tls) -> Result<ClientConfig, String> {
    static READERS: Workers = Workers::new(2);
    let (files, tls) = (format!("{:?} {:?}", tls.trust, tls.identity), tls.clone());
    let read = READERS.run_for(files, Duration::from_secs(5), move || read_config(&tls)).await;
    read.map_err(|error| format!("cannot read the certificates: {error}; check their mount"))?
}

pub fn read_config(tls: &Tls) -> Result<ClientConfig, String> {
    let provider = Arc::new(crypto::aws_lc_rs::default_provider());
    let verifier = Verifier {
        roots: roots(&tls.trust)?,
        name: tls.name.as_deref().map(server_name).transpose()?,
        algorithms: provider.signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let Some(Identity { certificate, key }) = &tls.identity else {
        return Ok(builder.with_no_client_auth());
    };
    let chain = certificates(&read_pem(certificate)?);
    let secret = PrivateKeyDer::from_pem_slice(read_pem(key)?.as_bytes())
        .map_err(|_| format!("{} holds no private key; give it in PEM form", key.display()))?;
    builder.with_client_auth_cert(chain, secret).map_err(|error| {
        let (certificate, key) = (certificate.display(), key.display());
        format!("{certificate} and {key} are not a PEM certificate and its key ({error})")
    })
}

pub fn server_name(name: &str) -> Result<ServerName<'static>, String> {
    ServerName::try_from(name.to_owned()).map_err(|_| format!("{name:?} is not a host name"))
}

fn roots(trust: &Trust) -> Result<Option<RootCertStore>, String> {
    let (found, origin) = match trust {
        Trust::Anyone => return Ok(None),
        Trust::System => (system_roots(), "the system's store".into()),
        Trust::Inline(pem) => (certificates(pem), "the bootstrap".into()),
        Trust::Path(path) => {
            let pem = match fs::read_dir(path) {
                Ok(folder) => folder.flatten().flat_map(|file| read_pem(&file.path())).collect(),
                Err(_) => read_pem(path)?,
            };
            (certificates(&pem), path.display().to_string())
        }
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(found);
    if roots.is_empty() {
        return Err(format!("{origin} holds no CA certificate; give --ca-file in PEM form"));
    }
    Ok(Some(roots))
}

fn system_roots() -> Vec<CertificateDer<'static>> {
    static LAST: Mutex<Option<(Instant, Vec<CertificateDer<'static>>)>> = Mutex::new(None);
    let mut last = locked(&LAST);
    last.take_if(|(read, roots)| roots.is_empty() || read.elapsed() > SYSTEM_ROOTS_LIFE);
    last.get_or_insert_with(|| (Instant::now(), rustls_native_certs::load_native_certs().certs))
        .1
        .clone()
}

fn read_pem(path: &Path) -> Result<String, String> {
    let bytes = file::read(path, MAX_PEM).map_err(|error| format!("{} {error}", path.display()))?;
    Ok(text::decode(&bytes).lines().flat_map(|line| [line.trim(), "\n"]).collect())
}

fn certificates(pem: &str) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().collect()
}

/// The standard checks, but with the name chosen apart from the address, or left out as Envoy
/// leaves it out with Consul's bootstrap.
#[derive(Debug)]
struct Verifier {
    roots: Option<RootCertStore>,
    name: Option<ServerName<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        _dialled: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            let leaf = ParsedCertificate::try_from(leaf)?;
            verify_server_cert_signed_by_trust_anchor(
                &leaf,
                roots,
                chain,
                now,
                self.algorithms.all,
            )?;
            if let Some(name) = &self.name {
                verify_server_name(&leaf, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, leaf, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, leaf, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
