//! When an Envoy that starts without Consul gets the configuration that the last one had.
//!
//! Replay is a way to start, not a mode. Once Envoy serves, the keeper ends its stream. Envoy resumes
//! with Consul's own versions, and is from then on just an Envoy in an outage.

use serde::{Deserialize, Serialize};

use super::action::Action;
use super::context::Context;
use super::envoy::Envoy;
use super::leaf::LeafReading;
use super::session::Phase;
use super::xds::XdsStatus;
use crate::envoy::ExitInfo;
use crate::ids::EnvoyId;
use crate::notice::Notice;
use crate::policy::REPLAY_AFTER;
use crate::proxy::ProxyId;
use crate::status::ReplayStatus;
use crate::time::Moment;
use crate::xds::{CacheState, ReplayProblem};

/// The status of an Envoy that somebody killed, which its configuration is not to blame for.
const KILLED: u8 = 137;

/// The cache that can be replayed, and the Envoy that is getting it.
#[derive(Serialize, Deserialize)]
pub struct Replay {
    source: Option<ReplaySource>,
    cache: CacheState,
    stage: Stage,
}

/// The last Envoy that served, whose cache the runtime keeps.
#[derive(Serialize, Deserialize)]
struct ReplaySource {
    envoy: EnvoyId,
    proxy: ProxyId,
    leaf_expires: Option<Moment>,
    /// When Consul last answered this Envoy's stream.
    confirmed: Moment,
    /// Whether an Envoy has crashed while it loaded the cache.
    has_crashed: bool,
}

/// How far the Envoy that is starting has got. Each Envoy gets one replay at most.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Stage {
    /// Envoy's stream fails, or Consul is known to be away -> `Replayed`.
    /// The stream goes to Consul -> `Asking`.
    Idle,
    /// Consul answers -> `Idle`. `REPLAY_AFTER` passes -> the stream is ended -> `Due`.
    Asking(EnvoyId, Moment),
    /// Envoy opens another stream -> `Replayed`.
    Due(EnvoyId),
    /// Envoy serves -> `Idle`.
    Replayed(EnvoyId),
}

impl Replay {
    pub fn new() -> Self {
        let cache = CacheState { size: 0, problem: Some(ReplayProblem::Empty) };
        Self { source: None, cache, stage: Stage::Idle }
    }

    /// With `token_is_coming`, no stream may go to Consul for now.
    pub fn reconcile(
        &mut self,
        cx: &mut Context,
        serving: &mut Envoy,
        xds: &mut XdsStatus,
        token_is_coming: bool,
    ) {
        let id = serving.id();
        if serving.is_live() && serving.listeners().are_given {
            // On a fresh stream, the relay has Consul send everything again.
            let needs_all = self.source() == Some(id)
                && self.cache.problem == Some(ReplayProblem::Dropped)
                && serving.session().is_established();
            if needs_all || serving.session().phase() == Phase::Replaying {
                serving.session_mut().end(cx);
            }
            // Envoy has loaded everything, so the replay is not to blame for a later crash.
            self.stage = Stage::Idle;
            return self.follow(cx, serving);
        }
        if self.stage == Stage::Replayed(id)
            || self.problem(cx, &serving.bootstrap().proxy).is_some()
        {
            return;
        }
        let is_away = token_is_coming || xds.is_failing(cx) || serving.session().error().is_some();
        match (serving.session().phase(), self.stage) {
            (Phase::Waiting, stage) if is_away || stage == Stage::Due(id) => {
                serving.session_mut().replay(cx);
                xds.expect_answer(cx.now);
                self.stage = Stage::Replayed(id);
                cx.report(Notice::Replaying(id));
            }
            (Phase::Established { .. }, _) => self.stage = Stage::Idle,
            (Phase::Connecting | Phase::AwaitingResponse, Stage::Asking(asking, since))
                if asking == id =>
            {
                if cx.due(since + REPLAY_AFTER) {
                    serving.session_mut().end(cx);
                    self.stage = Stage::Due(id);
                }
            }
            (Phase::Waiting | Phase::Connecting | Phase::AwaitingResponse, _) => {
                self.stage = Stage::Asking(id, cx.now);
                cx.due(cx.now + REPLAY_AFTER);
            }
            (Phase::Closed | Phase::Replaying, _) => {}
        }
    }

    /// Makes the cache of the Envoy that serves the one to replay.
    fn follow(&mut self, cx: &mut Context, serving: &Envoy) {
        let envoy = serving.id();
        let proxy = &serving.bootstrap().proxy;
        if self.source.as_ref().is_none_or(|source| source.envoy != envoy) {
            // Until this Envoy's leaf is read, the last Envoy's is the best guess.
            let last = self.source.take().filter(|last| last.proxy == *proxy);
            let (leaf_expires, confirmed) =
                last.map_or((None, cx.now), |last| (last.leaf_expires, last.confirmed));
            self.source = Some(ReplaySource {
                envoy,
                proxy: proxy.clone(),
                leaf_expires,
                confirmed,
                has_crashed: false,
            });
            cx.act(Action::KeepCache(envoy));
        }
        let Some(source) = &mut self.source else { return };
        source.leaf_expires =
            serving.leaf().reading.map(LeafReading::expires).or(source.leaf_expires);
        if serving.session().is_established() {
            source.confirmed = cx.now;
        }
    }

    pub fn source(&self) -> Option<EnvoyId> {
        self.source.as_ref().map(|source| source.envoy)
    }

    pub fn on_cache_changed(&mut self, cache: CacheState) {
        self.cache = cache;
    }

    pub fn on_exit(&mut self, envoy: EnvoyId, info: &ExitInfo) {
        if let Some(source) = &mut self.source {
            source.has_crashed |= self.stage == Stage::Replayed(envoy) && info.status != KILLED;
        }
    }

    /// Why an Envoy of `proxy` would get no replay now.
    pub fn problem(&self, cx: &Context, proxy: &ProxyId) -> Option<ReplayProblem> {
        match &self.source {
            None => Some(ReplayProblem::Empty),
            Some(source) if source.proxy != *proxy => Some(ReplayProblem::OtherProxy),
            Some(source) if source.leaf_expires.is_some_and(|at| at <= cx.now) => {
                Some(ReplayProblem::LeafExpired)
            }
            Some(source) if source.has_crashed => Some(ReplayProblem::Crashed),
            Some(_) => self.cache.problem.clone(),
        }
    }

    pub fn status(&self, cx: &Context, proxy: Option<&ProxyId>) -> ReplayStatus {
        let problem = proxy.map_or(Some(ReplayProblem::Empty), |proxy| self.problem(cx, proxy));
        ReplayStatus {
            usable: problem.is_none(),
            problem: problem.map(|problem| problem.to_string()),
            size_bytes: self.cache.size,
            age_seconds: self.source.as_ref().map(|source| (cx.now - source.confirmed).as_secs()),
        }
    }
}
