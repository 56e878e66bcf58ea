//! Starts, signals and reaps every child. The children have one owner, because `waitpid(-1)` takes
//! the status of any of them.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, fs, io, thread};

use keeper_core::bootstrap::MAX_SIZE;
use keeper_host::blocking::timed_out;
use keeper_host::sync::locked;
use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid, waitpid};
use nix::unistd::Pid;
use signal_hook::iterator::Signals;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::unix::pipe;
use tokio::sync::watch;

/// The `libc` crate's bindings for glibc do not have this constant.
const F_SETSIG: libc::c_int = 10;
const MAX_STDERR: u64 = 64 * 1024;

/// How a process ended. The text is a predicate, such as "exited with status 1".
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ExitStatus {
    Code(u8),
    Signal(Signal),
}

impl ExitStatus {
    /// The exit status as a shell would report it.
    pub fn status(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 + signal as u8,
        }
    }
}

impl fmt::Display for ExitStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code(code) => write!(f, "exited with status {code}"),
            Self::Signal(signal) => write!(f, "was killed by {signal}"),
        }
    }
}

/// The children that have not been reaped yet.
///
/// Spawning, signalling and reaping all hold this lock, so a pid is never used after its process
/// has been reaped.
#[derive(Clone, Default)]
pub struct Reaper(Arc<Mutex<Children>>);

type Children = HashMap<Pid, watch::Sender<Option<ExitStatus>>>;

impl Reaper {
    /// Starts reaping, orphans included, which matters to a container's first process.
    pub fn start(&self) -> io::Result<()> {
        let mut signals = Signals::new([libc::SIGCHLD])?;
        let reaper = self.clone();
        let reap_for_ever = move || {
            // SIGCHLD can be blocked from the start, as after a crash in its handler.
            let _ = SigSet::from(Signal::SIGCHLD).thread_unblock();
            reaper.reap();
            signals.forever().for_each(|_| reaper.reap());
        };
        thread::Builder::new().name("reaper".into()).spawn(reap_for_ever).map(drop)
    }

    fn reap(&self) {
        let mut children = locked(&self.0);
        loop {
            let (pid, exit) = match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::Exited(pid, code)) => (pid, ExitStatus::Code(code as u8)),
                Ok(WaitStatus::Signaled(pid, signal, _)) => (pid, ExitStatus::Signal(signal)),
                // A child that a real-time signal killed has been reaped, but nix names neither
                // the signal nor the pid.
                Err(Errno::EINVAL) => {
                    let gone = children.keys().find(|pid| kill(**pid, None).is_err());
                    let Some(pid) = gone else { continue };
                    (*pid, ExitStatus::Signal(Signal::SIGKILL))
                }
                _ => return,
            };
            if let Some(child) = children.remove(&pid) {
                child.send_replace(Some(exit));
            }
        }
    }

    /// Starts `command` in a process group of its own, which a terminal's Ctrl-C does not reach
    /// and which dies with the keeper. `inherit` stays open in it under the same number.
    #[allow(unsafe_code)]
    pub fn spawn(&self, mut command: Command, inherit: Option<RawFd>) -> io::Result<Child> {
        // Envoy overwrites PR_SET_PDEATHSIG (Envoy at 0042aea,
        // `source/server/hot_restart_impl.cc`). So the kernel is told to send SIGKILL when this
        // pipe, whose other end only the keeper holds, closes.
        let (watched, lifeline) = io::pipe()?;
        let fd = watched.as_raw_fd();
        // SAFETY: between fork and exec this calls only fcntl and getpid, which are
        // async-signal-safe, on descriptors that stay open until `spawn` has returned.
        unsafe {
            command.pre_exec(move || {
                Errno::result(libc::fcntl(fd, libc::F_SETOWN, -libc::getpid()))?;
                Errno::result(libc::fcntl(fd, F_SETSIG, libc::SIGKILL))?;
                Errno::result(libc::fcntl(fd, libc::F_SETFL, libc::O_ASYNC))?;
                for fd in inherit.into_iter().chain([fd]) {
                    Errno::result(libc::fcntl(fd, libc::F_SETFD, 0))?;
                }
                Ok(())
            });
        }
        let mut children = locked(&self.0);
        let pid = command.stdin(Stdio::null()).process_group(0).spawn()?.id();
        Ok(self.track(&mut children, pid, lifeline.into()))
    }

    /// Takes charge of a child from before an exec. This call must come before [`Self::start`].
    pub fn adopt(&self, pid: u32, lifeline: OwnedFd) -> Option<Child> {
        let is_left = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        waitid(Id::Pid(Pid::from_raw(pid.cast_signed())), is_left).ok()?;
        Some(self.track(&mut locked(&self.0), pid, lifeline))
    }

    fn track(&self, children: &mut Children, pid: u32, lifeline: OwnedFd) -> Child {
        let (sender, exit) = watch::channel(None);
        children.insert(Pid::from_raw(pid.cast_signed()), sender);
        Child { pid, exit, reaper: self.clone(), lifeline }
    }

    /// Runs `command` to its end or to `deadline`.
    pub async fn output(
        &self,
        mut command: Command,
        inherit: Option<RawFd>,
        deadline: Duration,
    ) -> io::Result<Output> {
        let (out, stdout) = pipe::pipe()?;
        let (err, stderr) = pipe::pipe()?;
        command.stdout(out.into_blocking_fd()?).stderr(err.into_blocking_fd()?);
        let child = self.spawn(command, inherit)?;
        child.set_expendable(true);
        let finished = async {
            let exit = async { Ok(child.wait().await) };
            let (stdout, stderr, exit) = tokio::try_join!(whole(stdout), head(stderr), exit)?;
            Ok(Output { exit, stdout, stderr: String::from_utf8_lossy(&stderr).into() })
        };
        tokio::time::timeout(deadline, finished).await.unwrap_or_else(|_| Err(timed_out(deadline)))
    }
}

/// A command whose process has just these signals blocked, and not those that the keeper has.
#[allow(unsafe_code)]
pub fn command_blocking(program: impl AsRef<OsStr>, blocked: SigSet) -> Command {
    let mut command = Command::new(program);
    // SAFETY: between fork and exec this calls only pthread_sigmask, which is async-signal-safe.
    unsafe { command.pre_exec(move || Ok(blocked.thread_set_mask()?)) };
    command
}

pub fn command(program: impl AsRef<OsStr>) -> Command {
    command_blocking(program, SigSet::empty())
}

/// Reads all that a command prints, of which a bootstrap is the most.
async fn whole(pipe: impl AsyncRead + Unpin) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if pipe.take(MAX_SIZE + 1).read_to_end(&mut bytes).await? as u64 > MAX_SIZE {
        return Err(io::Error::other(
            "it printed more than 16 MiB; check that it is the right command",
        ));
    }
    Ok(bytes)
}

/// Reads to the end, so that the writer never blocks, and keeps the beginning.
async fn head(mut pipe: impl AsyncRead + Unpin) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    (&mut pipe).take(MAX_STDERR).read_to_end(&mut bytes).await?;
    tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await?;
    Ok(bytes)
}

/// What a process that has ended printed.
pub struct Output {
    pub exit: ExitStatus,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

/// A running child. Dropping this value kills its process group.
pub struct Child {
    pub pid: u32,
    exit: watch::Receiver<Option<ExitStatus>>,
    reaper: Reaper,
    lifeline: OwnedFd,
}

impl Child {
    pub fn lifeline(&self) -> RawFd {
        self.lifeline.as_raw_fd()
    }

    /// Sets whether the kernel kills this child first if memory runs out. Left to itself the kernel
    /// takes the largest process, which is the serving Envoy.
    pub fn set_expendable(&self, is_expendable: bool) {
        let score =
            if is_expendable { Ok(b"1000".into()) } else { fs::read("/proc/self/oom_score_adj") };
        let path = format!("/proc/{}/oom_score_adj", self.pid);
        let _unreaped = locked(&self.reaper.0);
        if self.exit.borrow().is_none()
            && let Err(error) = score.and_then(|score| fs::write(&path, score))
        {
            tracing::debug!("cannot write {path}: {error}");
        }
    }

    pub fn signal(&self, signal: Signal) {
        let _unreaped = locked(&self.reaper.0);
        if self.exit.borrow().is_none() {
            // The call can fail only for a process that has just ended.
            let _ = killpg(Pid::from_raw(self.pid.cast_signed()), signal);
        }
    }

    pub async fn wait(&self) -> ExitStatus {
        let mut exit = self.exit.clone();
        let ended = exit.wait_for(Option::is_some).await.ok().and_then(|exit| *exit);
        ended.expect("the reaper sends the status before it drops the sender")
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.signal(Signal::SIGKILL);
    }
}
