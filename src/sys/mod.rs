//! The operating system.

pub mod cgroup;
pub mod file;
pub mod process;
pub mod watch;
