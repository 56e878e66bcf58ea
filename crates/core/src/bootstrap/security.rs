//! How a bootstrap secures the connection to Consul.
//!
//! The tables list the fields that the keeper understands. Any other field could be a check, so
//! with it the keeper trusts no server.

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use serde_json::Value;

use crate::json::{field, items};
use crate::text::one_line;
use crate::tls::{
    ClientCertificate, DataSource, Identity, Pattern, Pin, SanMatcher, SanType, Tls, Trust,
    ValidationContext,
};

const UPSTREAM_FIELDS: &[&str] = &[
    "@type",
    "allow_renegotiation",
    "auto_host_sni",
    "auto_sni_san_validation",
    "common_tls_context",
    "enforce_rsa_key_usage",
    "max_session_keys",
    "sni",
];
const COMMON_FIELDS: &[&str] = &[
    "alpn_protocols",
    "key_log",
    "tls_certificate_sds_secret_configs",
    "tls_certificates",
    "tls_params",
    "validation_context",
];
const VALIDATION_FIELDS: &[&str] = &[
    "allow_expired_certificate",
    "crl",
    "match_subject_alt_names",
    "match_typed_subject_alt_names",
    // Envoy limits the depth only of its clients' chains.
    "max_verify_depth",
    "only_verify_leaf_cert_crl",
    "trust_chain_verification",
    "trusted_ca",
    "verify_certificate_hash",
    "verify_certificate_spki",
    "watched_directory",
];
/// In the order of their numbers in Envoy's API, which start at 1.
const SAN_TYPES: [(&str, SanType); 4] = [
    ("EMAIL", SanType::Email),
    ("DNS", SanType::Dns),
    ("URI", SanType::Uri),
    ("IP_ADDRESS", SanType::IpAddress),
];

/// How the bootstrap would have Envoy reach Consul.
#[derive(Debug, Clone, PartialEq)]
pub enum Security {
    Plain,
    /// TLS without settings, as in a bootstrap that the keeper has built. The flags give them.
    TlsByFlags,
    Tls {
        tls: Box<Tls>,
        /// Whether the host of each address is sent as SNI.
        auto_host_sni: bool,
    },
}

/// The name of a setting that the keeper cannot repeat.
struct Unsupported(String);

impl From<&str> for Unsupported {
    fn from(setting: &str) -> Self {
        Self(one_line(setting))
    }
}

/// A transport that is not known to be plain counts as TLS: a token must not go out in clear text.
pub(super) fn of(cluster: &Value) -> Security {
    let refuse = |setting: &str| Security::Tls {
        tls: Tls::trusting(Trust::Unsupported(setting.into())).into(),
        auto_host_sni: false,
    };
    for setting in ["transport_socket_matches", "tls_context"] {
        if get(cluster, setting).is_some() {
            return refuse(setting);
        }
    }
    let Some(socket) = get(cluster, "transport_socket") else { return Security::Plain };
    let Some(context) = get(socket, "typed_config") else { return Security::TlsByFlags };
    match text(context, "@type").and_then(|url| url.rsplit('.').next()) {
        Some("RawBuffer") => Security::Plain,
        Some("UpstreamTlsContext") => Security::Tls {
            tls: tls(cluster, context).into(),
            auto_host_sni: is_true(context, "auto_host_sni"),
        },
        _ => refuse("type of transport_socket"),
    }
}

fn tls(cluster: &Value, context: &Value) -> Tls {
    let common = get(context, "common_tls_context").unwrap_or(&Value::Null);
    let oldest = field(common, &["tls_params", "tls_minimum_protocol_version"]);
    Tls {
        trust: trust(cluster, context, common)
            .unwrap_or_else(|Unsupported(setting)| Trust::Unsupported(setting)),
        name: None,
        sni: text(context, "sni").map(Into::into),
        client: client_certificate(common),
        requires_tls_1_3: oldest.is_some_and(|version| is_variant(version, "TLSv1_3", 4)),
    }
}

fn trust(cluster: &Value, context: &Value, common: &Value) -> Result<Trust, Unsupported> {
    let checks = get(common, "validation_context").unwrap_or(&Value::Null);
    only_known(context, UPSTREAM_FIELDS)?;
    only_known(common, COMMON_FIELDS)?;
    only_known(checks, VALIDATION_FIELDS)?;
    if is_true_anywhere(cluster, "auto_san_validation") {
        return Err("auto_san_validation".into());
    }
    let mut validation = ValidationContext {
        trusted_ca: data_source(checks, "trusted_ca")?,
        crl: data_source(checks, "crl")?,
        only_verify_leaf_cert_crl: is_true(checks, "only_verify_leaf_cert_crl"),
        allow_expired_certificate: is_true(checks, "allow_expired_certificate"),
        san_matchers: san_matchers(checks)?,
        pins: pins(checks)?,
    };
    if validation.trusted_ca == Some(DataSource::Inline(Vec::new())) {
        // Consul writes this when it is given no CA (Consul at 30938f1,
        // `command/connect/envoy/bootstrap_tpl.go`). Old Envoys then trust anyone, by mistake.
        return Err("an empty trusted_ca".into());
    }
    if is_true(context, "auto_sni_san_validation") {
        let sni = text(context, "sni").filter(|_| !is_true(context, "auto_host_sni"));
        let pattern = Pattern::Exact(sni.ok_or("auto_sni_san_validation without sni")?.into());
        validation.san_matchers =
            vec![SanMatcher { san_type: SanType::Dns, pattern, ignore_case: true }];
    }
    let needs_ca = !validation.san_matchers.is_empty()
        || validation.crl.is_some()
        || validation.allow_expired_certificate;
    if needs_ca && validation.trusted_ca.is_none() {
        // Envoy would refuse to start.
        return Err("validation_context without trusted_ca".into());
    }
    let accepts_untrusted = get(checks, "trust_chain_verification")
        .is_some_and(|mode| is_variant(mode, "ACCEPT_UNTRUSTED", 1));
    if accepts_untrusted || validation.trusted_ca.is_none() && validation.pins.is_empty() {
        return Ok(Trust::Anyone);
    }
    Ok(Trust::Bootstrap(validation.into()))
}

/// Envoy reads the older, untyped list only if there is no typed one.
fn san_matchers(checks: &Value) -> Result<Vec<SanMatcher>, Unsupported> {
    let mut matchers = Vec::new();
    for typed in items(get(checks, "match_typed_subject_alt_names")) {
        let given = get(typed, "san_type").unwrap_or(&Value::Null);
        let ((_, san_type), _) = (SAN_TYPES.into_iter().zip(1..))
            .find(|((name, _), number)| is_variant(given, name, *number))
            .ok_or("san_type")?;
        matchers.push(san_matcher(san_type, get(typed, "matcher").ok_or("matcher")?)?);
    }
    if matchers.is_empty() {
        for matcher in items(get(checks, "match_subject_alt_names")) {
            for (_, san_type) in SAN_TYPES {
                matchers.push(san_matcher(san_type, matcher)?);
            }
        }
    }
    Ok(matchers)
}

fn san_matcher(san_type: SanType, matcher: &Value) -> Result<SanMatcher, Unsupported> {
    let regex = get(matcher, "safe_regex").and_then(|regex| text(regex, "regex"));
    let pattern = if let Some(regex) = regex {
        regex_lite::Regex::new(regex).map_err(|_| "safe_regex")?;
        Pattern::Regex(format!("^(?:{regex})$"))
    } else {
        let pattern = |key| text(matcher, key).map(str::to_owned);
        (pattern("exact").map(Pattern::Exact))
            .or(pattern("prefix").map(Pattern::Prefix))
            .or(pattern("suffix").map(Pattern::Suffix))
            .or(pattern("contains").map(Pattern::Contains))
            .ok_or("matcher of subject alternative names")?
    };
    Ok(SanMatcher { san_type, pattern, ignore_case: is_true(matcher, "ignore_case") })
}

fn pins(checks: &Value) -> Result<Vec<Pin>, Unsupported> {
    let mut pins = Vec::new();
    for hash in items(get(checks, "verify_certificate_hash")) {
        let hash = hash.as_str().and_then(hex).and_then(|bytes| bytes.try_into().ok());
        pins.push(Pin::Certificate(hash.ok_or("verify_certificate_hash")?));
    }
    for hash in items(get(checks, "verify_certificate_spki")) {
        let hash = hash.as_str().and_then(base64).and_then(|bytes| bytes.try_into().ok());
        pins.push(Pin::Spki(hash.ok_or("verify_certificate_spki")?));
    }
    Ok(pins)
}

fn client_certificate(common: &Value) -> ClientCertificate {
    const OTHER_FORM: ClientCertificate = ClientCertificate::Unsupported(
        "the keeper cannot get the bootstrap's, so give --client-cert and --client-key",
    );
    let Some(given) = items(get(common, "tls_certificates")).next() else {
        let comes_by_sds = get(common, "tls_certificate_sds_secret_configs").is_some();
        return if comes_by_sds { OTHER_FORM } else { ClientCertificate::None };
    };
    if get(given, "pkcs12").is_some() {
        return ClientCertificate::Unsupported(
            "the keeper does not read the bootstrap's pkcs12, so run \
             `openssl pkcs12 -in FILE -nodes -out client.pem`, \
             and give client.pem as both --client-cert and --client-key",
        );
    }
    if get(given, "password").is_some() {
        return ClientCertificate::Unsupported(
            "the keeper does not read a key with a password, so run \
             `openssl pkey -in FILE -out client.key`, \
             and give client.key as --client-key, with the certificate as --client-cert",
        );
    }
    match (data_source(given, "certificate_chain"), data_source(given, "private_key")) {
        (Ok(Some(certificate)), Ok(Some(key))) => {
            ClientCertificate::Pem(Identity { certificate, key })
        }
        _ => OTHER_FORM,
    }
}

fn data_source(message: &Value, key: &str) -> Result<Option<DataSource>, Unsupported> {
    let Some(source) = get(message, key) else { return Ok(None) };
    let string = |form| field(source, &[form]).and_then(Value::as_str);
    let source = (string("filename").map(|path| DataSource::File(path.into())))
        .or(string("inline_string").map(|text| DataSource::Inline(text.into())))
        .or(string("inline_bytes").and_then(base64).map(DataSource::Inline))
        .or(string("environment_variable").map(|name| DataSource::Variable(name.into())))
        .ok_or(key)?;
    Ok(Some(source))
}

fn only_known(message: &Value, known: &[&str]) -> Result<(), Unsupported> {
    let fields = message.as_object().into_iter().flatten();
    let mut keys = fields.filter(|(_, value)| is_set(value)).map(|(key, _)| key.as_str());
    keys.find(|key| !known.contains(key)).map_or(Ok(()), |key| Err(key.into()))
}

/// A field, unless it has the value that protobuf gives to an absent one.
fn get<'a>(message: &'a Value, key: &str) -> Option<&'a Value> {
    field(message, &[key]).filter(|value| is_set(value))
}

fn is_set(value: &Value) -> bool {
    !(value.is_null() || *value == false || *value == "" || *value == Value::Array(Vec::new()))
}

fn text<'a>(message: &'a Value, key: &str) -> Option<&'a str> {
    get(message, key)?.as_str()
}

fn is_true(message: &Value, key: &str) -> bool {
    get(message, key).is_some_and(|value| *value == true || *value == "true")
}

fn is_true_anywhere(value: &Value, key: &str) -> bool {
    let mut members = value.as_object().into_iter().flat_map(|object| object.values());
    is_true(value, key) || members.any(|member| is_true_anywhere(member, key))
}

/// Protobuf's JSON gives the variant of an enum by its name or by its number.
fn is_variant(value: &Value, name: &str, number: u64) -> bool {
    value.as_str().is_some_and(|given| given.eq_ignore_ascii_case(name)) || *value == number
}

/// Protobuf's JSON takes both alphabets, with or without padding.
fn base64(text: &str) -> Option<Vec<u8>> {
    let standard = text.replace('-', "+").replace('_', "/").replace(['=', '\r', '\n'], "");
    BASE64_STANDARD_NO_PAD.decode(standard).ok()
}

/// Colons may stand between the bytes, as `openssl x509 -fingerprint` prints them.
fn hex(text: &str) -> Option<Vec<u8>> {
    let digits = text.replace(':', "");
    let byte = |start| u8::from_str_radix(digits.get(start..start + 2)?, 16).ok();
    (0..digits.len()).step_by(2).map(byte).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn of(cluster: &Value) -> Security {
        let mut cluster = cluster.clone();
        crate::json::settle(&mut cluster, |_| true);
        super::of(&cluster)
    }

    fn trust_of(cluster: Value) -> Trust {
        match of(&cluster) {
            Security::Tls { tls, .. } => tls.trust,
            other => panic!("{other:?}"),
        }
    }

    fn cluster(common: Value) -> Value {
        let context = json!({"@type": "a.UpstreamTlsContext", "commonTlsContext": common});
        json!({"transportSocket": {"typedConfig": context}})
    }

    #[test]
    fn a_check_that_cannot_be_repeated_is_named_and_trusts_nobody() {
        let checks = |key: &str, value: Value| {
            cluster(json!({"validationContext": {"trustedCa": {"filename": "ca"}, key: value}}))
        };
        let mut by_authority = cluster(json!({}));
        by_authority["upstream_http_protocol_options"] = json!({"auto_san_validation": true});
        let other_name = json!([{"san_type": "OTHER_NAME", "matcher": {"exact": "a"}}]);
        let unbalanced = json!([{"safe_regex": {"regex": "a)|(.*"}}]);
        for (setting, cluster) in [
            ("transport_socket_matches", json!({"transport_socket_matches": [{}]})),
            ("type of transport_socket", json!({"transport_socket": {"typed_config": {}}})),
            ("combined_validation_context", cluster(json!({"combinedValidationContext": {}}))),
            ("trusted_ca", cluster(json!({"validation_context": {"trusted_ca": {}}}))),
            ("auto_san_validation", by_authority),
            ("next_years_check", checks("nextYearsCheck", json!(1))),
            ("san_type", checks("match_typed_subject_alt_names", other_name)),
            ("safe_regex", checks("match_subject_alt_names", unbalanced)),
            ("verify_certificate_hash", checks("verify_certificate_hash", json!(["éé"]))),
            ("verify_certificate_spki", checks("verify_certificate_spki", json!(["AAAA"]))),
        ] {
            assert_eq!(trust_of(cluster), Trust::Unsupported(setting.into()));
        }
    }

    #[test]
    fn an_inline_key_is_never_printed() {
        let inline = json!({"inline_string": "secret"});
        let pair = json!({"certificate_chain": inline, "private_key": inline});
        let printed = format!("{:?}", of(&cluster(json!({"tls_certificates": [pair]}))));
        assert!(printed.contains("key: the bootstrap }"), "{printed}");
    }
}
