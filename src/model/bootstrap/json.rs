//! Protobuf's JSON, in which any key may be in snake_case or in camelCase.

use serde_json::Value;

pub fn camel_case(snake: &str) -> String {
    let mut words = snake.split('_');
    let first = words.next().unwrap_or_default().to_owned();
    words.fold(first, |key, word| key + &word[..1].to_uppercase() + &word[1..])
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

pub fn each_string(value: &mut Value, visit: &mut impl FnMut(&mut String)) {
    match value {
        Value::String(text) => visit(text),
        Value::Array(items) => items.iter_mut().for_each(|item| each_string(item, visit)),
        Value::Object(fields) => fields.values_mut().for_each(|item| each_string(item, visit)),
        _ => {}
    }
}
