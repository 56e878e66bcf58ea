//! Reads the settings of Consul and Nomad, which are in HCL 1 or in JSON.
//!
//! The HCL libraries for Rust read HCL 2. That refuses what these agents take and their manuals
//! show, such as a quoted key in a block, or nested blocks on one line.

/// The limits keep a wrong file from taking the stack or the memory.
const MAX_DEPTH: usize = 64;
const MAX_SETTINGS: usize = 50_000;

/// A block or an object, with its keys in their order. Each item of a list repeats the list's key,
/// and each label of a block is a block of its own, so the HCL and the JSON of a setting read alike.
#[derive(Clone, Default)]
pub struct Block(Vec<(String, Value)>);

#[derive(Clone)]
enum Value {
    Text(String),
    Block(Block),
}

/// Why a text is neither HCL nor JSON. It never quotes the text.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum SyntaxError {
    #[error("is cut off")]
    CutOff,
    #[error("is not valid HCL or JSON (line {0})")]
    AtLine(usize),
    #[error("has more than 50,000 settings, or nests more than 64 deep")]
    PastLimit,
}

impl Block {
    pub fn parse(text: &str) -> Result<Self, SyntaxError> {
        let mut parser = Parser { text, rest: text, is_json: false, settings: 0 };
        parser.is_json = parser.take("{")?;
        let block = parser.block(parser.is_json, 0)?;
        parser.skip_space()?;
        if parser.rest.is_empty() { Ok(block) } else { Err(parser.error()) }
    }

    /// Adds the settings of a later file.
    pub fn extend(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    /// The blocks at a path such as `acl.tokens`. As for the agents, letter case does not count.
    pub fn blocks(&self, path: &str) -> Vec<&Self> {
        let blocks = self.find(path).into_iter().filter_map(|value| match value {
            Value::Block(block) => Some(block),
            Value::Text(_) => None,
        });
        blocks.collect()
    }

    pub fn values(&self, path: &str) -> Vec<&str> {
        let texts = self.find(path).into_iter().filter_map(|value| match value {
            Value::Text(text) => Some(text.as_str()),
            Value::Block(_) => None,
        });
        texts.collect()
    }

    /// The value that an agent goes by: the last one that is not empty.
    pub fn get(&self, path: &str) -> Option<&str> {
        self.values(path).into_iter().rfind(|value| !value.is_empty())
    }

    pub fn is_on(&self, path: &str) -> bool {
        matches!(self.get(path), Some("true" | "1"))
    }

    /// How many settings there are, with those of the inner blocks.
    pub fn count(&self) -> usize {
        let counts = self.0.iter().map(|(_, value)| match value {
            Value::Text(_) => 1,
            Value::Block(block) => 1 + block.count(),
        });
        counts.sum()
    }

    pub fn has_blocks(&self) -> bool {
        self.0.iter().any(|(_, value)| matches!(value, Value::Block(_)))
    }

    /// Nomad's `consul` blocks for the default cluster. Any other has another Consul's token.
    pub fn default_consul(&self) -> Vec<&Self> {
        let mut blocks = self.blocks("consul");
        blocks.retain(|block| block.get("name").is_none_or(|name| name == "default"));
        blocks
    }

    /// Every key and value, with no comment and no escape left.
    pub fn words(&self) -> Vec<&str> {
        let mut words = Vec::new();
        for (key, value) in &self.0 {
            words.push(key.as_str());
            match value {
                Value::Text(text) => words.push(text),
                Value::Block(block) => words.extend(block.words()),
            }
        }
        words
    }

    fn find(&self, path: &str) -> Vec<&Value> {
        let (parents, key) = match path.rsplit_once('.') {
            Some((parent, key)) => (self.blocks(parent), key),
            None => (vec![self], path),
        };
        let entries = parents.into_iter().flat_map(|block| &block.0);
        entries.filter(|(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, value)| value).collect()
    }
}

struct Parser<'a> {
    text: &'a str,
    rest: &'a str,
    is_json: bool,
    settings: usize,
}

impl<'a> Parser<'a> {
    fn block(&mut self, has_braces: bool, depth: usize) -> Result<Block, SyntaxError> {
        let mut block = Block::default();
        loop {
            self.skip_space()?;
            if if has_braces { self.take("}")? } else { self.rest.is_empty() } {
                return Ok(block);
            }
            self.setting(&mut block, depth + 1)?;
            self.take(",")?;
        }
    }

    /// `key = value`, `"key": value` or `key "label" { … }`.
    fn setting(&mut self, block: &mut Block, depth: usize) -> Result<(), SyntaxError> {
        self.count(depth)?;
        let key = if self.take("\"")? { self.string()? } else { self.word()?.to_owned() };
        if self.take("=")? || self.take(":")? || self.rest.starts_with('{') {
            return self.value(&key, block, depth);
        }
        let mut labelled = Block::default();
        self.setting(&mut labelled, depth + 1)?;
        if !labelled.has_blocks() {
            return Err(self.error());
        }
        block.0.push((key, Value::Block(labelled)));
        Ok(())
    }

    fn value(&mut self, key: &str, block: &mut Block, depth: usize) -> Result<(), SyntaxError> {
        // Each item of a list has a copy of the key, so a long key counts as several.
        self.settings += key.len() / 128;
        self.count(depth)?;
        let value = if self.take("[")? {
            while !self.take("]")? {
                self.value(key, block, depth + 1)?;
                self.take(",")?;
            }
            return Ok(());
        } else if self.take("{")? {
            Value::Block(self.block(true, depth)?)
        } else if self.take("\"")? {
            Value::Text(self.string()?)
        } else if self.take("<<")? {
            Value::Text(self.heredoc()?)
        } else {
            match self.word()? {
                "null" => return Ok(()),
                word if is_literal(word) => Value::Text(word.into()),
                _ => return Err(self.error()),
            }
        };
        block.0.push((key.into(), value));
        Ok(())
    }

    fn word(&mut self) -> Result<&'a str, SyntaxError> {
        let is_part = |next: char| next.is_alphanumeric() || "_-+.".contains(next);
        let end = self.rest.find(|next| !is_part(next)).unwrap_or(self.rest.len());
        let (word, rest) = self.rest.split_at(end);
        self.rest = rest;
        if word.is_empty() { Err(self.error()) } else { Ok(word) }
    }

    /// The rest of a string. In HCL, a quote inside `${…}` does not end it.
    fn string(&mut self) -> Result<String, SyntaxError> {
        let mut string = String::new();
        let mut braces = 0;
        loop {
            match self.next()? {
                '"' if braces == 0 => return Ok(string),
                '\n' if braces == 0 => return Err(self.error()),
                '\\' => string.push(self.escape()?),
                next => {
                    match next {
                        '{' if braces > 0 || string.ends_with('$') && !self.is_json => braces += 1,
                        '}' if braces > 0 => braces -= 1,
                        _ => {}
                    }
                    string.push(next);
                }
            }
        }
    }

    fn escape(&mut self) -> Result<char, SyntaxError> {
        let from_letter = self.rest;
        let (digits, length, radix) = match self.next()? {
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            'x' => (self.rest, 2, 16),
            'u' => (self.rest, 4, 16),
            'U' => (self.rest, 8, 16),
            '0'..='7' => (from_letter, 3, 8),
            other => return Ok(other),
        };
        let (digits, rest) = digits.split_at_checked(length).ok_or_else(|| self.error())?;
        let number = u32::from_str_radix(digits, radix).map_err(|_| self.error())?;
        self.rest = rest;
        Ok(char::from_u32(number).unwrap_or(char::REPLACEMENT_CHARACTER))
    }

    fn heredoc(&mut self) -> Result<String, SyntaxError> {
        let anchor = self.word()?.trim_start_matches('-');
        let mut lines = Vec::new();
        self.until("\n");
        while !self.rest.is_empty() {
            match self.until("\n").trim() {
                line if line == anchor => return Ok(lines.join("\n")),
                line => lines.push(line),
            }
        }
        Err(SyntaxError::CutOff)
    }

    fn next(&mut self) -> Result<char, SyntaxError> {
        let mut characters = self.rest.chars();
        let next = characters.next().ok_or(SyntaxError::CutOff)?;
        self.rest = characters.as_str();
        Ok(next)
    }

    /// Passes `sign`, if that comes next.
    fn take(&mut self, sign: &str) -> Result<bool, SyntaxError> {
        self.skip_space()?;
        Ok(self.rest.strip_prefix(sign).map(|rest| self.rest = rest).is_some())
    }

    fn until(&mut self, end: &str) -> &'a str {
        let (passed, rest) = self.rest.split_once(end).unwrap_or((self.rest, ""));
        self.rest = rest;
        passed
    }

    fn skip_space(&mut self) -> Result<(), SyntaxError> {
        loop {
            self.rest = self.rest.trim_start();
            if self.rest.starts_with('#') || self.rest.starts_with("//") {
                self.until("\n");
            } else if let Some(comment) = self.rest.strip_prefix("/*") {
                self.rest = comment.split_once("*/").ok_or(SyntaxError::CutOff)?.1;
            } else {
                return Ok(());
            }
        }
    }

    fn count(&mut self, depth: usize) -> Result<(), SyntaxError> {
        // A setting counts once for its key, and once for its value.
        self.settings += 1;
        let is_past_limit = depth > MAX_DEPTH || self.settings > 2 * MAX_SETTINGS;
        if is_past_limit { Err(SyntaxError::PastLimit) } else { Ok(()) }
    }

    fn error(&self) -> SyntaxError {
        if self.rest.trim().is_empty() {
            return SyntaxError::CutOff;
        }
        let passed = &self.text[..self.text.len() - self.rest.len()];
        SyntaxError::AtLine(passed.matches('\n').count() + 1)
    }
}

fn is_literal(word: &str) -> bool {
    let is_hex = word.strip_prefix("0x").is_some_and(|rest| u64::from_str_radix(rest, 16).is_ok());
    matches!(word, "true" | "false") || is_hex || word.parse::<f64>().is_ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn consuls_token_is_told_from_all_that_looks_like_it() {
        for text in [
            "vault { token = \"v\" }\nconsul {\n # token = \"x\"\n tags = [\"a\", \"}\",]\n token = \"c\" // y\n}",
            "/* consul { token = \"x\" } */ consul = { name = \"a\\\"\", token=\"c\" }",
            "client { meta { \"a.b\" = \"v${f(\"x\")}\" } }\nConsul { Token = \"\\x63\" }",
            "note = <<-END\n  consul { token = \"x\" }\n  END\nconsul { token = \"\\143\" }",
            "plugin \"consul\" { token = \"x\", n = -1.5 }\n\"consul\" { \"token\" = \"c\" }",
            r#"{"vault":{"token":"${"},"consul":{"ssl":false,"identity":{"token":"x"},"token":"\u0063"}}"#,
            r#"{"consul": [{"address": "http://a:1", "token": null}, {"token": "c"}], "token": "x"}"#,
        ] {
            assert_eq!(Block::parse(text).unwrap().values("consul.token"), ["c"], "{text}");
        }
    }

    #[test]
    fn a_broken_or_endless_text_is_refused() {
        for (text, error) in [
            ("consul {\n token = \"c\"\n", SyntaxError::CutOff),
            ("consul { token = \"c", SyntaxError::CutOff),
            ("a = 1\nb = bare\nc = 3", SyntaxError::AtLine(2)),
            ("a = 1\n}\nc = 3", SyntaxError::AtLine(2)),
            (&"a { ".repeat(9000), SyntaxError::PastLimit),
            (&"a ".repeat(9000), SyntaxError::PastLimit),
            (&format!("a = {}", "[".repeat(9000)), SyntaxError::PastLimit),
            (&"a = 1 ".repeat(MAX_SETTINGS + 1), SyntaxError::PastLimit),
        ] {
            assert_eq!(Block::parse(text).err(), Some(error), "{text:.40}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 512, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn nothing_that_follows_a_setting_changes_it(junk in r##"[a-cux1é="{}\[\]:,#/*$<\\ \n]{0,40}"##) {
            if let Ok(block) = Block::parse(&format!("consul {{ token = \"c\" }}\n{junk}")) {
                prop_assert_eq!(block.values("consul.token"), ["c"]);
            }
        }
    }
}
