//! Carries out the machine's actions. Each slow one runs as a task, and ends in an event.

use std::future::pending;
use std::io;
use std::sync::Arc;

use tokio::task::JoinSet;

use super::errands::Errands;
use crate::config::Config;
use crate::envoy::process::Processes;
use crate::model::bootstrap::Bootstrap;
use crate::supervisor::protocol::{Action, EnvoyEvent, Event, Events};
use crate::sys::process::Reaper;
use crate::xds::relay::Relay;
use crate::xds::upstream::Target;

pub struct Adapters {
    config: Arc<Config>,
    events: Events,
    reaper: Reaper,
    relay: Arc<Relay>,
    pub fleet: Arc<Processes>,
    /// Its result comes straight from here, so that a superseded call can never be heard from.
    fetch: JoinSet<Event>,
    pub errands: Errands,
}

impl Adapters {
    pub fn start(config: Config, events: Events) -> io::Result<Self> {
        let reaper = Reaper::start()?;
        let relay = Relay::start(events.clone(), config.settings.recheck_interval)?;
        let fleet = Processes::new(config.launcher(reaper.clone(), &relay.socket), events.clone());
        Ok(Self {
            errands: Errands::new(&config, events.clone()),
            config: Arc::new(config),
            events,
            reaper,
            relay,
            fleet,
            fetch: JoinSet::new(),
        })
    }

    /// Tells each edge what it needs of another's news.
    pub fn observe(&self, event: &Event) {
        match event {
            Event::Envoy(id, EnvoyEvent::Spawned { pid, .. }) => self.relay.invite(*pid, *id),
            Event::Envoy(id, EnvoyEvent::Exited(_)) => self.relay.dismiss(*id),
            Event::Stream(id, ..) => self.fleet.stir(*id),
            _ => {}
        }
    }

    pub async fn fetched(&mut self) -> Event {
        match self.fetch.join_next().await {
            Some(Ok(event)) => event,
            _ => pending().await,
        }
    }

    pub async fn perform(&mut self, action: Action) {
        let (config, relay, fleet) = (self.config.clone(), self.relay.clone(), self.fleet.clone());
        match action {
            Action::Admit { stream, token, via } => relay.admit(stream, token, self.targets(&via)),
            Action::EndStream(stream) => relay.end(stream),
            Action::Prove { token, via } => {
                let targets = self.targets(&via);
                self.events.send_later(async move {
                    Event::Proved(token.clone(), relay.prove(&token, &targets).await)
                });
            }
            Action::FetchBootstrap { token, after } => {
                let reaper = self.reaper.clone();
                self.fetch = JoinSet::new();
                self.fetch.spawn(async move {
                    Event::Bootstrap(config.fetch_bootstrap(&reaper, token.as_ref(), after).await)
                });
            }
            Action::Vet { serving, bootstrap, token_only } => {
                self.events.send_later(async move {
                    Event::Vetted(fleet.vet(serving, &bootstrap, token_only).await)
                });
            }
            Action::Spawn(spawn) => fleet.spawn(spawn).await,
            Action::Envoy(id, order) => fleet.order(id, order),
            Action::Consul(errand) => self.errands.run(errand),
            // These are the driver's own.
            Action::Note(..) | Action::Count(_) | Action::Exit(..) => {}
        }
    }

    fn targets(&self, via: &[Arc<Bootstrap>]) -> Vec<Target> {
        let mut targets = Vec::new();
        for target in via.iter().flat_map(|bootstrap| self.config.grpc.targets(bootstrap)) {
            if !targets.contains(&target) {
                targets.push(target);
            }
        }
        targets
    }
}
