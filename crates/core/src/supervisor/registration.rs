//! Keeps the proxy's registration on a live token: by asking Nomad, or by taking it over.
//!
//! No other part of the supervisor changes a registration. Without `--reregister always`, the
//! keeper takes over only on evidence, which [`Registration::evidence`] defines.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_with::As;

use super::action::{Action, ConsulRequest};
use super::agent::Answer;
use super::backoff::{Failure, Ongoing, Request};
use super::context::Context;
use super::holder::{Holder, Presence};
use super::leaf::LeafState;
use super::settings::Reregister;
use crate::consul::{
    ConsulError, InCatalog, RegistrationOp, RegistrationResult, Sighting, Takeover,
};
use crate::ids::RunId;
use crate::notice::Notice;
use crate::policy::NOMAD_SILENT_AFTER;
use crate::proxy::{ProxyId, nomad_service};
use crate::saved::SavedToken;
use crate::source::SourceKind;
use crate::status::RegistrationState;
use crate::time::Moment;
use crate::token::Token;

/// How often the keeper looks whether its mark has gone, or the service of a proxy that it took over.
const POLL: Duration = Duration::from_secs(2);
const SLOW_RESYNC_POLL: Duration = Duration::from_secs(15);
/// The keeper remembers the token of the last write that succeeded, and of two that may have.
const MAX_TOKENS_IN_USE: usize = 3;

/// Who keeps the registration on a live token.
#[derive(Serialize, Deserialize)]
enum Owner {
    /// Whoever registered the service. Evidence that the token is dead -> `Keeper`.
    Original,
    /// The keeper moves the proxy to each active token. Its owner registers it again -> `Original`.
    Keeper {
        #[serde(with = "As::<Option<SavedToken>>")]
        moved_to: Option<Token>,
        takeover: Takeover,
        checks: Checks,
    },
}

/// The token that a takeover leaves the service's checks on. The agent's API cannot move checks.
#[derive(PartialEq, Serialize, Deserialize)]
enum Checks {
    /// A token dies that the keeper was on -> `Stale`.
    Unknown,
    /// As `Unknown`, with the token that a keeper of version 0.2.0 was on.
    On(#[serde(with = "As::<SavedToken>")] Token),
    Stale,
}

/// The request to Nomad to register the service again, with the token that Nomad holds.
#[derive(Clone, Copy, Serialize, Deserialize)]
enum Resync {
    /// A rotation, a rewritten bootstrap or evidence -> `Due`.
    Idle,
    /// The stream is stable -> the service is marked -> `Requested`.
    Due,
    /// The mark is gone -> `Idle`. The keeper takes the mark back -> `Due`.
    ///
    /// If Nomad does not answer, that is only a warning. Nomad's own token may be dead, while the
    /// registration is on a workload token that works.
    Requested { since: Moment },
}

/// Evidence that the registration's token is dead.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum StaleCause {
    RepeatedAborts,
    LeafExpiring,
    ChecksDiffer,
    /// This alone may be a false alarm, since the service can be on any other token.
    TokenDied,
    TakeoverUndone,
}

/// What the rest of the supervisor knows.
pub struct Inputs<'a> {
    pub proxy: &'a ProxyId,
    pub is_gateway: bool,
    /// The active token, unless it is refused.
    pub token: Option<&'a Token>,
    pub token_is_login: bool,
    /// Whether Consul answers Envoy's stream, and no rotation is under way.
    pub stream_stable: bool,
    pub keeps_aborting: bool,
    pub checks_differ: bool,
    pub leaf: &'a LeafState,
    /// Since when the stream has held and the agent has had a leader.
    pub reachable_since: Option<Moment>,
}

/// The proxy's registration with its agent.
#[derive(Serialize, Deserialize)]
pub struct Registration {
    owner: Owner,
    resync: Resync,
    stale: Option<Ongoing<StaleCause>>,
    /// Every token that a write may have left the registration on. None of them may be logged out.
    #[serde(with = "As::<Vec<SavedToken>>")]
    tokens_in_use: Vec<Token>,
    renewed_at: Option<Moment>,
    request: Request<(RegistrationOp, SavedToken), ConsulError>,
    #[serde(default)]
    holder: Holder,
}

impl Registration {
    pub fn new(mode: Reregister) -> Self {
        Self {
            owner: Owner::first(mode),
            resync: Resync::Idle,
            stale: None,
            tokens_in_use: Vec::new(),
            renewed_at: None,
            request: Request::default(),
            holder: Holder::default(),
        }
    }

    pub fn reconcile(&mut self, cx: &mut Context, inputs: &Inputs) {
        let may_write = cx.settings.has_http && cx.settings.reregister != Reregister::Never;
        if let (Owner::Keeper { checks, .. }, true) = (&mut self.owner, inputs.checks_differ) {
            *checks = Checks::Stale;
        }
        let evidence = self.evidence(cx, inputs);
        if evidence.is_some() && self.stale.is_none() && may_write {
            // A gateway needs more rights than its stream's token may have.
            if !inputs.is_gateway || cx.settings.reregister == Reregister::Always {
                self.owner = Owner::keeper(Checks::Stale);
            }
            // Only Nomad can move the checks.
            self.resync = Resync::Due;
        }
        Ongoing::update(&mut self.stale, cx.now, evidence);

        let is_gone = matches!(self.holder.presence(), Presence::Deregistered { .. });
        let Some(token) = inputs.token.filter(|_| may_write && !is_gone) else { return };
        let Some(op) = self.next_op(cx, inputs, token).filter(|_| self.request.is_due(cx)) else {
            return;
        };
        if op == RegistrationOp::RequestResync {
            self.resync = Resync::Requested { since: cx.now };
        }
        let writes = matches!(op, RegistrationOp::RequestResync | RegistrationOp::TakeOver { .. });
        if writes && !self.holds(token) {
            if self.tokens_in_use.len() == MAX_TOKENS_IN_USE {
                self.tokens_in_use.remove(1);
            }
            self.tokens_in_use.push(token.clone());
        }
        let run = self.request.start(cx, (op, SavedToken(token.clone())));
        let proxy = inputs.proxy.clone();
        let token = token.clone();
        cx.act(Action::Consul(run, ConsulRequest::Registration { op, proxy, token }));
    }

    /// What shows now that the registration's token is dead, if anything does.
    fn evidence(&self, cx: &Context, inputs: &Inputs) -> Option<StaleCause> {
        // An outage or a faulty stream, too, can hold a leaf back. So only a reading counts that
        // was taken after a fresh stream, and after Consul had had time to catch up.
        let was_expiring =
            self.stale.as_ref().is_some_and(|stale| stale.cause == StaleCause::LeafExpiring);
        let answered_since = inputs.reachable_since.zip(inputs.leaf.fresh_stream());
        let caught_up = answered_since
            .map(|(reachable, fresh)| reachable.max(fresh) + cx.settings.slow_poll_interval());
        let leaf_expiring = inputs.leaf.reading.is_some_and(|reading| {
            reading.is_late()
                && (was_expiring || caught_up.is_some_and(|since| reading.at >= since))
        });
        // A takeover cannot move checks, so after a takeover they are `checks_stale` instead.
        let is_moved = matches!(self.owner, Owner::Keeper { moved_to: Some(_), .. });
        if inputs.keeps_aborting {
            Some(StaleCause::RepeatedAborts)
        } else if leaf_expiring {
            Some(StaleCause::LeafExpiring)
        } else if self.holder.is_undone() {
            Some(StaleCause::TakeoverUndone)
        } else if self.holder.has_died(inputs.token) && !is_moved && !inputs.checks_differ {
            Some(StaleCause::TokenDied)
        } else {
            (inputs.checks_differ && !is_moved).then_some(StaleCause::ChecksDiffer)
        }
    }

    fn next_op(&self, cx: &Context, inputs: &Inputs, token: &Token) -> Option<RegistrationOp> {
        let mode = cx.settings.reregister;
        let is_nomads = inputs.proxy.is_registered_by_nomad();
        if let Owner::Keeper { moved_to, takeover, .. } = &self.owner
            && (moved_to.as_ref() != Some(token) || !is_nomads && !takeover.is_in_meta)
        {
            return Some(RegistrationOp::TakeOver { force: mode == Reregister::Always });
        }
        // Consul itself removes only a proxy that is named after its service (Consul 1.8.7,
        // `removeServiceSidecars` in `agent/agent.go`).
        let follows = inputs.proxy.is_sidecar()
            && self.parent_id().is_some_and(|id| id == nomad_service(&inputs.proxy.id));
        let follow = follows.then_some(RegistrationOp::FollowService);
        // A mark registers the gateway itself again, and a login's token lacks a gateway's rights.
        let may_mark = !(inputs.is_gateway && inputs.token_is_login);
        match self.resync {
            _ if mode != Reregister::Auto || !is_nomads => follow,
            Resync::Due if may_mark && (inputs.stream_stable || self.stale.is_some()) => {
                Some(RegistrationOp::RequestResync)
            }
            Resync::Requested { .. } => Some(RegistrationOp::PollResync),
            Resync::Idle | Resync::Due => follow,
        }
    }

    pub fn on_done(
        &mut self,
        cx: &mut Context,
        run: RunId,
        result: Result<RegistrationResult, ConsulError>,
        is_nomads: bool,
    ) {
        let Some((op, SavedToken(token))) = self.request.finish(run) else { return };
        let result = match result {
            Ok(result) => result,
            Err(error) => return self.on_failed(cx, op, error, is_nomads),
        };
        self.request.backoff.reset();
        match result {
            RegistrationResult::ResyncPending => {
                if op == RegistrationOp::RequestResync {
                    cx.report(Notice::ResyncRequested);
                }
                let pause = if self.nomad_is_silent(cx) { SLOW_RESYNC_POLL } else { POLL };
                self.request.backoff.delay_until(cx.now + pause);
            }
            RegistrationResult::Resynced => {
                cx.report(Notice::Resynced);
                if let Resync::Requested { .. } = self.resync {
                    self.resync = Resync::Idle;
                }
                self.owner = Owner::Original;
                self.tokens_in_use.clear();
                self.renewed_at = Some(cx.now);
            }
            RegistrationResult::TookOver(found) => {
                cx.report(Notice::RegistrationMoved(token.clone()));
                if let Some(loss) = found.loss.clone() {
                    cx.report(Notice::RegistrationIncomplete { loss });
                }
                if let Owner::Keeper { moved_to, takeover, .. } = &mut self.owner {
                    let parent_id = found.parent_id.or(takeover.parent_id.take());
                    *moved_to = Some(token.clone());
                    *takeover = Takeover { parent_id, ..found };
                }
                self.on_proxy_is_moved();
                self.tokens_in_use = vec![token];
                self.renewed_at = Some(cx.now);
            }
            RegistrationResult::Followed { is_registered } => {
                if !is_registered {
                    self.holder.on_sighting(cx.now, &Sighting::Missing, false);
                }
                self.request.backoff.delay_until(cx.now + POLL);
            }
        }
    }

    fn on_failed(
        &mut self,
        cx: &mut Context,
        op: RegistrationOp,
        error: ConsulError,
        is_nomads: bool,
    ) {
        match (op, &mut self.resync) {
            (RegistrationOp::RequestResync, resync) => *resync = Resync::Due,
            // The mark has been taken back, since the service would have lost something.
            (RegistrationOp::PollResync, resync)
                if matches!(error, ConsulError::NotAttempted(_)) =>
            {
                *resync = Resync::Due;
            }
            // While the agent is away, Nomad cannot answer either.
            (_, Resync::Requested { since }) => *since = cx.now,
            _ => {}
        }
        if let (ConsulError::NotAttempted(_), Owner::Keeper { moved_to: None, .. }) =
            (&error, &self.owner)
            && cx.settings.reregister == Reregister::Auto
            && is_nomads
        {
            // The registration cannot be written back whole, but Nomad can still be asked.
            self.owner = Owner::Original;
        }
        if self.request.backoff.fail(cx, error.clone()) == Failure::New {
            cx.report(Notice::RegistrationFailed(error));
        }
    }

    /// Takes note of the active token. Nomad looks after its own tokens, and a bootstrap command
    /// that registers the proxy runs again for each token.
    pub fn on_token(&mut self, cx: &Context, token: &Token, is_nomads: bool) {
        if let Owner::Keeper { checks, .. } = &mut self.owner
            && let Checks::On(first) = checks
        {
            self.holder.watch(first);
            *checks = Checks::Unknown;
        }
        match cx.settings.reregister {
            Reregister::Auto if is_nomads || cx.settings.command_registers => {
                self.holder.forget_tokens();
            }
            Reregister::Auto | Reregister::Always => self.holder.watch(token),
            Reregister::Never => {}
        }
    }

    pub fn on_rotated(&mut self, source: SourceKind) {
        // The keeper's own login says nothing of the token that Nomad holds.
        if source != SourceKind::Login {
            self.resync = Resync::Due;
        }
        self.request.backoff.retry_now();
    }

    /// Nomad writes the bootstrap whenever it starts (Nomad 2.0.5,
    /// `client/allocrunner/taskrunner/envoy_bootstrap_hook.go`), perhaps on a new token of its own.
    pub fn on_bootstrap_rewritten(&mut self) {
        self.resync = Resync::Due;
        self.request.backoff.retry_now();
    }

    pub fn on_answer(&mut self, cx: &Context, answer: &Answer) {
        let is_in_meta = self.takeover().is_some_and(|takeover| takeover.is_in_meta);
        for (token, lookup) in &answer.lookups {
            self.holder.on_lookup(token, *lookup);
        }
        let Some(sighting) = &answer.sighting else { return };
        self.holder.on_sighting(cx.now, sighting, is_in_meta);
        let Sighting::Registered { is_taken_over, catalog, .. } = *sighting else { return };
        let mode = cx.settings.reregister;
        let is_writing =
            matches!(self.request.running(), Some((RegistrationOp::TakeOver { .. }, _)));
        match &self.owner {
            _ if is_writing || mode == Reregister::Never => {}
            // An earlier keeper has taken it over, which under `auto` it did for a dead token.
            Owner::Original if is_taken_over => self.owner = Owner::keeper(Checks::Stale),
            Owner::Original => {}
            Owner::Keeper { moved_to: Some(_), .. } if is_taken_over || !is_in_meta => {
                self.on_proxy_is_moved();
            }
            // Its owner has registered it again, with a token that works.
            Owner::Keeper { .. } if !is_taken_over && catalog == InCatalog::Owners => {
                if is_in_meta || self.stale.is_none() {
                    self.owner = Owner::first(mode);
                    self.tokens_in_use.clear();
                    self.stale = None;
                }
            }
            Owner::Keeper { .. } => {}
        }
    }

    fn on_proxy_is_moved(&mut self) {
        if let (true, Owner::Keeper { checks, .. }) = (self.holder.on_moved(), &mut self.owner) {
            *checks = Checks::Stale;
        }
    }

    pub fn holder(&self) -> &Holder {
        &self.holder
    }

    pub fn holder_mut(&mut self) -> &mut Holder {
        &mut self.holder
    }

    pub fn holds(&self, token: &Token) -> bool {
        self.tokens_in_use.contains(token)
    }

    pub fn was_written(&self) -> bool {
        !self.tokens_in_use.is_empty()
    }

    fn takeover(&self) -> Option<&Takeover> {
        match &self.owner {
            Owner::Keeper { takeover, .. } => Some(takeover),
            Owner::Original => None,
        }
    }

    pub fn parent_id(&self) -> Option<&String> {
        self.takeover()?.parent_id.as_ref()
    }

    pub fn checks_are_stale(&self) -> bool {
        matches!(&self.owner, Owner::Keeper { takeover, checks: Checks::Stale, .. } if takeover.has_checks)
    }

    pub fn nomad_is_silent(&self, cx: &Context) -> bool {
        matches!(self.resync, Resync::Requested { since } if cx.now - since >= NOMAD_SILENT_AFTER)
    }

    pub fn stale(&self) -> Option<&Ongoing<StaleCause>> {
        self.stale.as_ref()
    }

    /// Why a proxy that has been taken over cannot follow to the `active` token, if it cannot.
    pub fn cannot_move_to(&self, active: &Token) -> Option<&ConsulError> {
        let Owner::Keeper { moved_to, .. } = &self.owner else { return None };
        let is_behind = self.holder.is_taken_over() && moved_to.as_ref() != Some(active);
        self.error().filter(|error| is_behind && !error.is_outage())
    }

    pub fn is_being_renewed(&self) -> bool {
        self.takeover().is_some() || matches!(self.resync, Resync::Requested { .. })
    }

    pub fn renewed_at(&self) -> Option<Moment> {
        self.renewed_at
    }

    pub fn error(&self) -> Option<&ConsulError> {
        self.request.backoff.error()
    }

    pub fn loss(&self) -> Option<&String> {
        self.takeover()?.loss.as_ref()
    }

    pub fn state(&self, cx: &Context) -> RegistrationState {
        match (self.resync, &self.owner) {
            _ if cx.settings.reregister == Reregister::Never => RegistrationState::Off,
            _ if !cx.settings.has_http => RegistrationState::NoHttpAddress,
            (Resync::Requested { .. }, _) => RegistrationState::AskedNomad,
            (_, Owner::Keeper { .. }) => RegistrationState::TakenOver,
            (_, Owner::Original) => RegistrationState::Untouched,
        }
    }
}

impl Owner {
    fn first(mode: Reregister) -> Self {
        match mode {
            Reregister::Always => Self::keeper(Checks::Unknown),
            Reregister::Auto | Reregister::Never => Self::Original,
        }
    }

    fn keeper(checks: Checks) -> Self {
        Self::Keeper { moved_to: None, takeover: Takeover::default(), checks }
    }
}

impl fmt::Display for StaleCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::RepeatedAborts => "Consul ends every stream with code 10",
            Self::LeafExpiring => "the certificate is about to expire",
            Self::ChecksDiffer => "what the agent knows of it does not reach the catalog",
            Self::TokenDied => "a token that the keeper was on has died",
            Self::TakeoverUndone => "the agent has loaded it again, and cannot tell the catalog",
        })
    }
}
