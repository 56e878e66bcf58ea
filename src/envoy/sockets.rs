//! Counts an Envoy's client connections through `/proc`. Its own gauge lags, and a replaced
//! Envoy has no admin port to ask.

use std::collections::HashSet;
use std::{fs, io};

use nix::unistd::Pid;

use crate::net::address::Address;

const TCP_LISTEN: &str = "0A";
const UNIX_STREAM: &str = "0001";
const UNIX_CONNECTED: &str = "03";

#[derive(Debug, Default)]
pub struct Census {
    /// Accepted connections, which leaves out the xDS stream and pooled upstream connections.
    pub connections: usize,
    /// The TCP ports that this process listens on.
    pub ports: HashSet<u16>,
}

/// `former` are ports that it once listened on, and may still have connections from.
pub fn census(pid: Pid, admin: &Address, former: &HashSet<u16>) -> io::Result<Census> {
    let owned: HashSet<String> = fs::read_dir(format!("/proc/{pid}/fd"))?
        .filter_map(|entry| {
            let target = fs::read_link(entry.ok()?.path()).ok()?;
            Some(target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.to_owned())
        })
        .collect();
    let table = |name| fs::read(format!("/proc/{pid}/net/{name}"));
    // There is no `tcp6` where IPv6 is off.
    let tcp = [table("tcp")?, table("tcp6").unwrap_or_default()].concat();
    let mut census = Census::default();
    let (mut listening, mut connected) = (former.clone(), Vec::new());
    for row in rows(&String::from_utf8_lossy(&tcp)) {
        let [_, local, _, state, _, _, _, _, _, inode, ..] = row[..] else { continue };
        let port = local.rsplit(':').next().and_then(|port| u16::from_str_radix(port, 16).ok());
        let Some(port) = port else { continue };
        if matches!(admin, Address::Tcp { port: admin, .. } if *admin == port) {
            continue;
        }
        if state == TCP_LISTEN {
            listening.insert(port);
            census.ports.extend(owned.contains(inode).then_some(port));
        } else if owned.contains(inode) {
            connected.push(port);
        }
    }
    census.connections = connected.iter().filter(|port| listening.contains(port)).count();
    // Only the accepting end of a unix connection has a path.
    for row in rows(&String::from_utf8_lossy(&table("unix")?)) {
        if let [_, _, _, _, UNIX_STREAM, UNIX_CONNECTED, inode, path, ..] = row[..] {
            census.connections +=
                usize::from(owned.contains(inode) && *admin != Address::Unix(path.into()));
        }
    }
    Ok(census)
}

fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    table.lines().map(|line| line.split_whitespace().collect())
}
