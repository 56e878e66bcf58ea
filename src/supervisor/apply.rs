//! The first half of a step: an event changes what is known.

use super::Supervisor;
use super::protocol::*;
use super::registration::ChecksToken;
use super::settings::{SourceKind, Supplier};
use super::shutdown::Stop;
use super::xds::{Progress, Stream};
use crate::exit;
use crate::http::metrics::Count;
use crate::model::token::Token;
use crate::xds::{Code, StreamError};

impl Supervisor {
    pub(super) fn apply(&mut self, event: Event) {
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
                for envoy in self.generations.all_mut().filter(|envoy| envoy.live) {
                    envoy.order(cx, EnvoyCommand::ReopenLogs);
                }
            }
            Event::Source(rank, Ok(tokens)) => self.tokens.offer(cx, rank, tokens),
            Event::Source(rank, Err(cause)) => self.source_failed(rank, cause),
            Event::JwtWritten => self.login.retry.retry_now(),
            Event::Bootstrap(Ok(supplied)) => self.bootstrap_arrived(supplied),
            Event::Bootstrap(Err(fault)) => self.bootstrap_failed(fault),
            Event::Stream(envoy, id, event) => self.stream(envoy, id, event),
            Event::Proved(token, result) => self.tokens.proved(cx, &token, result),
            Event::Vetted(result) => self.generations.vetted(cx, result),
            Event::Envoy(id, event) => {
                if let Some(ExitInfo { status, words }) = self.generations.handle(cx, id, event) {
                    self.begin_stop(status, Level::Error, words);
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

    fn source_failed(&mut self, rank: Rank, cause: String) {
        let source = &self.cx.settings.sources[rank.0];
        let expected =
            source.kind == SourceKind::NomadFile && self.tokens.offers[rank.0].tokens.is_empty();
        let warning = format!("no token is taken from {}: it {cause}", source.name);
        if self.tokens.withhold(self.cx.now, rank, cause) && !expected {
            self.cx.warn(warning);
        }
    }

    fn bootstrap_arrived(&mut self, supplied: LoadedBootstrap) {
        match (self.rank(SourceKind::Bootstrap), supplied.token.clone()) {
            (Some(rank), Some(token)) => self.tokens.offer(&mut self.cx, rank, vec![token]),
            (Some(rank), None) => {
                self.tokens.withhold(self.cx.now, rank, "has no token".into());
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
            self.generations.restart.retry_now();
        }
    }

    fn bootstrap_failed(&mut self, fault: BootstrapError) {
        self.supply.failed(&mut self.cx, fault.clone());
        let supplier = self.cx.settings.supplier;
        if let (Supplier::File, Some(rank)) = (supplier, self.rank(SourceKind::Bootstrap)) {
            self.tokens.withhold(self.cx.now, rank, "cannot be used".into());
        } else if self.supply.current.is_none() {
            // Until there is an Envoy, these calls try the tokens in its stream's place.
            match fault {
                BootstrapError::Invalid(why) if supplier == Supplier::Consul => {
                    self.begin_stop(exit::CONFIG, Level::Error, why);
                }
                BootstrapError::Refused(ending) => {
                    self.attempt_failed(self.supply.asked_with.clone(), &ending);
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
            StreamEvent::Connected => link.reach(Progress::Connected),
            StreamEvent::Answered => {
                link.reach(Progress::Answered);
                link.retry.reset();
                link.rejections.resumed(cx.now);
            }
            StreamEvent::Verdict { kind, error } => link.rejections.judged(cx.now, kind, error),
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
    fn attempt_failed(&mut self, token: Option<Token>, ending: &StreamError) {
        let stand_by =
            self.tokens.working.as_ref().is_some_and(|it| Some(&it.token) != token.as_ref());
        self.feed.ended(self.cx.now, ending, stand_by);
        if let Some(token) = &token {
            if ending.code == Some(Code::ABORTED) {
                self.tokens.admitted(token);
            }
            if ending.is_auth_failure() && self.tokens.refused(&mut self.cx, token, ending) {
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

    fn agent_answered(&mut self, news: AgentStatus) {
        self.agent.answered(&mut self.cx, news.servers_lost);
        for (token, standing) in news.standings {
            if standing == TokenLookup::Dead
                && self.registration.checks_token.alive() == Some(&token)
            {
                self.registration.checks_token = ChecksToken::Dead;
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
}
