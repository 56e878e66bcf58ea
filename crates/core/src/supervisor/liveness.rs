//! Looks at an Envoy every few seconds: whether its main thread and its workers run, and its load.
//!
//! Missed pings are counted, not timed, so that a pause of the whole machine harms nobody.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::backoff::Poll;
use super::context::Context;
use super::load::{Load, Overload};
use super::workers::Workers;
use crate::look::{Look, Mentions, NoStatistics, Statistics};
use crate::policy::{CALM_PING_INTERVAL, PING_INTERVAL};
use crate::time::Moment;

const MISSED_UNTIL_SILENT: u32 = 3;

/// What the pings, `/proc` and the statistics say of an Envoy.
#[derive(PartialEq)]
pub enum Liveness {
    Responsive,
    /// The main thread is silent, but nothing shows that Envoy cannot carry traffic.
    Busy,
    /// All the workers are stopped or stuck.
    Frozen,
}

/// The rounds of looking at one Envoy, and what they have shown.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Rounds {
    /// When the last round began.
    last: Option<Moment>,
    missed_by_main_thread: u32,
    look: Poll,
    reading: Poll,
    workers: Workers,
    load: Load,
    /// Whether the statistics that tell of the workers exist, once they have been read.
    has_statistics: Option<bool>,
}

impl Rounds {
    /// Counts a round, if one is due. Returns whether to ping Envoy now.
    pub fn start_round(&mut self, cx: &mut Context, mentions: Mentions) -> bool {
        let is_calm = self.missed_by_main_thread == 0
            && !self.workers.has_doubt()
            && !self.load.is_out_of_descriptors
            && !mentions.limits;
        let interval = if is_calm { CALM_PING_INTERVAL } else { PING_INTERVAL };
        if !cx.due(*self.last.get_or_insert(cx.now) + interval) {
            return false;
        }
        self.last = Some(cx.now);
        cx.due(cx.now + PING_INTERVAL);
        self.missed_by_main_thread = self.missed_by_main_thread.saturating_add(1);
        self.look.schedule(cx.now);
        true
    }

    /// Whether to look at Envoy in `/proc` now. If so, the look counts as asked for.
    pub fn start_look(&mut self, cx: &mut Context) -> bool {
        self.look.start(cx)
    }

    /// Whether to read the statistics now. If so, they count as asked for.
    pub fn start_reading(&mut self, cx: &mut Context) -> bool {
        self.reading.start(cx)
    }

    pub fn on_pong(&mut self) {
        self.missed_by_main_thread = 0;
    }

    /// The statistics are slow to read, so that is done only where there is something to learn.
    pub fn on_looked(&mut self, now: Moment, look: Option<&Look>, mentions: Mentions) {
        self.look.finish(None);
        let Some(look) = look else { return };
        self.workers.on_looked(&look.threads);
        if !mentions.limits {
            self.load = Load::default();
        }
        self.load.is_out_of_descriptors = look.is_out_of_descriptors;
        let is_wanted = self.load.count_round() && mentions.limits
            || self.has_statistics.is_none() && mentions.stats_matcher
            || self.workers.needs_statistics();
        if is_wanted && !look.is_out_of_descriptors {
            self.reading.schedule(now);
        }
    }

    pub fn on_statistics(
        &mut self,
        now: Moment,
        reading: Result<&Statistics, NoStatistics>,
        mentions: Mentions,
    ) {
        self.reading.finish(None);
        self.workers.on_statistics(reading.ok());
        if mentions.limits {
            self.load.on_statistics(now, reading);
        }
        if let Ok(reading) = reading {
            // Only the first reading lists the statistics that are still 0.
            self.has_statistics
                .get_or_insert(reading.uptime.is_some() && !reading.mega_misses.is_empty());
        }
    }

    pub fn liveness(&self) -> Liveness {
        match self.silence() {
            _ if self.workers.are_all_stuck() => Liveness::Frozen,
            Some(_) => Liveness::Busy,
            None => Liveness::Responsive,
        }
    }

    /// How long the main thread has not answered, once that counts as silence.
    pub fn silence(&self) -> Option<Duration> {
        let missed = self.missed_by_main_thread;
        (missed >= MISSED_UNTIL_SILENT).then(|| PING_INTERVAL * (missed - 1))
    }

    pub fn workers(&self) -> &Workers {
        &self.workers
    }

    pub fn overload(&self) -> Option<Overload> {
        self.load.overload()
    }

    pub fn lacks_statistics(&self) -> bool {
        self.has_statistics == Some(false)
    }
}
