//! Remembers what Consul has said of each token on the node, and asks again only now and then.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use keeper_core::consul::ConsulError;
use keeper_core::token::Token;
use keeper_host::consul::acl::TokenInfo;
use keeper_host::consul::client::Consul;
use tokio::time::Instant;

use crate::requests::{in_batches, until};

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

impl Lookup {
    fn is_due(&self) -> bool {
        let is_rare = self.info.is_workloads;
        self.asked.elapsed() >= if is_rare { RECHECK_WORKLOADS_AFTER } else { RECHECK_AFTER }
    }
}

#[derive(Clone, Default)]
pub struct Lookups {
    pub known: HashMap<Token, Lookup>,
    /// The tokens in the proxies' bootstraps, which not every look reads.
    kept: HashSet<Token>,
}

impl Lookups {
    /// Forgets the tokens that are no longer on the node.
    pub fn keep_only(&mut self, tokens: &HashSet<&Token>) {
        self.known.retain(|token, _| tokens.contains(token) || self.kept.contains(token));
    }

    pub fn keep_too(&mut self, tokens: Vec<Token>) {
        self.kept = tokens.into_iter().collect();
    }

    /// Asks about those of `tokens` that are new, and about the known tokens that are due. Returns
    /// the requests that failed.
    pub async fn refresh(
        &mut self,
        consul: &Consul,
        tokens: &[Token],
        deadline: Instant,
    ) -> Vec<(Token, ConsulError)> {
        let mut due: Vec<_> = self.known.iter().filter(|(_, lookup)| lookup.is_due()).collect();
        due.sort_by_key(|(_, lookup)| (lookup.info.is_workloads, lookup.asked));
        let new: HashSet<&Token> =
            tokens.iter().filter(|token| !self.known.contains_key(token)).collect();
        let asked = due.into_iter().take(MAX_RECHECKS).map(|(token, _)| token).chain(new);
        let requests = asked.map(|token| {
            let consul = consul.clone();
            let token = token.clone();
            async move { (until(deadline, describe(&consul, &token)).await, token) }
        });
        let mut failures = Vec::new();
        for (answer, token) in in_batches(requests).await {
            match answer {
                Ok(found) => self.note(token, found),
                Err(error) => failures.push((token, error)),
            }
        }
        failures
    }

    /// Whether Consul says that one token is dead. If it cannot be asked, its last word stands.
    pub async fn ask_if_dead(&mut self, consul: &Consul, token: &Token, deadline: Instant) -> bool {
        if self.known.get(token).is_none_or(Lookup::is_due)
            && let Ok(found) = until(deadline, describe(consul, token)).await
        {
            self.note(token.clone(), found);
        }
        self.is_dead(token)
    }

    fn note(&mut self, token: Token, found: Option<TokenInfo>) {
        let is_dead = found.is_none();
        let info = found.or(self.known.remove(&token).map(|last| last.info)).unwrap_or_default();
        self.known.insert(token, Lookup { is_dead, info, asked: Instant::now() });
    }

    /// A token that Nomad ran on is never a workload's, and neither is another from the same login.
    pub fn note_agents(&mut self, nomads: &[Token]) {
        let logins: Vec<String> =
            nomads.iter().filter_map(|token| self.info(token)?.login.clone()).collect();
        for (token, Lookup { info, .. }) in &mut self.known {
            let is_same_login = info.login.as_ref().is_some_and(|login| logins.contains(login));
            info.is_workloads &= !is_same_login && !nomads.contains(token);
        }
    }

    pub fn is_live(&self, token: &Token) -> bool {
        self.known.get(token).is_some_and(|lookup| !lookup.is_dead)
    }

    pub fn is_dead(&self, token: &Token) -> bool {
        self.known.get(token).is_some_and(|lookup| lookup.is_dead)
    }

    /// What Consul said of a token, or `None` if Consul could not be asked.
    pub fn info(&self, token: &Token) -> Option<&TokenInfo> {
        self.known.get(token).map(|lookup| &lookup.info)
    }

    pub fn accessor_id(&self, token: &Token) -> Option<&str> {
        self.info(token)?.accessor_id.as_deref()
    }

    /// Whether a proxy would lose endpoints by moving from `old` to `new`.
    pub fn reads_less(&self, new: &Token, old: &Token) -> bool {
        let reads = |token| self.info(token)?.reads;
        reads(new).zip(reads(old)).is_some_and(|(new, old)| new.lacks_some_of(old))
    }

    pub fn is_workloads(&self, token: &Token) -> bool {
        self.info(token).is_some_and(|info| info.is_workloads)
    }
}

async fn describe(consul: &Consul, token: &Token) -> Result<Option<TokenInfo>, ConsulError> {
    let Some(mut info) = consul.describe(token).await? else { return Ok(None) };
    if info.accessor_id.is_some() && !info.is_workloads {
        info.reads = consul.reads(Some(token)).await.ok();
    }
    Ok(Some(info))
}
