//! The xDS streams: when each may go to Consul, and what the serving Envoy's have shown.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::context::{Backoff, Context};
use super::nacks::Nacks;
use super::protocol::{Action, StreamId};
use crate::model::bootstrap::Bootstrap;
use crate::model::token::Token;
use crate::xds::{Code, StreamError};

/// One code 10 follows any edit of the ACLs. This many in a row mean a dead registration.
const ABORTS_AS_EVIDENCE: u32 = 3;
/// How long a stream must last to show that its answer was no fluke.
const STEADY: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub enum Stream {
    #[default]
    Closed,
    Waiting(StreamId),
    Open {
        id: StreamId,
        token: Option<Token>,
        progress: Progress,
    },
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Progress {
    Dialling,
    Connected,
    Answered,
}

/// One Envoy's way to Consul.
#[derive(Debug, Default)]
pub struct AdsSession {
    pub stream: Stream,
    pub retry: Backoff,
    pub rejections: Nacks,
}

impl AdsSession {
    pub fn id(&self) -> Option<StreamId> {
        match self.stream {
            Stream::Closed => None,
            Stream::Waiting(id) | Stream::Open { id, .. } => Some(id),
        }
    }

    pub fn is_established(&self) -> bool {
        matches!(self.stream, Stream::Open { progress: Progress::Answered, .. })
    }

    pub fn token(&self) -> Option<&Token> {
        match &self.stream {
            Stream::Open { token, .. } => token.as_ref(),
            _ => None,
        }
    }

    pub fn reach(&mut self, stage: Progress) {
        if let Stream::Open { progress, .. } = &mut self.stream {
            *progress = stage;
        }
    }

    pub fn end(&mut self, cx: &mut Context) {
        if let Some(id) = self.id() {
            cx.act(Action::EndStream(id));
        }
        self.stream = Stream::Closed;
    }

    /// Ends a stream that is on another token, so that Envoy resumes with `active`.
    pub fn follow(&mut self, cx: &mut Context, active: Option<&Token>) {
        if matches!(&self.stream, Stream::Open { token, .. } if token.as_ref() != active) {
            self.end(cx);
        }
    }

    pub fn review_rejections(&mut self, cx: &mut Context) {
        if self.is_established() && self.rejections.review(cx) {
            self.end(cx);
        }
    }

    pub fn admit(&mut self, cx: &mut Context, token: Option<&Token>, via: Vec<Arc<Bootstrap>>) {
        if let Stream::Waiting(id) = self.stream
            && self.retry.due(cx)
        {
            self.stream = Stream::Open { id, token: token.cloned(), progress: Progress::Dialling };
            cx.act(Action::Admit { stream: id, token: token.cloned(), via });
        }
    }
}

/// A fault, and since when its kind has lasted.
pub struct Ongoing {
    pub since: Instant,
    pub words: String,
}

impl Ongoing {
    pub fn go_on(fault: Option<Self>, now: Instant, words: String) -> Option<Self> {
        Some(Self { since: fault.map_or(now, |fault| fault.since), words })
    }
}

/// How Consul has treated the serving Envoy since it last answered.
#[derive(Default)]
pub struct XdsStatus {
    pub not_found: Option<String>,
    pub denied: Option<Ongoing>,
    pub outage: Option<Ongoing>,
    /// Since when nothing has come although nothing has failed.
    pub silent_since: Option<Instant>,
    /// Failures in a row to get configuration.
    pub failures: u32,
    pub last_ending: Option<(Instant, StreamError)>,
    aborts: u32,
    fed_since: Option<Instant>,
}

impl XdsStatus {
    pub fn observe(&mut self, cx: &mut Context, link: Option<&AdsSession>) {
        let fed = link.is_some_and(AdsSession::is_established);
        let silent = link.is_some_and(|link| match link.stream {
            Stream::Open { progress, .. } => progress == Progress::Connected,
            Stream::Waiting(_) | Stream::Closed => link.retry.failures == 0,
        });
        self.silent_since = silent.then(|| self.silent_since.unwrap_or(cx.now));
        self.fed_since = fed.then(|| self.fed_since.unwrap_or(cx.now));
        if let Some(since) = self.fed_since {
            self.clear();
            if self.aborts > 0 && cx.due(since + STEADY) {
                self.aborts = 0;
            }
        }
    }

    pub fn clear(&mut self) {
        self.not_found = None;
        self.denied = None;
        self.outage = None;
        self.failures = 0;
    }

    /// `stand_by` is true for a token that was tried only because the working one was refused.
    pub fn ended(&mut self, now: Instant, ending: &StreamError, stand_by: bool) {
        let words = ending.to_string();
        let (denied, outage) = (self.denied.take(), self.outage.take());
        match ending.code {
            // An outage can look like code 7, and a spare that was long dead must not end its grace.
            Some(Code::UNAUTHENTICATED) if stand_by && denied.is_some() => self.denied = denied,
            Some(Code::UNAUTHENTICATED) => self.not_found = Some(words),
            Some(Code::PERMISSION_DENIED) => self.denied = Ongoing::go_on(denied, now, words),
            _ => self.outage = Ongoing::go_on(outage, now, words),
        }
        self.aborts = self.aborts.saturating_add(u32::from(ending.code == Some(Code::ABORTED)));
        self.last_ending = Some((now, ending.clone()));
    }

    pub fn keeps_aborting(&self) -> bool {
        self.aborts >= ABORTS_AS_EVIDENCE
    }
}
