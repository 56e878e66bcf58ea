//! Turns signals and files into events.

// A reading is an event either way, and is made once for each written file.
#![allow(clippy::result_large_err)]

use std::{io, thread};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;
use tokio::sync::mpsc;

use super::bootstrap;
use super::events::Events;
use crate::config::Config;
use crate::config::bootstrap::BootstrapConfig;
use crate::config::sources::SourceConfig;
use crate::model::ids::Rank;
use crate::supervisor::event::Event;
use crate::sys::file::read_tokens;
use crate::sys::reexec;
use crate::sys::watch::{self, Watched};

/// SIGUSR2 concerns the runtime alone, so it goes to `upgrades`.
pub fn forward_signals(events: Events, upgrades: mpsc::Sender<()>) -> io::Result<()> {
    for stop in [SIGTERM, SIGINT] {
        signal_hook::flag::register(stop, reexec::STOP_REQUESTED.clone())?;
    }
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2])?;
    // A keeper has no known way to panic, so a build for tests does it on request.
    #[cfg(debug_assertions)]
    signals.add_signal(signal_hook::consts::SIGVTALRM)?;
    let forward = move || {
        for signal in signals.forever() {
            match signal {
                SIGTERM | SIGINT => events.send(Event::Stop),
                SIGHUP => events.send(Event::Reload),
                SIGUSR1 => events.send(Event::ReopenLogs),
                // One that is already waiting does for both.
                SIGUSR2 => _ = upgrades.try_send(()),
                _ => panic!("a test asked for it"),
            }
        }
    };
    thread::Builder::new().name("signals".into()).spawn(forward)?;
    reexec::unblock_signals()
}

/// Returns what the sources hold now, and sends their changes from then on.
pub fn watch(config: &Config, events: Events) -> io::Result<Vec<Event>> {
    let (mut first, mut files) = (Vec::new(), Vec::new());
    for (index, (_, source)) in config.common.sources.iter().enumerate() {
        let rank = Rank(index);
        match source {
            SourceConfig::Value(token) => {
                first.push(Event::SourceRead(rank, Ok(vec![token.clone()])));
            }
            SourceConfig::File(path) => files.push(Watched::new(path, move |path| {
                reading(read_tokens(path), |result| Event::SourceRead(rank, result))
            })),
            SourceConfig::Login(login) => {
                files.push(Watched::new(&login.jwt_file, |_| Ok(Event::JwtWritten)));
            }
            SourceConfig::Bootstrap => {}
        }
    }
    if let BootstrapConfig::File { path, is_nomads } = config.bootstrap.clone() {
        files.push(Watched::new(&path, move |path| {
            reading(bootstrap::read_file(path, is_nomads), Event::BootstrapRead)
        }));
    }
    first.extend(watch::watch(files, move |event| events.send(event))?);
    Ok(first)
}

/// The event for `result`, as an `Err` if that is one.
fn reading<T, E>(
    result: Result<T, E>,
    event: impl FnOnce(Result<T, E>) -> Event,
) -> Result<Event, Event> {
    if result.is_ok() { Ok(event(result)) } else { Err(event(result)) }
}
