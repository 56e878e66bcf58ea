//! The keeper's own login, as `docs/tokens.md` describes it.

use super::prelude::*;
use crate::status::Fate;

#[test]
fn logins_come_at_about_two_thirds_of_a_life_and_each_old_token_is_logged_out() {
    let mut world = logging_in();
    world.consul.login_ttl = Some(secs(30));
    world.run(secs(10));
    assert_eq!(world.status().active_token.unwrap().expires_in_seconds, Some(20));
    world.run(secs(300));
    let pauses = world.pauses(LOG_IN);
    assert!(pauses.len() > 10 && pauses.iter().any(|pause| *pause != pauses[0]));
    assert!(pauses.iter().all(|pause| (secs(18)..=secs(22)).contains(pause)), "{pauses:?}");
    assert!(pauses.iter().any(|pause| *pause > secs(20)), "{pauses:?}");
    assert_eq!(world.consul.valid.len(), 1);
    world.expect_logged("logged_out", "", pauses.len());
    world.expect_count(REGISTRATION, 0);
}

#[test]
fn a_failed_login_backs_off_while_the_current_token_stays() {
    let mut world = logging_in();
    world.consul.login_ttl = Some(secs(300));
    world.run(secs(1));
    world.fails = LOG_IN;
    world.run_until(LOG_IN);
    world.actions.clear();
    world.run(secs(900));
    assert!((40..130).contains(&world.count(LOG_IN)));
    world.expect_ok();
    world.expect_logged("login_failed", "away", 1);
    assert_eq!(world.status().sources[0].problem.as_ref().unwrap().to_string(), "away");
}

#[test]
fn health_names_a_login_that_fails_and_a_new_jwt_is_tried_at_once() {
    let mut world = logging_in();
    world.fails = LOG_IN;
    world.run(secs(60));
    world.expect(Critical, Reason::Starting, "Waiting for a login: away");
    world.fails = NOTHING;
    world.send(Event::JwtWritten);
    world.run(millis(100));
    assert!(world.is_ready());

    world.fails = LOG_IN;
    world.consul.valid.clear();
    world.run(secs(3));
    world.expect(Critical, Reason::AclNotFound, "until the login works: away");
}

#[test]
fn a_lesser_source_is_used_only_once_the_first_login_has_failed() {
    let sources = [SourceKind::Login, SourceKind::Environment];
    let mut world = World::new(settings(&sources), 1, &["env"], vec![write(1, "env")]);
    world.holds = LOG_IN;
    world.run(secs(5));
    world.expect_envoys(&[]);
    (world.holds, world.fails) = (NOTHING, LOG_IN);
    world.run(secs(1));
    assert_eq!(world.stream_tokens(), ["env"]);
    world.expect_ok();
}

#[test]
fn a_deleted_token_is_replaced_by_a_login_and_not_by_a_lesser_source() {
    let sources = [SourceKind::Login, SourceKind::Environment];
    let mut world = World::new(settings(&sources), 1, &["env"], vec![write(1, "env")]);
    world.run(secs(3));
    world.holds = LOG_IN;
    world.consul.delete("login-1");
    world.run(secs(2));
    assert_eq!(world.stream_tokens(), ["login-1"]);
    world.holds = NOTHING;
    world.settle();
    assert_eq!(world.stream_tokens()[..2], ["login-1", "login-2"]);
}

#[test]
fn tokens_that_die_at_once_cause_no_storm_of_logins() {
    let mut world = logging_in();
    world.consul.login_ttl = Some(millis(10));
    world.run(secs(5));
    assert!(world.pauses(LOG_IN).iter().all(|pause| *pause >= millis(500)));
}

#[test]
fn a_login_whose_tokens_lack_rights_is_repeated_only_every_30_seconds() {
    let mut world = logging_in();
    world.consul.xds = Xds::Fails(Code::PERMISSION_DENIED);
    world.run(secs(299));
    assert_eq!((world.count(LOG_IN), world.consul.valid.len()), (10, 1));
}

#[test]
fn code_7_on_a_token_that_has_worked_causes_no_login() {
    let mut world = logging_in();
    world.run(secs(3));
    world.consul.xds = Xds::Fails(Code::PERMISSION_DENIED);
    world.run(secs(60));
    world.expect_count(LOG_IN, 1);
}

#[test]
fn a_token_is_logged_out_only_once_its_successor_works() {
    let mut world = logging_in();
    world.consul.login_ttl = Some(secs(30));
    world.holds = PROBE;
    world.run(secs(25));
    world.expect_count(LOG_OUT, 0);
    assert_eq!(world.status().active_token.unwrap().expires_in_seconds, None);
    world.holds = NOTHING;
    world.run(secs(1));
    assert_eq!(world.consul.valid, [token("login-2")]);
}

#[test]
fn while_logouts_fail_the_keeper_remembers_16_tokens() {
    let mut world = logging_in();
    world.consul.login_ttl = Some(secs(3));
    world.fails = LOG_OUT;
    world.run(secs(50));
    world.expect_logged("logout_failed", "away", 1);
    world.expect_logged("token_left", "", world.consul.logins - 16);
    world.fails = NOTHING;
    world.run(secs(16));
    assert!(!world.consul.valid.contains(&token(&format!("login-{}", world.consul.logins - 1))));
}

#[test]
fn the_last_token_is_logged_out_at_exit() {
    let mut world = logging_in();
    world.run(secs(3));
    let cleanup = stop(&mut world);
    assert_eq!(cleanup.log_out, [token("login-1")]);
    assert!(cleanup.registration.is_none());
}

#[test]
fn a_stop_waits_for_a_login_that_is_under_way_but_only_until_its_timeout() {
    for (login_takes, log_out) in [(3, vec![token("login-1")]), (5, vec![])] {
        let mut world = logging_in();
        world.holds = LOG_IN;
        world.send(Event::Stop);
        world.run(secs(login_takes));
        world.holds = NOTHING;
        world.settle();
        assert_eq!(stop(&mut world).log_out, log_out);
    }
}

#[test]
fn a_keeper_that_stops_logs_in_only_to_renew_a_token() {
    for (fails, logs_in) in [(NOTHING, true), (LOG_IN, false)] {
        let mut settings = settings(&[SourceKind::Login, SourceKind::Environment]);
        (settings.shutdown_delay, settings.shutdown_timeout) = (secs(30), secs(30));
        let mut world = World::new(settings, 1, &["env"], vec![write(1, "env")]);
        (world.consul.login_ttl, world.fails) = (Some(secs(30)), fails);
        world.run(secs(3));
        world.actions.clear();
        world.send(Event::Stop);
        world.run(secs(30));
        assert_eq!(world.count(LOG_IN) > 0, logs_in);
    }
}

#[test]
fn a_login_leaves_the_registration_alone_and_names_nomads_dead_token() {
    let sources = [SourceKind::Login, SourceKind::Bootstrap];
    let mut world = World::new(settings(&sources), 1, &["agent"], Vec::new());
    world.consul.login_ttl = Some(secs(60));
    world.set_bootstrap(Ok(LoadedBootstrap { token: Some(token("agent")), ..bootstrap(0) }));
    world.run(secs(15));
    world.expect_ok();
    world.actions.clear();
    world.consul.delete("agent");
    world.run(secs(600));
    world.expect_count(REGISTRATION, 0);
    world.expect(Warning, Reason::CandidateRejected, "restart the Nomad client with a new token");
    assert_eq!(world.status().sources[1].tokens[0].fate, Fate::Refused);
}
