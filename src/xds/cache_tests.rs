//! Drives the cache with a model of Envoy and one of Consul, in a random order of events.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use keeper_core::xds::TypeUrl;
use proptest::prelude::*;
use prost::Message;

use super::cache::Cache;
use super::codec::{self, FrameDecoder, Piece};
use super::proto::{DeltaRequest, DeltaResponse, ErrorDetail, ResourceHead};
use super::replay::Replayer;
use super::tracker::Tracker;

/// Each cluster names endpoints of its own name, and each listener routes.
const TYPES: [&str; 4] = [TypeUrl::CLUSTER, TypeUrl::ENDPOINTS, TypeUrl::LISTENER, ROUTES];
const ROUTES: &str = "type.googleapis.com/envoy.config.route.v3.RouteConfiguration";
const LIMIT: usize = 1 << 20;

/// The version of each resource, by type and name. A version stands for the content.
type Versions = [BTreeMap<String, String>; 4];

fn is_wildcard(kind: usize) -> bool {
    kind.is_multiple_of(2)
}

fn kind_of(type_url: &str) -> usize {
    TYPES.iter().position(|known| *known == type_url).unwrap()
}

#[derive(Debug, Clone)]
enum Step {
    Update(usize, u8),
    Remove(usize, u8),
    Deliver(usize),
    /// Envoy refuses the response, but keeps the resources that the mask names.
    Refuse(usize, u8),
    /// The stream ends in the middle of the response.
    CutMessage(usize, usize),
    /// Envoy takes the response, and the stream ends before its ACK or NACK.
    LoseAnswer(usize, Option<u8>),
    Resume,
    Crash,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let kind = || 0..TYPES.len();
    let step = prop_oneof![
        6 => (kind(), 0..4u8).prop_map(|(kind, name)| Step::Update(kind, name)),
        2 => (kind(), 0..4u8).prop_map(|(kind, name)| Step::Remove(kind, name)),
        12 => kind().prop_map(Step::Deliver),
        1 => (kind(), any::<u8>()).prop_map(|(kind, mask)| Step::Refuse(kind, mask)),
        1 => (kind(), any::<usize>()).prop_map(|(kind, at)| Step::CutMessage(kind, at)),
        2 => (kind(), any::<Option<u8>>()).prop_map(|(kind, mask)| Step::LoseAnswer(kind, mask)),
        1 => Just(Step::Resume),
        1 => Just(Step::Crash),
    ];
    prop::collection::vec(step, 1..80)
}

#[derive(Default)]
struct Envoy {
    serves: Versions,
    /// What it reports on a new stream. A NACK changes nothing here.
    reports: Versions,
    /// The types that it has asked for on this stream, with the names.
    subscribed: [Option<BTreeSet<String>>; 4],
}

impl Envoy {
    /// The requests that bring its subscriptions in line with what it serves.
    fn subscribe(&mut self) -> Vec<DeltaRequest> {
        let mut requests = Vec::new();
        for (kind, type_url) in TYPES.into_iter().enumerate() {
            let mut wanted = BTreeSet::new();
            if !is_wildcard(kind) {
                wanted.extend(self.serves[kind - 1].keys().cloned());
                self.serves[kind].retain(|name, _| wanted.contains(name));
                self.reports[kind].retain(|name, _| wanted.contains(name));
            }
            let mut request = DeltaRequest { type_url: type_url.into(), ..Default::default() };
            match &self.subscribed[kind] {
                Some(old) if *old == wanted => continue,
                Some(old) => {
                    request.subscribe = wanted.difference(old).cloned().collect();
                    request.unsubscribe = old.difference(&wanted).cloned().collect();
                }
                None if wanted.is_empty() && !is_wildcard(kind) => continue,
                None => {
                    request.subscribe = wanted.iter().cloned().collect();
                    request.initial_versions = self.reports[kind].clone();
                }
            }
            self.subscribed[kind] = Some(wanted);
            requests.push(request);
        }
        requests
    }

    /// Returns its answer. With `refusal` that is a NACK.
    fn apply(&mut self, response: &DeltaResponse, refusal: Option<u8>) -> DeltaRequest {
        let kind = kind_of(&response.type_url);
        let heads =
            response.resources.iter().map(|bytes| ResourceHead::decode(bytes.clone()).unwrap());
        let updates = heads.map(|head| (head.name, Some(head.version)));
        let removals = response.removed.iter().map(|name| (name.clone(), None));
        for (index, (name, version)) in updates.chain(removals).enumerate() {
            let mut changed = Vec::new();
            if refusal.is_none_or(|mask| mask >> index & 1 == 1) {
                changed.push(&mut self.serves[kind]);
            }
            changed.extend(refusal.is_none().then_some(&mut self.reports[kind]));
            for versions in changed {
                versions.remove(&name);
                versions.extend(version.clone().map(|version| (name.clone(), version)));
            }
        }
        DeltaRequest {
            type_url: response.type_url.clone(),
            response_nonce: response.nonce.clone(),
            error_detail: refusal.map(|_| ErrorDetail { message: "refused".into() }),
            ..Default::default()
        }
    }
}

/// The names that a stream has asked for, and the versions that Envoy is thought to have.
type Subscription = (BTreeSet<String>, BTreeMap<String, String>);

#[derive(Default)]
struct Consul {
    has: Versions,
    stream: [Option<Subscription>; 4],
    counter: u32,
}

impl Consul {
    fn take(&mut self, request: DeltaRequest) {
        let first = || (BTreeSet::new(), request.initial_versions.clone());
        let (names, known) = self.stream[kind_of(&request.type_url)].get_or_insert_with(first);
        names.extend(request.subscribe);
        for name in &request.unsubscribe {
            names.remove(name);
            known.remove(name);
        }
    }

    /// The difference that it owes. It never removes endpoints or routes.
    fn response(&mut self, kind: usize) -> Option<DeltaResponse> {
        let (names, known) = self.stream[kind].as_ref()?;
        let has = &self.has[kind];
        let wanted = has.iter().filter(|(name, _)| is_wildcard(kind) || names.contains(*name));
        let owed = wanted.filter(|(name, version)| known.get(*name) != Some(version));
        let encode = |(name, version): (&String, &String)| {
            ResourceHead { name: name.clone(), version: version.clone() }.encode_to_vec().into()
        };
        let gone = known.keys().filter(|name| is_wildcard(kind) && !has.contains_key(*name));
        self.counter += 1;
        Some(DeltaResponse {
            resources: owed.map(encode).collect(),
            removed: gone.cloned().collect(),
            type_url: TYPES[kind].into(),
            nonce: self.counter.to_string(),
        })
    }

    fn on_ack(&mut self, kind: usize) {
        let (names, known) = self.stream[kind].as_mut().unwrap();
        known.clone_from(&self.has[kind]);
        known.retain(|name, _| is_wildcard(kind) || names.contains(name));
    }
}

/// An Envoy, with the relay's part of it.
struct Proxy {
    envoy: Envoy,
    cache: Rc<RefCell<Cache>>,
    tracker: Tracker,
}

impl Proxy {
    fn new() -> Self {
        let cache = Rc::new(RefCell::new(Cache::new(LIMIT)));
        Self { envoy: Envoy::default(), tracker: Tracker::new(cache.clone()), cache }
    }

    /// The request as the server gets it.
    fn relay(&mut self, request: &DeltaRequest) -> DeltaRequest {
        let mut frame = codec::frame(request);
        self.tracker.on_request(&mut frame);
        codec::decode(&frame).unwrap()
    }

    fn subscribe(&mut self, consul: &mut Consul) {
        for request in self.envoy.subscribe() {
            consul.take(self.relay(&request));
        }
    }

    fn resume(&mut self, consul: &mut Consul) {
        self.tracker.on_cut();
        self.tracker = Tracker::new(self.cache.clone());
        (self.envoy.subscribed, consul.stream) = Default::default();
        self.subscribe(consul);
    }

    fn deliver(&mut self, consul: &mut Consul, kind: usize, refusal: Option<u8>) {
        let Some(response) = consul.response(kind) else { return };
        self.tracker.on_response(&codec::frame(&response));
        let answer = self.envoy.apply(&response, refusal);
        self.relay(&answer);
        if refusal.is_none() {
            consul.on_ack(kind);
        }
        self.subscribe(consul);
    }

    /// A new Envoy that has been given a replay, unless the cache allows none.
    fn replayed(&self) -> Option<Self> {
        if self.cache.borrow().state().problem.is_some() {
            return None;
        }
        let mut new = Self::new();
        let mut replayer = Replayer::new(self.cache.clone(), new.cache.clone());
        let mut requests = VecDeque::from(new.envoy.subscribe());
        while let Some(request) = requests.pop_front() {
            if let Some(response) = replayer.respond(new.relay(&request)).unwrap() {
                new.tracker.on_response(&codec::frame(&response));
                requests.push_back(new.envoy.apply(&response, None));
                requests.extend(new.envoy.subscribe());
            }
        }
        assert!(replayer.is_settled());
        Some(new)
    }
}

fn take_step(step: Step, proxy: &mut Proxy, consul: &mut Consul) {
    match step {
        Step::Update(kind, name) => {
            consul.counter += 1;
            consul.has[kind].insert(name.to_string(), consul.counter.to_string());
        }
        Step::Remove(kind, name) if is_wildcard(kind) => {
            consul.has[kind].remove(&name.to_string());
        }
        Step::Remove(..) => {}
        Step::Deliver(kind) => proxy.deliver(consul, kind, None),
        Step::Refuse(kind, mask) => proxy.deliver(consul, kind, Some(mask)),
        Step::CutMessage(kind, at) => {
            let Some(frame) = consul.response(kind).map(|response| codec::frame(&response)) else {
                return;
            };
            for piece in FrameDecoder::new(LIMIT).feed(frame.slice(..at % frame.len())) {
                if let Piece::Frame(frame) = piece {
                    proxy.tracker.on_response(&frame);
                }
            }
            proxy.resume(consul);
        }
        Step::LoseAnswer(kind, refusal) => {
            let Some(response) = consul.response(kind) else { return };
            proxy.tracker.on_response(&codec::frame(&response));
            proxy.envoy.apply(&response, refusal);
            proxy.resume(consul);
        }
        Step::Resume => proxy.resume(consul),
        Step::Crash => {
            *proxy = proxy.replayed().unwrap_or_else(Proxy::new);
            proxy.resume(consul);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_replay_is_what_envoy_had_accepted_or_there_is_none(steps in steps()) {
        let (mut proxy, mut consul) = (Proxy::new(), Consul::default());
        for kind in [1, 3] {
            (0..4).for_each(|name| take_step(Step::Update(kind, name), &mut proxy, &mut consul));
        }
        proxy.resume(&mut consul);
        for step in steps {
            take_step(step, &mut proxy, &mut consul);
            if let Some(replayed) = proxy.replayed() {
                prop_assert_eq!(&replayed.envoy.serves, &proxy.envoy.serves);
            }
        }
        // Whatever has happened, one sound stream makes a replay possible again.
        proxy.resume(&mut consul);
        (0..TYPES.len()).for_each(|kind| proxy.deliver(&mut consul, kind, None));
        let replayed = proxy.replayed().map(|replayed| replayed.envoy.serves);
        prop_assert_eq!(replayed, Some(proxy.envoy.serves), "{:?}", proxy.cache.borrow().state());
    }
}
