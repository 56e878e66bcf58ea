//! Tells when files are written or replaced: in place, by rename, behind a link or with a folder.
//!
//! It runs on its own thread, so that a hung file system cannot stall the relay.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};

/// Behind inotify, for network file systems and for writers that keep the file open.
const SLOW_POLL: Duration = Duration::from_secs(2);
const FAST_POLL: Duration = Duration::from_millis(200);
/// Nomad leaves a file empty for a third of a second as it rewrites it, which is no news.
const SETTLE: Duration = Duration::from_millis(600);
const MAX_LINKS: u32 = 16;

/// A file to watch, and how to read it.
pub struct Watched<T> {
    path: PathBuf,
    read: Reader<T>,
    version: Option<FileVersion>,
    /// When the file was first seen in a faulty state that has not been reported yet.
    faulty_since: Option<Instant>,
}

/// An `Err` is a state that a writer may be passing through, so it is reported only if it lasts.
type Reader<T> = Box<dyn Fn(&Path) -> Result<T, T> + Send>;
/// Device, inode, length and time of change.
type FileVersion = (u64, u64, u64, i64, i64);

impl<T> Watched<T> {
    pub fn new(path: &Path, read: impl Fn(&Path) -> Result<T, T> + Send + 'static) -> Self {
        Self { path: path.to_owned(), read: Box::new(read), version: None, faulty_since: None }
    }

    /// Notes the file's version, and tells whether it differs from the last.
    fn has_changed(&mut self) -> bool {
        let version = version_of(&self.path);
        std::mem::replace(&mut self.version, version) != version
    }

    fn look(&mut self, written: bool) -> Option<T> {
        let settled = self.faulty_since.is_some_and(|since| since.elapsed() >= SETTLE);
        if !(self.has_changed() || written || settled) {
            return None;
        }
        match (self.read)(&self.path) {
            Err(_) if !settled => {
                self.faulty_since.get_or_insert_with(Instant::now);
                None
            }
            Ok(reading) | Err(reading) => {
                self.faulty_since = None;
                Some(reading)
            }
        }
    }
}

fn version_of(path: &Path) -> Option<FileVersion> {
    let file = fs::metadata(path).ok()?;
    Some((file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}

/// Returns what each file holds now, and reports every later writing of one.
pub fn watch<T: 'static>(
    mut files: Vec<Watched<T>>,
    report: impl Fn(T) + Send + 'static,
) -> io::Result<Vec<T>> {
    let first = files.iter_mut().map(|file| {
        file.has_changed();
        let (Ok(reading) | Err(reading)) = (file.read)(&file.path);
        reading
    });
    let first = first.collect();
    if files.is_empty() {
        return Ok(first);
    }
    let mut watcher = Watcher::new();
    thread::Builder::new().name("watch".into()).spawn(move || {
        let (mut written, mut complete, mut changed) = (HashSet::new(), false, true);
        loop {
            // Armed before reading, so that no write falls between the two, and only after a
            // change: watching a folder costs the more, the more keepers watch it.
            if changed || !complete {
                complete = watcher.arm(files.iter().map(|file| file.path.as_path()));
            }
            for (index, file) in files.iter_mut().enumerate() {
                if let Some(reading) = file.look(written.contains(&index)) {
                    report(reading);
                }
            }
            let calm = complete && files.iter().all(|file| file.faulty_since.is_none());
            written = watcher.wait(if calm { SLOW_POLL } else { FAST_POLL });
            changed = !written.is_empty()
                || files.iter().any(|file| version_of(&file.path) != file.version);
        }
    })?;
    Ok(first)
}

/// Wakes the thread when a watched name is touched.
struct Watcher {
    /// Absent where the user's inotify instances are used up.
    inotify: Option<Inotify>,
    triggers: Vec<Trigger>,
}

struct Trigger {
    watch: WatchDescriptor,
    /// The entry of a watched folder, or none for the file itself.
    name: Option<OsString>,
    file: usize,
}

impl Watcher {
    fn new() -> Self {
        let inotify =
            Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).inspect_err(|error| {
                tracing::info!("inotify is not available ({error}); polling files");
            });
        Self { inotify: inotify.ok(), triggers: Vec::new() }
    }

    /// Watches each file and every name on the way to it. False if polling must stand in.
    fn arm<'a>(&mut self, paths: impl Iterator<Item = &'a Path>) -> bool {
        let Some(inotify) = &self.inotify else { return false };
        let renamed = AddWatchFlags::IN_CREATE | AddWatchFlags::IN_DELETE | AddWatchFlags::IN_MOVE;
        let mut complete = true;
        let mut triggers = Vec::new();
        for (file, path) in paths.enumerate() {
            let mut add = |path: &Path, flags, name| match inotify.add_watch(path, flags) {
                Ok(watch) => triggers.push(Trigger { watch, name, file }),
                Err(error) => complete &= error != nix::Error::ENOSPC,
            };
            for step in steps(path, MAX_LINKS) {
                if let (Some(folder), Some(name)) = (step.parent(), step.file_name()) {
                    add(folder, renamed, Some(name.to_owned()));
                }
            }
            if path.is_file() {
                add(path, AddWatchFlags::IN_CLOSE_WRITE, None);
            }
        }
        for old in &self.triggers {
            if !triggers.iter().any(|new| new.watch == old.watch) {
                // It fails if the kernel has dropped the watch along with its file.
                let _ = inotify.rm_watch(old.watch);
            }
        }
        self.triggers = triggers;
        complete
    }

    /// The files that were touched, or none once `limit` has passed.
    fn wait(&self, limit: Duration) -> HashSet<usize> {
        let mut touched = HashSet::new();
        let Some(inotify) = &self.inotify else {
            thread::sleep(limit);
            return touched;
        };
        let start = Instant::now();
        while let Some(left) = limit.checked_sub(start.elapsed()).filter(|_| touched.is_empty()) {
            let timeout = PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX);
            if poll(&mut [PollFd::new(inotify.as_fd(), PollFlags::POLLIN)], timeout) == Ok(0) {
                break;
            }
            for event in inotify.read_events().unwrap_or_default() {
                let hit = |it: &&Trigger| it.watch == event.wd && it.name == event.name;
                touched.extend(self.triggers.iter().filter(hit).map(|trigger| trigger.file));
            }
        }
        touched
    }
}

/// Every path that is looked up on the way to `path`, through at most `links` links.
fn steps(path: &Path, links: u32) -> Vec<PathBuf> {
    let path = std::path::absolute(path).unwrap_or_default();
    let mut found: Vec<PathBuf> = path.ancestors().map(Path::to_owned).collect();
    let link = path.ancestors().find_map(|step| {
        let target = step.parent()?.join(fs::read_link(step).ok()?);
        Some(target.join(path.strip_prefix(step).ok()?).components().collect::<PathBuf>())
    });
    if let Some(target) = link.filter(|_| links > 0) {
        found.extend(steps(&target, links - 1));
    }
    found
}
