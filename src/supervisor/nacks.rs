//! The updates that one Envoy has refused, and whether Consul still offers them.
//!
//! Consul sends a refused update again at each recheck. When the change is undone it sends
//! nothing, since Envoy already has that version, and only a resumed stream shows it for certain.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::context::Context;

/// Room for Consul and Envoy to repeat themselves, beyond two rechecks.
const SLACK: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub struct Nacks {
    /// Envoy's reason, for each kind of resource.
    pub reasons: BTreeMap<String, String>,
    last: Option<(Instant, Heard)>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Heard {
    Refusal,
    Resumption,
}

impl Nacks {
    pub fn is_empty(&self) -> bool {
        self.reasons.is_empty()
    }

    pub fn judged(&mut self, now: Instant, kind: String, error: Option<String>) {
        if let Some(error) = error {
            self.reasons.insert(kind, error);
            self.last = Some((now, Heard::Refusal));
        } else {
            self.reasons.remove(&kind);
        }
    }

    pub fn resumed(&mut self, now: Instant) {
        self.last = Some((now, Heard::Resumption));
    }

    /// Tells whether an answered stream should be resumed, to see if the refusals still stand.
    pub fn review(&mut self, cx: &mut Context) -> bool {
        let Some((at, heard)) = self.last.filter(|_| !self.is_empty()) else { return false };
        let quiet = cx.due(at + cx.settings.recheck_interval * 2 + SLACK);
        if quiet && heard == Heard::Resumption {
            // A kind of which nothing is left gets no response at all.
            self.reasons.clear();
        }
        quiet && heard == Heard::Refusal
    }
}
