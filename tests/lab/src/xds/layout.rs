//! The addresses of one proxy.

use std::net::SocketAddr;

/// Where a proxy listens, and where its application does.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Layout {
    pub inbound: SocketAddr,
    /// Inbound too, but proxied as plain TCP.
    pub tcp: SocketAddr,
    pub outbound: Option<SocketAddr>,
    pub app: SocketAddr,
}
