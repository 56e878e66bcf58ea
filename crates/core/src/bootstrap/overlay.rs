//! What Envoy's arguments change in a bootstrap.
//!
//! Envoy merges `--config-yaml` into the bootstrap file. The keeper has to see the result in the
//! sections that it reads or rewrites, so it merges those itself, and leaves the others to Envoy.

use serde_json::{Map, Value, json};

use super::format::Format;
use super::{Bootstrap, LoadedBootstrap, ParseError};
use crate::json::{self, camel_case, items, snake_case};
use crate::text;

/// The sections that the keeper reads or rewrites.
const SECTIONS: [&str; 4] = ["admin", "node", "static_resources", "dynamic_resources"];
/// The lists in those sections. JSON may give a list of one item as that item alone.
const LISTS: [&str; 6] =
    ["clusters", "listeners", "secrets", "grpc_services", "access_log", "socket_options"];
/// The groups of fields in those sections of which only one can be set.
const ONE_OFS: [&[&str]; 2] =
    [&["socket_address", "pipe"], &["ads", "api_config_source", "path", "path_config_source"]];

/// Sections of a bootstrap, which are merged into the bootstrap from any source.
#[derive(Clone, Default)]
pub struct Overlay(Map<String, Value>);

impl Overlay {
    /// Splits the text of `--config-yaml` into the keeper's sections and the JSON of the others.
    pub fn split(yaml: &str) -> Result<(Self, String), ParseError> {
        let all = Format::Yaml.to_json(yaml.as_bytes())?;
        let all: Map<String, Value> =
            serde_json::from_slice(&all).map_err(|_| ParseError::NotBootstrap)?;
        let (own, others) =
            all.into_iter().partition(|(key, _)| SECTIONS.contains(&&*snake_case(key)));
        Ok((Self(own), Value::Object(others).to_string()))
    }

    /// Envoy's `--service-node` replaces the ID that any other source gives.
    pub fn set_node_id(&mut self, id: &str) {
        merge_field(&mut self.0, "node", &json!({"id": id}));
    }

    /// The bootstrap of an Envoy that has no file.
    pub fn alone(&self) -> Result<LoadedBootstrap, ParseError> {
        self.apply(b"{}")
    }

    /// Parses the JSON of a bootstrap, with this overlay merged into it.
    pub fn apply(&self, bootstrap: &[u8]) -> Result<LoadedBootstrap, ParseError> {
        if self.0.is_empty() {
            return Bootstrap::parse(bootstrap);
        }
        let mut merged = serde_json::from_str(&json::to_strict(&text::decode(bootstrap)))?;
        merge_fields(&mut merged, &self.0);
        Bootstrap::parse(Value::Object(merged).to_string().as_bytes())
    }
}

fn merge_fields(base: &mut Map<String, Value>, overlay: &Map<String, Value>) {
    overlay.iter().for_each(|(key, value)| merge_field(base, &snake_case(key), value));
}

/// Merges as protobuf does: lists are joined, messages are merged, and other values are replaced.
fn merge_field(base: &mut Map<String, Value>, key: &str, new: &Value) {
    if new.is_null() || new == "" {
        return;
    }
    let mut take = |key: &str| base.remove(key).or_else(|| base.remove(&camel_case(key)));
    let old = take(key);
    for other in ONE_OFS.into_iter().filter(|group| group.contains(&key)).flatten() {
        take(other);
    }
    let merged = match (old, new) {
        (old, _) if new.is_array() || LISTS.contains(&key) => {
            items(old.as_ref()).chain(items(Some(new))).cloned().collect()
        }
        (Some(Value::Object(mut old)), Value::Object(new)) if key == "metadata" => {
            // The keys of a node's metadata are the user's own, and each value is replaced whole.
            old.extend(new.clone());
            old.into()
        }
        (Some(Value::Object(mut old)), Value::Object(new)) if !new.contains_key("@type") => {
            merge_fields(&mut old, new);
            old.into()
        }
        _ => new.clone(),
    };
    base.insert(key.to_owned(), merged);
}
