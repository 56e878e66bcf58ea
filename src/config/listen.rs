//! Where the keeper serves its health, and so where its commands find it.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs};

use crate::config::nomad;
use crate::model::address::{Address, Endpoint};

pub struct Listen {
    pub address: SocketAddr,
    /// Nobody asked for this address, so nobody is counting on it.
    pub optional: bool,
}

impl Default for Listen {
    fn default() -> Self {
        match nomad::keeper_port() {
            Some(port) => Self { address: (Ipv4Addr::UNSPECIFIED, port).into(), optional: false },
            None => Self { address: (Ipv4Addr::LOCALHOST, 20400).into(), optional: true },
        }
    }
}

impl Listen {
    pub fn new(flag: &str, given: Option<&str>) -> Result<Self, String> {
        let Some(given) = given else { return Ok(Self::default()) };
        let found = match given.parse() {
            Ok(Endpoint { address: Address::Tcp { host, port }, tls: None | Some(false) }) => {
                (host, port).to_socket_addrs().ok().and_then(|found| found.min())
            }
            _ => None,
        };
        let address = found
            .ok_or_else(|| format!("{flag} is not an address; write it like 127.0.0.1:20400"))?;
        Ok(Self { address, optional: false })
    }

    pub fn bind(&self) -> Result<TcpListener, String> {
        TcpListener::bind(self.address).map_err(|error| {
            format!(
                "cannot listen on {}: {error}; choose another address with --listen",
                self.address
            )
        })
    }
}
