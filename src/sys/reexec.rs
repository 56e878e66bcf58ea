//! Replaces the running keeper with a fresh one in the same process, after a crash or for an
//! upgrade. The pid stays, and so do the children and the descriptors that the saved state names.
//!
//! The state is in a memfd that begins with a [`Header`]. All that a crash needs is prepared in
//! advance, since a signal handler may call next to nothing.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CStr, CString, OsString, c_char, c_int};
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, OnceLock};
use std::{env, io};

use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use super::memory::{contents, memfd};

/// Holds `PID:FD`. The pid keeps a child that inherits it from taking it for its own.
const VARIABLE: &str = "ENVOY_KEEPER_STATE";
const CRASH_SIGNALS: [Signal; 5] =
    [Signal::SIGABRT, Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGILL, Signal::SIGFPE];
/// These stay blocked across the exec, until the new keeper has its handlers.
const COMMAND_SIGNALS: [Signal; 5] =
    [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGUSR1, Signal::SIGUSR2];

/// Set by the stop signals' own handler, so that a crash cannot lose one.
pub static STOP_REQUESTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
static PLAN: OnceLock<Plan> = OnceLock::new();

/// The start of the state's memfd: 32-bit words in the machine's byte order. The JSON follows it.
/// This layout is part of version 1 of the state.
#[derive(Clone, Copy)]
struct Header([i32; Self::WORDS]);

impl Header {
    const WORDS: usize = 64;
    const SIZE: usize = Self::WORDS * 4;
    /// The signal of the crash, or 0 for an upgrade.
    const SIGNAL: usize = 0;
    const STOP_REQUESTED: usize = 1;
    const CRASHES: usize = 2;
    /// How many crashes in a row came straight after the one before.
    const STREAK: usize = 3;
    /// From here on, the descriptors to keep. The rest is -1.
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
    /// The signal that it crashed by. `None` after an upgrade.
    pub crash: Option<Signal>,
    pub crashes: u32,
    /// How many crashes in a row have come with no [`note_stable`] between them.
    pub streak: u32,
    pub was_told_to_stop: bool,
    pub json: Vec<u8>,
    pub descriptors: HashMap<RawFd, OwnedFd>,
}

/// The exec, ready to be made.
struct Plan {
    pid: u32,
    /// It always has this number. Each save puts another memfd behind it.
    state: File,
    arguments: Strings,
    variables: Strings,
}

/// A list of C strings as `execve` takes it. It is never freed.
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
/// It must come before anything is opened, or a number that has gone stale could be taken for one
/// of this keeper's own descriptors.
pub fn inherit() -> Option<Inheritance> {
    let value = env::var(VARIABLE).ok()?;
    let (pid, fd) = value.split_once(':')?;
    (pid.parse() == Ok(std::process::id())).then_some(())?;
    let state = File::from(adopt(fd.parse().ok()?)?);
    let mut header = Header::read(&state).ok()?;
    let descriptors = header.descriptors().filter(|fd| *fd != state.as_raw_fd());
    let descriptors: std::collections::BTreeSet<RawFd> = descriptors.collect();
    let descriptors = descriptors.into_iter().filter_map(|fd| Some((fd, adopt(fd)?))).collect();
    let crash = Signal::try_from(header.0[Header::SIGNAL]).ok();
    if crash.is_some() {
        header.0[Header::CRASHES] += 1;
        header.0[Header::STREAK] += 1;
    }
    STOP_REQUESTED.store(header.0[Header::STOP_REQUESTED] != 0, SeqCst);
    state.write_all_at(&header.bytes(), 0).ok()?;
    let json = contents(&state).ok()?.split_off(Header::SIZE);
    // An exec of /proc/self/exe renames the process.
    let _ = nix::sys::prctl::set_name(c"envoy-keeper");
    arm(state).ok()?;
    let (crashes, streak) = (header.0[Header::CRASHES] as u32, header.0[Header::STREAK] as u32);
    Some(Inheritance {
        crash,
        crashes,
        streak,
        was_told_to_stop: STOP_REQUESTED.load(SeqCst),
        json,
        descriptors,
    })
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
    Ok(())
}

/// The JSON of the last save.
pub fn saved_json() -> io::Result<Vec<u8>> {
    Ok(contents(&PLAN.get().ok_or(Errno::ENOENT)?.state)?.split_off(Header::SIZE))
}

/// Says that this keeper has run for long enough to end a streak of crashes.
pub fn note_stable() {
    if let Some(plan) = PLAN.get() {
        let _ = plan.state.write_all_at(&0_i32.to_ne_bytes(), Header::STREAK as u64 * 4);
    }
}

/// Lets in every signal. Their handlers must be in place. Besides those that were held back across
/// the exec, one stays blocked whose handler the crash interrupted.
pub fn unblock_signals() -> io::Result<()> {
    Ok(SigSet::all().thread_unblock()?)
}

/// Whether a stop signal has come, or waits to be let in.
pub fn is_stop_requested() -> bool {
    let pending = super::process::pending_signals(std::process::id()).unwrap_or_default();
    STOP_REQUESTED.load(SeqCst)
        || pending.contains(&Signal::SIGTERM)
        || pending.contains(&Signal::SIGINT)
}

/// Runs `program` in this keeper's place. It returns only if that fails, with all as it was.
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
    let (arguments, variables) =
        (Strings::new(env::args_os()), Strings::new(variables.chain([own.into()])));
    PLAN.get_or_init(|| Plan { pid, state, arguments, variables });
    LazyLock::force(&STOP_REQUESTED);
    // On the alternate stack, which is all that is left after an overflow of the usual one.
    let action = SigAction::new(
        SigHandler::Handler(on_crash),
        SaFlags::SA_ONSTACK,
        SigSet::from_iter(CRASH_SIGNALS),
    );
    for signal in CRASH_SIGNALS {
        // SAFETY: the handler allocates nothing, takes no lock and makes only system calls.
        unsafe { sigaction(signal, &action) }?;
    }
    Ok(SigSet::from_iter(CRASH_SIGNALS).thread_unblock()?)
}

extern "C" fn on_crash(signal: c_int) {
    let (pid, thread) = (nix::unistd::getpid().as_raw(), nix::unistd::gettid().as_raw());
    match PLAN.get().filter(|plan| plan.pid == pid.cast_unsigned()) {
        Some(plan) if thread == pid => drop(plan.exec(c"/proc/self/exe", signal)),
        Some(_) => {
            // The exec is left to the main thread, which started the Envoys. If that thread ended,
            // each would get a SIGTERM that looks like a finished handover.
            // SAFETY: tgkill takes only numbers.
            unsafe { libc::syscall(libc::SYS_tgkill, pid, pid, signal) };
            loop {
                nix::unistd::pause();
            }
        }
        // A child between its fork and its own exec.
        None => {}
    }
    // SAFETY: _exit runs no handler and no destructor.
    unsafe { libc::_exit(128 + signal) }
}

impl Plan {
    /// It is called from a signal handler, so it must not allocate or lock.
    fn exec(&self, program: &CStr, signal: c_int) -> io::Error {
        let Ok(mut header) = Header::read(&self.state) else { return Errno::EIO.into() };
        let commands = SigSet::from_iter(COMMAND_SIGNALS);
        let _ = commands.thread_block();
        header.0[Header::SIGNAL] = signal;
        header.0[Header::STOP_REQUESTED] = STOP_REQUESTED.load(SeqCst).into();
        let _ = self.state.write_all_at(&header.bytes(), 0);
        let set_flags = |flags: c_int| {
            for fd in header.descriptors().chain([self.state.as_raw_fd()]) {
                // SAFETY: it changes only a flag, and fails harmlessly for a closed descriptor.
                unsafe { libc::fcntl(fd, libc::F_SETFD, flags) };
            }
        };
        set_flags(0);
        // SAFETY: both lists end in a null pointer, and their strings are never freed.
        unsafe { libc::execve(program.as_ptr(), self.arguments.as_ptr(), self.variables.as_ptr()) };
        let error = io::Error::last_os_error();
        set_flags(libc::FD_CLOEXEC);
        let _ = commands.thread_unblock();
        error
    }
}
