//! Answers a new Envoy's requests from the configuration that an earlier one had accepted.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::io;
use std::rc::Rc;

use super::cache::Cache;
use super::proto::{DeltaRequest, DeltaResponse};

/// The server's side of one replayed stream. As with Consul, one response of a type is in flight
/// (Consul at 01ca6e2, `SendIfNew` in `agent/xds/delta.go`).
pub struct Replayer {
    source: Rc<RefCell<Cache>>,
    /// The new Envoy's cache. What that Envoy has already got from Consul is newer than the replay.
    own: Rc<RefCell<Cache>>,
    types: HashMap<String, Subscription>,
    responses: u32,
}

#[derive(Default)]
struct Subscription {
    in_flight: Option<String>,
    /// The names that Envoy has asked for since the last response.
    requested: BTreeSet<String>,
}

impl Replayer {
    pub fn new(source: Rc<RefCell<Cache>>, own: Rc<RefCell<Cache>>) -> Self {
        Self { source, own, types: HashMap::new(), responses: 0 }
    }

    /// Whether Envoy has acknowledged all that it was sent.
    pub fn is_settled(&self) -> bool {
        self.types.values().all(|subscription| subscription.in_flight.is_none())
    }

    /// The response that is due after `request`, if one is.
    pub fn respond(&mut self, request: DeltaRequest) -> io::Result<Option<DeltaResponse>> {
        let is_first = !self.types.contains_key(&request.type_url);
        let is_wildcard = is_first && request.subscribe.iter().all(|name| name == "*");
        let subscription = self.types.entry(request.type_url.clone()).or_default();
        subscription.in_flight.take_if(|nonce| *nonce == request.response_nonce);
        subscription.requested.extend(request.subscribe.into_iter().filter(|name| name != "*"));
        if subscription.in_flight.is_some() || !is_wildcard && subscription.requested.is_empty() {
            return Ok(None);
        }
        let mut all = self.source.borrow().resources(&request.type_url)?;
        let own = self.own.borrow();
        let mut names = std::mem::take(&mut subscription.requested);
        names.retain(|name| !own.has(&request.type_url, Some(name)));
        if is_wildcard && !own.has(&request.type_url, None) {
            names = all.keys().cloned().chain(request.initial_versions.into_keys()).collect();
        }
        self.responses += 1;
        // Consul's nonces are hex digits (Consul at 01ca6e2, `agent/xds/delta.go`), so a replay's
        // nonce cannot be mistaken for one.
        let nonce = format!("replay-{}", self.responses);
        subscription.in_flight = Some(nonce.clone());
        let mut response =
            DeltaResponse { type_url: request.type_url, nonce, ..Default::default() };
        for name in names {
            match all.remove(&name) {
                Some(resource) => response.resources.push(resource),
                // Envoy stops waiting for a resource once it is told that there is none.
                None => response.removed.push(name),
            }
        }
        Ok(Some(response))
    }
}
