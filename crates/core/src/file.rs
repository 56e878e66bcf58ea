//! What can go wrong with reading a file.

use std::io;

use serde::{Deserialize, Serialize};

/// Why a file cannot be read. The message follows the file's name.
#[derive(Debug, Clone, PartialEq, thiserror::Error, Serialize, Deserialize)]
pub enum FileError {
    #[error("does not exist; create it or correct the path")]
    Missing,
    #[error("is not a regular file; replace it with one")]
    NotRegular,
    #[error("is larger than {} MiB; check that it is the right file", .0 >> 20)]
    TooLarge(u64),
    #[error("cannot be read: {0}; check its owner and mode")]
    Io(String),
}

impl From<io::Error> for FileError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::Missing,
            _ => Self::Io(error.to_string()),
        }
    }
}
