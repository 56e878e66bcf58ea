//! A crash or an upgrade of the keeper. Its streams end, and the work that it waited for is lost.

use std::mem::take;

use serde_json::json;

use super::world::World;
use crate::envoy::EnvoyCommand;
use crate::saved::{self, Bootstraps, SavedState};
use crate::supervisor::Supervisor;
use crate::supervisor::action::Action;
use crate::supervisor::event::Event;

/// A saved state around the supervisor's part, which is given as JSON.
fn saved_state(supervisor: &str) -> SavedState {
    let state = json!({"version": saved::VERSION, "relay": 3, "relay_name": "", "processes": [],
        "cache": [], "bootstraps": {}, "supervisor": "@SUPERVISOR@"});
    let json = state.to_string().replace("\"@SUPERVISOR@\"", supervisor);
    SavedState::parse(json.as_bytes()).unwrap()
}

impl World {
    pub fn save(&self) -> (SavedState, Bootstraps) {
        let (supervisor, bootstraps) = saved::write(&self.supervisor).unwrap();
        (saved_state(supervisor.get()), bootstraps)
    }

    /// Replaces the supervisor with one that is restored from `state` and from the files.
    pub fn restore(&mut self, (state, bootstraps): (SavedState, Bootstraps)) {
        let (settings, first) = (self.settings.clone(), self.files.values().cloned().collect());
        self.supervisor =
            Supervisor::restore(&state, bootstraps, settings, self.now, first).unwrap();
    }

    /// Has a restored supervisor carry on.
    pub fn resume(&mut self) {
        self.backlog.clear();
        self.cut_streams();
        for action in self.supervisor.resume() {
            self.take(action);
        }
        self.send(Event::Tick);
    }

    /// Saves, restores and resumes, with no change to any file meanwhile.
    pub fn restart_keeper(&mut self) {
        if self.exit.is_some() {
            return;
        }
        self.send(Event::Tick);
        let before = format!("{:?}", self.status());
        self.restore(self.save());
        assert_eq!(format!("{:?}", self.status()), before, "a restore changes nothing in /status");
        self.resume();
    }

    /// Does all that a restart of the keeper cannot avoid, but without the restart.
    pub fn end_streams(&mut self) {
        if self.exit.is_some() {
            return;
        }
        self.send(Event::Tick);
        self.backlog.retain(|action| {
            !matches!(
                action,
                Action::Envoy(_, EnvoyCommand::KillUnlessServing | EnvoyCommand::Ping)
            )
        });
        self.cut_streams();
        self.supervisor.envoys.all_mut().for_each(|envoy| envoy.session_mut().on_lost());
        self.send(Event::Tick);
    }

    fn cut_streams(&mut self) {
        for process in self.processes.values_mut() {
            self.record.on_cut(&take(&mut process.stream));
        }
    }
}
