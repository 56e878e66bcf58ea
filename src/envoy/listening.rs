//! Whether Envoy's listeners listen, by the kernel's own tables.
//!
//! Envoy goes on listing a listener that was drained, and a connection would count as traffic.

use std::collections::BTreeMap;
use std::io;

use keeper_core::address::Address;
use keeper_host::sockets::{self, Inodes, is_unreadable};

/// The listening sockets of one Envoy. The calls block.
pub struct Listening {
    pid: u32,
    sockets: Vec<Socket>,
    /// Every listening socket of the network namespace, at the last reading.
    inodes: Inodes,
}

struct Socket {
    address: Address,
    inode: u64,
    /// Envoy's descriptor of the socket, unless its descriptors cannot be read.
    descriptor: Option<u32>,
}

impl Listening {
    pub fn new(pid: u32) -> Self {
        Self { pid, sockets: Vec::new(), inodes: Inodes::new() }
    }

    /// Reads the tables. Where Envoy's descriptors cannot be read, every listener of the network
    /// namespace counts as Envoy's.
    pub fn read(&mut self) -> io::Result<()> {
        let mut rows = Vec::new();
        for table in sockets::tcp_tables(self.pid)? {
            for row in table.take_while(|row| row.as_ref().map_or(true, |row| row.listens)) {
                rows.push(row.map(|row| (row.local.into(), row.inode))?);
            }
        }
        let unix = sockets::unix_table(self.pid)?.into_iter().filter(|row| row.listens);
        rows.extend(unix.map(|row| (Address::Unix(row.path.into()), row.inode)));
        self.inodes = rows.iter().map(|(_, inode)| *inode).collect();
        self.sockets = match sockets::descriptors(self.pid) {
            Ok(owned) => (rows.into_iter())
                .filter_map(|(address, inode)| {
                    Some(Socket { address, inode, descriptor: Some(*owned.get(&inode)?) })
                })
                .collect(),
            Err(error) if is_unreadable(&error) => rows
                .into_iter()
                .map(|(address, inode)| Socket { address, inode, descriptor: None })
                .collect(),
            Err(error) => return Err(error),
        };
        // A worker can have a socket of its own for each listener, and those close together.
        self.sockets.dedup_by(|one, other| one.address == other.address);
        Ok(())
    }

    /// Whether the last reading found a socket on `address`.
    pub fn has(&self, address: &Address) -> bool {
        self.find(address).is_some()
    }

    /// Whether the last reading found this socket listening.
    pub fn has_inode(&self, inode: u64) -> bool {
        self.inodes.contains(&inode)
    }

    /// The addresses that the last reading has shown to be Envoy's.
    pub fn own(&self) -> impl Iterator<Item = &Address> {
        self.sockets
            .iter()
            .filter(|socket| socket.descriptor.is_some())
            .map(|socket| &socket.address)
    }

    /// The listeners of `bound` that no longer listen. The tables are slow, so they are read only
    /// if a descriptor has changed.
    pub fn closed(&mut self, bound: &BTreeMap<String, Address>) -> io::Result<Vec<String>> {
        let is_held = |address| {
            let Some(&Socket { inode, descriptor: Some(descriptor), .. }) = self.find(address)
            else {
                return false;
            };
            sockets::inode(self.pid, descriptor).is_ok_and(|now| now == Some(inode))
        };
        if !bound.values().all(is_held) {
            self.read()?;
        }
        Ok(bound
            .iter()
            .filter(|(_, address)| !self.has(address))
            .map(|(name, _)| name.clone())
            .collect())
    }

    fn find(&self, address: &Address) -> Option<&Socket> {
        // Envoy and the kernel can write one IPv6 address in two ways.
        let address = address.socket_addr().map_or_else(|| address.clone(), Address::from);
        self.sockets.iter().find(|socket| socket.address == address)
    }
}
