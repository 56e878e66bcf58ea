//! The abstract socket by which `health`, `wait` and `status` tell the keepers of one network apart.
//!
//! Only one keeper gets the default port, so that port does not show whose it is.

use std::collections::BTreeSet;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::{fs, io};

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use keeper_core::address::Address;

/// A name goes on with the keeper's pid namespace, its pid, and a hash of where its bootstrap is from.
const PREFIX: &str = "envoy-keeper-health-";
/// The end of the name of a keeper that was given no port.
const DEFAULT: &str = "-default";

/// A keeper in this network namespace.
pub struct Neighbour {
    pub address: Address,
    pub shares_pid_namespace: bool,
    pub wants_default_port: bool,
    /// Whether its bootstrap comes from the source that was asked for.
    pub has_source: bool,
}

pub fn bind(wants_default_port: bool, source: Option<&str>) -> io::Result<UnixListener> {
    let end = if wants_default_port { DEFAULT } else { "" };
    let name = format!("{}{}{}{end}", own_prefix()?, std::process::id(), hashed(source));
    UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)
}

pub fn neighbours(source: Option<&str>) -> io::Result<Vec<Neighbour>> {
    let own = own_prefix()?;
    let table = fs::read("/proc/net/unix")?;
    let table = String::from_utf8_lossy(&table);
    // Each connection is listed under its listener's name too.
    let names: BTreeSet<&str> =
        table.lines().filter_map(|line| Some(line.rsplit_once(" @")?.1)).collect();
    let keepers = names.into_iter().filter(|name| name.starts_with(PREFIX)).map(|name| Neighbour {
        address: Address::Unix(format!("@{name}").into()),
        shares_pid_namespace: name.starts_with(&own),
        wants_default_port: name.ends_with(DEFAULT),
        has_source: name.contains(&hashed(source)),
    });
    Ok(keepers.collect())
}

fn hashed(source: Option<&str>) -> String {
    let hash = digest(&SHA256, source.unwrap_or_default().as_bytes());
    format!("-for-{}", BASE64_URL_SAFE_NO_PAD.encode(&hash.as_ref()[..9]))
}

fn own_prefix() -> io::Result<String> {
    Ok(format!("{PREFIX}{}-", fs::metadata("/proc/self/ns/pid")?.ino()))
}
