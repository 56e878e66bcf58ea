//! What the relay sees on an xDS stream.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::grpc::StreamError;
use crate::text::one_line;

/// The type of an xDS resource, as its type URL.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TypeUrl(pub String);

impl TypeUrl {
    pub const CLUSTER: &str = "type.googleapis.com/envoy.config.cluster.v3.Cluster";
    pub const ENDPOINTS: &str =
        "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment";
    pub const LISTENER: &str = "type.googleapis.com/envoy.config.listener.v3.Listener";
    pub const ROUTES: &str = "type.googleapis.com/envoy.config.route.v3.RouteConfiguration";

    pub fn is(&self, type_url: &str) -> bool {
        self.0 == type_url
    }

    /// Whether a resource of this type can open or close a listener: itself, a route or a secret.
    pub fn affects_listeners(&self) -> bool {
        !self.is(Self::CLUSTER) && !self.is(Self::ENDPOINTS)
    }
}

impl fmt::Display for TypeUrl {
    /// Prints the last part, such as `Listener`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&one_line(self.0.rsplit('.').next().unwrap_or_default()))
    }
}

/// A step in the life of one stream.
#[derive(Debug, Clone, PartialEq)]
pub enum StreamEvent {
    /// Envoy has opened the stream, which waits in the relay until the supervisor connects it.
    Opened,
    /// The relay has reached Consul.
    Connected,
    /// Consul has sent its first response.
    Established,
    /// Envoy accepted a response.
    Ack(TypeUrl),
    /// Envoy refused a response, for this reason.
    Nack(TypeUrl, String),
    /// The stream has ended. There is no error if Envoy or the keeper closed it.
    Closed(Option<StreamError>),
}

/// How much configuration is kept for a replay, and why a replay cannot use it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct CacheState {
    pub size: usize,
    pub problem: Option<ReplayProblem>,
}

/// Why a new Envoy would get no replay.
#[derive(Debug, Clone, PartialEq, thiserror::Error, Serialize, Deserialize)]
pub enum ReplayProblem {
    #[error("--replay-limit is 0")]
    Off,
    #[error("the configuration is larger than --replay-limit, or than the limit on file size")]
    TooLarge,
    #[error("the configuration was too large for a while, and Consul is to send it again")]
    Dropped,
    #[error("no Envoy has had its clusters and listeners yet")]
    Empty,
    #[error("Envoy refused a {0} update, and may have kept a part of it")]
    Refused(TypeUrl),
    #[error("a {0} update is not complete")]
    Incomplete(TypeUrl),
    #[error("it is for another proxy ID")]
    OtherProxy,
    #[error("its leaf certificate has expired")]
    LeafExpired,
    #[error("an Envoy crashed while it loaded it")]
    Crashed,
}
