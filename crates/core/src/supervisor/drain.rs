//! How long a replaced Envoy may keep its clients.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::context::Context;
use crate::time::Moment;

/// About how long an Envoy takes to close its connections once it is ended.
const ENDING: Duration = Duration::from_millis(100);

/// What limits the life of an Envoy whose child has been allowed to take over.
#[derive(Default, Serialize, Deserialize)]
pub struct Drain {
    /// Whether `--drain-timeout` runs only while a restart waits for this Envoy.
    is_spared: bool,
    awaited_since: Option<Moment>,
    /// When Consul first changed or removed each listener. A replaced Envoy ignores that
    /// (Envoy at 00e0e56, `source/common/listener_manager/listener_manager_impl.cc`).
    changed: BTreeMap<String, Moment>,
}

impl Drain {
    pub fn new(is_spared: bool) -> Self {
        Self { is_spared, ..Self::default() }
    }

    pub fn set_awaited(&mut self, now: Moment, is_awaited: bool) {
        self.awaited_since = is_awaited.then(|| self.awaited_since.unwrap_or(now));
    }

    pub fn on_changed(&mut self, now: Moment, listener: String) {
        self.changed.entry(listener).or_insert(now);
    }

    /// Whether `--drain-timeout` has passed for an Envoy that was replaced at `since`.
    pub fn has_timed_out(&self, cx: &mut Context, since: Moment) -> bool {
        let since = if self.is_spared { self.awaited_since } else { Some(since) };
        since.is_some_and(|since| cx.due(since + cx.settings.drain_timeout))
    }

    /// Whether bare Envoy would now cut a client of `in_use`. `None` stands for every listener.
    pub fn has_outdated_client(&self, cx: &mut Context, in_use: Option<&BTreeSet<String>>) -> bool {
        let changed =
            self.changed.iter().filter(|(name, _)| in_use.is_none_or(|all| all.contains(*name)));
        let first = changed.map(|(_, at)| *at).min();
        first.is_some_and(|at| cx.due(at + cx.settings.drain_time.saturating_sub(ENDING)))
    }
}
