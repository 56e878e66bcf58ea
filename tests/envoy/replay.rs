//! The keeper replays a configuration only when that is safe. `tests/consul/replay.rs` shows a
//! replay with real Consul.

use std::sync::Arc;

use lab::pki::Leaf;
use lab::process::signal;
use lab::xds::{Feature, Status};
use lab::*;

/// Checks that `/status` says why there is no replay, and that an Envoy which starts on a dead
/// token gets no configuration.
fn assert_no_replay(lab: &Lab, keeper: &Keeper, why: &str) {
    soon(&format!("/status says {why:?}"), || {
        let replay = &keeper.status()["replay"];
        replay["usable"] == false
            && replay["problem"].as_str().is_some_and(|problem| problem.contains(why))
    });
    lab.xds.revoke(FIRST);
    let envoy = keeper.envoy();
    signal(envoy, Signal::SIGKILL);
    soon("another Envoy runs", || keeper.envoys().iter().any(|pid| *pid != envoy));
    throughout(secs(2), "Envoy gets nothing", || traffic::edition(lab.layout.inbound).is_none());
    assert_eq!(keeper.metric("replays_total"), Some(0.0));
}

#[test]
fn nothing_is_replayed_past_the_limit_or_when_it_is_off() {
    for (limit, why) in [("100", "--replay-limit"), ("0", "--replay-limit")] {
        let lab = Lab::new();
        let keeper = lab.keeper().args(format!("--replay-limit {limit}")).start();
        assert_no_replay(&lab, &keeper, why);
    }
}

#[test]
fn nothing_is_replayed_after_a_nack() {
    let lab = Lab::new();
    let keeper = lab.keeper().start();
    lab.xds.edit(|mesh| mesh.bad_listener = true);
    assert_no_replay(&lab, &keeper, "refused");
}

#[test]
fn nothing_is_replayed_once_the_leaf_has_expired() {
    let lab = Lab::new();
    lab.xds.edit(|mesh| (mesh.upstreams, mesh.leaf) = (1, Some(Arc::new(Leaf::new(secs(6))))));
    let keeper = lab.keeper().args("--recheck-interval 1s").spawn();
    soon("Envoy serves", || keeper.is_ready());
    assert_no_replay(&lab, &keeper, "expired");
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
    throughout(secs(1), "Envoy gets nothing", || traffic::edition(lab.layout.inbound).is_none());
}

#[test]
fn replay_goes_on_working_after_a_replayed_envoy_has_been_hot_restarted() {
    let lab = Lab::new();
    let keeper = lab.keeper().args(crate::BRISK).start();
    for (dead, next) in [(FIRST, "second"), ("second", "third")] {
        soon("a replay is possible", || keeper.status()["replay"]["usable"] == true);
        lab.xds.revoke(dead);
        let killed = keeper.envoy();
        signal(killed, Signal::SIGKILL);
        let replayed = keeper.await_successor(killed);
        soon("Envoy serves by replay", || traffic::edition(lab.layout.inbound).is_some());
        lab.supply(next);
        keeper.await_successor(replayed);
        keeper.await_one_generation();
    }
}

#[test]
fn a_replay_is_never_older_than_what_the_starting_envoy_has_accepted() {
    let lab = Lab::new();
    lab.switch_on([Feature::Server(lab.layout.app), Feature::TcpListener(lab.at(9191))]);
    let wait =
        format!("while [ -e hold ]; do sleep 0.02; done; exec {} \"$@\"", lab.envoy.display());
    let keeper = lab.keeper().option("ENVOY", lab.script("envoy", &wait)).start();
    soon("a replay is possible", || keeper.status()["replay"]["usable"] == true);
    // Consul removes the listener after one Envoy has died and before the next starts.
    lab.write("hold", "");
    signal(keeper.envoy(), Signal::SIGKILL);
    soon("the dead Envoy's stream has ended", || !lab.xds.feeds_only(FIRST));
    lab.xds.withhold("RouteConfiguration");
    lab.xds.edit(|mesh| mesh.features.clear());
    std::fs::remove_file(lab.path("hold")).unwrap();
    soon("the next has listeners that wait for their routes", || {
        lab.admin("/config_dump").is_some_and(|dump| dump.contains("warming_state"))
    });
    lab.xds.edit(|mesh| mesh.fault = Some(Status::unavailable("away")));
    soon("Envoy serves by replay", || traffic::edition(lab.layout.inbound).is_some());
    assert!(traffic::Connection::open(lab.at(9191)).is_err());
}

#[test]
fn the_replay_comes_back_once_the_configuration_fits_again() {
    // The second update is too large even to be read.
    for ballast in [200 << 10, 3 << 20] {
        let lab = Lab::new();
        let keeper = lab.keeper().args("--replay-limit 100KiB --rotation in-place").start();
        let is_usable = || keeper.status()["replay"]["usable"] == true;
        lab.xds.edit(|mesh| mesh.ballast = ballast);
        soon("no replay is possible", || !is_usable());
        lab.assert_updates_arrive();
        let streams = lab.xds.streams().len();
        throughout(secs(1), "Consul is left alone", || lab.xds.streams().len() == streams);

        lab.xds.edit(|mesh| mesh.ballast = 0);
        let edition = lab.xds.publish();
        soon("a replay is possible", is_usable);
        lab.xds.revoke(FIRST);
        let killed = keeper.envoy();
        signal(killed, Signal::SIGKILL);
        keeper.await_successor(killed);
        soon("Envoy serves by replay", || traffic::edition(lab.layout.inbound) == Some(edition));
    }
}

#[test]
fn the_replay_comes_back_once_the_endpoints_can_be_read_again() {
    let lab = Lab::new();
    lab.xds.grow(1);
    let keeper = lab.keeper().args("--replay-limit 100KiB").start();
    let is_usable = || keeper.status()["replay"]["usable"] == true;
    soon("a replay is possible", is_usable);
    lab.xds.edit(|mesh| mesh.endpoint_ballast = 3 << 20);
    soon("no replay is possible", || !is_usable());
    lab.xds.edit(|mesh| mesh.endpoint_ballast = 0);
    soon("a replay is possible again", is_usable);
    lab.xds.revoke(FIRST);
    let killed = keeper.envoy();
    signal(killed, Signal::SIGKILL);
    keeper.await_successor(killed);
    soon("Envoy serves by replay", || traffic::edition(lab.layout.inbound).is_some());
}

#[test]
fn with_replay_off_a_route_that_has_gone_holds_up_no_restart_after_an_upgrade() {
    let lab = Lab::new();
    let keeper = lab.keeper().hot_restarting().args("--replay-limit 0").start();
    let old = keeper.envoy();
    // The listeners that use the route drain, and ask for it until they are gone.
    lab.xds.edit(|mesh| {
        mesh.without_listeners = vec!["public_listener", "outbound_listener"];
        mesh.lost = vec!["routes"];
    });
    soon("the listeners drain", || {
        lab.admin("/config_dump").is_some_and(|dump| dump.contains("draining_state"))
    });
    keeper.upgrade();
    lab.supply("second");
    keeper.await_successor(old);
    keeper.await_health(200, "ok");
}
