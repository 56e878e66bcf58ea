//! Runs a name server on a lab's own address, which needs root.

use std::net::UdpSocket;
use std::sync::{Arc, Mutex};

use crate::process::sh;
use crate::{Lab, SOON};

/// A name server that answers its own names with the lab's address, and all others with SERVFAIL.
pub struct NameServer(Arc<Mutex<Vec<&'static str>>>);

impl NameServer {
    /// Starts the server, and makes this thread use it. The thread needs its own mount namespace.
    pub fn start(lab: &Lab, names: &[&'static str]) -> Self {
        lab.write("resolv.conf", format!("nameserver {}\n", lab.ip));
        sh(&format!("mount --bind {} /etc/resolv.conf", lab.arg("resolv.conf")));
        let (socket, ip) = (UdpSocket::bind(lab.at(53)).unwrap(), lab.ip.octets());
        socket.set_read_timeout(Some(SOON)).unwrap();
        let names = Arc::new(Mutex::new(names.to_vec()));
        let known = Arc::downgrade(&names);
        std::thread::spawn(move || {
            let mut query = [0; 512];
            while known.strong_count() > 0 {
                let Ok((_, client)) = socket.recv_from(&mut query) else { continue };
                let Some(known) = known.upgrade() else { return };
                let _ = socket.send_to(&answer(&query, &known.lock().unwrap(), ip), client);
            }
        });
        Self(names)
    }

    pub fn answer_only(&self, names: &[&'static str]) {
        *self.0.lock().unwrap() = names.to_vec();
    }
}

fn answer(query: &[u8], names: &[&str], ip: [u8; 4]) -> Vec<u8> {
    const HEADER: usize = 12;
    let name_length = query[HEADER..].iter().position(|byte| *byte == 0).unwrap();
    let labels = query[HEADER + 1..HEADER + name_length].iter();
    let name: String =
        labels.map(|byte| if *byte < b'-' { '.' } else { char::from(*byte) }).collect();
    let is_known = names.contains(&&*name.to_lowercase());
    let (code, answers) = if is_known { (0, 1) } else { (2, 0) };
    let header = [query[0], query[1], 0x81, 0x80 | code, 0, 1, 0, answers, 0, 0, 0, 0];
    let mut reply = [&header, &query[HEADER..HEADER + name_length + 5]].concat();
    if is_known {
        // The record has the question's name, type A, class IN, a TTL of 0, and four bytes of data.
        reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4].into_iter().chain(ip));
    }
    reply
}
