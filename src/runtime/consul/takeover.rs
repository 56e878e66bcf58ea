//! Moves a proxy to the keeper's token, and removes that proxy when its service has gone.
//!
//! The agent fetches endpoints and intentions with the token that registered the proxy
//! (Consul 1.8.7, `agent/proxycfg/manager.go`), and tells the mesh of the application's health
//! through the proxy's alias check. So the service itself is never written, and cannot come back by
//! the keeper's doing.

use std::time::Duration;

use keeper_core::consul::{ConsulError, InCatalog, Takeover};
use keeper_core::json::items;
use keeper_core::proxy::nomad_service;
use keeper_host::consul::acl::Reads;
use keeper_host::consul::agent::Check;
use keeper_host::consul::defaults::{CentralDefaults, keeps_all};
use keeper_host::consul::registration::Registrar;
use keeper_host::consul::rewrite::RELOAD_GAP;
use keeper_host::nomad::is_nomads;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::sidecar_checks::{SidecarChecks, destination};

/// In a proxy's `Meta`, the fingerprint of the token that a keeper has moved it to. It outlasts the
/// keeper, and goes when the proxy's owner registers it again.
const TAKEOVER_KEY: &str = "envoy-keeper-takeover";
/// In `Meta`, an owner may give the fingerprint of the token with which it registers the service.
const TOKEN_KEY: &str = "envoy-keeper-token";
/// How long a service must stay away before its sidecar follows. An agent with many services takes
/// a while to load them all again.
pub const SERVICE_IS_GONE: Duration = Duration::from_secs(1);
/// A sidecar's TCP check runs every 10 s.
const CHECK_HAS_RUN: Duration = Duration::from_secs(11);
/// Since 2026 Consul asks for `mesh:write` too (Consul's pull request 23901,
/// `HasEnvoyEscapeHatchOverride` in `agent/structs/connect_proxy_config.go`).
const RIGHTS: &str = "the token needs service:write on the service and on its proxy, and \
                      mesh:write if the proxy or an upstream has escape-hatch keys in its Config";

/// Why a proxy's own `EnvoyExtensions` are not known.
#[derive(Debug, Clone, thiserror::Error)]
enum UnknownExtensions {
    #[error("the catalog does not show whether it has EnvoyExtensions")]
    Hidden,
    /// Nothing in the mesh reaches such a proxy, and only a takeover would bring it back.
    #[error("it was not in the catalog, which alone would show any EnvoyExtensions of its own")]
    Absent,
    #[error("proxies with its ID have different EnvoyExtensions on different nodes")]
    Ambiguous,
}

/// Registers a proxy again. `own` is the `Proxy` that was last written. A value in `own` stays
/// the proxy's even if the defaults come to equal it.
pub async fn take_over(
    registrar: &Registrar<'_>,
    id: &str,
    force: bool,
    own: &mut Value,
) -> Result<Takeover, ConsulError> {
    let (proxy, checks, known) = read_with_checks(registrar, id).await?;
    let has_parent = known.has_alias() || registrar.has(destination(&proxy)).await?;
    // A proxy whose service has gone has nothing to lose. It must move before it can follow, since
    // the agent tells the catalog of a removal with the registration's token.
    let follows = known.has_alias() && destination(&proxy) == nomad_service(id);
    let force = force
        || follows
            && registrar.get_patiently(destination(&proxy), SERVICE_IS_GONE).await?.is_none();
    let is_narrow = hides_endpoints(registrar, &proxy).await?;
    let mut loss = is_narrow.then(|| format!("the token {}", Reads::HIDES_ENDPOINTS));
    if let Some(cause) = loss.take_if(|_| !force) {
        return Err(ConsulError::NotAttempted(cause));
    }
    let extensions = match own_extensions(registrar, &proxy, &checks).await? {
        Ok(extensions) => extensions,
        Err(UnknownExtensions::Absent) if own.is_object() => extensions_of(own),
        Err(cause) if force || matches!(cause, UnknownExtensions::Absent) => {
            loss = Some(cause.to_string());
            Vec::new()
        }
        Err(cause) => {
            let cause = format!("it cannot be written back whole: {cause}");
            return Err(ConsulError::NotAttempted(cause));
        }
    };
    let whole = |proxy| with_all(registrar, proxy, &known, &extensions);
    let defaults = CentralDefaults::read(registrar.consul, &proxy, registrar.token).await?;
    let merged = std::cell::RefCell::new(proxy.clone());
    let unmerged = async |proxy: Value| {
        let mut written = whole(proxy.clone());
        let defaults = CentralDefaults::read(registrar.consul, &proxy, registrar.token).await?;
        defaults.remove_from(&mut written["Proxy"], own);
        merged.replace(proxy);
        Ok(written)
    };
    // A check that the agent still had keeps its output, and a new one has none until it runs.
    let was_removed = async || {
        let now = registrar.consul.checks(&[id], registrar.token).await;
        now.is_ok_and(|now| known.has_lost_output(&now))
    };
    let shown = Some(proxy.clone());
    let written = registrar.rewrite(id, shown.clone(), shown, unmerged, was_removed).await;
    let mut written = written.map_err(with_rights)?.ok_or(ConsulError::NotRegistered)?;

    let merged = merged.into_inner();
    let after = registrar.require(id).await?;
    if after["Meta"] == written["Meta"]
        && whole(merged.clone())["Proxy"] != written["Proxy"]
        && !keeps_all(&merged["Proxy"], &after["Proxy"])
        && CentralDefaults::read(registrar.consul, &merged, registrar.token).await? == defaults
    {
        // The agent merges no defaults, so the values that were removed were the proxy's own.
        let change = async |proxy| Ok(whole(proxy));
        let again = registrar.rewrite(id, Some(after), Some(merged), change, was_removed);
        written = again.await?.ok_or(ConsulError::NotRegistered)?;
    }
    *own = written["Proxy"].take();
    Ok(Takeover {
        parent_id: has_parent.then(|| destination(&proxy).to_owned()),
        has_checks: checks.len() > known.definitions(&proxy).len(),
        loss,
        is_in_meta: is_taken_over(&written),
    })
}

/// Whether the proxy could lose endpoints on this token.
async fn hides_endpoints(registrar: &Registrar<'_>, proxy: &Value) -> Result<bool, ConsulError> {
    let upstreams = items(proxy["Proxy"].get("Upstreams"));
    let names = upstreams.filter_map(|upstream| upstream["DestinationName"].as_str());
    let sidecars: Vec<String> = names.map(|name| format!("{name}-sidecar-proxy")).collect();
    if sidecars.is_empty() && proxy["Proxy"]["Mode"] != "transparent" {
        return Ok(false);
    }
    let Registrar { consul, token } = *registrar;
    // A rule for all names can have exceptions.
    let sidecars: Vec<&str> = sidecars.iter().map(String::as_str).collect();
    match tokio::try_join!(consul.reads(token), consul.denied("service", "read", &sidecars, token))
    {
        Ok((reads, denied)) => Ok(reads != Reads::ALL || !denied.is_empty()),
        Err(error) if error.is_outage() => Err(error),
        // An agent that blocks the question must not keep every proxy from healing.
        Err(_) => Ok(false),
    }
}

/// The proxy, its checks and its service's, and those among them that can be written again.
async fn read_with_checks(
    registrar: &Registrar<'_>,
    id: &str,
) -> Result<(Value, Vec<Check>, SidecarChecks), ConsulError> {
    let start = Instant::now();
    loop {
        let proxy = registrar.require(id).await?;
        let checks = checks_with_parents(registrar, &proxy).await?;
        let known = SidecarChecks::among(&checks, &proxy);
        if !known.is_in_doubt || start.elapsed() >= CHECK_HAS_RUN {
            return Ok((proxy, checks, known));
        }
        sleep(RELOAD_GAP).await;
    }
}

/// The checks of a proxy and of its service.
pub async fn checks_with_parents(
    registrar: &Registrar<'_>,
    proxy: &Value,
) -> Result<Vec<Check>, ConsulError> {
    let mut ids = vec![proxy["ID"].as_str().unwrap_or_default(), destination(proxy)];
    ids.retain(|id| !id.is_empty());
    registrar.consul.checks(&ids, registrar.token).await
}

/// Adds to a proxy what the agent does not show of it, and the key of the takeover.
fn with_all(
    registrar: &Registrar<'_>,
    mut proxy: Value,
    checks: &SidecarChecks,
    extensions: &[Value],
) -> Value {
    proxy["Checks"] = checks.definitions(&proxy).into();
    if !extensions.is_empty() && proxy["Proxy"].is_object() {
        proxy["Proxy"]["EnvoyExtensions"] = extensions.into();
    }
    // Nomad would take the key for a difference from the job, and undo the takeover.
    if let Some(token) = registrar.token.filter(|_| !proxy["ID"].as_str().is_some_and(is_nomads)) {
        let mut meta = proxy["Meta"].as_object().cloned().unwrap_or_default();
        meta.insert(TAKEOVER_KEY.into(), token.to_string().into());
        proxy["Meta"] = meta.into();
    }
    proxy
}

/// The agent leaves `EnvoyExtensions` out, but the catalog shows them.
async fn own_extensions(
    registrar: &Registrar<'_>,
    proxy: &Value,
    checks: &[Check],
) -> Result<Result<Vec<Value>, UnknownExtensions>, ConsulError> {
    let node = checks.first().map(|check| check.node.as_str());
    let entries = registrar.in_catalog(proxy, node).await?;
    let mut found: Vec<_> = entries.iter().map(|entry| extensions_of(&entry.proxy)).collect();
    found.dedup();
    Ok(match &mut found[..] {
        [only] => {
            let defaults = CentralDefaults::read(registrar.consul, proxy, registrar.token).await?;
            only.retain(|extension| defaults.extensions().all(|other| other != extension));
            Ok(std::mem::take(only))
        }
        [] if shows_node(registrar, node).await? => Err(UnknownExtensions::Absent),
        [] => Err(UnknownExtensions::Hidden),
        _ => Err(UnknownExtensions::Ambiguous),
    })
}

/// What the catalog has of a proxy, which the agent updates with the registration's token.
pub async fn compare_with_catalog(
    registrar: &Registrar<'_>,
    proxy: &Value,
    checks: &[Check],
) -> Result<InCatalog, ConsulError> {
    let node = checks.first().map(|check| check.node.as_str());
    let entries = registrar.in_catalog(proxy, node).await?;
    let taken = entries.iter().filter(|entry| entry.meta.get(TAKEOVER_KEY).is_some()).count();
    Ok(match taken {
        _ if entries.is_empty() && shows_node(registrar, node).await? => InCatalog::Absent,
        _ if entries.is_empty() => InCatalog::Unknown,
        0 => InCatalog::Owners,
        _ if taken == entries.len() => InCatalog::TakenOver,
        _ => InCatalog::Unknown,
    })
}

/// Whether this token sees the node in the catalog, where every node has a check of its own.
async fn shows_node(registrar: &Registrar<'_>, node: Option<&str>) -> Result<bool, ConsulError> {
    let Some(node) = node else { return Ok(false) };
    Ok(!registrar.consul.catalog_checks(node, registrar.token).await?.is_empty())
}

/// The fingerprint of the registration's token, if the owner gives it.
pub async fn declared_token(
    registrar: &Registrar<'_>,
    proxy: &Value,
) -> Result<Option<String>, ConsulError> {
    // An owner may put the secret itself there by mistake.
    let fingerprint = |text: &str| text.chars().take(8).collect();
    let declared = |service: &Value| service["Meta"][TOKEN_KEY].as_str().map(fingerprint);
    match (declared(proxy), destination(proxy)) {
        (None, parent) if !parent.is_empty() => {
            Ok(registrar.get(parent).await?.as_ref().and_then(declared))
        }
        (found, _) => Ok(found),
    }
}

/// Removes the proxy if `parent_id` stays away for `patience`. Consul does that only for a proxy
/// that was registered within its service (Consul 1.8.7, `removeServiceSidecars` in
/// `agent/agent.go`). Returns false if the proxy is known to be gone.
pub async fn deregister_if_orphaned(
    registrar: &Registrar<'_>,
    id: &str,
    parent_id: Option<&str>,
    patience: Duration,
) -> Result<bool, ConsulError> {
    let Some(parent_id) = parent_id else { return Ok(true) };
    if registrar.get_patiently(parent_id, patience).await?.is_some() {
        return Ok(true);
    }
    let Some(proxy) = registrar.get(id).await? else { return Ok(false) };
    let known = SidecarChecks::among(&checks_with_parents(registrar, &proxy).await?, &proxy);
    // The owner may register both again just before the removal arrives.
    let restored = async |mut proxy: Value| {
        let defaults = CentralDefaults::read(registrar.consul, &proxy, registrar.token).await?;
        defaults.remove_from(&mut proxy["Proxy"], &Value::Null);
        Ok(with_all(registrar, proxy, &known, &[]))
    };
    if registrar.get(id).await?.as_ref() != Some(&proxy) || registrar.has(parent_id).await? {
        return Ok(true);
    }
    Ok(registrar.rewrite(id, Some(proxy), None, restored, async || true).await?.is_some())
}

pub fn is_taken_over(proxy: &Value) -> bool {
    proxy["Meta"].get(TAKEOVER_KEY).is_some()
}

fn extensions_of(proxy_config: &Value) -> Vec<Value> {
    proxy_config["EnvoyExtensions"].as_array().cloned().unwrap_or_default()
}

fn with_rights(error: ConsulError) -> ConsulError {
    match error {
        ConsulError::Status { status: 403, message } if !message.contains("ACL not found") => {
            ConsulError::Status { status: 403, message: format!("{message}; {RIGHTS}") }
        }
        other => other,
    }
}
