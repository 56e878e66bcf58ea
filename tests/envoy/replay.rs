//! When a replay is withheld. `tests/consul/replay.rs` shows one at work.

use std::sync::Arc;

use lab::pki::Leaf;
use lab::process::signal;
use lab::*;

/// `/status` must say why, and an Envoy that starts on a dead token must stay empty.
fn assert_withheld(lab: &Lab, keeper: &Keeper, why: &str) {
    soon(&format!("/status says {why:?}"), || {
        let replay = &keeper.status()["replay"];
        replay["usable"] == false && replay["problem"].as_str().is_some_and(|it| it.contains(why))
    });
    lab.xds.revoke(FIRST);
    let envoy = keeper.envoy();
    signal(envoy, Signal::SIGKILL);
    soon("another Envoy runs", || keeper.envoys().iter().any(|pid| *pid != envoy));
    throughout(secs(2), "it gets nothing", || traffic::edition(lab.layout.inbound).is_none());
    assert_eq!(keeper.metric("replays_total"), Some(0.0));
}

#[test]
fn nothing_is_replayed_past_the_limit_or_when_it_is_off() {
    for (limit, why) in [("100", "--replay-limit"), ("0", "--replay-limit")] {
        let lab = Lab::new();
        let keeper = lab.keeper().args(format!("--replay-limit {limit}")).start();
        assert_withheld(&lab, &keeper, why);
    }
}

#[test]
fn nothing_is_replayed_after_a_nack() {
    let lab = Lab::new();
    let keeper = lab.keeper().start();
    lab.xds.edit(|mesh| mesh.bad_listener = true);
    assert_withheld(&lab, &keeper, "refused");
}

#[test]
fn nothing_is_replayed_once_the_leaf_has_expired() {
    let lab = Lab::new();
    lab.xds.edit(|mesh| (mesh.upstreams, mesh.leaf) = (1, Some(Arc::new(Leaf::new(secs(6))))));
    let keeper = lab.keeper().args("--recheck-interval 1s").spawn();
    soon("it serves", || keeper.is_ready());
    assert_withheld(&lab, &keeper, "expired");
}

#[test]
fn nothing_is_replayed_for_another_proxy_id() {
    let lab = Lab::new();
    let keeper = lab.keeper().start();
    lab.write_bootstrap(FIRST, |bootstrap| bootstrap["node"]["id"] = "another".into());
    let serving = keeper.envoy();
    keeper.await_child(serving);
    signal(serving, Signal::SIGKILL);
    soon("an Envoy of the other ID runs alone", || {
        let status = keeper.status();
        status["proxy_id"] == "another" && status["replay"]["usable"] == false
    });
    throughout(secs(1), "it gets nothing", || traffic::edition(lab.layout.inbound).is_none());
}
