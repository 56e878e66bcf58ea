//! Chooses the admin address of an Envoy whose bootstrap leaves it open.

use std::net::TcpListener;
use std::path::PathBuf;
use std::{env, fs, io};

use keeper_core::address::Address;
use keeper_core::bootstrap::Bootstrap;
use keeper_host::dial::look_up;

/// Where the next Envoy's admin API listens. A child keeps what was chosen for its parent.
///
/// Port 0 becomes a free port. A bootstrap with no admin address gets a unix socket that only
/// Envoy's user can open, since the keeper needs the admin API and nobody else was meant to have it.
pub fn choose(
    bootstrap: &Bootstrap,
    parents: Option<&Address>,
    base_id: u32,
) -> io::Result<Address> {
    match (&bootstrap.admin, parents) {
        (Some(Address::Tcp { host, port: 0 }), Some(parents)) if parents.is_on(host) => {
            Ok(parents.clone())
        }
        (Some(Address::Tcp { host, port: 0 }), _) => {
            let port = TcpListener::bind(look_up(host, 0)?.as_slice())?.local_addr()?.port();
            Ok(Address::Tcp { host: host.clone(), port })
        }
        (Some(given), _) => Ok(given.clone()),
        (None, _) => {
            let folder = folders().into_iter().find(|folder| tempfile::tempfile_in(folder).is_ok());
            let folder = folder.ok_or(io::Error::other(
                "no folder can hold an admin socket; give the bootstrap an admin address",
            ))?;
            Ok(Address::Unix(folder.join(socket_name(base_id))))
        }
    }
}

/// Removes the admin socket of the Envoys with this base ID, which Envoy itself leaves behind.
pub fn remove_socket(base_id: u32) {
    for folder in folders() {
        let _ = fs::remove_file(folder.join(socket_name(base_id)));
    }
}

/// A container with a read-only root can usually write to `/dev/shm`.
fn folders() -> [PathBuf; 2] {
    ["/dev/shm".into(), env::temp_dir()]
}

fn socket_name(base_id: u32) -> String {
    format!("envoy_keeper_admin_{base_id}.sock")
}
