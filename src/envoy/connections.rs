//! Tells an Envoy's clients from its other connections, through `/proc`.
//!
//! The kernel's tables list the whole network namespace, and are slow to read on a busy one. So
//! this file remembers what the tables said of each socket.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io;
use std::net::SocketAddr;

use keeper_core::address::Address;
use keeper_core::envoy::{ClientCount, PUBLIC_LISTENER};
use keeper_core::saved::NotedListeners;
use keeper_host::sockets::{self, Inodes, TcpRow, UnixRow, bindings, is_unreadable};

use super::listening::Listening;
use super::unix_peers;

/// What is known of one Envoy's sockets.
pub struct Connections {
    pid: u32,
    admin: Address,
    noted: NotedListeners,
    /// Whether Envoy has ever said where it listens.
    is_listed: bool,
    listening: Listening,
    /// The paths of the unix sockets that Envoy has listened on.
    paths: BTreeSet<String>,
    /// Envoy's sockets at the last reading of the tables.
    seen: Inodes,
    /// The sockets that Envoy accepted from a client, each with its local address.
    clients: HashMap<u64, Address>,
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
            is_listed: false,
            listening: Listening::new(pid),
            paths: BTreeSet::new(),
            seen: Inodes::new(),
            clients: HashMap::new(),
            childs_own: Inodes::new(),
            before_handover: None,
        }
    }

    /// Notes the listening sockets. `listed` is where Envoy says that it listens, if it could be asked.
    pub fn note_listeners(
        &mut self,
        listed: Option<BTreeMap<String, Address>>,
    ) -> io::Result<NotedListeners> {
        self.listening.read()?;
        let own = self.listening.own().filter(|address| **address != self.admin);
        let addresses: Vec<&Address> =
            own.chain(listed.iter().flat_map(BTreeMap::values)).collect();
        for address in addresses {
            match address {
                Address::Tcp { .. } => self.noted.addresses.extend(address.socket_addr()),
                Address::Unix(path) => drop(self.paths.insert(path.to_string_lossy().into())),
            }
        }
        if let Some(mut listed) = listed {
            // Envoy also lists listeners that never listen, such as those for UDP.
            listed.retain(|name, address| {
                self.listening.has(address)
                    || self.noted.bound.get(name) == Some(address)
                    || name.starts_with(PUBLIC_LISTENER)
            });
            self.noted.bound = listed;
            self.is_listed = true;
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

    /// The listeners that have listened, and no longer do.
    pub fn closed_listeners(&mut self) -> io::Result<Vec<String>> {
        self.listening.closed(&self.noted.bound)
    }

    /// The addresses of those listeners.
    pub fn closed_addresses(&mut self) -> io::Result<Vec<Address>> {
        let names = self.closed_listeners()?;
        Ok(names.iter().filter_map(|name| self.noted.bound.get(name).cloned()).collect())
    }

    /// The sockets of Envoy's clients.
    pub fn client_sockets(&mut self) -> io::Result<Inodes> {
        self.count(false, false)?;
        Ok(self.clients.keys().copied().collect())
    }

    /// Those of `sockets` that Envoy still has.
    pub fn still_open(&mut self, sockets: &Inodes) -> io::Result<Inodes> {
        Ok(&self.owned(false)? & sockets)
    }

    /// Counts Envoy's clients. A stuck worker never closes a connection. So if Envoy has such a
    /// worker, a client that has closed its own end counts as gone.
    pub fn count(&mut self, is_replaced: bool, has_stuck_worker: bool) -> io::Result<ClientCount> {
        let owned = self.owned(is_replaced)?;
        self.clients.retain(|inode, _| owned.contains(inode) && !has_stuck_worker);
        if self.clients.is_empty() || !owned.is_subset(&self.seen) {
            self.find_clients(&owned, has_stuck_worker)?;
            self.seen = owned;
        }
        let addresses: HashSet<&Address> = self.clients.values().collect();
        let listeners = addresses.into_iter().map(|address| self.listener_of(address).cloned());
        Ok(ClientCount { total: self.clients.len(), listeners: listeners.collect() })
    }

    fn find_clients(&mut self, owned: &Inodes, has_stuck_worker: bool) -> io::Result<()> {
        let is_envoys = |inode: &u64| owned.contains(inode) || self.childs_own.contains(inode);
        let mut unix = sockets::unix_table(self.pid)?;
        unix.retain(|row| owned.contains(&row.inode));
        // The TCP tables are slow even when they are short, and an idle Envoy does not need them.
        let unix_inodes: Inodes = unix.iter().map(|row| row.inode).collect();
        let (accepted, others) =
            if owned.difference(&unix_inodes).all(|inode| self.listening.has_inode(*inode)) {
                (Vec::new(), Vec::new())
            } else {
                self.read_tcp(|row| is_envoys(&row.inode))?
            };
        let outgoing: HashSet<_> = others.iter().map(|row| (row.local, row.remote)).collect();
        let tcp = accepted.iter().map(|row| {
            let has_left = has_stuck_worker && !row.is_established;
            let is_client = !has_left && !outgoing.contains(&(row.remote, row.local));
            (row.inode, is_client.then(|| row.local.into()))
        });
        let mut found: Vec<(u64, Option<Address>)> = tcp.collect();
        // Once an upstream has finished sending, Envoy closes a client's connection while it still
        // holds some of what that client sent.
        let has_left = found.iter().all(|(_, client)| client.is_none());
        let is_flushing = |row: &TcpRow| has_left && row.is_half_closed && !has_stuck_worker;
        found.extend(
            others.iter().map(|row| (row.inode, is_flushing(row).then(|| row.local.into()))),
        );
        unix.retain(|row| self.may_be_client(row));
        if !unix.is_empty() {
            // Where the kernel does not name the peers, each connection counts as a client.
            let peers = unix_peers::read()
                .inspect_err(|error| {
                    tracing::debug!("cannot ask for the peers of unix sockets: {error}");
                })
                .unwrap_or_default();
            found.extend(unix.into_iter().map(|UnixRow { inode, path, .. }| {
                let is_client = !peers.get(&inode).is_some_and(is_envoys);
                (inode, is_client.then(|| Address::Unix(path.into())))
            }));
        }
        // A reading can miss a socket as others open and close. Such a socket stays what it was.
        for (inode, client) in found.into_iter().filter(|(inode, _)| owned.contains(inode)) {
            match client {
                Some(address) => self.clients.insert(inode, address),
                None => self.clients.remove(&inode),
            };
        }
        Ok(())
    }

    /// The listener that accepts connections to `local`.
    fn listener_of(&self, local: &Address) -> Option<&String> {
        let on = |address: Address| self.noted.bound.iter().find(|(_, bound)| **bound == address);
        let wider = local.socket_addr().into_iter().flat_map(bindings).map(Address::from);
        [local.clone()].into_iter().chain(wider).find_map(on).map(|(name, _)| name)
    }

    /// Envoy's sockets. Where its descriptors cannot be read, every connection to one of its
    /// addresses stands in for them, until later ones go to its child.
    fn owned(&mut self, is_replaced: bool) -> io::Result<Inodes> {
        // Without the listeners' addresses, every connection would go unseen.
        let has_addresses = self.is_listed || !self.noted.addresses.is_empty();
        match sockets::owned(self.pid) {
            Err(error) if is_unreadable(&error) && has_addresses => {}
            owned => return owned,
        }
        let is_noted =
            |row: &TcpRow| bindings(row.local).any(|to| self.noted.addresses.contains(&to));
        let (tcp, _) = self.read_tcp(|row| row.inode != 0 && is_noted(row))?;
        let mut unix = sockets::unix_table(self.pid)?;
        unix.retain(|row| self.may_be_client(row) && self.paths.contains(&row.path));
        let all: Inodes =
            tcp.iter().map(|row| row.inode).chain(unix.iter().map(|row| row.inode)).collect();
        if !is_replaced {
            return Ok(all);
        }
        Ok(&all & self.before_handover.get_or_insert_with(|| all.clone()))
    }

    /// The `wanted` connections that a listener has accepted, and the other wanted ones.
    fn read_tcp(&self, wanted: impl Fn(&TcpRow) -> bool) -> io::Result<(Vec<TcpRow>, Vec<TcpRow>)> {
        // The listeners of Envoy's child count too, since they were this Envoy's before.
        let mut listening = self.noted.addresses.clone();
        let mut rows = Vec::new();
        for row in sockets::tcp_tables(self.pid)?.into_iter().flatten() {
            let row = row?;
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

    fn may_be_client(&self, row: &UnixRow) -> bool {
        let was_accepted = row.is_connected && !row.path.is_empty();
        was_accepted && self.admin != Address::Unix(row.path.clone().into())
    }

    /// Compares the IP as well as the port, since a gateway in host mode can serve on the admin
    /// port's number at another IP.
    fn is_admin(&self, local: SocketAddr) -> bool {
        self.admin.socket_addr().is_some_and(|admin| bindings(local).any(|to| to == admin))
    }
}
