//! Turns the token sources and the bootstrap's file into events.

// A reading is an event either way, and is made once for each written file.
#![allow(clippy::result_large_err)]

use std::io;

use keeper_core::ids::Rank;
use keeper_core::supervisor::event::Event;
use keeper_core::text::without_secrets;
use keeper_host::config::Config;
use keeper_host::config::bootstrap::BootstrapConfig;
use keeper_host::config::sources::SourceConfig;
use keeper_host::file::read_tokens;

use super::events::Events;
use super::watch::{self, Watched};
use crate::bootstrap;

/// Returns what the sources hold now, and sends their changes from then on.
pub fn watch(
    config: &Config,
    bootstrap: &BootstrapConfig,
    events: Events,
) -> io::Result<Vec<Event>> {
    let mut first = Vec::new();
    let mut files = Vec::new();
    for (index, (_, source)) in config.sources.iter().enumerate() {
        let rank = Rank(index);
        match source {
            SourceConfig::Value(token) => {
                first.push(Event::SourceRead(rank, Ok(vec![token.clone()])));
            }
            SourceConfig::File(path) => files.push(Watched::new(path, move |path| {
                let read = read_tokens(path);
                let name = without_secrets(&path.to_string_lossy());
                match &read {
                    Ok(tokens) => tracing::debug!("read the tokens {tokens:?} from {name}"),
                    Err(error) => tracing::debug!("{name} {error}"),
                }
                reading(read, |result| Event::SourceRead(rank, result))
            })),
            SourceConfig::Login(login) => {
                files.push(Watched::new(&login.jwt_file, |_| Ok(Event::JwtWritten)));
            }
            SourceConfig::Bootstrap => {}
        }
    }
    let overlay = config.envoy_args.overlay.clone();
    match bootstrap.clone() {
        BootstrapConfig::File(file) => files.push(Watched::new(&file.path.clone(), move |_| {
            reading(bootstrap::read_file(&file, &overlay), Event::BootstrapRead)
        })),
        BootstrapConfig::ConfigYaml => {
            first.push(Event::BootstrapRead(bootstrap::read_config_yaml(&overlay)));
        }
        BootstrapConfig::Command(_) | BootstrapConfig::Agent(_) => {}
    }
    first.extend(watch::watch(files, move |event| events.send(event))?);
    Ok(first)
}

/// Turns `result` into an event, and keeps whether it is `Ok` or `Err`.
fn reading<T, E>(
    result: Result<T, E>,
    event: impl FnOnce(Result<T, E>) -> Event,
) -> Result<Event, Event> {
    if result.is_ok() { Ok(event(result)) } else { Err(event(result)) }
}
