//! TLS towards Consul. Files are read for each connection, so renewed ones are picked up.

pub mod failure;
pub mod pem;
mod verifier;
pub mod x509;

use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use keeper_core::text::one_line;
use keeper_core::tls::{ClientCertificate, Identity, Tls, Trust};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use rustls::sign::SingleCertAndKey;

use self::verifier::{Authorities, Verifier};
use crate::blocking::ThreadPool;

const READ_TIMEOUT: Duration = Duration::from_secs(5);

/// Reads the certificates of `tls`, off the loop's thread.
pub async fn load_config(tls: &Tls) -> Result<ClientConfig> {
    static READERS: ThreadPool = ThreadPool::new(2);
    let files = format!("{:?} {:?}", tls.trust, tls.client);
    let tls = tls.clone();
    let read = READERS.run_for(files, READ_TIMEOUT, move || read_config(&tls)).await;
    read.map_err(|error| anyhow!("cannot read the certificates: {error}; check their mount"))?
}

fn read_config(tls: &Tls) -> Result<ClientConfig> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let versions =
        if tls.requires_tls_1_3 { &[&rustls::version::TLS13] } else { rustls::DEFAULT_VERSIONS };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(versions)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier(tls)?));
    let certificate = match &tls.client {
        ClientCertificate::Pem(identity) => Some(pem::client_certificate(identity)?),
        ClientCertificate::IfReadable(identity) => pem::client_certificate(identity)
            .inspect_err(|error| tracing::debug!("showing no client certificate: {error}"))
            .ok(),
        ClientCertificate::None | ClientCertificate::Unsupported(_) => None,
    };
    let mut config = match certificate.map(SingleCertAndKey::from) {
        Some(certificate) => builder.with_client_cert_resolver(Arc::new(certificate)),
        None => builder.with_no_client_auth(),
    };
    config.enable_sni = matches!(sni(tls), ServerName::DnsName(_));
    Ok(config)
}

fn verifier(tls: &Tls) -> Result<Verifier> {
    let mut verifier = Verifier { name: tls.name.clone(), ..Verifier::default() };
    verifier.authorities = match &tls.trust {
        Trust::Unsupported(setting) => bail!(UnsupportedCheck(setting.clone())),
        Trust::Anyone => return Ok(Verifier::default()),
        Trust::System => {
            Some(Authorities { store: pem::system_store()?, origin: "the system's store".into() })
        }
        Trust::Path(path) => {
            let origin = path.display().to_string();
            Some(Authorities { store: pem::store_at(path)?.into(), origin })
        }
        Trust::Bootstrap(checks) => {
            verifier.san_matchers.clone_from(&checks.san_matchers);
            verifier.pins.clone_from(&checks.pins);
            match &checks.trusted_ca {
                Some(ca) => {
                    let store = pem::bootstrap_store(ca, checks)?.into();
                    Some(Authorities { store, origin: ca.to_string() })
                }
                None => None,
            }
        }
    };
    Ok(verifier)
}

/// A bootstrap has a setting that could be a check, and that the keeper does not know.
#[derive(Debug, thiserror::Error)]
#[error(
    "the bootstrap checks Consul's certificate in a way that the keeper cannot repeat ({0}); \
     give --grpc-ca-file and --tls-server-name"
)]
pub struct UnsupportedCheck(pub String);

/// The name to give to rustls for a connection. An IP address stands for none, as it is not sent.
pub fn sni(tls: &Tls) -> ServerName<'static> {
    let name = tls.sni.clone().and_then(|name| name.try_into().ok());
    name.unwrap_or(Ipv4Addr::UNSPECIFIED.into())
}

pub fn check_name(name: &str) -> Result<()> {
    let parsed = ServerName::try_from(name).ok();
    parsed.map(drop).with_context(|| format!("\"{}\" is not a host name", one_line(name)))
}

/// Reads a file or a folder of CAs on this thread, only to see whether it can be used.
pub fn check_ca(path: &Path) -> Result<()> {
    pem::store_at(path).map(drop)
}

/// Reads a client certificate and its key on this thread, only to see whether they can be used.
pub fn check_identity(identity: &Identity) -> Result<()> {
    pem::client_certificate(identity).map(drop)
}
