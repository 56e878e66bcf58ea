//! Resolves addresses, and opens connections to them.

use std::fs::{File, OpenOptions};
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use keeper_core::address::Address;
use keeper_core::policy::CONNECT_TIMEOUT;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};

use crate::blocking::ThreadPool;

const MAX_SOCKET_PATH: usize = 107;
const NO_RESOLVER: &str = "this binary cannot look up names, since its glibc is older than 2.34; \
    use an IP address, or build it on a newer system";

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
    let is_name = Address::Tcp { host: host.into(), port }.socket_addr().is_none();
    if is_name && lacks_resolver() {
        return match host {
            "localhost" => {
                Ok(vec![(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()])
            }
            _ => Err(io::Error::other(NO_RESOLVER)),
        };
    }
    let mut found: Vec<SocketAddr> = (host, port).to_socket_addrs()?.collect();
    found.sort();
    found.dedup();
    Ok(found)
}

pub async fn connect(address: &Address) -> io::Result<Box<dyn Io>> {
    Ok(match address {
        Address::Unix(path) => Box::new(UnixStream::connect(&SocketPath::new(path)?.path).await?),
        Address::Tcp { host, port } => {
            let found = if address.is_name() {
                resolve_name(host.clone(), *port).await?
            } else {
                look_up(host, *port)?
            };
            let stream = TcpStream::connect(found.as_slice()).await?;
            stream.set_nodelay(true)?;
            Box::new(stream)
        }
    })
}

/// A socket's path in a form that fits a socket address. An allocation's paths are often too long.
pub struct SocketPath {
    pub path: PathBuf,
    _file: Option<File>,
}

impl SocketPath {
    pub fn new(path: &Path) -> io::Result<Self> {
        if let Some(name) = path.to_str().and_then(|path| path.strip_prefix('@')) {
            return Ok(Self { path: format!("\0{name}").into(), _file: None });
        }
        if path.as_os_str().len() <= MAX_SOCKET_PATH {
            return Ok(Self { path: path.to_owned(), _file: None });
        }
        Self::by_descriptor(path)
    }

    fn by_descriptor(path: &Path) -> io::Result<Self> {
        let file = OpenOptions::new().read(true).custom_flags(nix::libc::O_PATH).open(path)?;
        Ok(Self { path: format!("/proc/self/fd/{}", file.as_raw_fd()).into(), _file: Some(file) })
    }
}

/// Listens on `path`. A path that is too long is bound under a short name, and then renamed.
pub fn bind_unix(path: &Path) -> io::Result<UnixListener> {
    let Some(folder) = path.parent().filter(|_| path.as_os_str().len() > MAX_SOCKET_PATH) else {
        return UnixListener::bind(SocketPath::new(path)?.path);
    };
    let folder = SocketPath::by_descriptor(folder)?;
    let bound =
        tempfile::Builder::new().make_in(&folder.path, |short| UnixListener::bind(short))?;
    bound.persist_noclobber(path).map_err(|failure| failure.error)
}

/// Before glibc 2.34, a static program has no resolver built in, and crashes in the host's.
#[allow(unsafe_code)]
fn lacks_resolver() -> bool {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    {
        // SAFETY: glibc returns a static string that ends in NUL.
        let version = unsafe { std::ffi::CStr::from_ptr(nix::libc::gnu_get_libc_version()) };
        version < c"2.34"
    }
    #[cfg(not(all(target_env = "gnu", target_feature = "crt-static")))]
    false
}

/// A static glibc would load the host's name-service modules, which were built for another glibc
/// and can crash it. So names are looked up only in `/etc/hosts` and DNS, which are built in.
#[allow(unsafe_code)]
pub fn use_built_in_resolver() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    {
        use std::ffi::{c_char, c_int};
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        // SAFETY: both strings are static and end in NUL, and no other thread exists yet.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}
