//! A byte pipe in front of the stand-in, like Nomad's socket, with TLS if asked.

use std::fmt::Display;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::io::{AsyncRead, AsyncWrite, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::task::{JoinHandle, JoinSet};
use tokio_rustls::TlsAcceptor;

use crate::xds::Xds;

#[derive(Clone)]
pub enum Mode {
    Pass,
    Tls(TlsAcceptor),
    /// The pipe accepts and then closes, as Nomad's socket does while Consul is down.
    HangUp,
}

/// A running pipe. Dropping the pipe closes its listener and every connection, but leaves a unix
/// socket's file behind.
pub struct Gateway {
    accepted: Arc<AtomicUsize>,
    lifetimes: Arc<Mutex<Vec<Duration>>>,
    task: Option<JoinHandle<()>>,
    runtime: tokio::runtime::Handle,
}

trait Io: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Io for T {}

enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl Gateway {
    pub fn tcp(xds: &Xds, at: impl Display, mode: Mode) -> Self {
        Self::tcp_to(xds, at, xds.address, mode)
    }

    /// Starts a pipe to `to` instead of the stand-in.
    pub fn tcp_to(xds: &Xds, at: impl Display, to: SocketAddr, mode: Mode) -> Self {
        let listener = xds.runtime.block_on(TcpListener::bind(at.to_string())).unwrap();
        Self::start(xds, Listener::Tcp(listener), to, mode)
    }

    pub fn unix(xds: &Xds, path: &Path, mode: Mode) -> Self {
        let _ = std::fs::remove_file(path);
        let _inside = xds.runtime.enter();
        Self::start(xds, Listener::Unix(UnixListener::bind(path).unwrap()), xds.address, mode)
    }

    fn start(xds: &Xds, listener: Listener, to: SocketAddr, mode: Mode) -> Self {
        let accepted = Arc::<AtomicUsize>::default();
        let lifetimes = Arc::<Mutex<Vec<Duration>>>::default();
        let (count, ended) = (accepted.clone(), lifetimes.clone());
        let task = xds.runtime.spawn(async move {
            let mut pipes = JoinSet::new();
            loop {
                let client: Box<dyn Io> = match &listener {
                    Listener::Tcp(listener) => Box::new(listener.accept().await.unwrap().0),
                    Listener::Unix(listener) => Box::new(listener.accept().await.unwrap().0),
                };
                count.fetch_add(1, Relaxed);
                let (pipe, ended, start) =
                    (pipe(client, to, mode.clone()), ended.clone(), Instant::now());
                pipes.spawn(async move {
                    let _ = pipe.await;
                    ended.lock().unwrap().push(start.elapsed());
                });
            }
        });
        Self { accepted, lifetimes, task: Some(task), runtime: xds.runtime.clone() }
    }

    /// Returns how long each closed connection was open.
    pub fn lifetimes(&self) -> Vec<Duration> {
        self.lifetimes.lock().unwrap().clone()
    }

    pub fn accepted(&self) -> usize {
        self.accepted.load(Relaxed)
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        let task = self.task.take().unwrap();
        task.abort();
        let _ = self.runtime.block_on(task);
    }
}

async fn pipe(client: Box<dyn Io>, to: SocketAddr, mode: Mode) -> std::io::Result<()> {
    let mut client = match mode {
        Mode::Pass => client,
        Mode::Tls(tls) => Box::new(tls.accept(client).await?),
        Mode::HangUp => return Ok(()),
    };
    let mut server = TcpStream::connect(to).await?;
    server.set_nodelay(true)?;
    copy_bidirectional(&mut client, &mut server).await.map(drop)
}
