//! Tries a token on a stream of its own, which leaves Envoy's stream alone.

use std::time::Duration;

use http::header::{CONTENT_TYPE, HeaderValue, TE};
use prost::Message;

use super::codec;
use super::proto::{DeltaRequest, Node, StringStruct, StringValue};
use super::upstream::Dialer;
use crate::model::bootstrap::Bootstrap;
use crate::model::grpc::StreamError;
use crate::model::tls::Target;
use crate::model::token::Token;
use crate::model::xds::TypeUrl;

/// Consul never answers for a proxy that it does not know.
const DEADLINE: Duration = Duration::from_secs(5);

/// `Ok` if Consul gives the clusters of this bootstrap's proxy to `token`.
pub async fn probe(
    dialer: &Dialer,
    targets: &[Target],
    bootstrap: &Bootstrap,
    token: Option<&Token>,
) -> Result<(), StreamError> {
    let mut connection = dialer.dial(targets).await?;
    let headers = [(CONTENT_TYPE, "application/grpc"), (TE, "trailers")];
    let headers = headers.map(|(name, value)| (name, HeaderValue::from_static(value)));
    let (mut responses, mut requests) = connection.open(headers.into_iter().collect(), token)?;
    // A refusal can close the stream before the request is out; the response has the reason.
    let _ = requests.send_data(codec::frame(&first_request(bootstrap)), false);
    let silence =
        || StreamError::Transport("no answer in 5s; check that the proxy is registered".into());
    let answer =
        tokio::time::timeout(DEADLINE, responses.next()).await.unwrap_or_else(|_| Err(silence()));
    answer.inspect_err(|error| dialer.rotate_on_error(error))?;
    // The connection lives on, so Consul has to be told that this stream is over.
    requests.send_reset(h2::Reason::CANCEL);
    dialer.keep(targets, connection);
    Ok(())
}

/// Asks for the clusters, as an Envoy's first request does.
fn first_request(Bootstrap { proxy, node_name, .. }: &Bootstrap) -> DeltaRequest {
    let scope = [
        ("namespace", &proxy.namespace),
        ("partition", &proxy.partition),
        ("node_name", node_name),
    ];
    let fields = (scope.into_iter())
        .filter_map(|(key, value)| Some((key.to_owned(), StringValue { value: value.clone()? })))
        .collect();
    let node = Node { id: proxy.id.clone(), metadata: Some(StringStruct { fields }) };
    let (node, type_url) = (node.encode_to_vec().into(), TypeUrl::CLUSTER.into());
    DeltaRequest { node, type_url, ..Default::default() }
}
