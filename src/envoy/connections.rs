//! Counts an Envoy's client connections through `/proc`. Its own gauge lags, and a replaced
//! Envoy has no admin port to ask.
//!
//! The kernel's tables list the whole network namespace, and are slow to read on a busy one. So
//! they are read only as far as needed, and what they said of a socket is remembered.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::model::address::Address;
use crate::model::saved::NotedListeners;

const TCP_LISTEN: &str = "0A";
const UNIX_STREAM: &str = "0001";
const UNIX_CONNECTED: &str = "03";

type Inodes = HashSet<u64>;

/// What is known of one Envoy's sockets.
pub struct Connections {
    pid: u32,
    admin: Address,
    noted: NotedListeners,
    /// Its sockets at the last reading of the tables.
    seen: Inodes,
    /// Those that it accepted, which leaves out the xDS stream and pooled upstream connections.
    accepted: Inodes,
}

struct TcpRow {
    local: SocketAddr,
    listens: bool,
    inode: u64,
}

impl Connections {
    pub fn new(pid: u32, admin: Address, noted: NotedListeners) -> Self {
        Self { pid, admin, noted, seen: Inodes::new(), accepted: Inodes::new() }
    }

    pub fn note_listeners(&mut self) -> io::Result<NotedListeners> {
        let owned = self.owned()?;
        let mut inodes = BTreeSet::new();
        for table in self.tcp_tables()? {
            // Listeners come first.
            for row in table.take_while(|row| row.listens) {
                if owned.contains(&row.inode) && !self.is_admin(row.local) {
                    self.noted.addresses.insert(row.local);
                    inodes.insert(row.inode);
                }
            }
        }
        // With none left, those that it had are what shows that it has stopped.
        if !inodes.is_empty() {
            self.noted.inodes = inodes;
        }
        Ok(self.noted.clone())
    }

    /// Whether it has closed every listener that was noted.
    pub fn has_stopped_listening(&mut self) -> io::Result<bool> {
        let (owned, noted) = (self.owned()?, &self.noted.inodes);
        Ok(!noted.is_empty() && !noted.iter().any(|inode| owned.contains(inode)))
    }

    pub fn count(&mut self) -> io::Result<usize> {
        let owned = self.owned()?;
        self.accepted.retain(|inode| owned.contains(inode));
        if !self.accepted.is_empty() && owned.is_subset(&self.seen) {
            return Ok(self.accepted.len());
        }
        // Its successor's listeners count too, since they were its own.
        let mut listening = self.noted.addresses.clone();
        for row in self.tcp_tables()?.into_iter().flatten() {
            if self.is_admin(row.local) {
                continue;
            } else if row.listens {
                listening.insert(row.local);
            } else if owned.contains(&row.inode)
                && bindings(row.local).any(|to| listening.contains(&to))
            {
                self.accepted.insert(row.inode);
            }
        }
        // Only the accepting end of a unix connection has a path.
        for line in self.table("unix")? {
            let row: Vec<&str> = line.split_ascii_whitespace().collect();
            if let [_, _, _, _, UNIX_STREAM, UNIX_CONNECTED, inode, path, ..] = row[..]
                && self.admin != Address::Unix(path.into())
            {
                self.accepted
                    .extend(inode.parse().ok().filter(|inode: &u64| owned.contains(inode)));
            }
        }
        self.seen = owned;
        Ok(self.accepted.len())
    }

    /// The port alone does not tell: a gateway in host mode serves on it too, at another IP.
    fn is_admin(&self, local: SocketAddr) -> bool {
        let Address::Tcp { host, port } = &self.admin else { return false };
        let admin = host.parse().map(|ip| SocketAddr::new(ip, *port));
        admin.is_ok_and(|admin| bindings(local).any(|to| to == admin))
    }

    fn owned(&self) -> io::Result<Inodes> {
        let mut inodes = Inodes::new();
        for entry in fs::read_dir(format!("/proc/{}/fd", self.pid))? {
            // A descriptor can close while the folder is read.
            let target = fs::read_link(entry?.path()).unwrap_or_default();
            let inode =
                target.to_str().and_then(|it| it.strip_prefix("socket:[")?.strip_suffix(']'));
            inodes.extend(inode.and_then(|inode| inode.parse::<u64>().ok()));
        }
        Ok(inodes)
    }

    fn table(&self, name: &str) -> io::Result<impl Iterator<Item = String> + use<>> {
        let table = BufReader::new(File::open(format!("/proc/{}/net/{name}", self.pid))?);
        // A busy namespace has far more of these than of all others, and no process owns them.
        let lines =
            table.split(b'\n').map_while(Result::ok).filter(move |line| !is_time_wait(line));
        Ok(lines.map(|line| String::from_utf8_lossy(&line).into_owned()))
    }

    fn tcp_tables(&self) -> io::Result<Vec<impl Iterator<Item = TcpRow> + use<>>> {
        let mut tables = vec![self.table("tcp")?];
        match self.table("tcp6") {
            // There is none where IPv6 is off. Any other failure must not pass for "no connection".
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            table => tables.push(table?),
        }
        Ok(tables.into_iter().map(|table| table.filter_map(|line| TcpRow::parse(&line))).collect())
    }
}

/// Tells by the state's column, without parsing the row.
fn is_time_wait(line: &[u8]) -> bool {
    // After the row's number come two addresses, which are longer in `tcp6`.
    let Some(colon) = line.iter().position(|byte| *byte == b':') else { return false };
    [13, 37]
        .iter()
        .any(|width| line.get(colon + 2 * width + 3..colon + 2 * width + 7) == Some(b" 06 "))
}

/// The addresses that a listener can be bound to, to accept a connection to `local`.
fn bindings(local: SocketAddr) -> impl Iterator<Item = SocketAddr> {
    let ips = [local.ip(), Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
    ips.into_iter().map(move |ip| SocketAddr::new(ip, local.port()))
}

impl TcpRow {
    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.split_ascii_whitespace();
        let (ip, port) = fields.nth(1)?.split_once(':')?;
        Some(Self {
            local: SocketAddr::new(parse_ip(ip)?, u16::from_str_radix(port, 16).ok()?),
            listens: fields.nth(1)? == TCP_LISTEN,
            inode: fields.nth(5)?.parse().ok()?,
        })
    }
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
