//! What Envoy's arguments change in a bootstrap.
//!
//! Envoy merges `--config-yaml` into the bootstrap file (Envoy at 0035e40, `loadBootstrapConfig` in
//! `source/server/server.cc`). The keeper has to see the result in the sections that it reads or
//! rewrites, so it merges those itself, and leaves the others to Envoy.

use serde_json::{Map, Value, json};

use super::format::Format;
use super::{Bootstrap, LoadedBootstrap, ParseError, tree};
use crate::json::items;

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
        let all = fields(&Format::Yaml.to_json(yaml.as_bytes())?)?;
        let (own, others) = all.into_iter().partition(|(key, _)| SECTIONS.contains(&key.as_str()));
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
        let mut merged = fields(bootstrap)?;
        merge_fields(&mut merged, &self.0);
        Bootstrap::from_tree(merged.into())
    }
}

fn fields(json: &[u8]) -> Result<Map<String, Value>, ParseError> {
    let Value::Object(fields) = tree(json)? else { return Err(ParseError::NotBootstrap) };
    Ok(fields)
}

fn merge_fields(base: &mut Map<String, Value>, overlay: &Map<String, Value>) {
    overlay.iter().for_each(|(key, value)| merge_field(base, key, value));
}

/// Merges as protobuf does: lists are joined, messages are merged, and other values are replaced.
fn merge_field(base: &mut Map<String, Value>, key: &str, new: &Value) {
    if new.is_null() || new == "" {
        return;
    }
    let old = base.remove(key);
    for other in ONE_OFS.into_iter().filter(|group| group.contains(&key)).flatten() {
        base.remove(*other);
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
