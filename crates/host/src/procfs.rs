//! Reads the small files of `/proc`.
//!
//! Each function picks out only the fields that the keeper needs. Sandboxes such as gVisor leave
//! many others out, and a parser that wants a whole file would get nothing there.

use std::fs::{self, File};
use std::io::{self, Read};
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::blocking::ThreadPool;

/// The fields that the keeper needs from the `stat` file of a process or a thread.
pub struct Stat {
    pub name: String,
    /// The letter that `ps` shows for the state.
    pub state: char,
    pub parent: u32,
    pub user_ticks: u64,
    pub kernel_ticks: u64,
    /// When the process or the thread started, in ticks since the machine's boot.
    pub start_ticks: u64,
}

impl Stat {
    pub fn parse(text: &str) -> Option<Self> {
        // The name can hold spaces and brackets, but no later field can.
        let (name, rest) = text.split_once(" (")?.1.rsplit_once(") ")?;
        let fields: Vec<&str> = rest.split(' ').collect();
        let number = |index: usize| fields.get(index)?.parse().ok();
        Some(Self {
            name: name.into(),
            state: rest.chars().next()?,
            parent: fields.get(1)?.parse().ok()?,
            user_ticks: number(11)?,
            kernel_ticks: number(12)?,
            start_ticks: number(19)?,
        })
    }
}

/// Runs `read` off the loop's thread. Callers carry on without `what`, so a failure is logged here.
pub async fn read_proc<T: Send + 'static>(
    what: &str,
    read: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    static READERS: ThreadPool = ThreadPool::new(3);
    let result = READERS.run(Duration::from_secs(10), read).await.flatten();
    result.inspect_err(|error| tracing::debug!("cannot read {what} in /proc: {error}"))
}

/// The text of `/proc/NAME`, which is empty if that file cannot be read.
pub fn text(name: &str) -> String {
    // Such a file shows no size, so without room it would be read a few bytes at a time.
    let mut text = String::with_capacity(4096);
    File::open(format!("/proc/{name}"))
        .and_then(|file| file.take(u64::MAX).read_to_string(&mut text))
        .inspect_err(|error| tracing::debug!("cannot read /proc/{name}: {error}"))
        .map_or(String::new(), |_| text)
}

/// The number behind `key`, in a file whose lines each have a key and a value.
pub fn value(table: &str, key: &str) -> Option<u64> {
    table.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == key).then(|| words.next()?.parse().ok())?
    })
}

/// The soft and the hard limit in a row of `/proc/PID/limits`.
pub fn limit(limits: &str, row: &str) -> Option<(u64, u64)> {
    let words = limits.lines().find_map(|line| line.strip_prefix(row))?.split_whitespace();
    let mut numbers = words.map(|word| word.parse().unwrap_or(u64::MAX));
    numbers.next().zip(numbers.next())
}

/// How many descriptors a process has open.
pub fn descriptors(pid: u32) -> u64 {
    let list = || fs::read_dir(format!("/proc/{pid}/fd")).map_or(0, Iterator::count);
    told_descriptors(pid).unwrap_or_else(|| list() as u64)
}

/// From Linux 6.2 the folder's size is that count, also where the folder cannot be listed.
pub fn told_descriptors(pid: u32) -> Option<u64> {
    Some(fs::metadata(format!("/proc/{pid}/fd")).ok()?.len()).filter(|count| *count > 0)
}

/// The signals that wait for a process which blocks them. Some sandboxes do not show them.
pub fn pending_signals(pid: u32) -> Option<Vec<Signal>> {
    signals(pid, "ShdPnd:")
}

pub fn blocked_signals(pid: u32) -> Option<Vec<Signal>> {
    signals(pid, "SigBlk:")
}

fn signals(pid: u32, key: &str) -> Option<Vec<Signal>> {
    let status = text(&format!("{pid}/status"));
    let mask = status.lines().find_map(|line| line.strip_prefix(key))?;
    let mask = u64::from_str_radix(mask.trim(), 16).ok()?;
    Some(Signal::iterator().filter(|signal| mask & (1 << (*signal as u32 - 1)) != 0).collect())
}
