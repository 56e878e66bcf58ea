//! Passes Envoy's standard error on, without its token, in a small process of its own.
//!
//! Envoy's workers block while their log is not read. A separate process reads on while the keeper
//! is paused or restarts, and drops lines while nobody reads its own output.

use std::io::{self, BufRead, BufReader, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::SigSet;

use crate::model::token::Token;
use crate::sys::log_queue::LogQueue;
use crate::sys::memory::{contents, memfd};
use crate::sys::process::{Child, Reaper};

/// The name that makes this program the filter.
pub const NAME: &str = "envoy-log";
/// Envoy prints a bootstrap that it refuses on one line.
const MAX_LINE: usize = 1024 * 1024;
/// How long a slow reader may hold Envoy's log up, before lines are dropped.
const PATIENCE: Duration = Duration::from_millis(200);
/// The pause after a read that emptied the pipe. Waking a reader for each line slows Envoy down.
const GATHER: Duration = Duration::from_millis(10);

/// Envoy's log, read in batches.
struct Batches {
    was_emptied: bool,
}

impl Read for Batches {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.was_emptied {
            // The pause ends early if Envoy exits, since `poll` always reports a closed pipe.
            let stdin = io::stdin();
            let mut ended = [PollFd::new(stdin.as_fd(), PollFlags::empty())];
            let _ = poll(&mut ended, GATHER.as_millis() as u16);
        }
        let length = io::stdin().read(buffer)?;
        self.was_emptied = length < buffer.len();
        Ok(length)
    }
}

/// Starts the filter on `log`. The filter ends when Envoy does.
pub fn spawn(
    reaper: &Reaper,
    log: PipeReader,
    token: Option<&Token>,
    is_replacement: bool,
) -> io::Result<Child> {
    // The filter writes nothing to standard output, so that descriptor is free to carry the token.
    let token = memfd("token", token.map_or("", Token::expose).as_bytes())?;
    let mut command = Command::new("/proc/self/exe");
    command.args(is_replacement.then_some("--mid-line"));
    reaper.spawn_untied(command.arg0(NAME).env_clear().stdin(log).stdout(token))
}

/// The filter's `main`.
pub fn run() -> io::Result<()> {
    // Signals that are meant for the keeper can reach the filter by name or by cgroup.
    SigSet::all().thread_block()?;
    nix::sys::prctl::set_name(c"envoy-log")?;
    let secret = contents(&io::stdout().as_fd().try_clone_to_owned()?.into())?;
    let token = Token::new(&String::from_utf8_lossy(&secret));
    let queue = LogQueue::start(|count| {
        let _ = writeln!(
            io::stderr(),
            "{count} lines of Envoy's log were dropped, as nobody read them"
        );
    })?;
    let mut log = BufReader::new(Batches { was_emptied: false });
    if std::env::args_os().len() > 1 {
        // The filter before this one may have read half a line, and half the token with it.
        log.skip_until(b'\n')?;
    }
    loop {
        let mut line = Vec::new();
        if (&mut log).take(MAX_LINE as u64).read_until(b'\n', &mut line)? == 0 {
            queue.flush(Duration::from_secs(1));
            return Ok(());
        }
        let is_cut = line.len() == MAX_LINE && !line.ends_with(b"\n");
        if let Some(token) = &token {
            // Envoy prints its token in debug logs, and with a bootstrap that it refuses.
            line = token.redact(&String::from_utf8_lossy(&line)).into_bytes();
        }
        if is_cut {
            // The cut may have gone through the token.
            line.truncate(line.len().saturating_sub(secret.len()));
            line.extend(b"...\n");
            log.skip_until(b'\n')?;
        }
        queue.push(line, PATIENCE);
    }
}
