//! Decides which of Nomad's services to mark, and which marks to take back. This file does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use keeper_core::consul::ConsulError;
use keeper_core::policy::NOMAD_SILENT_AFTER;
use keeper_core::token::Token;
use keeper_host::consul::mark::Mark;

use crate::agents::Nomad;
use crate::data_dir::{Key, SavedService};
use crate::inventory::Inventory;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// An outage of Consul is not the fault of one service, so the pause for an outage does not grow.
const OUTAGE_PAUSE: Duration = Duration::from_secs(2);

/// Why one of Nomad's services gets no mark.
#[derive(Debug, PartialEq)]
pub enum Obstacle {
    /// Nomad would register the service with the old token again.
    NomadRunsOnIt,
    WorkloadToken,
    NomadsTokenIsDead,
    NomadsTokenReadsLess,
    Loss(String),
}

/// What keeps Nomad from moving a service off the `old` tokens, if anything does.
pub fn obstacle(inventory: &Inventory, service: &SavedService, old: &[Token]) -> Option<Obstacle> {
    let owner = inventory.owner_of(service);
    let held = || inventory.nomads_tokens_of(service).filter(|token| old.contains(token));
    let new = owner.map_or(inventory.next_token.as_ref(), Nomad::token);
    let is_weaker = |new| held().any(|old| inventory.lookups.reads_less(new, old));
    if owner.is_some_and(|nomad| held().any(|token| nomad.runs_on(token))) {
        Some(Obstacle::NomadRunsOnIt)
    } else if held().any(|token| inventory.lookups.is_workloads(token)) {
        Some(Obstacle::WorkloadToken)
    } else if owner.and_then(Nomad::token).is_some_and(|own| inventory.lookups.is_dead(own)) {
        Some(Obstacle::NomadsTokenIsDead)
    } else if inventory.has_proxy(service) && new.is_some_and(is_weaker) {
        Some(Obstacle::NomadsTokenReadsLess)
    } else {
        inventory.loss(service).map(Obstacle::Loss)
    }
}

/// The services that a mark would move off the `old` tokens, at no loss.
pub fn due<'a>(inventory: &'a Inventory, old: &[Token]) -> Vec<&'a SavedService> {
    let on_old = |service: &&SavedService| {
        inventory.nomads_tokens_of(service).any(|token| old.contains(token))
    };
    let services = inventory.nomads_services().filter(on_old);
    services.filter(|service| obstacle(inventory, service, old).is_none()).collect()
}

/// Whether the Nomad client has registered anything since its start, or has nothing to register
/// with its own token.
pub fn has_synced(inventory: &Inventory, client: &Nomad) -> bool {
    let mut services = inventory.on_agent_tokens().peekable();
    let is_new = |token: &Option<Token>, written| {
        written > client.agent.began && token.as_ref().is_none_or(|token| client.runs_on(token))
    };
    // A mark rewrites a service too, but only Nomad writes the service's checks.
    services.peek().is_none()
        || services.any(|service| match &service.checks[..] {
            [] => service.mark.is_none() && is_new(&service.token, service.written),
            checks => {
                inventory.loss(service).is_none()
                    && checks.iter().any(|check| is_new(&check.token, check.written))
            }
        })
}

/// A service to mark only to see that Nomad syncs, where nothing else would show that.
pub fn mark_to_show_sync<'a>(inventory: &'a Inventory, old: &[Token]) -> Option<&'a SavedService> {
    let client = inventory.client.as_ref()?;
    let is_needed = !has_synced(inventory, client)
        && !old.iter().any(|token| client.runs_on(token))
        && due(inventory, old).is_empty();
    inventory
        .on_agent_tokens()
        .find(|service| is_needed && obstacle(inventory, service, old).is_none())
}

/// One request about a mark.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Step {
    Mark,
    /// Take the mark back if the service would now lose something.
    Guard,
    Unmark,
}

/// The state of the tries to mark one service.
struct Attempt {
    marked_at: Option<Instant>,
    /// Whether this process has set the mark.
    is_own: bool,
    pause: Duration,
    next: Instant,
    failure: Option<MarkFailure>,
}

/// Why the last mark did not move a service.
#[derive(Clone, PartialEq)]
pub enum MarkFailure {
    Failed(ConsulError),
    Unanswered,
}

/// When to mark each service. Failed tries back off, and a mark that Nomad leaves standing is taken back.
#[derive(Default)]
pub struct Schedule {
    attempts: BTreeMap<Key, Attempt>,
    /// The client's pid, and the token that it will start on. When either changes, every service is
    /// tried again at once.
    nomad: (Option<u32>, Option<Token>),
}

impl Schedule {
    pub fn steps<'a>(
        &mut self,
        inventory: &'a Inventory,
        due: &[&SavedService],
        now: Instant,
    ) -> Vec<(Step, &'a SavedService)> {
        let nomad = (
            inventory.client.as_ref().map(|client| client.agent.pid),
            inventory.next_token.clone(),
        );
        if std::mem::replace(&mut self.nomad, nomad.clone()) != nomad {
            for attempt in self.attempts.values_mut() {
                *attempt = Attempt { is_own: attempt.is_own, ..Attempt::new(now) };
            }
        }
        let due: BTreeSet<&Key> = due.iter().map(|service| &service.key).collect();
        let mut earlier = std::mem::take(&mut self.attempts);
        let mut steps = Vec::new();
        for service in inventory.nomads_services() {
            if service.mark.is_some() || due.contains(&service.key) {
                let mut attempt = earlier.remove(&service.key).unwrap_or_else(|| Attempt::new(now));
                steps.extend(attempt.step(inventory, service, now).map(|step| (step, service)));
                self.attempts.insert(service.key.clone(), attempt);
            }
        }
        steps
    }

    pub fn on_done(
        &mut self,
        key: &Key,
        step: Step,
        result: Result<(), ConsulError>,
        now: Instant,
    ) {
        let Some(attempt) = self.attempts.get_mut(key) else { return };
        match result {
            Ok(()) if step == Step::Mark => {
                attempt.marked_at = Some(now);
                attempt.failure = None;
            }
            Ok(()) | Err(ConsulError::NotRegistered) => {}
            Err(error) => {
                if error.is_outage() {
                    attempt.next = now + OUTAGE_PAUSE;
                } else {
                    attempt.back_off(now);
                }
                attempt.failure = Some(MarkFailure::Failed(error));
            }
        }
    }

    pub fn failure(&self, key: &Key) -> Option<&MarkFailure> {
        self.attempts.get(key)?.failure.as_ref()
    }

    pub fn is_own(&self, key: &Key) -> bool {
        self.attempts.get(key).is_some_and(|attempt| attempt.is_own)
    }

    /// When the next step is due, or the next mark is to be looked at.
    pub fn next(&self) -> Option<Instant> {
        self.attempts.values().map(|attempt| attempt.next).min()
    }
}

impl Attempt {
    fn new(now: Instant) -> Self {
        Self { marked_at: None, is_own: false, pause: FIRST_PAUSE, next: now, failure: None }
    }

    /// The step to take now, for a service that is marked or due for a mark.
    fn step(
        &mut self,
        inventory: &Inventory,
        service: &SavedService,
        now: Instant,
    ) -> Option<Step> {
        let Some(mark) = service.mark else {
            // The mark is gone, and yet the service has not moved.
            if self.marked_at.take().is_some() {
                self.back_off(now);
            }
            self.is_own = now >= self.next;
            return self.is_own.then_some(Step::Mark);
        };
        let since = *self.marked_at.get_or_insert(now);
        let may_lose = inventory.loss(service).is_some()
            || inventory.with_sidecar(service).any(|part| part.has_tag_override);
        if now < self.next {
            None
        } else if now - since < NOMAD_SILENT_AFTER {
            may_lose.then_some(Step::Guard)
        } else if mark == Mark::ByNodeCommand {
            self.pause = self.pause.max(NOMAD_SILENT_AFTER);
            self.failure = Some(MarkFailure::Unanswered);
            Some(Step::Unmark)
        } else {
            // A keeper's mark can stay for ever, since the keeper that set it looks after it.
            self.next = now + NOMAD_SILENT_AFTER;
            may_lose.then_some(Step::Guard)
        }
    }

    fn back_off(&mut self, now: Instant) {
        self.next = now + self.pause;
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
    }
}
