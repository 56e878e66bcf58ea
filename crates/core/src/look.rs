//! What `/proc` and Envoy's own statistics show of a running Envoy.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// One look at an Envoy in `/proc`.
#[derive(Debug, Clone, Default)]
pub struct Look {
    /// The workers, by their names in the statistics, such as `worker_0`. Until there are workers,
    /// the main thread stands in for them.
    pub threads: BTreeMap<String, Thread>,
    /// The listeners that have listened, and no longer do.
    pub closed: Vec<String>,
    /// A listener whose unix socket has lost its file.
    pub without_file: Option<String>,
    pub is_out_of_descriptors: bool,
}

/// What a thread is doing.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Thread {
    /// The thread waits for events, or has yet to finish Envoy's start.
    Well,
    /// A signal or a debugger has stopped the thread.
    Stopped(Counters),
    /// The thread runs, or wants to.
    Running(Counters),
    /// The thread sleeps outside its event loop.
    Blocked(Counters),
    /// The thread sleeps, and `/proc` does not show whether that is in its event loop.
    Asleep(Counters),
}

/// What a thread has done since it started.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    pub sleeps: u64,
    /// The calls of `read` and `readv`. The count stays 0 where the kernel does not show it.
    pub reads: u64,
    pub user_ticks: u64,
    pub kernel_ticks: u64,
}

/// One reading of the statistics that tell of workers and of load.
#[derive(Debug, Clone, Default)]
pub struct Statistics {
    /// `server.uptime`, which moves with each flush. A flush waits for every worker.
    pub uptime: Option<u64>,
    /// Each worker's `watchdog_mega_miss`.
    pub mega_misses: BTreeMap<String, u64>,
    /// The bytes that clients have sent.
    pub received: u64,
    pub connections: u64,
    /// The connections that a limit has turned away.
    pub refused: u64,
    /// The overload manager's actions and load-shed points that are in force.
    pub overload_actions: Vec<String>,
    pub clusters: u64,
}

/// Why the statistics could not be read.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum NoStatistics {
    /// Envoy took the connection and closed it unanswered, as it does at its global limit.
    TurnedAway,
    Unanswered,
}

/// Which of the settings that bear on these statistics a bootstrap has.
#[derive(Debug, Clone, Copy, Default)]
pub struct Mentions {
    /// An overload manager, a limit on connections, or a runtime layer that could set one.
    pub limits: bool,
    pub stats_matcher: bool,
}

impl Mentions {
    /// A word in the wrong place only costs a few readings, so the text is not parsed.
    pub fn of(text: &str) -> Self {
        let plain = text.to_ascii_lowercase().replace('_', "");
        let limits = ["overload", "connectionlimit", "adminlayer", "disklayer", "rtdslayer"];
        Self {
            limits: limits.iter().any(|word| plain.contains(word)),
            stats_matcher: plain.contains("statsmatcher"),
        }
    }

    pub fn or(self, other: Self) -> Self {
        Self {
            limits: self.limits || other.limits,
            stats_matcher: self.stats_matcher || other.stats_matcher,
        }
    }
}
