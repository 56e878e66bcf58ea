//! Finds the token in a file: bare, in an env file, in HCL or JSON, or in a tool's printed output.

use keeper_core::source::TokenFileError;
use keeper_core::text;
use keeper_core::token::Token;

use crate::hcl::{Block, SyntaxError};

pub const MAX_FILE: u64 = 1024 * 1024;

/// Names under which text holds the token, best first, in any letter case.
const NAMES: [&str; 4] = ["CONSUL_HTTP_TOKEN", "CONSUL_TOKEN", "SecretID", "token"];
/// What shells and unit files put before an assignment.
const PREFIXES: [&str; 6] = ["export ", "declare -x ", "readonly ", "set ", "Environment=", "- "];
/// How Vault's own tokens begin.
const VAULTS: [&str; 3] = ["hvs.", "hvb.", "hvr."];

/// The tokens in a file, best first. There is at least one.
pub fn parse(bytes: &[u8]) -> Result<Vec<Token>, TokenFileError> {
    let text = text::decode(bytes)
        .replace(['\u{feff}', '\u{200b}'], "")
        .replace(['\t', '\u{a0}'], " ")
        .replace(['“', '”'], "\"")
        .replace(['‘', '’'], "'");
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let lines: Vec<&str> =
        text.lines().map(str::trim).filter(|line| !line.is_empty() && !is_comment(line)).collect();
    let first = lines.first().ok_or(TokenFileError::Empty)?;
    if first.starts_with("{{") {
        return Err(TokenFileError::Unrendered);
    }
    let is_json = first.starts_with('{');
    match Block::parse(&text) {
        Ok(settings) if is_json || settings.has_blocks() => from_settings(&settings),
        Err(SyntaxError::PastLimit) => Err(TokenFileError::PastLimit),
        // A `token` line of a file with blocks may be any program's.
        Err(error) if is_json || lines.iter().any(|line| opens_block(line)) => {
            let variable = named(&lines, &NAMES[..3]).filter(|_| !is_json);
            Ok(vec![variable.ok_or(error)??])
        }
        _ => from_lines(&lines).map(|token| vec![token]),
    }
}

impl From<SyntaxError> for TokenFileError {
    fn from(error: SyntaxError) -> Self {
        match error {
            SyntaxError::CutOff => Self::CutOff,
            SyntaxError::PastLimit => Self::PastLimit,
            SyntaxError::AtLine(line) => Self::BadJson(line),
        }
    }
}

fn is_comment(text: &str) -> bool {
    text.starts_with(['#', ';']) || text.starts_with("// ")
}

/// Braces that close on their own line, as in a description or a template, hold no other line.
fn opens_block(line: &str) -> bool {
    line.matches('{').count() > line.matches('}').count()
}

/// Looks only in the blocks that hold a token for Consul: those of Vault's answers, of Consul's and
/// Nomad's configuration, and of a service definition.
fn from_settings(settings: &Block) -> Result<Vec<Token>, TokenFileError> {
    let services = [settings.blocks("service"), settings.blocks("services")].concat();
    let mut of_services = services.iter().filter_map(|service| service.get("token"));
    let is_ambiguous = of_services.next().is_some_and(|one| of_services.any(|other| other != one));
    let nests = ["data", "data.data", "acl.tokens"].map(|path| settings.blocks(path));
    let mut error = TokenFileError::Unnamed;
    for blocks in [vec![settings]].into_iter().chain(nests).chain([settings.default_consul()]) {
        let field = |name: &&str| blocks.iter().rev().find_map(|block| block.values(name).pop());
        let mut tokens = Vec::new();
        let named = NAMES.iter().find_map(field);
        for value in named.into_iter().chain(["default", "agent"].iter().filter_map(field)) {
            match checked(value.trim()) {
                Ok(token) => tokens.push(token),
                Err(cause) => error = cause,
            }
        }
        if !tokens.is_empty() {
            return Ok(tokens);
        }
    }
    let paths = ["token", "connect.sidecar_service.token"].into_iter();
    let mut values = paths.flat_map(|path| services.iter().filter_map(move |one| one.get(path)));
    match values.next() {
        Some(_) if is_ambiguous => Err(TokenFileError::Ambiguous),
        Some(value) => Ok(vec![checked(value.trim())?]),
        None => Err(error),
    }
}

fn from_lines(lines: &[&str]) -> Result<Token, TokenFileError> {
    named(lines, &NAMES).unwrap_or_else(|| match lines {
        _ if lines.iter().any(|line| assignment(line).is_some()) => Err(TokenFileError::Unnamed),
        [first, rest @ ..] if rest.iter().all(|line| line == first) => checked(unquote(first)?),
        _ => Err(TokenFileError::Ambiguous),
    })
}

/// The last value of the first of `names` that the lines assign.
fn named(lines: &[&str], names: &[&str]) -> Option<Result<Token, TokenFileError>> {
    names.iter().find_map(|name| {
        let values = values(lines, name);
        let last = values.last()?;
        if *name == "token" && values.iter().any(|other| other != last) {
            return Some(Err(TokenFileError::Ambiguous));
        }
        Some(unquote(last).and_then(checked))
    })
}

/// The values of `name`. In YAML, TOML or INI, a `token` in another section than Consul's is
/// another program's.
fn values<'a>(lines: &[&'a str], name: &str) -> Vec<&'a str> {
    let mut values = Vec::new();
    let mut is_foreign = false;
    for line in lines {
        let statement = line.split(" #").next().unwrap_or_default().trim_end();
        let section = statement.strip_prefix('[').or(statement.strip_suffix(':'));
        if let Some(section) = section.map(|section| section.trim_matches(['[', ']', '"'])) {
            is_foreign = !["consul", "data"].iter().any(|own| section.to_lowercase().contains(own));
        } else if let Some((key, value)) = assignment(line)
            && key.eq_ignore_ascii_case(name)
            && !(is_foreign && name == "token")
        {
            values.push(value);
        }
    }
    values
}

/// Splits `NAME=value`, `Name: value` or a table's `name   value`.
fn assignment(mut line: &str) -> Option<(&str, &str)> {
    for prefix in PREFIXES {
        line = line.strip_prefix(prefix).map_or(line, str::trim_start);
    }
    // Unit files and cmd.exe quote the name along with the value.
    let line = unquote(line).ok().filter(|_| line.starts_with('"')).unwrap_or(line);
    let (name, rest) = line.split_at(line.find(|c: char| !c.is_ascii_alphanumeric() && c != '_')?);
    let known = NAMES.iter().any(|known| name.eq_ignore_ascii_case(known));
    let value = match rest.trim_start().split_at_checked(1)? {
        // A bare token can end in base64 padding; variables are told from it by their capitals.
        ("=", "" | "=") if !known && name.contains(|c: char| c.is_ascii_lowercase()) => None,
        ("=", value) => Some(value),
        (":", value) if known || value.starts_with(' ') => Some(value),
        _ => Some(rest).filter(|rest| known && rest.starts_with(' ')),
    };
    Some((name, value?.trim_start())).filter(|_| !name.is_empty())
}

/// Takes off the quotes, a trailing comment and a statement's semicolon.
fn unquote(value: &str) -> Result<&str, TokenFileError> {
    if let Some(quote @ ('"' | '\'')) = value.chars().next() {
        let (inside, _) = value[1..].split_once(quote).ok_or(TokenFileError::CutOff)?;
        return Ok(inside.trim());
    }
    let word = match value.split_once(' ') {
        _ if value.starts_with("# ") => "",
        Some((word, rest)) if is_comment(rest.trim_start()) => word,
        _ => value,
    };
    Ok(word.trim_end_matches(';'))
}

fn checked(value: &str) -> Result<Token, TokenFileError> {
    match value {
        "" => Err(TokenFileError::Unset),
        "null" => Err(TokenFileError::Unrendered),
        _ if value.starts_with(['<', '$']) || value.contains("{{") => {
            Err(TokenFileError::Unrendered)
        }
        _ if VAULTS.iter().any(|start| value.starts_with(start)) => Err(TokenFileError::Vaults),
        _ => Token::new(value).ok_or(TokenFileError::Malformed),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SECRET: &str = "6a0d4e1b-93c7-4f52-b8e6-17d9c0a5f324";
    /// `@` stands for the token.
    const FORMS: &[&str] = &[
        "@",
        "@\n\n",
        "  \"@\"\n",
        "“@”",
        "# for web\n@  # renewed monthly\n",
        "@\n@\n",
        "# rendered\nNOMAD_TOKEN=other\n#CONSUL_HTTP_TOKEN=old\nCONSUL_HTTP_TOKEN=@\nA=b c\n",
        "export CONSUL_HTTP_TOKEN=\"old\"\nexport\tCONSUL_HTTP_TOKEN='@';\n",
        "CONSUL_HTTP_TOKEN = @ # note\nCONSUL_TOKEN=other\n",
        "CONSUL_TOKEN=@",
        "declare -x CONSUL_HTTP_TOKEN=\"@\"",
        "NOMAD_META={\"a\":1}\nCONSUL_HTTP_TOKEN=@\n",
        "[Service]\nEnvironment=\"CONSUL_HTTP_TOKEN=@\"\n",
        "CONSUL_HTTP_TOKEN: @\n",
        "consul {\n  token = \"@\"\n}\n",
        "AccessorID:   other\nSecretID:     @\nDescription:  web sidecar\n",
        "Key          Value\n---          -----\naccessor     other\ntoken        @\n",
        "{\n  \"AccessorID\": \"other\",\n  \"SecretID\": \"@\"\n}\n",
        "{\"default\":\"@\"}",
        "{\"default\":\"\",\"agent\":\"@\"}",
        "{\"lease_duration\":60,\"data\":{\"accessor\":\"other\",\"token\":\"@\"}}",
        "{\"data\":{\"data\":{\"token\":\"@\"}}}",
        "{\"acl\":{\"tokens\":{\"default\":\"@\"}}}",
        "// rendered\n{\"CONSUL_HTTP_TOKEN\":\"@\"}",
        "@\0",
        "consul { token = \"@\" }",
        "consul {\n  token = \"@\"\n}\n\nvault {\n  enabled = false\n  token   = \"\"\n}\n",
        "consul { token = \"@\" }\nconsul {\n  name = \"far\"\n  token = \"other\"\n}\n",
        "connect {\n ca_config {\n token = \"other\"\n }\n}\nacl {\n tokens {\n default = \"@\"\n }\n}",
        "{\"service\": {\"name\": \"web\", \"token\": \"@\"}}",
        "services = [{ name = \"web\", connect { sidecar_service { token = \"@\" } } }]",
        "vault:\n  token: other\nconsul:\n  token: @\n",
        "token = \"@\"\n",
        "{\n\"SecretID\":\"@\",\n}",
        "SecretID:     @\nDescription:  token created via login: {\"client\":\"x\"}\n",
        "SecretID:     @\nDescription:  web {prod\n",
        "labels: {a: b}\nmore: {}\ntoken: @\n",
        "Key      Value\nmeta     {a}\ntoken    @\n",
    ];

    fn secrets(bytes: &[u8]) -> Result<Vec<String>, TokenFileError> {
        Ok(parse(bytes)?.iter().map(|token| token.expose().to_owned()).collect())
    }

    fn savings(text: &str) -> Vec<Vec<u8>> {
        let marked = format!("\u{feff}{text}");
        vec![
            text.into(),
            text.replace('\n', "\r\n").into(),
            text.replace('\n', "\r").into(),
            text.replace('\n', " \t\n\n").replace(' ', "\u{a0}").into(),
            [b"# caf\xe9\n", text.as_bytes()].concat(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            marked.into(),
        ]
    }

    #[test]
    fn files_without_a_token_name_the_cause() {
        for (text, cause) in [
            ("", TokenFileError::Empty),
            (" \r\n# nothing\n", TokenFileError::Empty),
            ("CONSUL_HTTP_TOKEN=\n", TokenFileError::Unset),
            ("CONSUL_HTTP_TOKEN= # later\n", TokenFileError::Unset),
            ("CONSUL_HTTP_TOKEN=a\nCONSUL_HTTP_TOKEN=''\n", TokenFileError::Unset),
            ("<no value>\n", TokenFileError::Unrendered),
            ("{{ with secret \"consul/creds/web\" }}", TokenFileError::Unrendered),
            ("CONSUL_HTTP_TOKEN=${TOKEN}", TokenFileError::Unrendered),
            ("null\n", TokenFileError::Unrendered),
            ("NOMAD_TOKEN=other\n", TokenFileError::Unnamed),
            ("NOMAD_TOKEN=\n", TokenFileError::Unnamed),
            ("AccessorID: other\n", TokenFileError::Unnamed),
            ("{\"replication\":\"other\"}", TokenFileError::Unnamed),
            ("{\"SecretID\": \"6a0d", TokenFileError::CutOff),
            ("CONSUL_HTTP_TOKEN=\"6a0d", TokenFileError::CutOff),
            ("{\"SecretID\": 6a0d}", TokenFileError::BadJson(1)),
            ("one\ntwo\n", TokenFileError::Ambiguous),
            ("token = \"a\"\ntoken = \"b\"\n", TokenFileError::Ambiguous),
            ("services { token = \"a\" }\nservices { token = \"b\" }", TokenFileError::Ambiguous),
            ("Permission denied\n", TokenFileError::Malformed),
        ] {
            assert_eq!(secrets(text.as_bytes()), Err(cause), "{text:?}");
        }
    }

    #[test]
    fn another_programs_token_is_never_given() {
        for text in [
            "vault {\n  token = \"other\"\n}\n",
            "vault {\n  token = \"other\"\n",
            "vault\n{\n  token = other\n}\n",
            "connect {\n  ca_config {\n    token = \"other\"\n  }\n}\n",
            "consul {\n  name = \"far\"\n  token = \"other\"\n}\n",
            "consul {\n  /*\n  token = \"other\"\n  */\n}\n",
            "{\"vault\": {\"token\": \"other\"}}",
            "vault: # the server\n  token: other\n",
            "[vault]\ntoken = \"other\"\n",
            "Key      Value\ntoken    hvs.other\n",
        ] {
            for bytes in savings(text) {
                assert!(parse(&bytes).is_err(), "{text:?}");
            }
        }
    }

    #[test]
    fn an_agents_file_offers_default_and_then_agent() {
        assert_eq!(secrets(br#"{"agent":"b","default":"a"}"#).unwrap(), ["a", "b"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 40, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_form_however_saved_gives_the_token(
            secret in prop_oneof![Just(SECRET.to_owned()), "[a-z][A-Za-z0-9+/._-]{8,40}={0,2}"],
        ) {
            for form in FORMS {
                for bytes in savings(&form.replace('@', &secret)) {
                    prop_assert_eq!(secrets(&bytes), Ok(vec![secret.clone()]), "{:?}", form);
                }
            }
        }

        #[test]
        fn a_damaged_file_gives_a_header_or_an_error_without_its_content(
            noise in prop::collection::vec(any::<u8>(), 0..6),
            at in any::<prop::sample::Index>(),
        ) {
            for form in FORMS {
                let mut bytes = form.replace('@', SECRET).into_bytes();
                let at = at.index(bytes.len());
                bytes.splice(at..at, noise.iter().copied());
                for damaged in [&bytes[..], &bytes[..at]] {
                    match parse(damaged) {
                        Ok(tokens) => prop_assert!(::http::HeaderValue::from_str(tokens[0].expose()).is_ok()),
                        Err(cause) => prop_assert!(!cause.to_string().contains(&SECRET[..6])),
                    }
                }
            }
        }
    }
}
