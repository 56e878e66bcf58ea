//! Turns signals and files into events.

use std::{io, thread};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;

use crate::config::{BootstrapFrom, Config, Origin};
use crate::model::bootstrap;
use crate::model::token_file as forms;
use crate::supervisor::protocol::{Event, Events, Rank};
use crate::sys::watch::{Reading, Watched, watch};

pub fn forward_signals(events: Events) -> io::Result<()> {
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP, SIGUSR1])?;
    let forward = move || {
        for signal in signals.forever() {
            events.send(match signal {
                SIGHUP => Event::Reload,
                SIGUSR1 => Event::ReopenLogs,
                _ => Event::Stop,
            });
        }
    };
    thread::Builder::new().name("signals".into()).spawn(forward).map(drop)
}

/// Returns what the sources hold now, and sends their changes from then on.
pub fn watch_sources(config: &Config, events: Events) -> io::Result<Vec<Event>> {
    let (mut fixed, mut files) = (Vec::new(), Vec::new());
    for (index, origin) in config.origins.iter().enumerate() {
        let rank = Rank(index);
        match origin {
            Origin::Value(token) => fixed.push(Event::Source(rank, Ok(vec![token.clone()]))),
            Origin::File(path) => files.push(Watched::new(path, move |path| {
                reading(forms::read(path), |it| Event::Source(rank, it))
            })),
            Origin::Login(credentials) => {
                files.push(Watched::new(&credentials.jwt_file, |_| {
                    Reading::Sound(Event::JwtWritten)
                }));
            }
            Origin::Bootstrap => {}
        }
    }
    if let BootstrapFrom::File(path) = &config.bootstrap {
        files.push(Watched::new(path, |path| {
            reading(bootstrap::supply_from(path), Event::Bootstrap)
        }));
    }
    fixed.extend(watch(files, move |event| events.send(event))?);
    Ok(fixed)
}

fn reading<T, E>(
    result: Result<T, E>,
    event: impl FnOnce(Result<T, E>) -> Event,
) -> Reading<Event> {
    if result.is_ok() { Reading::Sound(event(result)) } else { Reading::Faulty(event(result)) }
}
