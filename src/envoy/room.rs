//! Whether a second Envoy has room to grow as large as the serving one, under every limit.
//!
//! A child starts its workers and gets its clients only after the handover has begun. A limit that
//! the child meets then costs requests. So each limit is checked before the child starts, and again
//! before the handover.

use std::os::fd::AsFd;
use std::sync::RwLock;
use std::{io, thread};

use keeper_host::procfs::{self, descriptors, limit, read_proc, value};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::cgroup::Cgroups;

const MIB: u64 = 1024 * 1024;
/// Envoy's code is in the page cache. The kernel can drop it from there, but Envoy then stalls.
const ROOM_FOR_CODE: u64 = 24 * MIB;
/// This much memory must be left for traffic and for the keeper, once both Envoys have their
/// configuration.
const MEMORY_RESERVE: u64 = 16 * MIB;
/// Envoy and the keeper start a few threads only when they need them.
const TASK_RESERVE: u64 = 3;
/// A child holds a few more descriptors than its parent, until the handover is over.
const DESCRIPTOR_RESERVE: u64 = 4;
/// The stacks of Envoy's threads are usually this large.
const STACK: usize = 8 * MIB as usize;

/// A limit that leaves too little room for a second Envoy. The message is a noun phrase.
#[derive(Debug, thiserror::Error)]
#[error("room under {limit} ({detail})")]
pub struct NoRoom {
    limit: String,
    detail: String,
}

/// What a process uses.
#[derive(Default)]
struct Usage {
    tasks: u64,
    descriptors: u64,
    heap: u64,
    data: u64,
    address_space: u64,
}

impl NoRoom {
    /// The cause and the remedy, for a second Envoy that has not been started.
    pub fn advice(&self) -> String {
        format!("a second Envoy has no {self}; raise the limit, or use --rotation in-place")
    }
}

/// Checks every limit. `child` is `None` until the second Envoy has been started.
pub async fn check(parent: u32, child: Option<u32>) -> Result<(), NoRoom> {
    let checked = read_proc("the limits", move || Ok(check_now(parent, child))).await;
    checked.unwrap_or_else(|error| {
        Err(NoRoom { limit: "the limits".into(), detail: format!("they cannot be read: {error}") })
    })
}

fn check_now(parent: u32, child: Option<u32>) -> Result<(), NoRoom> {
    let wanted = Usage::of(parent);
    let used = child.map(Usage::of).unwrap_or_default();
    let (memory, tasks) = match child {
        None => (memory_to_start(wanted.heap), wanted.tasks),
        Some(_) => (
            wanted.heap.saturating_sub(used.heap).max(MEMORY_RESERVE),
            wanted.tasks.saturating_sub(used.tasks),
        ),
    };
    // The cgroups are read at each check, since a process can be moved to another group.
    let cgroups = Cgroups::own();
    check_memory(&cgroups, memory)?;
    check_process_limits(&wanted, parent, child)?;
    check_open_files(wanted.descriptors)?;
    check_log()?;
    check_tasks(&cgroups, tasks + TASK_RESERVE)
}

/// The memory that a new Envoy needs if its heap grows to `heap`, and by a quarter more.
pub fn memory_to_start(heap: u64) -> u64 {
    heap + heap / 4 + ROOM_FOR_CODE
}

pub fn check_memory(cgroups: &Cgroups, needed: u64) -> Result<(), NoRoom> {
    let needed = needed / MIB;
    if let Some(limit) = cgroups.memory_limit() {
        let name = format!("the memory limit of {} MiB", limit.most / MIB);
        fits(&name, needed, limit.free / MIB, "MiB")?;
    }
    let available = value(&procfs::text("meminfo"), "MemAvailable:");
    available.map_or(Ok(()), |kib| fits("this machine's memory", needed, kib / 1024, "MiB"))
}

/// Checks the limits that each process has to itself. A child inherits the keeper's.
fn check_process_limits(wanted: &Usage, parent: u32, child: Option<u32>) -> Result<(), NoRoom> {
    let limits = procfs::text(&child.map_or("self/limits".into(), |pid| format!("{pid}/limits")));
    if let Some((soft, hard)) = limit(&limits, "Max open files") {
        // A recent Envoy raises its soft limit to the hard one, which the parent shows.
        let parents = limit(&procfs::text(&format!("{parent}/limits")), "Max open files");
        let will_raise = child.is_none() && parents.is_some_and(|(soft, hard)| soft == hard);
        let most = if will_raise { hard } else { soft };
        let needed = wanted.descriptors + DESCRIPTOR_RESERVE;
        fits("the limit on open files", needed, most, "descriptors")?;
    }
    for (row, name, needed) in [
        ("Max address space", "the limit on address space", wanted.address_space),
        ("Max data size", "the limit on data memory", wanted.data),
    ] {
        limit(&limits, row)
            .map_or(Ok(()), |(soft, _)| fits(name, needed / MIB, soft / MIB, "MiB"))?;
    }
    Ok(())
}

fn check_open_files(needed: u64) -> Result<(), NoRoom> {
    let counts = procfs::text("sys/fs/file-nr");
    let counts: Vec<u64> = counts.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    let [open, _, most] = counts[..] else { return Ok(()) };
    fits("this machine's limit on open files", needed, most.saturating_sub(open), "descriptors")
}

/// A child that cannot write its log waits with a lock that its parent's workers need too.
fn check_log() -> Result<(), NoRoom> {
    let stderr = io::stderr();
    let mut log = [PollFd::new(stderr.as_fd(), PollFlags::POLLOUT)];
    if poll(&mut log, PollTimeout::from(100_u8)) == Ok(0) {
        let detail = "nobody reads it".into();
        return Err(NoRoom { limit: "the buffer of standard error".into(), detail });
    }
    Ok(())
}

fn check_tasks(cgroups: &Cgroups, needed: u64) -> Result<(), NoRoom> {
    if let Some(limit) = cgroups.task_limit() {
        fits(&format!("the limit of {} tasks", limit.most), needed, limit.free, "threads")?;
    }
    // The user's limit, the machine's, and those of cgroups outside a container cannot be read.
    start_threads(needed).map_err(|error| NoRoom {
        limit: "a limit on tasks".into(),
        detail: format!("{needed} more threads cannot be started: {error}"),
    })
}

/// Starts `count` threads, and ends them once all of them exist.
fn start_threads(count: u64) -> io::Result<()> {
    let gate = RwLock::new(());
    let closed = gate.write();
    thread::scope(|scope| {
        let start =
            |_| thread::Builder::new().stack_size(STACK).spawn_scoped(scope, || drop(gate.read()));
        let started = (0..count).map(start).collect::<io::Result<Vec<_>>>();
        drop(closed);
        started?.into_iter().for_each(|thread| drop(thread.join()));
        Ok(())
    })
}

/// Whether a running Envoy has used up its descriptors, and so cannot accept. The call blocks.
pub fn is_out_of_descriptors(pid: u32) -> bool {
    let most = limit(&procfs::text(&format!("{pid}/limits")), "Max open files");
    let is_used_up = |count: u64| most.is_some_and(|(soft, _)| count + DESCRIPTOR_RESERVE > soft);
    // Listing them is slow, and the size of the kernel's table is an upper bound.
    let table = || value(&procfs::text(&format!("{pid}/status")), "FDSize:");
    procfs::told_descriptors(pid).or_else(table).is_none_or(is_used_up)
        && is_used_up(descriptors(pid))
}

fn fits(limit: &str, needed: u64, free: u64, unit: &str) -> Result<(), NoRoom> {
    if needed <= free {
        return Ok(());
    }
    let detail = format!("it needs about {needed} {unit}, and can have {free}");
    Err(NoRoom { limit: limit.into(), detail })
}

impl Usage {
    fn of(pid: u32) -> Self {
        let status = procfs::text(&format!("{pid}/status"));
        let figure = |key| value(&status, key).unwrap_or(0);
        Self {
            tasks: figure("Threads:"),
            descriptors: descriptors(pid),
            heap: figure("RssAnon:") * 1024,
            data: figure("VmData:") * 1024,
            address_space: figure("VmSize:") * 1024,
        }
    }
}
