//! Proves a token on a stream of its own, which leaves Envoy's stream alone.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderValue, TE};
use prost::Message;

use super::StreamError;
use super::codec::Request;
use super::upstream::{Dialer, Target};
use crate::consul::ProxyId;
use crate::model::token::Token;

/// Consul never answers for a proxy that it does not know.
const DEADLINE: Duration = Duration::from_secs(5);

/// `Ok` if Consul answers `request` on `token`.
pub async fn prove(
    dialer: &Dialer,
    targets: &[Target],
    token: Option<&Token>,
    request: Bytes,
) -> Result<(), StreamError> {
    let mut connection = dialer.dial(targets).await?;
    let headers = [(CONTENT_TYPE, "application/grpc"), (TE, "trailers")];
    let headers = headers.map(|(name, value)| (name, HeaderValue::from_static(value)));
    let (mut responses, mut requests) = connection.open(headers.into_iter().collect(), token)?;
    // A refusal can close the stream before the request is out; the response has the reason.
    let _ = requests.send_data(request, false);
    match tokio::time::timeout(DEADLINE, responses.next()).await {
        Ok(answer) => answer.map(drop),
        Err(_) => Err(StreamError::broken("no answer in 5s; check that the proxy is registered")),
    }
}

/// Asks for the clusters of `proxy`, as an Envoy's first request does.
pub fn first_request(proxy: &ProxyId) -> Bytes {
    let scope = [("namespace", &proxy.namespace), ("partition", &proxy.partition)];
    let fields = scope
        .into_iter()
        .filter_map(|(key, value)| Some((key.to_owned(), Text { value: value.clone()? })))
        .collect();
    let node = Node { id: proxy.id.clone(), metadata: Some(Metadata { fields }) };
    let type_url = "type.googleapis.com/envoy.config.cluster.v3.Cluster".into();
    Request { node: node.encode_to_vec(), type_url, ..Request::default() }.frame()
}

#[derive(Clone, PartialEq, Message)]
struct Node {
    #[prost(string, tag = "1")]
    id: String,
    #[prost(message, optional, tag = "3")]
    metadata: Option<Metadata>,
}

/// A `google.protobuf.Struct` of strings.
#[derive(Clone, PartialEq, Message)]
struct Metadata {
    #[prost(btree_map = "string, message", tag = "1")]
    fields: BTreeMap<String, Text>,
}

#[derive(Clone, PartialEq, Message)]
struct Text {
    #[prost(string, tag = "3")]
    value: String,
}
