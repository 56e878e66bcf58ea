//! Runs the machine's errands to Consul's HTTP API, and clears up there at the exit.

use std::time::Duration;

use tokio::task::AbortHandle;

use crate::config::Config;
use crate::consul::Consul;
use crate::consul::acl::Credentials;
use crate::consul::registration::Registration;
use crate::model::token::Token;
use crate::supervisor::protocol::{AgentStatus, Cleanup, ConsulRequest, Event, Events};

/// Nomad kills a task one second after the default `--shutdown-timeout`.
const LEAVE_WITHIN: Duration = Duration::from_millis(800);

pub struct Errands {
    /// The machine asks for nothing that needs one of these while it is absent.
    consul: Option<Consul>,
    credentials: Option<Credentials>,
    events: Events,
    registration: Option<AbortHandle>,
}

impl Errands {
    pub fn new(config: &Config, events: Events) -> Self {
        let credentials = config.credentials().cloned();
        Self { consul: config.consul.clone(), credentials, events, registration: None }
    }

    pub fn run(&mut self, errand: ConsulRequest) {
        let Some(consul) = self.consul.clone() else { return };
        match errand {
            ConsulRequest::LogIn => {
                let Some(credentials) = self.credentials.clone() else { return };
                self.events
                    .send_later(async move { Event::LoggedIn(consul.log_in(credentials).await) });
            }
            ConsulRequest::LogOut(token) => {
                self.events.send_later(async move {
                    Event::LoggedOut(consul.log_out(&token).await.map_err(|it| it.to_string()))
                });
            }
            ConsulRequest::AskAgent { about } => {
                self.events
                    .send_later(async move { Event::Agent(ask_agent(&consul, about).await) });
            }
            ConsulRequest::Register { chore, proxy, token } => {
                self.registration = Some(self.events.send_later(async move {
                    let registration = Registration::new(&consul, &proxy, &token);
                    Event::Registration(registration.perform(chore).await)
                }));
            }
            ConsulRequest::CancelRegistration => {
                if let Some(task) = self.registration.take() {
                    task.abort();
                }
            }
        }
    }

    pub async fn take_leave(&self, Cleanup { mut log_out, registration }: Cleanup) {
        let Some(consul) = &self.consul else { return };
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

async fn ask_agent(consul: &Consul, about: Vec<Token>) -> Result<AgentStatus, String> {
    let servers_lost = consul.servers_lost().await.map_err(|error| error.to_string())?;
    let mut standings = Vec::new();
    // Without servers, a sound token can look dead.
    for token in about.into_iter().filter(|_| servers_lost.is_none()) {
        standings.extend(consul.standing(&token).await.ok().map(|standing| (token, standing)));
    }
    Ok(AgentStatus { servers_lost, standings })
}
