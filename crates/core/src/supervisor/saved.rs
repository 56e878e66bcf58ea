//! Takes the supervisor up again after a crash or an upgrade of the keeper.
//!
//! The saved state is the supervisor itself, with every clock and every action that still awaits
//! its result. So nothing has to be guessed, and only the streams are new.

use anyhow::{Result, ensure};

use super::Supervisor;
use super::action::Action;
use super::event::Event;
use super::settings::Settings;
use crate::ids::EnvoyId;
use crate::saved::{self, Bootstraps, SavedState};
use crate::time::Moment;

impl Supervisor {
    /// `first` is what the sources hold now. [`Self::resume`] comes next.
    pub fn restore(
        state: &SavedState,
        bootstraps: Bootstraps,
        settings: Settings,
        now: Moment,
        first: Vec<Event>,
    ) -> Result<Self> {
        let json = state.supervisor.get().as_bytes();
        let mut supervisor: Self = saved::read(json, bootstraps)?;
        let has_same_sources = supervisor.tokens.sources().states().len() == settings.sources.len();
        ensure!(has_same_sources, "the saved state has other token sources than the options");
        supervisor.cx.settings = settings;
        supervisor.cx.now = now;
        for event in first {
            if supervisor.is_news(&event) {
                supervisor.apply(event);
            }
        }
        Ok(supervisor)
    }

    /// Returns the actions whose results were lost, to be carried out again.
    pub fn resume(&mut self) -> Vec<Action> {
        self.envoys.all_mut().for_each(|envoy| envoy.session_mut().on_lost());
        self.cx.awaited_actions()
    }

    /// A file written again is a reason to try its content again. A file only read again is not.
    fn is_news(&self, event: &Event) -> bool {
        match event {
            Event::SourceRead(rank, Ok(tokens)) => {
                let source = &self.tokens.sources().states()[rank.0];
                source.is_empty_now() || source.tokens() != tokens
            }
            Event::BootstrapRead(read) => !self.bootstrap.has_read(read),
            Event::JwtWritten => false,
            _ => true,
        }
    }

    pub fn envoy_ids(&self) -> Vec<EnvoyId> {
        self.envoys.all().map(|envoy| envoy.id()).collect()
    }

    /// The Envoy whose cache is kept for a replay.
    pub fn replay_source(&self) -> Option<EnvoyId> {
        self.replay.source()
    }

    pub fn is_stopping(&self) -> bool {
        self.shutdown.is_some()
    }
}
