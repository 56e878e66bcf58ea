//! What the endings of Envoy's stream mean for health, and when the next stream goes to Consul.

use super::prelude::*;
use crate::grpc::StreamError;
use crate::ids::StreamId;
use crate::xds::StreamEvent;

#[test]
fn an_idle_stream_is_never_ended() {
    let mut world = World::healthy();
    world.run(secs(3600));
    world.expect_count(CONNECT, 1);
    world.expect_envoys(&[1]);
    world.expect_ok();
}

#[test]
fn pauses_double_up_to_the_longest_and_jitter_takes_off_up_to_half() {
    let mut world = World::healthy();
    world.consul.xds = OUTAGE;
    world.run(secs(300));
    let pauses = &world.pauses(CONNECT)[2..];
    for (failures, pause) in (2..).zip(pauses) {
        let full = millis(250 << failures.min(10)).min(secs(15));
        assert!((full / 2..=full).contains(pause), "{pauses:?}");
    }
    assert!(pauses[10..].iter().any(|pause| *pause < secs(10)), "{pauses:?}");
    assert!(pauses[10..].iter().any(|pause| *pause > secs(13)), "{pauses:?}");
}

#[test]
fn a_stream_that_has_lasted_resets_the_pauses_and_the_count_of_failures() {
    let mut world = World::healthy();
    world.consul.xds = OUTAGE;
    world.run(secs(60));
    assert_eq!(world.status().stream.failures as usize, world.count(CONNECT));
    world.consul.xds = Xds::Works;
    world.run(secs(18));
    world.expect_ok();
    let stream = world.status().stream;
    assert_eq!((stream.failures, stream.last_ending.unwrap().code), (0, Some(14)));
    world.consul.xds = OUTAGE;
    assert!(world.run_until(CONNECT) <= millis(250));
}

#[test]
fn each_fault_is_a_warning_until_its_own_grace_ends() {
    for (xds, grace, reason, words) in [
        (OUTAGE, 30, Reason::ConsulUnreachable, "no (code 14)"),
        (Xds::Fails(Code::PERMISSION_DENIED), 20, Reason::PermissionDenied, "service:write"),
        (Xds::Silent, 30, Reason::NoConfig, "Consul does not answer"),
    ] {
        let mut world = World::healthy_with(|settings| {
            (settings.auth_grace, settings.outage_grace) = (secs(20), secs(30));
        });
        world.consul.xds = xds;
        world.end_streams();
        world.run(secs(grace - 1));
        world.expect(Warning, reason, words);
        world.run(secs(1));
        world.expect(Critical, reason, words);
        assert!(world.is_ready());
    }
}

#[test]
fn a_configuration_that_consul_cannot_make_stays_a_warning() {
    let mut world = World::healthy();
    world.consul.xds = Xds::Fails(Code::INVALID_ARGUMENT);
    world.end_streams();
    world.run(secs(3600));
    world.expect(Warning, Reason::NoConfig, "Consul says: no (code 3)");
}

#[test]
fn a_stream_is_unanswered_for_3_seconds_before_that_shows() {
    let mut world = World::healthy();
    world.consul.xds = Xds::Silent;
    world.end_streams();
    world.run(millis(2999));
    world.expect_ok();
    world.run(millis(1));
    world.expect(Warning, Reason::NoConfig, "");
}

#[test]
fn silence_after_an_outage_is_named_and_goes_on_with_the_same_grace() {
    let mut world = World::healthy_with(|settings| settings.outage_grace = secs(60));
    world.consul.xds = OUTAGE;
    world.run(secs(30));
    world.consul.xds = Xds::Silent;
    world.run(secs(29));
    world.expect(Warning, Reason::NoConfig, "");
    world.run(secs(1));
    world.expect(Critical, Reason::NoConfig, "");
}

#[test]
fn an_envoy_that_opens_no_stream_gets_no_green_and_hides_no_earlier_fault() {
    for (xds, reason) in [
        (Xds::Works, Reason::NoConfig),
        (OUTAGE, Reason::ConsulUnreachable),
        (Xds::Fails(Code::PERMISSION_DENIED), Reason::PermissionDenied),
        (Xds::Fails(Code::INVALID_ARGUMENT), Reason::NoConfig),
    ] {
        let mut world = World::healthy();
        world.consul.xds = xds;
        world.run(secs(1));
        world.kill(1);
        world.envoy(2).threads = Threads::MainThreadBusy;
        world.run(secs(4));
        assert_eq!(world.reasons(), [Reason::EnvoyDown, reason]);
    }
}

#[test]
fn a_dead_token_of_a_lesser_source_does_not_cut_the_grace_of_code_7_short() {
    let mut world = World::healthy();
    world.consul.valid = vec![token("a")];
    world.consul.xds = Xds::Fails(Code::PERMISSION_DENIED);
    world.run(secs(299));
    world.expect(Warning, Reason::PermissionDenied, "code 7");
    world.run(secs(2));
    world.expect(Critical, Reason::PermissionDenied, "code 7");
    world.consul.xds = Xds::Works;
    world.run(secs(31));
    world.expect_envoys(&[1]);
    world.expect_ok();
}

#[test]
fn the_death_of_the_accepted_token_is_critical_even_during_the_grace_of_code_7() {
    let mut world = running_on(bootstrap(0));
    world.consul.xds = Xds::Fails(Code::PERMISSION_DENIED);
    world.run(secs(1));
    world.consul.delete("a");
    world.run(secs(5));
    world.expect(Critical, Reason::AclNotFound, "code 16");
}

#[test]
fn a_token_with_the_rights_ends_permission_denied_at_once() {
    let mut world = in_place();
    world.consul.denied = vec![token("a"), token("env")];
    world.run(secs(10));
    world.send(write(0, "b"));
    world.settle();
    world.expect_ok();
}

#[test]
fn a_stream_that_is_answered_and_dropped_resets_no_backoff_and_no_grace() {
    let mut world = World::healthy_with(|settings| settings.outage_grace = secs(20));
    world.consul.xds = Xds::Flaps(Code::UNAVAILABLE);
    world.run(secs(19));
    world.expect(Warning, Reason::ConsulUnreachable, "");
    world.run(secs(11));
    world.expect(Critical, Reason::ConsulUnreachable, "");
    assert!(world.count(CONNECT) < 12);

    let mut world = World::healthy_with(|settings| settings.retry_attempts = 5);
    world.consul.xds = Xds::Flaps(Code::UNAVAILABLE);
    world.run(secs(30));
    assert_eq!(world.exit, Some(69));
}

#[test]
fn code_7_between_lost_connections_still_uses_up_its_grace() {
    let mut world = World::healthy();
    for code in [Code::PERMISSION_DENIED, Code::UNAVAILABLE].repeat(9) {
        world.consul.xds = Xds::Fails(code);
        world.run(secs(20));
    }
    world.expect(Critical, Reason::PermissionDenied, "");
}

#[test]
fn one_code_7_before_a_long_outage_does_not_turn_critical() {
    let mut world = World::healthy();
    world.consul.xds = Xds::Fails(Code::PERMISSION_DENIED);
    world.run(secs(1));
    world.consul.xds = OUTAGE;
    world.run(secs(3600));
    world.expect(Warning, Reason::ConsulUnreachable, "");
}

#[test]
fn code_8_uses_up_no_attempt_and_shows_only_if_it_lasts() {
    let mut world = World::healthy_with(|settings| settings.retry_attempts = 2);
    world.consul.xds = Xds::Fails(Code::RESOURCE_EXHAUSTED);
    world.run(secs(5));
    world.expect_ok();
    world.run(secs(60));
    world.expect(Warning, Reason::ConsulUnreachable, "code 8");
}

#[test]
fn a_refusal_uses_up_an_attempt_only_if_no_other_token_is_left() {
    let mut world = World::healthy_with(|settings| settings.retry_attempts = 1);
    world.consul.delete("a");
    world.run(secs(5));
    assert_eq!(world.exit, None);
    world.consul.delete("env");
    world.run(secs(5));
    assert_eq!(world.exit, Some(69));
}

#[test]
fn sighup_opens_a_fresh_stream_at_once() {
    let mut world = World::healthy();
    world.consul.xds = OUTAGE;
    world.run(secs(60));
    world.actions.clear();
    world.send(Event::Reload);
    world.settle();
    world.expect_count(CONNECT, 1);
}

#[test]
fn a_stream_that_the_keeper_has_ended_or_does_not_know_counts_for_nothing() {
    let mut world = in_place();
    world.send(write(0, "b"));
    world.run(secs(3));
    let failure = StreamEvent::Closed(Some(StreamError::Transport("reset".into())));
    world.send(Event::Stream(EnvoyId(1), StreamId(1), failure));
    world.send(Event::Stream(EnvoyId(9), StreamId(99), StreamEvent::Opened));
    world.expect_count(kind!(Action::EndStream(StreamId(99))), 1);
    world.expect_ok();
}

#[test]
fn a_refused_update_is_a_warning_until_one_of_its_type_is_accepted() {
    let mut world = World::healthy();
    for (error, remedy) in [
        ("bad", "Correct it in Consul"),
        ("cannot bind '0.0.0.0:1'", "Free that address"),
        ("failed to bind or apply socket options", "Free that address"),
    ] {
        world.update(1, TypeUrl::LISTENER, Err(error));
        world.update(1, TypeUrl::CLUSTER, Ok(()));
        world.expect(
            Warning,
            Reason::ConfigRejected,
            &format!("Listener update: {error}. {remedy}"),
        );
    }
    world.update(1, TypeUrl::LISTENER, Ok(()));
    world.expect_ok();
}

#[test]
fn a_refusal_that_even_a_resumed_stream_does_not_mention_is_dropped() {
    let mut world = World::healthy();
    world.update(1, "Route", Err("bad"));
    assert_eq!(world.run_until(CONNECT), secs(25));
    world.run(secs(24));
    world.expect(Warning, Reason::ConfigRejected, "");
    world.run(secs(1));
    world.expect_ok();
    world.run(secs(600));
    world.expect_count(CONNECT, 2);
}

#[test]
fn an_agent_without_a_leader_is_an_outage() {
    let mut world = World::healthy_with(|settings| settings.outage_grace = secs(30));
    world.consul.has_no_leader = true;
    world.run(secs(10));
    world.expect(Warning, Reason::ConsulUnreachable, "No cluster leader");
    world.run(secs(30));
    world.expect(Critical, Reason::ConsulUnreachable, "No cluster leader");
    world.consul.has_no_leader = false;
    world.run(secs(10));
    world.expect_ok();
}

#[test]
fn an_http_api_that_does_not_answer_is_logged_once_and_is_no_fault_of_the_proxy() {
    let mut world = World::healthy();
    world.fails = ASK_AGENT;
    world.run(secs(60));
    world.expect_ok();
    world.expect_logged("agent_unreachable", "away", 1);
    assert_eq!(world.status().registration.problem.as_deref(), Some("away"));
}
