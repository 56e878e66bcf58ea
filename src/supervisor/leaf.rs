//! The leaf certificate that an Envoy has: when to read it, and when it is late.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::backoff::Poll;
use super::context::Context;
use crate::model::envoy::Leaf;
use crate::model::time::Moment;

/// The longest time between two readings. A file or an SDS server can change a leaf with no update.
const LONGEST_UNREAD: Duration = Duration::from_secs(600);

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
    /// When Envoy got a fresh stream because the leaf was late.
    fresh_stream: Option<Moment>,
    poll: Poll,
}

impl LeafReading {
    pub fn expires(self) -> Moment {
        self.at + self.leaf.left
    }

    /// Consul renews a leaf by 90% of its life, so one in its last 5% is late.
    fn time_until_late(self) -> Duration {
        self.leaf.left.saturating_sub(self.leaf.life / 20)
    }

    pub fn is_late(self) -> bool {
        self.time_until_late().is_zero()
    }
}

impl LeafState {
    /// Whether to ask Envoy now. If so, the question counts as asked.
    pub fn start_poll(&mut self, cx: &mut Context) -> bool {
        self.poll.start(cx)
    }

    pub fn read_at(&mut self, at: Moment) {
        self.poll.schedule(at);
    }

    /// An update may have brought a new leaf. Reading is slow on a large mesh, so the read waits.
    pub fn on_update(&mut self, cx: &Context) {
        let is_urgent = self.reading.is_some_and(LeafReading::is_late);
        self.read_at(if is_urgent { cx.now } else { cx.now + cx.settings.poll_interval() });
    }

    /// `answer` is `None` if Envoy could not be asked.
    pub fn on_read(&mut self, cx: &Context, answer: Option<Option<Leaf>>) {
        if let Some(leaf) = answer {
            self.reading = leaf.map(|leaf| LeafReading { at: cx.now, leaf });
        }
        let pause = match self.reading {
            _ if answer.is_none() => cx.settings.poll_interval(),
            // An expiry must be seen in Envoy, not only worked out.
            Some(LeafReading { leaf, .. }) if self.is_late() && !leaf.left.is_zero() => {
                cx.settings.slow_poll_interval().min(leaf.left)
            }
            Some(_) if self.is_late() => cx.settings.slow_poll_interval(),
            reading => reading.map_or(Duration::MAX, LeafReading::time_until_late),
        };
        self.poll.finish(Some(cx.now + pause.min(LONGEST_UNREAD)));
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
