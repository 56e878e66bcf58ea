//! This HTTP server gives fixed answers, for cases that the lab's real Consul cannot produce.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::Value;

/// The head and the body of each request that the server has received.
type Heard = Arc<Mutex<Vec<(String, Value)>>>;

pub struct Server(Heard);

impl Server {
    /// Starts the server. `answer` gets the path without its query, and returns `None` for a 404.
    /// Lines of text are sent as they are, not as JSON.
    pub fn start(at: SocketAddr, answer: impl Fn(&str) -> Option<Value> + Send + 'static) -> Self {
        let (listener, heard) = (TcpListener::bind(at).unwrap(), Heard::default());
        let record = heard.clone();
        std::thread::spawn(move || {
            for mut socket in listener.incoming().flatten() {
                let Some((head, body)) = read_request(&socket) else { continue };
                let path = head.split([' ', '?']).nth(1).unwrap_or_default().to_owned();
                record.lock().unwrap().push((head, body));
                let (status, text) = match answer(&path) {
                    Some(Value::String(text)) if text.ends_with('\n') => (200, text),
                    Some(json) => (200, json.to_string()),
                    None => (404, String::new()),
                };
                let _ = write!(
                    socket,
                    "HTTP/1.1 {status} -\r\ncontent-length: {}\r\n\r\n{text}",
                    text.len()
                );
            }
        });
        Self(heard)
    }

    pub fn heads(&self) -> Vec<String> {
        self.0.lock().unwrap().iter().map(|(head, _)| head.clone()).collect()
    }

    pub fn bodies(&self) -> Vec<Value> {
        self.0
            .lock()
            .unwrap()
            .iter()
            .map(|(_, body)| body.clone())
            .filter(Value::is_object)
            .collect()
    }
}

fn read_request(socket: &TcpStream) -> Option<(String, Value)> {
    let mut reader = BufReader::new(socket);
    let lines = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let head: Vec<String> = lines.collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body).ok()?;
    Some((head.join("\n"), serde_json::from_slice(&body).unwrap_or_default()))
}
