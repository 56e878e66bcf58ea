//! Asks the agent what xDS never says: whether it has a leader, when tokens expire, and whether
//! the proxy's registration is there and reaches the catalog.

use serde::{Deserialize, Serialize};

use super::action::{Action, ConsulRequest};
use super::backoff::{Failure, Ongoing, Request};
use super::context::Context;
use super::tokens::Tokens;
use crate::consul::{AgentStatus, ConsulError, InCatalog, Sighting, TokenLookup};
use crate::ids::RunId;
use crate::notice::Notice;
use crate::policy::CATALOG_LAG;
use crate::proxy::{Gateway, ProxyId};
use crate::time::Moment;
use crate::token::Token;

/// What the agent last said.
#[derive(Default, Serialize, Deserialize)]
pub struct Agent {
    request: Request<(), ConsulError>,
    no_leader: Option<Ongoing>,
    /// When the agent was last seen without a leader.
    last_without_leader: Option<Moment>,
    checks_differ: Option<Ongoing<()>>,
    gateway: Option<Gateway>,
    /// Whether something has changed since the question that is under way was asked.
    #[serde(default)]
    is_outdated: bool,
    /// Whether the last answer showed the registration as its owner left it, with nothing amiss.
    #[serde(default)]
    was_calm: bool,
}

/// What the rest of the supervisor learns from the agent's answer.
#[derive(Default)]
pub struct Answer {
    pub lookups: Vec<(Token, TokenLookup)>,
    pub sighting: Option<Sighting>,
}

impl Agent {
    pub fn reconcile(
        &mut self,
        cx: &mut Context,
        tokens: &Tokens,
        watched: &[Token],
        proxy: Option<&ProxyId>,
        is_silent: bool,
    ) {
        if !cx.settings.has_http || !self.request.is_due(cx) {
            return;
        }
        let due = tokens.sources().entries().iter().filter(|entry| entry.needs_lookup(cx));
        let token = tokens.usable();
        let earlier = watched.iter().filter(|watched| token.is_some_and(|token| token != *watched));
        // Most of what an idle keeper costs is these questions, so a calm registration waits a turn.
        let may_wait = self.was_calm && !self.is_outdated && !is_silent;
        let request = ConsulRequest::AskAgent {
            tokens: due.map(|entry| entry.token()).chain(earlier).cloned().collect(),
            proxy: proxy.filter(|_| !may_wait).cloned(),
            token: token.cloned(),
            is_silent,
        };
        self.is_outdated = false;
        let run = self.request.start(cx, ());
        cx.act(Action::Consul(run, request));
    }

    pub fn on_answer(
        &mut self,
        cx: &mut Context,
        run: RunId,
        result: Result<AgentStatus, ConsulError>,
    ) -> Answer {
        if self.request.finish(run).is_none() || self.is_outdated && result.is_ok() {
            return Answer::default();
        }
        let backoff = &mut self.request.backoff;
        let status = match result {
            Ok(status) => {
                backoff.reset();
                backoff.delay_until(cx.now + cx.settings.poll_interval());
                status
            }
            Err(error) => {
                if backoff.fail(cx, error.clone()) == Failure::New {
                    cx.report(Notice::AgentUnreachable(error));
                }
                AgentStatus::default()
            }
        };
        let has_dead_token =
            status.lookups.iter().any(|(_, lookup)| *lookup == TokenLookup::NotFound);
        if std::mem::take(&mut self.was_calm) && has_dead_token && status.sighting.is_none() {
            // What a token's death means depends on the registration as it is now.
            backoff.retry_now();
            return Answer::default();
        }
        self.was_calm = !status.checks_differ
            && matches!(
                status.sighting,
                Some(Sighting::Registered { is_taken_over: false, catalog: InCatalog::Owners, .. })
            );
        if status.no_leader.is_some() {
            self.last_without_leader = Some(cx.now);
        }
        Ongoing::update(&mut self.no_leader, cx.now, status.no_leader);
        Ongoing::update(&mut self.checks_differ, cx.now, status.checks_differ.then_some(()));
        self.gateway = status.gateway.or(self.gateway);
        Answer { lookups: status.lookups, sighting: status.sighting }
    }

    /// The token or the registration has changed, so the agent is asked again at once.
    pub fn on_change(&mut self) {
        self.is_outdated = true;
        self.request.backoff.retry_now();
    }

    pub fn no_leader(&self) -> Option<&Ongoing> {
        self.no_leader.as_ref()
    }

    /// The later of `since` and the agent's last time without a leader. `None` while there is no leader.
    pub fn with_leader_since(&self, since: Option<Moment>) -> Option<Moment> {
        let since = since.filter(|_| self.no_leader.is_none())?;
        Some(self.last_without_leader.map_or(since, |last| last.max(since)))
    }

    pub fn checks_have_differed_for_long(&self) -> bool {
        self.checks_differ
            .as_ref()
            .is_some_and(|fault| fault.last_seen - fault.since >= CATALOG_LAG)
    }

    pub fn gateway(&self) -> Option<Gateway> {
        self.gateway
    }

    pub fn error(&self) -> Option<&ConsulError> {
        self.request.backoff.error()
    }
}
