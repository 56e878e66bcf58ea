//! The signals that command the keeper.
//!
//! The signals stay blocked in every thread, and the loop takes them one at a time. A signal that
//! has not been taken waits in the kernel through any exec. A signal that has been taken is noted
//! for the next keeper until it has been dealt with.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};

use keeper_host::procfs::pending_signals;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

const STOPS: [Signal; 2] = [Signal::SIGTERM, Signal::SIGINT];
pub const CRASHES: [Signal; 5] =
    [Signal::SIGABRT, Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGILL, Signal::SIGFPE];

/// Whether a stop signal has ever come.
pub(super) static STOP_REQUESTED: AtomicBool = AtomicBool::new(false);
/// The other signals that have been taken and not yet dealt with, a bit each.
pub(super) static TAKEN: AtomicI32 = AtomicI32::new(0);

/// Some of the blocked signals, as they come.
pub struct Signals(AsyncFd<SignalFd>);

impl Signals {
    /// Blocks `signals` in this thread, and so in the threads that it starts from now on.
    #[allow(unsafe_code)]
    pub fn new(signals: impl IntoIterator<Item = Signal>) -> io::Result<Self> {
        let set = SigSet::from_iter(signals);
        set.thread_block()?;
        let file = SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        // SAFETY: `file` owns its descriptor, which stays open and the same until it is dropped.
        Ok(Self(unsafe { AsyncFd::register_with_interest(file, Interest::READABLE) }?))
    }

    /// Call [`dealt_with`] once the effect of the signal has been saved.
    pub async fn next(&self) -> io::Result<Signal> {
        self.0.async_io(Interest::READABLE, take).await
    }
}

/// A memfd counts against `ulimit -f`. With SIGXFSZ blocked, a write past the limit only fails.
pub fn survive_file_size_limit() {
    // Blocking fails only for a signal that does not exist.
    let _ = SigSet::from(Signal::SIGXFSZ).thread_block();
}

fn take(file: &SignalFd) -> io::Result<Signal> {
    // A crash signal from outside must not come between taking a signal and noting it.
    let crashes = SigSet::from_iter(CRASHES);
    crashes.thread_block()?;
    let taken = file.read_signal().map(|info| Signal::try_from(info?.ssi_signo.cast_signed()).ok());
    match taken {
        Ok(Some(signal)) if STOPS.contains(&signal) => STOP_REQUESTED.store(true, SeqCst),
        Ok(Some(signal)) => drop(TAKEN.fetch_or(bit(signal), SeqCst)),
        _ => {}
    }
    crashes.thread_unblock()?;
    taken?.ok_or(io::ErrorKind::WouldBlock.into())
}

fn bit(signal: Signal) -> i32 {
    1 << signal as i32
}

pub fn dealt_with(signal: Signal) {
    TAKEN.fetch_and(!bit(signal), SeqCst);
}

/// Sends again what an earlier keeper in this process took and did not deal with.
pub fn send_again(is_stopping: bool) {
    let stop =
        (STOP_REQUESTED.load(SeqCst) && !is_stopping && !is_stop_pending()).then_some(STOPS[0]);
    let taken = Signal::iterator().filter(|signal| TAKEN.load(SeqCst) & bit(*signal) != 0);
    for signal in taken.chain(stop) {
        // A process may always signal itself.
        let _ = kill(Pid::this(), signal);
    }
}

/// Whether a stop signal has come, or waits to be taken.
pub fn is_stop_requested() -> bool {
    STOP_REQUESTED.fetch_or(is_stop_pending(), SeqCst);
    STOP_REQUESTED.load(SeqCst)
}

fn is_stop_pending() -> bool {
    let pending = pending_signals(std::process::id()).unwrap_or_default();
    STOPS.iter().any(|stop| pending.contains(stop))
}
