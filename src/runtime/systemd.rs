//! Sends readiness, status text and watchdog pings to systemd, if a `Type=notify` unit runs the keeper.

use std::io;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use keeper_core::health::{Condition, Reason};
use keeper_host::env::Env;
use nix::sys::socket::{MsgFlags, UnixAddr, sendto};

/// What systemd has been told so far.
pub struct Systemd {
    socket: Option<PathBuf>,
    /// How often to report to the watchdog, and when next.
    watchdog: Option<(Duration, Instant)>,
    is_ready: bool,
    health: Option<Condition>,
}

impl Systemd {
    pub fn new(env: &Env) -> Self {
        let is_ours =
            env.get("WATCHDOG_PID").is_none_or(|pid| pid == std::process::id().to_string());
        let limit = env.get("WATCHDOG_USEC").and_then(|limit| limit.parse::<u64>().ok());
        let period = limit
            .filter(|limit| is_ours && *limit >= 3)
            .map(|limit| Duration::from_micros(limit / 3));
        Self {
            socket: env.get("NOTIFY_SOCKET").map(PathBuf::from),
            watchdog: period.map(|period| (period, Instant::now())),
            is_ready: false,
            health: None,
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.watchdog.map(|(_, next)| next)
    }

    /// What cannot be sent now is tried again at the next step.
    pub fn tell(&mut self, health: &Condition, readiness: &Condition) {
        if self.health.as_ref() != Some(health) {
            let stopping = if readiness.reason == Reason::Stopping { "STOPPING=1\n" } else { "" };
            if self.notify(&format!("STATUS={health}\n{stopping}")).is_ok() {
                self.health = Some(health.clone());
            }
        }
        if !self.is_ready && !readiness.is_critical() {
            self.is_ready = self.notify("READY=1\n").is_ok();
        }
        if let Some((period, _)) = self.watchdog.filter(|(_, next)| *next <= Instant::now()) {
            self.watchdog = Some((period, Instant::now() + period));
            let _ = self.notify("WATCHDOG=1\n");
        }
    }

    /// The `sd-notify` crate waits while the socket is full, and knows no abstract names.
    fn notify(&self, message: &str) -> io::Result<()> {
        use std::os::fd::AsRawFd;
        let Some(path) = &self.socket else { return Ok(()) };
        let address = match path.as_os_str().as_encoded_bytes().strip_prefix(b"@") {
            Some(name) => UnixAddr::new_abstract(name)?,
            None => UnixAddr::new(path)?,
        };
        let socket = UnixDatagram::unbound()?;
        sendto(socket.as_raw_fd(), message.as_bytes(), &address, MsgFlags::MSG_DONTWAIT)?;
        Ok(())
    }
}
