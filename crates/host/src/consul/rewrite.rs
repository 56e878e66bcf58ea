//! Writes a registration that somebody else owns, and undoes what the write has overwritten.
//!
//! The agent's API has no check-and-set, and a write can be slow to arrive. So the registration is
//! watched for as long as the write is under way. Whatever its owner did meanwhile is done again.

use std::time::Duration;

use keeper_core::consul::ConsulError;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::defaults::keeps_all;
use super::registration::Registrar;

/// `consul reload` removes every service and check for a moment (Consul 1.8.7,
/// `reloadConfigInternal` in `agent/agent.go`), so nothing counts as gone at first sight.
pub const RELOAD_GAP: Duration = Duration::from_millis(200);
/// The pause between two looks at a service that is not there, for which no query can block.
const LOOK_AGAIN: Duration = Duration::from_millis(10);
const MAX_ROUNDS: usize = 8;

/// A service as the agent shows it. `None` is one that is not registered.
type Shown = Option<Value>;

/// What the owner did while a write was under way.
enum OwnersChange {
    Edited(Value),
    Removed,
    /// The service was missing too briefly to tell its removal from a reload.
    MaybeRemoved,
}

impl Registrar<'_> {
    /// Takes the service `id`, which the agent has just `shown`, to `change(wanted)`, or removes it
    /// if nothing is `wanted`. Each later edit or removal by its owner takes the place of `wanted`.
    /// `was_removed` decides about a service that was missing for only a moment before the write.
    ///
    /// Returns the last write, or `None` if the service is gone.
    pub async fn rewrite(
        &self,
        id: &str,
        mut shown: Shown,
        mut wanted: Shown,
        change: impl AsyncFn(Value) -> Result<Value, ConsulError>,
        was_removed: impl AsyncFn() -> bool,
    ) -> Result<Shown, ConsulError> {
        for _ in 0..MAX_ROUNDS {
            let written = match wanted {
                Some(service) => Some(self.with_catalogs_tags(change(service).await?).await?),
                None => None,
            };
            let now = self.get(id).await?;
            if now != shown {
                if now.is_none() {
                    return Ok(None);
                }
                shown = now.clone();
                wanted = now;
                continue;
            }
            let mut owners_change = None;
            let result = tokio::select! {
                biased;
                never = self.watch(id, &shown, &written, &mut owners_change) => match never {},
                result = self.write(id, written.as_ref()) => result,
            };
            wanted = match owners_change {
                Some(OwnersChange::Edited(service)) => Some(service),
                Some(OwnersChange::Removed) => None,
                Some(OwnersChange::MaybeRemoved) if was_removed().await => None,
                _ => return result.map(|()| written),
            };
            shown = self.get(id).await?;
            if !is_alike(&shown, &written) {
                // The write has failed, or the owner's came after it.
                result?;
                return Ok(shown.and(written));
            }
            if wanted.is_none() && shown.is_none() {
                return Ok(None);
            }
        }
        Err(ConsulError::NotAttempted("something else keeps changing it".into()))
    }

    /// Notes the last state of the service that is neither `before` nor the keeper's own.
    async fn watch(
        &self,
        id: &str,
        before: &Shown,
        written: &Shown,
        owners_change: &mut Option<OwnersChange>,
    ) -> std::convert::Infallible {
        let mut last = before.clone();
        // A query that has begun to block waits for the end of a reload (Consul 1.8.7,
        // `LocalBlockingQuery` in `agent/agent.go`). So the time counts from the start of the query
        // that missed the service.
        let mut asked_at = Instant::now();
        loop {
            if last.is_some() {
                asked_at = Instant::now();
            }
            let Ok(now) = self.get_after(id, last.as_ref()).await else {
                sleep(RELOAD_GAP).await;
                continue;
            };
            match &now {
                _ if now == *before => *owners_change = None,
                _ if is_alike(&now, written) => {}
                Some(service) => *owners_change = Some(OwnersChange::Edited(service.clone())),
                None if asked_at.elapsed() < RELOAD_GAP => {
                    *owners_change = Some(OwnersChange::MaybeRemoved);
                }
                None => *owners_change = Some(OwnersChange::Removed),
            }
            if now == last {
                sleep(LOOK_AGAIN).await;
            }
            last = now;
        }
    }
}

/// Whether the agent shows what was written, as far as it shows a write unchanged. The keeper's key
/// in `Meta` tells most of its writes from the owner's.
fn is_alike(shown: &Shown, written: &Shown) -> bool {
    let (Some(shown), Some(written)) = (shown, written) else { return shown == written };
    ["Meta", "Tags", "Address", "Port", "Weights"].into_iter().all(|field| {
        keeps_all(&shown[field], &written[field]) && keeps_all(&written[field], &shown[field])
    })
}
