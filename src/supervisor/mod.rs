//! Every decision, as a state machine without I/O.
//!
//! An event changes facts (`apply`). Then `advance` compares the facts with what should be, and
//! asks for whatever is missing and due. Health is derived from the same facts.

mod agent;
mod conditions;
mod context;
mod envoy;
mod feed;
mod generations;
mod login;
pub mod protocol;
mod registration;
mod report;
pub mod settings;
mod stop;
mod supply;
#[cfg(test)]
mod tests;
mod tokens;

use std::sync::Arc;
use std::time::Instant;

use self::agent::Agent;
use self::context::Context;
use self::feed::{Feed, Stream};
use self::generations::{Beside, Generations, Wanted};
use self::login::Login;
use self::protocol::*;
use self::registration::{Registration, Situation};
use self::settings::{Reregister, Settings, SourceKind, Supplier};
use self::stop::Stop;
use self::supply::Supply;
use self::tokens::Tokens;
use crate::bootstrap::Bootstrap;
use crate::exit;
use crate::metrics::Count;
use crate::token::Token;
use crate::xds::{Code, Ending};

pub struct Machine {
    cx: Context,
    started: Instant,
    tokens: Tokens,
    supply: Supply,
    generations: Generations,
    feed: Feed,
    login: Login,
    registration: Registration,
    agent: Agent,
    leaf_expiring: bool,
    next_leaf_reading: Instant,
    stop: Option<Stop>,
}

impl Machine {
    /// `first` is what the sources hold at the start, so that the first choice knows them all.
    pub fn new(settings: Settings, now: Instant, seed: u64, first: Vec<Event>) -> Self {
        let mut machine = Self {
            started: now,
            tokens: Tokens::new(settings.sources.len()),
            supply: Supply::default(),
            generations: Generations::new(now),
            feed: Feed::default(),
            login: Login::default(),
            registration: Registration::new(settings.reregister),
            agent: Agent::default(),
            leaf_expiring: false,
            next_leaf_reading: now,
            stop: None,
            cx: Context {
                now,
                settings,
                rng: fastrand::Rng::with_seed(seed),
                actions: Vec::new(),
                deadline: Some(now),
            },
        };
        first.into_iter().for_each(|event| machine.apply(event));
        machine
    }

    pub fn handle(&mut self, now: Instant, event: Event) -> Vec<Action> {
        (self.cx.now, self.cx.deadline) = (now, None);
        self.apply(event);
        self.advance();
        std::mem::take(&mut self.cx.actions)
    }

    /// When to send `Event::Tick` if nothing else happens.
    pub fn deadline(&self) -> Option<Instant> {
        self.cx.deadline
    }

    fn apply(&mut self, event: Event) {
        let cx = &mut self.cx;
        match event {
            Event::Tick => {}
            Event::Stop => match &mut self.stop {
                Some(stop) => stop.at_once = true,
                None => self.begin_stop(0, Level::Info, "a signal asked for it".into()),
            },
            Event::Reload => {
                self.supply.reload();
                self.generations.reload();
            }
            Event::ReopenLogs => {
                // The signal would kill an Envoy that has not installed its handler yet.
                let live = self.generations.all_mut().filter(|envoy| envoy.live);
                live.for_each(|envoy| envoy.order(cx, Order::ReopenLogs));
            }
            Event::Source(rank, Ok(tokens)) => self.tokens.offer(cx, rank, tokens),
            Event::Source(rank, Err(cause)) => self.source_failed(rank, cause),
            Event::JwtWritten => self.login.retry.hurry(),
            Event::Bootstrap(Ok(supplied)) => self.bootstrap_arrived(supplied),
            Event::Bootstrap(Err(fault)) => self.bootstrap_failed(fault),
            Event::Stream(envoy, id, event) => self.stream(envoy, id, event),
            Event::Proved(token, result) => self.tokens.proved(cx, &token, result),
            Event::Vetted(result) => self.generations.vetted(cx, result),
            Event::Envoy(id, event) => {
                if let Some(Death { status, words }) = self.generations.handle(cx, id, event) {
                    let why = format!("Envoy crashed five times in a minute; the last one {words}");
                    self.begin_stop(status, Level::Error, why);
                }
            }
            Event::Leaf { expiring } => self.leaf_expiring = expiring,
            Event::LoggedIn(result) => {
                if let (Some(token), Some(rank)) =
                    (self.login.logged_in(cx, result), self.rank(SourceKind::Login))
                {
                    self.tokens.offer(&mut self.cx, rank, vec![token]);
                }
            }
            Event::LoggedOut(result) => self.login.logged_out(cx, result),
            Event::Registration(result) => self.registration.done(cx, result),
            Event::Agent(Ok(news)) => self.agent_answered(news),
            Event::Agent(Err(cause)) => self.agent.failed(cx, &cause),
        }
    }

    fn rank(&self, kind: SourceKind) -> Option<Rank> {
        self.cx.settings.sources.iter().position(|source| source.kind == kind).map(Rank)
    }

    fn source_failed(&mut self, rank: Rank, cause: String) {
        let source = &self.cx.settings.sources[rank.0];
        let expected =
            source.kind == SourceKind::NomadFile && self.tokens.offers[rank.0].tokens.is_empty();
        let warning = format!("no token is taken from {}: it {cause}", source.name);
        if self.tokens.withhold(self.cx.now, rank, cause) && !expected {
            self.cx.warn(warning);
        }
    }

    fn bootstrap_arrived(&mut self, supplied: Supplied) {
        match (self.rank(SourceKind::Bootstrap), supplied.token.clone()) {
            (Some(rank), Some(token)) => self.tokens.offer(&mut self.cx, rank, vec![token]),
            (Some(rank), None) => {
                drop(self.tokens.withhold(self.cx.now, rank, "has no token".into()))
            }
            (None, _) => {}
        }
        if self.supply.current.is_none() {
            self.feed.clear();
        } else if self.cx.settings.supplier == Supplier::File {
            // Nomad writes the file whenever it starts, perhaps on a new token of its own.
            self.registration.want_nomad();
        }
        if self.supply.arrived(&mut self.cx, supplied) {
            self.generations.restart.hurry();
        }
    }

    fn bootstrap_failed(&mut self, fault: SupplyFault) {
        self.supply.failed(&mut self.cx, fault.clone());
        let supplier = self.cx.settings.supplier;
        if let (Supplier::File, Some(rank)) = (supplier, self.rank(SourceKind::Bootstrap)) {
            self.tokens.withhold(self.cx.now, rank, "cannot be used".into());
        } else if self.supply.current.is_none() {
            // Until there is an Envoy, these calls try the tokens in its stream's place.
            match fault {
                SupplyFault::Invalid(why) if supplier == Supplier::Consul => {
                    self.begin_stop(exit::CONFIG, Level::Error, why);
                }
                SupplyFault::Refused(ending) => {
                    self.attempt_failed(self.supply.asked_with.clone(), &ending)
                }
                fault => self.count_failure(&fault.to_string()),
            }
        }
    }

    fn stream(&mut self, from: EnvoyId, id: StreamId, event: StreamEvent) {
        let cx = &mut self.cx;
        let serving = self.generations.is_serving(from);
        let Some(envoy) = self.generations.all_mut().find(|envoy| envoy.id == from) else {
            return cx.act(Action::EndStream(id));
        };
        let link = &mut envoy.link;
        let token = link.token().cloned();
        match event {
            StreamEvent::Opened => {
                link.end(cx);
                link.stream = Stream::Waiting(id);
            }
            // What a stream does after the keeper has ended it does not count.
            _ if link.id() != Some(id) => {}
            StreamEvent::Answered => {
                link.stream = Stream::Open { id, token, answered: true };
                link.retry.reset();
            }
            StreamEvent::Verdict { kind, error: None } => drop(link.rejections.remove(&kind)),
            StreamEvent::Verdict { kind, error: Some(error) } => {
                drop(link.rejections.insert(kind, error))
            }
            StreamEvent::Closed(None) => link.stream = Stream::Closed,
            StreamEvent::Closed(Some(ending)) => {
                link.stream = Stream::Closed;
                link.retry.fail(cx, &ending);
                if serving {
                    cx.count(Count::StreamEnding(ending.code));
                    self.attempt_failed(token, &ending);
                }
            }
        }
    }

    /// An attempt to get configuration with `token` came to nothing.
    fn attempt_failed(&mut self, token: Option<Token>, ending: &Ending) {
        let stand_by =
            self.tokens.working.as_ref().is_some_and(|it| Some(&it.token) != token.as_ref());
        self.feed.ended(self.cx.now, ending, stand_by);
        if let Some(token) = &token {
            if ending.code == Some(Code::ABORTED) {
                self.tokens.admitted(token);
            }
            if ending.is_refusal() && self.tokens.refused(&mut self.cx, token, ending) {
                return;
            }
        }
        self.count_failure(&ending.to_string());
    }

    fn count_failure(&mut self, cause: &str) {
        self.feed.failures = self.feed.failures.saturating_add(1);
        let allowed = self.cx.settings.retry_attempts;
        if allowed > 0 && self.feed.failures >= allowed {
            let why = format!("--retry-attempts {allowed} is used up; the last failure: {cause}");
            self.begin_stop(exit::UNAVAILABLE, Level::Error, why);
        }
    }

    fn agent_answered(&mut self, news: AgentNews) {
        self.agent.answered(&mut self.cx, news.servers_lost);
        for (token, standing) in news.standings {
            if standing == Standing::Dead && self.registration.checks_token.as_ref() == Some(&token)
            {
                self.registration.checks_token_died();
            }
            if let Some(record) = self.tokens.record_mut(&token) {
                record.standing = Some(standing);
            }
        }
    }

    fn begin_stop(&mut self, status: u8, level: Level, why: String) {
        if self.stop.is_none() {
            self.cx.act(Action::Note(level, format!("stopping: {why}")));
            self.stop = Some(Stop::new(self.cx.now, status));
            self.registration.stop(&mut self.cx);
        }
    }

    fn advance(&mut self) {
        self.note_answer();
        let stopping = self.stop.is_some();
        if self.rank(SourceKind::Login).is_some() && (!stopping || self.login.session.is_some()) {
            self.login.renew(&mut self.cx, &self.tokens);
        }
        self.choose_token();
        self.tokens.forget(&mut self.cx);
        // Envoy's first bootstrap, and a stream after a refusal, wait for a login that is under way.
        let token_is_coming = self.login.is_promising() && self.tokens.usable().is_none();
        if !stopping && !token_is_coming {
            self.start_envoy();
        }
        self.generations.supervise(&mut self.cx);
        self.tend_streams(token_is_coming);
        if !stopping {
            self.tend_consul();
        }
        let (tokens, holders) = (&self.tokens, &self.registration.holders);
        self.login.retire(&mut self.cx, |token| tokens.in_use(token) || holders.contains(token));
        if let Some(stop) = &mut self.stop
            && stop.advance(&mut self.cx, &mut self.generations)
            // Leaving during a login would leave its token behind.
            && (!self.login.busy || stop.out_of_time(&mut self.cx))
        {
            let status = stop.status;
            self.cx.act(Action::Exit(status, self.farewell()));
        }
    }

    /// Learns from the serving Envoy's stream, whether it was just answered or just inherited.
    fn note_answer(&mut self) {
        let link = self.generations.serving.as_ref().map(|envoy| &envoy.link);
        self.feed.observe(&mut self.cx, link);
        let Some(token) = link.filter(|link| link.is_fed()).and_then(|link| link.token()) else {
            return;
        };
        let first = self.tokens.working.is_none();
        if self.tokens.answered(&mut self.cx, token) {
            self.registration.want_nomad();
            self.supply.retry.hurry();
            self.agent.retry.hurry();
        } else if first
            && self.cx.settings.reregister == Reregister::Always
            && !self.login.owned.contains(token)
        {
            // `always` says that the service was registered with the rotating token.
            self.registration.checks_token = Some(token.clone());
        }
    }

    fn choose_token(&mut self) {
        if !self.login.is_promising() && self.tokens.switch_blind(self.cx.now) {
            self.generations.all_mut().for_each(|envoy| envoy.link.retry.hurry());
            self.supply.retry.hurry();
        }
        if let Some(serving) = self.generations.serving.as_ref().filter(|it| it.link.is_fed())
            && self.tokens.settled()
            && let Some(token) = self.tokens.next_proof(&mut self.cx)
        {
            let via = routes(&serving.bootstrap, &self.supply);
            self.cx.act(Action::Prove { token, via });
        }
    }

    /// The working token. Before there is one, the one that is being tried.
    fn settled_token(&self) -> Option<Token> {
        self.tokens.working.as_ref().or(self.tokens.active.as_ref()).map(|it| it.token.clone())
    }

    fn start_envoy(&mut self) {
        let token = self.settled_token();
        // A blocking query can follow every change of token; a command is worth running once.
        let for_supply = match self.cx.settings.supplier {
            Supplier::Consul => self.tokens.active(),
            _ if self.supply.current.is_some() && self.tokens.working.is_none() => {
                self.supply.asked_with.as_ref()
            }
            _ => token.as_ref(),
        };
        let for_supply = for_supply.cloned();
        self.supply.advance(&mut self.cx, for_supply.as_ref());
        if let Some(wanted) = wanted(&self.cx, &self.supply, token.as_ref()) {
            self.generations.start(&mut self.cx, &wanted);
        }
    }

    fn tend_streams(&mut self, token_is_coming: bool) {
        let active = self.tokens.active();
        let fed = self.generations.is_fed();
        let (newcomer, draining) = match &self.generations.beside {
            Beside::Newcomer(envoy) => (Some(envoy.id), None),
            Beside::Draining { envoy, .. } => (None, Some(envoy.id)),
            _ => (None, None),
        };
        for envoy in self.generations.all_mut() {
            envoy.link.follow(&mut self.cx, active);
            // Through an outage, only the serving Envoy keeps knocking.
            if token_is_coming || draining == Some(envoy.id) && !fed {
                continue;
            }
            // A newcomer must show that its own bootstrap's address works.
            let via = match newcomer == Some(envoy.id) {
                true => vec![envoy.bootstrap.clone()],
                false => routes(&envoy.bootstrap, &self.supply),
            };
            envoy.link.admit(&mut self.cx, active, via);
        }
        self.feed.observe(&mut self.cx, self.generations.serving.as_ref().map(|envoy| &envoy.link));
    }

    fn tend_consul(&mut self) {
        let cx = &mut self.cx;
        let unknown = self.tokens.records().iter().filter(|record| record.standing.is_none());
        let about = unknown
            .map(|record| record.token.clone())
            .chain(self.registration.checks_token.clone());
        self.agent.advance(cx, about);

        let Some(serving) = &self.generations.serving else { return };
        if serving.live && cx.every(&mut self.next_leaf_reading, cx.settings.recheck_interval * 6) {
            serving.order(cx, Order::ReadLeaf);
        }
        let fed = serving.link.is_fed();
        let evidence = if self.feed.keeps_aborting() {
            Some("Consul ends every stream with code 10")
        } else {
            // An outage, too, keeps a certificate from being renewed.
            let reachable =
                fed && self.agent.servers_lost.is_none() || self.registration.stale.is_some();
            (self.leaf_expiring && reachable).then_some("the certificate is about to expire")
        };
        let (proxy, calm) = (&serving.bootstrap.proxy, fed && self.tokens.settled());
        self.registration
            .advance(cx, &Situation { proxy, token: self.tokens.usable(), calm, evidence });
    }

    fn farewell(&self) -> Farewell {
        let Registration { holders, parent_id, .. } = &self.registration;
        let (holds, log_out) =
            self.login.owned.iter().cloned().partition(|it| holders.contains(it));
        let written =
            self.supply.current.as_ref().zip(self.tokens.active()).filter(|_| !holders.is_empty());
        let registration = written.map(|(bootstrap, token)| Written {
            proxy: bootstrap.proxy.clone(),
            parent_id: parent_id.clone(),
            token: token.clone(),
            holds,
        });
        Farewell { log_out, registration }
    }
}

fn wanted<'a>(cx: &Context, supply: &'a Supply, token: Option<&'a Token>) -> Option<Wanted<'a>> {
    let hindrance =
        supply.is_behind(cx).then_some("--bootstrap-command has not printed a bootstrap yet");
    Some(Wanted { bootstrap: supply.current.as_ref()?, token, hindrance })
}

/// An Envoy's own way to Consul, and the newest bootstrap's in case Consul has moved.
fn routes(own: &Arc<Bootstrap>, supply: &Supply) -> Vec<Arc<Bootstrap>> {
    std::iter::once(own).chain(&supply.current).cloned().collect()
}
