//! Saves the keeper's state, so that the next keeper in this process can take it up.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use keeper_core::health::{Condition, HealthStatus, Reason};
use keeper_core::saved::{self, SavedDocument, SavedProcess, SavedResources, SavedState};
use keeper_core::supervisor::Supervisor;
use keeper_core::supervisor::urgency::Urgency;

use super::execute::Adapters;
use crate::process::memory::{contents, memfd};
use crate::process::reexec;
use crate::xds::content::Snapshot;

/// Saving takes time, so the steps of a rotation that can wait share one save.
const SAVE_DELAY: Duration = Duration::from_millis(50);

/// Decides when to save, and keeps open the files that the last saved state names.
pub struct Saver {
    sockets: Sockets,
    bootstraps: BTreeMap<String, File>,
    cache: Vec<Snapshot>,
    /// The summary at the last save. `None` if that save failed.
    saved: Option<Summary>,
    next_save: Option<Instant>,
}

/// The keeper's own listeners, which it hands on through an exec.
pub struct Sockets {
    pub relay: RawFd,
    pub relay_name: String,
    pub listener: Option<RawFd>,
    pub socket: Rc<Cell<Option<RawFd>>>,
    pub abstract_socket: Option<RawFd>,
}

/// The part of the state that is saved at once whenever it changes.
#[derive(PartialEq)]
struct Summary {
    health: (HealthStatus, Reason),
    processes: Vec<SavedProcess>,
    socket: Option<RawFd>,
}

impl Saver {
    pub fn new(sockets: Sockets) -> Self {
        let bootstraps = BTreeMap::new();
        let cache = Vec::new();
        Self { sockets, bootstraps, cache, saved: None, next_save: None }
    }

    /// When the loop must next call [`Self::save_if_due`].
    pub fn deadline(&self) -> Option<Instant> {
        self.next_save
    }

    pub fn save_if_due(
        &mut self,
        supervisor: &Supervisor,
        adapters: &Adapters,
        urgency: Urgency,
        health: &Condition,
    ) {
        let summary = Some(Summary {
            health: (health.status, health.reason),
            processes: adapters.saved_processes(),
            socket: self.sockets.socket.get(),
        });
        let now = Instant::now();
        let is_due = self.next_save.is_some_and(|at| at <= now);
        if urgency == Urgency::Now || summary != self.saved || is_due {
            let saved = self.save(supervisor, adapters).inspect_err(|error| {
                tracing::debug!("cannot save the state, until the next step: {error}");
            });
            self.saved = saved.ok().and(summary);
            self.next_save = None;
        } else if urgency == Urgency::Soon {
            self.next_save.get_or_insert(now + SAVE_DELAY);
        }
    }

    pub fn save(&mut self, supervisor: &Supervisor, adapters: &Adapters) -> io::Result<()> {
        let (supervisor, bootstraps) = saved::write(supervisor)?;
        let mut documents = BTreeMap::new();
        for (digest, bootstrap) in &bootstraps {
            if !self.bootstraps.contains_key(digest) {
                let file = memfd("bootstrap", bootstrap.document().as_bytes())?;
                self.bootstraps.insert(digest.clone(), file);
            }
            let file = SavedDocument::Descriptor(self.bootstraps[digest].as_raw_fd());
            documents.insert(digest.clone(), file);
        }
        let kept = adapters.kept_files();
        let cache = kept.iter().map(|(type_url, snapshot)| {
            SavedResources(type_url.clone(), snapshot.file.as_raw_fd(), snapshot.length)
        });
        let state = SavedState {
            version: saved::VERSION,
            relay: self.sockets.relay,
            relay_name: self.sockets.relay_name.clone(),
            listener: self.sockets.listener,
            socket: self.sockets.socket.get(),
            abstract_socket: self.sockets.abstract_socket,
            processes: adapters.saved_processes(),
            cache: cache.collect(),
            bootstraps: documents,
            supervisor,
        };
        reexec::save(&serde_json::to_vec(&state)?, &state.descriptors())?;
        // The files that only the state before this one named can be closed now.
        self.bootstraps.retain(|digest, _| bootstraps.contains_key(digest));
        self.cache = kept.iter().map(|(_, snapshot)| snapshot.clone()).collect();
        Ok(())
    }

    /// Returns the last saved state in one file, which another process can read.
    pub fn copy(&self) -> Result<File> {
        let mut state = SavedState::parse(&reexec::saved_json()?)?;
        for (digest, file) in &self.bootstraps {
            let text = String::from_utf8(contents(file)?)?;
            state.bootstraps.insert(digest.clone(), SavedDocument::Text(text));
        }
        Ok(memfd("state", &serde_json::to_vec(&state)?)?)
    }
}
