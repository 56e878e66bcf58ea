//! What the simulated world makes of the supervisor's actions.

use super::super::action::{Action, ConsulRequest};
use super::super::event::Event;
use super::world::{PROXY, Threads, Weather, World, token};
use crate::model::bootstrap::tests::sample;
use crate::model::bootstrap::{BootstrapError, LoadedBootstrap};
use crate::model::consul::*;
use crate::model::envoy::*;
use crate::model::grpc::StreamError;
use crate::model::ids::EnvoyId;
use crate::model::token::Token;

impl World {
    fn command(&mut self, id: EnvoyId, command: EnvoyCommand, succeed: bool) -> Option<EnvoyEvent> {
        let Some(process) = self.processes.get_mut(&id) else { return command.unanswered() };
        let (answers, is_stopped) =
            (process.main_thread_runs(), process.threads == Threads::Stopped);
        Some(match command {
            EnvoyCommand::KillUnlessServing if process.is_live => return None,
            EnvoyCommand::Kill | EnvoyCommand::Terminate | EnvoyCommand::KillUnlessServing => {
                process.was_asked_to_end = true;
                self.end(id, if command == EnvoyCommand::Terminate && answers { 0 } else { 137 });
                return None;
            }
            EnvoyCommand::CheckLive => {
                process.was_seen_live |= answers && process.is_live;
                EnvoyEvent::Live((answers && process.is_live).then(|| "1".into()))
            }
            EnvoyCommand::CheckProgress => {
                process.stopped_looks = if is_stopped { process.stopped_looks + 1 } else { 0 };
                process.has_seemed_frozen |= process.stopped_looks >= 6;
                EnvoyEvent::Progress(Some(!is_stopped))
            }
            EnvoyCommand::PingWorkers if process.replaced_at.is_some() || process.is_draining => {
                EnvoyEvent::Workers(Some(WorkersReport::Closed))
            }
            EnvoyCommand::PingWorkers => {
                let is_missed = is_stopped || process.threads == Threads::OneWorkerStuck;
                process.missed_rounds = if is_missed { process.missed_rounds + 1 } else { 0 };
                let most = process.missed_rounds;
                let least = if is_stopped { most } else { 0 };
                process.has_seemed_frozen |= least >= 8;
                EnvoyEvent::Workers(Some(WorkersReport::Missed { least, most }))
            }
            EnvoyCommand::ObserveHandover => {
                let has_heard = answers && process.replaced_at.is_some();
                // The keeper learns from this that the child serves.
                let children = self.processes.values_mut().filter(|it| it.parent == Some(id));
                children.for_each(|child| child.was_seen_live |= has_heard && child.is_live);
                EnvoyEvent::Handover(ParentObservation {
                    terminate_pending: Some(has_heard),
                    stopped_listening: has_heard,
                })
            }
            EnvoyCommand::ListListeners => {
                EnvoyEvent::Listeners(answers.then(|| vec!["public_listener".into()]))
            }
            EnvoyCommand::ReadLeaf => EnvoyEvent::Leaf(answers.then_some(self.leaf)),
            EnvoyCommand::CountConnections => {
                EnvoyEvent::Connections(succeed.then_some(process.connections))
            }
            EnvoyCommand::DrainInbound | EnvoyCommand::DrainAll | EnvoyCommand::ReopenLogs => {
                return None;
            }
        })
    }

    pub fn carry_out(&mut self, action: Action, succeed: bool) {
        let event = match action {
            Action::Envoy(id, command) => match self.command(id, command, succeed) {
                Some(answer) => Event::Envoy(id, answer),
                None => return,
            },
            Action::ProbeToken { run, token, .. } if succeed => {
                let verdict = self.judge(Some(&token));
                self.note(format!("Probe {token}"));
                self.record.on_verdict(Some(&token), verdict.as_ref().copied());
                Event::TokenProbed(run, verdict)
            }
            Action::ProbeToken { run, .. } => {
                Event::TokenProbed(run, Err(StreamError::Transport("lost".into())))
            }
            Action::Validate { run, .. } => Event::Validated(
                run,
                succeed.then_some(()).ok_or(RestartError::Invalid("no".into())),
            ),
            Action::Compare { child, .. } => Event::Compared(
                child.id,
                (self.weather == Weather::Partial).then(|| "the addresses".into()),
            ),
            Action::FetchBootstrap { run, token, .. } => {
                self.fetches += 1;
                let result = match self.judge(token.as_ref()) {
                    Err(error) if error.is_auth_failure() => {
                        Err(BootstrapError::Unauthorized(error))
                    }
                    _ if !succeed => Err(BootstrapError::Transient("away".into())),
                    _ => Ok(LoadedBootstrap::new(sample(PROXY, self.edition), None)),
                };
                Event::BootstrapFetched(run, result)
            }
            Action::Consul(run, request) => {
                let result = succeed.then_some(()).ok_or(ConsulError::Unreachable("away".into()));
                match request {
                    ConsulRequest::LogIn => Event::LoggedIn(run, self.log_in(result)),
                    ConsulRequest::LogOut(token) => {
                        self.note(format!("LogOut {token}"));
                        self.valid.retain(|valid| !succeed || *valid != token);
                        Event::LoggedOut(run, result)
                    }
                    ConsulRequest::Registration { op, token, .. } => {
                        self.note(format!("{op:?} {token}"));
                        self.ops.push((op, token));
                        Event::RegistrationDone(run, result.map(|()| self.register(op)))
                    }
                    ConsulRequest::AskAgent { tokens, .. } => {
                        Event::AgentAnswered(run, result.map(|()| self.agent_status(tokens)))
                    }
                }
            }
            _ => return,
        };
        self.send(event);
    }

    fn log_in(&mut self, result: Result<(), ConsulError>) -> Result<LoginToken, ConsulError> {
        self.note("LogIn".into());
        self.logins.push(self.now);
        result?;
        let token = token(format!("login-{}", self.logins.len()));
        self.valid.push(token.clone());
        Ok(LoginToken { token, ttl: self.login_ttl })
    }

    fn register(&mut self, op: RegistrationOp) -> RegistrationResult {
        match op {
            RegistrationOp::PollResync if self.nomad_answers => {
                self.record.on_resynced();
                RegistrationResult::Resynced
            }
            RegistrationOp::RequestResync | RegistrationOp::PollResync => {
                RegistrationResult::ResyncPending
            }
            RegistrationOp::TakeOver { .. } => {
                RegistrationResult::TookOver(Takeover { has_checks: true, ..Takeover::default() })
            }
        }
    }

    fn agent_status(&self, tokens: Vec<Token>) -> AgentStatus {
        let look_up = |token: Token| {
            let is_valid = self.valid.contains(&token);
            (
                token,
                if is_valid { TokenLookup::Valid { expires: None } } else { TokenLookup::NotFound },
            )
        };
        let lookups = tokens.into_iter().map(look_up).collect();
        AgentStatus { lookups, checks_differ: self.checks_differ, ..AgentStatus::default() }
    }
}
