//! The keeper trusts the agents that bare Envoy trusts, and shows the same client certificate.
//!
//! Each row of a table is started on bare Envoy, and then under the keeper with the same bootstrap.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use lab::bare::Bare;
use lab::gateway::Gateway;
use lab::process::run;
use lab::tls_server::TlsServer;
use lab::*;

use self::Outcome::{BothRefuse, BothServe, NeedsRemedy};
use crate::{BRISK, tls_socket};

/// Words of a library's debug text, or of a dump of bytes.
const JARGON: [&str; 8] = ["Error", "Other(", "Unknown", "Invalid", "X509_", "alert", "0x", "\\x"];

/// The folder that `certificates.sh` has filled.
static FILES: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("certificates");
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    let script = repository().join("tests/envoy/certificates.sh");
    run(Command::new("sh").arg(script).current_dir(&folder));
    folder
});

enum Outcome {
    BothServe,
    /// The keeper's message has these words.
    BothRefuse(&'static str),
    /// Envoy serves. The keeper says `words`, and serves with `flags` once `command` has run.
    NeedsRemedy {
        words: &'static str,
        command: &'static str,
        flags: &'static str,
    },
}

struct Case {
    name: String,
    agent: TlsServer,
    /// The bootstrap's `transport_socket`.
    socket: Value,
    /// Consul's variables in the job. With any, the keeper gets the bootstrap as Envoy does, by `-c`.
    variables: Vec<(&'static str, String)>,
    outcome: Outcome,
}

impl Case {
    /// An agent that presents `NAME.pem`, and a bootstrap with this `common_tls_context`.
    fn new(certificate: &str, context: Value, outcome: Outcome) -> Self {
        let agent = TlsServer { certificate: pem(certificate), ..TlsServer::default() };
        Self {
            name: certificate.into(),
            agent,
            socket: tls_socket(context),
            variables: Vec::new(),
            outcome,
        }
    }

    /// Sets a field of the bootstrap's `UpstreamTlsContext`.
    fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.socket["typed_config"][field] = value.into();
        self
    }

    fn agent(mut self, edit: impl FnOnce(&mut TlsServer)) -> Self {
        edit(&mut self.agent);
        self
    }

    /// The keeper's message, or `None` if it serves.
    fn under_keeper(&self, lab: &Lab, flags: &str) -> Option<String> {
        let mut launch = lab.keeper().args(BRISK).args(flags).env("LAB_CA", text("ca.pem"));
        if !self.variables.is_empty() {
            launch = launch.option("BOOTSTRAP", "").envoy_args("-c bootstrap.json");
        }
        for (name, value) in &self.variables {
            launch = launch.env(name, value);
        }
        let mut keeper = launch.spawn();
        await_some("the keeper serves or refuses", SOON, || {
            if serves(lab) {
                return Some(None);
            }
            if keeper.process.exited().is_some() {
                return Some(Some(keeper.log()));
            }
            let conditions = keeper.status()["conditions"].as_array()?.clone();
            let failure =
                conditions.iter().find(|found| found["reason"] == "consul_unreachable")?;
            let detail = failure["detail"].as_str().filter(|detail| detail.contains("TLS"))?;
            Some(Some(detail.to_owned()))
        })
    }

    fn serves_on_bare_envoy(lab: &Lab, agent: &Gateway) -> bool {
        let mut envoy = Bare::spawn(lab, |mut command| {
            command.env("LAB_CA", text("ca.pem"));
            command
        });
        await_some("bare Envoy serves or refuses", SOON, || {
            let has_refused = envoy.process.exited().is_some() || !agent.lifetimes().is_empty();
            if serves(lab) { Some(true) } else { has_refused.then_some(false) }
        })
    }

    fn run(&self) {
        let lab = Lab::new();
        let agent = Gateway::tcp(&lab.xds, lab.at(8600), self.agent.mode());
        lab.write_bootstrap(FIRST, |bootstrap| {
            *agent_address(bootstrap) = socket_address(lab.at(8600));
            let cluster = &mut bootstrap["static_resources"]["clusters"][0];
            cluster["transport_socket"] = self.socket.clone();
            // A handshake that times out on a busy machine would pass for a refusal.
            cluster["connect_timeout"] = "30s".into();
        });
        let envoy_serves = Self::serves_on_bare_envoy(&lab, &agent);
        let streams = lab.xds.streams().len();
        let refusal = self.under_keeper(&lab, "");
        let words = match (&self.outcome, envoy_serves, &refusal) {
            (BothServe, true, None) => return,
            (BothRefuse(words), false, Some(_)) | (NeedsRemedy { words, .. }, true, Some(_)) => {
                words
            }
            _ => panic!("bare Envoy serves: {envoy_serves}; the keeper's refusal: {refusal:?}"),
        };
        let message = refusal.unwrap();
        assert_eq!(lab.xds.streams().len(), streams, "the token went to a refused agent");
        assert!(message.contains(words), "{message}");
        let own_words = message.replace(FILES.to_str().unwrap(), "").replace(&lab.arg(""), "");
        assert!(!JARGON.iter().any(|word| own_words.contains(word)), "{message}");
        if let NeedsRemedy { command, flags, .. } = self.outcome {
            let mut shell = Command::new("sh");
            run(shell.args(["-ec", command]).env("FILES", &*FILES).current_dir(lab.path("")));
            let flags = flags.replace("$FILES", FILES.to_str().unwrap());
            assert_eq!(self.under_keeper(&lab, &flags), None, "after the remedy");
        }
    }
}

/// Runs every case, and then names all that failed.
fn compare(cases: impl IntoIterator<Item = Case>) {
    let mut failed = Vec::new();
    for (row, case) in cases.into_iter().enumerate() {
        let name = format!("row {row}, {}", case.name);
        let thread = std::thread::Builder::new().name(name.clone()).spawn(move || case.run());
        failed.extend(thread.unwrap().join().is_err().then_some(name));
    }
    assert!(failed.is_empty(), "{failed:?}");
}

fn serves(lab: &Lab) -> bool {
    traffic::edition(lab.layout.inbound).is_some()
}

fn pem(name: &str) -> PathBuf {
    FILES.join(format!("{name}.pem"))
}

fn text(name: &str) -> String {
    fs::read_to_string(FILES.join(name)).unwrap()
}

fn file(name: &str) -> Value {
    json!({"filename": FILES.join(name)})
}

fn inline(name: &str) -> Value {
    json!({"inline_string": text(name)})
}

fn inline_bytes(name: &str) -> Value {
    json!({"inline_bytes": run(Command::new("base64").arg("-w0").arg(FILES.join(name)))})
}

/// A `common_tls_context` that trusts `ca`, and has the further `checks`.
fn checking(ca: Value, mut checks: Value) -> Value {
    checks["trusted_ca"] = ca;
    json!({"validation_context": checks})
}

/// A `common_tls_context` as Consul writes it.
fn trusting(ca: &str) -> Value {
    checking(inline(&format!("{ca}.pem")), json!({}))
}

const NOT_SIGNED: Outcome = BothRefuse("is not signed by a CA in");

#[test]
fn an_agents_certificate_is_trusted_where_envoy_trusts_it() {
    let rows = [
        ("agent", "ca", BothServe),
        ("agent", "other-ca", NOT_SIGNED),
        ("self-signed", "self-signed", BothServe),
        ("self-signed", "ca", NOT_SIGNED),
        ("ca-true", "ca", BothServe),
        ("agent", "agent", BothServe),
        ("v1", "agent", NOT_SIGNED),
        ("v1", "ca", BothServe),
        ("under-v1-ca", "v1-ca", BothServe),
        ("under-same-name-ca", "ca", BothRefuse("signature failure")),
        ("with-middle", "ca", BothServe),
        ("disordered", "ca", BothServe),
        ("below", "middle", BothServe),
        ("below", "ca", NOT_SIGNED),
        ("too-long", "ca", BothRefuse("path length")),
        ("through-leaf", "ca", BothRefuse("invalid CA")),
        ("inside", "constrained", BothServe),
        ("outside-dns", "constrained", BothRefuse("permitted subtree")),
        ("outside-directory", "constrained", BothRefuse("permitted subtree")),
        ("policies", "ca", BothServe),
        ("unknown-critical", "ca", BothRefuse("critical extension")),
        ("client-only", "ca", BothRefuse("purpose")),
        ("no-signing", "ca", BothRefuse("digitalSignature")),
        ("expired", "ca", BothRefuse("has expired")),
        ("under-expired-ca", "expired-ca", BothRefuse("has expired")),
        ("future", "ca", BothRefuse("not valid yet")),
        ("sha1", "rsa-ca", BothServe),
        ("md5", "rsa-ca", BothRefuse("signature failure")),
        ("pss", "rsa-ca", BothServe),
        ("rsa-1024", "ca", BothServe),
        ("under-rsa-1024-ca", "rsa-1024-ca", BothServe),
        ("stolen", "ca", BothRefuse("does not match the key")),
    ];
    let rows_on_tls_1_2 = [
        ("v1", "ca", BothServe),
        ("rsa", "ca", BothServe),
        ("stolen", "ca", BothRefuse("does not match the key")),
    ];
    let case = |(certificate, ca, outcome)| Case::new(certificate, trusting(ca), outcome);
    let on_tls_1_2 = |row| case(row).agent(|agent| agent.has_only_tls_1_2 = true);
    compare(rows.map(case).into_iter().chain(rows_on_tls_1_2.map(on_tls_1_2)));
}

#[test]
fn a_ca_is_read_in_each_form_that_envoy_reads() {
    let rows = [
        (file("bundle.pem"), BothServe),
        (inline_bytes("ca-windows.pem"), BothServe),
        (json!({"environment_variable": "LAB_CA"}), BothServe),
        (file("ca-with-text.pem"), BothServe),
        (file("ca-with-key.pem"), BothServe),
        (inline("ca-unfinished-line.pem"), BothServe),
        (file("ca-trusted.pem"), BothServe),
        (file("ca-rejected.pem"), BothRefuse("rejected")),
        (file("ca.der"), BothRefuse("holds no CA certificate")),
        (json!({"inline_string": ""}), BothRefuse("an empty trusted_ca")),
    ];
    compare(rows.map(|(ca, outcome)| Case::new("agent", checking(ca, json!({})), outcome)));
}

#[test]
fn names_are_matched_as_envoy_matches_them() {
    const OTHER_NAME: Outcome = BothRefuse("the bootstrap asks for another");
    let regex = |regex| json!({"safe_regex": {"regex": regex}});
    let rows = [
        ("agent", "DNS", json!({"exact": "agent.dc1.consul"}), BothServe),
        ("agent", "DNS", json!({"exact": "server.dc1.consul"}), OTHER_NAME),
        ("agent", "URI", json!({"exact": "agent.dc1.consul"}), OTHER_NAME),
        ("agent.dc1.consul", "DNS", json!({"exact": "agent.dc1.consul"}), OTHER_NAME),
        ("wildcard", "DNS", json!({"exact": "agent.dc1.consul"}), BothServe),
        ("wildcard", "DNS", json!({"exact": "an.agent.dc1.consul"}), OTHER_NAME),
        ("agent", "IP_ADDRESS", json!({"exact": "10.0.0.1"}), BothServe),
        ("agent", "URI", json!({"prefix": "spiffe://lab.consul/"}), BothServe),
        ("agent", "EMAIL", json!({"suffix": "@LAB.consul", "ignore_case": true}), BothServe),
        ("agent", "DNS", json!({"contains": "DC1"}), OTHER_NAME),
        ("agent", "DNS", regex(r"\w+\.dc\d\.consul"), BothServe),
        ("agent", "DNS", regex("agent|consul"), OTHER_NAME),
    ];
    let typed = rows.map(|(certificate, san_type, matcher, outcome)| {
        let matchers = json!([{"san_type": san_type, "matcher": matcher}]);
        let checks = json!({"match_typed_subject_alt_names": matchers});
        Case::new(certificate, checking(file("ca.pem"), checks), outcome)
    });
    let untyped = |name, outcome| {
        let checks = json!({"matchSubjectAltNames": [{"exact": name}]});
        Case::new("agent", checking(file("ca.pem"), checks), outcome)
    };
    let with_sni = |sni, outcome| Case::new("agent", trusting("ca"), outcome).with("sni", sni);
    let others = [
        untyped("spiffe://lab.consul/agent", BothServe),
        untyped("server.dc1.consul", OTHER_NAME),
        with_sni("front.example", BothServe).agent(|agent| agent.sni = Some("front.example")),
        with_sni("agent.dc1.consul", BothServe).with("auto_sni_san_validation", true),
        with_sni("front.example", OTHER_NAME).with("auto_sni_san_validation", true),
    ];
    compare(typed.into_iter().chain(others));
}

#[test]
fn the_other_checks_of_a_bootstrap_are_repeated() {
    const NOT_PINNED: Outcome = BothRefuse("is not pinned");
    let (hash, spki) = (text("agent.hash"), text("v1.spki"));
    let by_hash = json!({"verify_certificate_hash": [hash.trim()]});
    let by_spki = json!({"verify_certificate_spki": [spki.trim()]});
    let without_ca = |checks: &Value| json!({"validation_context": checks});
    let with_ca = |checks: Value| checking(file("ca.pem"), checks);
    let leaf_crl = json!({"crl": file("middle.crl"), "only_verify_leaf_cert_crl": true});
    let any_name = json!({"match_subject_alt_names": [{"suffix": "consul"}]});
    let mut modern = trusting("ca");
    modern["tls_params"] = json!({"tls_minimum_protocol_version": "TLSv1_3", "tls_maximum_protocol_version": "TLSv1_3"});
    let sds = json!({"default_validation_context": {"trusted_ca": file("ca.pem")}, "validation_context_sds_secret_config": {"name": "absent"}});
    let rows = [
        ("expired", json!({}), BothServe),
        ("agent", without_ca(&by_hash), BothServe),
        ("v1", without_ca(&by_hash), NOT_PINNED),
        ("v1", without_ca(&by_spki), BothServe),
        ("agent", with_ca(by_spki), NOT_PINNED),
        ("agent", checking(file("other-ca.pem"), by_hash), NOT_SIGNED),
        ("expired", with_ca(json!({"allow_expired_certificate": true})), BothServe),
        (
            "self-signed",
            with_ca(json!({"trust_chain_verification": "ACCEPT_UNTRUSTED"})),
            BothServe,
        ),
        ("with-middle", with_ca(json!({"max_verify_depth": 1})), BothServe),
        ("agent", with_ca(json!({"crl": file("ca.crl")})), BothServe),
        ("revoked", with_ca(json!({"crl": file("ca.crl")})), BothRefuse("is revoked")),
        ("revoked", trusting("ca-with-crl"), BothRefuse("is revoked")),
        ("with-middle", with_ca(json!({"crl": file("middle.crl")})), BothRefuse("current CRL")),
        ("with-middle", with_ca(leaf_crl), BothServe),
        ("agent", without_ca(&any_name), BothRefuse("without trusted_ca")),
        ("agent", json!({"combined_validation_context": sds}), BothRefuse("cannot repeat")),
    ];
    let too_old = Case::new("agent", modern, BothRefuse("allow TLS 1.3"));
    let cases =
        rows.map(|(certificate, context, outcome)| Case::new(certificate, context, outcome));
    compare(cases.into_iter().chain([too_old.agent(|agent| agent.has_only_tls_1_2 = true)]));
}

#[test]
fn a_check_that_the_keeper_cannot_repeat_needs_the_flags_that_it_names() {
    let remedy = NeedsRemedy {
        words: "cannot repeat (custom_validator_config); give --grpc-ca-file and --tls-server-name",
        command: "",
        flags: "--grpc-ca-file $FILES/ca.pem --tls-server-name agent.dc1.consul",
    };
    let validator = json!({"name": "envoy.tls.cert_validator.spiffe", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.SPIFFECertValidatorConfig",
        "trust_domains": [{"name": "lab.consul", "trust_bundle": file("ca.pem")}],
    }});
    let context = json!({"validation_context": {"custom_validator_config": validator}});
    compare([Case::new("spiffe", context, remedy)]);
}

#[test]
fn the_bootstraps_client_certificate_is_shown() {
    let pair = |chain: Value, key: Value| json!({"certificate_chain": chain, "private_key": key});
    let files = |chain: &str, key: &str| pair(file(chain), file(key));
    let password = json!({"inline_string": "word"});
    let mut locked = files("agent.pem", "agent-locked.key");
    locked["password"] = password.clone();
    let without_password = files("agent.pem", "agent-locked.key");
    let unlock = NeedsRemedy {
        words: "run `openssl pkey -in FILE -out client.key`",
        command: "openssl pkey -in $FILES/agent-locked.key -out client.key -passin pass:word",
        flags: "--client-key client.key --client-cert $FILES/agent.pem",
    };
    let unpack = NeedsRemedy {
        words: "run `openssl pkcs12 -in FILE -nodes -out client.pem`",
        command: "openssl pkcs12 -in $FILES/agent.p12 -nodes -out client.pem -passin pass:word",
        flags: "--client-cert client.pem --client-key client.pem",
    };
    let rows = [
        ("agent", files("agent.pem", "agent.key"), BothServe),
        ("agent", pair(inline("agent.pem"), inline("agent-pkcs8.key")), BothServe),
        ("agent", files("agent.pem", "agent-with-parameters.key"), BothServe),
        ("agent", files("agent.pem", "agent-no-public.key"), BothServe),
        ("agent", files("agent-both.pem", "agent-both.pem"), BothServe),
        ("v1", pair(inline_bytes("v1.pem"), inline_bytes("v1.key")), BothServe),
        ("rsa", files("rsa.pem", "rsa.key"), BothServe),
        ("rsa", files("rsa.pem", "rsa-pkcs1.key"), BothServe),
        ("with-middle", files("with-middle.pem", "below.key"), BothServe),
        ("agent", json!([]), BothRefuse("give --client-cert and --client-key")),
        ("agent", files("v1.pem", "v1.key"), BothRefuse("want another client certificate")),
        ("agent", files("agent.pem", "v1.key"), BothRefuse("does not belong to the certificate")),
        ("rsa-1024", files("rsa-1024.pem", "rsa-1024.key"), BothRefuse("is too short")),
        ("agent", without_password, BothRefuse("has a password")),
        ("agent", locked, unlock),
        ("agent", json!({"pkcs12": file("agent.p12"), "password": password}), unpack),
    ];
    compare(rows.map(|(expected, certificate, outcome)| {
        let mut context = trusting("ca");
        context["tls_certificates"] = certificate;
        Case::new("agent", context, outcome).agent(|agent| agent.client = Some(pem(expected)))
    }));
}

#[test]
fn consuls_variables_only_fill_in_what_a_swapped_jobs_bootstrap_leaves_open() {
    let path = |name: &str| FILES.join(name).display().to_string();
    let ca = |name: &str| vec![("CONSUL_GRPC_CACERT", path(name))];
    let client = |name: &str| {
        let (certificate, key) = (path(&format!("{name}.pem")), path(&format!("{name}.key")));
        vec![("CONSUL_CLIENT_CERT", certificate), ("CONSUL_CLIENT_KEY", key)]
    };
    let no_key =
        vec![("CONSUL_CLIENT_CERT", path("v1.pem")), ("CONSUL_CLIENT_KEY", path("ca.der"))];
    let names = json!({"match_subject_alt_names": [{"exact": "server.dc1.consul"}]});
    let mut showing = trusting("ca");
    showing["tls_certificates"] =
        json!({"certificate_chain": file("agent.pem"), "private_key": file("agent.key")});
    let agents_name = ("CONSUL_TLS_SERVER_NAME", "agent.dc1.consul".to_owned());
    let named_ca = [ca("ca.pem"), vec![agents_name]].concat();
    let rows = [
        (trusting("ca"), ca("ca.pem"), BothServe),
        (trusting("ca"), ca("other-ca.pem"), BothServe),
        (trusting("ca"), ca("ca.der"), BothServe),
        (trusting("ca"), vec![("CONSUL_TLS_SERVER_NAME", "localhost".into())], BothServe),
        (trusting("ca"), client("absent"), BothServe),
        (trusting("ca"), no_key, BothServe),
        (trusting("other-ca"), named_ca.clone(), NOT_SIGNED),
        (checking(file("ca.pem"), names), named_ca, BothRefuse("the bootstrap asks for another")),
    ];
    let case =
        |(context, variables, outcome)| Case { variables, ..Case::new("agent", context, outcome) };
    let asks =
        case((showing, client("v1"), BothServe)).agent(|agent| agent.client = Some(pem("agent")));
    compare(rows.map(case).into_iter().chain([asks]));
}

/// Envoy needs `tls_params` for these keys. The keeper offers them all by itself.
#[test]
fn an_agent_may_have_a_p384_or_an_ed25519_key() {
    compare(["p384", "ed25519"].map(|certificate| {
        let mut context = trusting("ca");
        context["tls_params"] = json!({
            "tls_maximum_protocol_version": "TLSv1_3",
            "signature_algorithms": ["ecdsa_secp384r1_sha384", "ed25519"],
        });
        Case::new(certificate, context, BothServe)
    }));
}

#[test]
fn https_sends_the_tls_server_name_as_sni_and_takes_a_v1_client() {
    let lab = Lab::new();
    let consul = canned::Server::start(lab.at(8500), |_| None);
    let (certificate, client) = (pem("agent"), Some(pem("v1")));
    let agent =
        TlsServer { certificate, client, sni: Some("agent.dc1.consul"), ..Default::default() };
    let _https = Gateway::tcp_to(&lab.xds, lab.at(8501), lab.at(8500), agent.mode());
    let _keeper = (lab.keeper().env("CONSUL_HTTP_ADDR", format!("https://{}", lab.at(8501))))
        .env("CONSUL_CACERT", pem("ca").display())
        .env("CONSUL_CLIENT_CERT", pem("v1").display())
        .env("CONSUL_CLIENT_KEY", FILES.join("v1.key").display())
        .args("--tls-server-name agent.dc1.consul")
        .start();
    let head = await_some("a request arrives", SOON, || consul.heads().pop());
    assert!(head.contains(&format!("host: {}", lab.at(8501))), "{head}");
}
