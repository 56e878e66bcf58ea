//! The registrations that are on a token which they should leave, and what moves each.

use keeper_core::consul::ConsulError;
use keeper_core::json::label;
use keeper_core::text::one_line;
use keeper_core::token::Token;
use keeper_host::consul::acl::Reads;
use keeper_host::nomad::is_nomads;

use crate::agents::Nomad;
use crate::data_dir::SavedService;
use crate::inventory::{Inventory, TokenKind, name_of};
use crate::marks::{self, MarkFailure, Obstacle, Schedule};

pub const RESTART_NOMAD: &str = "restart Nomad with the new token";
pub const NOMAD_IS_DOWN: &str =
    "no client is seen to run; start it, and run this on its host as root";
pub const CONSUL_IS_UNSEEN: &str = "no agent is seen to use that data folder, so its configuration cannot \
                                    be read; run this on its host as root, and check --consul-data-dir";
pub const TOKEN_IS_HIDDEN: &str = "its services are on a token that is in none of its arguments, its \
                                   environment and its files; restart it, and run this as root";
pub const BY_HAND: &str = "Nomad did not register it; register it again with another token";

/// A service, or a check of the node, that is on a dead or a superseded token.
pub struct Stale<'a> {
    /// The ID of the service or the check, or the name of the Consul file that defines it.
    pub id: &'a str,
    pub name: String,
    pub kind: TokenKind,
    pub token: Token,
    /// The remedy is `None` if a mark is all that it takes.
    pub remedy: Option<String>,
}

impl Stale<'_> {
    pub fn advice(&self) -> String {
        let mark = "run `envoy-keeper node release`, or enable envoy-keeper-node.service";
        let remedy = self.remedy.as_deref().unwrap_or(mark);
        format!("it is on the {} token {}; {remedy}", label(self.kind), self.token)
    }
}

pub fn stale<'a>(inventory: &'a Inventory, schedule: &Schedule) -> Vec<Stale<'a>> {
    let services =
        inventory.services_by_token().into_iter().filter_map(|(service, kind, token)| {
            let token = token.filter(|_| kind >= TokenKind::Superseded)?;
            let (remedy, may_clear) = remedy(inventory, service, token, schedule);
            let has_failed =
                inventory.parent_of(service).and_then(|parent| schedule.failure(&parent.key));
            let remedy = (!may_clear || has_failed.is_some()).then_some(remedy);
            let id = &service.key.id;
            let token = token.clone();
            Some(Stale { id, name: name_of(service), kind, token, remedy })
        });
    let earlier = inventory.earlier_tokens();
    let checks = inventory.registrations.other_checks.iter().filter_map(|check| {
        let kind = inventory.kind_of(check.token.as_ref(), None, &earlier);
        let token = check.token.as_ref().filter(|_| kind >= TokenKind::Superseded)?;
        let name = format!("the check {}", one_line(&check.key.id));
        Some(Stale {
            id: &check.key.id,
            name,
            kind,
            token: token.clone(),
            remedy: Some(BY_HAND.into()),
        })
    });
    let configured = inventory.dead_in_configuration().into_iter().map(|(id, token)| {
        let remedy = Some("replace it there, and restart Consul".into());
        Stale {
            id,
            name: format!("a service or a check in {id}"),
            kind: TokenKind::Dead,
            token,
            remedy,
        }
    });
    services.chain(checks).chain(configured).collect()
}

/// What moves a service off `old`, and whether that happens by itself.
pub fn remedy(
    inventory: &Inventory,
    service: &SavedService,
    old: &Token,
    schedule: &Schedule,
) -> (String, bool) {
    let permanent = |remedy: &str| (remedy.to_owned(), false);
    let Some(parent) = inventory.parent_of(service) else {
        return permanent(if is_nomads(&service.key.id) {
            "its service is gone; remove it with `consul services deregister`"
        } else {
            BY_HAND
        });
    };
    if !inventory.nomads_tokens_of(parent).any(|token| token == old) {
        return permanent(
            "Nomad did not register one of its checks; register that with another token",
        );
    }
    // Until a registration is on the token in Nomad's file, nothing shows that Nomad has read that
    // file.
    let is_unread =
        |nomad: &&Nomad| !inventory.registrations.tokens().any(|token| nomad.runs_on(token));
    if let Some(file) =
        inventory.owner_of(parent).filter(is_unread).and_then(Nomad::changed_token_file)
    {
        return permanent(&format!("{file} has changed since Nomad read it; restart Nomad"));
    }
    let obstacle = marks::obstacle(inventory, parent, std::slice::from_ref(old));
    match (obstacle, schedule.failure(&parent.key)) {
        (Some(Obstacle::NomadRunsOnIt), _)
            if inventory.owner_of(parent).is_some_and(Nomad::has_no_token) =>
        {
            permanent("Nomad works on Consul's default token; give Consul the new one")
        }
        (Some(Obstacle::NomadRunsOnIt), _) => permanent(RESTART_NOMAD),
        (Some(Obstacle::WorkloadToken), _) => {
            permanent("that is its workload token; replace it with `nomad alloc stop`")
        }
        (Some(Obstacle::NomadsTokenIsDead), _) => permanent("restart Nomad with a live token"),
        (Some(Obstacle::NomadsTokenReadsLess), _) => permanent(&format!(
            "Nomad's new token {}, or move them with `nomad alloc stop`",
            Reads::HIDES_ENDPOINTS
        )),
        (Some(Obstacle::Loss(loss)), _) => (loss, false),
        (None, Some(MarkFailure::Failed(ConsulError::NotAttempted(loss)))) => (loss.clone(), true),
        (None, Some(MarkFailure::Failed(error))) if error.is_outage() => {
            (format!("cannot ask Nomad for it: {error}; check the agent"), true)
        }
        (None, Some(MarkFailure::Failed(error))) if error.has_status(403) => permanent(&format!(
            "cannot ask Nomad for it: {error}; give --token-file a token with service:write"
        )),
        (None, Some(MarkFailure::Failed(error))) => permanent(&format!(
            "cannot ask Nomad for it: {error}; replace it with `nomad alloc stop`"
        )),
        (None, _) if inventory.owner_of(parent).is_none() => {
            permanent("start Nomad with the new token")
        }
        (None, Some(MarkFailure::Unanswered)) => permanent(
            "Nomad does not register it again; read Nomad's log, or replace it with `nomad alloc stop`",
        ),
        (None, None) => ("Nomad registers it again within 30 s of a mark".into(), true),
    }
}

/// Says so if `token`, which the command was given, is in Nomad's environment to no effect.
pub fn overridden_token(inventory: &Inventory, token: Option<&Token>) -> Option<String> {
    let source = inventory.client.as_ref()?.overrides(token?)?;
    Some(format!(
        "Nomad ignores its CONSUL_HTTP_TOKEN, because there is a token in {source} too; \
         remove that one, and restart Nomad"
    ))
}
