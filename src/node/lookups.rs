//! What Consul has said of each token on the node. It is asked again only now and then.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::in_turns;
use crate::consul::acl::TokenInfo;
use crate::consul::client::Consul;
use crate::model::consul::ConsulError;
use crate::model::token::Token;

const RECHECK_AFTER: Duration = Duration::from_secs(2);
/// There is one for each service, and they die only by mistake.
const RECHECK_WORKLOADS_AFTER: Duration = Duration::from_secs(60);
/// The most that one look asks about again, so that a large node is no burden on the servers.
const MAX_RECHECKS: usize = 64;

/// What is known of one token.
#[derive(Clone)]
pub struct Lookup {
    pub is_dead: bool,
    /// From the last time that Consul knew it.
    pub info: TokenInfo,
    pub asked: Instant,
}

#[derive(Clone, Default)]
pub struct Lookups(pub HashMap<Token, Lookup>);

impl Lookups {
    /// Forgets all but `tokens`, and asks about those that are new or due. Returns one failure.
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
            async move { (by(deadline, consul.describe(Some(&token))).await, token) }
        });
        let mut outcome = Ok(());
        for (answer, token) in in_turns(requests).await {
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

    /// `None` if Consul could not be asked.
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

/// Gives up on a request to Consul at `deadline`.
pub async fn by<T>(
    deadline: Instant,
    request: impl Future<Output = Result<T, ConsulError>>,
) -> Result<T, ConsulError> {
    let late = || ConsulError::Unreachable("the agent does not answer in time".into());
    if Instant::now() >= deadline {
        return Err(late());
    }
    timeout_at(deadline, request).await.unwrap_or_else(|_| Err(late()))
}
