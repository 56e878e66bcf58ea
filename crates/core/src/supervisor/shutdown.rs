//! Stops the proxy: drains Envoy, waits for its connections to close, and then ends every Envoy.

use serde::{Deserialize, Serialize};

use super::context::Context;
use super::envoys::Envoys;
use super::termination::Termination;
use crate::envoy::EnvoyCommand;
use crate::ids::EnvoyId;
use crate::time::Moment;

/// A stop that is under way.
#[derive(Serialize, Deserialize)]
pub struct Shutdown {
    since: Moment,
    status: u8,
    at_once: bool,
    /// The Envoy whose clients have been asked to leave.
    draining: Option<EnvoyId>,
}

impl Shutdown {
    pub fn new(now: Moment, status: u8) -> Self {
        Self { since: now, status, at_once: false, draining: None }
    }

    /// A second signal has come, so the stop waits for nothing.
    pub fn hurry(&mut self) {
        self.at_once = true;
    }

    pub fn status(&self) -> u8 {
        self.status
    }

    pub fn is_out_of_time(&self, cx: &mut Context) -> bool {
        self.at_once || cx.due(self.since + cx.settings.shutdown_timeout)
    }

    pub fn reconcile(&mut self, cx: &mut Context, envoys: &mut Envoys, is_gateway: bool) {
        // A child is left to take over, and is then drained in its turn.
        if let Some(serving) = envoys.serving().filter(|envoy| envoy.is_live())
            && self.draining.replace(serving.id()) != Some(serving.id())
        {
            // A sidecar's application still needs its upstreams. A gateway has no application,
            // and most of its listeners are not marked inbound.
            let drain =
                if is_gateway { EnvoyCommand::DrainAll } else { EnvoyCommand::DrainInbound };
            serving.command(cx, drain);
        }
        let delay_is_over = cx.due(self.since + cx.settings.shutdown_delay);
        // A replaced Envoy drains first. The serving one's connections are counted after that.
        let is_alone = envoys.restart().replaced().is_none();
        if self.is_out_of_time(cx)
            || delay_is_over
                && is_alone
                && envoys.all_mut().all(|envoy| envoy.poll_has_no_clients(cx))
        {
            envoys.all_mut().for_each(|envoy| envoy.terminate(cx, Termination::Shutdown));
        }
    }
}
