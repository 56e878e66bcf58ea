//! Follows a path through its symbolic links, as this process or another one sees the files.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, open, openat2, readlinkat};
use nix::sys::stat::Mode;

use crate::file::changed_at;

/// Linux itself follows no more links than this.
const MAX_LINKS: usize = 40;

/// The root folder in which paths are looked up.
#[derive(Clone, Copy)]
pub enum Root {
    Own,
    /// The root of the process with this pid, which may be in a container.
    Of(u32),
}

impl Root {
    /// A handle to the file at `path`, which opens nothing and so cannot block on a FIFO.
    pub fn locate(self, path: &Path) -> io::Result<File> {
        self.locate_with(path, OFlag::empty())
    }

    /// Every folder, link and file that is looked up on the way to `path`, whether it exists or not.
    pub fn steps(self, path: &Path) -> io::Result<Vec<PathBuf>> {
        let mut steps = Vec::new();
        let mut targets = vec![std::path::absolute(path)?];
        for _ in 0..=MAX_LINKS {
            let Some(path) = targets.pop() else { return Ok(steps) };
            for step in path.ancestors().filter(|step| step.file_name().is_some()) {
                if !steps.iter().any(|seen| seen == step) {
                    targets.extend(self.target_of(step));
                    steps.push(step.to_owned());
                }
            }
        }
        Err(Errno::ELOOP.into())
    }

    /// When the file at `path` last changed, or a link or a folder on the way to that file did.
    /// A folder that has only gained or lost entries does not count.
    pub fn last_change(self, path: &Path) -> io::Result<SystemTime> {
        let mut latest = SystemTime::UNIX_EPOCH;
        for step in self.steps(path)? {
            let entry = self.locate_with(&step, OFlag::O_NOFOLLOW)?.metadata()?;
            // A new entry in a folder sets both of the folder's times. A rename sets only one.
            if !entry.is_dir() || entry.modified()? != changed_at(&entry) {
                latest = latest.max(changed_at(&entry));
            }
        }
        Ok(latest)
    }

    /// Where `link` leads, if it is a link.
    fn target_of(self, link: &Path) -> Option<PathBuf> {
        let handle = self.locate_with(link, OFlag::O_NOFOLLOW).ok()?;
        Some(link.with_file_name(readlinkat(&handle, "").ok()?))
    }

    fn locate_with(self, path: &Path, flags: OFlag) -> io::Result<File> {
        let flags = flags | OFlag::O_PATH | OFlag::O_CLOEXEC;
        let Self::Of(pid) = self else { return Ok(open(path, flags, Mode::empty())?.into()) };
        let root = PathBuf::from(format!("/proc/{pid}/root"));
        let how = OpenHow::new().flags(flags).resolve(ResolveFlag::RESOLVE_IN_ROOT);
        let handle = match openat2(File::open(&root)?, path, how) {
            // Linux has openat2 only from 5.6 on.
            Err(Errno::ENOSYS | Errno::EPERM) => {
                open(&root.join(path.strip_prefix("/").unwrap_or(path)), flags, Mode::empty())
            }
            handle => handle,
        };
        Ok(handle?.into())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn the_steps_of_a_path_include_the_target_of_every_link() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        fs::create_dir(path("real")).unwrap();
        symlink("real", path("outer")).unwrap();
        symlink(path("absent/file"), path("real/inner")).unwrap();
        for root in [Root::Own, Root::Of(std::process::id())] {
            let steps = root.steps(&path("outer/inner")).unwrap();
            for name in ["outer", "outer/inner", "real", "absent", "absent/file"] {
                assert!(steps.contains(&path(name)), "{name} is not in {steps:?}");
            }
            assert!(root.last_change(&path("outer/inner")).is_err());
        }
    }

    #[test]
    fn a_path_whose_links_never_end_is_an_error() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("inner")).unwrap();
        symlink("inner/../link", folder.path().join("link")).unwrap();
        assert!(Root::Own.steps(&folder.path().join("link")).is_err());
    }
}
