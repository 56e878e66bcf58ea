//! Asks the agent what xDS never says: whether it has servers, and when tokens expire.

use super::context::{Backoff, Context};
use super::protocol::{Action, ConsulRequest};
use super::xds::Ongoing;
use crate::model::token::Token;

#[derive(Default)]
pub struct Agent {
    pub servers_lost: Option<Ongoing>,
    pub retry: Backoff,
    busy: bool,
}

impl Agent {
    pub fn answered(&mut self, cx: &mut Context, servers_lost: Option<String>) {
        self.busy = false;
        self.servers_lost =
            servers_lost.and_then(|it| Ongoing::go_on(self.servers_lost.take(), cx.now, it));
        if let Some(lost) = &self.servers_lost {
            self.retry.fail(cx, &lost.words);
        } else {
            self.retry.reset();
            self.retry.delay_until(cx.now + cx.settings.recheck_interval);
        }
    }

    pub fn failed(&mut self, cx: &mut Context, cause: &str) {
        self.busy = false;
        self.servers_lost = None;
        self.retry.fail_aloud(cx, "Consul's HTTP API does not answer", cause);
    }

    pub fn advance(&mut self, cx: &mut Context, about: impl Iterator<Item = Token>) {
        if cx.settings.has_http && !self.busy && self.retry.due(cx) {
            self.busy = true;
            cx.act(Action::Consul(ConsulRequest::AskAgent { about: about.collect() }));
        }
    }
}
