//! `node doctor` tests what a rotation of Nomad's token needs, prints a line for each test, and
//! changes nothing.

use std::collections::BTreeSet;

use super::token::BadTokenFile;
use crate::commands::say;
use crate::model::exit;
use crate::model::finding::{Finding, Severity};
use crate::model::token::Token;
use crate::node::findings::{Answers, findings};
use crate::node::inventory::Inventory;
use crate::node::observer::Observer;
use crate::node::{bare_envoys, remedies};

pub async fn doctor(
    mut observer: Observer,
    token: Result<Option<Token>, BadTokenFile>,
    as_json: bool,
) -> u8 {
    let mut all = Vec::new();
    let token = token.unwrap_or_else(|error| {
        all.push(Finding::new(Severity::Fail, "options", error.to_string()));
        None
    });
    let inventory = observer.look(token.as_ref(), &[]).await;
    all.extend(findings(&inventory, &ask(&observer, &inventory).await));
    let overridden = remedies::overridden_token(&inventory, token.as_ref());
    all.extend(overridden.map(|detail| Finding::new(Severity::Fail, "token", detail)));
    let has_failed = all.iter().any(Finding::has_failed);
    if as_json {
        say(format!("{:#}", serde_json::json!({"ok": !has_failed, "findings": all})));
    } else {
        all.iter().for_each(say);
    }
    if has_failed { exit::CONFIG } else { 0 }
}

async fn ask(observer: &Observer, inventory: &Inventory) -> Answers {
    let nomads_token = inventory.client.as_ref().and_then(|client| client.token());
    let mut names = BTreeSet::new();
    for service in inventory.on_agent_tokens() {
        names.insert(service.name.clone());
        let sidecar = inventory.with_sidecar(service).nth(1);
        names.extend(sidecar.map(|_| format!("{}-sidecar-proxy", service.name)));
    }
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    let unwritable =
        match nomads_token.filter(|token| inventory.lookups.accessor_id(token).is_some()) {
            Some(token) => Some(observer.node.consul.unwritable(&names, token).await),
            None => None,
        };
    Answers {
        nomad_version: observer.nomad_version().await,
        unwritable,
        bare_envoys: bare_envoys::check_all(),
    }
}
