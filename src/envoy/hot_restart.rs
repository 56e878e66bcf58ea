//! All that rests on Envoy's undocumented hot-restart behaviour. The restart tests pin it on
//! Envoy 1.36 and 1.40.
//!
//! Left alone, a new Envoy ends its parent after a fixed time, connections or not, and ending the
//! parent earlier aborts the child. That order is a SIGTERM which the parent sends to itself. So
//! every Envoy runs with SIGTERM blocked and gives the order at once: the child is then free of
//! its parent, which drains until the keeper sends SIGINT.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;

use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;
use tokio::task::JoinSet;

use crate::locked;

const SHM: &str = "/dev/shm";
/// The first two words of the one layout of shared memory that is known.
const SHM_SIZE: u64 = 104;
const SHM_VERSION: u64 = 11;

/// Envoy crashes without room in `/dev/shm`, unless hot restart is switched off.
pub fn check_shared_memory() -> Result<(), String> {
    tempfile::tempfile_in(SHM)
        .and_then(|mut file| file.write_all(&[0]))
        .map_err(|error| format!("{SHM} cannot be written ({}); mount a tmpfs there", error.kind()))
}

/// Whether `parent` has had its child's order to end, which completes the handover.
pub fn dismissed(parent: Pid) -> bool {
    let status = fs::read_to_string(format!("/proc/{parent}/status")).unwrap_or_default();
    let pending = status.lines().find_map(|line| line.strip_prefix("ShdPnd:"));
    let pending = pending.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    pending.is_some_and(|mask| mask & (1 << (Signal::SIGTERM as u32 - 1)) != 0)
}

/// The Envoys that hand over to each other, from one cold start on.
pub struct RestartDomain {
    pub base_id: u32,
    stand_in: Mutex<JoinSet<()>>,
}

impl RestartDomain {
    /// Draws the id itself, since Envoy could report its own choice only through a file.
    pub fn new() -> Self {
        let mut ids = std::iter::repeat_with(|| fastrand::u32(1000..200_000_000));
        let base_id = ids.find(|id| !shared_memory(*id).exists()).expect("an endless iterator");
        Self { base_id, stand_in: Mutex::default() }
    }

    /// Makes `command` the Envoy of `epoch`.
    #[allow(unsafe_code)]
    pub async fn prepare(&self, command: &mut Command, epoch: u32) {
        let mut stand_in = std::mem::take(&mut *locked(&self.stand_in));
        stand_in.shutdown().await;
        if let Err(error) = self.clear_initializing() {
            tracing::debug!("shared memory is left as it is: {error}");
        }
        command.args([
            "--base-id",
            &self.base_id.to_string(),
            "--restart-epoch",
            &epoch.to_string(),
        ]);
        command.args(["--parent-shutdown-time-s", "0", "--drain-strategy", "immediate"]);
        let term = SigSet::from(Signal::SIGTERM);
        // SAFETY: between fork and exec this calls only pthread_sigmask, which is async-signal-safe.
        unsafe { command.pre_exec(move || Ok(term.thread_set_mask()?)) };
    }

    /// A child that died early leaves a flag set, which makes every later one exit.
    fn clear_initializing(&self) -> io::Result<()> {
        let file = OpenOptions::new().read(true).write(true).open(shared_memory(self.base_id))?;
        let word = |offset| {
            let mut bytes = [0; 8];
            file.read_exact_at(&mut bytes, offset).map(|()| u64::from_ne_bytes(bytes))
        };
        if (word(0)?, word(8)?) != (SHM_SIZE, SHM_VERSION) {
            return Err(io::Error::other("its layout is not the known one"));
        }
        file.write_all_at(&(word(SHM_SIZE - 8)? & !1).to_ne_bytes(), SHM_SIZE - 8)
    }

    /// Takes the socket of a child that died, until the next one starts. A parent that owes it a
    /// reply tries once a second, and aborts if ten tries find nobody there.
    pub fn stand_in_for(&self, epoch: u32) -> io::Result<()> {
        let name = format!("envoy_domain_socket_child_{}", self.base_id * 10 + epoch % 3);
        // Envoy binds the whole address, padding included.
        let socket =
            UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("{name:\0<107}"))?)?;
        socket.set_nonblocking(true)?;
        let socket = tokio::net::UnixDatagram::from_std(socket)?;
        locked(&self.stand_in).spawn(async move { while socket.recv(&mut [0]).await.is_ok() {} });
        Ok(())
    }
}

impl Drop for RestartDomain {
    /// Envoy never removes the file. There is none where hot restart is off.
    fn drop(&mut self) {
        let _ = fs::remove_file(shared_memory(self.base_id));
    }
}

fn shared_memory(base_id: u32) -> PathBuf {
    format!("{SHM}/envoy_shared_memory_{}", base_id * 10).into()
}
