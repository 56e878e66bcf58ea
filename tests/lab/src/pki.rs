//! Certificates and signed identities, made anew for each test.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SanType};
use serde_json::json;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};

use crate::gateway::Mode;

pub struct Ca(CertifiedIssuer<'static, KeyPair>);

/// A certificate and its key, both in PEM form.
pub struct Pair {
    pub certificate: String,
    pub key: String,
}

/// A service's certificate and key, and the root that signed them.
pub struct Leaf {
    pub root: String,
    pub pair: Pair,
}

impl Leaf {
    /// A leaf that was issued just now, and lives for `life`.
    pub fn new(life: Duration) -> Self {
        let ca = Ca::named("mesh");
        Self { root: ca.pem(), pair: ca.leaf_within(SystemTime::now(), SystemTime::now() + life) }
    }

    /// A chain whose root, intermediate and leaf are valid within these hours from now.
    pub fn with_intermediate([root, intermediate, leaf]: [Range<i64>; 3]) -> Self {
        let at = |hours: i64| {
            let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
            UNIX_EPOCH + Duration::from_secs(now.saturating_add_signed(hours * 3600))
        };
        let authority = |name, hours: Range<i64>| {
            let mut params = Ca::params(name);
            (params.not_before, params.not_after) = (at(hours.start).into(), at(hours.end).into());
            params
        };
        let key = || KeyPair::generate().unwrap();
        let root = CertifiedIssuer::self_signed(authority("root", root), key()).unwrap();
        let middle =
            Ca(CertifiedIssuer::signed_by(authority("intermediate", intermediate), key(), &root)
                .unwrap());
        let mut pair = middle.leaf_within(at(leaf.start), at(leaf.end));
        pair.certificate += &middle.pem();
        Self { root: root.pem(), pair }
    }
}

impl Ca {
    pub fn named(name: &str) -> Self {
        Self(
            CertifiedIssuer::self_signed(Self::params(name), KeyPair::generate().unwrap()).unwrap(),
        )
    }

    fn params(name: &str) -> CertificateParams {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        params
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    pub fn issue(&self, name: &str) -> Pair {
        // As a client, Envoy takes no other curve by default.
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        self.sign(CertificateParams::new([name.to_owned()]).unwrap(), key)
    }

    /// A service's certificate that lives 100 hours, of which `left` are still to come.
    pub fn leaf(&self, left: u64) -> Pair {
        let hours = |count: u64| Duration::from_secs(count * 3600);
        self.leaf_within(SystemTime::now() - hours(100 - left), SystemTime::now() + hours(left))
    }

    fn leaf_within(&self, from: SystemTime, until: SystemTime) -> Pair {
        let mut params = CertificateParams::default();
        params.subject_alt_names =
            vec![SanType::URI("spiffe://lab.consul/ns/default/dc/dc1/svc/web".try_into().unwrap())];
        (params.not_before, params.not_after) = (from.into(), until.into());
        self.sign(params, KeyPair::generate().unwrap())
    }

    fn sign(&self, params: CertificateParams, key: KeyPair) -> Pair {
        Pair {
            certificate: params.signed_by(&key, &self.0).unwrap().pem(),
            key: key.serialize_pem(),
        }
    }

    /// TLS under `name`, for clients that `clients` has signed or for anyone.
    pub fn server(&self, name: &str, clients: Option<&Ca>) -> Mode {
        let provider = Arc::new(tokio_rustls::rustls::crypto::aws_lc_rs::default_provider());
        let builder = ServerConfig::builder_with_provider(provider.clone());
        let builder = builder.with_safe_default_protocol_versions().unwrap();
        let builder = match clients {
            None => builder.with_no_client_auth(),
            Some(clients) => {
                let mut roots = RootCertStore::empty();
                roots.add(clients.0.der().clone()).unwrap();
                let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider)
                    .build()
                    .unwrap();
                builder.with_client_cert_verifier(verifier)
            }
        };
        let pair = self.issue(name);
        let chain = vec![CertificateDer::from_pem_slice(pair.certificate.as_bytes()).unwrap()];
        let key = PrivateKeyDer::from_pem_slice(pair.key.as_bytes()).unwrap();
        let mut config = builder.with_single_cert(chain, key).unwrap();
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Mode::Tls(Arc::new(config).into())
    }
}

/// A new private key, in PEM form.
pub fn ec_key() -> String {
    KeyPair::generate().unwrap().serialize_pem()
}

/// Signs workload identities.
pub struct Issuer(KeyPair);

impl Default for Issuer {
    fn default() -> Self {
        Self(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap())
    }
}

impl Issuer {
    pub fn public_key(&self) -> String {
        self.0.public_key_pem()
    }

    /// The public key as a JWKS endpoint gives it.
    pub fn jwks(&self) -> serde_json::Value {
        let (x, y) = self.0.public_key_raw()[1..].split_at(32);
        let [x, y] = [x, y].map(|half| BASE64_URL_SAFE_NO_PAD.encode(half));
        json!({"keys": [{"kty": "EC", "crv": "P-256", "alg": "ES256", "x": x, "y": y}]})
    }

    /// A JWT for the service `web` that expires in `seconds`, or did that long ago.
    pub fn jwt(&self, seconds: i64) -> String {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs().cast_signed();
        let claims =
            json!({"sub": "web", "aud": "envoy-keeper", "nbf": now - 7200, "exp": now + seconds});
        let encode = |part: serde_json::Value| BASE64_URL_SAFE_NO_PAD.encode(part.to_string());
        let signed =
            format!("{}.{}", encode(json!({"alg": "ES256", "typ": "JWT"})), encode(claims));
        let key =
            EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &self.0.serialize_der())
                .unwrap();
        let signature = key.sign(&aws_lc_rs::rand::SystemRandom::new(), signed.as_bytes()).unwrap();
        format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
    }
}
