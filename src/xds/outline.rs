//! Turns an xDS resource into as much of its JSON form as [`Dependencies`] needs.
//!
//! The tables name the fields that can lead outside. In all others only type URLs are looked for,
//! which stand in the bytes as plain text.

use keeper_core::dependencies::{Dependencies, NEW_FIELD};
use keeper_core::json::{self, MAX_DEPTH};
use keeper_core::text::one_line;
use memchr::memmem;
use prost::encoding::{WireType, decode_key, decode_varint};
use serde_json::{Map, Value, json};

use super::outline::Kind::{Any, Message, Number, Present, Text};

/// Envoy numbers a message's fields in order, and so ignores one with a number this high.
const IGNORED_FROM: u32 = 1000;

/// A protobuf message of Envoy's API.
struct Table {
    name: &'static str,
    /// The message's highest field number when the table was written. A later field could do anything.
    last: u32,
    fields: &'static [(u32, &'static str, Kind)],
}

/// How a field is read.
enum Kind {
    Text,
    Number,
    /// Only the presence of the field matters.
    Present,
    Any,
    Message(&'static Table),
}

macro_rules! tables {
    ($($table:ident = $name:literal, $last:literal: [$($field:expr),*];)*) => {
        $(static $table: Table = Table { name: $name, last: $last, fields: &[$($field),*] };)*
    };
}

tables! {
    RESOURCE = "Resource", 9: [(2, "resource", Any)];
    CLUSTER = "Cluster", 62: [
        (1, "name", Text), (2, "type", Number), (3, "eds_cluster_config", Message(&EDS)),
        (8, "health_checks", Present), (24, "transport_socket", Message(&SOCKET)),
        (33, "load_assignment", Message(&INLINE_ENDPOINTS)), (36, "protocols", Message(&WRAPPER)),
        (38, "cluster_type", Message(&WRAPPER)), (40, "filters", Message(&CLUSTER_FILTER)),
        (42, "lrs_server", Present), (43, "transport_socket_matches", Message(&SOCKET_MATCH))
    ];
    WRAPPER = "extension", 2: [(2, "typed_config", Any)];
    CLUSTER_FILTER = "cluster filter", 3: [(2, "typed_config", Any), (3, "config_discovery", Present)];
    PROTOCOL_OPTIONS = "HttpProtocolOptions", 11: [(6, "http_filters", Message(&HTTP_FILTER))];
    EDS = "EdsClusterConfig", 2: [(1, "eds_config", Message(&CONFIG_SOURCE))];
    CONFIG_SOURCE = "ConfigSource", 8: [(3, "ads", Present)];

    ENDPOINTS = "ClusterLoadAssignment", 5: [(2, "endpoints", Message(&LOCALITY))];
    LOCALITY = "LocalityLbEndpoints", 9: [(8, "leds_cluster_locality_config", Present)];
    INLINE_ENDPOINTS = "ClusterLoadAssignment", 5: [(2, "endpoints", Message(&INLINE_LOCALITY))];
    INLINE_LOCALITY = "LocalityLbEndpoints", 9: [(2, "lb_endpoints", Message(&LB_ENDPOINT))];
    LB_ENDPOINT = "LbEndpoint", 5: [(1, "endpoint", Message(&ENDPOINT))];
    ENDPOINT = "Endpoint", 5: [(1, "address", Message(&ADDRESS)), (3, "hostname", Text)];
    ADDRESS = "Address", 3: [(1, "socket_address", Message(&SOCKET_ADDRESS))];
    SOCKET_ADDRESS = "SocketAddress", 7: [(2, "address", Text)];

    LISTENER = "Listener", 39: [
        (3, "filter_chains", Message(&CHAIN)), (9, "listener_filters", Message(&LISTENER_FILTER)),
        (19, "api_listener", Present), (25, "default_filter_chain", Message(&CHAIN)),
        (36, "fcds_config", Present)
    ];
    LISTENER_FILTER = "ListenerFilter", 5: [(3, "typed_config", Any), (5, "config_discovery", Present)];
    CHAIN = "FilterChain", 9: [(3, "filters", Message(&FILTER)), (6, "transport_socket", Message(&SOCKET))];
    FILTER = "Filter", 5: [(4, "typed_config", Any), (5, "config_discovery", Present)];
    TCP_PROXY = "TcpProxy", 24: [(14, "on_demand", Present)];
    HTTP_MANAGER = "HttpConnectionManager", 62: [
        (3, "rds", Message(&RDS)), (4, "route_config", Message(&ROUTES)),
        (5, "http_filters", Message(&HTTP_FILTER)), (23, "upgrade_configs", Message(&UPGRADE)),
        (31, "scoped_routes", Present), (38, "local_reply_config", Message(&LOCAL_REPLY))
    ];
    UPGRADE = "UpgradeConfig", 3: [(2, "filters", Message(&HTTP_FILTER))];
    HTTP_FILTER = "HttpFilter", 7: [(4, "typed_config", Any), (5, "config_discovery", Present)];
    RDS = "Rds", 2: [(1, "config_source", Message(&CONFIG_SOURCE))];
    ROUTES = "RouteConfiguration", 19: [(2, "virtual_hosts", Message(&HOST)), (9, "vhds", Present)];
    HOST = "VirtualHost", 25: [(3, "routes", Message(&ROUTE))];
    ROUTE = "Route", 19: [(7, "direct_response", Message(&RESPONSE))];
    RESPONSE = "DirectResponseAction", 3: [(2, "body", Message(&DATA)), (3, "format", Message(&FORMAT))];
    LOCAL_REPLY = "LocalReplyConfig", 2: [(1, "mappers", Message(&MAPPER)), (2, "format", Message(&FORMAT))];
    MAPPER = "ResponseMapper", 5: [(3, "body", Message(&DATA)), (4, "format", Message(&FORMAT))];
    FORMAT = "SubstitutionFormatString", 7: [(5, "text_format_source", Message(&DATA))];

    SOCKET_MATCH = "TransportSocketMatch", 3: [(3, "transport_socket", Message(&SOCKET))];
    SOCKET = "TransportSocket", 3: [(3, "typed_config", Any)];
    UPSTREAM_TLS = "UpstreamTlsContext", 7: [(1, "common_tls_context", Message(&TLS))];
    DOWNSTREAM_TLS = "DownstreamTlsContext", 11: [
        (1, "common_tls_context", Message(&TLS)), (4, "session_ticket_keys", Message(&KEYS)),
        (5, "session_ticket_keys_secret", Message(&SDS))
    ];
    TLS = "CommonTlsContext", 16: [
        (2, "tls_certificates", Message(&CERTIFICATE)), (3, "validation_context", Message(&CHECKS)),
        (6, "certificate_secrets", Message(&SDS)), (7, "validation_secret", Message(&SDS)),
        (8, "combined_validation_context", Message(&COMBINED_CHECKS))
    ];
    COMBINED_CHECKS = "CombinedCertificateValidationContext", 2: [
        (1, "default_validation_context", Message(&CHECKS)), (2, "validation_secret", Message(&SDS))
    ];
    SDS = "SdsSecretConfig", 2: [(2, "sds_config", Message(&CONFIG_SOURCE))];
    SECRET = "Secret", 5: [
        (2, "tls_certificate", Message(&CERTIFICATE)), (3, "session_ticket_keys", Message(&KEYS)),
        (4, "validation_context", Message(&CHECKS))
    ];
    CERTIFICATE = "TlsCertificate", 9: [
        (1, "certificate_chain", Message(&DATA)), (2, "private_key", Message(&DATA)),
        (3, "password", Message(&DATA)), (4, "ocsp_staple", Message(&DATA)), (8, "pkcs12", Message(&DATA))
    ];
    CHECKS = "CertificateValidationContext", 18: [(1, "trusted_ca", Message(&DATA)), (7, "crl", Message(&DATA))];
    KEYS = "TlsSessionTicketKeys", 1: [(1, "keys", Message(&DATA))];
    DATA = "DataSource", 5: [(1, "filename", Text)];
}

/// What a delta `Resource` that Envoy has accepted depends on.
pub fn dependencies(resource: &[u8]) -> Dependencies {
    let mut found = Dependencies::default();
    let mut outline = message(resource, &RESOURCE, 0);
    json::settle(&mut outline, |_| true);
    found.add(&outline);
    found
}

fn message(bytes: &[u8], table: &Table, depth: usize) -> Value {
    if depth > MAX_DEPTH {
        return too_deep();
    }
    let mut object = Map::new();
    let mut push = |key: &str, value: Value| match object.get_mut(key) {
        None => drop(object.insert(key.to_owned(), value)),
        Some(Value::Array(values)) => values.push(value),
        Some(first) => *first = json!([first.take(), value]),
    };
    for Field { number, bytes, integer } in fields(bytes) {
        match table.fields.iter().find(|(known, ..)| *known == number) {
            Some((_, key, Text)) => push(key, text(bytes).into()),
            Some((_, key, Number)) => push(key, integer.into()),
            Some((_, key, Present)) => push(key, true.into()),
            Some((_, key, Any)) => push(key, any(bytes, depth + 1)),
            Some((_, key, Message(inner))) => push(key, message(bytes, inner, depth + 1)),
            None if number >= IGNORED_FROM => {}
            None if number > table.last => {
                push(NEW_FIELD, format!("field {number} of a {}", table.name).into());
            }
            None => type_urls(bytes).for_each(|url| push("others", json!({"@type": url}))),
        }
    }
    object.into()
}

/// A `google.protobuf.Any`: a type URL, and a message of that type.
fn any(bytes: &[u8], depth: usize) -> Value {
    let url = text(part(bytes, 1));
    let value = part(bytes, 2);
    let config = match url.rsplit('/').next().unwrap_or_default() {
        "envoy.config.cluster.v3.Cluster" => return message(value, &CLUSTER, depth),
        "envoy.config.endpoint.v3.ClusterLoadAssignment" => {
            return message(value, &ENDPOINTS, depth);
        }
        "envoy.config.listener.v3.Listener" => return message(value, &LISTENER, depth),
        "envoy.config.route.v3.RouteConfiguration" => return message(value, &ROUTES, depth),
        "envoy.extensions.transport_sockets.tls.v3.Secret" => {
            return message(value, &SECRET, depth);
        }
        extension => match extension.rsplit('.').next().unwrap_or_default() {
            "DownstreamTlsContext" => message(value, &DOWNSTREAM_TLS, depth),
            "HttpConnectionManager" => message(value, &HTTP_MANAGER, depth),
            "HttpProtocolOptions" => message(value, &PROTOCOL_OPTIONS, depth),
            "TcpProxy" => message(value, &TCP_PROXY, depth),
            "TypedStruct" => {
                json!([{"@type": text(part(value, 1))}, object(part(value, 2), depth)])
            }
            "UpstreamTlsContext" => message(value, &UPSTREAM_TLS, depth),
            _ => type_urls(value).map(|url| json!({"@type": url})).collect(),
        },
    };
    json!({"@type": url, "config": config})
}

/// A `google.protobuf.Struct`, which is JSON in protobuf's encoding.
fn object(bytes: &[u8], depth: usize) -> Value {
    fields(bytes)
        .map(|entry| (text(part(entry.bytes, 1)), member(part(entry.bytes, 2), depth + 1)))
        .collect()
}

/// A `google.protobuf.Value`. Numbers and booleans all become `true`.
fn member(bytes: &[u8], depth: usize) -> Value {
    match fields(bytes).next() {
        _ if depth > MAX_DEPTH => too_deep(),
        None | Some(Field { number: 1, .. }) => Value::Null,
        Some(Field { number: 3, bytes, .. }) => text(bytes).into(),
        Some(Field { number: 5, bytes, .. }) => object(bytes, depth),
        Some(Field { number: 6, bytes, .. }) => {
            fields(bytes).map(|item| member(item.bytes, depth + 1)).collect()
        }
        Some(_) => true.into(),
    }
}

/// What lies deeper is not read, and so could be anything.
fn too_deep() -> Value {
    json!({NEW_FIELD: "a message that nests more than 100 deep"})
}

/// The type URLs in any message. The byte before each URL is its length.
fn type_urls(bytes: &[u8]) -> impl Iterator<Item = String> {
    memmem::find_iter(bytes, b"type.googleapis.com/").map(|start| {
        let length = bytes[..start].last().map_or(bytes.len(), |length| usize::from(*length));
        one_line(&text(&bytes[start..bytes.len().min(start + length)]))
    })
}

/// One field of a message, with `bytes` or an `integer`. A field of fixed width has neither.
pub struct Field<'a> {
    pub number: u32,
    pub bytes: &'a [u8],
    integer: u64,
}

pub fn fields(mut rest: &[u8]) -> impl Iterator<Item = Field<'_>> {
    std::iter::from_fn(move || {
        let (number, wire_type) = decode_key(rest.first().and(Some(&mut rest))?).ok()?;
        let mut field = Field { number, bytes: &[], integer: 0 };
        match wire_type {
            WireType::Varint => field.integer = decode_varint(&mut rest).ok()?,
            WireType::LengthDelimited => {
                let length = usize::try_from(decode_varint(&mut rest).ok()?).ok()?;
                field.bytes = rest.split_off(..length)?;
            }
            WireType::SixtyFourBit => rest = rest.get(8..)?,
            WireType::ThirtyTwoBit => rest = rest.get(4..)?,
            WireType::StartGroup | WireType::EndGroup => {}
        }
        Some(field)
    })
}

/// The bytes of the field with this number.
pub fn part(bytes: &[u8], number: u32) -> &[u8] {
    fields(bytes).filter(|field| field.number == number).last().map_or(&[], |field| field.bytes)
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `inner` as the field at the end of `path`.
    fn nested(path: &[u32], inner: impl AsRef<[u8]>) -> Vec<u8> {
        path.iter().rev().fold(inner.as_ref().to_vec(), |inner, number| {
            let mut outer = Vec::new();
            prost::encoding::bytes::encode(*number, &inner, &mut outer);
            outer
        })
    }

    fn packed(name: &str, value: Vec<u8>) -> Vec<u8> {
        [nested(&[1], format!("type.googleapis.com/{name}")), nested(&[2], value)].concat()
    }

    fn unknown_in(resource: &str, value: Vec<u8>) -> Vec<String> {
        dependencies(&nested(&[2], packed(resource, value))).unknown.into_iter().collect()
    }

    #[test]
    fn what_nests_past_the_limit_is_unknown() {
        let lists = |depth| {
            let settings = nested(&[&[2, 1, 2], &[6, 1].repeat(depth)[..]].concat(), "");
            unknown_in(
                "xds.type.v3.TypedStruct",
                [nested(&[1], "xds.type.v3.TypedStruct"), settings].concat(),
            )
        };
        assert_eq!(lists(90), [""; 0]);
        assert_eq!(lists(2000), ["a message that nests more than 100 deep"]);
    }

    #[test]
    fn the_file_of_a_direct_response_is_noted() {
        let routes = nested(&[2, 3, 7, 2, 1], "/body.txt");
        let resource = nested(&[2], packed("envoy.config.route.v3.RouteConfiguration", routes));
        assert_eq!(dependencies(&resource).files, ["/body.txt".into()].into());
    }

    #[test]
    fn a_new_field_a_new_resource_and_an_extension_at_any_depth_are_unknown() {
        let routes = "envoy.config.route.v3.RouteConfiguration";
        assert_eq!(unknown_in(routes, nested(&[20], "")), ["field 20 of a RouteConfiguration"]);
        assert_eq!(unknown_in("a.Runtime", Vec::new()), ["the extension a.Runtime"]);
        // Field 6 begins with the byte `2`, which could pass for a part of the name.
        let deep = |name| {
            let url = nested(&[1], format!("type.googleapis.com/{name}"));
            nested(&[2, 3], [nested(&[13, 2], url), nested(&[6], "")].concat())
        };
        assert_eq!(unknown_in(routes, deep("a.New")), ["the extension a.New"]);
        assert!(unknown_in(routes, deep("envoy.extensions.filters.http.rbac.v3.RBAC")).is_empty());
    }
}
