//! Remembers what Consul has said of each token on the node, and asks again only now and then.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use tokio::time::Instant;

use super::requests::{in_batches, until};
use crate::consul::acl::TokenInfo;
use crate::consul::client::Consul;
use crate::model::consul::ConsulError;
use crate::model::token::Token;

const RECHECK_AFTER: Duration = Duration::from_secs(2);
/// Workload tokens are asked about rarely, since each service has one, and they die only by
/// mistake.
const RECHECK_WORKLOADS_AFTER: Duration = Duration::from_secs(60);
/// One look asks again about at most this many tokens, so that a large node is no burden on the
/// servers.
const MAX_RECHECKS: usize = 64;

/// What is known of one token.
#[derive(Clone)]
pub struct Lookup {
    pub is_dead: bool,
    /// What Consul said of the token when it last knew it.
    pub info: TokenInfo,
    pub asked: Instant,
}

#[derive(Clone, Default)]
pub struct Lookups(pub HashMap<Token, Lookup>);

impl Lookups {
    /// Forgets all but `tokens`, and asks about the tokens that are new or due. If several requests
    /// fail, one of their errors is returned.
    pub async fn refresh(
        &mut self,
        consul: &Consul,
        tokens: &HashSet<&Token>,
        deadline: Instant,
    ) -> Result<(), ConsulError> {
        self.0.retain(|token, _| tokens.contains(token));
        let is_due = |lookup: &Lookup| {
            let is_rare = lookup.info.is_workloads;
            lookup.asked.elapsed() >= if is_rare { RECHECK_WORKLOADS_AFTER } else { RECHECK_AFTER }
        };
        let mut due: Vec<_> = self.0.iter().filter(|(_, lookup)| is_due(lookup)).collect();
        due.sort_by_key(|(_, lookup)| (lookup.info.is_workloads, lookup.asked));
        let new = tokens.iter().copied().filter(|token| !self.0.contains_key(token));
        let asked = due.into_iter().take(MAX_RECHECKS).map(|(token, _)| token).chain(new);
        let requests = asked.map(|token| {
            let (consul, token) = (consul.clone(), token.clone());
            async move { (until(deadline, consul.describe(Some(&token))).await, token) }
        });
        let mut outcome = Ok(());
        for (answer, token) in in_batches(requests).await {
            match answer {
                Ok(found) => {
                    let is_dead = found.is_none();
                    let info = found.or(self.0.remove(&token).map(|last| last.info));
                    let (info, asked) = (info.unwrap_or_default(), Instant::now());
                    self.0.insert(token, Lookup { is_dead, info, asked });
                }
                Err(error) => outcome = Err(error),
            }
        }
        outcome
    }

    pub fn is_live(&self, token: &Token) -> bool {
        self.0.get(token).is_some_and(|lookup| !lookup.is_dead)
    }

    pub fn is_dead(&self, token: &Token) -> bool {
        self.0.get(token).is_some_and(|lookup| lookup.is_dead)
    }

    /// What Consul said of a token, or `None` if Consul could not be asked.
    pub fn info(&self, token: &Token) -> Option<&TokenInfo> {
        self.0.get(token).map(|lookup| &lookup.info)
    }

    pub fn accessor_id(&self, token: &Token) -> Option<&str> {
        self.info(token)?.accessor_id.as_deref()
    }

    pub fn is_workloads(&self, token: &Token) -> bool {
        self.info(token).is_some_and(|info| info.is_workloads)
    }
}
