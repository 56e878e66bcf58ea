//! The operating system: processes, files, threads and memory.

pub mod blocking;
pub mod cgroup;
pub mod file;
pub mod log_queue;
pub mod memory;
pub mod process;
pub mod procfs;
pub mod reexec;
pub mod root;
pub mod signals;
pub mod sync;
pub mod unix_peers;
pub mod watch;
