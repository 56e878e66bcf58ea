//! Connections that never end by themselves, on which the application keeps sending.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};

use crate::secs;

/// One such connection.
pub struct Lasting(TcpStream);

impl Lasting {
    /// For a listener that proxies TCP, or one that passes a long answer of HTTP on.
    #[track_caller]
    pub fn plain(address: SocketAddr) -> Self {
        Self::open(address, b"GET /lasting HTTP/1.1\r\nhost: web\r\n\r\n")
    }

    /// The client has closed its own direction.
    #[track_caller]
    pub fn half_closed(address: SocketAddr) -> Self {
        let lasting = Self::plain(address);
        lasting.0.shutdown(Shutdown::Write).unwrap();
        lasting
    }

    #[track_caller]
    pub fn websocket(address: SocketAddr) -> Self {
        Self::open(address, b"GET /lasting HTTP/1.1\r\nhost: web\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n")
    }

    /// A streaming call of gRPC, over HTTP/2.
    #[track_caller]
    pub fn grpc(address: SocketAddr) -> Self {
        Self::open(address, &http2_request("/lasting", false))
    }

    #[track_caller]
    fn open(address: SocketAddr, request: &[u8]) -> Self {
        let mut lasting = Self(TcpStream::connect(address).unwrap());
        lasting.0.set_read_timeout(Some(secs(10))).unwrap();
        lasting.0.write_all(request).unwrap();
        assert!((0..4).all(|_| lasting.flows()), "the application sends on it");
        lasting
    }

    /// Whether more arrives than has so far.
    pub fn flows(&mut self) -> bool {
        let mut buffer = [0; 4096];
        self.0.set_nonblocking(true).unwrap();
        let end = std::iter::repeat_with(|| self.0.read(&mut buffer))
            .find(|read| !matches!(read, Ok(1..)));
        self.0.set_nonblocking(false).unwrap();
        matches!(end, Some(Err(error)) if error.kind() == ErrorKind::WouldBlock)
            && matches!(self.0.read(&mut buffer), Ok(1..))
    }
}

/// The start of an HTTP/2 connection, and one request as gRPC makes it.
pub fn http2_request(path: &str, is_whole: bool) -> Vec<u8> {
    const SETTINGS: u8 = 4;
    const HEADERS: u8 = 1;
    const END_HEADERS: u8 = 4;
    let frame = |kind, flags, stream, payload: &[u8]| {
        [&[0, 0, payload.len() as u8, kind, flags, 0, 0, 0, stream], payload].concat()
    };
    let literal = |(name, value): (&str, &str)| {
        [&[0, name.len() as u8], name.as_bytes(), &[value.len() as u8], value.as_bytes()].concat()
    };
    let headers = [
        (":method", "POST"),
        (":scheme", "http"),
        (":path", path),
        (":authority", "web"),
        ("content-type", "application/grpc"),
    ];
    let request =
        frame(HEADERS, END_HEADERS | u8::from(is_whole), 1, &headers.map(literal).concat());
    [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(), frame(SETTINGS, 0, 0, &[]), request].concat()
}
