//! Counts an Envoy's client connections through `/proc`. Its own gauge lags, and a replaced
//! Envoy has no admin port to ask.
//!
//! The kernel's tables list the whole network namespace, and are slow to read on a busy one. So
//! they are read only as far as needed, and what they said of a socket is remembered.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};

use nix::unistd::Pid;

use crate::model::address::Address;

const TCP_LISTEN: &str = "0A";
const UNIX_STREAM: &str = "0001";
const UNIX_CONNECTED: &str = "03";

type Inodes = HashSet<u64>;

pub struct Sockets {
    pid: Pid,
    admin: Address,
    /// Every TCP port that it was seen to listen on, and may still have connections from.
    ports: HashSet<u16>,
    /// Its sockets at the last reading of the tables.
    seen: Inodes,
    /// Those that it accepted, which leaves out the xDS stream and pooled upstream connections.
    accepted: Inodes,
}

struct TcpRow {
    port: u16,
    listens: bool,
    inode: u64,
}

impl Sockets {
    pub fn new(pid: Pid, admin: Address) -> Self {
        Self { pid, admin, ports: HashSet::new(), seen: Inodes::new(), accepted: Inodes::new() }
    }

    /// Notes its ports, and tells whether it has closed all that it once had.
    pub fn has_stopped_listening(&mut self) -> io::Result<bool> {
        let owned = self.owned()?;
        let mut ports = Vec::new();
        for table in self.tcp_tables()? {
            // Listeners come first.
            let listeners = table.take_while(|row| row.listens);
            ports.extend(listeners.filter(|row| owned.contains(&row.inode)).map(|row| row.port));
        }
        self.ports.extend(&ports);
        Ok(ports.is_empty() && !self.ports.is_empty())
    }

    pub fn connections(&mut self) -> io::Result<usize> {
        let owned = self.owned()?;
        self.accepted.retain(|inode| owned.contains(inode));
        if !self.accepted.is_empty() && owned.is_subset(&self.seen) {
            return Ok(self.accepted.len());
        }
        // Its successor's listeners count too, since they were its own.
        let mut listening = self.ports.clone();
        for row in self.tcp_tables()?.into_iter().flatten() {
            if row.listens {
                listening.insert(row.port);
            } else if listening.contains(&row.port) && owned.contains(&row.inode) {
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

    fn owned(&self) -> io::Result<Inodes> {
        let inode = |entry: fs::DirEntry| {
            let target = fs::read_link(entry.path()).ok()?;
            target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse::<u64>().ok()
        };
        Ok(fs::read_dir(format!("/proc/{}/fd", self.pid))?.flatten().filter_map(inode).collect())
    }

    fn table(&self, name: &str) -> io::Result<impl Iterator<Item = String> + use<>> {
        let lines =
            BufReader::new(File::open(format!("/proc/{}/net/{name}", self.pid))?).split(b'\n');
        Ok(lines.map_while(Result::ok).filter_map(|line| String::from_utf8(line).ok()))
    }

    /// Without the admin port. There is no `tcp6` where IPv6 is off.
    fn tcp_tables(&self) -> io::Result<Vec<impl Iterator<Item = TcpRow> + use<>>> {
        let admin = match self.admin {
            Address::Tcp { port, .. } => Some(port),
            Address::Unix(_) => None,
        };
        let tables = [self.table("tcp")?].into_iter().chain(self.table("tcp6"));
        let row = move |line: String| TcpRow::parse(&line).filter(|row| Some(row.port) != admin);
        Ok(tables.map(|table| table.filter_map(row)).collect())
    }
}

impl TcpRow {
    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.split_ascii_whitespace();
        Some(Self {
            port: u16::from_str_radix(fields.nth(1)?.rsplit_once(':')?.1, 16).ok()?,
            listens: fields.nth(1)? == TCP_LISTEN,
            inode: fields.nth(5)?.parse().ok()?,
        })
    }
}
