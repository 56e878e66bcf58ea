//! The keeper's log, and the latest lines of it that `/status` shows.

use std::collections::VecDeque;
use std::io;
use std::time::SystemTime;

use keeper_core::health::{Condition, HealthStatus, Reason};
use keeper_core::json::label;
use keeper_core::notice::{Level, LogLine, Notice};
use keeper_core::status::LogEntry;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::debug_fn;
use tracing_subscriber::prelude::*;

use super::log_queue::LogQueue;

const KEPT: usize = 32;

/// Sends the log through a queue that never waits. Flush the queue before the exit.
pub fn start(level: tracing::Level, as_json: bool) -> io::Result<LogQueue> {
    let queue = LogQueue::start(|count| {
        tracing::warn!(
            event = "log_dropped",
            "{count} lines of the log were dropped, as nobody read them"
        );
    })?;
    let writer = queue.clone();
    let lines = tracing_subscriber::fmt::layer().with_writer(move || writer.clone());
    let lines = lines.with_target(false).log_internal_errors(false);
    let lines = if as_json {
        lines.json().flatten_event(true).boxed()
    } else {
        // A line of text needs no fields, since its message says all that they do.
        let message_only = debug_fn(|line, field, value| match field.name() {
            "message" => write!(line, "{value:?}"),
            _ => Ok(()),
        });
        lines.fmt_fields(message_only).boxed()
    };
    // Libraries log whole requests at their lower levels, tokens included.
    let own = Targets::new().with_targets([("envoy_keeper", level), ("keeper_", level)]);
    tracing_subscriber::registry().with(lines).with(own).init();
    Ok(queue)
}

/// Writes notices to the log, and keeps the latest.
#[derive(Default)]
pub struct EventLog {
    entries: VecDeque<LogEntry>,
    verdict: Option<(HealthStatus, Reason)>,
}

impl EventLog {
    pub fn write(&mut self, notice: &Notice) {
        let LogLine { level, event, message, envoy, token, source, error, reason } = notice.line();
        let reason = reason.map(label);
        // tracing needs each level as a constant.
        macro_rules! log {
            ($level:ident) => {
                tracing::$level!(event, envoy, token, source, error, reason, "{message}")
            };
        }
        match level {
            Level::Debug => return log!(debug),
            Level::Info => log!(info),
            Level::Warn => log!(warn),
            Level::Error => log!(error),
        }
        if self.entries.len() == KEPT {
            self.entries.pop_front();
        }
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        self.entries.push_back(LogEntry { time, message });
    }

    /// Logs a change of status or reason.
    pub fn on_health(&mut self, health: Condition) {
        let verdict = Some((health.status, health.reason));
        if std::mem::replace(&mut self.verdict, verdict) != verdict {
            self.write(&Notice::HealthChanged(health));
        }
    }

    pub fn recent(&self) -> Vec<LogEntry> {
        self.entries.iter().cloned().collect()
    }
}
