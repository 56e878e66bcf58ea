//! Reads files that other programs write.

use std::fs::{self, Metadata, OpenOptions};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use keeper_core::file::FileError;
use keeper_core::source::TokenFileError;
use keeper_core::token::Token;

use crate::token_file;

/// Reads the tokens in a file, best first. A file with no token is an error.
pub fn read_tokens(path: &Path) -> Result<Vec<Token>, TokenFileError> {
    token_file::parse(&read(path, token_file::MAX_FILE)?)
}

/// A file's ctime. Unlike the time of modification, the ctime cannot be set back by `cp -p` or
/// `rsync`.
pub fn changed_at(metadata: &Metadata) -> SystemTime {
    let seconds = metadata.ctime().max(0);
    let nanoseconds = metadata.ctime_nsec();
    SystemTime::UNIX_EPOCH + Duration::new(seconds.cast_unsigned(), nanoseconds as u32)
}

/// Reads a regular file of at most `limit` bytes.
pub fn read(path: &Path, limit: u64) -> Result<Vec<u8>, FileError> {
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        return Err(FileError::NotRegular);
    }
    let mut bytes = Vec::new();
    if metadata.len() <= limit {
        // The file can become a FIFO, or grow, after its metadata has been read.
        let file = OpenOptions::new().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path)?;
        bytes.reserve_exact(metadata.len() as usize + 1);
        file.take(limit + 1).read_to_end(&mut bytes)?;
    }
    if metadata.len().max(bytes.len() as u64) > limit {
        return Err(FileError::TooLarge(limit));
    }
    Ok(bytes)
}
