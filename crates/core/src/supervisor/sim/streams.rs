//! The steps that an Envoy takes by itself: it opens its stream, gets configured and goes live.

use super::consul::Xds;
use super::process::{Stage, Stream};
use super::world::World;
use crate::grpc::StreamError;
use crate::ids::{EnvoyId, StreamId};
use crate::supervisor::event::Event;
use crate::token::Token;
use crate::xds::{StreamEvent, TypeUrl};

fn listeners() -> TypeUrl {
    TypeUrl(TypeUrl::LISTENER.into())
}

impl World {
    /// Lets one Envoy take its next step. Returns whether it had one.
    pub fn step_envoy(&mut self, id: EnvoyId) -> bool {
        let process = self.processes.get_mut(&id).filter(|process| process.main_thread_runs());
        let Some(process) = process else { return false };
        let may_serve = process.parent.is_none() || process.may_take_over;
        if !process.is_live && process.is_configured && may_serve {
            process.is_live = true;
            let parent = process.parent.and_then(|parent| self.processes.get_mut(&parent));
            if let Some(parent) = parent {
                parent.replaced_at = Some(self.now);
            }
            return true;
        }
        let (next, event) = match process.stream.clone() {
            Stream::Waiting(_) | Stream::Replay { is_acknowledged: true, .. } => return false,
            Stream::Replay { id, .. } => {
                (Stream::Replay { id, is_acknowledged: true }, StreamEvent::Ack(listeners()))
            }
            Stream::Closed if process.is_pausing => return false,
            Stream::Closed => {
                self.streams_opened += 1;
                (Stream::Waiting(StreamId(self.streams_opened)), StreamEvent::Opened)
            }
            Stream::Open(stream, token, stage) => {
                let Some((next, event)) = self.next_from_consul(token.as_ref(), stage) else {
                    return false;
                };
                self.record_stream(id, token.clone(), &event);
                (next.map_or(Stream::Closed, |stage| Stream::Open(stream, token, stage)), event)
            }
        };
        let process = self.envoy(id.0);
        match event {
            StreamEvent::Ack(_) => (process.is_configured, process.has_refused) = (true, false),
            StreamEvent::Nack(..) => process.has_refused = true,
            StreamEvent::Closed(Some(_)) => process.has_failed_stream = true,
            _ => {}
        }
        let stream = next.id().or(process.stream.id()).unwrap();
        process.stream = next;
        self.send(Event::Stream(id, stream, event));
        true
    }

    /// What happens next on a stream to Consul, with its next stage unless the stream ends.
    fn next_from_consul(
        &self,
        token: Option<&Token>,
        stage: Stage,
    ) -> Option<(Option<Stage>, StreamEvent)> {
        let ends = |error| Some((None, StreamEvent::Closed(Some(error))));
        let (stage, event) = match (self.consul.admit(token), stage, self.consul.xds) {
            (_, Stage::Connecting, _) => (Stage::Connected, StreamEvent::Connected),
            (Err(error), ..) => return ends(error),
            (_, Stage::Connected, Xds::Silent) => return None,
            (_, Stage::Connected, _) => (Stage::Answered, StreamEvent::Established),
            (_, _, Xds::Flaps(code)) => return ends(StreamError::Status(code, "no".into())),
            (_, Stage::Incomplete, Xds::BadUpdate | Xds::Partial) => return None,
            (_, _, Xds::BadUpdate) => {
                (Stage::Incomplete, StreamEvent::Nack(listeners(), "bad".into()))
            }
            (_, Stage::Configured, _) => return None,
            (_, _, Xds::Partial) => (Stage::Incomplete, StreamEvent::Ack(listeners())),
            _ => (Stage::Configured, StreamEvent::Ack(listeners())),
        };
        Some((Some(stage), event))
    }

    fn record_stream(&mut self, id: EnvoyId, token: Option<Token>, event: &StreamEvent) {
        // The keeper hears of a handover a moment late, so in that moment neither stream counts.
        let process = &self.processes[&id];
        let serves =
            process.replaced_at.is_none() && (process.parent.is_none() || process.was_seen_live);
        match event {
            StreamEvent::Established => {
                self.record.on_verdict(token.as_ref(), Ok(()));
                self.record.on_answered(self.now, token);
            }
            StreamEvent::Closed(Some(error)) if serves => {
                self.record.on_verdict(token.as_ref(), Err(error));
                self.record.on_stream_failed(self.now, token.as_ref(), error.code().unwrap());
            }
            StreamEvent::Closed(Some(error)) => {
                self.record.on_failed_in_handover(error.code().unwrap());
            }
            _ => {}
        }
    }

    /// Has the Envoy with this number accept or refuse an update on its stream.
    pub fn update(&mut self, number: u64, type_url: &str, result: Result<(), &str>) {
        let (stream, type_url) =
            (self.envoy(number).stream.id().unwrap(), TypeUrl(type_url.into()));
        let event = match result {
            Ok(()) => StreamEvent::Ack(type_url),
            Err(error) => StreamEvent::Nack(type_url, error.into()),
        };
        self.send(Event::Stream(EnvoyId(number), stream, event));
    }
}
