//! The keeper's own memory: files that live in it, giving it back, and keeping it out of dumps.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use nix::sys::memfd::{MFdFlags, memfd_create};

/// Makes a file that never touches a disk.
pub fn memfd(name: &str, content: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create(name, MFdFlags::MFD_CLOEXEC)?);
    file.write_all(content)?;
    Ok(file)
}

/// Reads all of a file, wherever its offset stands.
pub fn contents(file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; file.metadata()?.len() as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(bytes)
}

/// Gives back the free pages in the middle of the heap, which glibc never does by itself.
#[allow(unsafe_code)]
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: malloc_trim takes the allocator's own lock, and touches only free memory.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}

/// Makes large buffers go back to the system when they are freed. Left alone, glibc keeps as much
/// memory as the largest xDS message or bootstrap ever took, in a heap for each thread.
#[allow(unsafe_code)]
pub fn return_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt only sets parameters, and no other thread exists yet.
    unsafe {
        nix::libc::mallopt(nix::libc::M_MMAP_THRESHOLD, 128 * 1024);
        nix::libc::mallopt(nix::libc::M_ARENA_MAX, 1);
    }
}

/// Tokens and private keys pass through the keeper, so no core dump may be written of it.
pub fn forbid_core_dumps() -> io::Result<()> {
    Ok(nix::sys::prctl::set_dumpable(false)?)
}
