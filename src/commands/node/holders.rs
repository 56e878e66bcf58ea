//! Who on this node still holds a token, or may. What is not known counts as a holder.

use serde::Serialize;

use super::{Keeper, short};
use crate::consul::data_dir::{Registrations, SavedService};
use crate::model::proxy::{nomad_allocation, nomad_service};
use crate::model::status::{Status, StreamState};
use crate::model::text::one_line;
use crate::model::token::Token;
use crate::node::allocations::Allocations;
use crate::node::processes::{Processes, is_keeper};
use crate::node::socket::{Place, SocketError};

const RESTART_NOMAD: &str = "restart Nomad with the new token";

/// One reason why the token may not be deleted yet.
#[derive(PartialEq, Serialize)]
pub struct Holder {
    pub kind: HolderKind,
    /// The ID of the service or the check, where there is one.
    pub id: Option<String>,
    pub name: String,
    /// What was seen, and what to do.
    pub detail: String,
}

/// What holds the token.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum HolderKind {
    Stream,
    Service,
    Check,
    Agent,
    Unknown,
}

impl Holder {
    fn new(kind: HolderKind, id: Option<&str>, name: String, detail: impl Into<String>) -> Self {
        Self { kind, id: id.map(one_line), name: one_line(&name), detail: detail.into() }
    }

    pub fn unknown(name: &str, detail: String) -> Self {
        Self::new(HolderKind::Unknown, None, name.into(), detail)
    }

    /// A service or a check that the agent has, but not in its data folder.
    pub fn unsaved(id: &str) -> Self {
        let detail = "it is not in the agent's data folder, so its token cannot be seen. If the agent's \
                      configuration defines it with another token, name it with --ignore";
        Self::new(HolderKind::Unknown, Some(id), id.into(), detail)
    }
}

/// All that was seen of the node at one moment.
pub struct Survey<'a> {
    pub old: &'a [Token],
    pub registrations: &'a Registrations,
    pub keepers: &'a [Keeper],
    pub allocations: Option<&'a Allocations>,
    pub processes: &'a Processes,
}

impl Survey<'_> {
    pub fn holders(&self) -> Vec<Holder> {
        let mut holders = self.agents();
        holders.extend(self.registrations());
        let proxies = self.registrations.services.iter().filter(|service| service.is_proxy);
        holders.extend(proxies.filter_map(|proxy| self.unseen_stream(proxy)));
        holders.extend(self.keepers.iter().filter_map(|keeper| self.keepers_stream(keeper)));
        holders
    }

    fn is_old(&self, token: Option<&Token>) -> bool {
        token.is_some_and(|token| self.old.contains(token))
    }

    fn agents(&self) -> Vec<Holder> {
        let nomads =
            self.processes.nomad_tokens.iter().filter(|(_, token)| self.is_old(Some(token)));
        let mut holders: Vec<Holder> = nomads
            .map(|(pid, _)| {
                let detail = format!("it runs on the old token; {RESTART_NOMAD}");
                Holder::new(HolderKind::Agent, None, format!("Nomad (pid {pid})"), detail)
            })
            .collect();
        if self.registrations.agent_tokens.iter().any(|token| self.is_old(Some(token))) {
            let detail =
                "the old token is one of its own; replace it with `consul acl set-agent-token`";
            holders.push(Holder::new(HolderKind::Agent, None, "Consul".into(), detail));
        }
        holders
    }

    /// The services that Nomad must register again, as they or their proxies or checks are on the token.
    pub fn for_nomad(&self) -> Vec<&SavedService> {
        let Registrations { services, checks, .. } = self.registrations;
        let on_old = services.iter().filter(|it| self.is_old(it.token.as_ref())).map(|it| &it.id);
        let checked =
            checks.iter().filter(|it| self.is_old(it.token.as_ref())).map(|it| &it.service_id);
        let ids: Vec<&str> = on_old.chain(checked).map(|id| nomad_service(id)).collect();
        services
            .iter()
            .filter(|service| is_nomads(&service.id) && ids.contains(&service.id.as_str()))
            .collect()
    }

    fn registrations(&self) -> Vec<Holder> {
        let remedy = |service_id: &str| {
            if is_nomads(service_id) {
                format!("Nomad registers it again within 30 s; if this lasts, {RESTART_NOMAD}")
            } else {
                "Nomad did not register it; register it again with another token".into()
            }
        };
        let Registrations { services, checks, .. } = self.registrations;
        let mut holders = Vec::new();
        for service in services.iter().filter(|service| self.is_old(service.token.as_ref())) {
            holders.push(Holder::new(
                HolderKind::Service,
                Some(&service.id),
                describe(service),
                remedy(&service.id),
            ));
        }
        for check in checks.iter().filter(|check| self.is_old(check.token.as_ref())) {
            let service = self.registrations.service(&check.service_id);
            // Nomad moves a service's checks along with it, so one line does for all.
            if is_nomads(&check.service_id)
                && service.is_some_and(|it| self.is_old(it.token.as_ref()))
            {
                continue;
            }
            let name = format!("{} of {}", check.id, service.map_or("the node".into(), describe));
            holders.push(Holder::new(
                HolderKind::Check,
                Some(&check.id),
                name,
                remedy(&check.service_id),
            ));
        }
        holders
    }

    /// The stream of a registered proxy for which no keeper vouches.
    fn unseen_stream(&self, proxy: &SavedService) -> Option<Holder> {
        let holder = |kind, detail: String| {
            Some(Holder::new(kind, Some(&proxy.id), describe(proxy), detail))
        };
        let is_vouched_for = |keeper: &Keeper| {
            keeper.runs(&proxy.id) && keeper.pid.is_some_and(|pid| is_keeper(pid, &keeper.place))
        };
        if self.keepers.iter().any(is_vouched_for) {
            return None;
        }
        let Some(allocation) = nomad_allocation(&proxy.id) else {
            let detail = "no keeper answers for it, so its stream's token cannot be seen. Run it under \
                          the keeper's unit, or restart it on another token and name it with --ignore";
            return holder(HolderKind::Unknown, detail.into());
        };
        let bootstraps = self.allocations.map(|all| all.bootstraps(allocation)).unwrap_or_default();
        let bare =
            bootstraps.into_iter().find(|it| it.proxy_id == proxy.id).and_then(|bootstrap| {
                let place =
                    Place { allocation: Some(allocation.into()), task: bootstrap.task.clone() };
                let envoys = self.processes.bare_envoys.iter().filter(|(at, _)| *at == place);
                Some((envoys.map(|(_, started)| *started).min()?, bootstrap))
            });
        let allocation = one_line(short(allocation));
        let silent = self.keepers.iter().find(|keeper| keeper.may_run(&proxy.id, &proxy.name));
        match (bare, silent.and_then(|keeper| keeper.status.as_ref().err())) {
            // Envoy reads its bootstrap once, and this one has not changed since.
            (Some((started, bootstrap)), _)
                if started > bootstrap.written && !self.is_old(bootstrap.token.as_ref()) =>
            {
                None
            }
            (Some((_, bootstrap)), _) => {
                let command =
                    format!("nomad alloc restart -task {} {allocation}", one_line(&bootstrap.task));
                let detail = format!(
                    "its Envoy has no keeper, and may hold the token; {RESTART_NOMAD}, then run `{command}`"
                );
                holder(HolderKind::Stream, detail)
            }
            (None, Some(error)) => {
                let detail = format!(
                    "its keeper does not answer ({error}); if this lasts, run `nomad alloc restart {allocation}`"
                );
                holder(HolderKind::Unknown, detail)
            }
            (None, None) => {
                let detail = format!(
                    "no keeper is seen to run it. It may be starting, or its keeper may be too old to have a \
                     socket; if this lasts, run `nomad alloc restart {allocation}`"
                );
                holder(HolderKind::Unknown, detail)
            }
        }
    }

    fn keepers_stream(&self, keeper: &Keeper) -> Option<Holder> {
        let Place { allocation, task } = &keeper.place;
        let name =
            allocation.as_ref().map_or(task.clone(), |id| format!("{task} in {}", short(id)));
        let status = match &keeper.status {
            Ok(status) => status,
            Err(SocketError::Closed) => return None,
            Err(error) => {
                // The proxy's own line covers it.
                let is_covered = self
                    .registrations
                    .services
                    .iter()
                    .any(|it| it.is_proxy && keeper.may_run(&it.id, &it.name));
                let detail = format!(
                    "{error}; remove it if it is no keeper's socket, or else restart that task"
                );
                return (!is_covered).then(|| Holder::unknown(&name, detail));
            }
        };
        let detail = self.why_stream_holds(status, allocation.is_some())?;
        Some(Holder::new(HolderKind::Stream, status.proxy_id.as_deref(), name, detail))
    }

    fn why_stream_holds(&self, status: &Status, under_nomad: bool) -> Option<String> {
        let is_old = |sha256: &String| self.old.iter().any(|old| old.to_string() == *sha256);
        let health = (!status.conditions.is_empty())
            .then(|| format!(". It says: {}", one_line(&status.health.detail)));
        let health = health.unwrap_or_default();
        if let Some(active) = status.active_token.as_ref().filter(|active| is_old(&active.sha256)) {
            let remedy = if under_nomad { RESTART_NOMAD } else { "write the new token there" };
            Some(format!(
                "it is on the old token, from {}; {remedy}{health}",
                one_line(&active.source)
            ))
        } else if status.stream.state != StreamState::Answered {
            Some(format!("Consul has not answered it on another token yet{health}"))
        } else if status.generations.iter().filter_map(|envoy| envoy.token.as_ref()).any(is_old) {
            Some("its bootstrap template uses the old token outside xDS; wait for its hot restart, or restart it".into())
        } else {
            None
        }
    }
}

/// Nomad's own services count too: `_nomad-client-…` and `_nomad-server-…`.
fn is_nomads(service_id: &str) -> bool {
    service_id.starts_with("_nomad-")
}

fn describe(service: &SavedService) -> String {
    let what = if service.is_proxy { "the proxy of " } else { "" };
    match nomad_allocation(&service.id) {
        Some(allocation) => format!("{what}{} in {}", service.name, short(allocation)),
        None => service.id.clone(),
    }
}
