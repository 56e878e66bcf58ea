//! What an operator can do about an update that Envoy has refused.
//!
//! Envoy gives no code with a NACK. Its text ends with the system's own words for the cause.

use std::path::Path;

/// Ports below this one need `CAP_NET_BIND_SERVICE`, unless the machine has lowered the limit.
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;
const PRIVILEGE: &str = "Envoy's user may not bind a port below 1024. Under Nomad, set \
    user = \"root\" in the task and ENVOY_UID=0 in its env. Under Docker, add --user root and \
    ENVOY_UID=0. Under systemd, set AmbientCapabilities=CAP_NET_BIND_SERVICE and \
    CapabilityBoundingSet=CAP_NET_BIND_SERVICE. Then restart it";

/// The remedy for a NACK with this text, as sentences without the last full stop.
pub fn remedy(error: &str) -> String {
    let bound = quoted_after(error, "cannot bind");
    let port = bound.and_then(|address| address.rsplit_once(':')?.1.parse::<u16>().ok());
    // What Envoy binds without a port is a unix socket, which is a file too.
    let file = quoted_after(error, "unable to open file").or(bound.filter(|_| port.is_none()));
    let folder = file.and_then(|file| Path::new(file).parent()).map(Path::display);
    let is_denied = error.contains("Permission denied");
    match folder {
        Some(folder) if error.contains("Read-only file system") => format!(
            "Let Envoy write to {folder}. Under systemd, set ReadWritePaths={folder} and give that \
             folder to the unit's user. In a container, mount a writable volume there, or log to \
             /dev/stdout. Then restart it"
        ),
        Some(folder) if is_denied || error.contains("No such file or directory") => {
            format!("Make the folder {folder}, and let Envoy's user write to it")
        }
        _ if is_denied && port.is_some_and(|port| port < FIRST_UNPRIVILEGED_PORT) => {
            PRIVILEGE.into()
        }
        _ if error.contains("Cannot assign requested address") => {
            "Give this machine that address, or register the proxy with one that it has".into()
        }
        _ if error.contains("cannot bind") || error.contains("failed to bind") => {
            "Free that address and port, or register the proxy with another".into()
        }
        _ => "Correct it in Consul".into(),
    }
}

/// The text in single quotes that follows `words`.
fn quoted_after<'a>(error: &'a str, words: &str) -> Option<&'a str> {
    Some(error.split_once(words)?.1.strip_prefix(" '")?.split_once('\'')?.0)
}
