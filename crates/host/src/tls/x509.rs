//! Safe handles for the X.509 code of AWS-LC, the library that rustls uses for its ciphers.
//!
//! AWS-LC is a fork of Envoy's BoringSSL, so it takes the certificates that Envoy takes. The
//! verifier that comes with rustls is made for the public web, and refuses many of a private CA.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_long, c_ulong};
use std::net::IpAddr;
use std::ops::Range;
use std::ptr::{NonNull, null, null_mut};

use aws_lc_sys as lc;
use keeper_core::tls::SanType;
use rustls::SignatureScheme;

/// An object of the library, which is freed when this handle is dropped.
struct Owned<T> {
    pointer: NonNull<T>,
    free: unsafe extern "C" fn(*mut T),
}

impl<T> Owned<T> {
    /// # Safety
    ///
    /// `pointer` is null, or the caller owns it and `free` is the function that frees it.
    unsafe fn new(pointer: *mut T, free: unsafe extern "C" fn(*mut T)) -> Option<Self> {
        Some(Self { pointer: NonNull::new(pointer)?, free })
    }

    fn get(&self) -> *mut T {
        self.pointer.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: `new` requires that this handle owns the pointer, and that `free` fits it.
        unsafe { (self.free)(self.get()) }
    }
}

/// One parsed certificate.
pub struct Certificate(Owned<lc::X509>);

impl Certificate {
    /// Parses DER, which may be followed by the trust settings of `openssl x509 -trustout`.
    pub fn parse_trusted(der: &[u8]) -> Option<Self> {
        let length = c_long::try_from(der.len()).ok()?;
        // SAFETY: the library reads at most `length` bytes, and returns a new object.
        unsafe {
            Owned::new(lc::d2i_X509_AUX(null_mut(), &mut der.as_ptr(), length), lc::X509_free)
        }
        .map(Self)
    }

    /// Parses DER.
    pub fn parse(der: &[u8]) -> Option<Self> {
        let length = c_long::try_from(der.len()).ok()?;
        // SAFETY: the library reads at most `length` bytes, and returns a new object.
        unsafe { Owned::new(lc::d2i_X509(null_mut(), &mut der.as_ptr(), length), lc::X509_free) }
            .map(Self)
    }

    /// Whether a DNS name of the certificate covers `name`, also by a wildcard.
    pub fn has_dns_name(&self, name: &str) -> bool {
        let flags = lc::X509_CHECK_FLAG_NEVER_CHECK_SUBJECT.cast_unsigned();
        // The library would take a leading dot for "any subdomain", and a length of 0 for a C string.
        if name.is_empty() || name.starts_with('.') {
            return false;
        }
        let text = name.as_ptr().cast();
        let length = name.len();
        // SAFETY: the certificate is alive, and the library reads `length` bytes of the name.
        unsafe { lc::X509_check_host(self.0.get(), text, length, flags, null_mut()) == 1 }
    }

    /// The subject alternative names of the types that Envoy can match.
    pub fn alternative_names(&self) -> Vec<(SanType, String)> {
        let mut found = Vec::new();
        // SAFETY: this extension decodes to a new list of `GENERAL_NAME`s, which outlives the loop.
        // The values of the four types that are read are all `ASN1_STRING`s.
        unsafe {
            let nid = lc::NID_subject_alt_name;
            let names = lc::X509_get_ext_d2i(self.0.get(), nid, null_mut(), null_mut());
            let Some(names) = Owned::new(names.cast(), lc::GENERAL_NAMES_free) else {
                return found;
            };
            for index in 0..lc::OPENSSL_sk_num(names.get().cast()) {
                let name = lc::OPENSSL_sk_value(names.get().cast(), index);
                let mut tag = 0;
                let value = lc::GENERAL_NAME_get0_value(name.cast(), &mut tag).cast();
                let san_type = match tag {
                    lc::GEN_EMAIL => SanType::Email,
                    lc::GEN_DNS => SanType::Dns,
                    lc::GEN_URI => SanType::Uri,
                    lc::GEN_IPADD => SanType::IpAddress,
                    _ => continue,
                };
                if let Ok(length @ 1..) = usize::try_from(lc::ASN1_STRING_length(value)) {
                    let bytes =
                        std::slice::from_raw_parts(lc::ASN1_STRING_get0_data(value), length);
                    found.extend(name_as_text(san_type, bytes).map(|text| (san_type, text)));
                }
            }
        }
        found
    }

    /// When the certificate is valid, in seconds since 1970.
    pub fn validity(&self) -> Option<Range<i64>> {
        let mut start = 0;
        let mut end = 0;
        // SAFETY: the certificate is alive, and so are its two times.
        let is_read = unsafe {
            lc::ASN1_TIME_to_posix(lc::X509_get0_notBefore(self.0.get()), &mut start) == 1
                && lc::ASN1_TIME_to_posix(lc::X509_get0_notAfter(self.0.get()), &mut end) == 1
        };
        is_read.then_some(start..end)
    }

    /// The public key, as a `SubjectPublicKeyInfo` in DER.
    pub fn spki(&self) -> Vec<u8> {
        // SAFETY: the key lives as long as the certificate. The first call only measures, and the
        // second writes that many bytes.
        unsafe {
            let key = lc::X509_get_X509_PUBKEY(self.0.get());
            let mut der = vec![0; lc::i2d_X509_PUBKEY(key, null_mut()).try_into().unwrap_or(0)];
            if !der.is_empty() {
                lc::i2d_X509_PUBKEY(key, &mut der.as_mut_ptr());
            }
            der
        }
    }

    /// Whether the key usage lets the key sign a handshake. Like Envoy, it exempts RSA keys.
    pub fn may_sign(&self) -> bool {
        // SAFETY: the certificate is alive. Without the extension, every bit is set.
        let usage = unsafe { lc::X509_get_key_usage(self.0.get()) };
        usage & lc::X509v3_KU_DIGITAL_SIGNATURE.cast_unsigned() != 0
            || self.key().is_some_and(|(_, key_type)| key_type == lc::EVP_PKEY_RSA)
    }

    /// Whether the certificate's key has made `signature` over `message`.
    pub fn has_signed(&self, scheme: SignatureScheme, message: &[u8], signature: &[u8]) -> bool {
        let scheme = SCHEMES.iter().find(|known| known.name == scheme);
        let Some((scheme, (key, key_type))) = scheme.zip(self.key()) else { return false };
        // SAFETY: the key lives as long as the certificate, and `options` as long as `context`.
        // Each slice is passed with its own length.
        unsafe {
            let Some(context) = Owned::new(lc::EVP_MD_CTX_new(), lc::EVP_MD_CTX_free) else {
                return false;
            };
            let digest = scheme.digest.map_or(null(), |get| get());
            let mut options = null_mut();
            key_type == scheme.key_type
                && lc::EVP_DigestVerifyInit(context.get(), &mut options, digest, null_mut(), key)
                    == 1
                && (!scheme.is_pss
                    || lc::EVP_PKEY_CTX_set_rsa_padding(options, lc::RSA_PKCS1_PSS_PADDING) == 1
                        && lc::EVP_PKEY_CTX_set_rsa_pss_saltlen(
                            options,
                            lc::RSA_PSS_SALTLEN_DIGEST,
                        ) == 1)
                && lc::EVP_DigestVerify(
                    context.get(),
                    signature.as_ptr(),
                    signature.len(),
                    message.as_ptr(),
                    message.len(),
                ) == 1
        }
    }

    /// The public key, which lives as long as the certificate, and its type.
    fn key(&self) -> Option<(*mut lc::EVP_PKEY, c_int)> {
        // SAFETY: the certificate is alive, and the key is read only if there is one.
        unsafe {
            let key = NonNull::new(lc::X509_get0_pubkey(self.0.get()))?.as_ptr();
            Some((key, lc::EVP_PKEY_id(key)))
        }
    }
}

fn name_as_text(san_type: SanType, bytes: &[u8]) -> Option<String> {
    if san_type != SanType::IpAddress {
        return String::from_utf8(bytes.into()).ok();
    }
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok().map(|address| address.to_string())
}

/// One way in which a server can sign a handshake.
pub struct Scheme {
    pub name: SignatureScheme,
    key_type: c_int,
    digest: Option<unsafe extern "C" fn() -> *const lc::EVP_MD>,
    is_pss: bool,
}

impl Scheme {
    const fn new(
        name: SignatureScheme,
        key_type: c_int,
        digest: unsafe extern "C" fn() -> *const lc::EVP_MD,
    ) -> Self {
        Self { name, key_type, digest: Some(digest), is_pss: false }
    }

    const fn pss(self) -> Self {
        Self { is_pss: true, ..self }
    }

    pub fn is_allowed_in_tls_1_3(&self) -> bool {
        self.is_pss || self.key_type != lc::EVP_PKEY_RSA
    }
}

/// The schemes that the keeper offers, best first.
pub const SCHEMES: [Scheme; 10] = {
    use SignatureScheme::*;
    use lc::{EVP_PKEY_EC as EC, EVP_PKEY_RSA as RSA, EVP_sha256, EVP_sha384, EVP_sha512};
    [
        Scheme::new(ECDSA_NISTP256_SHA256, EC, EVP_sha256),
        Scheme::new(ECDSA_NISTP384_SHA384, EC, EVP_sha384),
        Scheme::new(ECDSA_NISTP521_SHA512, EC, EVP_sha512),
        Scheme { name: ED25519, key_type: lc::EVP_PKEY_ED25519, digest: None, is_pss: false },
        Scheme::new(RSA_PSS_SHA256, RSA, EVP_sha256).pss(),
        Scheme::new(RSA_PSS_SHA384, RSA, EVP_sha384).pss(),
        Scheme::new(RSA_PSS_SHA512, RSA, EVP_sha512).pss(),
        Scheme::new(RSA_PKCS1_SHA256, RSA, EVP_sha256),
        Scheme::new(RSA_PKCS1_SHA384, RSA, EVP_sha384),
        Scheme::new(RSA_PKCS1_SHA512, RSA, EVP_sha512),
    ]
};

/// Why a chain of certificates is not trusted.
pub enum ChainError {
    UnknownIssuer,
    Expired,
    NotYetValid,
    Revoked,
    /// A revocation list is missing, out of date or not signed by the CA.
    RevocationList(String),
    /// The library's own short description.
    Other(String),
}

/// The certificates that are trusted, and the lists of those that are revoked.
pub struct Store(Owned<lc::X509_STORE>);

// SAFETY: a store belongs to no thread.
unsafe impl Send for Store {}
// SAFETY: only `verify` takes a shared store, and the library locks what that call changes.
unsafe impl Sync for Store {}

impl Store {
    /// As in Envoy, a chain may end at any certificate of the store, not only at a root.
    pub(super) fn new() -> Self {
        // SAFETY: the library returns a new object.
        let store = unsafe { Owned::new(lc::X509_STORE_new(), lc::X509_STORE_free) };
        let mut store = Self(store.expect("memory for an empty store"));
        store.set_flag(lc::X509_V_FLAG_PARTIAL_CHAIN);
        store
    }

    pub fn add(&mut self, certificate: &Certificate) {
        // SAFETY: both objects are alive, and the store takes a reference of its own.
        unsafe { lc::X509_STORE_add_cert(self.0.get(), certificate.0.get()) };
    }

    /// Adds a revocation list, and from then on requires one for the leaf, or for the whole chain.
    /// Returns `None` if `der` is not such a list.
    pub fn add_crl(&mut self, der: &[u8], is_for_leaf_only: bool) -> Option<()> {
        let length = c_long::try_from(der.len()).ok()?;
        // SAFETY: the library reads at most `length` bytes, and returns a new object. The store
        // takes a reference of its own.
        unsafe {
            let crl = lc::d2i_X509_CRL(null_mut(), &mut der.as_ptr(), length);
            let crl = Owned::new(crl, lc::X509_CRL_free)?;
            lc::X509_STORE_add_crl(self.0.get(), crl.get());
        }
        self.set_flag(lc::X509_V_FLAG_CRL_CHECK);
        if !is_for_leaf_only {
            self.set_flag(lc::X509_V_FLAG_CRL_CHECK_ALL);
        }
        Some(())
    }

    pub fn allow_expired(&mut self) {
        self.set_flag(lc::X509_V_FLAG_NO_CHECK_TIME);
    }

    fn set_flag(&mut self, flag: c_int) {
        // SAFETY: the store is alive.
        unsafe { lc::X509_STORE_set_flags(self.0.get(), flag as c_ulong) };
    }

    /// Verifies a server's certificate by the calls that Envoy makes.
    pub fn verify(&self, leaf: &Certificate, others: &[Certificate]) -> Result<(), ChainError> {
        self.verify_for(c"ssl_server", leaf, others)
    }

    pub fn verify_client(
        &self,
        leaf: &Certificate,
        others: &[Certificate],
    ) -> Result<(), ChainError> {
        self.verify_for(c"ssl_client", leaf, others)
    }

    fn verify_for(
        &self,
        purpose: &CStr,
        leaf: &Certificate,
        others: &[Certificate],
    ) -> Result<(), ChainError> {
        let out_of_memory = || chain_error(lc::X509_V_ERR_OUT_OF_MEM);
        // SAFETY: the list only borrows the certificates, and the context only borrows the list,
        // the leaf and the store. The context is declared last, so it is freed first.
        unsafe {
            let list = Owned::new(lc::OPENSSL_sk_new_null(), lc::OPENSSL_sk_free);
            let list = list.ok_or_else(out_of_memory)?;
            for certificate in others {
                lc::OPENSSL_sk_push(list.get(), certificate.0.get().cast());
            }
            let context = Owned::new(lc::X509_STORE_CTX_new(), lc::X509_STORE_CTX_free);
            let context = context.ok_or_else(out_of_memory)?;
            let store = self.0.get();
            let leaf = leaf.0.get();
            if lc::X509_STORE_CTX_init(context.get(), store, leaf, list.get().cast()) == 1
                && lc::X509_STORE_CTX_set_default(context.get(), purpose.as_ptr()) == 1
                && lc::X509_verify_cert(context.get()) == 1
            {
                return Ok(());
            }
            Err(chain_error(lc::X509_STORE_CTX_get_error(context.get())))
        }
    }
}

fn chain_error(code: c_int) -> ChainError {
    // SAFETY: the library returns a static C string for every code.
    let text = unsafe { CStr::from_ptr(lc::X509_verify_cert_error_string(code.into())) };
    let text = text.to_string_lossy().into_owned();
    match code {
        lc::X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT
        | lc::X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT_LOCALLY
        | lc::X509_V_ERR_UNABLE_TO_VERIFY_LEAF_SIGNATURE
        | lc::X509_V_ERR_DEPTH_ZERO_SELF_SIGNED_CERT
        | lc::X509_V_ERR_SELF_SIGNED_CERT_IN_CHAIN => ChainError::UnknownIssuer,
        lc::X509_V_ERR_CERT_HAS_EXPIRED => ChainError::Expired,
        lc::X509_V_ERR_CERT_NOT_YET_VALID => ChainError::NotYetValid,
        lc::X509_V_ERR_CERT_REVOKED => ChainError::Revoked,
        lc::X509_V_ERR_UNABLE_TO_GET_CRL
        | lc::X509_V_ERR_CRL_HAS_EXPIRED
        | lc::X509_V_ERR_CRL_NOT_YET_VALID
        | lc::X509_V_ERR_CRL_SIGNATURE_FAILURE => ChainError::RevocationList(text),
        _ => ChainError::Other(text),
    }
}
