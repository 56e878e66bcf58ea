//! Picks plain settings out of an agent's configuration, in HCL or in JSON.
//!
//! The settings tell where Nomad's token and folders are likely to be. No proof rests on them,
//! since a search of the whole text is what shows that a token is absent.

/// The values of `wanted`, a path such as `consul.token`, in their order.
pub fn values(text: &str, wanted: &str) -> Vec<String> {
    let (mut found, mut blocks) = (Vec::new(), Vec::new());
    // The first word of the statement, and whether its `=` or `:` has come.
    let (mut key, mut is_assigned) = (None, false);
    let mut rest = text;
    while let Some((piece, after)) = next_piece(rest) {
        rest = after;
        match piece {
            Piece::Word(value) if is_assigned => {
                if blocks.iter().flatten().chain(&key).copied().eq(wanted.split('.')) {
                    found.push(value.to_owned());
                }
            }
            Piece::Word(word) => {
                key.get_or_insert(word);
                continue;
            }
            Piece::Sign('=' | ':') => {
                is_assigned = true;
                continue;
            }
            Piece::Sign('{' | '[') => blocks.push(key),
            Piece::Sign('}' | ']') => drop(blocks.pop()),
            Piece::Sign(_) => {}
        }
        (key, is_assigned) = (None, false);
    }
    found
}

/// `text` without the lines that are comments from their start.
pub fn without_comments(text: &str) -> String {
    let is_comment = |line: &str| {
        let line = line.trim_start();
        (line.starts_with('#') || line.starts_with("//")) && !line.contains("*/")
    };
    text.split_inclusive('\n').filter(|line| !is_comment(line)).collect()
}

/// `text` with the characters that JSON or HCL gives by their numbers written out.
pub fn without_escapes(text: &str) -> String {
    let mut parts = text.split('\\');
    let mut plain = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (start, end, radix) = match part.chars().next() {
            Some('x') => (1, 3, 16),
            Some('u') => (1, 5, 16),
            Some('U') => (1, 9, 16),
            _ => (0, 3, 8),
        };
        let number =
            part.get(start..end).and_then(|digits| u32::from_str_radix(digits, radix).ok());
        match number.and_then(char::from_u32).filter(|character| !"\"\\".contains(*character)) {
            Some(character) => plain.extend([character].into_iter().chain(part[end..].chars())),
            None => plain.extend(["\\", part]),
        }
    }
    plain
}

enum Piece<'a> {
    /// A bare word, or a quoted one without its quotes.
    Word(&'a str),
    Sign(char),
}

fn next_piece(mut text: &str) -> Option<(Piece<'_>, &str)> {
    const SIGNS: &str = "=:{}[],";
    loop {
        text = text.trim_start();
        if text.starts_with('#') || text.starts_with("//") {
            text = text.split_once('\n')?.1;
        } else if text.starts_with("/*") {
            text = text.split_once("*/")?.1;
        } else {
            break;
        }
    }
    let first = text.chars().next()?;
    if SIGNS.contains(first) {
        return Some((Piece::Sign(first), &text[1..]));
    }
    if let Some(quoted) = text.strip_prefix('"') {
        let mut is_escaped = false;
        let end = quoted.find(|next| {
            let is_end = next == '"' && !is_escaped;
            is_escaped = next == '\\' && !is_escaped;
            is_end
        })?;
        return Some((Piece::Word(&quoted[..end]), &quoted[end + 1..]));
    }
    let end = text.find(|next: char| next.is_whitespace() || next == '"' || SIGNS.contains(next));
    let (word, rest) = text.split_at(end.unwrap_or(text.len()));
    Some((Piece::Word(word), rest))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::seeded;

    #[test]
    fn consuls_token_is_told_from_vaults_and_from_comments() {
        for text in [
            "vault { token = \"v\" }\nconsul {\n # token = \"x\"\n tags = [\"a\", \"}\"]\n token = \"c\" // y\n}",
            "/* consul { token = \"x\" } */ consul = { name = \"a\\\"\", token=\"c\" }",
            r#"{"vault":{"token":"v"},"consul":{"ssl":false,"identity":{"token":"x"},"token":"c"}}"#,
            r#"{"consul": [{"address": "http://a:1"}, {"token": "c"}], "token": "x"}"#,
        ] {
            assert_eq!(values(text, "consul.token"), ["c"], "{text}");
        }
    }

    #[test]
    fn only_a_line_that_is_surely_a_comment_is_left_out() {
        let text = "  # a\n// b\nc # d\n/*\n# */ e\n";
        assert_eq!(without_comments(text), "c # d\n/*\n# */ e\n");
    }

    #[test]
    fn every_numeric_escape_is_written_out_and_no_other() {
        assert_eq!(without_escapes(r#""\u0061\x62\143\U00000064\n\"\u00""#), r#""abcd\n\"\u00""#);
    }

    proptest! {
        #![proptest_config(seeded(256))]
        #[test]
        fn a_setting_is_found_whatever_follows_it(junk in r##"[a-cé="{}\[\]:,#/*\\ \n]{0,40}"##) {
            let found = values(&format!("consul {{ token = \"c\" }}\n{junk}"), "consul.token");
            prop_assert_eq!(found, ["c"]);
        }
    }
}
