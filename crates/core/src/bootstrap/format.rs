//! The formats in which Envoy reads a bootstrap file.

use std::borrow::Cow;
use std::path::Path;

use super::{MAX_SIZE, ParseError, yaml};
use crate::text;

/// The format of a bootstrap file.
pub enum Format {
    Json,
    Yaml,
    /// Protobuf's binary or text format. Reading either takes the schema of all Envoy's API.
    Protobuf,
}

impl Format {
    /// Envoy goes by the end of the file's name alone.
    pub fn of(path: &Path) -> Self {
        match &*path.extension().unwrap_or_default().to_string_lossy().to_lowercase() {
            "yaml" | "yml" => Self::Yaml,
            "pb" | "pb_text" => Self::Protobuf,
            _ => Self::Json,
        }
    }

    pub fn to_json<'a>(&self, content: &'a [u8]) -> Result<Cow<'a, [u8]>, ParseError> {
        match self {
            Self::Json => Ok(content.into()),
            Self::Yaml => match yaml::to_json(&text::decode(content), MAX_SIZE as usize)? {
                json if json == "null" => Err(ParseError::Incomplete),
                json => Ok(json.into_bytes().into()),
            },
            Self::Protobuf => Err(ParseError::Protobuf),
        }
    }
}
