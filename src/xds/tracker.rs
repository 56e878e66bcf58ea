//! Follows the messages of one stream, and enters what Envoy accepts into its cache.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use bytes::Bytes;
use keeper_core::text::without_dump;
use keeper_core::token::{Token, sanitize};
use keeper_core::xds::{StreamEvent, TypeUrl};

use super::cache::Cache;
use super::codec;
use super::proto::{DeltaRequest, DeltaResponse};

/// Even with replay off, messages of this size are read for the names in them.
const LEAST_READ_LIMIT: usize = 2 * 1024 * 1024;

/// What one stream has carried so far.
pub struct Tracker {
    cache: Rc<RefCell<Cache>>,
    /// Each type that Envoy has asked for, with the one response of it that awaits an ACK.
    in_flight: HashMap<String, Option<DeltaResponse>>,
    /// The stream's token, which is taken out of every message that is reported.
    pub token: Option<Token>,
}

impl Tracker {
    pub fn new(cache: Rc<RefCell<Cache>>) -> Self {
        cache.borrow_mut().on_stream();
        Self { cache, in_flight: HashMap::new(), token: None }
    }

    /// Returns the ACK or NACK that the request is, if it is one. A first request may be extended.
    pub fn on_request(&mut self, frame: &mut Bytes) -> Option<StreamEvent> {
        let request: DeltaRequest = codec::decode(frame)?;
        let mut cache = self.cache.borrow_mut();
        let Some(in_flight) = self.in_flight.get_mut(&request.type_url) else {
            let unknown = cache.on_first_request(&request);
            if !unknown.is_empty() {
                // Given a version that it does not know, Consul sends a resource again, or removes
                // it (Consul at 01ca6e2, `createDeltaResponse` in `agent/xds/delta.go`).
                let initial_versions =
                    unknown.into_iter().map(|name| (name, "unknown".into())).collect();
                *frame =
                    codec::extend(frame, &DeltaRequest { initial_versions, ..Default::default() });
            }
            self.in_flight.insert(request.type_url, None);
            return None;
        };
        let type_url = TypeUrl(request.type_url.clone());
        let response = in_flight.take_if(|response| response.nonce == request.response_nonce);
        let event = match &request.error_detail {
            _ if request.response_nonce.is_empty() => None,
            Some(error) => {
                cache.on_nack(&request.type_url, response);
                let message = sanitize(&without_dump(&error.message), self.token.as_ref());
                Some(StreamEvent::Nack(type_url, message))
            }
            None => {
                cache.on_ack(&request.type_url, response);
                Some(StreamEvent::Ack(type_url))
            }
        };
        cache.on_subscription(&request);
        event
    }

    /// A request was too large to read, so what Envoy has is no longer known.
    pub fn on_unread_request(&mut self) {
        self.cache.borrow_mut().on_unread();
    }

    /// The stream has ended while Envoy runs on. Envoy drops the ACKs that it has not yet sent.
    pub fn on_cut(&mut self) {
        for response in self.in_flight.values().flatten() {
            self.cache.borrow_mut().on_unanswered(response);
        }
    }

    /// The largest message that is worth reading.
    pub fn read_limit(&self) -> usize {
        self.cache.borrow().limit().max(LEAST_READ_LIMIT)
    }

    pub fn on_response(&mut self, frame: &Bytes) {
        if let Some(response) = codec::decode::<DeltaResponse>(frame)
            && let Some(in_flight) = self.in_flight.get_mut(&response.type_url)
        {
            *in_flight = Some(response);
        }
    }
}
