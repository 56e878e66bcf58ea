//! Whether each listener that an Envoy should have accepts connections.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::backoff::{Ongoing, Poll};
use super::context::Context;
use crate::bootstrap::Bootstrap;
use crate::bootstrap::render::is_own_listener;
use crate::envoy::PUBLIC_LISTENER;
use crate::look::Look;
use crate::policy::LISTENER_WARMING;
use crate::time::Moment;

/// How often Envoy is asked while something is amiss. Otherwise Envoy is asked only after an update,
/// since each request can add a line to the admin port's access log.
const POLL_IN_DOUBT: Duration = Duration::from_secs(2);
/// One look can fall into the moment in which an update replaces a listener.
const CLOSED_UNTIL_DRAINED: u32 = 2;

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
    /// Consul's last known version of each listener.
    #[serde(default)]
    versions: BTreeMap<String, String>,
    /// How many looks in a row have found a listener of `given` closed.
    #[serde(default)]
    closed_looks: u32,
    /// A listener whose unix socket has lost its file.
    #[serde(default)]
    pub without_file: Option<String>,
    poll: Poll,
}

impl Listeners {
    /// Whether to ask Envoy now. If so, the question counts as asked.
    pub fn start_poll(&mut self, cx: &mut Context) -> bool {
        self.poll.start(cx)
    }

    pub fn ask_at(&mut self, at: Moment) {
        self.poll.schedule(at);
    }

    /// Returns the listeners that Consul has changed or removed.
    pub fn on_given(
        &mut self,
        now: Moment,
        given: &BTreeMap<String, Option<String>>,
    ) -> Vec<String> {
        let has_changed = |name: &String, old: &mut String| {
            given.get(name).is_none_or(|new| new.as_ref().is_some_and(|new| new != old))
        };
        let changed = self.versions.extract_if(.., has_changed).map(|(name, _)| name).collect();
        self.versions
            .extend(given.iter().filter_map(|(name, new)| Some((name.clone(), new.clone()?))));
        self.given = given.keys().cloned().collect();
        self.missing.take_if(|missing| !given.contains_key(&missing.cause));
        self.ask_at(now);
        changed
    }

    pub fn on_listed(&mut self, cx: &Context, names: Option<&[String]>, bootstrap: &Bootstrap) {
        if let Some(names) = names {
            let others = names.iter().filter(|name| !is_own_listener(name));
            self.open = Arc::new(others.cloned().collect());
            let missing = self.given.iter().filter(|name| !self.open.contains(name));
            let first = missing.min_by_key(|name| !is_named(name, PUBLIC_LISTENER));
            Ongoing::update(&mut self.missing, cx.now, first.cloned());
        }
        let is_in_doubt = names.is_none()
            || self.missing.is_some()
            || !self.has_dynamic(bootstrap)
            || cx.settings.required_listeners.iter().any(|name| !self.has(name));
        self.poll.finish(is_in_doubt.then(|| cx.now + POLL_IN_DOUBT));
    }

    pub fn on_looked(&mut self, now: Moment, look: &Look, bootstrap: &Bootstrap) {
        let is_wanted = |name: &String| self.given.contains(name) || !bootstrap.uses_lds;
        self.without_file = look.without_file.clone();
        self.closed_looks =
            if look.closed.iter().any(is_wanted) { self.closed_looks.saturating_add(1) } else { 0 };
        // A listener that moves keeps its old address until the new one has warmed.
        if self.closed_looks == 1 {
            self.ask_at(now);
        }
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
        let lasting = self
            .missing
            .as_ref()
            .filter(|missing| missing.last_seen - missing.since >= LISTENER_WARMING);
        lasting.map(|missing| &missing.cause)
    }

    /// Whether Envoy should take its service's traffic, and cannot.
    pub fn is_public_missing(&self) -> bool {
        self.missing.as_ref().is_some_and(|missing| is_named(&missing.cause, PUBLIC_LISTENER))
            && !self.has(PUBLIC_LISTENER)
    }

    /// Whether the public listener is there, and no client can reach it.
    pub fn is_public_without_file(&self) -> bool {
        self.without_file.as_ref().is_some_and(|name| is_named(name, PUBLIC_LISTENER))
    }

    /// Whether listeners have been closed through the admin port.
    pub fn are_drained(&self) -> bool {
        self.closed_looks >= CLOSED_UNTIL_DRAINED
    }
}

/// Consul ends its listeners' names with their addresses (Consul 1.8.7, `agent/xds/listeners.go`),
/// which `name` may leave out.
fn is_named(listener: &str, name: &str) -> bool {
    listener.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with(':'))
}
