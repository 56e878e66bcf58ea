//! Tries a token on a stream of its own, which leaves Envoy's stream alone.

use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http::header::{CONTENT_TYPE, HeaderValue, TE};
use keeper_core::bootstrap::Bootstrap;
use keeper_core::grpc::StreamError;
use keeper_core::policy::LONGEST_HOLD;
use keeper_core::tls::Target;
use keeper_core::token::{Token, name_of};
use keeper_core::xds::TypeUrl;
use prost::Message;

use super::codec;
use super::proto::{BuildVersion, DeltaRequest, Node, SemanticVersion, StringStruct, StringValue};
use super::upstream::Dialer;

/// How long Consul may take to answer a stream that it does not hold.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

/// How an Envoy opens its stream. Consul's answer can depend on every part of it.
#[derive(Clone)]
pub struct InitialRequest {
    headers: HeaderMap,
    /// Envoy's `Node`, still encoded.
    node: Bytes,
    /// Whether to pass for a stream that resumes, which Consul never holds (Consul at 03658a0,
    /// `agent/xds/bootstrap_gate.go`).
    resumes: bool,
}

impl InitialRequest {
    /// Takes the initial request from a real Envoy's request, if the request has the `Node`.
    pub(super) fn from_request(headers: &HeaderMap, frame: &Bytes) -> Option<Self> {
        let DeltaRequest { node, .. } = codec::decode(frame)?;
        // The `Node` is copied, so that the rest of the request is not kept.
        let node = Some(Bytes::copy_from_slice(&node)).filter(|node| !node.is_empty())?;
        Some(Self { headers: headers.clone(), node, resumes: false })
    }

    /// Builds the best initial request that can be had without a running Envoy.
    /// `version` has the form `1.40.2`.
    pub fn of(Bootstrap { proxy, node_name, .. }: &Bootstrap, version: Option<&str>) -> Self {
        let scope = [
            ("namespace", &proxy.namespace),
            ("partition", &proxy.partition),
            ("node_name", node_name),
        ];
        let fields = (scope.into_iter())
            .filter_map(|(key, value)| Some((key.into(), StringValue { value: value.clone()? })))
            .collect();
        let version = version.and_then(|version| {
            let mut numbers = version.split(['.', '-']).map(|number| number.parse().ok());
            let major = numbers.next()??;
            let minor = numbers.next()??;
            let patch = numbers.next()??;
            Some(SemanticVersion { major, minor, patch })
        });
        let node = Node {
            id: proxy.id.clone(),
            metadata: Some(StringStruct { fields }),
            user_agent_name: version.as_ref().map_or("", |_| "envoy").into(),
            user_agent_build_version: version
                .map(|version| BuildVersion { version: Some(version) }),
        };
        let headers = [(CONTENT_TYPE, "application/grpc"), (TE, "trailers")];
        let headers = headers.map(|(name, value)| (name, HeaderValue::from_static(value)));
        Self {
            headers: headers.into_iter().collect(),
            node: node.encode_to_vec().into(),
            resumes: true,
        }
    }
}

/// Returns `Ok` if Consul gives the clusters of this Envoy's proxy to `token`.
pub async fn probe(
    dialer: &Dialer,
    targets: &[Target],
    InitialRequest { headers, node, resumes }: InitialRequest,
    token: Option<&Token>,
) -> Result<(), StreamError> {
    let mut connection = dialer.dial(targets).await?;
    let (mut responses, mut requests) = connection.open(headers, token)?;
    let initial_versions = resumes.then(|| ("envoy_keeper".into(), "unknown".into()));
    let request = DeltaRequest {
        node,
        type_url: TypeUrl::CLUSTER.into(),
        initial_versions: initial_versions.into_iter().collect(),
        ..Default::default()
    };
    // A refusal can close the stream before the request is out; the response has the reason.
    let _ = requests.send_data(codec::frame(&request), false);
    // Consul never answers for a proxy that it does not know (Consul 1.8.7,
    // `agent/proxycfg/manager.go`).
    let deadline = if resumes { ANSWER_TIMEOUT } else { LONGEST_HOLD };
    let answer = tokio::time::timeout(deadline, responses.next()).await.unwrap_or_else(|_| {
        let seconds = deadline.as_secs();
        let message = format!("no answer in {seconds}s; check that the proxy is registered");
        Err(StreamError::Transport(message))
    });
    match &answer {
        Ok(_) => {
            tracing::debug!("Consul at {} accepts token {}", connection.address, name_of(token));
        }
        Err(error) => tracing::debug!(
            "the probe of token {} at {} fails: {error}",
            name_of(token),
            connection.address
        ),
    }
    answer.map(drop).inspect_err(|error| dialer.move_on_after_error(error))
}
