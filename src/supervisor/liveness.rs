//! Whether an Envoy's main thread and its workers still run.
//!
//! Missed pings are counted, not timed, so that a pause of the whole machine harms nobody.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::backoff::Poll;
use super::context::Context;
use crate::model::envoy::{MISSED_UNTIL_STUCK, PING_INTERVAL, WorkersReport};
use crate::model::time::Moment;

const MISSED_UNTIL_SUSPECT: u32 = 2;
const MISSED_UNTIL_SILENT: u32 = 3;
/// How many rounds of pings every worker must miss, before Envoy is killed.
const MISSED_UNTIL_KILLED: u32 = 8;
/// How many checks in `/proc` must find the threads of a silent Envoy stuck, before it is killed.
const STUCK_UNTIL_KILLED: u32 = 6;

/// What the pings and the threads in `/proc` say of an Envoy.
#[derive(PartialEq)]
pub enum Liveness {
    Responsive,
    /// The main thread is silent, but nothing shows that Envoy cannot carry traffic.
    Busy,
    /// All the workers are stopped or stuck.
    Frozen,
}

/// The pings that one Envoy has missed.
#[derive(Serialize, Deserialize)]
pub struct Pings {
    next: Moment,
    missed_by_main_thread: u32,
    /// The rounds that the quickest worker and the slowest have missed, while they can be pinged.
    missed_by_workers: Option<(u32, u32)>,
    workers_poll: Poll,
    /// How many checks in `/proc` in a row have found the threads stuck. There is no other evidence
    /// while Envoy starts, or once Envoy has stopped listening.
    stuck_in_proc: u32,
}

impl Pings {
    pub fn new(now: Moment) -> Self {
        Self {
            next: now + PING_INTERVAL,
            missed_by_main_thread: 0,
            missed_by_workers: None,
            workers_poll: Poll::default(),
            stuck_in_proc: 0,
        }
    }

    /// Counts a round, if one is due. Returns whether to check Envoy's threads in `/proc`.
    pub fn count_round(&mut self, cx: &mut Context) -> bool {
        if !cx.every(&mut self.next, PING_INTERVAL) {
            return false;
        }
        self.missed_by_main_thread = self.missed_by_main_thread.saturating_add(1);
        self.ping_workers_at(cx.now);
        self.missed_by_main_thread >= MISSED_UNTIL_SUSPECT
    }

    pub fn ping_workers_at(&mut self, at: Moment) {
        self.workers_poll.schedule(at);
    }

    pub fn are_workers_due(&mut self, cx: &mut Context) -> bool {
        self.workers_poll.start(cx)
    }

    pub fn on_pong(&mut self) {
        (self.missed_by_main_thread, self.stuck_in_proc) = (0, 0);
    }

    pub fn on_workers(&mut self, report: Option<WorkersReport>) {
        self.workers_poll.finish(None);
        self.missed_by_workers = match report {
            Some(WorkersReport::Missed { least, most }) => Some((least, most)),
            Some(WorkersReport::Draining) => Some((0, 0)),
            Some(WorkersReport::NotAccepting | WorkersReport::Closed) | None => None,
        };
    }

    pub fn on_progress(&mut self, has_progressed: bool) {
        // An answer is better evidence than anything in `/proc`.
        let has_answered = matches!(self.missed_by_workers, Some((0, _)));
        let is_suspect = self.missed_by_main_thread >= MISSED_UNTIL_SUSPECT && !has_answered;
        self.stuck_in_proc = if is_suspect && !has_progressed { self.stuck_in_proc + 1 } else { 0 };
    }

    /// Forgets the pings of a replaced Envoy, whose workers are no longer pinged.
    pub fn forget_workers(&mut self) {
        self.missed_by_workers = None;
    }

    pub fn liveness(&self) -> Liveness {
        match (self.missed_by_main_thread >= MISSED_UNTIL_SILENT, self.stuck_in_proc) {
            _ if self.missed_by_all_workers() >= MISSED_UNTIL_STUCK => Liveness::Frozen,
            (false, _) => Liveness::Responsive,
            (true, 0) => Liveness::Busy,
            (true, _) => Liveness::Frozen,
        }
    }

    /// Whether some workers are stuck, while others serve.
    pub fn has_stuck_worker(&self) -> bool {
        matches!(self.missed_by_workers, Some((..MISSED_UNTIL_STUCK, MISSED_UNTIL_STUCK..)))
    }

    /// Whether Envoy has been frozen for so long that the keeper kills it.
    pub fn is_frozen_for_good(&self) -> bool {
        self.stuck_in_proc >= STUCK_UNTIL_KILLED
            || self.missed_by_all_workers() >= MISSED_UNTIL_KILLED
    }

    /// How long the main thread has not answered, once that counts as silence.
    pub fn silence(&self) -> Option<Duration> {
        let missed = self.missed_by_main_thread;
        (missed >= MISSED_UNTIL_SILENT).then(|| PING_INTERVAL * (missed - 1))
    }

    fn missed_by_all_workers(&self) -> u32 {
        self.missed_by_workers.map_or(0, |(least, _)| least)
    }
}
