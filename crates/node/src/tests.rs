//! The verdict, the marks and the health, on inventories that are written by hand.

use std::time::{Duration, Instant, SystemTime};

use keeper_core::consul::ConsulError;
use keeper_core::policy::NOMAD_SILENT_AFTER;
use keeper_core::token::Token;
use keeper_host::consul::acl::TokenInfo;
use keeper_host::consul::mark::Mark;
use keeper_host::env::Env;
use keeper_host::hcl::Block;

use crate::agents::{Agent, ConfigText, Nomad, NomadToken};
use crate::allocations::TaskBootstrap;
use crate::data_dir::{Key, SavedCheck, SavedService};
use crate::holder::HolderKind;
use crate::inventory::{Inventory, Problem, TokenFile, TokenKind, Unseen};
use crate::listing::{ListedCheck, Listing};
use crate::lookups::Lookup;
use crate::marks::{self, Schedule, Step};
use crate::origin::Origin;
use crate::place::Place;
use crate::processes::TaskProcess;
use crate::{health, verdict};

const WEB: &str = "_nomad-task-0e0e0e0e-0000-0000-0000-000000000000-web";
const ALLOCATION: &str = "0e0e0e0e-0000-0000-0000-000000000000";

fn token(name: &str) -> Token {
    Token::new(&format!("secret-{name}")).unwrap()
}

/// Both agents began at 1000, and the old token was made at 500.
fn at(seconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
}

fn key(id: &str) -> Key {
    Key::new(id.into(), None)
}

fn agent(text: &str) -> Agent {
    let sources = vec![ConfigText::plain("agent.hcl", text)];
    let settings = Block::parse("acl { tokens { agent = \"its-own\" } }").unwrap();
    Agent { pid: 1, began: at(1000), sources, settings, unreadable: Vec::new() }
}

fn register(inventory: &mut Inventory, id: &str, on: &str) {
    let (token, written) = (Some(token(on)), at(1001));
    let check = SavedCheck {
        key: key("_nomad-check-1"),
        service_id: id.into(),
        token: token.clone(),
        written,
    };
    let service = SavedService {
        key: key(id),
        name: "web".into(),
        is_proxy: id.ends_with("-sidecar-proxy"),
        mark: None,
        has_full_meta: false,
        has_tag_override: false,
        token,
        checks: vec![check],
        written,
        file: "".into(),
    };
    inventory.registrations.services.insert(key(id), service);
}

fn web(inventory: &mut Inventory) -> &mut SavedService {
    inventory.registrations.services.get_mut(&key(WEB)).unwrap()
}

/// A node that is off the token `old`. Nothing runs its one proxy.
fn node() -> Inventory {
    let tokens = vec![NomadToken {
        token: token("new"),
        origin: Origin::Settings,
        source: "agent.hcl".into(),
    }];
    let mut inventory = Inventory {
        taken: Some(at(2000)),
        client: Some(Nomad {
            agent: agent("secret-new"),
            tokens,
            environment_token: None,
            is_client: true,
            is_server: false,
            is_local: true,
            is_the_hosts: true,
            is_dev: false,
            has_clusters: false,
            data_dir: None,
            alloc_dir: None,
            state: None,
            token_file: None,
            connection: Env::default(),
        }),
        consul: Some(agent("")),
        consul_data_dir: Some("data".into()),
        listing: Some(Listing { is_complete: true, ..Listing::default() }),
        ..Inventory::default()
    };
    for name in ["old", "new", "workload", "dead"] {
        let (accessor_id, created) = (Some(name.into()), Some(at(500)));
        let info = TokenInfo {
            accessor_id,
            created,
            is_workloads: name == "workload",
            ..TokenInfo::default()
        };
        let lookup = Lookup { is_dead: name == "dead", info, asked: Instant::now().into() };
        inventory.lookups.known.insert(token(name), lookup);
    }
    let proxy_id = format!("{WEB}-sidecar-proxy");
    register(&mut inventory, WEB, "new");
    register(&mut inventory, &proxy_id, "new");
    let bootstrap = TaskBootstrap {
        task: "proxy".into(),
        proxy_id,
        token: Some(token("new")),
        written: at(1001),
    };
    inventory.allocations.insert(ALLOCATION.into(), vec![bootstrap]);
    inventory.tasks.is_complete = true;
    inventory
}

fn run_task(inventory: &mut Inventory, started: u64, is_bare_envoy: bool) {
    let place = Place { allocation: Some(ALLOCATION.into()), task: "proxy".into() };
    let process =
        TaskProcess { place, started: at(started), is_proxy: is_bare_envoy, is_bare_envoy };
    inventory.tasks.processes.push(process);
}

fn holders_after(change: impl FnOnce(&mut Inventory)) -> Vec<HolderKind> {
    let mut inventory = node();
    change(&mut inventory);
    let holders = verdict::holders(&inventory, &token("old"), &Schedule::default());
    holders.into_iter().map(|holder| holder.kind).collect()
}

#[test]
fn an_inventory_of_nothing_proves_nothing() {
    assert_eq!(holders_after(|_| {}), []);
    assert_ne!(holders_after(|all| *all = Inventory::default()), []);
}

#[test]
fn each_piece_of_evidence_is_needed() {
    let removals: [fn(&mut Inventory); 12] = [
        |all| all.client = None,
        |all| all.client.as_mut().unwrap().tokens.clear(),
        |all| all.client.as_mut().unwrap().agent.began = at(1500),
        |all| all.client.as_mut().unwrap().agent.unreadable.push("a file".into()),
        |all| all.lookups.known.get_mut(&token("new")).unwrap().is_dead = true,
        |all| all.consul = None,
        |all| all.listing = None,
        |all| all.listing.as_mut().unwrap().is_complete = false,
        |all| all.allocations.clear(),
        |all| all.tasks.is_complete = false,
        |all| run_task(all, 1500, false),
        |all| {
            let (key, service_id) = (key("_nomad-check-1"), format!("{WEB}-sidecar-proxy"));
            all.listing.as_mut().unwrap().checks.push(ListedCheck {
                key,
                service_id,
                connects: true,
            });
        },
    ];
    for (index, remove) in removals.into_iter().enumerate() {
        assert!(holders_after(remove).contains(&HolderKind::Unknown), "{index}");
    }
}

#[test]
fn a_changed_file_proves_nothing_unless_the_token_is_younger_than_the_change() {
    let made_at = |seconds| {
        holders_after(|all| {
            all.consul.as_mut().unwrap().sources[0].changed = Some(at(1200));
            all.lookups.known.get_mut(&token("old")).unwrap().info.created = Some(at(seconds));
        })
    };
    assert_eq!([made_at(500), made_at(1230)], [[HolderKind::Unknown]; 2]);
    assert_eq!(made_at(1500), []);
}

#[test]
fn a_bare_envoy_is_off_the_token_only_if_it_read_another() {
    assert_eq!(holders_after(|all| run_task(all, 1002, true)), []);
    assert_eq!(holders_after(|all| run_task(all, 900, true)), [HolderKind::Stream]);
    let would_start_on_it = |all: &mut Inventory| {
        all.allocations.get_mut(ALLOCATION).unwrap()[0].token = Some(token("old"));
    };
    assert_eq!(holders_after(would_start_on_it), [HolderKind::Stream]);
}

#[test]
fn only_what_nomad_has_on_an_earlier_agent_token_is_due() {
    use TokenKind::*;
    let cases = [
        (WEB, "new", Current, 0),
        (WEB, "workload", Workload, 0),
        (WEB, "old", Superseded, 1),
        (WEB, "dead", Dead, 1),
        (WEB, "not-asked-about", Other, 0),
        ("by-hand", "old", Other, 0),
        ("by-hand", "dead", Dead, 0),
    ];
    for (id, on, kind, due) in cases {
        let mut inventory = node();
        register(&mut inventory, id, on);
        let services = inventory.services_by_token();
        let found = services.iter().find(|(service, ..)| service.key.id == id).unwrap().1;
        let marks = marks::due(&inventory, &inventory.earlier_tokens());
        assert_eq!((found, marks.len()), (kind, due), "{id} on {on}");
    }
}

#[test]
fn a_service_whose_meta_is_full_is_named_and_gets_no_mark() {
    let mut inventory = node();
    register(&mut inventory, WEB, "old");
    inventory.registrations.services.values_mut().for_each(|service| service.has_full_meta = true);
    assert!(marks::due(&inventory, &inventory.earlier_tokens()).is_empty());
    let stale = super::remedies::stale(&inventory, &marks::Schedule::default());
    assert!(stale[0].advice().contains("no room for a mark"));
}

#[test]
fn a_nomad_that_has_shown_no_sync_gets_one_mark_to_show_it() {
    let (mut inventory, old) = (node(), [token("old")]);
    assert!(marks::mark_to_show_sync(&inventory, &old).is_none());
    inventory.client.as_mut().unwrap().agent.began = at(1500);
    assert_eq!(marks::mark_to_show_sync(&inventory, &old).unwrap().key.id, WEB);
}

/// The seconds of one hour at which each step comes, if Nomad never answers.
fn an_hour_of(result: Result<(), ConsulError>) -> Vec<(u64, Step)> {
    let (mut inventory, mut schedule, start) = (node(), Schedule::default(), Instant::now());
    register(&mut inventory, WEB, "old");
    let mut taken = Vec::new();
    for second in 0..3600 {
        let (now, due) =
            (start + Duration::from_secs(second), marks::due(&inventory, &[token("old")]));
        let Some((step, _)) = schedule.steps(&inventory, &due, now).pop() else { continue };
        schedule.on_done(&key(WEB), step, result.clone(), now);
        web(&mut inventory).mark =
            (step == Step::Mark && result.is_ok()).then_some(Mark::ByNodeCommand);
        taken.push((second, step));
    }
    taken
}

#[test]
fn a_mark_that_nomad_leaves_standing_is_taken_back_and_tried_ever_less_often() {
    let steps = an_hour_of(Ok(()));
    assert_eq!(steps[..2], [(0, Step::Mark), (NOMAD_SILENT_AFTER.as_secs(), Step::Unmark)]);
    assert!((10..30).contains(&steps.len()), "{steps:?}");
    let refused = an_hour_of(Err(ConsulError::Status { status: 403, message: String::new() }));
    assert!((10..30).contains(&refused.len()), "{refused:?}");
}

fn reasons_after(change: impl FnOnce(&mut Inventory)) -> Vec<health::Reason> {
    let mut inventory = node();
    change(&mut inventory);
    health::conditions(&inventory).into_iter().map(|condition| condition.reason).collect()
}

fn write_file(inventory: &mut Inventory, name: &str, seconds: u64) {
    let (token, changed) = (Ok(token(name)), Some(at(seconds)));
    inventory.token_file = Some(TokenFile { name: "nomad.env".into(), token, changed });
}

fn expire(inventory: &mut Inventory, name: &str, seconds: u64) {
    inventory.lookups.known.get_mut(&token(name)).unwrap().info.expires = Some(at(seconds));
}

/// The look is at 2000.
#[test]
fn each_fault_of_a_node_has_its_reason_and_a_rotation_has_a_minute() {
    use health::Reason::*;
    type Change = fn(&mut Inventory);
    let cases: [(Change, &[health::Reason]); 19] = [
        (|all| write_file(all, "new", 900), &[]),
        (|all| write_file(all, "old", 1941), &[]),
        (|all| write_file(all, "old", 1940), &[TokenNotLoaded]),
        (|all| write_file(all, "dead", 1940), &[TokenNotLoaded]),
        (
            |all| {
                write_file(all, "old", 1999);
                all.not_loaded_since = Some(at(1940));
            },
            &[TokenNotLoaded],
        ),
        (|all| (all.client, all.state_written) = (None, Some(at(1941))), &[]),
        (|all| (all.client, all.state_written) = (None, Some(at(1940))), &[TokenNotLoaded]),
        (
            |all| {
                // The token in Nomad's configuration was made, and written, after Nomad had begun.
                write_file(all, "new", 1500);
                all.registrations.services.clear();
                all.client.as_mut().unwrap().agent.sources[0].changed = Some(at(1500));
                all.lookups.known.get_mut(&token("new")).unwrap().info.created = Some(at(1400));
            },
            &[TokenNotLoaded],
        ),
        (|all| expire(all, "new", 2376), &[]),
        (|all| expire(all, "new", 2375), &[TokenExpiring]),
        (
            |all| {
                expire(all, "new", 2010);
                write_file(all, "old", 1999);
            },
            &[],
        ),
        (
            |all| {
                expire(all, "new", 2010);
                write_file(all, "dead", 1999);
            },
            &[TokenExpiring],
        ),
        (|all| register(all, WEB, "old"), &[TokenSuperseded]),
        (
            |all| {
                register(all, WEB, "old");
                all.client.as_mut().unwrap().agent.began = at(1941);
            },
            &[],
        ),
        (|all| run_task(all, 1002, true), &[NoKeeper]),
        (|all| run_task(all, 400, true), &[TokenSuperseded, NoKeeper]),
        (
            |all| {
                run_task(all, 1002, true);
                all.allocations.get_mut(ALLOCATION).unwrap()[0].token = Some(token("workload"));
            },
            &[],
        ),
        (|all| all.problems.push(Problem::new(Unseen::Api, "refused")), &[Unknown]),
        (|all| register(all, "by-hand", "dead"), &[AclNotFound]),
    ];
    for (index, (change, reasons)) in cases.into_iter().enumerate() {
        assert_eq!(reasons_after(change), reasons, "{index}");
    }
}
