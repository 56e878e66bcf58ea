//! One Envoy's ADS session: its stream through the relay, and the updates that it has refused.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_with::As;

use super::action::{Action, StreamBootstraps};
use super::backoff::Backoff;
use super::context::Context;
use crate::grpc::StreamError;
use crate::ids::StreamId;
use crate::saved::SavedToken;
use crate::time::Moment;
use crate::token::Token;
use crate::xds::{StreamEvent, TypeUrl};

/// How long a stream must last before earlier failures are forgotten.
pub const STABLE_AFTER: Duration = Duration::from_secs(2);
/// The time for Consul and Envoy to repeat a refused update, beyond two rechecks.
const NACK_SLACK: Duration = Duration::from_secs(5);

/// How far a stream has got. In any phase, the stream fails or is ended -> `Closed`.
#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    /// Envoy opens a stream -> `Waiting`.
    #[default]
    Closed,
    /// The stream waits in the relay. The backoff is over -> `Connecting`. A replay -> `Replaying`.
    Waiting,
    /// The stream is answered from the cache, which says nothing of Consul or of the token.
    Replaying,
    Connecting,
    AwaitingResponse,
    Established {
        since: Moment,
    },
}

/// A stream that has failed, and the token that it had.
pub struct FailedStream {
    pub token: Option<Token>,
    pub error: StreamError,
}

/// One Envoy's connection to Consul, across all its streams.
#[derive(Default, Serialize, Deserialize)]
pub struct AdsSession {
    stream: Option<StreamId>,
    phase: Phase,
    #[serde(with = "As::<Option<SavedToken>>")]
    token: Option<Token>,
    backoff: Backoff<StreamError>,
    nacks: Nacks,
}

impl AdsSession {
    pub fn on_event(
        &mut self,
        cx: &mut Context,
        stream: StreamId,
        event: StreamEvent,
    ) -> Option<FailedStream> {
        match event {
            StreamEvent::Opened => {
                self.end(cx);
                self.stream = Some(stream);
                self.phase = Phase::Waiting;
            }
            // What a stream does after the keeper has ended it does not count.
            _ if self.stream != Some(stream) => {}
            StreamEvent::Connected => self.phase = Phase::AwaitingResponse,
            StreamEvent::Established => {
                self.phase = Phase::Established { since: cx.now };
                self.nacks.last_seen = Some(LastSeen::Resumed(cx.now));
            }
            StreamEvent::Ack(type_url) => _ = self.nacks.errors.remove(&type_url),
            StreamEvent::Nack(type_url, error) => {
                self.nacks.errors.insert(type_url, error);
                self.nacks.last_seen = Some(LastSeen::Nack(cx.now));
            }
            StreamEvent::Closed(error) => {
                self.on_lost();
                let error = error?;
                self.backoff.fail(cx, error.clone());
                return Some(FailedStream { token: self.token.take(), error });
            }
        }
        None
    }

    /// The stream is gone. Envoy opens another within a second.
    pub fn on_lost(&mut self) {
        self.stream = None;
        self.phase = Phase::Closed;
    }

    /// Ends a stream that is on another token than `active`, or whose NACKs are in doubt.
    pub fn reconcile(&mut self, cx: &mut Context, active: Option<&Token>) {
        let mut is_outdated = self.token.as_ref() != active;
        match self.phase {
            Phase::Closed | Phase::Waiting | Phase::Replaying => return,
            Phase::Connecting | Phase::AwaitingResponse => {}
            Phase::Established { since } => {
                if self.backoff.error().is_some() && cx.due(since + STABLE_AFTER) {
                    self.backoff.reset();
                }
                is_outdated |= self.nacks.needs_fresh_stream(cx);
            }
        }
        if is_outdated {
            self.end(cx);
        }
    }

    /// Lets a waiting stream through to Consul, once its backoff is over.
    pub fn connect(
        &mut self,
        cx: &mut Context,
        token: Option<&Token>,
        addresses: StreamBootstraps,
    ) {
        if let (Some(stream), Phase::Waiting) = (self.stream, self.phase)
            && self.backoff.is_due(cx)
        {
            self.phase = Phase::Connecting;
            self.token = token.cloned();
            cx.act(Action::ConnectStream { stream, token: token.cloned(), addresses });
        }
    }

    pub fn replay(&mut self, cx: &mut Context) {
        if let (Some(stream), Phase::Waiting) = (self.stream, self.phase) {
            self.phase = Phase::Replaying;
            cx.act(Action::ReplayStream(stream));
        }
    }

    /// Ends the stream. Envoy opens another at once, and resumes where it was.
    pub fn end(&mut self, cx: &mut Context) {
        if let Some(stream) = self.stream.take() {
            cx.act(Action::EndStream(stream));
        }
        self.phase = Phase::Closed;
    }

    pub fn retry_now(&mut self) {
        self.backoff.retry_now();
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    pub fn is_established(&self) -> bool {
        matches!(self.phase, Phase::Established { .. })
    }

    pub fn established_token(&self) -> Option<&Token> {
        self.token.as_ref().filter(|_| self.is_established())
    }

    /// How the last stream failed, until one has lasted.
    pub fn error(&self) -> Option<&StreamError> {
        self.backoff.error()
    }

    /// Envoy's reason, for each type of which it refused the last update.
    pub fn nacks(&self) -> &BTreeMap<TypeUrl, String> {
        &self.nacks.errors
    }
}

/// The updates that an Envoy has refused, and whether Consul still offers them.
///
/// Consul sends a refused update again at each recheck. When the change is undone, Consul sends
/// nothing, since Envoy already has that version, and only a resumed stream shows that
/// (Consul at 01ca6e2, `agent/xds/delta.go`).
#[derive(Default, Serialize, Deserialize)]
struct Nacks {
    errors: BTreeMap<TypeUrl, String>,
    last_seen: Option<LastSeen>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum LastSeen {
    Nack(Moment),
    Resumed(Moment),
}

impl Nacks {
    /// Whether the stream should be resumed, to see if the NACKs still stand.
    fn needs_fresh_stream(&mut self, cx: &mut Context) -> bool {
        let quiet = cx.settings.recheck_interval * 2 + NACK_SLACK;
        match self.last_seen.filter(|_| !self.errors.is_empty()) {
            Some(LastSeen::Nack(at)) => cx.due(at + quiet),
            Some(LastSeen::Resumed(at)) if cx.due(at + quiet) => {
                // A type of which nothing is left gets no response at all.
                self.errors.clear();
                false
            }
            _ => false,
        }
    }
}
