//! Resolves addresses, and opens connections to them.

use std::fs::{File, OpenOptions};
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};

use crate::model::address::Address;
use crate::sys::blocking::ThreadPool;

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_SOCKET_PATH: usize = 107;

/// A connection of any kind.
pub trait Io: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Io for T {}

/// Every address that `address` stands for, in a steady order.
pub async fn resolve(address: &Address) -> io::Result<Vec<Address>> {
    match address {
        Address::Tcp { host, port } if address.is_name() => {
            Ok(resolve_name(host.clone(), *port).await?.into_iter().map(Address::from).collect())
        }
        address => Ok(vec![address.clone()]),
    }
}

/// Looks up a name off the loop's thread. A name whose servers are silent holds up no other name.
pub async fn resolve_name(host: String, port: u16) -> io::Result<Vec<SocketAddr>> {
    static RESOLVERS: ThreadPool = ThreadPool::new(2);
    RESOLVERS.run_for(host.clone(), CONNECT_TIMEOUT, move || look_up(&host, port)).await?
}

/// Looks up a name, and blocks meanwhile. The answers are sorted, since name servers shuffle them.
pub fn look_up(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    let mut found: Vec<SocketAddr> = (host, port).to_socket_addrs()?.collect();
    found.sort();
    found.dedup();
    Ok(found)
}

pub async fn connect(address: &Address) -> io::Result<Box<dyn Io>> {
    Ok(match address {
        Address::Unix(path) => Box::new(UnixStream::connect(&SocketPath::new(path)?.path).await?),
        Address::Tcp { host, port } => {
            let stream = TcpStream::connect((host.as_str(), *port)).await?;
            stream.set_nodelay(true)?;
            Box::new(stream)
        }
    })
}

/// A socket's path in a form that fits a socket address. An allocation's paths are often too long.
pub struct SocketPath {
    pub path: PathBuf,
    _folder: Option<File>,
}

impl SocketPath {
    pub fn new(path: &Path) -> io::Result<Self> {
        if let Some(name) = path.to_str().and_then(|path| path.strip_prefix('@')) {
            return Ok(Self { path: format!("\0{name}").into(), _folder: None });
        }
        match (path.parent(), path.file_name()) {
            (Some(folder), Some(name)) if path.as_os_str().len() > MAX_SOCKET_PATH => {
                let folder =
                    OpenOptions::new().read(true).custom_flags(nix::libc::O_PATH).open(folder)?;
                let path = Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name);
                Ok(Self { path, _folder: Some(folder) })
            }
            _ => Ok(Self { path: path.to_owned(), _folder: None }),
        }
    }
}
