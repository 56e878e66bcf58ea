//! When a hot restart begins, and what it waits for. `docs/tokens.md` and the runbook have the rules.

use super::prelude::*;
use crate::envoy::RestartError;

fn with_lua() -> Configuration {
    Configuration { unknown: vec!["a Lua filter".into()], ..Configuration::default() }
}

/// A bootstrap whose template uses the token `a` outside the xDS stream too.
fn with_repeated_token() -> LoadedBootstrap {
    const SECRET: &str = "a-secret-of-some-length";
    let loaded = edited_bootstrap(|document| {
        let service = &mut document["dynamic_resources"]["ads_config"]["grpc_services"];
        service["initial_metadata"][0]["value"] = SECRET.into();
        document["node"]["cluster"] = SECRET.into();
    });
    LoadedBootstrap { token: None, ..loaded }
}

#[test]
fn a_new_token_gets_a_hot_restart_which_begins_once_the_stream_has_moved() {
    let mut world = hot_restarting();
    world.consul.xds = Xds::Silent;
    world.send(write(0, "b"));
    world.settle();
    world.expect_envoys(&[1]);
    world.consul.xds = Xds::Works;
    world.run(millis(100));
    let spawn = world.last_spawn();
    assert_eq!((spawn.parent, spawn.token.clone()), (Some(EnvoyId(1)), Some(token("b"))));
    assert!(matches!(world.last(VALIDATE), Action::Validate { age, .. } if *age >= secs(3)));
    world.expect_envoys(&[2]);
    world.expect_logged("restart_begun", "the token changed", 1);
    world.expect_logged("in_place", "", 0);
    world.expect_logged("not_compared", "", 0);
    assert_eq!(world.status().rotation, RotationMode::HotRestart);
}

#[test]
fn in_place_a_token_gets_no_hot_restart_but_sighup_does() {
    let mut world = in_place();
    configure(&mut world, 1, with_lua());
    world.send(write(0, "b"));
    world.run(secs(5));
    world.expect_envoys(&[1]);
    let status = world.status();
    assert_eq!((status.rotation, status.in_place_because), (RotationMode::InPlace, None));
    world.send(Event::Reload);
    world.run(secs(5));
    world.expect_envoys(&[2]);
    world.expect_logged("restart_begun", "SIGHUP", 1);
}

#[test]
fn with_unknown_configuration_a_token_moves_in_place_and_that_is_no_warning() {
    let mut from_consul = World::healthy();
    configure(&mut from_consul, 1, with_lua());
    let from_argument = World::healthy_with(|settings| settings.has_config_yaml = true);
    let from_bootstrap = running_on(edited_bootstrap(|document| document["tracing"] = 1.into()));
    for (mut world, part) in
        [(from_consul, "Lua"), (from_argument, "--config-yaml"), (from_bootstrap, "tracing")]
    {
        world.send(write(0, "b"));
        world.run(secs(5));
        world.expect_count(VALIDATE, 0);
        world.expect_ok();
        world.expect_logged("in_place", part, 1);
        assert!(world.status().in_place_because.unwrap().contains(part));
        assert_eq!(world.status().rotation, RotationMode::InPlace);
    }
}

#[test]
fn sighup_restarts_an_envoy_with_unknown_configuration_and_names_what_was_not_compared() {
    let mut world = World::healthy_with(|settings| settings.has_config_yaml = true);
    world.send(Event::Reload);
    world.run(secs(1));
    world.expect_envoys(&[2]);
    world.expect_logged("not_compared", "--config-yaml", 1);
}

#[test]
fn a_template_that_uses_the_token_gets_a_hot_restart_despite_unknown_configuration() {
    let mut world = running_on(with_repeated_token());
    configure(&mut world, 1, with_lua());
    world.run(secs(1));
    world.expect_envoys(&[1]);
    assert_eq!(world.status().in_place_because, None);
    world.send(write(0, "b"));
    world.run(secs(1));
    world.expect_envoys(&[2]);
    assert_eq!(world.status().generations[0].token, Some(token("b").to_string()));
}

#[test]
fn a_token_moves_in_place_if_a_new_envoy_would_lose_something_but_the_next_token_tries_again() {
    let mut world = World::healthy();
    world.validation = Err(RestartError::WouldLose("a host is ejected".into()));
    world.send(write(0, "b"));
    world.run(secs(30));
    world.expect_count(VALIDATE, 1);
    world.expect_ok();
    world.expect_logged("in_place", "a host is ejected", 1);
    assert_eq!(world.status().in_place_because.as_deref(), Some("a host is ejected"));
    world.validation = Ok(());
    world.send(write(0, "c"));
    world.run(secs(1));
    world.expect_envoys(&[2]);
}

#[test]
fn a_check_that_starts_no_envoy_is_repeated_on_the_usual_schedule() {
    for error in [RestartError::NoRoom("not yet".into()), RestartError::WouldLose("not yet".into())]
    {
        let mut world = World::healthy();
        world.validation = Err(error);
        world.send(Event::Reload);
        world.run(secs(120));
        world.expect(Warning, Reason::RestartPending, "because SIGHUP asked for it, but not yet");
        world.expect_logged("restart_failed", "not yet", 1);
        assert!(world.count(VALIDATE) < 25);
        assert!(world.pauses(VALIDATE).iter().all(|pause| *pause <= secs(15)));
        world.validation = Ok(());
        world.run(secs(16));
        world.expect_envoys(&[2]);
        world.expect_ok();
    }
}

#[test]
fn a_failed_restart_is_tried_at_once_on_sighup_or_with_the_next_token_or_bootstrap() {
    for event in [Event::Reload, write(0, "b"), Event::BootstrapRead(Ok(bootstrap(2)))] {
        let mut world = World::healthy();
        world.fails = VALIDATE;
        world.set_bootstrap(Ok(bootstrap(1)));
        world.run(secs(100));
        world.expect(Warning, Reason::RestartPending, "the bootstrap changed, but it is invalid");
        world.fails = NOTHING;
        world.set_bootstrap(Ok(bootstrap(1)));
        world.run(millis(100));
        world.expect_envoys(&[1]);
        world.send(event);
        world.run(millis(100));
        world.expect_envoys(&[2]);
    }
}

#[test]
fn a_restart_that_has_succeeded_or_is_no_longer_wanted_leaves_no_warning_for_the_next() {
    for (edition, connections) in [(0, 0), (2, 1)] {
        let mut world = World::healthy();
        world.envoy(1).connections = connections;
        world.fails = VALIDATE;
        world.set_bootstrap(Ok(bootstrap(1)));
        world.run(secs(10));
        world.fails = NOTHING;
        world.set_bootstrap(Ok(bootstrap(edition)));
        world.run(secs(1));
        world.holds = VALIDATE;
        world.set_bootstrap(Ok(bootstrap(3)));
        world.envoy(1).connections = 0;
        world.run(secs(2));
        world.expect_ok();
    }
}

#[test]
fn a_bootstrap_that_changes_during_its_check_is_checked_again() {
    let mut world = World::healthy();
    world.holds = VALIDATE;
    world.set_bootstrap(Ok(bootstrap(1)));
    let first = world.last(VALIDATE).run().unwrap();
    world.set_bootstrap(Ok(bootstrap(2)));
    world.backlog.retain(|action| !VALIDATE(action));
    for _ in 0..2 {
        world.send(Event::Validated(first, Ok(())));
    }
    world.expect_count(VALIDATE, 2);
    world.expect_envoys(&[1]);
}

#[test]
fn where_hot_restarts_are_off_only_a_changed_bootstrap_is_a_warning() {
    let mut world = World::healthy_with(|settings| {
        settings.no_hot_restart = Some("--disable-hot-restart".into());
        settings.rotation = Rotation::InPlace;
    });
    world.send(write(0, "b"));
    world.run(secs(1));
    world.expect_ok();
    world.set_bootstrap(Ok(bootstrap(1)));
    world.end_streams();
    world.expect(Warning, Reason::RestartPending, "--disable-hot-restart");
    world.run(secs(1));
    world.expect_count(VALIDATE, 0);
}

#[test]
fn an_envoy_that_cannot_hot_restart_is_not_asked_again_but_its_successor_is() {
    let mut world = World::healthy();
    world.validation = Err(RestartError::Unsupported("another version".into()));
    world.send(Event::Reload);
    world.run(secs(30));
    world.expect_count(VALIDATE, 1);
    world.expect(Warning, Reason::RestartPending, "another version");
    assert_eq!(world.status().rotation, RotationMode::InPlace);
    world.validation = Ok(());
    world.kill(1);
    world.run(secs(1));
    world.expect_ok();
    world.send(Event::Reload);
    world.run(secs(1));
    world.expect_envoys(&[3]);
}

#[test]
fn restarts_that_wait_for_a_draining_envoy_merge_into_one() {
    let mut world = World::healthy();
    world.envoy(1).connections = 1;
    for event in [write(0, "b"), write(0, "c"), Event::Reload, Event::Reload] {
        world.send(event);
        world.run(secs(1));
    }
    world.expect(Warning, Reason::RestartPending, "Envoy #1 is still draining");
    world.envoy(1).connections = 0;
    world.run(secs(10));
    world.expect_envoys(&[3]);
    world.expect_ok();
}

#[test]
fn a_restart_waits_for_consul_unless_it_is_for_another_proxy() {
    let mut world = World::healthy();
    world.consul.xds = OUTAGE;
    world.run(secs(1));
    world.set_bootstrap(Ok(bootstrap(1)));
    world.run(secs(10));
    world.expect_condition(Reason::RestartPending, "Consul does not answer");
    world.expect_count(VALIDATE, 0);
    world.set_bootstrap(Ok(other_bootstrap()));
    world.expect_count(VALIDATE, 1);
}

#[test]
fn a_stream_that_only_resumes_after_sighup_is_no_warning() {
    let mut world = World::healthy();
    world.send(Event::Reload);
    world.expect_ok();
}

#[test]
fn a_restart_for_a_token_waits_until_the_keeper_has_seen_the_whole_configuration() {
    for (event, waits) in [(write(0, "b"), true), (Event::Reload, false)] {
        let mut world = hot_restarting();
        configure(&mut world, 1, Configuration { has_unseen_resources: true, ..with_lua() });
        world.send(event);
        world.run(secs(1));
        if waits {
            world.expect(Warning, Reason::RestartPending, "yet to send Envoy's configuration");
            configure(&mut world, 1, Configuration::default());
            world.run(secs(1));
        }
        world.expect_envoys(&[2]);
    }
}

#[test]
fn after_a_refused_update_only_a_changed_bootstrap_gets_a_hot_restart() {
    let mut world = hot_restarting();
    world.update(1, "Route", Err("bad"));
    world.send(write(0, "b"));
    world.run(secs(1));
    world.expect(Warning, Reason::RestartPending, "would lack what this one refused");
    world.set_bootstrap(Ok(bootstrap(1)));
    world.run(secs(1));
    world.expect_envoys(&[2]);
}

#[test]
fn a_restart_for_the_admin_port_is_not_worth_unknown_configuration() {
    let mut world = World::healthy();
    world.holds = COMPARE;
    world.send(write(0, "b"));
    world.settle();
    configure(&mut world, 1, with_lua());
    configure(&mut world, 2, with_lua());
    world.holds = NOTHING;
    world.run(secs(10));
    world.expect_envoys(&[1]);
    world.expect_logged("restart_failed", "got a Lua filter while it started", 1);
    world.expect(
        Warning,
        Reason::RestartPending,
        "admin port, but a new Envoy may lack what a Lua",
    );
}
