//! A way to Consul's HTTP API on which writes can be held back, as a busy agent holds them.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use crate::soon;

#[derive(Default)]
struct Gate {
    is_closed: bool,
    waiting: usize,
}

#[derive(Clone)]
pub struct SlowAgent {
    pub address: SocketAddr,
    gate: Arc<(Mutex<Gate>, Condvar)>,
}

impl SlowAgent {
    pub fn start(address: SocketAddr, agent: SocketAddr) -> Self {
        let (listener, slow) =
            (TcpListener::bind(address).unwrap(), Self { address, gate: Arc::default() });
        let shared = slow.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let slow = shared.clone();
                thread::spawn(move || slow.pass_on(client, agent));
            }
        });
        slow
    }

    /// Holds back each write from now on, or lets them all go.
    pub fn hold(&self, is_closed: bool) {
        self.gate.0.lock().unwrap().is_closed = is_closed;
        self.gate.1.notify_all();
    }

    pub fn is_holding_a_write(&self) -> bool {
        self.gate.0.lock().unwrap().waiting > 0
    }

    #[track_caller]
    pub fn await_write(&self) {
        soon("a write is held back", || self.is_holding_a_write());
    }

    fn pass_on(&self, mut client: TcpStream, agent: SocketAddr) -> io::Result<()> {
        let mut agent = TcpStream::connect(agent)?;
        let (mut answers, mut back) = (agent.try_clone()?, client.try_clone()?);
        thread::spawn(move || (io::copy(&mut answers, &mut back), back.shutdown(Shutdown::Both)));
        let mut buffer = [0; 65536];
        while let Ok(length @ 1..) = client.read(&mut buffer) {
            if buffer.starts_with(b"PUT ") {
                let mut gate = self.gate.0.lock().unwrap();
                gate.waiting += 1;
                self.gate.1.wait_while(gate, |gate| gate.is_closed).unwrap().waiting -= 1;
            }
            agent.write_all(&buffer[..length])?;
        }
        agent.shutdown(Shutdown::Write)
    }
}
