//! Addresses and URLs as options give them.

use std::str::FromStr;

use http::uri::Authority;
use keeper_core::address::Address;

/// An address, and whether its scheme asks for TLS, forbids it or leaves it open.
#[derive(Debug, Clone, PartialEq)]
pub struct SchemeAddress {
    pub address: Address,
    pub tls: Option<bool>,
}

impl FromStr for SchemeAddress {
    /// The error does not quote the text, which may hold a password.
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORMS: &str = "is not an address; write host:port, http://host:port, https://host:port or unix:///path";
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("", text.trim()));
        let (tls, default_port) = match scheme.to_ascii_lowercase().as_str() {
            "unix" if !rest.is_empty() => {
                return Ok(Self { address: Address::Unix(rest.into()), tls: None });
            }
            "https" => (Some(true), Some(443)),
            "http" => (Some(false), Some(80)),
            "" => (None, None),
            _ => return Err(FORMS),
        };
        if rest.contains('@') {
            return Err("must not hold a password; set CONSUL_HTTP_AUTH instead");
        }
        // As in Go, `:8500` names every local address.
        let any = if rest.starts_with(':') { "0.0.0.0" } else { "" };
        let rest = format!("{any}{}", rest.trim_end_matches('/'));
        let authority = Authority::from_str(&rest).map_err(|_| FORMS)?;
        let port = if authority.host() == rest { default_port } else { authority.port_u16() };
        let host = authority.host().trim_matches(['[', ']']).to_owned();
        Ok(Self { address: Address::Tcp { host, port: port.ok_or(FORMS)? }, tls })
    }
}

/// The URL of an application's metrics.
#[derive(Clone)]
pub struct MetricsUrl {
    pub address: Address,
    pub is_https: bool,
    pub path: Vec<String>,
    pub query: Vec<(String, String)>,
}

impl MetricsUrl {
    pub fn parse(text: &str) -> Option<Self> {
        let uri: http::Uri = text.trim().parse().ok()?;
        let server = format!("{}://{}", uri.scheme()?, uri.authority()?);
        let SchemeAddress { address, tls } = server.parse().ok()?;
        let decode = |part: &str| {
            percent_encoding::percent_decode_str(part).decode_utf8_lossy().into_owned()
        };
        let pairs = uri.query().into_iter().flat_map(|query| query.split('&'));
        let pairs = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        Some(Self {
            address,
            is_https: tls?,
            path: uri.path().split('/').skip(1).map(decode).collect(),
            query: pairs.map(|(name, value)| (decode(name), decode(value))).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_consul_reads_them() {
        for (text, address, tls) in [
            ("consul:8502", "consul:8502", None),
            (" HTTPS://[::1]:8503/ ", "[::1]:8503", Some(true)),
            ("https://consul.example", "consul.example:443", Some(true)),
            ("http://10.0.0.1:8500", "10.0.0.1:8500", Some(false)),
            (":20400", "0.0.0.0:20400", None),
            ("unix:///run/consul.sock", "unix:///run/consul.sock", None),
        ] {
            let endpoint: SchemeAddress = text.parse().unwrap();
            assert_eq!((endpoint.address.to_string().as_str(), endpoint.tls), (address, tls));
        }
        for text in ["", "consul", "ftp://a:1", "unix://", "http://a:99999", "a:1/b", "u:p@a:1"] {
            assert!(text.parse::<SchemeAddress>().is_err(), "{text}");
        }
    }

    #[test]
    fn an_international_name_works_only_in_punycode() {
        assert!("bücher.example:8500".parse::<SchemeAddress>().is_err());
        let given: SchemeAddress = "xn--bcher-kva.example:8500".parse().unwrap();
        let url = reqwest::Url::parse(&format!("http://{}", given.address)).unwrap();
        assert_eq!(url.host_str(), Some("xn--bcher-kva.example"));
    }
}
