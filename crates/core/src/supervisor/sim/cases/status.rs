//! The fields of `/status`, as `docs/reference.md` lists them.

use super::prelude::*;
use crate::status::GenerationState::{Draining, Serving, Starting};
use crate::status::{Fate, GenerationState, StreamState};

/// The pid and the state of each Envoy.
fn generations(world: &World) -> Vec<(u32, GenerationState)> {
    world.status().generations.iter().map(|envoy| (envoy.pid.unwrap(), envoy.state)).collect()
}

#[test]
fn status_shows_a_healthy_proxy() {
    let mut world = World::healthy();
    world.run(secs(4));
    let status = world.status();
    assert!(status.ready && status.conditions.is_empty());
    assert_eq!((status.uptime_seconds, status.generations[0].age_seconds), (7, 7));
    assert_eq!((status.proxy_id.as_deref(), status.gateway), (Some(PROXY), None));
    assert_eq!(status.generations[0].token, None);
    let tokens = status.sources.iter().flat_map(|source| &source.tokens);
    let tokens = Vec::from_iter(tokens.map(|token| (token.fate, token.age_seconds)));
    assert_eq!(tokens, [(Fate::Active, 7), (Fate::Spare, 7)]);
}

#[test]
fn status_follows_the_stream() {
    let mut world = World::starting(|_| {});
    assert!(!world.status().ready && world.status().stream.state == StreamState::Closed);
    for (xds, state) in [
        (Xds::Silent, StreamState::Unanswered),
        (Xds::Works, StreamState::Answered),
        (OUTAGE, StreamState::Retrying),
    ] {
        world.consul.xds = xds;
        world.settle();
        assert_eq!(world.status().stream.state, state);
    }
    world.consul.xds = Xds::Works;
    world.run(secs(5));
    let ending = world.status().stream.last_ending.unwrap();
    assert_eq!((ending.message.as_str(), ending.seconds_ago), ("no", 5));
}

#[test]
fn status_follows_a_hot_restart_and_the_youngest_envoy_has_the_admin_port() {
    let mut world = World::healthy();
    world.envoy(1).connections = 1;
    world.send(Event::Reload);
    world.run_until(SPAWN);
    assert_eq!(generations(&world), [(101, Serving), (102, Starting)]);
    assert!(world.supervisor.admin_address().unwrap().to_string().ends_with("/admin-102"));
    world.run(secs(1));
    assert_eq!(generations(&world), [(102, Serving), (101, Draining)]);
    assert_eq!(world.supervisor.envoy_ids(), [EnvoyId(2), EnvoyId(1)]);
}

#[test]
fn rotation_is_in_place_where_envoy_cannot_hot_restart() {
    let world = World::healthy_with(|settings| settings.no_hot_restart = Some("off".into()));
    assert_eq!(world.status().rotation, RotationMode::InPlace);
}
