//! Tells an Envoy's clients from its other connections, through `/proc`.
//!
//! The kernel's tables list the whole network namespace, and are slow to read on a busy one. So
//! this file remembers what the tables said of each socket.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::net::SocketAddr;

use super::sockets::{self, Inodes, TcpRow, bindings};
use super::workers::is_ping_socket;
use crate::model::address::Address;
use crate::model::saved::NotedListeners;
use crate::sys::unix_peers;

/// What is known of one Envoy's sockets.
pub struct Connections {
    pid: u32,
    admin: Address,
    noted: NotedListeners,
    /// The paths of the unix sockets that Envoy has listened on.
    paths: BTreeSet<String>,
    /// Envoy's sockets at the last reading of the tables.
    seen: Inodes,
    /// The sockets that Envoy accepted from a client.
    clients: Inodes,
    /// The sockets that Envoy's child had before the handover. No client can be behind them.
    childs_own: Inodes,
    /// Every socket that had been accepted when Envoy was replaced. This set is needed only where
    /// Envoy's descriptors cannot be read.
    before_handover: Option<Inodes>,
}

impl Connections {
    pub fn new(pid: u32, admin: Address, noted: NotedListeners) -> Self {
        Self {
            pid,
            admin,
            noted,
            paths: BTreeSet::new(),
            seen: Inodes::new(),
            clients: Inodes::new(),
            childs_own: Inodes::new(),
            before_handover: None,
        }
    }

    /// Notes the listening sockets. `listed` is where Envoy says that it listens.
    pub fn note_listeners(&mut self, listed: Vec<Address>) -> io::Result<NotedListeners> {
        for address in listed {
            match address {
                Address::Tcp { .. } => self.noted.addresses.extend(address.socket_addr()),
                Address::Unix(path) => drop(self.paths.insert(path.to_string_lossy().into())),
            }
        }
        let owned = match sockets::owned(self.pid) {
            Err(error) if is_unreadable(&error) => return Ok(self.noted.clone()),
            owned => owned?,
        };
        let mut inodes = BTreeSet::new();
        for table in sockets::tcp_tables(self.pid)? {
            for row in table.take_while(|row| row.listens) {
                if owned.contains(&row.inode) && !self.is_admin(row.local) {
                    self.noted.addresses.insert(row.local);
                    inodes.insert(row.inode);
                }
            }
        }
        // Once Envoy has no listener left, the earlier inodes are kept, to show that it has stopped
        // listening.
        if !inodes.is_empty() {
            self.noted.inodes = inodes;
        }
        Ok(self.noted.clone())
    }

    /// Notes the child's sockets. A child that waits can already send its metrics to a listener,
    /// which is still the parent's.
    pub fn note_child(&mut self, child: u32) -> io::Result<()> {
        self.childs_own = sockets::owned(child)?;
        // What was remembered of the child's connections is out of date.
        self.seen.clear();
        Ok(())
    }

    /// Whether Envoy has closed every listener that was noted.
    pub fn has_stopped_listening(&mut self) -> io::Result<bool> {
        let (owned, noted) = (sockets::owned(self.pid)?, &self.noted.inodes);
        Ok(!noted.is_empty() && !noted.iter().any(|inode| owned.contains(inode)))
    }

    /// Counts Envoy's clients. A stuck worker never closes a connection. So if Envoy has such a
    /// worker, a client that has closed its own end counts as gone.
    pub fn count(&mut self, has_stuck_worker: bool) -> io::Result<usize> {
        let owned = sockets::owned(self.pid)?;
        self.clients.retain(|inode| owned.contains(inode) && !has_stuck_worker);
        if !self.clients.is_empty() && owned.is_subset(&self.seen) {
            return Ok(self.clients.len());
        }
        let is_envoys = |inode: &u64| owned.contains(inode) || self.childs_own.contains(inode);
        let (accepted, others) = self.read_tcp(|row| is_envoys(&row.inode))?;
        let outgoing: HashSet<_> = others.iter().map(|row| (row.local, row.remote)).collect();
        let tcp = accepted.iter().map(|row| {
            let has_left = has_stuck_worker && !row.is_established;
            (row.inode, !has_left && !outgoing.contains(&(row.remote, row.local)))
        });
        let mut found: Vec<(u64, bool)> = tcp.collect();
        // Once an upstream has finished sending, Envoy closes a client's connection while it still
        // holds some of what that client sent.
        let has_left = !found.iter().any(|(_, is_client)| *is_client);
        let is_flushing = |row: &TcpRow| has_left && row.is_half_closed && !has_stuck_worker;
        found.extend(others.iter().map(|row| (row.inode, is_flushing(row))));
        let unix = self.read_unix(|inode, _| owned.contains(&inode))?;
        if !unix.is_empty() {
            // Where the kernel does not name the peers, each connection counts as a client.
            let peers = unix_peers::read().unwrap_or_default();
            let is_client = |inode| !peers.get(&inode).is_some_and(is_envoys);
            found.extend(unix.into_iter().map(|inode| (inode, is_client(inode))));
        }
        // A reading can miss a socket as others open and close. Such a socket stays what it was.
        for (inode, is_client) in found.into_iter().filter(|(inode, _)| owned.contains(inode)) {
            if is_client {
                self.clients.insert(inode);
            } else {
                self.clients.remove(&inode);
            }
        }
        self.seen = owned;
        Ok(self.clients.len())
    }

    /// The most connections that Envoy can have, for where its descriptors cannot be read.
    /// Connections that come after Envoy has been replaced are its child's.
    pub fn count_at_most(&mut self, is_replaced: bool) -> io::Result<usize> {
        let tcp = self.read_tcp(|row| row.inode != 0)?.0.into_iter();
        let tcp = tcp.filter(|row| self.is_noted(row.local)).map(|row| row.inode);
        let mut all: Inodes = tcp.collect();
        all.extend(self.read_unix(|_, path| self.paths.contains(path))?);
        if is_replaced {
            let before = self.before_handover.get_or_insert_with(|| all.clone());
            all.retain(|inode| before.contains(inode));
        }
        Ok(all.len())
    }

    /// Whether a connection to `address`, as `/clusters` writes it, comes to one of Envoy's
    /// listeners.
    pub fn listens_on(&self, address: &str) -> bool {
        // A listener on every address gets only what is sent to this machine.
        let is_own = |to: SocketAddr| {
            self.noted.addresses.contains(&to) || to.ip().is_loopback() && self.is_noted(to)
        };
        address.parse().map_or_else(|_| self.paths.contains(address), is_own)
    }

    /// The `wanted` connections that a listener has accepted, and the other wanted ones.
    fn read_tcp(&self, wanted: impl Fn(&TcpRow) -> bool) -> io::Result<(Vec<TcpRow>, Vec<TcpRow>)> {
        // The listeners of Envoy's child count too, since they were this Envoy's before.
        let (mut listening, mut rows) = (self.noted.addresses.clone(), Vec::new());
        for row in sockets::tcp_tables(self.pid)?.into_iter().flatten() {
            if self.is_admin(row.local) {
                continue;
            } else if row.listens {
                listening.insert(row.local);
            } else if wanted(&row) {
                rows.push(row);
            }
        }
        Ok(rows.into_iter().partition(|row| bindings(row.local).any(|to| listening.contains(&to))))
    }

    fn read_unix(&self, wanted: impl Fn(u64, &str) -> bool) -> io::Result<Vec<u64>> {
        let accepted = sockets::accepted_unix(self.pid)?.filter(|(inode, path)| {
            wanted(*inode, path)
                && !is_ping_socket(path)
                && self.admin != Address::Unix(path.into())
        });
        Ok(accepted.map(|(inode, _)| inode).collect())
    }

    fn is_noted(&self, local: SocketAddr) -> bool {
        bindings(local).any(|to| self.noted.addresses.contains(&to))
    }

    /// Compares the IP as well as the port, since a gateway in host mode can serve on the admin
    /// port's number at another IP.
    fn is_admin(&self, local: SocketAddr) -> bool {
        self.admin.socket_addr().is_some_and(|admin| bindings(local).any(|to| to == admin))
    }
}

pub fn is_unreadable(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::PermissionDenied
}
