//! Asking Nomad and taking over, as `docs/tokens.md` describes them under "The registration".

use super::prelude::*;
use crate::consul::{ConsulError, RegistrationOp};
use crate::status::RegistrationState;

const ABORTS: Xds = Xds::Fails(Code::ABORTED);

fn always() -> World {
    World::healthy_with(|settings| settings.reregister = Reregister::Always)
}

/// A keeper with `--reregister always` that logs in about every 20 s.
fn always_with_login() -> World {
    let mut settings = settings(&[SourceKind::Login]);
    settings.reregister = Reregister::Always;
    let mut world = World::new(settings, 1, &[], Vec::new());
    world.consul.login_ttl = Some(secs(30));
    world.run(secs(1));
    world
}

/// The token of the latest action of this kind.
fn last_token(world: &World, kind: Kind) -> &str {
    match world.last(kind) {
        Action::Consul(_, ConsulRequest::Registration { token, .. }) => token.expose(),
        _ => unreachable!(),
    }
}

#[track_caller]
fn expect_state(world: &World, state: RegistrationState) {
    assert_eq!(world.status().registration.state, state);
}

#[test]
fn nomad_is_asked_once_after_a_rotation_or_a_rewrite_of_the_bootstrap() {
    for event in [write(0, "b"), Event::BootstrapRead(Ok(bootstrap(0)))] {
        let mut world = in_place();
        world.expect_count(REGISTRATION, 0);
        world.send(event);
        world.run(secs(1));
        expect_state(&world, RegistrationState::AskedNomad);
        world.expect_logged("resync_requested", "", 1);
        world.run(secs(10));
        expect_state(&world, RegistrationState::Untouched);
        world.expect_count(REGISTRATION, 2);
        world.expect_logged("resynced", "", 1);
        assert_eq!(world.status().registration.renewed_seconds_ago, Some(9));
        assert!(stop(&mut world).registration.is_none());
    }
}

#[test]
fn nomad_is_asked_only_while_the_stream_is_answered_and_no_token_is_probed() {
    for (xds, holds) in [(OUTAGE, NOTHING), (Xds::Works, PROBE)] {
        let mut world = in_place();
        (world.consul.xds, world.holds) = (xds, holds);
        world.settle();
        world.send(write(0, "b"));
        world.set_bootstrap(Ok(bootstrap(0)));
        world.run(secs(5));
        world.expect_count(REGISTRATION, 0);
        (world.consul.xds, world.holds) = (Xds::Works, NOTHING);
        world.run(secs(10));
        assert_eq!(last_token(&world, MARK), "b");
    }
}

#[test]
fn nothing_is_written_with_never_or_without_the_http_api_but_the_evidence_shows() {
    let never = World::healthy_with(|settings| settings.reregister = Reregister::Never);
    let no_http = World::healthy_with(|settings| settings.has_http = false);
    no_http.expect_count(ASK_AGENT, 0);
    for (mut world, state, remedy) in [
        (never, RegistrationState::Off, "run `envoy-keeper node release`."),
        (no_http, RegistrationState::NoHttpAddress, "or set --http-addr."),
    ] {
        world.send(write(0, "b"));
        world.run(secs(3));
        world.consul.xds = ABORTS;
        world.run(secs(10));
        world.expect_count(REGISTRATION, 0);
        world.expect(Warning, Reason::RegistrationStale, remedy);
        expect_state(&world, state);
    }
}

#[test]
fn a_proxy_that_nomad_did_not_register_is_never_marked_but_is_taken_over_on_evidence() {
    let mut world = running_on(other_bootstrap());
    world.send(write(0, "b"));
    world.run(secs(3));
    world.expect_count(REGISTRATION, 0);
    world.consul.xds = ABORTS;
    world.run(secs(3));
    world.expect(Warning, Reason::RegistrationStale, "code 10. The keeper is renewing it");
    world.consul.xds = Xds::Works;
    world.run(secs(10));
    world.expect_count(REGISTRATION, 1);
    assert_eq!(op(world.last(TAKE_OVER)), Some(RegistrationOp::TakeOver { force: false }));
    expect_state(&world, RegistrationState::TakenOver);
    world.expect(Warning, Reason::ChecksStale, "register the service again");
}

#[test]
fn a_silent_nomad_is_a_warning_about_its_token_and_no_reason_to_take_over() {
    let mut world = World::healthy();
    world.consul.nomad_is_silent = true;
    world.send(write(0, "b"));
    world.run(secs(74));
    assert_eq!(last_token(&world, MARK), "b");
    world.expect_ok();
    world.expect_count(POLL_MARK, 37);
    world.run(secs(600));
    world.expect_count(TAKE_OVER, 0);
    world.expect_logged("resync_requested", "", 1);
    assert_eq!(world.pauses(POLL_MARK).last(), Some(&secs(15)));
    world.expect(Warning, Reason::NomadSilent, "restart the Nomad client");
    world.consul.nomad_is_silent = false;
    world.run(secs(16));
    world.expect_ok();
}

#[test]
fn nomad_is_not_called_silent_while_the_agent_is_away() {
    let mut world = in_place();
    world.fails = POLL_MARK;
    world.send(write(0, "b"));
    world.run(secs(120));
    world.expect_ok();
    world.expect_count(MARK, 1);
    world.expect_logged("registration_failed", "away", 1);
    assert_eq!(world.status().registration.problem.as_deref(), Some("away"));
}

#[test]
fn a_mark_that_fails_is_set_again_and_at_once_after_a_change() {
    for event in [write(0, "c"), Event::BootstrapRead(Ok(bootstrap(0)))] {
        let mut world = in_place();
        world.fails = MARK;
        world.send(write(0, "b"));
        world.run(secs(60));
        assert!((9..=13).contains(&world.count(MARK)));
        world.expect_count(POLL_MARK, 0);
        world.actions.clear();
        world.send(event);
        world.settle();
        world.expect_count(MARK, 1);
    }
}

#[test]
fn a_mark_that_was_taken_back_is_set_again() {
    let mut world = in_place();
    world.send(write(0, "b"));
    world.run(secs(1));
    world.consul.registration_error = Some(ConsulError::NotAttempted("a loss".into()));
    world.run(secs(2));
    assert!(MARK(world.last(REGISTRATION)));
}

#[test]
fn a_rotation_during_nomads_answer_is_asked_for_too() {
    let mut world = in_place();
    world.holds = POLL_MARK;
    for secret in ["b", "c"] {
        world.send(write(0, secret));
        world.run(secs(3));
    }
    world.holds = NOTHING;
    world.run(secs(1));
    assert_eq!(last_token(&world, MARK), "c");
}

#[test]
fn the_third_code_10_brings_a_takeover_and_nomad_then_gets_the_service_back() {
    let mut world = World::healthy();
    world.consul.xds = ABORTS;
    world.run_until(TAKE_OVER);
    world.expect_count(CONNECT, 3);
    world.consul.nomad_is_silent = true;
    world.settle();
    world.expect_count(MARK, 1);
    world.consul.xds = Xds::Works;
    world.run(secs(10));
    world.expect(Warning, Reason::ChecksStale, "restart the Nomad client");
    world.expect_logged("registration_moved", "", 1);
    world.consul.nomad_is_silent = false;
    world.run(secs(3));
    world.expect_ok();
    expect_state(&world, RegistrationState::Untouched);
    world.expect_count(TAKE_OVER, 1);
}

#[test]
fn a_stale_registration_that_cannot_be_mended_is_critical_after_the_grace() {
    let mut world = World::healthy_with(|settings| settings.auth_grace = secs(30));
    (world.consul.xds, world.fails) = (ABORTS, REGISTRATION);
    world.run(secs(29));
    world.expect(Warning, Reason::RegistrationStale, "as the keeper cannot: away");
    world.expect_count(MARK, 0);
    world.run(secs(2));
    world.expect(Critical, Reason::RegistrationStale, "");
}

#[test]
fn code_10_shows_that_a_token_got_in_so_the_registration_is_the_fault_to_name() {
    let mut world = World::healthy_with(|settings| settings.auth_grace = secs(60));
    world.consul.valid.clear();
    world.run(secs(5));
    world.consul.create("a");
    world.consul.xds = ABORTS;
    world.run_until(TAKE_OVER);
    world.expect(Critical, Reason::AclNotFound, "");
    world.run(secs(60));
    world.expect(Critical, Reason::RegistrationStale, "");
    world.consul.valid.clear();
    world.run(secs(16));
    world.expect(Critical, Reason::AclNotFound, "");
}

#[test]
fn a_registration_that_cannot_be_written_back_whole_is_left_to_nomad_unless_always() {
    for (mut world, is_left) in [
        (World::healthy(), true),
        (World::starting(|settings| settings.reregister = Reregister::Always), false),
    ] {
        world.consul.registration_error = Some(ConsulError::NotAttempted("a loss".into()));
        world.run(secs(1));
        world.consul.xds = ABORTS;
        world.run(secs(10));
        assert_eq!((world.count(TAKE_OVER) == 1, world.count(MARK) > 0), (is_left, is_left));
    }
}

#[test]
fn checks_that_differ_from_the_catalog_are_evidence_only_after_30_seconds() {
    let mut world = World::healthy();
    (world.consul.nomad_is_silent, world.consul.checks_differ) = (true, true);
    world.run_until(ASK_AGENT);
    assert_eq!(world.run_until(TAKE_OVER), secs(30));
    world.expect(Warning, Reason::RegistrationStale, "does not reach the catalog");
    world.run(secs(30));
    world.expect_count(TAKE_OVER, 1);
    assert_eq!(world.reasons(), [Reason::ChecksStale]);
}

#[test]
fn a_gateway_is_taken_over_only_with_always_and_is_never_marked_with_a_login_token() {
    for (source, reregister, marks, takeovers) in [
        (SourceKind::TokenFile, Reregister::Auto, 1, 0),
        (SourceKind::Login, Reregister::Auto, 0, 0),
        (SourceKind::TokenFile, Reregister::Always, 0, 2),
    ] {
        let mut settings = settings(&[source]);
        (settings.gateway, settings.reregister) = (Some(Gateway::Mesh), reregister);
        let first = Vec::from_iter((source == SourceKind::TokenFile).then(|| write(0, "a")));
        let mut world = World::new(settings, 1, &["a"], first);
        world.consul.nomad_is_silent = true;
        world.run(secs(3));
        world.consul.xds = ABORTS;
        world.run(secs(10));
        assert_eq!((world.count(MARK), world.count(TAKE_OVER)), (marks, takeovers));
        let words = if marks + takeovers == 0 { "node release`." } else { "is renewing it" };
        world.expect(Warning, Reason::RegistrationStale, words);
    }
}

#[test]
fn a_sidecar_is_marked_with_a_login_token() {
    let mut world = logging_in();
    world.run(secs(3));
    world.set_bootstrap(Ok(bootstrap(0)));
    assert_eq!(last_token(&world, MARK), "login-1");
}

#[test]
fn always_moves_the_registration_to_each_token_and_never_asks_nomad() {
    let mut world = always();
    assert_eq!(op(world.last(TAKE_OVER)), Some(RegistrationOp::TakeOver { force: true }));
    world.consul.takeover.loss = Some("a field is unknown".into());
    world.send(write(0, "b"));
    world.run(secs(10));
    world.expect_count(REGISTRATION, 2);
    assert_eq!(last_token(&world, TAKE_OVER), "b");
    world.expect_logged("registration_incomplete", "a field is unknown", 1);
    assert_eq!(world.status().registration.problem.as_deref(), Some("a field is unknown"));
}

#[test]
fn with_always_the_checks_are_stale_once_the_first_token_is_gone() {
    for has_checks in [true, false] {
        let mut world = always();
        world.consul.takeover.has_checks = has_checks;
        world.consul.delete("env");
        world.send(write(0, "b"));
        world.run(secs(70));
        world.expect_ok();
        world.consul.delete("a");
        world.run(secs(10));
        assert_eq!(world.reasons().contains(&Reason::ChecksStale), has_checks);
    }
}

#[test]
fn with_always_the_checks_are_stale_once_they_differ_from_the_catalog() {
    let mut world = always();
    world.consul.checks_differ = true;
    world.run(secs(50));
    assert_eq!(world.reasons(), [Reason::ChecksStale]);
}

#[test]
fn the_checks_were_never_on_a_login_token() {
    let mut world = always_with_login();
    world.run(secs(60));
    world.expect_ok();
    assert_eq!(world.consul.valid.len(), 1);
}

#[test]
fn while_writes_fail_the_tokens_that_the_registration_may_be_on_are_kept() {
    let mut world = always_with_login();
    world.fails = REGISTRATION;
    world.run(secs(110));
    assert_eq!(world.consul.valid, ["login-1", "login-5", "login-6"].map(token));
    world.fails = NOTHING;
    world.run(secs(16));
    assert_eq!(world.consul.valid.len(), 1);
}

#[test]
fn a_stop_lets_a_write_finish_and_leaves_the_registrations_token_to_the_cleanup() {
    let mut world = always_with_login();
    world.consul.takeover.parent_id = Some("web".into());
    world.run_until(LOG_OUT);
    world.holds = REGISTRATION;
    world.run_until(TAKE_OVER);
    let cleanup = stop(&mut world);
    world.expect_count(CANCEL, 0);
    let registration = cleanup.registration.unwrap();
    assert_eq!(
        (cleanup.log_out, registration.holds),
        (vec![], vec![token("login-2"), token("login-3")])
    );
    assert_eq!((registration.proxy.id, registration.parent_id), (PROXY.into(), Some("web".into())));
}
