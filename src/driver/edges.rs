//! Carries out the machine's actions. Each slow one runs as a task, and ends in an event.

use std::future::pending;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::{AbortHandle, JoinSet};

use crate::bootstrap::Bootstrap;
use crate::config::Config;
use crate::consul::Consul;
use crate::consul::registration::Registration;
use crate::envoy::fleet::Fleet;
use crate::process::Reaper;
use crate::supervisor::protocol::{Action, AgentNews, EnvoyEvent, Event, Events, Farewell};
use crate::token::Token;
use crate::xds::relay::Relay;
use crate::xds::upstream::Target;

/// Nomad kills a task one second after the default `--shutdown-timeout`.
const LEAVE_WITHIN: Duration = Duration::from_millis(800);

pub struct Edges {
    config: Arc<Config>,
    events: Events,
    reaper: Reaper,
    relay: Arc<Relay>,
    pub fleet: Arc<Fleet>,
    /// Its result comes straight from here, so that a superseded call can never be heard from.
    fetch: JoinSet<Event>,
    registration: Option<AbortHandle>,
}

impl Edges {
    pub fn start(config: Config, events: Events) -> io::Result<Self> {
        let reaper = Reaper::start()?;
        let relay = Relay::start(events.clone(), config.settings.recheck_interval)?;
        let fleet = Fleet::new(config.launcher(reaper.clone(), &relay.socket), events.clone());
        Ok(Self {
            config: Arc::new(config),
            events,
            reaper,
            relay,
            fleet,
            fetch: JoinSet::new(),
            registration: None,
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
                self.task(async move {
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
                self.task(async move {
                    Event::Vetted(fleet.vet(serving, &bootstrap, token_only).await)
                });
            }
            Action::Spawn(spawn) => fleet.spawn(spawn).await,
            Action::Envoy(id, order) => fleet.order(id, order),
            Action::CancelRegistration => self.registration.iter().for_each(AbortHandle::abort),
            action => self.call_consul(action),
        }
    }

    fn call_consul(&mut self, action: Action) {
        let Some(consul) = self.config.consul.clone() else { return };
        match (action, self.config.credentials().cloned()) {
            (Action::LogIn, Some(credentials)) => {
                self.task(async move { Event::LoggedIn(consul.log_in(credentials).await) });
            }
            (Action::LogOut(token), _) => {
                self.task(async move {
                    Event::LoggedOut(consul.log_out(&token).await.map_err(|it| it.to_string()))
                });
            }
            (Action::AskAgent { about }, _) => {
                self.task(async move { Event::Agent(ask_agent(&consul, about).await) });
            }
            (Action::Register { chore, proxy, token }, _) => {
                self.registration = Some(self.task(async move {
                    Event::Registration(
                        Registration::new(&consul, &proxy, &token).perform(chore).await,
                    )
                }));
            }
            _ => {}
        }
    }

    fn task(&self, work: impl Future<Output = Event> + Send + 'static) -> AbortHandle {
        let events = self.events.clone();
        tokio::spawn(async move { events.send(work.await) }).abort_handle()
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

    pub async fn take_leave(&self, Farewell { mut log_out, registration }: Farewell) {
        let Some(consul) = &self.config.consul else { return };
        let leave = async {
            if let Some(written) = registration {
                let registration = Registration::new(consul, &written.proxy, &written.token);
                if let Ok(false) = registration.tidy(written.parent_id.as_deref()).await {
                    log_out.extend(written.holds);
                }
            }
            for token in log_out {
                match consul.log_out(&token).await {
                    Ok(()) => tracing::info!("logged out token {token}"),
                    Err(error) => tracing::warn!("token {token} is left until it expires: {error}"),
                }
            }
        };
        if tokio::time::timeout(LEAVE_WITHIN, leave).await.is_err() {
            tracing::warn!(
                "Consul did not answer in time, so the keeper's tokens are left until they expire"
            );
        }
    }
}

async fn ask_agent(consul: &Consul, about: Vec<Token>) -> Result<AgentNews, String> {
    let servers_lost = consul.servers_lost().await.map_err(|error| error.to_string())?;
    let mut standings = Vec::new();
    // Without servers, a sound token can look dead.
    for token in about.into_iter().filter(|_| servers_lost.is_none()) {
        standings.extend(consul.standing(&token).await.ok().map(|standing| (token, standing)));
    }
    Ok(AgentNews { servers_lost, standings })
}
