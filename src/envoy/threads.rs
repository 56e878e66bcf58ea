//! Reads what an Envoy's threads are doing from `/proc`.
//!
//! The main thread takes updates and answers pings, and the workers carry the traffic.

use std::collections::BTreeMap;
use std::time::Duration;
use std::{fs, io, thread};

use keeper_core::look::{Counters, Thread};
use keeper_host::procfs::{self, Stat, value};

/// A worker that is only busy returns to its event loop within a few samples.
const SAMPLES: u32 = 20;
const SAMPLE_PAUSE: Duration = Duration::from_millis(1);

/// The threads of one Envoy. The calls block.
pub struct Threads {
    pid: u32,
    /// The workers' ids, by their names in the statistics.
    workers: BTreeMap<String, u32>,
    /// Whether two listings have agreed. Workers start together, and then never change.
    are_all_known: bool,
    /// How often each worker had slept at the last look.
    sleeps: BTreeMap<u32, Option<u64>>,
}

impl Threads {
    pub fn new(pid: u32) -> Self {
        Self { pid, workers: BTreeMap::new(), are_all_known: false, sleeps: BTreeMap::new() }
    }

    /// What each worker is doing, or the main thread until there are workers.
    pub fn look(&mut self) -> io::Result<BTreeMap<String, Thread>> {
        if !self.are_all_known {
            let workers = workers(self.pid)?;
            self.are_all_known = !workers.is_empty() && workers == self.workers;
            self.workers = workers;
        }
        if self.workers.is_empty() {
            // A large configuration keeps a starting Envoy running for long, with no I/O.
            let main = match self.read(self.pid)? {
                Thread::Running(_) => Thread::Well,
                thread => thread,
            };
            return Ok([("main_thread".into(), main)].into());
        }
        let mut busy: Vec<u32> = self.workers.values().copied().collect();
        for _ in 0..SAMPLES {
            busy.retain(|id| self.waits_for_events(*id) != Some(true));
            if busy.is_empty() {
                break;
            }
            thread::sleep(SAMPLE_PAUSE);
        }
        let mut found = BTreeMap::new();
        for (name, &id) in &self.workers {
            let sleeps = self.sleeps_of(id);
            let has_woken = self.sleeps.insert(id, sleeps) != Some(sleeps);
            let thread = if busy.contains(&id) { self.read(id)? } else { Thread::Well };
            // A timer wakes a worker several times a second, unless a filter waits for its own events.
            let is_in_doubt = thread == Thread::Well && !has_woken;
            found.insert(
                name.clone(),
                if is_in_doubt { Thread::Asleep(Counters::default()) } else { thread },
            );
        }
        Ok(found)
    }

    fn sleeps_of(&self, id: u32) -> Option<u64> {
        value(&self.file(id, "status"), "voluntary_ctxt_switches:")
    }

    fn file(&self, id: u32, name: &str) -> String {
        procfs::text(&format!("{}/task/{id}/{name}", self.pid))
    }

    /// The result is `None` for a thread that runs, and where the kernel does not tell.
    fn waits_for_events(&self, id: u32) -> Option<bool> {
        let wchan = self.file(id, "wchan");
        (wchan.len() > 1).then(|| wchan.contains("ep_poll") || wchan.contains("epoll"))
    }

    fn read(&self, id: u32) -> io::Result<Thread> {
        let stat = Stat::parse(&self.file(id, "stat")).ok_or(io::ErrorKind::InvalidData)?;
        let counters = Counters {
            sleeps: self.sleeps_of(id).ok_or(io::ErrorKind::InvalidData)?,
            reads: value(&self.file(id, "io"), "syscr:").unwrap_or(0),
            user_ticks: stat.user_ticks,
            kernel_ticks: stat.kernel_ticks,
        };
        Ok(match (stat.state, self.waits_for_events(id)) {
            ('T' | 't', _) => Thread::Stopped(counters),
            ('R', _) => Thread::Running(counters),
            (_, Some(true)) => Thread::Well,
            (_, Some(false)) | ('D', None) => Thread::Blocked(counters),
            (_, None) => Thread::Asleep(counters),
        })
    }
}

/// The ids of the workers, which start only as an Envoy begins to serve.
pub fn workers(pid: u32) -> io::Result<BTreeMap<String, u32>> {
    let named = |(id, stat): (u32, Stat)| Some((stat.name.strip_prefix("wrk:")?.to_owned(), id));
    Ok(all(pid)?.into_iter().filter_map(named).collect())
}

pub fn are_stopped(pid: u32) -> io::Result<bool> {
    Ok(all(pid)?.iter().all(|(_, stat)| matches!(stat.state, 'T' | 't')))
}

fn all(pid: u32) -> io::Result<Vec<(u32, Stat)>> {
    let mut threads = Vec::new();
    for entry in fs::read_dir(format!("/proc/{pid}/task"))? {
        let entry = entry?;
        let id = entry.file_name().to_string_lossy().parse().ok();
        threads.extend(id.zip(Stat::parse(&fs::read_to_string(entry.path().join("stat"))?)));
    }
    Ok(threads)
}
