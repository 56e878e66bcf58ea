//! Envoy's leaf certificate: when it is read, when it has expired, and when it counts as evidence.

use super::prelude::*;

/// A keeper that has run for 3 s, whose Envoy started on a leaf with so many seconds left.
fn with_leaf(left: u64) -> World {
    let mut world = World::starting(|_| {});
    world.leaf_expires = Some(world.now + secs(left));
    world.consul.nomad_is_silent = true;
    world.run(secs(3));
    world
}

#[test]
fn certificates_are_judged_in_every_round_and_after_an_update_that_can_change_them() {
    let mut world = with_leaf(50_000);
    assert_eq!(world.status().leaf_expires_in_seconds, Some(49_997));
    world.run(secs(2));
    world.update(1, TypeUrl::ENDPOINTS, Ok(()));
    world.run_until(READ_LEAF);
    assert_eq!(world.pauses(READ_LEAF).last(), Some(&secs(4)));
    world.run(secs(1));
    world.leaf_expires = Some(world.now + secs(40_000));
    world.update(1, TypeUrl::CLUSTER, Ok(()));
    world.settle();
    assert_eq!(world.status().leaf_expires_in_seconds, Some(40_000));
}

#[test]
fn no_fault_of_a_chain_is_ok_and_only_an_expiry_in_the_mesh_is_critical() {
    use crate::envoy::ChainFault::*;
    let mut world = with_leaf(50_000);
    for (fault, status) in
        [(OutsideMesh, Warning), (Untrusted, Warning), (NotYetValid, Warning), (Expired, Critical)]
    {
        world.chain_fault = Some(fault);
        world.run(secs(10));
        world.expect(status, Reason::LeafExpired, "");
    }
}

#[test]
fn each_leaf_gets_one_fresh_stream_when_it_enters_the_last_5_percent_of_its_life() {
    let mut world = with_leaf(3600 + 103);
    assert_eq!(world.run_until(CONNECT), secs(100));
    world.settle();
    world.run(secs(60));
    world.expect_count(CONNECT, 2);
    world.leaf_expires = Some(world.now + secs(3600 + 30));
    world.update(1, TypeUrl::CLUSTER, Ok(()));
    assert_eq!(world.run_until(CONNECT), secs(30));
}

#[test]
fn an_expired_leaf_is_critical_until_a_new_one_comes() {
    let mut world = with_leaf(33);
    world.run(secs(29));
    world.expect_ok();
    world.run(secs(1));
    world.expect(Critical, Reason::LeafExpired, "has expired");
    world.run(secs(60));
    world.leaf_expires = Some(world.now + LEAF_LIFE);
    world.update(1, TypeUrl::CLUSTER, Ok(()));
    world.settle();
    assert!(!world.reasons().contains(&Reason::LeafExpired));
}

#[test]
fn a_late_leaf_is_evidence_only_once_consul_has_had_time_to_renew_it() {
    for (is_renewed, takeovers) in [(true, 0), (false, 1)] {
        let mut world = with_leaf(3600 + 30);
        world.consul.xds = OUTAGE;
        world.run(secs(600));
        world.expect_count(REGISTRATION, 0);
        world.expect(Warning, Reason::ConsulUnreachable, "");
        world.consul.xds = Xds::Works;
        world.run(secs(45));
        if is_renewed {
            world.leaf_expires = Some(world.now + LEAF_LIFE);
        }
        world.run(secs(200));
        world.expect_count(TAKE_OVER, takeovers);
    }
}

#[test]
fn a_late_leaf_is_no_evidence_until_the_agent_has_had_a_leader_for_a_minute() {
    let mut world = with_leaf(3000);
    world.consul.has_no_leader = true;
    world.run(secs(170));
    world.expect_count(REGISTRATION, 0);
    world.consul.has_no_leader = false;
    assert!((50..=130).contains(&world.run_until(TAKE_OVER).as_secs()));
}

#[test]
fn a_late_leaf_that_has_become_evidence_stays_so_through_an_outage() {
    let mut world = with_leaf(3000);
    world.run(secs(70));
    world.expect(Warning, Reason::RegistrationStale, "the certificate is about to expire");
    world.consul.xds = OUTAGE;
    world.run(secs(10));
    world.expect_condition(Reason::RegistrationStale, "The keeper is renewing it");
}
