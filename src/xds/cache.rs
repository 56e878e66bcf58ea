//! The configuration that one Envoy has accepted.
//!
//! A resumed stream carries only differences, so this belongs to the Envoy, not to a stream.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;

use super::proto::{DeltaRequest, DeltaResponse, ResourceHead};
use crate::model::text::one_line;
use crate::model::xds::TypeUrl;

/// What one Envoy has, by type.
#[derive(Default)]
pub struct Cache {
    types: BTreeMap<TypeUrl, Resources>,
}

/// What an Envoy has of one type.
#[derive(Default)]
struct Resources {
    /// The names that it asks for. `None` is a wildcard, as for clusters and listeners.
    subscribed: Option<BTreeSet<String>>,
    names: BTreeSet<String>,
    /// Whether it has had a response. An empty one counts.
    is_answered: bool,
}

impl Cache {
    /// Takes a stream's first request of a type, in which Envoy says what it wants and has.
    pub fn on_first_request(&mut self, request: &DeltaRequest) {
        let resources = self.of(&request.type_url);
        let is_wildcard = request.subscribe.iter().all(|name| name == "*");
        resources.subscribed = (!is_wildcard).then(|| request.subscribe.iter().cloned().collect());
        resources.names = request.initial_versions.keys().cloned().collect();
        resources.is_answered |= !resources.names.is_empty();
    }

    /// Consul never removes endpoints or routes. They go when Envoy stops asking for them.
    pub fn on_subscription(&mut self, request: &DeltaRequest) {
        let resources = self.of(&request.type_url);
        let Some(subscribed) = &mut resources.subscribed else { return };
        subscribed.extend(request.subscribe.iter().cloned());
        for name in &request.unsubscribe {
            subscribed.remove(name);
            resources.names.remove(name);
        }
    }

    /// `None` is a response that was too large to read.
    pub fn on_ack(&mut self, type_url: &str, response: Option<DeltaResponse>) {
        let resources = self.of(type_url);
        resources.is_answered = true;
        let Some(response) = response else {
            return resources.names.extend(resources.subscribed.iter().flatten().cloned());
        };
        let heads = response.resources.into_iter().filter_map(|it| ResourceHead::decode(it).ok());
        resources.names.extend(heads.map(|head| head.name));
        response.removed.iter().for_each(|name| _ = resources.names.remove(name));
    }

    /// What this Envoy still waits for, of all that `parent` has.
    pub fn lacks(&self, parent: &Self) -> Option<String> {
        let mut answered = parent.types.iter().filter(|(_, theirs)| theirs.is_answered);
        answered.find_map(|(type_url, theirs)| {
            let own = self.types.get(type_url);
            if theirs.subscribed.is_none() {
                return (!own.is_some_and(|own| own.is_answered))
                    .then(|| format!("every {type_url}"));
            }
            let own = own?;
            let waiting = own.subscribed.iter().flatten().filter(|name| !own.names.contains(*name));
            let mut lacking = waiting.filter(|name| theirs.names.contains(*name));
            let first = one_line(lacking.next()?);
            Some(match lacking.count() {
                0 => format!("the {type_url} {first}"),
                more => format!("the {type_url} {first} and {more} more"),
            })
        })
    }

    fn of(&mut self, type_url: &str) -> &mut Resources {
        self.types.entry(TypeUrl(type_url.to_owned())).or_default()
    }
}
