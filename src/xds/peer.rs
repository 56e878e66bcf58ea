//! One Envoy that the relay serves, and what the relay reports of it.

use std::cell::RefCell;
use std::rc::Rc;

use keeper_core::ids::{EnvoyId, StreamId};
use keeper_core::xds::StreamEvent;
use tokio::sync::{Notify, watch};

use super::cache::Cache;
use super::probe::InitialRequest;

/// What the relay has seen of one Envoy.
#[derive(Debug)]
pub enum RelayEvent {
    /// Envoy's main thread has answered a ping. Pings work even while Envoy has no admin port.
    Pong,
    /// A child of the allowed process has connected, so that process is only a wrapper.
    Wrapped,
    Stream(StreamId, StreamEvent),
}

/// The state that all connections and streams of one Envoy share.
pub struct Peer {
    pub id: EnvoyId,
    pub cache: Rc<RefCell<Cache>>,
    /// How this Envoy opens its stream, once it has opened one.
    pub initial_request: RefCell<Option<InitialRequest>>,
    /// Whether this Envoy, as the child of a hot restart, may take over.
    pub may_take_over: watch::Sender<bool>,
    /// Says when the next ping is due.
    pub ping: Notify,
    report: Box<dyn Fn(RelayEvent)>,
}

impl Peer {
    pub fn new(
        id: EnvoyId,
        cache: Rc<RefCell<Cache>>,
        report: impl Fn(RelayEvent) + 'static,
    ) -> Self {
        let may_take_over = watch::Sender::new(false);
        Self {
            id,
            cache,
            initial_request: RefCell::default(),
            may_take_over,
            ping: Notify::new(),
            report: Box::new(report),
        }
    }

    pub fn report(&self, event: RelayEvent) {
        (self.report)(event);
    }
}
