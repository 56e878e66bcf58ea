//! Runs work that can block, such as reading a file, off the loop's thread.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Semaphore;

use crate::sync::locked;

/// All [`ThreadPool`] together use fewer threads than this, so no kind of work waits for another.
pub const MAX_THREADS: usize = 64;

/// A few threads for one kind of work, so that a hung mount cannot use up those of another.
pub struct ThreadPool {
    threads: usize,
    permits: Mutex<BTreeMap<String, Arc<Semaphore>>>,
}

impl ThreadPool {
    pub const fn new(threads: usize) -> Self {
        Self { threads, permits: Mutex::new(BTreeMap::new()) }
    }

    /// Runs `work`, and gives up waiting after `limit`. Work that hangs keeps its thread until it
    /// returns.
    pub async fn run<T: Send + 'static>(
        &self,
        limit: Duration,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<T> {
        self.run_for(String::new(), limit, work).await
    }

    /// Works like [`Self::run`], but each `subject`, such as a host's name, has threads of its own.
    pub async fn run_for<T: Send + 'static>(
        &self,
        subject: String,
        limit: Duration,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<T> {
        let permits = {
            let mut all = locked(&self.permits);
            all.retain(|_, permits| Arc::strong_count(permits) > 1);
            all.entry(subject).or_insert_with(|| Semaphore::new(self.threads).into()).clone()
        };
        let done = async {
            let permit = permits.acquire_owned().await.map_err(io::Error::other)?;
            Ok(tokio::task::spawn_blocking(move || (work(), permit).0).await?)
        };
        tokio::time::timeout(limit, done).await.unwrap_or_else(|_| Err(timed_out(limit)))
    }
}

pub fn timed_out(limit: Duration) -> io::Error {
    let limit = humantime::format_duration(limit);
    io::Error::new(io::ErrorKind::TimedOut, format!("it took longer than {limit}"))
}
