//! Runs work that can block, such as reading a file, off the loop's thread.

use std::io;
use std::time::Duration;

use tokio::sync::Semaphore;

/// A few threads for one kind of work, so that a hung mount cannot use up those of another.
pub struct Workers(Semaphore);

impl Workers {
    pub const fn new(threads: usize) -> Self {
        Self(Semaphore::const_new(threads))
    }

    /// Gives up waiting after `limit`. Work that hangs keeps its thread until it returns.
    pub async fn run<T: Send + 'static>(
        &'static self,
        limit: Duration,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<T> {
        let done = async {
            let permit = self.0.acquire().await.map_err(io::Error::other)?;
            Ok(tokio::task::spawn_blocking(move || (work(), permit).0).await?)
        };
        tokio::time::timeout(limit, done).await.unwrap_or_else(|_| Err(timed_out(limit)))
    }
}

pub fn timed_out(limit: Duration) -> io::Error {
    let limit = humantime::format_duration(limit);
    io::Error::new(io::ErrorKind::TimedOut, format!("it took longer than {limit}"))
}
