//! What the settings of Nomad and Consul say of their tokens.

use std::path::Path;

use super::fixtures::*;
use crate::agents::{ConfigText, Nomad};
use crate::origin::Origin;

#[test]
fn a_token_is_a_value_only_if_it_stands_whole() {
    let cases = [
        ("secret-old", true),
        ("-consul-token\nsecret-old\n-client", true),
        ("CONSUL_HTTP_TOKEN=secret-old", true),
        (r#"-hcl={"token":"secret-old"}"#, true),
        ("secret-older", false),
        ("top-secret-old", false),
    ];
    for (text, is_value) in cases {
        let mut agent = agent(1, "empty.hcl", "");
        agent.sources.push(ConfigText::plain("its arguments", text));
        assert_eq!(agent.has_value(&token("old")), is_value, "{text}");
    }
}

#[test]
fn consul_has_an_agent_token_in_each_way_that_it_can_be_configured() {
    let cases = [
        (r#"acl { tokens { agent = "a" } }"#, true),
        (r#"acl_agent_token = "a""#, true),
        ("auto_config { enabled = true }", true),
        (r#"acl { tokens { agent = "" } }"#, false),
        (r#"acl { tokens { default = "a" } }"#, false),
    ];
    for (text, has_one) in cases {
        assert_eq!(agent(2, "consul.hcl", text).has_agent_token(), has_one, "{text}");
    }
}

#[test]
fn the_tokens_of_configured_services_and_checks_are_found_with_their_file() {
    let texts = [
        r#"service { token = "secret-old" }"#,
        r#"services = [{ checks = [{ token = "secret-old" }] }]"#,
        r#"service { connect { sidecar_service { token = "secret-old" } } }"#,
        r#"check { token = "secret-old" }"#,
    ];
    for text in texts {
        let agent = agent(2, "web.hcl", text);
        assert_eq!(agent.registration_tokens(), [("web.hcl", token("old"))], "{text}");
    }
}

#[test]
fn nomad_has_no_token_only_if_all_its_sources_were_read() {
    assert!(!nomad("new").has_no_token());
    let mut nomad = nomad(NONE);
    nomad.set_default(Some(&token("new")));
    assert!(nomad.has_no_token() && nomad.runs_on(&token("new")));
    nomad.agent.unreadable.push("a file".into());
    assert!(!nomad.has_no_token());
}

#[test]
fn of_several_tokens_none_is_taken_for_this_consul() {
    let mut client = nomad("new");
    assert_eq!(client.token(), Some(&token("new")));
    client.tokens.extend(nomad("next").tokens);
    assert_eq!(client.token(), None);
    assert!(client.runs_on(&token("next")));
}

#[test]
fn a_token_in_the_configuration_wins_over_the_environment() {
    let mut client = Nomad { environment_token: Some(token("next")), ..nomad("new") };
    assert_eq!(client.overrides(&token("next")), Some("nomad.hcl"));
    assert_eq!(client.overrides(&token("old")), None);
    client.environment_token = Some(token("new"));
    client.tokens[0].origin = Origin::Variable;
    assert_eq!(client.overrides(&token("new")), None);
}

#[test]
fn the_client_keeps_its_state_below_the_data_folder() {
    assert_eq!(Nomad::state_in(Path::new("/data")), Path::new("/data/client/state.db"));
}
