//! The certificates that an Envoy has: when to judge them, and when the leaf is late.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::backoff::Poll;
use super::context::Context;
use crate::envoy::{Certificates, ChainFault, Leaf};
use crate::time::Moment;

/// A leaf certificate, and when it was read.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct LeafReading {
    pub at: Moment,
    pub leaf: Leaf,
}

/// What is known of one Envoy's leaf.
#[derive(Default, Serialize, Deserialize)]
pub struct LeafState {
    pub reading: Option<LeafReading>,
    #[serde(default)]
    pub fault: Option<ChainFault>,
    /// When Envoy got a fresh stream because the leaf was late.
    fresh_stream: Option<Moment>,
    poll: Poll,
}

impl LeafReading {
    pub fn expires(self) -> Moment {
        self.at + self.leaf.left
    }

    /// Consul renews a leaf by 90% of its life (Consul 1.8.7,
    /// `agent/cache-types/connect_ca_leaf.go`), so one in its last 5% is late.
    fn time_until_late(self) -> Duration {
        self.leaf.left.saturating_sub(self.leaf.life / 20)
    }

    pub fn is_late(self) -> bool {
        self.time_until_late().is_zero()
    }
}

impl LeafState {
    /// Whether to judge the certificates now. If so, the question counts as asked.
    pub fn start_poll(&mut self, cx: &mut Context) -> bool {
        self.poll.start(cx)
    }

    pub fn read_at(&mut self, at: Moment) {
        self.poll.schedule(at);
    }

    /// `answer` is `None` if the keeper has seen no certificate. The wall clock can jump, so they
    /// are also judged in every round.
    pub fn on_read(&mut self, cx: &Context, answer: Option<Certificates>) {
        if let Some(Certificates { leaf, fault }) = answer {
            self.reading = leaf.map(|leaf| LeafReading { at: cx.now, leaf });
            self.fault = fault;
        }
        let fresh = self.reading.filter(|_| answer.is_some()).into_iter();
        let turns = fresh.flat_map(|reading| [reading.time_until_late(), reading.leaf.left]);
        let pause = turns.filter(|pause| !pause.is_zero()).min();
        self.poll.finish(pause.map(|pause| cx.now + pause));
        self.fresh_stream = self.fresh_stream.filter(|_| self.is_late());
    }

    /// A renewed leaf can go missing on one stream and come on the next. Returns true once for
    /// each late leaf, and the caller then ends the stream.
    pub fn take_fresh_stream(&mut self, now: Moment) -> bool {
        let is_due = self.is_late() && self.fresh_stream.is_none();
        self.fresh_stream = self.fresh_stream.or(is_due.then_some(now));
        is_due
    }

    pub fn fresh_stream(&self) -> Option<Moment> {
        self.fresh_stream
    }

    fn is_late(&self) -> bool {
        self.reading.is_some_and(LeafReading::is_late)
    }
}
