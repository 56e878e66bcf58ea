//! Consul's side of the delta protocol: what to send on one stream, and in which order.

use std::collections::{BTreeMap, HashMap, HashSet};

use envoy_types::pb::envoy::service::discovery::v3::{
    DeltaDiscoveryRequest, DeltaDiscoveryResponse, Resource,
};
use envoy_types::pb::google::protobuf::Any;

/// Names, each with its new version or with none for a removal.
type Changes = Vec<(String, Option<String>)>;

pub const CLUSTER: &str = "type.googleapis.com/envoy.config.cluster.v3.Cluster";
pub const ENDPOINTS: &str = "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment";
pub const LISTENER: &str = "type.googleapis.com/envoy.config.listener.v3.Listener";
pub const ROUTES: &str = "type.googleapis.com/envoy.config.route.v3.RouteConfiguration";

/// Every resource that a proxy should have, by type and name.
#[derive(Default, Clone)]
pub struct Snapshot(HashMap<&'static str, BTreeMap<String, Resource>>);

impl Snapshot {
    /// Replaces all resources of one type. A resource's version is its SHA-256.
    pub fn set(
        &mut self,
        type_url: &'static str,
        all: impl IntoIterator<Item = (String, Vec<u8>)>,
    ) {
        let versioned = all.into_iter().map(|(name, value)| {
            let version = crate::sha256(&value);
            let resource = Some(Any { type_url: type_url.into(), value });
            (name.clone(), Resource { name, version, resource, ..Default::default() })
        });
        self.0.insert(type_url, versioned.collect());
    }

    pub fn has_endpoint(&self, address: &str) -> bool {
        let all = self.0.get(ENDPOINTS).into_iter().flat_map(BTreeMap::values);
        all.flat_map(|entry| &entry.resource)
            .any(|resource| String::from_utf8_lossy(&resource.value).contains(address))
    }
}

struct Subscription {
    /// `None` for a wildcard, which the first request of the type decides.
    names: Option<HashSet<String>>,
    /// What Envoy has acknowledged. A refused update leaves no trace here.
    versions: HashMap<String, String>,
    /// The one response in flight: its nonce, and each name's new version or its removal.
    pending: Option<(String, Changes)>,
    acknowledged_once: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Send {
    Updates,
    Removals,
    Both,
}

#[derive(Default)]
pub struct Session {
    subscriptions: HashMap<String, Subscription>,
    nonces: u32,
}

impl Session {
    pub fn knows(type_url: &str) -> bool {
        [CLUSTER, ENDPOINTS, LISTENER, ROUTES].contains(&type_url)
    }

    pub fn take(&mut self, request: DeltaDiscoveryRequest) {
        let (subscribe, refused) =
            (request.resource_names_subscribe, request.error_detail.is_some());
        let versions = if refused { HashMap::new() } else { request.initial_resource_versions };
        let subscription = self.subscriptions.entry(request.type_url).or_insert_with(|| {
            let names = (!subscribe.is_empty()).then(|| versions.keys().cloned().collect());
            Subscription { names, versions, pending: None, acknowledged_once: false }
        });
        let answered = subscription.pending.take_if(|(nonce, _)| *nonce == request.response_nonce);
        if let Some((_, changes)) = answered.filter(|_| !refused) {
            subscription.acknowledged_once = true;
            for (name, version) in changes {
                match version {
                    Some(version) => subscription.versions.insert(name, version),
                    None => subscription.versions.remove(&name),
                };
            }
        }
        if let Some(names) = &mut subscription.names {
            for name in subscribe {
                // A name that is subscribed is sent again, whatever its version.
                subscription.versions.remove(&name);
                names.insert(name);
            }
            for name in request.resource_names_unsubscribe {
                subscription.versions.remove(&name);
                names.remove(&name);
            }
        }
    }

    /// The responses that are due now, for the types that `allowed` lets through.
    pub fn responses(
        &mut self,
        snapshot: &Snapshot,
        answers_empty: impl Fn(&str) -> bool,
        allowed: impl Fn(&str) -> bool,
    ) -> Vec<DeltaDiscoveryResponse> {
        let mut responses = Vec::new();
        for (type_url, send) in [
            (CLUSTER, Send::Updates),
            (ENDPOINTS, Send::Updates),
            (LISTENER, Send::Both),
            (ROUTES, Send::Updates),
            (CLUSTER, Send::Removals),
        ] {
            if type_url == LISTENER && (self.awaits(CLUSTER) || self.awaits(ENDPOINTS)) {
                break;
            }
            let has_any = snapshot.0.get(type_url).is_some_and(|all| !all.is_empty());
            if allowed(type_url)
                && let Some(response) =
                    self.respond(snapshot, type_url, send, has_any || answers_empty(type_url))
            {
                self.resend_children(&response);
                responses.push(response);
            }
        }
        responses
    }

    fn awaits(&self, type_url: &str) -> bool {
        self.subscriptions.get(type_url).is_some_and(|subscription| subscription.pending.is_some())
    }

    fn respond(
        &mut self,
        snapshot: &Snapshot,
        type_url: &str,
        send: Send,
        may_be_empty: bool,
    ) -> Option<DeltaDiscoveryResponse> {
        let subscription = self
            .subscriptions
            .get_mut(type_url)
            .filter(|subscription| subscription.pending.is_none())?;
        let current = snapshot.0.get(type_url)?;
        let mut response =
            DeltaDiscoveryResponse { type_url: type_url.into(), ..Default::default() };
        if send != Send::Removals {
            let due = current.values().filter(|resource| {
                subscription.names.as_ref().is_none_or(|names| names.contains(&resource.name))
                    && subscription.versions.get(&resource.name) != Some(&resource.version)
            });
            response.resources = due.cloned().collect();
        }
        if send != Send::Updates {
            let gone = subscription.versions.keys().filter(|name| !current.contains_key(*name));
            response.removed_resources = gone.cloned().collect();
        }
        let updates =
            response.resources.iter().map(|sent| (sent.name.clone(), Some(sent.version.clone())));
        let removals = response.removed_resources.iter().map(|name| (name.clone(), None));
        let changes: Vec<_> = updates.chain(removals).collect();
        if changes.is_empty() && (subscription.acknowledged_once || !may_be_empty) {
            return None;
        }
        self.nonces += 1;
        response.nonce = format!("{:08x}", self.nonces);
        subscription.pending = Some((response.nonce.clone(), changes));
        Some(response)
    }

    /// Envoy needs a cluster's endpoints and a listener's routes again to finish warming it.
    fn resend_children(&mut self, response: &DeltaDiscoveryResponse) {
        match response.type_url.as_str() {
            CLUSTER => {
                if let Some(endpoints) = self.subscriptions.get_mut(ENDPOINTS) {
                    response
                        .resources
                        .iter()
                        .for_each(|cluster| drop(endpoints.versions.remove(&cluster.name)));
                }
            }
            LISTENER if !response.resources.is_empty() => {
                self.subscriptions
                    .get_mut(ROUTES)
                    .into_iter()
                    .for_each(|routes| routes.versions.clear());
            }
            _ => {}
        }
    }
}

/// The last word of a type URL, such as `Cluster`.
pub fn kind(type_url: &str) -> &str {
    type_url.rsplit('.').next().unwrap_or_default()
}
