//! An application, and clients that notice every failed request.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::sys::socket::{setsockopt, sockopt};
use reqwest::blocking::Client;

use crate::{SOON, secs, soon};

const LONGEST_LOAD: Duration = secs(3600);

pub fn client() -> Client {
    // A client's thread stays in its first network namespace, so each namespace needs a client.
    thread_local!(static CLIENTS: RefCell<HashMap<u64, Client>> = RefCell::default());
    let network = std::fs::metadata("/proc/thread-self/ns/net").unwrap().ino();
    let make = || {
        let plain = Client::builder().no_proxy().tls_certs_only([]);
        plain.pool_max_idle_per_host(0).timeout(secs(10)).build().unwrap()
    };
    CLIENTS.with_borrow_mut(|clients| clients.entry(network).or_insert_with(make).clone())
}

/// Returns the status and the body, or `None` if nobody answers.
pub fn get(url: &str) -> Option<(u16, String)> {
    let response = client().get(url).send().ok()?;
    Some((response.status().as_u16(), response.text().ok()?))
}

/// Returns the number of the xDS update that the proxy is on, as its answers show.
pub fn edition(proxy: SocketAddr) -> Option<u64> {
    Connection::open(proxy).ok()?.request().ok()?.edition
}

/// An application that answers every request with 200. Its answer to `/lasting` never ends.
pub struct App {
    address: SocketAddr,
    stopped: Arc<AtomicBool>,
}

impl App {
    pub fn start(address: SocketAddr) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        let stopped = Arc::new(AtomicBool::new(false));
        let stop = stopped.clone();
        thread::spawn(move || {
            for socket in listener.incoming().flatten().take_while(|_| !stop.load(Relaxed)) {
                thread::spawn(move || serve(&socket));
            }
        });
        Self { address, stopped }
    }
}

fn serve(mut socket: &TcpStream) -> io::Result<()> {
    let mut lines = BufReader::new(socket).lines().map_while(Result::ok);
    loop {
        let head: String = lines.by_ref().take_while(|line| !line.is_empty()).collect();
        if head.is_empty() {
            return Ok(());
        }
        if head.contains(" /lasting ") {
            return answer_for_ever(socket, head.contains("websocket"));
        }
        socket.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok")?;
    }
}

fn answer_for_ever(mut socket: &TcpStream, is_upgrade: bool) -> io::Result<()> {
    socket.write_all(if is_upgrade {
        b"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n"
    } else {
        b"HTTP/1.1 200 OK\r\ncontent-type: application/grpc\r\ntransfer-encoding: chunked\r\n\r\n"
    })?;
    loop {
        socket.write_all(b"1\r\n.\r\n")?;
        thread::sleep(Duration::from_millis(50));
    }
}

impl Drop for App {
    fn drop(&mut self) {
        self.stopped.store(true, Relaxed);
        let _ = TcpStream::connect(self.address);
    }
}

/// One HTTP connection. If the connection breaks, nothing opens it again.
pub struct Connection(BufReader<TcpStream>);

pub struct Answer {
    /// The server asked the client to leave.
    pub closing: bool,
    pub edition: Option<u64>,
}

impl Connection {
    pub fn open(address: SocketAddr) -> io::Result<Self> {
        let socket = TcpStream::connect_timeout(&address, SOON)?;
        socket.set_read_timeout(Some(SOON))?;
        socket.set_nodelay(true)?;
        // A reset leaves no socket in TIME_WAIT, of which a whole tier would pile up too many.
        setsockopt(&socket, sockopt::Linger, &nix::libc::linger { l_onoff: 1, l_linger: 0 })?;
        Ok(Self(BufReader::new(socket)))
    }

    /// Opens a connection and sends a request, so that Envoy has surely accepted it.
    #[track_caller]
    pub fn established(address: SocketAddr) -> Self {
        let mut connection = Self::open(address).unwrap();
        connection.request().unwrap();
        connection
    }

    pub fn request(&mut self) -> io::Result<Answer> {
        self.get("/")
    }

    /// Sends a GET request, and fails unless the answer is 200.
    pub fn get(&mut self, path: &str) -> io::Result<Answer> {
        self.0
            .get_mut()
            .write_all(format!("GET {path} HTTP/1.1\r\nhost: web\r\n\r\n").as_bytes())?;
        let lines =
            (&mut self.0).lines().take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
        let head = lines.collect::<io::Result<Vec<_>>>()?;
        if !head.first().is_some_and(|status| status.contains(" 200")) {
            return Err(io::Error::other(format!("answered {:?}", head.first())));
        }
        let header = |name: &str| {
            head.iter().find_map(|line| Some(line.to_lowercase().strip_prefix(name)?.to_owned()))
        };
        let number = |name| header(name).and_then(|value| value.parse::<u64>().ok());
        self.0.read_exact(&mut vec![0; number("content-length: ").unwrap_or(0) as usize])?;
        Ok(Answer {
            closing: header("connection: close").is_some(),
            edition: number("x-edition: "),
        })
    }
}

/// Steady traffic from two clients. One keeps its connection for a moment, and the other reconnects each time.
pub struct Load {
    stopped: Arc<AtomicBool>,
    served: Arc<AtomicU64>,
    clients: Vec<JoinHandle<Vec<String>>>,
}

impl Load {
    #[track_caller]
    pub fn start(address: SocketAddr) -> Self {
        Self::with_clients(address, &[true, false])
    }

    /// Starts only the client that reconnects, since a TCP proxy cannot ask a client to leave.
    #[track_caller]
    pub fn without_keep_alive(address: SocketAddr) -> Self {
        Self::with_clients(address, &[false])
    }

    #[track_caller]
    fn with_clients(address: SocketAddr, keep_alive: &[bool]) -> Self {
        let (stopped, served) = (Arc::<AtomicBool>::default(), Arc::<AtomicU64>::default());
        let client = |keep_alive: bool| {
            let (stopped, served, start) = (stopped.clone(), served.clone(), Instant::now());
            thread::spawn(move || {
                let (mut failures, mut kept) = (Vec::new(), None);
                while !stopped.load(Relaxed) && start.elapsed() < LONGEST_LOAD {
                    let connection = kept.take().map_or_else(|| Connection::open(address), Ok);
                    match connection.and_then(|mut client| Ok((client.request()?, client))) {
                        Ok((answer, connection)) => {
                            served.fetch_add(1, Relaxed);
                            let stays = keep_alive && !answer.closing && fastrand::u8(..10) > 0;
                            kept = stays.then_some(connection);
                        }
                        Err(error) => failures.push(format!("at {:?}: {error}", start.elapsed())),
                    }
                    thread::sleep(Duration::from_millis(10));
                }
                failures
            })
        };
        let clients = keep_alive.iter().copied().map(client).collect();
        let load = Self { clients, stopped, served };
        load.await_more();
        load
    }

    pub fn served(&self) -> u64 {
        self.served.load(Relaxed)
    }

    #[track_caller]
    pub fn await_more(&self) {
        let before = self.served();
        soon("requests are served", || self.served() >= before + 10);
    }

    /// Stops the traffic, and returns how many requests were served and why the others failed.
    #[track_caller]
    pub fn finish(self) -> (u64, Vec<String>) {
        self.await_more();
        self.stop()
    }

    /// Does what `finish` does, but without waiting for more requests to be served.
    pub fn stop(mut self) -> (u64, Vec<String>) {
        self.stopped.store(true, Relaxed);
        let failures = self.clients.drain(..).flat_map(|client| client.join().unwrap()).collect();
        (self.served(), failures)
    }

    #[track_caller]
    pub fn assert_nothing_lost(self) {
        let (served, failures) = self.finish();
        if let (Some(first), Some(last)) = (failures.first(), failures.last()) {
            panic!("{} failed, {served} served; first {first}; last {last}", failures.len());
        }
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.stopped.store(true, Relaxed);
    }
}
