//! Reads and watches files that other programs write.

use std::fs::{self, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Why a file cannot be read, in words that follow its name.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Unreadable {
    #[error("does not exist; create it or correct the path")]
    Missing,
    #[error("is not a regular file; replace it with one")]
    NotRegular,
    #[error("is larger than {} MiB; check that it is the right file", .0 >> 20)]
    TooLarge(u64),
    #[error("cannot be read: {0}; check its owner and mode")]
    Io(String),
}

impl From<io::Error> for Unreadable {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::Missing,
            _ => Self::Io(error.to_string()),
        }
    }
}

pub fn read(path: &Path, limit: u64) -> Result<Vec<u8>, Unreadable> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(Unreadable::NotRegular);
    }
    let mut bytes = Vec::new();
    if metadata.len() <= limit {
        // The path can become a FIFO, or grow, after the look above.
        let file = OpenOptions::new().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path)?;
        file.take(limit + 1).read_to_end(&mut bytes)?;
    }
    if metadata.len().max(bytes.len() as u64) > limit {
        return Err(Unreadable::TooLarge(limit));
    }
    Ok(bytes)
}
