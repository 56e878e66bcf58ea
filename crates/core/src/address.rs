//! Where something listens.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// A host and a port, or a unix socket.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Address {
    Tcp { host: String, port: u16 },
    Unix(PathBuf),
}

impl Address {
    /// Whether the host is a name that has to be looked up.
    pub fn is_name(&self) -> bool {
        matches!(self, Self::Tcp { host, .. } if host.parse::<IpAddr>().is_err())
    }

    /// Where to connect to reach a listener that was bound to this address.
    pub fn reachable(&self) -> Self {
        let Self::Tcp { host, port } = self else { return self.clone() };
        let host = match host.parse() {
            Ok(IpAddr::V4(Ipv4Addr::UNSPECIFIED)) => Ipv4Addr::LOCALHOST.to_string(),
            Ok(IpAddr::V6(Ipv6Addr::UNSPECIFIED)) => Ipv6Addr::LOCALHOST.to_string(),
            _ => host.clone(),
        };
        Self::Tcp { host, port: *port }
    }

    /// Whether this is a port of `host`.
    pub fn is_on(&self, host: &str) -> bool {
        matches!(self, Self::Tcp { host: own, .. } if own == host)
    }

    /// The IP address and the port. A name or a unix socket has none.
    pub fn socket_addr(&self) -> Option<SocketAddr> {
        let Self::Tcp { host, port } = self else { return None };
        let without_zone = host.split('%').next()?;
        Some(SocketAddr::new(without_zone.parse::<IpAddr>().ok()?.to_canonical(), *port))
    }

    /// The name that the server's certificate should carry.
    pub fn host(&self) -> &str {
        match self {
            Self::Tcp { host, .. } => host,
            Self::Unix(_) => "localhost",
        }
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        let host = match address {
            // A link-local address can be reached only with its zone.
            SocketAddr::V6(v6) if v6.scope_id() != 0 => format!("{}%{}", v6.ip(), v6.scope_id()),
            _ => address.ip().to_string(),
        };
        Self::Tcp { host, port: address.port() }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
            Self::Unix(path) => write!(f, "unix://{}", path.display()),
        }
    }
}
