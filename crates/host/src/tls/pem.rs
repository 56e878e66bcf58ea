//! Reads CAs, revocation lists, and client certificates with their keys.

use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use keeper_core::text;
use keeper_core::tls::{DataSource, Identity, ValidationContext};
use rustls::crypto::aws_lc_rs::sign::any_supported_type;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use super::x509::{Certificate, Store};
use crate::file;
use crate::sync::locked;

const MAX_PEM: u64 = 4 * 1024 * 1024;
/// The system's store is large, so it is read again only after this long.
const SYSTEM_STORE_LIFE: Duration = Duration::from_secs(600);

pub fn system_store() -> Result<Arc<Store>> {
    static LAST: Mutex<Option<(Instant, Arc<Store>)>> = Mutex::new(None);
    let mut last = locked(&LAST);
    if let Some((_, store)) = last.as_ref().filter(|(read, _)| read.elapsed() < SYSTEM_STORE_LIFE) {
        return Ok(store.clone());
    }
    let store = store_of(rustls_native_certs::load_native_certs().certs)
        .context("the system's store holds no CA certificate; give --ca-file in PEM form")?;
    Ok(last.insert((Instant::now(), store.into())).1.clone())
}

/// The CAs in a file, or in a folder of files. Like the `consul` command, it skips damaged ones.
pub fn store_at(path: &Path) -> Result<Store> {
    let pem = match fs::read_dir(path) {
        Ok(folder) => {
            let files = folder.flatten().map(|file| read(&DataSource::File(file.path())));
            files
                .flat_map(|pem| {
                    pem.inspect_err(|error| tracing::debug!("passing over a CA: {error}"))
                })
                .collect()
        }
        Err(_) => read(&DataSource::File(path.into()))?,
    };
    store_of(certificates(&pem)).with_context(|| {
        format!("{} holds no CA certificate; give --ca-file in PEM form", path.display())
    })
}

/// The CAs and revocation lists of a bootstrap. Envoy also takes lists from among the CAs.
pub fn bootstrap_store(trusted_ca: &DataSource, checks: &ValidationContext) -> Result<Store> {
    let pem = read(trusted_ca)?;
    let mut store = store_of(certificates(&pem)).with_context(|| {
        format!("{trusted_ca} holds no CA certificate; put one in trusted_ca in PEM form, or give --grpc-ca-file")
    })?;
    let mut add_crls = |source: &DataSource, pem: &str| {
        let mut count = 0;
        for crl in CertificateRevocationListDer::pem_slice_iter(pem.as_bytes()) {
            (crl.ok().and_then(|crl| store.add_crl(&crl, checks.only_verify_leaf_cert_crl)))
                .with_context(|| format!("{source} holds damaged PEM; write it again in full"))?;
            count += 1;
        }
        anyhow::Ok(count)
    };
    add_crls(trusted_ca, &pem)?;
    if let Some(crl) = &checks.crl {
        ensure!(add_crls(crl, &read(crl)?)? > 0, "{crl} holds no CRL; give crl in PEM form");
    }
    if checks.allow_expired_certificate {
        store.allow_expired();
    }
    Ok(store)
}

/// Returns `None` if there is not one valid certificate.
pub fn store_of(found: Vec<CertificateDer<'_>>) -> Option<Store> {
    let valid: Vec<_> = found.iter().filter_map(|der| Certificate::parse_trusted(der)).collect();
    let mut store = Store::new();
    valid.iter().for_each(|certificate| store.add(certificate));
    (!valid.is_empty()).then_some(store)
}

pub fn client_certificate(Identity { certificate, key }: &Identity) -> Result<CertifiedKey> {
    let chain = certificates(&read(certificate)?);
    let leaf = (chain.first().and_then(|der| Certificate::parse(der))).with_context(|| {
        format!("{certificate} holds no client certificate; give it in PEM form")
    })?;
    let pem = read(key)?;
    if pem.contains("BEGIN ENCRYPTED PRIVATE KEY") || pem.contains("Proc-Type: 4,ENCRYPTED") {
        bail!(
            "the key in {key} has a password; run `openssl pkey -in FILE -out client.key`, \
             and give client.key as --client-key, with the certificate as --client-cert"
        );
    }
    let der = (PrivateKeyDer::from_pem_slice(pem.as_bytes()).ok())
        .with_context(|| format!("{key} holds no private key; give it in PEM form"))?;
    let signer = any_supported_type(&der).ok().with_context(|| {
        format!(
            "the key in {key} is too short, or of an unusual type; make a new one with \
             `openssl genrsa -out client.key 2048`, and a certificate for it"
        )
    })?;
    ensure!(
        signer.public_key().is_none_or(|spki| *spki == *leaf.spki()),
        "the key in {key} does not belong to the certificate in {certificate}; give a matching pair"
    );
    Ok(CertifiedKey::new(chain, signer))
}

/// The text of a source, without what editors add: byte order marks, indents and carriage returns.
fn read(source: &DataSource) -> Result<String> {
    let bytes = match source {
        DataSource::File(path) => {
            file::read(path, MAX_PEM).map_err(|error| anyhow!("{source} {error}"))?
        }
        DataSource::Inline(bytes) => bytes.clone(),
        DataSource::Variable(name) => {
            std::env::var_os(name).with_context(|| format!("{source} is not set"))?.into_vec()
        }
    };
    Ok(text::decode(&bytes).lines().flat_map(|line| [line.trim(), "\n"]).collect())
}

/// Envoy also reads the two other labels that OpenSSL can put on a certificate.
pub fn certificates(pem: &str) -> Vec<CertificateDer<'static>> {
    let pem = pem.replace(" TRUSTED CERTIFICATE-", " CERTIFICATE-");
    let pem = pem.replace(" X509 CERTIFICATE-", " CERTIFICATE-");
    CertificateDer::pem_slice_iter(pem.as_bytes()).flatten().collect()
}
