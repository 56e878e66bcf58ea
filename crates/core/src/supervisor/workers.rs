//! Whether an Envoy's workers turn, by `/proc` and by Envoy's own statistics, whose flush waits for
//! every worker (Envoy at 0035e40, `flushStats` in `source/server/server.cc`).
//!
//! Looks are counted, not timed, so that a pause of the whole machine harms nobody.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::look::{Counters, Statistics, Thread};

/// How many looks in a row must leave a worker in doubt, before the statistics are read.
const DOUBTS_UNTIL_READING: u32 = 2;
const STRIKES_UNTIL_STUCK: u32 = 4;
const STRIKES_UNTIL_KILLED: u32 = 7;
/// The CPU time, in hundredths of a second, that a worker must have had before it can be blamed.
const FAIR_TICKS: u64 = 25;

/// What is known of one Envoy's workers.
#[derive(Default, Serialize, Deserialize)]
pub struct Workers {
    count: usize,
    /// The workers that did not wait for events at the last look.
    doubted: BTreeMap<String, Doubt>,
    /// `server.uptime` at the last reading, while some worker is in doubt.
    uptime: Option<u64>,
    /// Each worker's `watchdog_mega_miss` at the last reading, and before the last flush.
    misses: BTreeMap<String, u64>,
    misses_before_flush: BTreeMap<String, u64>,
    received: u64,
    /// Whether clients' bytes were read between the last two readings.
    has_traffic: bool,
}

#[derive(Default, Serialize, Deserialize)]
struct Doubt {
    looks: u32,
    counters: Option<Counters>,
    has_read: bool,
    /// How many looks in a row have found that the worker does nothing, or only computes.
    strikes_in_proc: u32,
    /// How many readings in a row have found that the worker holds up the flush.
    strikes_in_statistics: u32,
}

impl Workers {
    pub fn on_looked(&mut self, threads: &BTreeMap<String, Thread>) {
        self.count = threads.len();
        self.doubted.retain(|name, _| threads.get(name).is_some_and(|now| *now != Thread::Well));
        for (name, thread) in threads.iter().filter(|(_, thread)| **thread != Thread::Well) {
            self.doubted.entry(name.clone()).or_default().on_looked(*thread);
        }
        if self.doubted.is_empty() {
            self.uptime = None;
            self.has_traffic = false;
        }
    }

    pub fn has_doubt(&self) -> bool {
        !self.doubted.is_empty()
    }

    pub fn needs_statistics(&self) -> bool {
        self.doubted.values().any(|doubt| doubt.looks >= DOUBTS_UNTIL_READING)
    }

    /// `reading` is `None` if Envoy has not answered.
    pub fn on_statistics(&mut self, reading: Option<&Statistics>) {
        let Some(reading) = reading else { return self.has_traffic = false };
        let uptimes = self.uptime.zip(reading.uptime);
        self.has_traffic = uptimes.is_some() && reading.received != self.received;
        match uptimes {
            Some((before, now)) if before == now => {
                for (name, doubt) in &mut self.doubted {
                    let before = self.misses_before_flush.get(name).copied().unwrap_or(0);
                    let has_missed = reading.mega_misses.get(name).is_some_and(|now| *now > before);
                    let may_serve = self.has_traffic && doubt.has_read;
                    doubt.strikes_in_statistics =
                        if has_missed && !may_serve { doubt.strikes_in_statistics + 1 } else { 0 };
                }
            }
            // A flush has waited for every worker.
            Some(_) => {
                self.misses_before_flush = std::mem::take(&mut self.misses);
                for doubt in self.doubted.values_mut() {
                    doubt.strikes_in_proc = 0;
                    doubt.strikes_in_statistics = 0;
                }
            }
            None => {}
        }
        self.uptime = reading.uptime.filter(|_| !self.doubted.is_empty());
        self.misses = reading.mega_misses.clone();
        self.received = reading.received;
    }

    /// Whether some workers are stuck, while others may serve.
    pub fn are_some_stuck(&self) -> bool {
        self.doubted.values().any(|doubt| doubt.strikes() >= STRIKES_UNTIL_STUCK)
            && !self.are_all_stuck()
    }

    pub fn are_all_stuck(&self) -> bool {
        self.all_have(STRIKES_UNTIL_STUCK)
    }

    /// Whether no worker has served for so long that the keeper kills this Envoy.
    pub fn are_stuck_for_good(&self) -> bool {
        self.all_have(STRIKES_UNTIL_KILLED)
    }

    fn all_have(&self, strikes: u32) -> bool {
        let stuck = self.doubted.values().filter(|doubt| doubt.strikes() >= strikes).count();
        stuck == self.count && stuck > 0 && !self.has_traffic
    }
}

impl Doubt {
    fn on_looked(&mut self, thread: Thread) {
        self.looks = self.looks.saturating_add(1);
        let now = match thread {
            Thread::Running(now) | Thread::Blocked(now) | Thread::Asleep(now) => now,
            Thread::Stopped(now) => return self.on_stopped(now),
            Thread::Well => return,
        };
        let Some(before) = self.counters else { return self.counters = Some(now) };
        let user = now.user_ticks.saturating_sub(before.user_ticks);
        let kernel = now.kernel_ticks.saturating_sub(before.kernel_ticks);
        // Not every call that reads is counted, but each spends time in the kernel.
        self.has_read = now.reads != before.reads || kernel > 1 + user / 50;
        match thread {
            _ if self.has_read || now.sleeps != before.sleeps => self.strikes_in_proc = 0,
            Thread::Asleep(_) => self.strikes_in_proc = 0,
            // A worker that is starved of CPU is judged once it has had its share.
            Thread::Running(_) if user < FAIR_TICKS => return,
            _ => self.strikes_in_proc += 1,
        }
        self.counters = Some(now);
    }

    /// A tool can throttle Envoy by stopping it again and again. Each stop counts as a sleep.
    fn on_stopped(&mut self, now: Counters) {
        let has_run = self.counters.replace(now).is_some_and(|before| before.sleeps != now.sleeps);
        self.has_read = false;
        self.strikes_in_proc = if has_run { 1 } else { self.strikes_in_proc + 1 };
    }

    fn strikes(&self) -> u32 {
        self.strikes_in_proc.max(self.strikes_in_statistics)
    }
}
