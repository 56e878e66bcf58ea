//! Starts the keeper again in the same process, after a crash or for an upgrade.
//!
//! A crash and an upgrade take the same path, so each tests the other.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use keeper_core::bootstrap::Bootstrap;
use keeper_core::policy::{FORGET_CRASH_AFTER, LONGEST_CRASH_PAUSE};
use keeper_core::saved::{Bootstraps, SavedDocument, SavedState};
use keeper_core::text::one_line;
use keeper_core::time::Moment;
use keeper_host::blocking::ThreadPool;
use nix::time::{ClockId, clock_gettime};

use crate::envoy::command::locate;
use crate::process::children::{self, ExitStatus, Reaper};
use crate::process::memory::contents;
use crate::process::reexec::{self, Inheritance};
use crate::process::signals;

/// What a keeper that can take over prints, when `check-upgrade` asks it.
pub const CAN_TAKE_OVER: &str = "envoy-keeper can take over";
/// After this many crashes, the keeper pauses before it starts again, and longer each time.
const FREE_CRASHES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
pub const PAUSE_WHILE_STOPPING: Duration = Duration::from_millis(500);
const CHECK_TIMEOUT: Duration = Duration::from_secs(10);

pub fn now() -> Moment {
    Moment::ZERO + clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default()
}

/// Holds back a keeper that keeps crashing. Envoy serves meanwhile, and a stop cuts the pause short.
pub fn back_off(inherited: &Inheritance) {
    if inherited.streak_while_stopping > FREE_CRASHES {
        return thread::sleep(PAUSE_WHILE_STOPPING);
    }
    let Some(excess) = inherited.streak.checked_sub(FREE_CRASHES + 1) else { return };
    let end =
        Instant::now() + FIRST_PAUSE.saturating_mul(1 << excess.min(16)).min(LONGEST_CRASH_PAUSE);
    while !signals::is_stop_requested() && Instant::now() < end {
        thread::sleep(FIRST_PAUSE);
    }
}

/// Whether the keeper has been told to stop, and has failed to start for as long as a stop may take.
pub fn must_give_up(inherited: &Inheritance, longest_stop: Duration) -> bool {
    let pauses = inherited.streak_while_stopping.checked_sub(FREE_CRASHES + 1);
    pauses.is_some_and(|count| PAUSE_WHILE_STOPPING * count >= longest_stop)
}

/// Forgets the keeper's crashes, one by one, for as long as it runs.
pub async fn forget_crashes() {
    tokio::time::sleep(FORGET_CRASH_AFTER).await;
    while reexec::note_stable() {
        tokio::time::sleep(FORGET_CRASH_AFTER).await;
    }
}

/// The bootstraps that `state` refers to.
pub fn read_bootstraps(state: &SavedState) -> Result<Bootstraps> {
    let read = |(digest, document): (&String, &SavedDocument)| {
        let text = match document {
            SavedDocument::Text(text) => text.clone().into_bytes(),
            SavedDocument::Descriptor(fd) => {
                contents(&reexec::inherited(*fd).context("it is gone")?)?
            }
        };
        Ok((digest.clone(), Bootstrap::clone(&Bootstrap::parse(&text)?.bootstrap)))
    };
    state
        .bootstraps
        .iter()
        .map(read)
        .collect::<Result<_>>()
        .context("a saved bootstrap cannot be read")
}

/// Returns the program now at the keeper's path, if that program says that it can take over with
/// this state and these options.
pub async fn check_upgrade(reaper: Reaper, state: Result<File>) -> Result<PathBuf> {
    let mut arguments = env::args_os();
    let state = state.context("cannot copy the state")?;
    let name = PathBuf::from(arguments.next().unwrap_or_default());
    let (program, before) = find(&name).await?;
    let shown = program.display();
    let mut command = children::command(&program);
    let lead = ["check-upgrade".into(), format!("/dev/fd/{}", state.as_raw_fd()), "--".into()];
    command.args(lead.map(OsString::from)).args(arguments).env_remove("NOTIFY_SOCKET");
    command.env(reexec::VARIABLE, "check");
    let output = reaper.output(command, Some(state.as_raw_fd()), CHECK_TIMEOUT).await;
    let output = output.with_context(|| format!("cannot run {shown}"))?;
    if output.exit != ExitStatus::Code(0) || output.stdout.trim_ascii() != CAN_TAKE_OVER.as_bytes()
    {
        let said = output.stderr.lines().next().unwrap_or("it does not answer as a keeper");
        bail!("{shown} {}: {}", output.exit, one_line(said));
    }
    ensure!(
        find(&name).await?.1 == before,
        "{shown} changed while it was checked; send SIGUSR2 again"
    );
    Ok(program)
}

/// Returns the program that `name` stands for now, with its inode and its time of change.
async fn find(name: &Path) -> Result<(PathBuf, (u64, i64, i64))> {
    static FINDERS: ThreadPool = ThreadPool::new(1);
    let wanted = name.to_owned();
    let look = move || {
        let program = locate(&wanted)?;
        let file = fs::metadata(&program).ok()?;
        Some((program, (file.ino(), file.ctime(), file.ctime_nsec())))
    };
    let found = FINDERS.run(CHECK_TIMEOUT, look).await.ok().flatten();
    found.ok_or_else(|| anyhow!("{} is not a program that can be run", name.display()))
}
