//! Outside Nomad: when the proxy is taken over, and when it goes back to its owner.

use super::prelude::*;
use crate::consul::{ConsulError, InCatalog};
use crate::status::RegistrationState;
use crate::supervisor::settings::Settings;

/// A keeper of `web-sidecar-proxy` that has moved from the token `a` to `b`. Both still live.
fn rotated() -> World {
    let mut world = running_on(sidecar());
    world.consul.takeover.parent_id = Some("web".into());
    world.send(write(0, "b"));
    world.run(secs(60));
    world.expect_count(REGISTRATION, 0);
    world
}

fn sidecar() -> LoadedBootstrap {
    edited_bootstrap(|document| document["node"]["id"] = "web-sidecar-proxy".into())
}

fn taken_over() -> World {
    let mut world = rotated();
    world.consul.delete("a");
    assert!(world.run_until(TAKE_OVER) <= secs(10));
    world.run(secs(30));
    world.expect_count(TAKE_OVER, 1);
    world.actions.clear();
    world
}

#[test]
fn the_death_of_an_earlier_token_brings_a_takeover_which_then_follows_each_token() {
    let mut world = taken_over();
    world.expect(Warning, Reason::ChecksStale, "register the service again");
    world.consul.create("c");
    world.send(write(0, "c"));
    world.run(secs(3));
    world.expect_count(TAKE_OVER, 1);
}

#[test]
fn a_service_that_names_its_token_is_taken_over_only_when_that_one_dies() {
    for (declared, takeovers) in [("a", 1), ("b", 0)] {
        let mut world = rotated();
        world.consul.declared = Some(token(declared).to_string());
        world.consul.delete("a");
        world.run(secs(60));
        world.expect_count(TAKE_OVER, takeovers);
        assert_eq!(world.reasons().is_empty(), takeovers == 0);
    }
}

#[test]
fn the_death_of_a_token_means_nothing_under_nomad() {
    let mut world = in_place();
    world.send(write(0, "b"));
    world.run(secs(10));
    world.consul.delete("a");
    world.run(secs(120));
    world.expect_count(TAKE_OVER, 0);
    world.expect_ok();
}

#[test]
fn a_proxy_that_its_owner_registers_again_is_the_owners_until_another_token_dies() {
    let mut world = taken_over();
    world.consul.is_taken_over = false;
    world.run(secs(60));
    world.expect_ok();
    assert_eq!(world.status().registration.state, RegistrationState::Untouched);
    world.consul.create("c");
    world.send(write(0, "c"));
    world.run(secs(30));
    world.expect_count(TAKE_OVER, 0);
    world.consul.delete("b");
    world.run_until(TAKE_OVER);
}

#[test]
fn a_takeover_that_the_agent_has_undone_is_made_again() {
    for catalog in [InCatalog::TakenOver, InCatalog::Absent, InCatalog::Unknown] {
        let mut world = taken_over();
        (world.consul.is_taken_over, world.consul.catalog) = (false, Some(catalog));
        assert!(world.run_until(TAKE_OVER) <= secs(22));
        world.run(secs(30));
        world.expect_count(TAKE_OVER, 1);
    }
}

#[test]
fn a_new_keeper_finds_a_takeover_on_the_agent_or_in_the_catalog() {
    for is_on_agent in [true, false] {
        let mut world = running_on(sidecar());
        world.consul.has_lost_a_token = true;
        (world.consul.is_taken_over, world.consul.catalog) =
            (is_on_agent, Some(InCatalog::TakenOver));
        world.run(secs(30));
        world.expect_count(TAKE_OVER, 1);
        world.expect(Warning, Reason::ChecksStale, "");
    }
}

#[test]
fn a_takeover_that_fails_stays_a_warning_until_the_operator_has_answered() {
    let mut world = rotated();
    world.consul.registration_error = Some(ConsulError::NotAttempted("a loss".into()));
    world.consul.delete("a");
    world.run(secs(600));
    world.expect(Warning, Reason::RegistrationStale, "SIGHUP, as the keeper cannot: a loss");
    world.send(Event::Reload);
    world.run(secs(20));
    world.actions.clear();
    world.run(secs(60));
    world.expect_ok();
    world.expect_count(REGISTRATION, 0);
}

#[test]
fn a_moved_proxy_that_the_next_token_cannot_take_is_a_warning_before_its_own_dies() {
    let mut world = taken_over();
    world.consul.registration_error = Some(ConsulError::NotAttempted("a loss".into()));
    world.consul.create("c");
    world.send(write(0, "c"));
    world.run(secs(5));
    world.expect(Warning, Reason::RegistrationStale, "as the keeper cannot: a loss");
    world.consul.delete("b");
    world.send(Event::Reload);
    world.run(secs(600));
    world.expect(Warning, Reason::RegistrationStale, "as the keeper cannot: a loss");
    world.consul.registration_error = None;
    world.run(secs(30));
    world.expect(Warning, Reason::ChecksStale, "");
}

#[test]
fn a_new_keeper_that_cannot_keep_a_takeover_warns_unless_consul_is_away() {
    for (error, is_stale) in [
        (ConsulError::NotAttempted("a loss".into()), true),
        (ConsulError::Unreachable("refused".into()), false),
    ] {
        let mut world = running_on(sidecar());
        world.consul.has_lost_a_token = true;
        (world.consul.is_taken_over, world.consul.registration_error) = (true, Some(error));
        world.run(secs(30));
        assert_eq!(world.reasons().contains(&Reason::RegistrationStale), is_stale);
    }
}

#[test]
fn a_proxy_that_was_taken_over_goes_with_its_service_and_health_says_so() {
    let mut world = taken_over();
    world.consul.service_is_gone = true;
    world.run(secs(2));
    assert!(world.consul.is_deregistered);
    world.expect(Warning, Reason::NoConfig, "no longer registered");
    world.actions.clear();
    world.run(secs(60));
    world.expect_count(REGISTRATION, 0);
    (world.consul.is_deregistered, world.consul.is_taken_over) = (false, false);
    world.consul.service_is_gone = false;
    world.run(secs(10));
    world.expect_ok();
}

#[test]
fn a_token_that_only_seemed_dead_brings_no_takeover() {
    let mut world = running_on(sidecar());
    world.consul.delete("a");
    world.run(secs(120));
    world.consul.create("a");
    world.run(secs(120));
    world.expect_count(REGISTRATION, 0);
    world.expect_ok();
}

#[test]
fn a_command_that_registers_the_proxy_looks_after_its_token() {
    let settings = Settings { command_registers: true, ..settings(&[SourceKind::TokenFile]) };
    let first = vec![write(0, "a"), Event::BootstrapRead(Ok(sidecar()))];
    let mut world = World::new(settings, 1, &["a", "b"], first);
    world.run(secs(3));
    world.send(write(0, "b"));
    world.run(secs(10));
    world.consul.delete("a");
    world.run(secs(120));
    world.expect_count(REGISTRATION, 0);
    world.expect_ok();
}
