//! A simulated Envoy process.

use crate::model::envoy::WorkersReport;
use crate::model::ids::{EnvoyId, StreamId};
use crate::model::time::Moment;
use crate::model::token::Token;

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
    /// What the pings to its workers find, in place of what its threads would give.
    pub workers: Option<WorkersReport>,
    /// Whether `/proc` hides the signals that are pending for this Envoy.
    pub hides_signals: bool,
    pub is_configured: bool,
    pub may_take_over: bool,
    pub is_live: bool,
    /// Whether the keeper has been told that this Envoy is live.
    pub was_seen_live: bool,
    /// When a child took over from this Envoy.
    pub replaced_at: Option<Moment>,
    pub has_refused: bool,
    pub has_failed_stream: bool,
    pub was_replayed: bool,
    pub was_asked_to_end: bool,
    pub is_draining: bool,
    pub last_pong: Option<Moment>,
    /// How many readings of `/proc` in a row have found its threads stopped.
    pub stopped_readings: u32,
    /// How many rounds of pings in a row its slowest worker has missed.
    pub missed_rounds: u32,
    /// Whether the keeper has ever had enough evidence to call this Envoy frozen.
    pub has_seemed_frozen: bool,
}

impl Process {
    pub fn main_thread_runs(&self) -> bool {
        !matches!(self.threads, Threads::MainThreadBusy | Threads::Stopped)
    }

    /// Reads the threads in `/proc`. Returns whether they have run since the last reading.
    pub fn read_threads(&mut self) -> bool {
        let is_stopped = self.threads == Threads::Stopped;
        self.stopped_readings = if is_stopped { self.stopped_readings + 1 } else { 0 };
        self.has_seemed_frozen |= self.stopped_readings >= 6;
        !is_stopped
    }

    pub fn ping_workers(&mut self) -> WorkersReport {
        if self.replaced_at.is_some() || self.is_draining {
            return WorkersReport::Closed;
        }
        let all_miss = matches!(self.threads, Threads::Stopped | Threads::AllWorkersStuck);
        let some_miss = all_miss || self.threads == Threads::OneWorkerStuck;
        self.missed_rounds = if some_miss { self.missed_rounds + 1 } else { 0 };
        let least = if all_miss { self.missed_rounds } else { 0 };
        self.has_seemed_frozen |= least >= 8;
        self.workers.unwrap_or(WorkersReport::Missed { least, most: self.missed_rounds })
    }
}
