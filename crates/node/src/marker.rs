//! Sets marks and takes them back. The `node` commands write to Consul only through this file.

use std::time::{Duration, Instant};

use keeper_core::consul::ConsulError;
use keeper_core::token::Token;
use keeper_host::consul::client::Consul;
use keeper_host::consul::mark::Mark;
use keeper_host::consul::registration::Registrar;

use crate::data_dir::{Key, SavedService};
use crate::inventory::Inventory;
use crate::marks::{Schedule, Step};
use crate::requests::{in_batches, until};

/// How long one round may take. The services that are left then come in the next round.
const ROUND_TIMEOUT: Duration = Duration::from_secs(20);

/// Carries out what `schedule` asks for now, and returns how many services it has marked.
pub async fn mark(
    consul: &Consul,
    inventory: &Inventory,
    due: &[&SavedService],
    schedule: &mut Schedule,
) -> usize {
    let steps = schedule.steps(inventory, due, Instant::now());
    let mut marked = 0;
    for (key, step, result) in take_all(consul, inventory, steps).await {
        marked += usize::from(step == Step::Mark && result.is_ok());
        schedule.on_done(&key, step, result, Instant::now());
    }
    marked
}

/// Takes back the `node` commands' marks from the `chosen` services, and returns how many stay.
pub async fn unmark(
    consul: &Consul,
    inventory: &Inventory,
    chosen: impl Fn(&Key) -> bool,
) -> usize {
    let marked =
        inventory.nomads_services().filter(|service| service.mark == Some(Mark::ByNodeCommand));
    let steps = marked
        .filter(|service| chosen(&service.key))
        .map(|service| (Step::Unmark, service))
        .collect();
    let results = take_all(consul, inventory, steps).await;
    let stays = |result| !matches!(result, Ok(()) | Err(ConsulError::NotRegistered));
    results.into_iter().filter_map(|(.., result)| stays(result).then_some(())).count()
}

async fn take_all(
    consul: &Consul,
    inventory: &Inventory,
    steps: Vec<(Step, &SavedService)>,
) -> Vec<(Key, Step, Result<(), ConsulError>)> {
    let deadline = tokio::time::Instant::now() + ROUND_TIMEOUT;
    let requests = steps.into_iter().map(|(step, service)| {
        let consul = consul.in_namespace(service.key.namespace.as_deref());
        let tokens = writers(inventory, service);
        let service = service.clone();
        async move {
            let result = until(deadline, take(&consul, step, &service, &tokens)).await;
            (service.key, step, result)
        }
    });
    in_batches(requests).await
}

/// The tokens to write with, best first. The service's own token comes first, since a write with it
/// leaves the service on that token. Only Nomad then moves the service, and a mark that is taken
/// back changes nothing.
fn writers(inventory: &Inventory, service: &SavedService) -> Vec<Option<Token>> {
    let nomads = inventory.owner_of(service).and_then(|nomad| nomad.token());
    let all = [service.token.as_ref(), nomads, inventory.token.as_ref()].into_iter();
    let usable = all.enumerate().filter(|(rank, token)| match token {
        Some(token) => !inventory.lookups.is_dead(token),
        // The service is on the agent's default token.
        None => *rank == 0,
    });
    usable.map(|(_, token)| token.cloned()).collect()
}

async fn take(
    consul: &Consul,
    step: Step,
    service: &SavedService,
    tokens: &[Option<Token>],
) -> Result<(), ConsulError> {
    // If Nomad has just moved the service, a write with the earlier token would move it back.
    if !service.is_unchanged() {
        return Err(ConsulError::NotRegistered);
    }
    let mut result = Err(ConsulError::Status { status: 403, message: "ACL not found".into() });
    for token in tokens {
        let registrar = Registrar { consul, token: token.as_ref() };
        let id = &service.key.id;
        result = match step {
            Step::Mark => registrar.mark(id, Mark::ByNodeCommand).await,
            Step::Guard => registrar.keep_mark(id).await.map(drop),
            Step::Unmark => registrar.unmark(id).await,
        };
        if !result.as_ref().is_err_and(|error| error.has_status(403)) {
            break;
        }
    }
    result
}
