//! The keeper reports when the leaf certificate expires. If its renewal is late, the keeper tries
//! a fresh stream before it blames the registration's token.

use std::sync::Arc;

use lab::pki::{Ca, Leaf};
use lab::*;

const HOUR: u64 = 3600;

fn give(lab: &Lab, leaf: Leaf) {
    lab.xds.edit(|mesh| (mesh.upstreams, mesh.leaf) = (1, Some(Arc::new(leaf))));
}

/// Makes a leaf certificate that has `hours` left of a lifetime of 100 hours.
fn with_hours_left(hours: u64) -> Leaf {
    let ca = Ca::named("mesh");
    Leaf { root: ca.pem(), pair: ca.leaf(hours) }
}

#[track_caller]
fn await_hours_left(keeper: &Keeper, hours: u64) {
    let about = |seconds: u64| (hours * HOUR - 120..=hours * HOUR).contains(&seconds);
    soon("/status has the leaf's time", || {
        keeper.status()["leaf_expires_in_seconds"].as_u64().is_some_and(about)
    });
    assert!(about(keeper.metric("leaf_expiry_seconds").unwrap() as u64));
}

#[test]
fn a_renewed_leaf_that_comes_only_on_a_fresh_stream_is_blamed_on_nobody() {
    let lab = Lab::new();
    let keeper = lab.keeper().args("--recheck-interval 200ms").start();
    assert!(keeper.status()["leaf_expires_in_seconds"].is_null());
    assert_eq!(keeper.metric("leaf_expiry_seconds"), None);
    give(&lab, with_hours_left(50));
    await_hours_left(&keeper, 50);

    let renewed = Arc::new(with_hours_left(100));
    let next = lab.xds.streams().len();
    lab.xds.edit(|mesh| mesh.leaf_from_stream = Some((next, renewed)));
    give(&lab, with_hours_left(4));
    await_hours_left(&keeper, 100);
    throughout(secs(3), "all is well", || keeper.has_health(200, "ok"));
    assert!(lab.xds.streams().len() == next + 1 && !keeper.log().contains("registration_stale"));
}

#[test]
fn a_leaf_that_stays_late_gets_one_fresh_stream_and_is_then_evidence() {
    let lab = Lab::new();
    give(&lab, with_hours_left(4));
    let keeper = lab.keeper().args("--recheck-interval 200ms").spawn();
    keeper.await_health(200, "registration_stale");
    throughout(secs(3), "one fresh stream does", || lab.xds.streams().len() == 2);
}

#[test]
fn a_leaf_that_has_expired_is_critical_until_the_next_comes() {
    let lab = Lab::new();
    give(&lab, Leaf::new(secs(5)));
    let keeper = lab.keeper().spawn();
    keeper.await_health(503, "leaf_expired");
    assert_eq!(keeper.metric("leaf_expiry_seconds"), Some(0.0));
    give(&lab, with_hours_left(100));
    keeper.await_health(200, "ok");
}

#[test]
fn a_chain_that_cannot_complete_a_handshake_is_not_ok() {
    let lab = Lab::new();
    let keeper = lab.keeper().start();
    let (valid, expired, early) = (|| -50..50, || -50..-1, || 1..50);
    for (chain, status) in [
        ([expired(), valid(), valid()], 503),
        ([valid(), expired(), valid()], 503),
        ([valid(), valid(), early()], 200),
        ([valid(), early(), valid()], 200),
        ([early(), valid(), valid()], 200),
    ] {
        give(&lab, Leaf::with_intermediate(chain));
        keeper.await_health(status, "leaf_expired");
        give(&lab, Leaf::with_intermediate([valid(), valid(), valid()]));
        keeper.await_health(200, "ok");
    }
}
