//! Helpers for JSON, and for protobuf's JSON, in which any key may be in snake_case or camelCase.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::str::Chars;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

/// The most values that are made into a tree. Each can take hundreds of bytes, however short it is.
const MAX_TREE: usize = 32 * 1024;

/// The name that serde gives to a variant, so that text and JSON spell it alike.
pub fn label(variant: impl Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().to_owned()
}

/// An object whose values stay text until they are asked for. Input from outside can be large.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Shallow(BTreeMap<String, Box<RawValue>>);

impl Shallow {
    pub fn raw(&self, key: &str) -> Option<&RawValue> {
        self.0.get(key).or_else(|| self.0.get(&camel_case(key))).map(AsRef::as_ref)
    }

    pub fn keys(&self) -> impl Iterator<Item = Cow<'_, str>> {
        self.0.keys().map(|key| snake_case(key))
    }

    pub fn object(&self, key: &str) -> Option<Self> {
        serde_json::from_str(self.raw(key)?.get()).ok()
    }

    pub fn tree(&self, key: &str) -> Option<Value> {
        tree(self.raw(key)?)
    }

    /// The text of a repeated field as a list, where a lone value stands for a list of one.
    pub fn list(&self, key: &str) -> String {
        match self.raw(key).map(RawValue::get) {
            None | Some("null") => "[]".into(),
            Some(list) if list.starts_with('[') => list.into(),
            Some(item) => format!("[{item}]"),
        }
    }

    pub fn set(&mut self, key: &str, value: &impl Serialize) {
        self.0.remove(&camel_case(key));
        self.0.insert(key.to_owned(), raw(value));
    }

    pub fn to_text(&self) -> String {
        Box::<str>::from(raw(self)).into()
    }
}

pub fn raw(value: &impl Serialize) -> Box<RawValue> {
    serde_json::value::to_raw_value(value).expect("JSON with strings for keys")
}

/// Parses text into a tree, unless the text has too many values or nests too deeply.
pub fn tree(text: &RawValue) -> Option<Value> {
    let values = text.get().bytes().filter(|byte| b",[{".contains(byte)).count();
    serde_json::from_str(Some(text.get()).filter(|_| values <= MAX_TREE)?).ok()
}

/// Removes the white space between tokens, so that layout makes no difference.
pub fn minify(text: &mut String) {
    let (mut in_string, mut escaped) = (false, false);
    text.retain(|character| {
        match character {
            _ if escaped => escaped = false,
            '\\' => escaped = true,
            '"' => in_string = !in_string,
            _ => {}
        }
        in_string || !character.is_ascii_whitespace()
    });
}

/// Rewrites what protobuf's parser takes beyond strict JSON: a comma before a closing bracket, a key
/// without quotes, single quotes, and a line break or a tab in a string.
pub fn to_strict(text: &str) -> String {
    let is_word = |letter: &char| letter.is_ascii_alphanumeric() || "_$".contains(*letter);
    let (mut strict, mut rest) = (String::with_capacity(text.len()), text.chars());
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
            '"' | '\0'..' ' => *strict += &escape(&character.to_string()),
            other => strict.push(other),
        }
    }
}

/// Writes `text` as it stands between the quotes of a JSON string.
pub fn escape(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}

pub fn camel_case(snake: &str) -> String {
    let mut words = snake.split('_');
    let first = words.next().unwrap_or_default().to_owned();
    words.fold(first, |mut key, word| {
        let mut letters = word.chars();
        key.extend(letters.next().map(|first| first.to_ascii_uppercase()));
        key + letters.as_str()
    })
}

pub fn snake_case(key: &str) -> Cow<'_, str> {
    if !key.contains(|letter: char| letter.is_ascii_uppercase()) {
        return key.into();
    }
    let gap = |letter: char| letter.is_ascii_uppercase().then_some('_');
    key.chars().flat_map(|letter| gap(letter).into_iter().chain(letter.to_lowercase())).collect()
}

pub fn field<'a>(value: &'a Value, path: &[&str]) -> Option<&'a Value> {
    path.iter().try_fold(value, |value, key| value.get(key).or_else(|| value.get(camel_case(key))))
}

pub fn field_mut<'a>(value: &'a mut Value, path: &[&str]) -> Option<&'a mut Value> {
    path.iter().try_fold(value, |value, key| match value.get(key) {
        Some(_) => value.get_mut(key),
        None => value.get_mut(camel_case(key)),
    })
}

pub fn put(object: &mut Value, key: &str, value: Value) {
    if let Some(object) = object.as_object_mut() {
        object.remove(&camel_case(key));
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
