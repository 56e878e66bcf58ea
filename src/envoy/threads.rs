//! Tells a busy Envoy from a frozen one, by what `/proc` shows of its threads.
//!
//! The main thread takes updates and answers pings, and the workers carry the traffic.

use std::collections::HashMap;
use std::{fs, io};

use crate::sys::procfs::{Stat, read_proc, value};

/// A thread that uses this much CPU time, with next to none in the kernel, does no I/O.
const SPINNING_TICKS: u64 = 10;
/// A running worker with less CPU time than this has had no fair chance to answer a ping.
const STARVED_TICKS: u64 = 25;

/// An Envoy's threads at one moment, by their ids.
pub struct Threads(HashMap<u32, Thread>);

struct Thread {
    is_worker: bool,
    is_main: bool,
    /// The letter that `ps` shows for the thread's state.
    state: char,
    /// Whether the thread sleeps in its event loop, or `None` where the kernel does not tell.
    waits_for_events: Option<bool>,
    sleeps: u64,
    user_ticks: u64,
    kernel_ticks: u64,
}

impl Threads {
    pub async fn of(pid: u32) -> Option<Self> {
        read_proc(move || Self::read(pid)).await
    }

    fn read(pid: u32) -> io::Result<Self> {
        let mut threads = HashMap::new();
        for entry in fs::read_dir(format!("/proc/{pid}/task"))? {
            let Ok(id) = entry?.file_name().to_string_lossy().parse() else { continue };
            let file = |name| fs::read_to_string(format!("/proc/{pid}/task/{id}/{name}"));
            let wchan = file("wchan").unwrap_or_default();
            let thread = Thread::parse(id == pid, &file("stat")?, &file("status")?, &wchan);
            threads.insert(id, thread.ok_or(io::ErrorKind::InvalidData)?);
        }
        Ok(Self(threads))
    }

    /// Counts the workers, which start only as an Envoy begins to serve.
    pub fn workers(&self) -> usize {
        self.0.values().filter(|thread| thread.is_worker).count()
    }

    /// Whether a worker has nothing to do.
    pub fn has_idle_worker(&self, before: &Self) -> bool {
        self.workers_since(before).any(|(now, then)| {
            now.waits_for_events.unwrap_or(now.state == 'S' && now.sleeps != then.sleeps)
        })
    }

    /// Whether a worker has wanted the CPU ever since `before`, and got little of it.
    pub fn has_starved_worker(&self, before: &Self) -> bool {
        let ticks = |thread: &Thread| thread.user_ticks + thread.kernel_ticks;
        self.workers_since(before).any(|(now, then)| {
            now.state == 'R'
                && now.sleeps == then.sleeps
                && ticks(now) < ticks(then) + STARVED_TICKS
        })
    }

    fn workers_since<'a>(
        &'a self,
        before: &'a Self,
    ) -> impl Iterator<Item = (&'a Thread, &'a Thread)> {
        let workers = self.0.iter().filter(|(_, now)| now.is_worker);
        workers.filter_map(|(id, now)| Some((now, before.0.get(id)?)))
    }

    pub fn is_stopped(&self) -> bool {
        self.0.values().all(Thread::is_stopped)
    }

    /// Whether a worker has run its event loop since `before`. Until there are workers, any
    /// activity of the main thread counts. The result is `None` if the threads got too little CPU
    /// time to tell.
    pub fn has_run_since(&self, before: &Self) -> Option<bool> {
        let has_workers = self.workers() > 0;
        let judged =
            self.0.iter().filter(|(_, now)| if has_workers { now.is_worker } else { now.is_main });
        let verdicts: Vec<Option<bool>> = judged
            .map(|(id, now)| match before.0.get(id) {
                _ if now.is_stopped() => Some(false),
                Some(then) if has_workers || now.state != 'R' => now.runs_its_loop(then),
                _ => Some(true),
            })
            .collect();
        [Some(true), None]
            .into_iter()
            .find(|verdict| verdicts.contains(verdict))
            .unwrap_or(Some(false))
    }
}

impl Thread {
    fn parse(is_main: bool, stat: &str, status: &str, wchan: &str) -> Option<Self> {
        let Stat { name, state, user_ticks, kernel_ticks, .. } = Stat::parse(stat)?;
        Some(Self {
            is_worker: name.starts_with("wrk:"),
            is_main,
            state,
            waits_for_events: (wchan.len() > 1)
                .then(|| wchan.contains("ep_poll") || wchan.contains("epoll")),
            sleeps: value(status, "voluntary_ctxt_switches:")?,
            user_ticks,
            kernel_ticks,
        })
    }

    fn is_stopped(&self) -> bool {
        matches!(self.state, 'T' | 't')
    }

    /// A thread is stuck if it stays blocked, or spins without I/O. A saturated thread is not
    /// stuck.
    fn runs_its_loop(&self, then: &Self) -> Option<bool> {
        let user = self.user_ticks.saturating_sub(then.user_ticks);
        let kernel = self.kernel_ticks.saturating_sub(then.kernel_ticks);
        match self.state {
            _ if self.waits_for_events == Some(true) || self.sleeps != then.sleeps => Some(true),
            // Interrupts are charged to the thread too: a stray tick, and about one in a hundred.
            'R' if kernel > 1 + user / 50 => Some(true),
            'R' if user < SPINNING_TICKS => None,
            _ => Some(false),
        }
    }
}
