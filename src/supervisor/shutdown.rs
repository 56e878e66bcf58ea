//! Stopping: drain, wait for the connections, then end every Envoy.

use std::time::Instant;

use super::context::Context;
use super::generations::{Generations, Restart};
use super::protocol::{EnvoyCommand, EnvoyId};

pub struct Stop {
    since: Instant,
    pub status: u8,
    /// A second signal came.
    pub at_once: bool,
    drained: Option<EnvoyId>,
}

impl Stop {
    pub fn new(now: Instant, status: u8) -> Self {
        Self { since: now, status, at_once: false, drained: None }
    }

    pub fn out_of_time(&self, cx: &mut Context) -> bool {
        self.at_once || cx.due(self.since + cx.settings.shutdown_timeout)
    }

    /// Tells whether every Envoy has gone.
    pub fn advance(&mut self, cx: &mut Context, generations: &mut Generations) -> bool {
        // A newcomer is left to finish, since it may already own the listeners. Then it drains too.
        if let Some(envoy) =
            generations.serving.as_ref().filter(|it| it.live && self.drained != Some(it.id))
        {
            self.drained = Some(envoy.id);
            envoy.order(cx, EnvoyCommand::DrainInbound);
        }
        let delay_over = cx.due(self.since + cx.settings.shutdown_delay);
        // A draining Envoy ends by itself, and only then is the serving one's count worth taking.
        let alone = !matches!(generations.beside, Restart::Draining { .. });
        if self.out_of_time(cx)
            || delay_over && alone && generations.all_mut().all(|envoy| envoy.is_empty(cx))
        {
            for envoy in generations.all_mut() {
                let order = if envoy.live { EnvoyCommand::End } else { EnvoyCommand::Kill };
                envoy.dismiss(cx, order, "was stopped with the keeper");
            }
        }
        generations.all_mut().next().is_none()
    }
}
