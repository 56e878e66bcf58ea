//! The second half of a step: ask for whatever is missing and due.

use std::sync::Arc;

use super::Supervisor;
use super::bootstrap::Supply;
use super::generations::Restart;
use super::protocol::{Action, Cleanup, EnvoyCommand, Written};
use super::registration::{ChecksToken, Registration, Situation};
use super::settings::{Reregister, SourceKind, Supplier};
use crate::model::bootstrap::Bootstrap;

impl Supervisor {
    pub(super) fn advance(&mut self) {
        self.note_answer();
        if let Some(serving) = &mut self.generations.serving {
            serving.link.review_rejections(&mut self.cx);
        }
        let stopping = self.stop.is_some();
        if self.rank(SourceKind::Login).is_some() && (!stopping || self.login.session.is_some()) {
            self.login.renew(&mut self.cx, &self.tokens);
        }
        self.choose_token();
        self.tokens.forget(&mut self.cx);
        // Envoy's first bootstrap, and a stream after a refusal, wait for a login that is under way.
        let token_is_coming = self.login.is_promising() && self.tokens.usable().is_none();
        if !stopping && !token_is_coming {
            self.start_envoy();
        }
        self.generations.supervise(&mut self.cx);
        self.tend_streams(token_is_coming);
        if !stopping {
            self.tend_consul();
        }
        let (tokens, holders) = (&self.tokens, &self.registration.holders);
        self.login.retire(&mut self.cx, |token| tokens.in_use(token) || holders.contains(token));
        if let Some(stop) = &mut self.stop
            && stop.advance(&mut self.cx, &mut self.generations)
            // Leaving during a login would leave its token behind.
            && (!self.login.busy || stop.out_of_time(&mut self.cx))
        {
            let status = stop.status;
            self.cx.act(Action::Exit(status, self.farewell()));
        }
    }

    /// Learns from the serving Envoy's stream, whether it was just answered or just inherited.
    fn note_answer(&mut self) {
        let link = self.generations.serving.as_ref().map(|envoy| &envoy.link);
        self.feed.observe(&mut self.cx, link);
        let Some(token) = link.filter(|link| link.is_established()).and_then(|link| link.token())
        else {
            return;
        };
        let first = self.tokens.working.is_none();
        if self.tokens.answered(&mut self.cx, token) {
            self.registration.want_nomad();
            self.supply.retry.retry_now();
            self.generations.restart.retry_now();
            self.agent.retry.retry_now();
        } else if first
            && self.cx.settings.reregister == Reregister::Always
            && self.registration.checks_token == ChecksToken::Unknown
            && !self.login.owned.contains(token)
        {
            // `always` says that the service was registered with the rotating token.
            self.registration.checks_token = ChecksToken::Alive(token.clone());
        }
    }

    fn choose_token(&mut self) {
        if !self.login.is_promising() && self.tokens.switch_blind(self.cx.now) {
            self.generations.all_mut().for_each(|envoy| envoy.link.retry.retry_now());
            self.supply.retry.retry_now();
        }
        if let Some(serving) =
            self.generations.serving.as_ref().filter(|it| it.link.is_established())
            && self.tokens.settled()
            && let Some(token) = self.tokens.next_proof(&mut self.cx)
        {
            let via = routes(&serving.bootstrap, &self.supply);
            self.cx.act(Action::Prove { token, via });
        }
    }

    fn start_envoy(&mut self) {
        // A blocking query can follow every try of a token, but a command is run only for one that works.
        let token = match (&self.tokens.working, &self.supply.current) {
            _ if self.cx.settings.supplier == Supplier::Consul => self.tokens.active().cloned(),
            (Some(working), _) => Some(working.token.clone()),
            (None, None) => self.tokens.active().cloned(),
            (None, Some(_)) => self.supply.asked_with.clone(),
        };
        self.supply.advance(&mut self.cx, token.as_ref());
        if let Some(wanted) = self.supply.wanted(&self.cx, &self.tokens) {
            self.generations.start(&mut self.cx, &wanted);
        }
    }

    fn tend_streams(&mut self, token_is_coming: bool) {
        let active = self.tokens.active();
        let fed = self.generations.is_established();
        let (newcomer, draining) = match &self.generations.beside {
            Restart::Newcomer(envoy) => (Some(envoy.id), None),
            Restart::Draining { envoy, .. } => (None, Some(envoy.id)),
            _ => (None, None),
        };
        for envoy in self.generations.all_mut() {
            envoy.link.follow(&mut self.cx, active);
            // Through an outage, only the serving Envoy keeps knocking.
            if token_is_coming || draining == Some(envoy.id) && !fed {
                continue;
            }
            // A newcomer must show that its own bootstrap's address works.
            let via = if newcomer == Some(envoy.id) {
                vec![envoy.bootstrap.clone()]
            } else {
                routes(&envoy.bootstrap, &self.supply)
            };
            envoy.link.admit(&mut self.cx, active, via);
        }
        self.feed.observe(&mut self.cx, self.generations.serving.as_ref().map(|envoy| &envoy.link));
    }

    fn tend_consul(&mut self) {
        let cx = &mut self.cx;
        let unknown = self.tokens.records().iter().filter(|record| record.standing.is_none());
        let about = unknown
            .map(|record| record.token.clone())
            .chain(self.registration.checks_token.alive().cloned());
        self.agent.advance(cx, about);

        let Some(serving) = &self.generations.serving else { return };
        if serving.live && cx.every(&mut self.next_leaf_reading, cx.settings.recheck_interval * 6) {
            serving.order(cx, EnvoyCommand::ReadLeaf);
        }
        let fed = serving.link.is_established();
        let evidence = if self.feed.keeps_aborting() {
            Some("Consul ends every stream with code 10")
        } else {
            // An outage, too, keeps a certificate from being renewed.
            let reachable =
                fed && self.agent.servers_lost.is_none() || self.registration.stale.is_some();
            (self.leaf_expiring && reachable).then_some("the certificate is about to expire")
        };
        let (proxy, calm) = (&serving.bootstrap.proxy, fed && self.tokens.settled());
        self.registration
            .advance(cx, &Situation { proxy, token: self.tokens.usable(), calm, evidence });
    }

    fn farewell(&self) -> Cleanup {
        let Registration { holders, parent_id, .. } = &self.registration;
        let (holds, log_out) =
            self.login.owned.iter().cloned().partition(|it| holders.contains(it));
        let written =
            self.supply.current.as_ref().zip(self.tokens.active()).filter(|_| !holders.is_empty());
        let registration = written.map(|(bootstrap, token)| Written {
            proxy: bootstrap.proxy.clone(),
            parent_id: parent_id.clone(),
            token: token.clone(),
            holds,
        });
        Cleanup { log_out, registration }
    }
}

/// An Envoy's own way to Consul, and the newest bootstrap's in case Consul has moved.
fn routes(own: &Arc<Bootstrap>, supply: &Supply) -> Vec<Arc<Bootstrap>> {
    std::iter::once(own).chain(&supply.current).cloned().collect()
}
