//! Cases that take many hours on the virtual clock. `make mutants` leaves them out, to save time.

use super::consul::Xds;
use super::fixtures::{millis, secs, settings, token, write};
use super::world::World;
use crate::grpc::Code;
use crate::health::HealthStatus::{Critical, Warning};
use crate::health::Reason;
use crate::source::SourceKind::Login;
use crate::supervisor::action::{Action, ConsulRequest};
use crate::supervisor::settings::Reregister;

#[test]
fn a_days_outage_is_a_warning_with_jittered_retries_under_the_cap() {
    let mut world = World::healthy();
    world.consul.xds = Xds::Fails(Code::UNAVAILABLE);
    world.run(secs(86_400));
    assert_eq!((world.exit, world.verdict()), (None, (Warning, Reason::ConsulUnreachable)));
    let pauses = &world.pauses(|action| matches!(action, Action::ConnectStream { .. }))[10..];
    assert!(pauses.iter().all(|pause| (millis(7500)..=secs(15)).contains(pause)));
    assert!(pauses.iter().any(|pause| *pause < secs(8)));
    assert!(pauses.iter().any(|pause| *pause > millis(14_500)));
}

#[test]
fn after_a_day_without_a_token_a_good_one_works_at_once() {
    let mut world = World::healthy();
    world.consul.valid = vec![token("b")];
    world.run(secs(86_400));
    assert_eq!(world.verdict(), (Critical, Reason::AclNotFound));
    world.send(write(0, "b"));
    world.settle();
    world.expect_ok();
}

#[test]
fn ten_hours_of_logins_keep_their_rhythm_and_leave_one_token() {
    let mut world = World::new(settings(&[Login]), 1, &[], Vec::new());
    world.consul.login_ttl = Some(secs(300));
    world.run(secs(36_000));
    let pauses = world.pauses(|action| matches!(action, Action::Consul(_, ConsulRequest::LogIn)));
    assert!(pauses.iter().all(|pause| (secs(180)..=secs(220)).contains(pause)));
    assert_eq!(world.consul.valid.len(), 1);
}

#[test]
fn hours_of_failed_writes_pile_up_no_login_tokens() {
    let mut settings = settings(&[Login]);
    settings.reregister = Reregister::Always;
    let mut world = World::new(settings, 1, &[], Vec::new());
    world.consul.login_ttl = Some(secs(60));
    world.run(secs(1));
    world.fails = |action| matches!(action, Action::Consul(_, ConsulRequest::Registration { .. }));
    world.run(secs(7200));
    assert!(world.consul.valid.len() <= 4, "{} tokens are left", world.consul.valid.len());
    assert!(world.consul.valid.contains(&token("login-1")), "the registration is on the first");
}
