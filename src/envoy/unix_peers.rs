//! Which unix sockets are connected to each other. `/proc` does not show that, but sock_diag does.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};

use nix::libc::{AF_UNIX, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE};
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const ESTABLISHED: u32 = 1 << 1;
const SHOW_PEER: u32 = 4;
const PEER_ATTRIBUTE: u16 = 2;
/// The sizes of `nlmsghdr`, `unix_diag_req` and `unix_diag_msg`.
const HEADER: usize = 16;
const REQUEST: usize = 24;
const MESSAGE: usize = 16;

/// The inode of each connected socket in this network namespace, and that of its peer.
pub fn read() -> io::Result<HashMap<u64, u64>> {
    let kind = SockType::Datagram;
    let protocol = SockProtocol::NetlinkSockDiag;
    let mut kernel =
        File::from(socket(AddressFamily::Netlink, kind, SockFlag::SOCK_CLOEXEC, protocol)?);
    let request: [&[u8]; 9] = [
        &((HEADER + REQUEST) as u32).to_ne_bytes(),
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &((NLM_F_REQUEST | NLM_F_DUMP) as u16).to_ne_bytes(),
        &[0; 8],
        &[AF_UNIX as u8, 0, 0, 0],
        &ESTABLISHED.to_ne_bytes(),
        &[0; 4],
        &SHOW_PEER.to_ne_bytes(),
        &[0; 8],
    ];
    kernel.write_all(&request.concat())?;
    let mut peers = HashMap::new();
    let mut buffer = vec![0; 32 * 1024];
    loop {
        let length = kernel.read(&mut buffer)?;
        let mut rest = &buffer[..length];
        while let Some(length) = word(rest, 0) {
            let message = rest.split_off(..(length as usize).next_multiple_of(4).max(HEADER));
            match message.and_then(|message| Some((half(message, 4)?, &message[HEADER..]))) {
                Some((SOCK_DIAG_BY_FAMILY, body)) => peers.extend(pair(body)),
                Some((kind, _)) if i32::from(kind) == NLMSG_DONE => return Ok(peers),
                _ => return Err(io::ErrorKind::Unsupported.into()),
            }
        }
    }
}

/// The peer is the only attribute that was asked for, and so comes first.
fn pair(body: &[u8]) -> Option<(u64, u64)> {
    (half(body, MESSAGE + 2)? == PEER_ATTRIBUTE).then_some(())?;
    Some((word(body, 4)?.into(), word(body, MESSAGE + 4)?.into()))
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn half(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}
