//! Starts the keeper again if its loop gets stuck, which costs Envoy nothing.
//!
//! systemd's watchdog would stop the whole unit instead, and Envoy with it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;
use std::{io, thread};

/// The loop must turn at least this often.
pub const PERIOD: Duration = Duration::from_secs(5);
/// Periods are counted, not timed, so that a pause of the whole process does no harm.
const MISSED_UNTIL_STUCK: u32 = 6;

/// Counts the periods since the loop's last turn, on a thread of its own.
pub struct Watchdog(Arc<AtomicU32>);

impl Watchdog {
    pub fn start() -> io::Result<Self> {
        let missed = Arc::<AtomicU32>::default();
        let counted = missed.clone();
        thread::Builder::new().name("watchdog".into()).spawn(move || {
            while counted.fetch_add(1, Relaxed) < MISSED_UNTIL_STUCK {
                thread::sleep(PERIOD);
            }
            panic!("its loop is stuck");
        })?;
        Ok(Self(missed))
    }

    pub fn on_turn(&self) {
        self.0.store(0, Relaxed);
    }
}
