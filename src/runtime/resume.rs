//! Outliving the keeper: saves its state, and takes up what an earlier keeper saved.
//!
//! A crash and an upgrade take the same path, so each tests the other.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::time::{Duration, Instant};
use std::{env, io};

use nix::time::{ClockId, clock_gettime};

use crate::envoy::command::locate;
use crate::model::saved::{Clock, SavedState};
use crate::model::text::one_line;
use crate::sys::blocking::Workers;
use crate::sys::memory::memfd;
use crate::sys::process::{ExitStatus, Reaper};
use crate::sys::reexec::{self, Inheritance};

/// What a keeper that can take over prints, when `check-upgrade` asks it.
pub const CAN_TAKE_OVER: &str = "envoy-keeper can take over";
/// A keeper that has run for this long has ended a streak of crashes.
pub const STABLE_AFTER: Duration = Duration::from_millis(500);
/// So many crashes in a row are taken at once, and later ones wait longer and longer.
const FREE_CRASHES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const CHECK_TIMEOUT: Duration = Duration::from_secs(10);

/// The saved state of the keeper before this one, and the descriptors that it names.
pub struct Resumed {
    pub state: SavedState,
    pub descriptors: Descriptors,
    /// A stop signal reached it, and may not have been acted on.
    pub was_told_to_stop: bool,
}

/// Inherited descriptors, each of which is taken once.
pub struct Descriptors(HashMap<RawFd, OwnedFd>);

impl Descriptors {
    pub fn take<T: From<OwnedFd>>(&mut self, fd: RawFd) -> Option<T> {
        self.0.remove(&fd).map(T::from)
    }
}

impl Resumed {
    pub fn new(inherited: Inheritance) -> Result<Self, String> {
        Ok(Self {
            state: SavedState::parse(&inherited.json)?,
            descriptors: Descriptors(inherited.descriptors),
            was_told_to_stop: inherited.was_told_to_stop,
        })
    }

    /// The clock of the keeper that first started in this process.
    pub fn clock(&self) -> Clock {
        let now = Instant::now();
        let uptime = monotonic().saturating_sub(Duration::from_millis(self.state.started));
        Clock(now.checked_sub(uptime).unwrap_or(now))
    }
}

pub fn monotonic() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default()
}

/// Whether a keeper that keeps crashing should go on.
pub enum Recovery {
    Resume,
    /// It has been told to stop, and cannot be trusted to get through a drain.
    Exit,
}

/// Holds back a keeper that keeps crashing. Envoy serves meanwhile.
pub async fn back_off(streak: u32) -> Recovery {
    let Some(excess) = streak.checked_sub(FREE_CRASHES + 1) else { return Recovery::Resume };
    let end = Instant::now() + FIRST_PAUSE.saturating_mul(1 << excess.min(16)).min(LONGEST_PAUSE);
    while !reexec::is_stop_requested() {
        if Instant::now() >= end {
            return Recovery::Resume;
        }
        tokio::time::sleep(FIRST_PAUSE).await;
    }
    Recovery::Exit
}

/// Saves the state whenever it has changed.
#[derive(Default)]
pub struct Saver {
    /// The last state, and the cache's files that it names. They stay open for as long as it counts.
    last: Option<(SavedState, Vec<Rc<File>>)>,
}

impl Saver {
    pub fn save(&mut self, state: SavedState, files: Vec<Rc<File>>) -> io::Result<()> {
        if self.last.as_ref().is_none_or(|(last, _)| *last != state) {
            reexec::save(&serde_json::to_vec(&state)?, &state.descriptors())?;
            self.last = Some((state, files));
        }
        Ok(())
    }
}

/// The file now at the keeper's path, if it says that it can take over with this state and these
/// options.
pub async fn check_upgrade(reaper: Reaper) -> Result<PathBuf, String> {
    let mut arguments = env::args_os();
    let name = PathBuf::from(arguments.next().unwrap_or_default());
    let (program, before) = find(&name).await?;
    let failed = |error: io::Error| format!("cannot run {}: {error}", program.display());
    let state = reexec::saved_json().and_then(|json| memfd("state", &json)).map_err(failed)?;
    let mut command = Command::new(&program);
    let lead = ["check-upgrade".into(), format!("/dev/fd/{}", state.as_raw_fd()), "--".into()];
    command.args(lead.map(OsString::from)).args(arguments).env_remove("NOTIFY_SOCKET");
    let output = reaper
        .output(command, Some(state.as_raw_fd()), 1024, CHECK_TIMEOUT)
        .await
        .map_err(failed)?;
    if output.exit != ExitStatus::Code(0) || output.stdout.trim_ascii() != CAN_TAKE_OVER.as_bytes()
    {
        let said =
            one_line(output.stderr.lines().next().unwrap_or("it does not answer as a keeper"));
        return Err(format!("{} {}: {said}", program.display(), output.exit));
    }
    if find(&name).await?.1 != before {
        return Err(format!(
            "{} changed while it was checked; send SIGUSR2 again",
            program.display()
        ));
    }
    Ok(program)
}

/// The program that `name` stands for now, and what tells that file from another.
async fn find(name: &Path) -> Result<(PathBuf, (u64, i64, i64)), String> {
    static FINDERS: Workers = Workers::new(1);
    let wanted = name.to_owned();
    let look = move || {
        let program = locate(&wanted)?;
        let file = fs::metadata(&program).ok()?;
        Some((program, (file.ino(), file.ctime(), file.ctime_nsec())))
    };
    let found = FINDERS.run(CHECK_TIMEOUT, look).await.ok().flatten();
    found.ok_or_else(|| format!("{} is not a program that can be run", name.display()))
}
