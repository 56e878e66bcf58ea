//! The sockets of a process and of its network namespace, as `/proc` shows them.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

const TCP_ESTABLISHED: &str = "01";
const TCP_CLOSE_WAIT: &str = "08";
const TCP_LISTEN: &str = "0A";
const UNIX_STREAM: &str = "0001";
const UNIX_CONNECTED: &str = "03";
const UNIX_LISTENS: &str = "00010000";

pub type Inodes = HashSet<u64>;

/// One TCP socket, whose inode is 0 until a process has accepted it.
pub struct TcpRow {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub listens: bool,
    /// Whether neither end has begun to close the connection.
    pub is_established: bool,
    /// Whether the other end has finished sending, and this one has not.
    pub is_half_closed: bool,
    pub inode: u64,
}

/// One unix socket. Of a connection's two ends, only the accepting one has a path.
pub struct UnixRow {
    pub path: String,
    pub listens: bool,
    pub is_connected: bool,
    pub inode: u64,
}

/// The sockets that `pid` holds. The kernel refuses to show them if the program has a file
/// capability.
pub fn owned(pid: u32) -> io::Result<Inodes> {
    Ok(descriptors(pid)?.into_keys().collect())
}

/// One descriptor for each socket that `pid` holds, by the socket's inode.
pub fn descriptors(pid: u32) -> io::Result<HashMap<u64, u32>> {
    let mut found = HashMap::new();
    for entry in fs::read_dir(format!("/proc/{pid}/fd"))? {
        let Ok(descriptor) = entry?.file_name().to_string_lossy().parse() else { continue };
        found.extend(inode(pid, descriptor)?.map(|inode| (inode, descriptor)));
    }
    Ok(found)
}

/// The socket behind a descriptor of `pid`, unless the descriptor is closed or is no socket.
pub fn inode(pid: u32, descriptor: u32) -> io::Result<Option<u64>> {
    let target = match fs::read_link(format!("/proc/{pid}/fd/{descriptor}")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        target => target?,
    };
    let inode = target.to_str().and_then(|text| text.strip_prefix("socket:[")?.strip_suffix(']'));
    Ok(inode.and_then(|inode| inode.parse().ok()))
}

/// The tables of IPv4 and IPv6. Each table has its listeners first, and is read only as far as
/// needed.
pub fn tcp_tables(pid: u32) -> io::Result<Vec<impl Iterator<Item = io::Result<TcpRow>> + use<>>> {
    let mut tables = vec![table(pid, "tcp", TcpRow::parse)?];
    match table(pid, "tcp6", TcpRow::parse) {
        // The second table is absent where IPv6 is off. Any other failure must not pass for "no
        // connection".
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        table => tables.push(table?),
    }
    Ok(tables)
}

pub fn unix_table(pid: u32) -> io::Result<Vec<UnixRow>> {
    table(pid, "unix", UnixRow::parse)?.collect()
}

fn table<T>(
    pid: u32,
    name: &str,
    parse: fn(&str) -> Option<T>,
) -> io::Result<impl Iterator<Item = io::Result<T>> + use<T>> {
    Ok(rows(BufReader::new(File::open(format!("/proc/{pid}/net/{name}"))?), parse))
}

pub fn rows<T>(
    table: impl BufRead,
    parse: fn(&str) -> Option<T>,
) -> impl Iterator<Item = io::Result<T>> {
    table.split(b'\n').filter_map(move |line| match line {
        // On a busy namespace most sockets are in TIME_WAIT, and no process owns those.
        Ok(line) if is_time_wait(&line) => None,
        Ok(line) => parse(&String::from_utf8_lossy(&line)).map(Ok),
        Err(error) => Some(Err(error)),
    })
}

/// Whether a row is in TIME_WAIT. Only the state's column is read, since parsing every row is slow.
fn is_time_wait(line: &[u8]) -> bool {
    // After the row's number come two addresses, which are longer in `tcp6`.
    let Some(colon) = line.iter().position(|byte| *byte == b':') else { return false };
    [13, 37]
        .iter()
        .any(|width| line.get(colon + 2 * width + 3..colon + 2 * width + 7) == Some(b" 06 "))
}

/// The addresses that a listener can be bound to, to accept a connection to `local`.
pub fn bindings(local: SocketAddr) -> impl Iterator<Item = SocketAddr> {
    let ips = [local.ip(), Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    ips.into_iter().map(move |ip| SocketAddr::new(ip, local.port()))
}

impl UnixRow {
    pub fn parse(line: &str) -> Option<Self> {
        // The path comes last, and can hold spaces.
        let mut rest = line;
        let [_, _, _, flags, kind, state, inode] = [(); 7].map(|()| {
            let text = rest.trim_start();
            let (field, after) = text.split_once(' ').unwrap_or((text, ""));
            rest = after;
            field
        });
        let listens = kind == UNIX_STREAM && flags == UNIX_LISTENS;
        let is_connected = kind == UNIX_STREAM && state == UNIX_CONNECTED && !listens;
        Some(Self { path: rest.to_owned(), listens, is_connected, inode: inode.parse().ok()? })
    }
}

impl TcpRow {
    pub fn parse(line: &str) -> Option<Self> {
        let mut fields = line.split_ascii_whitespace();
        let local = parse_address(fields.nth(1)?)?;
        let remote = parse_address(fields.next()?)?;
        let state = fields.next()?;
        Some(Self {
            local,
            remote,
            listens: state == TCP_LISTEN,
            is_established: state == TCP_ESTABLISHED,
            is_half_closed: state == TCP_CLOSE_WAIT,
            inode: fields.nth(5)?.parse().ok()?,
        })
    }
}

pub fn is_unreadable(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::PermissionDenied
}

fn parse_address(text: &str) -> Option<SocketAddr> {
    let (ip, port) = text.split_once(':')?;
    Some(SocketAddr::new(parse_ip(ip)?, u16::from_str_radix(port, 16).ok()?))
}

/// The kernel prints an address as 32-bit words in the machine's own byte order.
fn parse_ip(hex: &str) -> Option<IpAddr> {
    let mut bytes = Vec::with_capacity(16);
    for word in hex.as_bytes().chunks(8) {
        bytes.extend(u32::from_str_radix(str::from_utf8(word).ok()?, 16).ok()?.to_ne_bytes());
    }
    match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(v4) => Some(v4.into()),
        Err(_) => Some(Ipv6Addr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical()),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_failed_read_is_not_the_end_of_a_table() {
        let row =
            "0: 0100007F:1F90 00000000:0000 0A 00000000:00000000 00:00000000 00000000 0 0 77 1\n";
        // Reading a folder fails.
        let table = BufReader::new(row.as_bytes().chain(File::open("/").unwrap()));
        let mut rows = rows(table, TcpRow::parse);
        assert_eq!(rows.next().unwrap().unwrap().inode, 77);
        assert!(rows.next().unwrap().is_err());
    }
}
