//! Pings Envoy's workers through a listener of the keeper's own.
//!
//! The keeper's listener spreads connections evenly, so each worker gets one. The listener answers
//! by itself and has no access log. Envoy counts it as inbound, so its answers also show a drain
//! that someone else has begun.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::{Instant, timeout_at};

use super::room;
use super::threads::Threads;
use crate::model::envoy::{MISSED_UNTIL_STUCK, WorkersReport};
use crate::model::saved::SavedPings;

const SOCKET_PREFIX: &str = "@envoy_keeper_workers_";
const REQUEST: &[u8] = b"GET / HTTP/1.1\r\nhost: envoy-keeper\r\n\r\n";
/// How long a round waits for the answers. An answer that comes later counts in the next round.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
/// This limit bounds the pings of a round, however often the keeper has started again.
const MAX_UNANSWERED: usize = 16;

/// The pings to one Envoy.
pub struct Pings {
    pid: u32,
    socket: String,
    workers: usize,
    open: Vec<Ping>,
    /// The pings that earlier keepers in this process left unanswered.
    earlier: SavedPings,
    /// Envoy's threads at the last round that counted as missed.
    last_missed: Option<Threads>,
    /// Whether Envoy closed every ping of the last round unanswered, as at its connection limit.
    was_full: bool,
}

/// One connection to the listener. A ping is kept until Envoy has closed it, since Envoy counts it
/// for its worker until then.
struct Ping {
    stream: UnixStream,
    stage: Stage,
    /// The number of rounds since a worker last did something with this connection.
    missed: u32,
}

#[derive(PartialEq)]
enum Stage {
    Asked,
    Answered,
    Closed,
    /// Envoy closed the connection with no answer.
    Rejected,
}

/// The abstract socket of the listener for pings, as Envoy writes it.
pub fn socket_name(base_id: u32, epoch: u32) -> String {
    format!("{SOCKET_PREFIX}{base_id}_{epoch}")
}

pub fn is_ping_socket(path: &str) -> bool {
    path.starts_with(SOCKET_PREFIX)
}

impl Pings {
    pub fn new(pid: u32, base_id: u32, epoch: u32, earlier: SavedPings) -> Self {
        let socket = socket_name(base_id, epoch).replace('@', "\0");
        Self {
            pid,
            socket,
            workers: 0,
            open: Vec::new(),
            earlier,
            last_missed: None,
            was_full: false,
        }
    }

    pub fn save(&self) -> SavedPings {
        let missed = || self.open.iter().map(|ping| ping.missed);
        let unanswered = self.earlier.unanswered + missed().filter(|count| *count > 0).count();
        SavedPings {
            // One count stands for all unanswered pings, so the lowest is saved.
            missed: missed().filter(|count| *count > 0).min().unwrap_or(self.earlier.missed),
            unanswered: unanswered.min(MAX_UNANSWERED),
        }
    }

    /// Pings every worker that has no ping waiting. The result is `None` if the keeper itself could
    /// not send the pings.
    pub async fn round(&mut self) -> Option<WorkersReport> {
        if self.workers == 0 {
            self.workers = Threads::of(self.pid).await?.workers();
        }
        self.open.retain(|ping| matches!(ping.stage, Stage::Asked | Stage::Answered));
        // A stuck worker gets a new ping only once the others have as many connections as it has.
        let (wanted, missed) = (self.workers * (1 + self.earlier.unanswered), self.earlier.missed);
        while self.open.len() <= wanted {
            match Ping::send(&self.socket, missed).await {
                Ok(ping) => self.open.push(ping),
                Err(error) if is_closed(&error) => return Some(WorkersReport::Closed),
                Err(_) => return None,
            }
        }
        let is_draining = self.read_answers().await;
        self.earlier.missed = 0;
        if self.open.iter().all(|ping| ping.missed == 0) {
            self.earlier.unanswered = 0;
        }
        let is_any_answered = self.open.iter().any(|ping| ping.missed == 0);
        if is_draining {
            return Some(WorkersReport::Draining);
        }
        let is_full = self.open.iter().all(|ping| ping.stage == Stage::Rejected);
        if std::mem::replace(&mut self.was_full, is_full) && is_full {
            return Some(WorkersReport::NotAccepting);
        }
        self.count_missed(is_any_answered).await
    }

    /// Reads the answers, and tells whether one of them asked the client to leave.
    async fn read_answers(&mut self) -> bool {
        self.open.iter_mut().for_each(|ping| ping.missed += 1);
        let (deadline, mut is_draining) = (Instant::now() + ANSWER_TIMEOUT, false);
        // The pings stay open until each has reached a worker. Otherwise one worker could get them
        // all.
        for ping in self.open.iter_mut().filter(|ping| ping.stage == Stage::Asked) {
            if let Some(head) = ping.read(deadline).await {
                is_draining |= head.contains("connection: close");
                ping.stage = if head.is_empty() { Stage::Rejected } else { Stage::Answered };
            }
        }
        for ping in self.open.iter_mut().filter(|ping| ping.stage == Stage::Answered) {
            let _ = ping.stream.shutdown().await;
        }
        for ping in self.open.iter_mut().filter(|ping| ping.stage == Stage::Answered) {
            if ping.read(deadline).await.is_some_and(|rest| rest.is_empty()) {
                ping.stage = Stage::Closed;
            }
        }
        is_draining
    }

    /// Reports the missed pings. A round does not count if Envoy's threads show that the cause is
    /// not a stuck worker.
    async fn count_missed(&mut self, is_any_answered: bool) -> Option<WorkersReport> {
        let before = self.last_missed.take();
        if self.open.iter().any(|ping| ping.missed > 0) {
            let now = Threads::of(self.pid).await?;
            let is_paused = before.as_ref().is_some_and(|before| now.has_idle_worker(before))
                || room::is_out_of_descriptors(self.pid).await;
            if is_paused && !is_any_answered && before.is_some() {
                self.open.iter_mut().for_each(|ping| ping.missed = 1);
                self.last_missed = Some(now);
                return Some(WorkersReport::NotAccepting);
            }
            let is_starved = before.as_ref().is_some_and(|before| now.has_starved_worker(before));
            if is_starved {
                self.open.iter_mut().for_each(|ping| ping.missed = ping.missed.saturating_sub(1));
            }
            self.last_missed = if is_starved { before } else { Some(now) };
        }
        let missed = || self.open.iter().map(|ping| ping.missed);
        Some(WorkersReport::Missed { least: missed().min()?, most: missed().max()? })
    }

    /// Whether a worker was stuck at the last round.
    pub fn has_stuck_worker(&self) -> bool {
        self.open.iter().any(|ping| ping.missed >= MISSED_UNTIL_STUCK)
    }

    pub async fn is_refused(&self) -> bool {
        UnixStream::connect(&self.socket).await.is_err_and(|error| is_closed(&error))
    }
}

fn is_closed(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::ConnectionRefused
}

impl Ping {
    async fn send(socket: &str, missed: u32) -> io::Result<Self> {
        let mut stream = UnixStream::connect(socket).await?;
        // If Envoy has closed the connection already, the next read shows that.
        let _ = stream.write_all(REQUEST).await;
        Ok(Self { stream, stage: Stage::Asked, missed })
    }

    /// What Envoy sends before `deadline`. The text is empty once Envoy has closed the connection.
    async fn read(&mut self, deadline: Instant) -> Option<String> {
        let mut bytes = [0; 512];
        let length = timeout_at(deadline, self.stream.read(&mut bytes)).await.ok()?.unwrap_or(0);
        self.missed = 0;
        Some(String::from_utf8_lossy(&bytes[..length]).into_owned())
    }
}
