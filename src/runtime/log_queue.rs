//! Writes log lines to standard error from a thread of its own, so that a stalled reader holds up
//! nobody. Lines that do not fit are dropped and counted.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use keeper_host::sync::locked;
use nix::sys::signal::SigSet;

use crate::process::signals::CRASHES;

const MAX_QUEUED: usize = 256 * 1024;

/// A handle to the queue.
#[derive(Clone, Default)]
pub struct LogQueue(Arc<(Mutex<Lines>, Condvar)>);

#[derive(Default)]
struct Lines {
    queued: VecDeque<Vec<u8>>,
    /// The size of the queued lines, and of the line that is being written.
    bytes: usize,
    dropped: u64,
}

impl LogQueue {
    /// `on_dropped` is told how many lines were lost, once standard error has taken all others.
    pub fn start(on_dropped: impl Fn(u64) + Send + 'static) -> io::Result<Self> {
        let queue = Self::default();
        let writer = queue.clone();
        // The writer's thread starts before the keeper blocks its signals, and must never receive
        // one.
        let write = move || {
            let mut blocked = SigSet::all();
            CRASHES.into_iter().for_each(|crash| blocked.remove(crash));
            blocked.thread_block().map(|()| writer.write_all(on_dropped))
        };
        thread::Builder::new().name("log".into()).spawn(write)?;
        Ok(queue)
    }

    /// Queues a line. The call waits up to `timeout` for room, and not at all once lines are being
    /// dropped.
    pub fn push(&self, line: Vec<u8>, timeout: Duration) {
        let (lines, changed) = &*self.0;
        let is_full = |lines: &mut Lines| lines.bytes >= MAX_QUEUED && lines.dropped == 0;
        let waited = changed.wait_timeout_while(locked(lines), timeout, is_full);
        let (mut lines, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if lines.bytes >= MAX_QUEUED {
            lines.dropped += 1;
        } else {
            lines.bytes += line.len();
            lines.queued.push_back(line);
            changed.notify_all();
        }
    }

    /// Waits until all is written, or `limit` has passed.
    pub fn flush(&self, limit: Duration) {
        let (lines, changed) = &*self.0;
        drop(changed.wait_timeout_while(locked(lines), limit, |lines| lines.bytes > 0));
    }

    fn write_all(&self, on_dropped: impl Fn(u64)) {
        let (lines, changed) = &*self.0;
        loop {
            let waited = changed.wait_while(locked(lines), |lines| lines.queued.is_empty());
            let line = waited.unwrap_or_else(PoisonError::into_inner).queued.pop_front();
            let line = line.unwrap_or_default();
            // A failure to write to standard error cannot be reported anywhere.
            let _ = io::stderr().write_all(&line);
            let mut lines = locked(lines);
            lines.bytes -= line.len();
            let dropped = if lines.bytes == 0 { std::mem::take(&mut lines.dropped) } else { 0 };
            drop(lines);
            changed.notify_all();
            if dropped > 0 {
                on_dropped(dropped);
            }
        }
    }
}

/// Each write is one line, and never waits.
impl Write for LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line.to_vec(), Duration::ZERO);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
