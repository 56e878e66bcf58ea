//! The configuration that one Envoy has accepted: its names, and for a replay its content.
//!
//! A resumed stream carries only differences, so a cache belongs to an Envoy, not to a stream. The
//! content holds private keys, so it is kept in memfds, one for each type.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use bytes::Bytes;
use keeper_core::dependencies::Dependencies;
use keeper_core::envoy::{Certificates, Configuration};
use keeper_core::text::one_line;
use keeper_core::xds::{CacheState, ReplayProblem, TypeUrl};

use super::chain::Chain;
use super::chains::Chains;
use super::content::{Content, Snapshot, heads};
use super::outline;
use super::proto::{DeltaRequest, DeltaResponse};

/// What one Envoy has, by type.
#[derive(Default)]
pub struct Cache {
    /// The most content to keep. With 0, only names are kept.
    limit: usize,
    /// The limit, or less once a write has failed at a smaller size.
    room: usize,
    /// Whether content has been dropped. Once all fits again, the next stream starts afresh.
    has_overflowed: bool,
    /// Whether a message was too large to read, so that not even all names are known.
    has_unread: bool,
    /// How many more changes to wait for before trying whether such a message has become smaller.
    changes_to_wait: u32,
    /// How often that has been tried in vain. Each try has Consul send everything, so the wait doubles.
    tries: u32,
    types: BTreeMap<TypeUrl, Resources>,
    /// The number of changes so far, by which a caller sees cheaply that there was one.
    revision: u64,
}

/// What an Envoy has of one type.
#[derive(Default)]
struct Resources {
    /// The names that Envoy asks for. `None` is a wildcard, as for clusters and listeners.
    subscribed: Option<BTreeSet<String>>,
    /// Consul's version of each resource. `None` means that Envoy's may differ from `content`.
    versions: BTreeMap<String, Option<String>>,
    /// Whether `versions` may hold a `None`. The flag saves a search at each update.
    may_have_unknown: bool,
    content: Content,
    /// Whether Envoy has had a response of this type, even an empty one.
    is_answered: bool,
    was_refused: bool,
    /// Whether a response of this type was too large to read.
    was_unread: bool,
    /// The names in responses that got no ACK. Envoy may have applied them without reporting it.
    in_doubt: BTreeSet<String>,
    /// What each resource depends on besides Consul, if it depends on anything.
    dependencies: BTreeMap<String, Dependencies>,
    /// The resources that Envoy got before this keeper ran, and that Consul is to send again.
    unseen: BTreeSet<String>,
    /// The endpoints or routes that Consul has not sent on the latest stream.
    not_sent_again: BTreeSet<String>,
    chains: Chains,
}

impl Cache {
    pub fn new(limit: usize) -> Self {
        Self { limit, room: limit, ..Self::default() }
    }

    /// Rebuilds a cache from what [`Self::snapshots`] gave.
    pub fn restore(limit: usize, snapshots: Vec<(TypeUrl, Snapshot)>) -> Self {
        let mut cache = Self::new(limit);
        for (type_url, snapshot) in snapshots {
            let resources = snapshot
                .read()
                .inspect_err(|error| tracing::debug!("cannot read the saved {type_url}: {error}"))
                .ok()
                .map(|all| all.into_values().collect());
            cache.on_ack(
                &type_url.0,
                resources.map(|resources| DeltaResponse { resources, ..Default::default() }),
            );
        }
        cache
    }

    /// Envoy has opened a stream, on which Consul sends again what Envoy asks for by name
    /// (Consul at 01ca6e2, `Recv` in `agent/xds/delta.go`).
    pub fn on_stream(&mut self) {
        if self.fits_again() {
            let tries = self.tries + u32::from(self.has_unread);
            *self = Self {
                room: self.room,
                tries,
                revision: self.revision + 1,
                ..Self::new(self.limit)
            };
        }
        for (type_url, resources) in &mut self.types {
            if type_url.is(TypeUrl::ENDPOINTS) || type_url.is(TypeUrl::ROUTES) {
                resources.not_sent_again = resources.versions.keys().cloned().collect();
            }
        }
    }

    /// Takes a stream's first request of a type, in which Envoy says what it wants and has.
    /// Returns the names whose content is not known, which Consul should send again.
    pub fn on_first_request(&mut self, request: &DeltaRequest) -> BTreeSet<String> {
        let can_read = !self.has_unread;
        let resources = self.change(&request.type_url);
        // First, what Envoy wants.
        let is_wildcard = request.subscribe.iter().all(|name| name == "*");
        resources.subscribed = (!is_wildcard).then(|| request.subscribe.iter().cloned().collect());
        resources.is_answered |= !request.initial_versions.is_empty();
        let subscribed = &resources.subscribed;
        let is_wanted = |name: &String| subscribed.as_ref().is_none_or(|all| all.contains(name));
        resources.in_doubt.retain(|name| can_read && is_wanted(name));

        // Then, what it has. A version other than the cache's stands for content that is not known.
        let before = std::mem::take(&mut resources.versions);
        for (name, version) in &request.initial_versions {
            let is_known =
                !can_read || before.get(name).is_some_and(|own| own.as_ref() == Some(version));
            resources.versions.insert(name.clone(), is_known.then(|| version.clone()));
            resources.may_have_unknown |= !is_known;
            // Consul never says that endpoints or a route have gone, so nothing may wait for those.
            let is_answered =
                request.type_url != TypeUrl::ENDPOINTS && request.type_url != TypeUrl::ROUTES;
            if !is_known && !before.contains_key(name) && is_answered {
                resources.unseen.insert(name.clone());
            }
        }

        // Last, all that was noted of a resource goes if Envoy no longer has it.
        let is_reported = |name: &String| request.initial_versions.contains_key(name);
        resources.unseen.retain(is_reported);
        resources.not_sent_again.retain(is_reported);
        before
            .keys()
            .filter(|name| !is_reported(name))
            .for_each(|name| resources.chains.remove(name));
        // Envoy keeps what it asks for by name, even where it reports no version, as for a secret.
        resources
            .dependencies
            .retain(|name, _| is_reported(name) || !is_wildcard && is_wanted(name));
        let unknown = resources.versions.iter().filter(|(_, version)| version.is_none());
        let unknown = unknown.map(|(name, _)| name).chain(&resources.in_doubt).cloned().collect();
        let gone =
            Vec::from_iter(resources.content.names().filter(|name| !is_reported(name)).cloned());
        if !gone.is_empty() {
            self.store(&request.type_url, Vec::new(), gone);
        }
        unknown
    }

    /// Consul never removes endpoints or routes (Consul at 01ca6e2, `createDeltaResponse` in
    /// `agent/xds/delta.go`), so the cache drops them when Envoy unsubscribes.
    pub fn on_subscription(&mut self, request: &DeltaRequest) {
        if request.subscribe.is_empty() && request.unsubscribe.is_empty() {
            return;
        }
        let resources = self.change(&request.type_url);
        let Some(subscribed) = &mut resources.subscribed else { return };
        subscribed.extend(request.subscribe.iter().cloned());
        request.unsubscribe.iter().for_each(|name| _ = subscribed.remove(name));
        for name in &request.unsubscribe {
            resources.versions.remove(name);
            resources.forget(name);
        }
        if !request.unsubscribe.is_empty() {
            self.store(&request.type_url, Vec::new(), request.unsubscribe.clone());
        }
    }

    /// Enters a response that Envoy has accepted. `None` is a response that was too large to read.
    pub fn on_ack(&mut self, type_url: &str, response: Option<DeltaResponse>) {
        if response.is_none() && self.problem().is_none() {
            self.tries = 0;
        }
        let revision = self.revision;
        let resources = self.change(type_url);
        let is_first = !std::mem::replace(&mut resources.is_answered, true);
        let Some(response) = response else {
            // Any listener may have changed, and with it an intention.
            if type_url == TypeUrl::LISTENER {
                resources
                    .versions
                    .values_mut()
                    .for_each(|version| *version = Some(format!("unread at {revision}")));
            }
            let names = resources.subscribed.iter().flatten();
            resources.versions.extend(names.map(|name| (name.clone(), None)));
            resources.may_have_unknown = true;
            resources.was_unread = true;
            resources.chains = Chains::default();
            return self.on_unread();
        };
        // Envoy ignores a resource that it has just unsubscribed from.
        let wanted =
            |name: &String| resources.subscribed.as_ref().is_none_or(|names| names.contains(name));
        let fresh: Vec<_> =
            heads(response.resources).filter(|(head, _)| wanted(&head.name)).collect();
        let is_change = |name: &String| {
            resources.versions.contains_key(name) && !resources.unseen.contains(name)
        };
        // Endpoints change all the time, and say nothing of how large the other types are.
        let may_shrink = (type_url != TypeUrl::ENDPOINTS || resources.was_unread)
            && (!response.removed.is_empty()
                || fresh.iter().any(|(head, _)| is_change(&head.name)));
        response.removed.iter().for_each(|name| _ = resources.versions.remove(name));
        let versions =
            fresh.iter().map(|(head, _)| (head.name.clone(), Some(head.version.clone())));
        resources.versions.extend(versions);
        for name in fresh.iter().map(|(head, _)| &head.name).chain(&response.removed) {
            resources.forget(name);
        }
        for (head, resource) in &fresh {
            resources.chains.add(&head.name, resource);
            let found = outline::dependencies(resource);
            if found != Dependencies::default() {
                resources.dependencies.insert(head.name.clone(), found);
            }
        }
        self.changes_to_wait = self.changes_to_wait.saturating_sub(may_shrink.into());
        if is_first || !fresh.is_empty() || !response.removed.is_empty() {
            let fresh = fresh.into_iter().map(|(head, resource)| (head.name, resource));
            self.store(type_url, fresh.collect(), response.removed);
        }
    }

    /// A NACK is no rollback: Envoy keeps the valid parts, and does not say which those were.
    pub fn on_nack(&mut self, type_url: &str, response: Option<DeltaResponse>) {
        let Some(response) = response else { return self.on_unread() };
        let resources = self.change(type_url);
        resources.was_refused = true;
        resources.may_have_unknown = true;
        resources.versions.extend(names_in(&response).map(|name| (name, None)));
        resources.in_doubt.extend(names_in(&response));
        names_in(&response).for_each(|name| resources.chains.remove(&name));
    }

    /// A stream has ended, and Envoy may have applied all, some or none of this response.
    pub fn on_unanswered(&mut self, response: &DeltaResponse) {
        self.change(&response.type_url).in_doubt.extend(names_in(response));
    }

    /// A message was too large to read.
    pub fn on_unread(&mut self) {
        self.has_unread = true;
        self.changes_to_wait = 2_u32.saturating_pow(self.tries);
        self.overflow();
    }

    /// Gives up keeping content.
    fn overflow(&mut self) {
        self.has_overflowed = true;
        self.revision += 1;
        for resources in self.types.values_mut() {
            resources.content.drop_file();
        }
    }

    fn store(&mut self, type_url: &str, fresh: Vec<(String, Bytes)>, removed: Vec<String>) {
        if self.limit == 0 {
            return;
        }
        if self.has_overflowed {
            return self.change(type_url).content.count(fresh, removed);
        }
        let resources = self.change(type_url);
        resources.may_have_unknown = resources.has_unknown_version();
        resources.was_refused &= resources.has_unknown();
        if let Err(error) = resources.content.update(fresh.clone(), removed.clone()) {
            tracing::debug!("cannot keep the configuration for a replay: {error}");
            resources.content.count(fresh, removed);
            self.room = self.room.min(self.total(Content::size) * 3 / 4);
            self.overflow();
        } else if self.total(Content::size) > self.room {
            self.overflow();
        }
    }

    fn fits_again(&self) -> bool {
        self.has_overflowed && self.changes_to_wait == 0 && self.total(Content::size) <= self.room
    }

    fn change(&mut self, type_url: &str) -> &mut Resources {
        self.revision += 1;
        self.types.entry(TypeUrl(type_url.to_owned())).or_default()
    }

    fn total(&self, of: fn(&Content) -> usize) -> usize {
        self.types.values().map(|resources| of(&resources.content)).sum()
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// What all the resources depend on, besides Consul.
    pub fn dependencies(&self) -> Dependencies {
        let mut all = Dependencies { unknown: self.unknown(), ..Dependencies::default() };
        self.each_dependencies().for_each(|some| all.merge(some));
        all
    }

    pub fn configuration(&self) -> Configuration {
        Configuration {
            listeners: self.of_type(TypeUrl::LISTENER).map(|listeners| listeners.versions.clone()),
            limits_connections: self.each_dependencies().any(|found| found.has_connection_limit),
            unknown: self.unknown().into_iter().collect(),
            has_unseen_resources: self.has_unseen_resources(),
        }
    }

    /// The worst of Envoy's chains, or `None` if the keeper has seen none.
    pub fn certificates(&self) -> Option<Certificates> {
        let chains = self.types.values().flat_map(|resources| resources.chains.in_use());
        chains.map(Chain::judge).reduce(|one, other| Certificates {
            leaf: one.leaf.into_iter().chain(other.leaf).min_by_key(|leaf| leaf.left),
            fault: one.fault.max(other.fault),
        })
    }

    /// Something that Envoy has and Consul has not sent on the latest stream, as a noun phrase.
    pub fn not_sent_again(&self) -> Option<String> {
        self.types.iter().find_map(|(type_url, resources)| {
            Some(format!("the {type_url} {}", one_line(resources.not_sent_again.first()?)))
        })
    }

    fn has_unseen_resources(&self) -> bool {
        !self.has_unread && self.types.values().any(|resources| !resources.unseen.is_empty())
    }

    fn unknown(&self) -> BTreeSet<String> {
        let unread = self.has_unread.then(|| "an update larger than --replay-limit".into());
        self.each_dependencies()
            .flat_map(|found| found.unknown.iter().cloned())
            .chain(unread)
            .collect()
    }

    fn each_dependencies(&self) -> impl Iterator<Item = &Dependencies> {
        self.types.values().flat_map(|resources| resources.dependencies.values())
    }

    pub fn state(&self) -> CacheState {
        CacheState { size: self.total(Content::length), problem: self.problem() }
    }

    /// Why the content is not, or may not be, all that Envoy serves with.
    fn problem(&self) -> Option<ReplayProblem> {
        if self.limit == 0 {
            return Some(ReplayProblem::Off);
        }
        if self.has_overflowed {
            return Some(if self.fits_again() {
                ReplayProblem::Dropped
            } else {
                ReplayProblem::TooLarge
            });
        }
        let incomplete = self.types.iter().find_map(|(type_url, resources)| {
            let has_unknown = resources.has_unknown();
            // An upstream may never get endpoints. A replay says so, and Envoy does not wait.
            let is_waiting =
                !type_url.is(TypeUrl::ENDPOINTS) && resources.awaited().next().is_some();
            if has_unknown && resources.was_refused {
                Some(ReplayProblem::Refused(type_url.clone()))
            } else {
                (has_unknown || is_waiting).then(|| ReplayProblem::Incomplete(type_url.clone()))
            }
        });
        let has = |type_url| self.has(type_url, None);
        incomplete
            .or((!has(TypeUrl::CLUSTER) || !has(TypeUrl::LISTENER)).then_some(ReplayProblem::Empty))
    }

    /// The content of each type, unless a replay must not use it.
    pub fn snapshots(&self) -> Vec<(TypeUrl, Snapshot)> {
        let all = self.types.iter().filter(|_| self.problem().is_none());
        all.filter_map(|(type_url, resources)| {
            Some((type_url.clone(), resources.content.snapshot()?.clone()))
        })
        .collect()
    }

    /// Every resource of a type, by name.
    pub fn resources(&self, type_url: &str) -> io::Result<BTreeMap<String, Bytes>> {
        let snapshot = self.of_type(type_url).and_then(|resources| resources.content.snapshot());
        Ok(snapshot.map(Snapshot::read).transpose()?.unwrap_or_default())
    }

    /// Whether Envoy has accepted a response of this type, or with `name` that resource.
    pub fn has(&self, type_url: &str, name: Option<&String>) -> bool {
        self.of_type(type_url).is_some_and(|resources| match name {
            Some(name) => resources.versions.contains_key(name),
            None => resources.is_answered,
        })
    }

    fn of_type(&self, type_url: &str) -> Option<&Resources> {
        self.types.get(&TypeUrl(type_url.into()))
    }

    /// What this Envoy still waits for, of all that `parent` has.
    pub fn missing(&self, parent: &Self) -> Option<String> {
        // After a crash of the keeper, both Envoys first have to say what they have.
        if parent.types.is_empty() || self.has_unseen_resources() {
            return Some("an answer from Consul".into());
        }
        let mut answered = parent.types.iter().filter(|(_, theirs)| theirs.is_answered);
        answered.find_map(|(type_url, theirs)| {
            let own = self.types.get(type_url);
            if type_url.is(TypeUrl::CLUSTER) || type_url.is(TypeUrl::LISTENER) {
                return (!own.is_some_and(|own| own.is_answered))
                    .then(|| format!("every {type_url}"));
            }
            let mut awaited = own?.awaited().filter(|name| theirs.versions.contains_key(*name));
            let first = one_line(awaited.next()?);
            Some(match awaited.count() {
                0 => format!("the {type_url} {first}"),
                more => format!("the {type_url} {first} and {more} more"),
            })
        })
    }
}

impl Resources {
    /// The names that Envoy has asked for, and not got.
    fn awaited(&self) -> impl Iterator<Item = &String> {
        self.subscribed.iter().flatten().filter(|name| !self.versions.contains_key(*name))
    }

    /// Whether Envoy may have something else than `content`.
    fn has_unknown(&self) -> bool {
        !self.in_doubt.is_empty() || self.has_unknown_version()
    }

    fn has_unknown_version(&self) -> bool {
        self.may_have_unknown && self.versions.values().any(Option::is_none)
    }

    /// Drops all that was noted of a resource, besides its version and its content.
    fn forget(&mut self, name: &str) {
        self.in_doubt.remove(name);
        self.dependencies.remove(name);
        self.unseen.remove(name);
        self.not_sent_again.remove(name);
        self.chains.remove(name);
    }
}

/// The names that a response updates or removes.
fn names_in(response: &DeltaResponse) -> impl Iterator<Item = String> {
    heads(response.resources.clone()).map(|(head, _)| head.name).chain(response.removed.clone())
}
