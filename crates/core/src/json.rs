//! JSON from outside, and protobuf's JSON, in which any key may be in snake_case or camelCase.

use std::str::Chars;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::error::Category;

/// In a tree, an object takes about 700 bytes and any other value up to 150, however short its text
/// is. So these limits, and not the length of the text, bound the memory.
const MAX_OBJECTS: usize = 50_000;
const MAX_VALUES: usize = 250_000;
/// Protobuf's own parser goes no deeper.
pub const MAX_DEPTH: usize = 100;

/// Why a text is not the JSON that was expected. The message follows the name of the text.
#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
pub enum JsonError {
    #[error("is empty or cut off")]
    CutOff,
    #[error("is not JSON (line {0})")]
    Syntax(usize),
    #[error("is not in a form that the keeper knows")]
    OtherForm,
    #[error("has more than 50,000 objects or 250,000 values, or nests more than 100 deep")]
    PastLimit,
}

/// Parses JSON from outside. The error quotes none of the text, which may hold a token.
pub fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T, JsonError> {
    if !is_within_limits(text) {
        return Err(JsonError::PastLimit);
    }
    serde_json::from_slice(text).map_err(|error| match error.classify() {
        Category::Eof => JsonError::CutOff,
        Category::Data => JsonError::OtherForm,
        Category::Syntax | Category::Io => JsonError::Syntax(error.line()),
    })
}

fn is_within_limits(text: &[u8]) -> bool {
    let mut objects = 0;
    let mut values = 0;
    let mut depth = 0_usize;
    let mut is_in_string = false;
    let mut bytes = text.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => is_in_string = !is_in_string,
            _ if is_in_string => {}
            b',' => values += 1,
            b'}' | b']' => depth = depth.saturating_sub(1),
            b'{' | b'[' => {
                objects += usize::from(*byte == b'{');
                values += 1;
                depth += 1;
                if depth > MAX_DEPTH {
                    return false;
                }
            }
            _ => {}
        }
    }
    objects <= MAX_OBJECTS && values <= MAX_VALUES
}

/// The name that serde gives to a variant, so that text and JSON spell it alike.
pub fn label(variant: impl Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().to_owned()
}

/// Rewrites what protobuf's parser takes beyond strict JSON: a comma before a closing bracket, a key
/// without quotes, single quotes, and a line break or a tab in a string.
pub fn to_strict(text: &str) -> String {
    let is_word = |letter: &char| letter.is_ascii_alphanumeric() || "_$".contains(*letter);
    let mut strict = String::with_capacity(text.len());
    let mut rest = text.chars();
    while let Some(character) = rest.next() {
        match character {
            '"' | '\'' => copy_string(character, &mut rest, &mut strict),
            ',' if rest.as_str().trim_start().starts_with(['}', ']']) => {}
            first if is_word(&first) => {
                let after = rest.as_str().trim_start_matches(|letter| is_word(&letter));
                let others = &rest.as_str()[..rest.as_str().len() - after.len()];
                let quote = if after.trim_start().starts_with(':') { "\"" } else { "" };
                strict += &format!("{quote}{first}{others}{quote}");
                rest = after.chars();
            }
            other => strict.push(other),
        }
    }
    strict
}

/// Copies a string that began with `quote` from `rest` to `strict`, in double quotes.
fn copy_string(quote: char, rest: &mut Chars, strict: &mut String) {
    strict.push('"');
    while let Some(character) = rest.next() {
        match character {
            _ if character == quote => return strict.push('"'),
            '\\' => match rest.next() {
                Some('\'') => strict.push('\''),
                escaped => strict.extend(['\\'].into_iter().chain(escaped)),
            },
            '"' | '\n' | '\r' | '\t' => *strict += &escape(&character.to_string()),
            other => strict.push(other),
        }
    }
}

/// Writes `text` as it stands between the quotes of a JSON string.
pub fn escape(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}

/// Puts the keys of `message` in snake_case, and those below each key that `is_message`. Any other
/// value may be a map of the user's own keys, and stays as it is.
pub fn settle(message: &mut Value, is_message: fn(&str) -> bool) {
    match message {
        Value::Array(items) => items.iter_mut().for_each(|item| settle(item, is_message)),
        Value::Object(fields) => {
            for (key, mut value) in std::mem::take(fields) {
                let key = snake_case(&key);
                if is_message(&key) {
                    settle(&mut value, is_message);
                }
                fields.insert(key, value);
            }
        }
        _ => {}
    }
}

fn snake_case(key: &str) -> String {
    let gap = |letter: char| letter.is_ascii_uppercase().then_some('_');
    key.chars()
        .flat_map(|letter| gap(letter).into_iter().chain([letter.to_ascii_lowercase()]))
        .collect()
}

pub fn field<'a>(value: &'a Value, path: &[&str]) -> Option<&'a Value> {
    path.iter().try_fold(value, |value, key| value.get(key))
}

/// Sets a field, if `object` is one.
pub fn put(object: &mut Value, key: &str, value: Value) {
    if let Some(object) = object.as_object_mut() {
        object.insert(key.to_owned(), value);
    }
}

/// The items of a repeated field, where a lone value stands for a list of one.
pub fn items(value: Option<&Value>) -> std::slice::Iter<'_, Value> {
    match value {
        Some(Value::Array(items)) => items.iter(),
        Some(Value::Null) | None => [].iter(),
        Some(item) => std::slice::from_ref(item).iter(),
    }
}
