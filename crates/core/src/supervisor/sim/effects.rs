//! What the simulated world makes of the actions in its backlog.

use super::consul::Xds;
use super::fixtures::LEAF_LIFE;
use super::world::World;
use crate::address::Address;
use crate::bootstrap::{BootstrapError, LoadedBootstrap};
use crate::consul::{ConsulError, RegistrationResult};
use crate::envoy::{
    Certificates, ClientCount, EnvoyCommand, EnvoyEvent, Leaf, ParentObservation, ProcessInfo,
    RestartError,
};
use crate::grpc::StreamError;
use crate::ids::{EnvoyId, RunId};
use crate::supervisor::action::{Action, ConsulRequest};
use crate::supervisor::event::Event;
use crate::token::Token;

impl World {
    /// Carries out `action`, and sends the supervisor its result.
    pub fn carry_out(&mut self, action: Action, succeeds: bool) {
        let event = match action {
            Action::Spawn(spawn) => {
                let pid = 100 + spawn.id.0 as u32;
                let admin = Address::Unix(format!("/admin-{pid}").into());
                let epoch = u32::from(spawn.parent.is_some());
                Event::Envoy(spawn.id, EnvoyEvent::Spawned(ProcessInfo { pid, epoch, admin }))
            }
            Action::Envoy(id, command) => match self.command(id, command, succeeds) {
                Some(answer) => Event::Envoy(id, answer),
                None => return,
            },
            Action::ProbeToken { run, token, .. } if succeeds => {
                let verdict = self.consul.admit(Some(&token));
                self.note(format!("Probe {token}"));
                self.record.on_verdict(Some(&token), verdict.as_ref().copied());
                Event::TokenProbed(run, verdict)
            }
            Action::ProbeToken { run, .. } => {
                Event::TokenProbed(run, Err(StreamError::Transport("lost".into())))
            }
            Action::Validate { run, .. } if succeeds => {
                Event::Validated(run, self.validation.clone())
            }
            Action::Validate { run, .. } => {
                Event::Validated(run, Err(RestartError::Invalid("it is invalid".into())))
            }
            Action::Compare { child, .. } => {
                let missing = (self.consul.xds == Xds::Partial).then(|| "the routes".into());
                Event::Compared(child.id, missing)
            }
            Action::FetchBootstrap { run, token, .. } => {
                let result = self.fetch_bootstrap(token.as_ref(), succeeds);
                self.record.failed_fetches += usize::from(result.is_err());
                Event::BootstrapFetched(run, result)
            }
            Action::Consul(run, request) => self.call_consul(run, request, succeeds),
            _ => return,
        };
        self.send(event);
    }

    fn command(
        &mut self,
        id: EnvoyId,
        command: EnvoyCommand,
        succeeds: bool,
    ) -> Option<EnvoyEvent> {
        let Some(process) = self.processes.get_mut(&id) else { return command.unanswered() };
        let answers = process.main_thread_runs();
        Some(match command {
            EnvoyCommand::KillUnlessServing if process.is_live => return None,
            EnvoyCommand::Kill | EnvoyCommand::Terminate | EnvoyCommand::KillUnlessServing => {
                process.was_asked_to_end = true;
                self.end(id, if command == EnvoyCommand::Terminate && answers { 0 } else { 137 });
                return None;
            }
            EnvoyCommand::CheckLive => {
                process.was_seen_live |= answers && process.is_live;
                EnvoyEvent::Live((answers && process.is_live).then(|| "1.40.2".into()))
            }
            EnvoyCommand::Ping => answers.then_some(EnvoyEvent::Pong)?,
            EnvoyCommand::Look => EnvoyEvent::Looked(Some(process.look())),
            EnvoyCommand::ReadStatistics => EnvoyEvent::Statistics(process.read_statistics()),
            EnvoyCommand::ObserveHandover => {
                let has_heard = answers && process.replaced_at.is_some();
                let terminate_pending = (!process.hides_signals).then_some(has_heard);
                // A pending SIGTERM shows the keeper that the child serves.
                for child in self.processes.values_mut().filter(|child| child.parent == Some(id)) {
                    child.was_seen_live |= terminate_pending == Some(true) && child.is_live;
                }
                let seen = ParentObservation { terminate_pending, stopped_listening: has_heard };
                EnvoyEvent::Handover(seen)
            }
            EnvoyCommand::ListListeners => {
                EnvoyEvent::Listeners(answers.then(|| self.listeners.clone()))
            }
            EnvoyCommand::ReadLeaf => {
                let leaf =
                    self.leaf_expires.map(|at| Leaf { life: LEAF_LIFE, left: at - self.now });
                EnvoyEvent::Leaf(Some(Certificates { leaf, fault: self.chain_fault }))
            }
            EnvoyCommand::CountConnections | EnvoyCommand::CountEstablishedConnections => {
                let listeners = Some(self.listeners.iter().take(1).cloned().collect());
                EnvoyEvent::Connections(
                    succeeds.then_some(ClientCount { total: process.connections, listeners }),
                )
            }
            EnvoyCommand::DrainInbound | EnvoyCommand::DrainAll | EnvoyCommand::ReopenLogs => {
                return None;
            }
        })
    }

    fn fetch_bootstrap(
        &self,
        token: Option<&Token>,
        succeeds: bool,
    ) -> Result<LoadedBootstrap, BootstrapError> {
        // A command that makes its own token needs none from the keeper.
        let own = self.bootstrap.as_ref().ok().and_then(|loaded| loaded.token.as_ref());
        match self.consul.admit(own.or(token)) {
            Err(error) if error.is_auth_failure() => Err(BootstrapError::Unauthorized(error)),
            _ if !succeeds => Err(BootstrapError::Transient("away".into())),
            _ => self.bootstrap.clone(),
        }
    }

    fn call_consul(&mut self, run: RunId, request: ConsulRequest, succeeds: bool) -> Event {
        let reached = succeeds.then_some(()).ok_or(ConsulError::Unreachable("away".into()));
        match request {
            ConsulRequest::LogIn => {
                self.note("LogIn".into());
                Event::LoggedIn(run, reached.map(|()| self.consul.log_in()))
            }
            ConsulRequest::LogOut(token) => {
                self.note(format!("LogOut {token}"));
                Event::LoggedOut(run, reached.map(|()| self.consul.delete(token.expose())))
            }
            ConsulRequest::Registration { op, token, proxy } => {
                self.note(format!("{op:?} {token}"));
                let result =
                    reached.and_then(|()| self.consul.register(op, proxy.is_registered_by_nomad()));
                if let Ok(RegistrationResult::Resynced) = result {
                    self.record.on_resynced();
                }
                Event::RegistrationDone(run, result)
            }
            ConsulRequest::AskAgent { tokens, .. } => {
                self.record.have_checks_differed |= self.consul.checks_differ;
                Event::AgentAnswered(run, reached.map(|()| self.consul.status(tokens)))
            }
        }
    }
}
