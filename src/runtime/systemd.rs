//! Readiness, status text and the watchdog for a `Type=notify` unit. Without one it does nothing.

use std::time::{Duration, Instant};

use sd_notify::NotifyState;

use crate::model::health::{Condition, Reason, Status};

pub struct Systemd {
    /// How often to report, and when next.
    watchdog: Option<(Duration, Instant)>,
    ready: bool,
    health: Option<Condition>,
}

impl Systemd {
    pub fn new() -> Self {
        let watchdog = sd_notify::watchdog_enabled().map(|limit| (limit / 3, Instant::now()));
        Self { watchdog, ready: false, health: None }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.watchdog.map(|(_, next)| next)
    }

    pub fn tell(&mut self, health: &Condition, readiness: &Condition) {
        if self.health.as_ref() != Some(health) {
            notify(NotifyState::Status(&health.to_string()));
            if readiness.reason == Reason::Stopping {
                notify(NotifyState::Stopping);
            }
            self.health = Some(health.clone());
        }
        if !self.ready && readiness.status == Status::Passing {
            self.ready = true;
            notify(NotifyState::Ready);
        }
        if let Some((period, next)) =
            self.watchdog.as_mut().filter(|(_, next)| *next <= Instant::now())
        {
            *next = Instant::now() + *period;
            notify(NotifyState::Watchdog);
        }
    }
}

fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::debug!("cannot notify systemd: {error}");
    }
}
