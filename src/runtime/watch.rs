//! Tells when files are written or replaced: in place, by rename, behind a link or with a folder.
//!
//! Each file has a thread of its own, so that a hung file system stalls nothing but that file.

use std::ffi::OsString;
use std::hash::{DefaultHasher, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use keeper_core::policy::{FILE_POLL, FILE_SETTLES};
use keeper_host::root::Root;
use keeper_host::sync::locked;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};

const FAST_POLL: Duration = Duration::from_millis(200);
/// A token's file is rarely larger, and a file of this size is cheap to read at each poll.
const SMALL_FILE: u64 = 4096;
/// How long the keeper's start waits for the first reading of the files.
const FIRST_READING: Duration = Duration::from_secs(5);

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
/// A file's device, inode, length and time of change, and a hash of it if it is small.
type FileVersion = (u64, u64, u64, i64, i64, u64);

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
        let settled = self.faulty_since.is_some_and(|since| since.elapsed() >= FILE_SETTLES);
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

    /// Reports every write to the file, for ever. `arm` tells whether `touches` will show every
    /// write.
    fn follow(&mut self, arm: impl Fn(&Path) -> bool, touches: &Receiver<()>, report: impl Fn(T)) {
        let mut written = false;
        let mut is_armed = false;
        let mut changed = true;
        loop {
            // The watch is armed before the file is read, so that no write falls between the two.
            // Arming happens only after a change, since watching a folder costs more as more
            // keepers watch it.
            if changed || !is_armed || self.faulty_since.is_some() {
                is_armed = arm(&self.path);
                self.look(written).into_iter().for_each(&report);
            }
            let is_settled = is_armed && self.faulty_since.is_none();
            written = touches.recv_timeout(if is_settled { FILE_POLL } else { FAST_POLL }).is_ok();
            changed = written || version_of(&self.path) != self.version;
        }
    }
}

/// The time alone can stand still, as on a network file system, or for a writer that maps the file.
fn version_of(path: &Path) -> Option<FileVersion> {
    let file = fs::metadata(path).ok()?;
    let mut hash = DefaultHasher::new();
    if file.len() <= SMALL_FILE {
        hash.write(&keeper_host::file::read(path, SMALL_FILE).unwrap_or_default());
    }
    Some((file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec(), hash.finish()))
}

/// Returns what each file holds now, and reports every later writing of one. A file that is slow
/// to read is left out, and reported when it has been read.
pub fn watch<T: Send + 'static>(
    files: Vec<Watched<T>>,
    report: impl Fn(T) + Clone + Send + 'static,
) -> io::Result<Vec<T>> {
    if files.is_empty() {
        return Ok(Vec::new());
    }
    let (wakers, touches): (Vec<_>, Vec<_>) = files.iter().map(|_| mpsc::sync_channel(1)).unzip();
    let watcher = Watcher::start(wakers)?;
    let (first_reading, readings) = mpsc::sync_channel(0);
    for (index, (mut file, touches)) in files.into_iter().zip(touches).enumerate() {
        let watcher = watcher.clone();
        let first_reading = first_reading.clone();
        let report = report.clone();
        thread::Builder::new().name("file".into()).spawn(move || {
            file.has_changed();
            let (Ok(first) | Err(first)) = (file.read)(&file.path);
            if let Err(mpsc::SendError((_, late))) = first_reading.send((index, first)) {
                report(late);
            }
            drop(first_reading);
            file.follow(|path| watcher.arm(index, path), &touches, report);
        })?;
    }
    drop(first_reading);
    let end = Instant::now() + FIRST_READING;
    let next = || readings.recv_timeout(end.saturating_duration_since(Instant::now())).ok();
    let mut first: Vec<(usize, T)> = std::iter::from_fn(next).collect();
    first.sort_by_key(|(index, _)| *index);
    Ok(first.into_iter().map(|(_, reading)| reading).collect())
}

/// Wakes a file's thread when one of its names is touched. A user has few inotify instances, so
/// all files share one.
struct Watcher {
    /// There is no instance where the user's limit has been reached.
    inotify: Option<Inotify>,
    triggers: Mutex<Vec<Trigger>>,
    wakers: Vec<SyncSender<()>>,
}

struct Trigger {
    watch: WatchDescriptor,
    /// The name of an entry in a watched folder, or `None` for the file itself.
    name: Option<OsString>,
    file: usize,
}

impl Watcher {
    fn start(wakers: Vec<SyncSender<()>>) -> io::Result<Arc<Self>> {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC).inspect_err(|error| {
            tracing::info!("inotify is not available ({error}); polling files");
        });
        let watcher = Arc::new(Self { inotify: inotify.ok(), triggers: Mutex::default(), wakers });
        let shared = watcher.clone();
        thread::Builder::new().name("inotify".into()).spawn(move || shared.wake_files())?;
        Ok(watcher)
    }

    fn wake_files(&self) {
        while let Some(inotify) = &self.inotify {
            for event in inotify.read_events().unwrap_or_default() {
                let hit =
                    |trigger: &&Trigger| trigger.watch == event.wd && trigger.name == event.name;
                for trigger in locked(&self.triggers).iter().filter(hit) {
                    // If a wake-up is waiting already, it covers this event too.
                    let _ = self.wakers[trigger.file].try_send(());
                }
            }
        }
    }

    /// Watches a file and every name on the way to it. The result is false if polling must stand
    /// in.
    fn arm(&self, file: usize, path: &Path) -> bool {
        let Some(inotify) = &self.inotify else { return false };
        let Ok(steps) = Root::Own.steps(path) else { return false };
        let renamed = AddWatchFlags::IN_CREATE | AddWatchFlags::IN_DELETE | AddWatchFlags::IN_MOVE;
        let mut fresh = Vec::new();
        let mut is_complete = true;
        let mut add = |path: &Path, flags, name| match inotify.add_watch(path, flags) {
            Ok(watch) => fresh.push(Trigger { watch, name, file }),
            Err(error) => is_complete &= error != nix::Error::ENOSPC,
        };
        for step in steps {
            if let (Some(folder), Some(name)) = (step.parent(), step.file_name()) {
                add(folder, renamed, Some(name.to_owned()));
            }
        }
        if path.is_file() {
            add(path, AddWatchFlags::IN_CLOSE_WRITE, None);
        }
        let mut triggers = locked(&self.triggers);
        let old: Vec<Trigger> = triggers.extract_if(.., |trigger| trigger.file == file).collect();
        triggers.extend(fresh);
        for old in old.iter().filter(|old| triggers.iter().all(|kept| kept.watch != old.watch)) {
            // The call fails if the kernel has dropped the watch along with its file.
            let _ = inotify.rm_watch(old.watch);
        }
        is_complete
    }
}
