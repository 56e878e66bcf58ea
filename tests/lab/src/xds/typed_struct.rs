//! A `TypedStruct`: JSON that Envoy converts to the type that is named.

use envoy_types::pb::google::protobuf::{Any, ListValue, Struct, Value as Field, value::Kind};
use prost::Message;
use serde_json::Value;

pub fn typed_struct(type_url: &str, settings: &Value) -> Any {
    let Some(Kind::StructValue(object)) = field(settings.clone()).kind else { panic!("no object") };
    wrap(type_url, &object)
}

pub fn wrap(type_url: &str, settings: &Struct) -> Any {
    let mut value = Vec::new();
    prost::encoding::string::encode(1, &type_url.to_owned(), &mut value);
    prost::encoding::bytes::encode(2, &sorted_struct(settings), &mut value);
    Any { type_url: "type.googleapis.com/xds.type.v3.TypedStruct".into(), value }
}

/// prost would encode a map in another order each time, which would change the version.
fn sorted_struct(object: &Struct) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (key, value) in object.fields.iter().collect::<std::collections::BTreeMap<_, _>>() {
        let mut entry = Vec::new();
        prost::encoding::string::encode(1, key, &mut entry);
        prost::encoding::bytes::encode(2, &sorted_field(value), &mut entry);
        prost::encoding::bytes::encode(1, &entry, &mut bytes);
    }
    bytes
}

fn sorted_field(value: &Field) -> Vec<u8> {
    let mut bytes = Vec::new();
    match &value.kind {
        Some(Kind::StructValue(object)) => {
            prost::encoding::bytes::encode(5, &sorted_struct(object), &mut bytes);
        }
        Some(Kind::ListValue(list)) => {
            let mut items = Vec::new();
            for item in &list.values {
                prost::encoding::bytes::encode(1, &sorted_field(item), &mut items);
            }
            prost::encoding::bytes::encode(6, &items, &mut bytes);
        }
        _ => bytes = value.encode_to_vec(),
    }
    bytes
}

pub fn field(json: Value) -> Field {
    let kind = match json {
        Value::String(text) => Kind::StringValue(text),
        Value::Array(items) => {
            Kind::ListValue(ListValue { values: items.into_iter().map(field).collect() })
        }
        Value::Object(fields) => Kind::StructValue(Struct {
            fields: fields.into_iter().map(|(key, value)| (key, field(value))).collect(),
        }),
        Value::Bool(flag) => Kind::BoolValue(flag),
        number => Kind::NumberValue(number.as_f64().unwrap()),
    };
    Field { kind: Some(kind) }
}
