use proptest::prelude::*;
use serde_json::json;

use super::render::Rendering;
use super::*;

fn adopt(document: Value) -> Result<(Bootstrap, Option<Token>), ParseError> {
    parse(document.to_string().as_bytes())
}

fn parse(bytes: &[u8]) -> Result<(Bootstrap, Option<Token>), ParseError> {
    let loaded = Bootstrap::parse(bytes)?;
    Ok((Arc::into_inner(loaded.bootstrap).unwrap(), loaded.token))
}

const SECRET: &str = "0c5e2f6a-bootstrap-secret";
const SERVICE: &str = "/dynamic_resources/ads_config/grpc_services";
const AGENT: &str = "/static_resources/clusters/0";

fn stock(token: &str) -> Value {
    let text = include_str!("../../../../tests/lab/bootstrap.json")
        .replace("@ADMIN_HOST@", "127.0.0.2")
        .replace("@ADMIN_PORT@", "19001")
        .replace("@SOCKET@", "/run/grpc.sock")
        .replace("@TOKEN@", token);
    serde_json::from_str(&text).unwrap()
}

/// A bootstrap that differs for each `edition`.
fn sample(proxy_id: &str, edition: u8) -> Bootstrap {
    let mut document = stock("");
    document["node"] = json!({"id": proxy_id, "cluster": edition.to_string()});
    adopt(document).unwrap().0
}

fn rendered(bootstrap: &Bootstrap, token: Option<&str>) -> Value {
    let token = token.and_then(Token::new);
    let relay_socket = "@relay".into();
    let rendering = Rendering { token, relay_socket, ..Rendering::default() };
    serde_json::from_str(&bootstrap.render(&rendering)).unwrap()
}

fn camel_case(key: &str) -> String {
    let mut words = key.split('_');
    let first = words.next().unwrap().to_owned();
    words.fold(first, |key, word| key + &word[..1].to_uppercase() + &word[1..])
}

fn camel_cased(value: Value) -> Value {
    match value {
        Value::Object(fields) => {
            fields.into_iter().map(|(key, value)| (camel_case(&key), camel_cased(value))).collect()
        }
        Value::Array(items) => items.into_iter().map(camel_cased).collect(),
        other => other,
    }
}

#[test]
fn every_spelling_gives_the_same_token_and_addresses() {
    let mut listed = stock(SECRET);
    let service = listed.pointer_mut(SERVICE).unwrap();
    *service = json!([service.take()]);
    for document in [stock(SECRET), camel_cased(listed.clone()), listed] {
        let saved = format!("\u{feff}{document:#}\n").replace('\n', "\r\n");
        let (bootstrap, token) = parse(saved.as_bytes()).unwrap();
        assert_eq!(token, Token::new(SECRET));
        assert_eq!(bootstrap.admin.as_ref().unwrap().to_string(), "127.0.0.2:19001");
        assert_eq!(bootstrap.consul, [Address::Unix("/run/grpc.sock".into())]);
        let text = rendered(&bootstrap, Some("next")).to_string();
        assert_eq!(text.matches(token::HEADER).count(), 1);
        assert!(!text.contains("next") && !text.contains(SECRET) && !text.contains("grpc.sock"));
    }
}

#[test]
fn only_a_change_other_than_the_token_makes_another_bootstrap() {
    let adopt = |document| self::adopt(document).unwrap().0;
    assert!(adopt(stock("a")) == adopt(stock("")));
    assert!(sample("a", 1) != sample("a", 2));
}

#[test]
fn what_is_not_understood_is_kept_and_a_repeated_token_is_renewed() {
    let custom = |token: &str| {
        let mut document = stock(token);
        document["stats_sinks"] =
            json!([{"auth": format!("Bearer {token}"), "myKey": 1, "via": "local_agent"}]);
        document["future"] = json!({"ownKey": u64::MAX, "text": "\"\u{1f600}\\"});
        document
    };
    let (bootstrap, _) = adopt(custom(SECRET)).unwrap();
    assert!(bootstrap == adopt(custom("another-long-enough-token")).unwrap().0);
    let (output, expected) = (rendered(&bootstrap, Some("n\"ew")), custom("n\\\"ew"));
    assert_eq!(output["stats_sinks"][0]["auth"], "Bearer n\"ew");
    assert_eq!(output["future"], expected["future"]);
    // The sink still reaches Consul, which the relay would not let it.
    assert_eq!(
        camel_cased(output["static_resources"]["clusters"][1].clone()),
        camel_cased(expected.pointer(AGENT).unwrap().clone())
    );
    assert_eq!(output["stats_sinks"][0]["myKey"], 1);
    assert_eq!(output.pointer(SERVICE).unwrap()["envoy_grpc"]["cluster_name"], "envoy_keeper");
}

#[test]
fn a_token_past_the_limit_is_not_taken_for_none() {
    assert!(adopt(stock(&"a".repeat(32 * 1024))).unwrap().1.is_some());
    assert_eq!(adopt(stock(&"a".repeat(32 * 1024 + 1))), Err(ParseError::LongToken));
}

#[test]
fn a_short_token_is_not_mistaken_for_a_name() {
    let (bootstrap, _) = adopt(stock("web")).unwrap();
    assert_eq!(rendered(&bootstrap, Some("next"))["node"]["cluster"], "web");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_bootstrap_cut_off_anywhere_is_waited_for(at in any::<prop::sample::Index>()) {
        let text = stock(SECRET).to_string();
        prop_assert_eq!(parse(&text.as_bytes()[..at.index(text.len())]), Err(ParseError::Incomplete));
    }

    #[test]
    fn a_wrong_value_anywhere_gives_a_bootstrap_or_a_fault_without_the_token(
        at in prop::sample::select(pointers(&stock(SECRET), "")),
        wrong in prop::sample::select(vec![json!(null), json!(1), json!("x"), json!([]), json!({}), json!([1])]),
    ) {
        let mut document = stock(SECRET);
        *document.pointer_mut(&at).unwrap() = wrong;
        match adopt(document) {
            Ok((bootstrap, _)) => prop_assert!(rendered(&bootstrap, None).to_string().contains("@relay")),
            Err(fault) => prop_assert!(!fault.to_string().contains(SECRET)),
        }
    }
}

#[test]
fn a_cluster_with_a_whole_store_of_cas_inline_is_read() {
    let mut document = stock(SECRET);
    let cas = "MIIBszCCAVmgAwIBAgIU\n".repeat(40_000);
    assert!(cas.len() > 431 * 1024);
    document["static_resources"]["clusters"][0]["transport_socket"] = json!({"typed_config": {
        "common_tls_context": {"validation_context": {"trusted_ca": {"inline_string": cas}}},
    }});
    assert!(adopt(document).unwrap().0.dependencies.unknown.is_empty());
}

fn pointers(value: &Value, at: &str) -> Vec<String> {
    let below: Vec<(String, &Value)> = match value {
        Value::Object(fields) => {
            fields.iter().map(|(key, part)| (format!("{at}/{key}"), part)).collect()
        }
        Value::Array(items) => {
            items.iter().enumerate().map(|(key, part)| (format!("{at}/{key}"), part)).collect()
        }
        _ => Vec::new(),
    };
    below.iter().flat_map(|(at, value)| pointers(value, at)).chain([at.to_owned()]).collect()
}
