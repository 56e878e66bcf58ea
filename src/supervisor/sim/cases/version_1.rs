//! An upgrade from a keeper that saves version 1 of the state.

use serde_json::{Value, json};

use super::prelude::*;
use crate::model::saved::Bootstraps;
use crate::model::status::RegistrationState;
use crate::supervisor::sim::restore::saved_state;

/// An Envoy in version 1, which started with the keeper on the token `a`.
fn envoy(number: u64, is_live: bool) -> Value {
    json!({"id": number, "bootstrap": bootstrap(0).bootstrap.document(), "token": "a",
        "started": 0, "is_live": is_live, "version": "1.36.4",
        "listeners": ["public_listener"], "got_listeners": true})
}

/// Upgrades from a healthy keeper's state in version 1, with `changes` at their JSON pointers.
fn upgrade(world: &mut World, changes: &[(&str, Value)]) {
    let mut state: Value = serde_json::from_str(
        r#"{"envoys": {"spawned": 1, "serving": null, "restart": "idle", "is_restart_forced": false},
        "active": {"token": "a", "source": "TokenFile"},
        "last_accepted": {"token": "a", "source": "TokenFile"},
        "login": {"owned": [], "current": null, "expires": null, "renew_at": null},
        "registration": {"takeover": null, "moved_to": null, "checks_token": null,
            "checks_are_stale": false, "awaits_nomad": false, "tokens_in_use": []},
        "not_found": null, "replay": null, "gateway": null, "shutdown": null}"#,
    )
    .unwrap();
    state["envoys"]["serving"] = envoy(1, true);
    for (pointer, value) in changes {
        *state.pointer_mut(pointer).unwrap() = value.clone();
    }
    let state = saved_state(1, YEAR.as_millis() as u64, &state.to_string());
    world.restore((state, Bootstraps::new()));
    world.actions.clear();
    world.log.clear();
    world.resume();
}

#[test]
fn envoy_serves_on_and_health_is_green_only_once_consul_has_answered() {
    let mut world = World::healthy();
    upgrade(&mut world, &[("/gateway", "mesh".into())]);
    world.expect(Warning, Reason::NoConfig, "");
    let status = world.status();
    assert_eq!((status.uptime_seconds, status.generations[0].age_seconds), (3, 3));
    assert_eq!(
        (status.envoy_version.as_deref(), status.gateway),
        (Some("1.36.4"), Some(Gateway::Mesh))
    );
    world.run(secs(10));
    world.expect_ok();
    world.expect_envoys(&[1]);
    world.expect_count(REGISTRATION, 0);
    assert!(world.log.is_empty());
}

#[test]
fn a_token_that_waits_in_its_file_is_probed_and_not_tried_blindly() {
    let mut world = World::healthy();
    world.send(write(0, "refused"));
    upgrade(&mut world, &[]);
    world.run(secs(1));
    assert_eq!(world.stream_tokens(), ["a"]);
    world.expect(Warning, Reason::CandidateRejected, "");
}

#[test]
fn a_rotation_that_was_under_way_is_finished() {
    let mut world = in_place();
    world.files.insert(Some(Rank(0)), write(0, "b"));
    upgrade(&mut world, &[("/active/token", "b".into())]);
    world.run(secs(1));
    world.expect_logged("rotated", "", 1);
}

#[test]
fn a_token_that_consul_does_not_know_stays_critical() {
    let mut world = World::healthy();
    upgrade(&mut world, &[("/not_found", "ACL not found".into())]);
    assert_eq!(world.reasons(), [Reason::AclNotFound]);
}

#[test]
fn a_restart_that_is_owed_takes_the_running_bootstrap_if_the_file_is_gone() {
    let mut world = World::healthy();
    world.files.remove(&None);
    upgrade(&mut world, &[("/envoys/is_restart_forced", true.into())]);
    world.run(secs(1));
    world.expect_envoys(&[2]);
}

#[test]
fn a_child_that_was_starting_is_killed_and_one_that_was_taking_over_goes_on() {
    for (state, until, left) in [("starting", SPAWN, 1), ("taking_over", HANDOVER, 2)] {
        let mut world = World::healthy();
        world.send(Event::Reload);
        world.run_until(until);
        let restart = json!({ state: envoy(2, false) });
        upgrade(&mut world, &[("/envoys/spawned", 2.into()), ("/envoys/restart", restart)]);
        world.run(secs(1));
        world.expect_envoys(&[left]);
    }
}

#[test]
fn a_draining_parent_keeps_its_clock() {
    let mut world = World::healthy_with(|settings| settings.drain_timeout = secs(60));
    world.envoy(1).connections = 1;
    world.send(Event::Reload);
    world.run(secs(30));
    let restart = json!({"draining": [envoy(1, true), 3000]});
    upgrade(&mut world, &[("/envoys/serving", envoy(2, true)), ("/envoys/restart", restart)]);
    assert_eq!(world.run_until(TERMINATE), secs(30));
}

#[test]
fn a_login_keeps_its_token_and_its_times() {
    let mut world = logging_in();
    world.run(secs(3));
    let active = json!({"token": "login-1", "source": "Login"});
    let login =
        json!({"owned": ["login-1"], "current": "login-1", "expires": 30_000, "renew_at": 20_000});
    upgrade(
        &mut world,
        &[
            ("/active", active.clone()),
            ("/last_accepted", active),
            ("/login", login),
            ("/envoys/serving/token", "login-1".into()),
        ],
    );
    assert_eq!(world.status().active_token.unwrap().expires_in_seconds, Some(27));
    assert_eq!(world.run_until(LOG_OUT), secs(17));
}

#[test]
fn a_takeover_keeps_what_is_known_of_the_checks() {
    for (are_stale, checks_token, expected) in
        [(true, "b", true), (false, "b", false), (false, "dead", true)]
    {
        let mut world = World::healthy();
        let registration = json!({"takeover": {"has_checks": true}, "moved_to": "a",
            "checks_token": checks_token, "checks_are_stale": are_stale, "awaits_nomad": false,
            "tokens_in_use": ["a"]});
        upgrade(&mut world, &[("/registration", registration)]);
        world.run(secs(1));
        assert_eq!(world.status().registration.state, RegistrationState::TakenOver);
        assert_eq!(world.reasons().contains(&Reason::ChecksStale), expected);
        world.expect_count(REGISTRATION, 0);
    }
}

#[test]
fn the_cache_of_an_envoy_that_has_ended_is_still_known() {
    let mut world = World::healthy();
    world.processes.clear();
    let replay = json!({"envoy": 1, "proxy": {"id": PROXY}, "leaf_expires": 2000});
    upgrade(&mut world, &[("/envoys/serving", Value::Null), ("/replay", replay)]);
    assert_eq!(world.supervisor.replay_source(), Some(EnvoyId(1)));
    assert!(world.status().replay.unwrap().problem.unwrap().contains("has expired"));
}

#[test]
fn a_stop_keeps_its_clock() {
    let mut world = World::healthy();
    world.envoy(1).connections = 1;
    world.send(Event::Stop);
    world.run(secs(1));
    upgrade(&mut world, &[("/shutdown", json!([3000, 0]))]);
    assert_eq!(world.run_until(EXIT), secs(3));
}
