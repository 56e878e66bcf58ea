//! Turns YAML into JSON by Envoy's rules, which are those of YAML 1.1 in the library yaml-cpp
//! (Envoy at 0f485d8, `parseYamlNode` in `source/common/protobuf/yaml_utility.cc`).

use std::collections::HashMap;

use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};
use serde_json::Value;

use super::ParseError;
use crate::json::MAX_DEPTH;

/// The parser holds about 200 bytes for each of these characters until the brackets around it are
/// closed. Each value needs one, so their number bounds the memory.
const INDICATORS: &[u8] = b"-?:,[{#&*!'\"";
const MAX_INDICATORS: usize = 300_000;
/// This is less than for JSON, since an escape can take three times the room there.
const MAX_TEXT: usize = 4 * 1024 * 1024;

/// The first document of `yaml` as JSON text. Aliases and tags may copy at most `limit` bytes in all.
pub fn to_json(yaml: &str, limit: usize) -> Result<String, ParseError> {
    let indicators = yaml.bytes().filter(|byte| INDICATORS.contains(byte));
    if yaml.len() > MAX_TEXT || indicators.count() > MAX_INDICATORS {
        return Err(ParseError::YamlPastLimit);
    }
    let events = Parser::new_from_str(yaml);
    let mut reader = Reader { events, line: 1, anchors: HashMap::new(), bytes_left: limit };
    loop {
        match reader.next()? {
            Event::StreamStart | Event::DocumentStart(_) => {}
            Event::StreamEnd => return Ok("null".into()),
            first => return reader.node(first, 0),
        }
    }
}

struct Reader<'a> {
    events: Parser<'a, StrInput<'a>>,
    line: usize,
    /// The JSON text of each node that has an anchor.
    anchors: HashMap<usize, String>,
    /// How much more text anchors, aliases and tags may copy.
    bytes_left: usize,
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> Result<Event<'a>, ParseError> {
        let next = self.events.next().ok_or(self.error())?;
        let (event, span) = next.map_err(|error| match error.info() {
            // The parser has no code for its own limit on depth.
            "recursion limit exceeded" => ParseError::PastLimit,
            _ => ParseError::NotYaml(error.marker().line()),
        })?;
        self.line = span.start.line();
        if let Event::Scalar(.., Some(tag))
        | Event::SequenceStart(_, Some(tag))
        | Event::MappingStart(_, Some(tag)) = &event
        {
            self.count_copy(tag.handle.len())?;
        }
        Ok(event)
    }

    fn count_copy(&mut self, bytes: usize) -> Result<(), ParseError> {
        self.bytes_left = self.bytes_left.checked_sub(bytes).ok_or(ParseError::YamlPastLimit)?;
        Ok(())
    }

    fn error(&self) -> ParseError {
        ParseError::NotYaml(self.line)
    }

    /// Reads the node that begins with the event `first`.
    fn node(&mut self, first: Event, depth: usize) -> Result<String, ParseError> {
        let (json, anchor) = match first {
            _ if depth > MAX_DEPTH => return Err(ParseError::PastLimit),
            Event::Scalar(text, ScalarStyle::Plain, anchor, _) => {
                (plain_scalar(&text).to_string(), anchor)
            }
            Event::Scalar(text, _, anchor, _) => (Value::from(text).to_string(), anchor),
            Event::SequenceStart(anchor, _) => (self.sequence(depth + 1)?, anchor),
            Event::MappingStart(anchor, _) => (self.mapping(depth + 1)?, anchor),
            Event::Alias(anchor) => {
                (self.anchors.get(&anchor).ok_or(self.error())?.clone(), anchor)
            }
            _ => return Err(self.error()),
        };
        // The parser numbers anchors from 1.
        if anchor != 0 {
            self.count_copy(json.len())?;
            self.anchors.insert(anchor, json.clone());
        }
        Ok(json)
    }

    fn sequence(&mut self, depth: usize) -> Result<String, ParseError> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                Event::SequenceEnd => return Ok(format!("[{}]", items.join(","))),
                first => items.push(self.node(first, depth)?),
            }
        }
    }

    fn mapping(&mut self, depth: usize) -> Result<String, ParseError> {
        let mut fields = Vec::new();
        loop {
            let (key, tag) = match self.next()? {
                Event::MappingEnd => return Ok(format!("{{{}}}", fields.join(","))),
                Event::Scalar(key, _, _, tag) => (Value::from(key), tag),
                _ => return Err(self.error()),
            };
            let first = self.next()?;
            let value = self.node(first, depth)?;
            // Envoy skips a key with the tag `!ignore`, under which people define their anchors.
            if tag.is_none_or(|tag| tag.suffix != "ignore") {
                fields.push(format!("{key}:{value}"));
            }
        }
    }
}

/// Reads a scalar without quotes. A fraction stays text, which Envoy takes for a number too.
fn plain_scalar(text: &str) -> Value {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => {
            true.into()
        }
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False" | "FALSE" => {
            false.into()
        }
        _ => match integer(text) {
            Some(number) if i32::try_from(number).is_ok() => number.into(),
            Some(number) => number.to_string().into(),
            None => text.into(),
        },
    }
}

/// Reads an integer as C does: `0x1f` is hexadecimal, and `0600` is octal.
fn integer(text: &str) -> Option<i64> {
    match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => i64::from_str_radix(digits, 16).ok(),
        None if text.starts_with('0') => i64::from_str_radix(text, 8).ok(),
        None => text.parse().ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scalars_and_anchors_are_read_as_envoy_reads_them() {
        let yaml = "!ignore x: &a [on, 'on', 0600, 0x10, 09, 1.5, 4294967296, ~]\nb: *a\n";
        let json = r#"{"b":[true,"on",384,16,"09","1.5","4294967296",null]}"#;
        assert_eq!(to_json(yaml, 1000).unwrap(), json);
    }

    #[test]
    fn aliases_and_nesting_cannot_use_up_the_memory_or_the_stack() {
        let doublings = (1..60).map(|n| format!("k{n}: &a{n} [*a{}, *a{}]\n", n - 1, n - 1));
        assert!(to_json(&format!("k: &a0 x\n{}", String::from_iter(doublings)), 1 << 20).is_err());
        let tags = format!("%TAG !e! {}\n---\n[{}]", "a".repeat(100), "!e!a b,".repeat(11));
        assert_eq!(to_json(&tags, 1000), Err(ParseError::YamlPastLimit));
        assert_eq!(to_json(&"- ".repeat(100_000), 1000), Err(ParseError::PastLimit));
    }
}
