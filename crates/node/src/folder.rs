//! Walks folders by descriptor, so that a link or a swapped folder cannot lead elsewhere.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::libc::{O_DIRECTORY, O_NOFOLLOW, O_PATH};

const MAX_ENTRIES: usize = 100_000;

/// An open folder.
pub struct Folder(File);

/// A path that names an open file itself, whatever has become of its own name.
pub fn pinned(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

impl Folder {
    /// Opens a folder that the operator has named. The path may lead through links.
    pub fn open(path: &Path) -> io::Result<Self> {
        OpenOptions::new().read(true).custom_flags(O_DIRECTORY).open(path).map(Self)
    }

    pub fn folder(&self, name: &str) -> io::Result<Self> {
        self.open_inside(name, O_DIRECTORY).map(Self)
    }

    /// A handle to an entry of any kind, which opens nothing. A link is not followed.
    pub fn entry(&self, name: &str) -> io::Result<File> {
        self.open_inside(name, O_PATH)
    }

    fn open_inside(&self, name: &str, flags: i32) -> io::Result<File> {
        OpenOptions::new()
            .read(true)
            .custom_flags(flags | O_NOFOLLOW)
            .open(pinned(&self.0).join(name))
    }

    pub fn names(&self) -> io::Result<Vec<String>> {
        let entries = fs::read_dir(pinned(&self.0))?.take(MAX_ENTRIES + 1);
        let names = entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
        let mut names = names.collect::<io::Result<Vec<_>>>()?;
        if names.len() > MAX_ENTRIES {
            return Err(io::Error::other("it has more than 100,000 entries"));
        }
        names.sort();
        Ok(names)
    }
}
