//! Asks keepers over their unix sockets, all at once.

use std::fs::File;
use std::io;

use bytes::Bytes;
use hyper::Method;
use keeper_core::policy::KEEPER_TIMEOUT;
use keeper_core::text::root_cause;
use keeper_host::blocking::timed_out;
use keeper_host::http::connection::Connection;
use tokio::net::UnixStream;
use tokio::task::JoinSet;

use crate::folder::pinned;
use crate::place::Place;

const MAX_ANSWER: usize = 256 * 1024;

/// An entry that has the name of a keeper's socket.
pub struct KeeperSocket {
    place: Place,
    entry: io::Result<File>,
}

/// What a socket said, and which process listens on it.
pub struct Answer {
    pub pid: Option<u32>,
    pub body: Bytes,
}

/// Why a socket gave no answer.
#[derive(Debug, thiserror::Error)]
pub enum SocketError {
    /// The socket's keeper has ended.
    #[error("nothing listens on its socket")]
    Closed,
    #[error("{0}")]
    Unanswered(String),
}

impl KeeperSocket {
    pub fn new(allocation: Option<String>, task: String, entry: io::Result<File>) -> Self {
        Self { place: Place { allocation, task }, entry }
    }
}

/// The answers for `route`, in the order of their places.
pub async fn ask_all(
    sockets: Vec<KeeperSocket>,
    route: &'static str,
) -> Vec<(Place, Result<Answer, SocketError>)> {
    let asking = sockets.into_iter().map(|KeeperSocket { place, entry }| async move {
        let answer = tokio::time::timeout(KEEPER_TIMEOUT, ask(entry, route)).await;
        let answer =
            answer.unwrap_or_else(|_| Err(timed_out(KEEPER_TIMEOUT))).map_err(|error| match error
                .kind()
            {
                io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound => SocketError::Closed,
                _ => SocketError::Unanswered(root_cause(&error)),
            });
        (place, answer)
    });
    let mut answers = asking.collect::<JoinSet<_>>().join_all().await;
    answers.sort_by(|(one, _), (other, _)| one.cmp(other));
    answers
}

async fn ask(entry: io::Result<File>, route: &str) -> io::Result<Answer> {
    let entry = entry?;
    let socket = UnixStream::connect(pinned(&entry)).await?;
    drop(entry);
    let pid = socket.peer_cred()?.pid().map(i32::cast_unsigned);
    let exchange =
        async { Connection::new(socket).await?.send(Method::GET, route, MAX_ANSWER).await };
    let (_, body) = exchange.await.map_err(io::Error::other)?;
    Ok(Answer { pid, body })
}
