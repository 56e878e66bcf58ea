//! Sends readiness and status text to systemd, if a `Type=notify` unit runs the keeper.

use std::io;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;

use keeper_core::health::{Condition, Reason};
use keeper_host::env::Env;
use nix::sys::socket::{MsgFlags, UnixAddr, sendto};

/// What systemd has been told so far.
pub struct Systemd {
    socket: Option<PathBuf>,
    is_ready: bool,
    health: Option<Condition>,
}

impl Systemd {
    pub fn new(env: &Env) -> Self {
        Self { socket: env.get("NOTIFY_SOCKET").map(PathBuf::from), is_ready: false, health: None }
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
        sendto(socket.as_raw_fd(), message.as_bytes(), &address, MsgFlags::MSG_DONTWAIT)
            .inspect_err(|error| tracing::debug!("cannot notify systemd: {error}"))?;
        Ok(())
    }
}
