//! This file has all that rests on Envoy's undocumented hot-restart behaviour. The restart tests
//! pin that behaviour on Envoy 1.36 to 1.40.
//!
//! Left alone, a new Envoy ends its parent after a fixed time, connections or not, and ending the
//! parent earlier aborts the child. The child's order to end is a SIGTERM which the parent sends to
//! itself (Envoy at 06aa174, `source/server/hot_restarting_parent.cc`). So every Envoy runs with
//! SIGTERM blocked, and a child gives the order at once. The child is then free of its parent,
//! which drains until the keeper sends SIGINT.

use std::cell::RefCell;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, anyhow, bail};
use keeper_host::procfs::{self, pending_signals};
use nix::sys::signal::{SigSet, Signal};
use tokio::task::JoinSet;

const SHM: &str = "/dev/shm";
/// The keeper knows two layouts of shared memory: that of x86-64, and that of arm64, whose mutexes
/// are larger. Both layouts end in the flags (Envoy at 0042aea, `SharedMemory` in
/// `source/server/hot_restart_impl.h`).
const KNOWN_VERSIONS: [&str; 2] = ["11.104", "11.120"];

/// Envoy crashes without room in `/dev/shm`, unless hot restart is switched off.
pub fn check_shared_memory() -> Result<()> {
    tempfile::tempfile_in(SHM)
        .and_then(|mut file| file.write_all(&[0]))
        .map_err(|error| anyhow!("{SHM} cannot be written ({}); mount a tmpfs there", error.kind()))
}

/// Checks that the keeper can hot-restart an Envoy with this `--hot-restart-version`.
pub fn check_version(version: &str) -> Result<()> {
    if KNOWN_VERSIONS.contains(&version) {
        return Ok(());
    }
    let known = KNOWN_VERSIONS.join(" and ");
    bail!("Envoy's hot-restart version is {version}, and the keeper knows only {known}")
}

/// The signals that every Envoy runs with blocked.
pub fn blocked_signals() -> SigSet {
    Signal::SIGTERM.into()
}

/// Whether `parent` would obey its child's order to end. Debian's `sh` unblocks every signal when it
/// runs a command, so a wrapper script can bring that about.
pub fn ends_at_handover(parent: u32) -> bool {
    procfs::blocked_signals(parent).is_some_and(|blocked| !blocked.contains(&Signal::SIGTERM))
}

/// Whether `parent` has been told to end.
pub fn terminate_pending(parent: u32) -> Option<bool> {
    Some(pending_signals(parent)?.contains(&Signal::SIGTERM))
}

/// The Envoys that hand over to each other, from one cold start on.
pub struct RestartDomain {
    pub base_id: u32,
    child_socket: RefCell<JoinSet<()>>,
}

impl RestartDomain {
    /// Chooses the base id here, since Envoy could report its own choice only through a file.
    pub fn new() -> Self {
        let mut ids = std::iter::repeat_with(|| fastrand::u32(1000..200_000_000));
        let base_id = ids.find(|id| !shared_memory(*id).exists()).expect("an endless iterator");
        Self::existing(base_id)
    }

    pub fn existing(base_id: u32) -> Self {
        Self { base_id, child_socket: RefCell::default() }
    }

    /// Makes `command` the Envoy of `epoch`.
    pub async fn prepare(&self, command: &mut Command, epoch: u32) {
        self.child_socket.take().shutdown().await;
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
    }

    /// Checks that the running Envoy's shared memory allows a hot restart.
    pub fn check_layout(&self) -> Result<()> {
        match self.open().and_then(|file| version_of(&file)) {
            Ok(version) => check_version(&version),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                bail!("Envoy has no shared memory in {SHM}")
            }
            Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => {
                bail!("{SHM} has turned read-only")
            }
            // A shortage of descriptors is brief, or else shows when the child is started.
            Err(_) => Ok(()),
        }
    }

    /// A child that died early leaves a flag set, which makes every later one exit
    /// (Envoy at 0042aea, `source/server/hot_restart_impl.cc`).
    fn clear_initializing(&self) -> io::Result<()> {
        let file = self.open()?;
        check_version(&version_of(&file)?).map_err(io::Error::other)?;
        let flags = word(&file, 0)? - 8;
        file.write_all_at(&(word(&file, flags)? & !1).to_ne_bytes(), flags)
    }

    fn open(&self) -> io::Result<File> {
        OpenOptions::new().read(true).write(true).open(shared_memory(self.base_id))
    }

    /// Binds the socket of a child that died, until the next child starts. A parent that owes the
    /// dead child a reply tries once a second, and aborts if ten tries find nobody there
    /// (Envoy at 048cad7, `source/server/hot_restarting_base.cc`).
    pub fn hold_child_socket(&self, epoch: u32) -> io::Result<()> {
        let name = format!("envoy_domain_socket_child_{}", self.base_id * 10 + epoch % 3);
        // Envoy binds the whole address, padding included.
        let socket =
            UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!("{name:\0<107}"))?)?;
        socket.set_nonblocking(true)?;
        let socket = tokio::net::UnixDatagram::from_std(socket)?;
        self.child_socket
            .borrow_mut()
            .spawn(async move { while socket.recv(&mut [0]).await.is_ok() {} });
        Ok(())
    }
}

impl Drop for RestartDomain {
    /// Removes the shared memory, which Envoy never does. There is none where hot restart is off.
    fn drop(&mut self) {
        let _ = fs::remove_file(shared_memory(self.base_id));
        super::admin_address::remove_socket(self.base_id);
    }
}

/// The version as `--hot-restart-version` prints it. The file begins with its size and its version.
fn version_of(shared_memory: &File) -> io::Result<String> {
    Ok(format!("{}.{}", word(shared_memory, 8)?, word(shared_memory, 0)?))
}

fn word(file: &File, offset: u64) -> io::Result<u64> {
    let mut bytes = [0; 8];
    file.read_exact_at(&mut bytes, offset).map(|()| u64::from_ne_bytes(bytes))
}

fn shared_memory(base_id: u32) -> PathBuf {
    format!("{SHM}/envoy_shared_memory_{}", base_id * 10).into()
}
