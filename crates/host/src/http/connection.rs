//! HTTP/1 on one connection, for where it matters which process is at its other end.

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::HOST;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::task::JoinSet;

use crate::dial::Io;

const MAX_LINE: usize = 64 * 1024;

pub struct Connection {
    sender: SendRequest<Empty<Bytes>>,
    _task: JoinSet<hyper::Result<()>>,
}

impl Connection {
    pub async fn new(socket: impl Io + 'static) -> Result<Self> {
        let (sender, connection) =
            http1::Builder::new().max_buf_size(MAX_LINE).handshake(TokioIo::new(socket)).await?;
        let mut task = JoinSet::new();
        task.spawn(connection);
        Ok(Self { sender, _task: task })
    }

    pub fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }

    /// Reads a whole answer of at most `limit` bytes.
    pub async fn send(
        &mut self,
        method: Method,
        path: &str,
        limit: usize,
    ) -> Result<(StatusCode, Bytes)> {
        let (head, body) = self.request(method, path).await?.into_parts();
        match Limited::new(body, limit).collect().await {
            Ok(body) => Ok((head.status, body.to_bytes())),
            Err(error) if error.is::<hyper::Error>() => Err(anyhow::Error::from_boxed(error)),
            Err(_) => bail!("the answer is larger than {} KiB", limit / 1024),
        }
    }

    /// Streams an answer that can be large.
    pub async fn lines(&mut self, path: &str, mut each: impl FnMut(&str)) -> Result<()> {
        let (head, mut body) = self.request(Method::GET, path).await?.into_parts();
        let mut unread = Vec::new();
        while let Some(frame) = body.frame().await {
            unread.extend_from_slice(&frame?.into_data().unwrap_or_default());
            let whole = memchr::memrchr(b'\n', &unread).map_or(0, |last| last + 1);
            String::from_utf8_lossy(&unread[..whole]).lines().for_each(&mut each);
            unread.drain(..whole);
            ensure!(unread.len() <= MAX_LINE, "a line of {path} is longer than 64 KiB");
        }
        ensure!(head.status.is_success(), "the answer is {}", head.status);
        Ok(())
    }

    async fn request(&mut self, method: Method, path: &str) -> Result<Response<Incoming>> {
        self.sender.ready().await?;
        let request = Request::builder().method(method).uri(path).header(HOST, "localhost");
        Ok(self.sender.send_request(request.body(Empty::new())?).await?)
    }
}
