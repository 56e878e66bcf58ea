//! The parts of Envoy's protobuf messages that the keeper reads or writes.
//!
//! Decoding drops all other fields, so only a message's original bytes are ever passed on.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message;

pub const ADS_METHOD: &str =
    "/envoy.service.discovery.v3.AggregatedDiscoveryService/DeltaAggregatedResources";

/// `DeltaDiscoveryRequest`.
#[derive(Clone, PartialEq, Message)]
pub struct DeltaRequest {
    #[prost(bytes = "bytes", tag = "1")]
    pub node: Bytes,
    #[prost(string, tag = "2")]
    pub type_url: String,
    #[prost(string, repeated, tag = "3")]
    pub subscribe: Vec<String>,
    #[prost(string, repeated, tag = "4")]
    pub unsubscribe: Vec<String>,
    #[prost(btree_map = "string, string", tag = "5")]
    pub initial_versions: BTreeMap<String, String>,
    #[prost(string, tag = "6")]
    pub response_nonce: String,
    #[prost(message, optional, tag = "7")]
    pub error_detail: Option<ErrorDetail>,
}

/// `google.rpc.Status`.
#[derive(Clone, PartialEq, Message)]
pub struct ErrorDetail {
    #[prost(string, tag = "2")]
    pub message: String,
}

/// `DeltaDiscoveryResponse`. The resources stay encoded.
#[derive(Clone, PartialEq, Message)]
pub struct DeltaResponse {
    #[prost(bytes = "bytes", repeated, tag = "2")]
    pub resources: Vec<Bytes>,
    #[prost(string, tag = "4")]
    pub type_url: String,
    #[prost(string, tag = "5")]
    pub nonce: String,
    #[prost(string, repeated, tag = "6")]
    pub removed: Vec<String>,
}

/// `Resource`, without its content.
#[derive(Clone, PartialEq, Message)]
pub struct ResourceHead {
    #[prost(string, tag = "1")]
    pub version: String,
    #[prost(string, tag = "3")]
    pub name: String,
}

/// `DiscoveryResponse`, of the protocol that is not delta.
#[derive(Clone, PartialEq, Message)]
pub struct DiscoveryResponse {
    #[prost(message, repeated, tag = "2")]
    pub resources: Vec<Any>,
    #[prost(string, tag = "4")]
    pub type_url: String,
}

/// `google.protobuf.Any`.
#[derive(Clone, PartialEq, Message)]
pub struct Any {
    #[prost(string, tag = "1")]
    pub type_url: String,
    #[prost(bytes = "vec", tag = "2")]
    pub value: Vec<u8>,
}

/// `RouteConfiguration`, with no routes.
#[derive(Clone, PartialEq, Message)]
pub struct RouteConfiguration {
    #[prost(string, tag = "1")]
    pub name: String,
}

/// `Node`.
#[derive(Clone, PartialEq, Message)]
pub struct Node {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(message, optional, tag = "3")]
    pub metadata: Option<StringStruct>,
    #[prost(string, tag = "6")]
    pub user_agent_name: String,
    #[prost(message, optional, tag = "8")]
    pub user_agent_build_version: Option<BuildVersion>,
}

/// `BuildVersion`.
#[derive(Clone, PartialEq, Message)]
pub struct BuildVersion {
    #[prost(message, optional, tag = "1")]
    pub version: Option<SemanticVersion>,
}

/// `SemanticVersion`.
#[derive(Clone, PartialEq, Message)]
pub struct SemanticVersion {
    #[prost(uint32, tag = "1")]
    pub major: u32,
    #[prost(uint32, tag = "2")]
    pub minor: u32,
    #[prost(uint32, tag = "3")]
    pub patch: u32,
}

/// A `google.protobuf.Struct` of strings.
#[derive(Clone, PartialEq, Message)]
pub struct StringStruct {
    #[prost(btree_map = "string, message", tag = "1")]
    pub fields: BTreeMap<String, StringValue>,
}

/// A `google.protobuf.Value` that is a string.
#[derive(Clone, PartialEq, Message)]
pub struct StringValue {
    #[prost(string, tag = "3")]
    pub value: String,
}
