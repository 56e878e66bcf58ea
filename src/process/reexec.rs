//! Replaces the running keeper with a fresh one in the same process, after a crash or for an
//! upgrade. The pid stays, and so do the children and the descriptors that the saved state names.
//!
//! The state is in a memfd that begins with a [`Header`]. All that a crash needs is prepared in
//! advance, since a signal handler may call next to nothing.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, OsString, c_char, c_int};
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;
use std::{env, io, thread};

use keeper_core::notice::Notice;
use keeper_core::saved::SavedState;
use keeper_host::sync::locked;
use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use super::memory::{contents, memfd};
use super::signals::{CRASHES, STOP_REQUESTED, TAKEN};

/// This variable holds `PID:FD`. The pid keeps a child that inherits the variable from taking the
/// state for its own.
pub const VARIABLE: &str = "ENVOY_KEEPER_STATE";
/// The streak of crashes is capped here, since a longer one would not lengthen the pause.
const MAX_STREAK: i32 = 13;
const EXEC_RETRY: Duration = Duration::from_secs(1);

static PLAN: OnceLock<Plan> = OnceLock::new();
/// The descriptors that the last keeper left. Each stays open until this keeper has saved its own
/// state, so that no failure before then can close an Envoy's lifeline.
static INHERITED: Mutex<Vec<OwnedFd>> = Mutex::new(Vec::new());

/// The start of the state's memfd, in 32-bit words of the machine's byte order. The JSON follows
/// the header. This layout is part of the saved state's format.
#[derive(Clone, Copy)]
struct Header([i32; Self::WORDS]);

impl Header {
    const WORDS: usize = 64;
    const SIZE: usize = Self::WORDS * 4;
    /// The signal of the crash, or 0 for an upgrade.
    const SIGNAL: usize = 0;
    const STOP_REQUESTED: usize = 1;
    const CRASHES: usize = 2;
    /// How many starts have failed or crashed lately.
    const STREAK: usize = 3;
    const TAKEN_SIGNALS: usize = 4;
    /// How many starts have failed or crashed since a stop signal came.
    const STREAK_WHILE_STOPPING: usize = 5;
    /// Whether the last keeper failed to start, and so the crash has been counted already.
    const IS_RETRY: usize = 6;
    /// The descriptors to keep begin at this word. The unused words are -1.
    const DESCRIPTORS: usize = 8;

    fn bytes(&self) -> [u8; Self::SIZE] {
        std::array::from_fn(|at| self.0[at / 4].to_ne_bytes()[at % 4])
    }

    fn read(file: &File) -> io::Result<Self> {
        let mut bytes = [0; Self::SIZE];
        file.read_exact_at(&mut bytes, 0)?;
        Ok(Self(std::array::from_fn(|word| i32::from_ne_bytes(bytes.as_chunks().0[word]))))
    }

    fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.0[Self::DESCRIPTORS..].iter().copied().filter(|fd| *fd >= 0)
    }
}

/// What the keeper before this one left behind.
pub struct Inheritance {
    /// The signal by which the last keeper crashed, or `None` after an upgrade.
    crash: Option<Signal>,
    pub crashes: u32,
    /// How many starts have failed or crashed, less one for each [`note_stable`].
    pub streak: u32,
    pub streak_while_stopping: u32,
    json: Vec<u8>,
}

impl Inheritance {
    pub fn state(&self) -> anyhow::Result<SavedState> {
        SavedState::parse(&self.json)
    }

    /// Why the last keeper ended.
    pub fn notice(&self) -> Notice {
        match self.crash {
            Some(signal) => Notice::KeeperCrashed { signal: signal.as_str() },
            None => Notice::Upgraded,
        }
    }
}

/// The exec, ready to be made.
struct Plan {
    pid: u32,
    /// The state's descriptor always has the same number. Each save puts another memfd behind it.
    state: File,
    arguments: Strings,
    variables: Strings,
}

/// A list of C strings as `execve` takes it. The strings are never freed.
struct Strings(Vec<usize>);

impl Strings {
    fn new(strings: impl Iterator<Item = OsString>) -> Self {
        let leaked =
            strings.filter_map(|text| CString::new(text.into_vec()).ok()).map(CString::into_raw);
        Self(leaked.map(|pointer| pointer.expose_provenance()).chain([0]).collect())
    }

    fn as_ptr(&self) -> *const *const c_char {
        self.0.as_ptr().cast()
    }
}

/// Takes over from the keeper that this process was until its exec, if it was one.
///
/// This call must come before anything is opened. Otherwise a stale number could be taken for one
/// of this keeper's own descriptors.
pub fn inherit() -> Option<Inheritance> {
    let value = env::var(VARIABLE).ok()?;
    let (pid, fd) = value.split_once(':')?;
    (pid.parse() == Ok(std::process::id())).then_some(())?;
    let state = File::from(adopt(fd.parse().ok()?)?);
    let mut header = Header::read(&state).ok()?;
    let descriptors = header.descriptors().filter(|fd| *fd != state.as_raw_fd());
    *locked(&INHERITED) = BTreeSet::from_iter(descriptors).into_iter().filter_map(adopt).collect();
    let crash = Signal::try_from(header.0[Header::SIGNAL]).ok();
    let is_retry = std::mem::take(&mut header.0[Header::IS_RETRY]) != 0;
    let is_stopping = header.0[Header::STOP_REQUESTED] != 0;
    if crash.is_some() || is_retry {
        header.0[Header::CRASHES] += i32::from(!is_retry);
        header.0[Header::STREAK] += 1;
        header.0[Header::STREAK_WHILE_STOPPING] += i32::from(is_stopping);
    }
    STOP_REQUESTED.store(is_stopping, SeqCst);
    TAKEN.store(header.0[Header::TAKEN_SIGNALS], SeqCst);
    state.write_all_at(&header.bytes(), 0).ok()?;
    let json = contents(&state).ok()?.split_off(Header::SIZE);
    // An exec of /proc/self/exe renames the process.
    let _ = nix::sys::prctl::set_name(c"envoy-keeper");
    arm(state).ok()?;
    let [crashes, streak, streak_while_stopping] =
        [Header::CRASHES, Header::STREAK, Header::STREAK_WHILE_STOPPING]
            .map(|word| header.0[word].cast_unsigned());
    Some(Inheritance { crash, crashes, streak, streak_while_stopping, json })
}

/// A copy of a descriptor that the last keeper left. If none can be made, this keeper starts again.
pub fn inherited<T: From<OwnedFd>>(fd: RawFd) -> Option<T> {
    let copy = locked(&INHERITED).iter().find(|inherited| inherited.as_raw_fd() == fd)?.try_clone();
    Some(copy.unwrap_or_else(|_| retry()).into())
}

/// Owns an inherited descriptor, if it is open, and has it closed on exec again.
fn adopt(fd: RawFd) -> Option<OwnedFd> {
    // SAFETY: fcntl fails unless the descriptor is open. Nothing else in this process owns it,
    // since nothing has been opened yet and the caller adopts each number once.
    unsafe {
        (libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) == 0).then(|| OwnedFd::from_raw_fd(fd))
    }
}

/// Replaces the saved state in one step. From the first save on, a crash leads to an exec.
pub fn save(json: &[u8], descriptors: &[RawFd]) -> io::Result<()> {
    let mut header =
        PLAN.get().map_or(Ok(Header([0; Header::WORDS])), |plan| Header::read(&plan.state))?;
    let slots = &mut header.0[Header::DESCRIPTORS..];
    slots.fill(-1);
    slots.get_mut(..descriptors.len()).ok_or(Errno::EMFILE)?.copy_from_slice(descriptors);
    let file = memfd("state", &header.bytes())?;
    file.write_all_at(json, Header::SIZE as u64)?;
    let Some(plan) = PLAN.get() else { return arm(file) };
    // SAFETY: both descriptors are open, and the one that is replaced stays open and owned.
    Errno::result(unsafe {
        libc::dup3(file.as_raw_fd(), plan.state.as_raw_fd(), libc::O_CLOEXEC)
    })?;
    locked(&INHERITED).clear();
    Ok(())
}

/// The JSON of the last save.
pub fn saved_json() -> io::Result<Vec<u8>> {
    Ok(contents(&PLAN.get().ok_or(Errno::ENOENT)?.state)?.split_off(Header::SIZE))
}

/// Takes one off the streak of crashes, and tells whether any is left.
pub fn note_stable() -> bool {
    let lower = |plan: &Plan| {
        let streak = Header::read(&plan.state)?.0[Header::STREAK].clamp(1, MAX_STREAK) - 1;
        plan.set(Header::STREAK, streak).map(|()| streak > 0)
    };
    PLAN.get().is_some_and(|plan| lower(plan).unwrap_or(true))
}

/// Starts again from the saved state, for a keeper that could not take it up.
pub fn retry() -> ! {
    if let Some(plan) = PLAN.get() {
        let signal = Header::read(&plan.state).map_or(0, |header| header.0[Header::SIGNAL]);
        let _ = plan.set(Header::IS_RETRY, 1);
        plan.exec_self(signal);
    }
    std::process::abort()
}

/// Runs `program` in this keeper's place. The call returns only if the exec fails, and nothing has
/// changed then.
pub fn upgrade(program: &Path) -> io::Error {
    match (PLAN.get(), CString::new(program.as_os_str().as_encoded_bytes())) {
        (Some(plan), Ok(program)) => plan.exec(&program, 0),
        _ => Errno::EINVAL.into(),
    }
}

fn arm(state: File) -> io::Result<()> {
    let pid = std::process::id();
    let variables = env::vars_os().filter(|(name, _)| name != VARIABLE);
    let variables = variables.map(|(name, value)| [name, "=".into(), value].into_iter().collect());
    let own = format!("{VARIABLE}={pid}:{}", state.as_raw_fd());
    let arguments = Strings::new(env::args_os());
    let variables = Strings::new(variables.chain([own.into()]));
    PLAN.get_or_init(|| Plan { pid, state, arguments, variables });
    // The handler runs on the alternate stack, which is all that is left after a stack overflow.
    let action = SigAction::new(
        SigHandler::Handler(on_crash),
        SaFlags::SA_ONSTACK,
        SigSet::from_iter(CRASHES),
    );
    for signal in CRASHES {
        // SAFETY: the handler allocates nothing, takes no lock and makes only system calls.
        unsafe { sigaction(signal, &action) }?;
    }
    Ok(SigSet::from_iter(CRASHES).thread_unblock()?)
}

extern "C" fn on_crash(signal: c_int) {
    let pid = nix::unistd::getpid().as_raw();
    let thread = nix::unistd::gettid().as_raw();
    match PLAN.get().filter(|plan| plan.pid == pid.cast_unsigned()) {
        Some(plan) if thread == pid => plan.exec_self(signal),
        Some(_) => {
            // The exec is left to the main thread, which started the Envoys. If that thread ended,
            // each Envoy would get a SIGTERM that looks like a finished handover.
            // SAFETY: tgkill takes only numbers.
            unsafe { libc::syscall(libc::SYS_tgkill, pid, pid, signal) };
            loop {
                nix::unistd::pause();
            }
        }
        // The process is a child between its fork and its own exec.
        None => {}
    }
    // SAFETY: _exit runs no handler and no destructor.
    unsafe { libc::_exit(128 + signal) }
}

impl Plan {
    fn set(&self, word: usize, value: i32) -> io::Result<()> {
        self.state.write_all_at(&value.to_ne_bytes(), word as u64 * 4)
    }

    /// Tries until the exec works. An exec can fail for lack of memory, and giving up would end
    /// Envoy.
    fn exec_self(&self, signal: c_int) -> ! {
        loop {
            self.exec(c"/proc/self/exe", signal);
            thread::sleep(EXEC_RETRY);
        }
    }

    /// A signal handler calls this function, so it must not allocate or lock.
    fn exec(&self, program: &CStr, signal: c_int) -> io::Error {
        let Ok(mut header) = Header::read(&self.state) else { return Errno::EIO.into() };
        // A crash that comes from here on waits for the next keeper's handler.
        let crashes = SigSet::from_iter(CRASHES);
        let _ = crashes.thread_block();
        header.0[Header::SIGNAL] = signal;
        header.0[Header::STOP_REQUESTED] = STOP_REQUESTED.load(SeqCst).into();
        header.0[Header::TAKEN_SIGNALS] = TAKEN.load(SeqCst);
        let _ = self.state.write_all_at(&header.bytes(), 0);
        let set_flags = |flags: c_int| {
            for fd in header.descriptors().chain([self.state.as_raw_fd()]) {
                // SAFETY: fcntl changes only a flag, and fails harmlessly for a closed descriptor.
                unsafe { libc::fcntl(fd, libc::F_SETFD, flags) };
            }
        };
        set_flags(0);
        // SAFETY: both lists end in a null pointer, and their strings are never freed.
        unsafe { libc::execve(program.as_ptr(), self.arguments.as_ptr(), self.variables.as_ptr()) };
        let error = io::Error::last_os_error();
        set_flags(libc::FD_CLOEXEC);
        let _ = crashes.thread_unblock();
        error
    }
}
