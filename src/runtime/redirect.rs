//! Finds out whether a transparent proxy's rules catch this process's connections.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};

/// A transparent proxy's rules exempt 127.0.0.1 and one uid, but no other loopback address.
const NOT_EXEMPT: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 3);
const TIMEOUT: Duration = Duration::from_millis(200);

/// Connects to a listener of its own, and looks whether the connection arrives there.
pub fn is_redirected() -> bool {
    let connect_to_self = || -> io::Result<bool> {
        let listener = TcpListener::bind((NOT_EXEMPT, 0))?;
        let _connection = match TcpStream::connect_timeout(&listener.local_addr()?, TIMEOUT) {
            Err(error) => return Ok(error.kind() == ErrorKind::ConnectionRefused),
            Ok(connection) => connection,
        };
        let mut waiting = [PollFd::new(listener.as_fd(), PollFlags::POLLIN)];
        Ok(poll(&mut waiting, TIMEOUT.as_millis() as u16)? == 0)
    };
    connect_to_self()
        .inspect_err(|error| tracing::debug!("cannot test for redirection: {error}"))
        .unwrap_or(false)
}
