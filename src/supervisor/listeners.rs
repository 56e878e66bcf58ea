//! Whether each listener that an Envoy should have accepts connections.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::backoff::{Ongoing, Poll};
use super::context::Context;
use crate::model::bootstrap::Bootstrap;
use crate::model::bootstrap::render::OWN_LISTENERS;
use crate::model::envoy::WorkersReport;
use crate::model::time::Moment;

/// How often Envoy is asked while something is amiss. Otherwise Envoy is asked only after an update,
/// since each request can add a line to the admin port's access log.
const POLL_IN_DOUBT: Duration = Duration::from_secs(2);
/// How long a new listener may take to warm.
const WARMING: Duration = Duration::from_secs(3);
/// The listener on which a sidecar takes its service's traffic.
const PUBLIC: &str = "public_listener";

/// The listeners of one Envoy.
#[derive(Default, Serialize, Deserialize)]
pub struct Listeners {
    /// The listeners that Envoy has opened, without the keeper's own.
    pub open: Arc<Vec<String>>,
    /// Whether Consul has told Envoy which listeners to have, even if that is none.
    pub are_given: bool,
    /// The listeners that Consul has told Envoy to have.
    given: Vec<String>,
    /// A listener of `given` that is not open.
    missing: Option<Ongoing>,
    stopped: Option<Stopped>,
    poll: Poll,
}

/// Why the listeners that are open take no traffic, or should get none.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Stopped {
    Drained,
    NotAccepting,
}

impl Listeners {
    /// Whether to ask Envoy now. If so, the question counts as asked.
    pub fn start_poll(&mut self, cx: &mut Context) -> bool {
        self.poll.start(cx)
    }

    pub fn ask_at(&mut self, at: Moment) {
        self.poll.schedule(at);
    }

    pub fn on_given(&mut self, now: Moment, names: &[String]) {
        self.given = names.to_vec();
        self.missing.take_if(|missing| !names.contains(&missing.cause));
        self.ask_at(now);
    }

    pub fn on_listed(&mut self, cx: &Context, names: Option<&[String]>, bootstrap: &Bootstrap) {
        if let Some(names) = names {
            let others = names.iter().filter(|name| !OWN_LISTENERS.contains(&name.as_str()));
            self.open = Arc::new(others.cloned().collect());
            let missing = self.given.iter().filter(|name| !self.open.contains(name));
            let first = missing.min_by_key(|name| !is_named(name, PUBLIC));
            Ongoing::update(&mut self.missing, cx.now, first.cloned());
        }
        let is_in_doubt = names.is_none()
            || self.missing.is_some()
            || !self.has_dynamic(bootstrap)
            || cx.settings.required_listeners.iter().any(|name| !self.has(name));
        self.poll.finish(is_in_doubt.then(|| cx.now + POLL_IN_DOUBT));
    }

    pub fn on_pinged(&mut self, report: WorkersReport, bootstrap: &Bootstrap) {
        self.stopped = match report {
            WorkersReport::Closed => Some(Stopped::Drained),
            WorkersReport::Draining if !bootstrap.ends_keep_alive => Some(Stopped::Drained),
            WorkersReport::NotAccepting => Some(Stopped::NotAccepting),
            // Without an answer, nothing shows that the state has changed.
            WorkersReport::Missed { least: 1.., .. } => self.stopped,
            _ => None,
        };
    }

    /// Whether Envoy listens for the mesh. The bootstrap's own listeners only serve metrics.
    pub fn has_dynamic(&self, bootstrap: &Bootstrap) -> bool {
        self.open.len() > bootstrap.static_listeners || !bootstrap.uses_lds
    }

    /// Whether Consul has answered that there are no listeners.
    pub fn has_empty_list(&self) -> bool {
        self.are_given && self.given.is_empty()
    }

    pub fn has(&self, name: &str) -> bool {
        self.open.iter().any(|listener| is_named(listener, name))
    }

    /// A listener that Consul has given, and that has had time to open.
    pub fn missing(&self) -> Option<&String> {
        let lasting =
            self.missing.as_ref().filter(|missing| missing.last_seen - missing.since >= WARMING);
        lasting.map(|missing| &missing.cause)
    }

    /// Whether Envoy should take its service's traffic, and cannot.
    pub fn is_public_missing(&self) -> bool {
        self.missing.as_ref().is_some_and(|missing| is_named(&missing.cause, PUBLIC))
            && !self.has(PUBLIC)
    }

    pub fn stopped(&self) -> Option<Stopped> {
        self.stopped
    }
}

/// Consul ends its listeners' names with their addresses, which `name` may leave out.
fn is_named(listener: &str, name: &str) -> bool {
    listener.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with(':'))
}
