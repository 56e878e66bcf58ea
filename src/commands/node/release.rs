//! `node release`: moves the node off a token, and says when that token may be deleted.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::Node;
use super::holders::{Holder, Survey};
use crate::cli::node::ReleaseOptions;
use crate::commands::say;
use crate::consul::data_dir::{Registrations, SavedService};
use crate::consul::registration::Registrar;
use crate::model::consul::{ConsulError, TokenLookup};
use crate::model::json::label;
use crate::model::token::Token;
use crate::node::processes::Processes;
use crate::sys::file::read_tokens;

const POLL: Duration = Duration::from_millis(500);
/// One survey is no snapshot: something can start between its parts. So it takes two in a row.
const CLEAN_SURVEYS: u32 = 2;
/// How long the last surveys may run past `--timeout`.
const LAST_SURVEY: Duration = Duration::from_secs(10);

pub async fn release(node: &Node, options: &ReleaseOptions) -> u8 {
    let deadline = Instant::now() + options.timeout;
    let old = match read_tokens(&options.old_token_file) {
        Ok(old) => old,
        Err(error) => {
            let name = options.old_token_file.display().to_string();
            return conclude(&[], &[Holder::unknown(&name, format!("it {error}"))], options.json);
        }
    };
    let (mut clean, mut last_count) = (0, 0);
    loop {
        let surveyed = timeout_at(deadline + LAST_SURVEY, survey(node, &old)).await;
        let silence = || {
            vec![Holder::unknown("Consul", "it does not answer in time; check the agent".into())]
        };
        let mut holders = surveyed.unwrap_or_else(|_| silence());
        holders.retain(|holder| holder.id.as_ref().is_none_or(|id| !options.ignore.contains(id)));
        clean = if holders.is_empty() { clean + 1 } else { 0 };
        if clean == CLEAN_SURVEYS || clean == 0 && Instant::now() >= deadline {
            return conclude(&old, &holders, options.json);
        }
        if let Some(first) = holders.first().filter(|_| holders.len() != last_count) {
            eprintln!(
                "waiting for {} holders, such as {} {}",
                holders.len(),
                label(first.kind),
                first.name
            );
        }
        last_count = holders.len();
        sleep(POLL).await;
    }
}

fn conclude(old: &[Token], holders: &[Holder], as_json: bool) -> u8 {
    let tokens: Vec<String> = old.iter().map(ToString::to_string).collect();
    if as_json {
        say(format!(
            "{:#}",
            serde_json::json!({"safe": holders.is_empty(), "tokens": tokens, "holders": holders})
        ));
    } else if holders.is_empty() {
        say(format!(
            "Nothing on this node holds token {}. It is safe to delete.",
            tokens.join(" or ")
        ));
    } else {
        say("Do not delete the token yet.");
        for Holder { kind, name, detail, .. } in holders {
            say(format!("{:<8} {name}: {detail}", label(kind)));
        }
    }
    u8::from(!holders.is_empty())
}

/// Looks at the node once, and asks Nomad for each service that is still on the token.
async fn survey(node: &Node, old: &[Token]) -> Vec<Holder> {
    // The old token has Nomad's rights, and a write with it moves nothing to yet another token.
    let is_valid = matches!(node.consul.look_up(&old[0]).await, Ok(TokenLookup::Valid { .. }));
    let token = if is_valid { old.first() } else { node.token.as_ref() };
    let reader = node.token.as_ref().or(token);

    let mut unknown = Vec::new();
    let (keepers, nomad_error) = node.keepers().await;
    unknown.extend(nomad_error.map(|error| Holder::unknown("Nomad's allocations", error)));
    let processes = Processes::read().unwrap_or_else(|error| {
        unknown.push(Holder::unknown(
            "the processes",
            format!("cannot read /proc: {error}; run as root"),
        ));
        Processes::default()
    });
    let registrations = match node.registrations(reader).await {
        Ok(registrations) => {
            unknown.extend(cross_check(node, &registrations, reader).await);
            registrations
        }
        Err(error) => {
            unknown.push(Holder::unknown("Consul's registrations", error));
            Registrations::default()
        }
    };
    let allocations = node.allocations().ok().map(|(allocations, _)| allocations);
    let survey = Survey {
        old,
        registrations: &registrations,
        keepers: &keepers,
        allocations: allocations.as_ref(),
        processes: &processes,
    };
    for service in survey.for_nomad().into_iter().filter(|service| !service.is_marked) {
        match ask_nomad(node, service, token).await {
            Ok(()) | Err(ConsulError::NotRegistered) => {}
            Err(error) => {
                let detail =
                    format!("cannot ask Nomad for it: {error}; give a token with service:write");
                unknown.push(Holder::unknown(&service.name, detail));
            }
        }
    }
    unknown.extend(survey.holders());
    unknown
}

async fn ask_nomad(
    node: &Node,
    service: &SavedService,
    token: Option<&Token>,
) -> Result<(), ConsulError> {
    let consul = node.consul.in_namespace(service.namespace.as_deref());
    Registrar { consul: &consul, token }.request_resync(&service.id).await
}

/// What the data folder leaves open: its unreadable files, and what the agent has besides.
async fn cross_check(node: &Node, saved: &Registrations, token: Option<&Token>) -> Vec<Holder> {
    let remedy = "run as root, and check that this Consul version is supported";
    let unreadable = saved.unreadable.iter();
    let mut unknown: Vec<Holder> = unreadable
        .map(|error| Holder::unknown("Consul's registrations", format!("{error}; {remedy}")))
        .collect();
    match tokio::try_join!(node.consul.services(token), node.consul.checks(&[], token)) {
        Ok((services, checks)) => {
            let services = services.keys().filter(|id| saved.service(id).is_none());
            // The agent makes the checks for maintenance itself, and does not always save them.
            let checks =
                checks.iter().map(|check| &check.id).filter(|id| !id.contains("_maintenance"));
            let checks = checks.filter(|id| !saved.checks.iter().any(|check| check.id == **id));
            unknown.extend(services.chain(checks).map(|id| Holder::unsaved(id)));
        }
        Err(error) => unknown
            .push(Holder::unknown("Consul", format!("{error}; check --http-addr and the token"))),
    }
    unknown
}
