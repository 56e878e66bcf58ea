//! `node doctor` tests what a rotation of Nomad's token needs, prints a line for each test, and
//! changes nothing.

use std::collections::BTreeSet;

use keeper_core::exit;
use keeper_core::health::HealthStatus;
use keeper_host::report::{Finding, Severity, Subject, say};

use crate::findings::{Answers, findings};
use crate::inventory::Inventory;
use crate::observer::Observer;
use crate::{bare_envoys, health};

pub async fn doctor(mut observer: Observer, as_json: bool) -> u8 {
    let bad_file = observer.options.bad_token_file();
    let mut all =
        Vec::from_iter(bad_file.map(|error| Finding::new(Severity::Fail, Subject::Options, error)));
    let inventory = observer.look(&[]).await;
    all.extend(findings(&inventory, &ask(&observer, &inventory).await));
    let conditions = health::conditions(&inventory);
    all.extend(conditions.iter().map(|condition| {
        let result = Severity::warn_if(condition.status != HealthStatus::Critical);
        Finding::new(result, Subject::Health, condition.to_string())
    }));
    let has_failed = all.iter().any(Finding::has_failed);
    if as_json {
        let report =
            serde_json::json!({"ok": !has_failed, "conditions": conditions, "findings": all});
        say(format!("{report:#}"));
    } else {
        all.iter().for_each(say);
    }
    if has_failed { exit::CONFIG } else { 0 }
}

async fn ask(observer: &Observer, inventory: &Inventory) -> Answers {
    let nomads_token = inventory.client.as_ref().and_then(|client| client.token());
    let mut names = BTreeSet::new();
    let mut proxies = BTreeSet::new();
    for service in inventory.on_agent_tokens() {
        names.insert(service.name.clone());
        let sidecar = inventory.with_sidecar(service).nth(1);
        let proxy = sidecar.map(|_| format!("{}-sidecar-proxy", service.name));
        names.extend(proxy.clone());
        proxies.extend(proxy.or(service.is_proxy.then(|| service.name.clone())));
    }
    if proxies.is_empty() {
        proxies.insert("SERVICE-sidecar-proxy".into());
    }
    let [names, proxies] =
        [&names, &proxies].map(|set| Vec::from_iter(set.iter().map(String::as_str)));
    let has_acls =
        inventory.nomads_info().is_some_and(|info| info.accessor_id.is_some() || info.is_blocked);
    let unwritable = match nomads_token.filter(|_| has_acls) {
        Some(token) => Some(observer.consul.denied("service", "write", &names, Some(token)).await),
        None => None,
    };
    Answers {
        nomad_version: observer.nomad_version().await,
        unwritable,
        // With ACLs off, the request fails, and anyone may read.
        unreadable: observer
            .consul
            .denied("service", "read", &proxies, None)
            .await
            .unwrap_or_default(),
        bare_envoys: bare_envoys::check_all(),
        watch_pid: observer.options.watch_pid,
        unit_kills_tasks: observer.layout.unit.kills_tasks(),
    }
}
