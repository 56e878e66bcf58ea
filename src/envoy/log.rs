//! Keeps a filter reading one Envoy's log, since Envoy's workers block while nobody does.

use std::cell::RefCell;
use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, AsRawFd};
use std::rc::Rc;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::log_filter;
use crate::model::saved::SavedLog;
use crate::model::token::Token;
use crate::sys::process::{Child, ExitStatus, Reaper};

const RETRY: Duration = Duration::from_millis(100);

/// Envoy's standard error, and the process that filters it.
pub struct Log {
    reaper: Reaper,
    pipe: PipeReader,
    secret: Option<Token>,
    filter: RefCell<Option<Rc<Child>>>,
}

impl Log {
    pub fn start(reaper: &Reaper, pipe: PipeReader, secret: Option<Token>) -> io::Result<Self> {
        let log = Self { reaper: reaper.clone(), pipe, secret, filter: RefCell::default() };
        log.spawn(false)?;
        Ok(log)
    }

    pub fn restore(reaper: &Reaper, pipe: PipeReader, saved: SavedLog) -> Self {
        let filter = reaper.adopt(saved.filter, None).inspect(Child::kill_if_stopped);
        Self {
            reaper: reaper.clone(),
            pipe,
            secret: saved.secret,
            filter: filter.map(Rc::new).into(),
        }
    }

    pub fn save(&self) -> SavedLog {
        let filter = self.filter.borrow().as_ref().map_or(0, |filter| filter.pid);
        SavedLog { pipe: self.pipe.as_raw_fd(), filter, secret: self.secret.clone() }
    }

    fn spawn(&self, is_replacement: bool) -> io::Result<()> {
        let pipe = self.pipe.try_clone()?;
        let filter = log_filter::spawn(&self.reaper, pipe, self.secret.as_ref(), is_replacement)?;
        filter.kill_if_stopped();
        self.filter.replace(Some(Rc::new(filter)));
        Ok(())
    }

    /// Replaces each filter that dies or is stopped, until Envoy's log has ended.
    pub async fn keep_filtered(&self) {
        loop {
            let filter = self.filter.borrow().clone();
            let how = match filter {
                Some(filter) => match filter.wait().await {
                    ExitStatus::Code(0) => return,
                    exit => format!("was stopped, or {exit}"),
                },
                None => "has ended".into(),
            };
            tracing::warn!(
                event = "log_filter_replaced",
                "{} {how}; starting another, so some of Envoy's log may be lost",
                log_filter::NAME
            );
            while self.spawn(true).is_err() {
                self.discard();
                tokio::time::sleep(RETRY).await;
            }
            // A filter that cannot run must not be started without end.
            tokio::time::sleep(RETRY).await;
        }
    }

    /// Drops some of the log to make room in the pipe, while no filter can be started.
    fn discard(&self) {
        let mut waiting = [PollFd::new(self.pipe.as_fd(), PollFlags::POLLIN)];
        if poll(&mut waiting, PollTimeout::ZERO) == Ok(1) {
            let _ = (&self.pipe).read(&mut vec![0; 64 * 1024]);
        }
    }
}
