//! The newest bootstrap, and when to ask for another.

use std::sync::Arc;

use super::context::{Backoff, Context};
use super::generations::Wanted;
use super::protocol::{Action, BootstrapError, LoadedBootstrap, Version};
use super::settings::Supplier;
use super::tokens::Tokens;
use crate::model::bootstrap::Bootstrap;
use crate::model::token::Token;

#[derive(Default)]
pub struct Supply {
    pub current: Option<Arc<Bootstrap>>,
    pub fault: Option<BootstrapError>,
    /// The token of the latest call.
    pub asked_with: Option<Token>,
    pub retry: Backoff,
    busy: bool,
    /// The command has done its work for the token in `asked_with`.
    done: bool,
    /// The bootstrap's own token.
    printed: Option<Token>,
    version: Option<Version>,
}

impl Supply {
    /// Tells whether the bootstrap differs from the last.
    pub fn arrived(&mut self, cx: &mut Context, supplied: LoadedBootstrap) -> bool {
        let changed = self.current.as_ref() != Some(&supplied.bootstrap);
        if changed {
            self.current = Some(supplied.bootstrap);
        }
        self.printed = supplied.token;
        self.busy = false;
        self.done = true;
        self.fault = None;
        self.version = supplied.version;
        self.retry.reset();
        if cx.settings.supplier == Supplier::Consul {
            // A query that does not block must not spin.
            self.retry.delay_until(cx.now + cx.settings.retry_backoff);
        }
        changed
    }

    pub fn failed(&mut self, cx: &mut Context, fault: BootstrapError) {
        let what = match self.current {
            Some(_) => "keeping the last bootstrap",
            None => "waiting for a bootstrap",
        };
        self.retry.fail_aloud(cx, what, &fault.to_string());
        self.busy = false;
        self.version = None;
        self.fault = Some(fault);
    }

    pub fn reload(&mut self) {
        self.done = false;
        self.retry.retry_now();
    }

    /// What a new Envoy would start with: the working token, or before there is one, the active.
    pub fn wanted<'a>(&'a self, cx: &Context, tokens: &'a Tokens) -> Option<Wanted<'a>> {
        let token = tokens.working.as_ref().map(|working| &working.token).or(tokens.active());
        Some(Wanted { bootstrap: self.current.as_ref()?, token, outdated: self.is_behind(cx) })
    }

    /// A restart now would be followed by another, or would use a bootstrap for the wrong token.
    fn is_behind(&self, cx: &Context) -> bool {
        cx.settings.supplier == Supplier::Command && !self.done
    }

    /// A fault that stands between the operator's wish and a restart.
    pub fn blocking_fault(&self, cx: &Context) -> Option<&BootstrapError> {
        let fault = self.fault.as_ref().filter(|_| self.current.is_some())?;
        (self.is_behind(cx) || matches!(fault, BootstrapError::Invalid(_))).then_some(fault)
    }

    pub fn advance(&mut self, cx: &mut Context, token: Option<&Token>) {
        if cx.settings.supplier == Supplier::File {
            return;
        }
        // A command that makes its own token must not be run again for that token, without end.
        let its_own = token.is_some() && token == self.printed.as_ref();
        if self.asked_with.as_ref() != token {
            self.asked_with = token.cloned();
            if !its_own {
                self.busy = false;
                self.done = false;
            }
        }
        let wanted = cx.settings.supplier == Supplier::Consul || !self.done;
        if wanted && !self.busy && self.retry.due(cx) {
            self.busy = true;
            cx.act(Action::FetchBootstrap { token: token.cloned(), after: self.version.clone() });
        }
    }
}
