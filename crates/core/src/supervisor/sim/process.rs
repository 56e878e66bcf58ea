//! A simulated Envoy process.

use crate::ids::{EnvoyId, StreamId};
use crate::look::{Counters, Look, NoStatistics, Statistics, Thread};
use crate::time::Moment;
use crate::token::Token;

const WORKERS: [&str; 2] = ["worker_0", "worker_1"];

/// An Envoy's stream, as the relay has it.
#[derive(Default, Clone)]
pub enum Stream {
    #[default]
    Closed,
    /// The stream waits in the relay.
    Waiting(StreamId),
    /// The stream goes to Consul, with this token.
    Open(StreamId, Option<Token>, Stage),
    /// The relay answers the stream from its cache.
    Replay { id: StreamId, is_acknowledged: bool },
}

/// How far a stream to Consul has got.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Connecting,
    Connected,
    Answered,
    /// Envoy has refused the update, or has got only a part of its configuration.
    Incomplete,
    Configured,
}

impl Stream {
    pub fn id(&self) -> Option<StreamId> {
        match self {
            Self::Closed => None,
            Self::Waiting(id) | Self::Open(id, ..) | Self::Replay { id, .. } => Some(*id),
        }
    }

    pub fn is_open(&self) -> bool {
        matches!(self, Self::Open(..))
    }
}

/// Which of an Envoy's threads run.
#[derive(Default, Clone, Copy, PartialEq)]
pub enum Threads {
    #[default]
    Running,
    MainThreadBusy,
    OneWorkerStuck,
    AllWorkersStuck,
    /// Every worker loops in a filter that makes system calls, so that it looks active in `/proc`.
    AllWorkersLoop,
    /// Every worker serves, and never sleeps.
    Saturated,
    /// Every worker wants to run, and hardly gets to.
    Starved,
    /// No thread runs, as after SIGSTOP.
    Stopped,
}

/// The truth about one Envoy.
#[derive(Default)]
pub struct Process {
    pub stream: Stream,
    pub threads: Threads,
    pub parent: Option<EnvoyId>,
    pub connections: usize,
    /// What a look finds, apart from the threads.
    pub look: Look,
    /// What a reading finds, apart from what the threads would give.
    pub statistics: Statistics,
    pub turns_keeper_away: bool,
    /// Whether this Envoy waits a moment before it opens its next stream.
    pub is_pausing: bool,
    /// Whether `/proc` hides the signals that are pending for this Envoy.
    pub hides_signals: bool,
    pub is_configured: bool,
    pub may_take_over: bool,
    pub is_live: bool,
    /// Whether the keeper has been told that this Envoy is live.
    pub was_seen_live: bool,
    /// When a child took over from this Envoy.
    pub replaced_at: Option<Moment>,
    pub has_outdated_listener: bool,
    pub has_refused: bool,
    pub has_failed_stream: bool,
    pub was_replayed: bool,
    pub was_asked_to_end: bool,
    pub is_draining: bool,
    pub counters: Counters,
    /// How many looks in a row have found no worker that serves.
    pub idle_looks: u32,
    /// Whether the keeper has ever had enough evidence to call this Envoy frozen.
    pub has_seemed_frozen: bool,
}

impl Process {
    pub fn main_thread_runs(&self) -> bool {
        !matches!(self.threads, Threads::MainThreadBusy | Threads::Stopped)
    }

    /// Looks at the two workers in `/proc`, where they have run for a round since the last look.
    pub fn look(&mut self) -> Look {
        use Threads::*;
        let none_serves = matches!(self.threads, Stopped | AllWorkersStuck | AllWorkersLoop);
        self.idle_looks = if none_serves { self.idle_looks + 1 } else { 0 };
        self.has_seemed_frozen |= self.idle_looks >= 7;
        self.counters.user_ticks += if self.threads == Starved { 1 } else { 300 };
        self.counters.reads += u64::from(matches!(self.threads, AllWorkersLoop | Saturated));
        let running = Thread::Running(self.counters);
        let threads = match self.threads {
            Running | MainThreadBusy => [Thread::Well; 2],
            OneWorkerStuck => [Thread::Well, running],
            AllWorkersStuck | AllWorkersLoop | Saturated | Starved => [running; 2],
            Stopped => [Thread::Stopped(self.counters); 2],
        };
        Look {
            threads: WORKERS.map(String::from).into_iter().zip(threads).collect(),
            ..self.look.clone()
        }
    }

    pub fn read_statistics(&mut self) -> Result<Statistics, NoStatistics> {
        use Threads::*;
        let stuck = match self.threads {
            MainThreadBusy | Stopped => return Err(NoStatistics::Unanswered),
            _ if self.turns_keeper_away => return Err(NoStatistics::TurnedAway),
            Running | Saturated | Starved => &WORKERS[..0],
            OneWorkerStuck => &WORKERS[1..],
            AllWorkersStuck | AllWorkersLoop => &WORKERS[..],
        };
        *self.statistics.uptime.get_or_insert(0) += u64::from(stuck.is_empty());
        self.statistics.received += u64::from(self.threads == Saturated);
        let misses = WORKERS.map(|name| (name.into(), u64::from(stuck.contains(&name))));
        Ok(Statistics { mega_misses: misses.into(), ..self.statistics.clone() })
    }
}
