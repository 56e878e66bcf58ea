//! Logs what changed, and keeps the latest lines for `/status`.

use std::collections::VecDeque;
use std::time::SystemTime;

use crate::model::health::{Condition, Reason, Status};
use crate::model::status::Entry;
use crate::supervisor::protocol::Level;

const KEPT: usize = 32;

#[derive(Default)]
pub struct EventLog {
    entries: VecDeque<Entry>,
    verdict: Option<(Status, Reason)>,
}

impl EventLog {
    pub fn note(&mut self, level: Level, message: String) {
        match level {
            Level::Info => tracing::info!("{message}"),
            Level::Warn => tracing::warn!("{message}"),
            Level::Error => tracing::error!("{message}"),
        }
        if self.entries.len() == KEPT {
            self.entries.pop_front();
        }
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        self.entries.push_back(Entry { time, message });
    }

    pub fn health(&mut self, health: &Condition) {
        let verdict = Some((health.status, health.reason));
        if std::mem::replace(&mut self.verdict, verdict) != verdict {
            let routine = matches!(health.reason, Reason::Ok | Reason::Starting | Reason::Stopping);
            self.note(
                if routine { Level::Info } else { Level::Warn },
                format!("health is {health}"),
            );
        }
    }

    pub fn recent(&self) -> Vec<Entry> {
        self.entries.iter().cloned().collect()
    }
}
