use lab::process::{children, is_running, signal};
use lab::traffic::Connection;
use lab::*;

use crate::write_bootstrap_with_listener;

#[test]
fn a_crashed_envoy_serves_again_before_or_after_a_handover() {
    on_each_envoy(|lab| {
        let keeper = lab.keeper().start();
        let crash = |envoy| {
            signal(envoy, Signal::SIGKILL);
            soon("Envoy is gone", || !is_running(envoy));
            within(secs(4), "requests are served again", || {
                traffic::edition(lab.layout.inbound).is_some()
            });
            keeper.await_successor(envoy)
        };
        let second = crash(keeper.envoy());
        keeper.await_log("health is critical envoy_down: Envoy was killed by SIGKILL");

        let mut long = Connection::established(lab.layout.tcp);
        keeper.signal(Signal::SIGHUP);
        crash(keeper.await_successor(second));
        long.request().expect("the draining Envoy is left alone");
        keeper.await_health(200, "ok");
        lab.assert_updates_arrive();
    });
}

#[test]
fn a_crash_falls_back_on_the_bootstrap_that_served() {
    let lab = Lab::new();
    let keeper = lab.keeper().start();
    let envoy = keeper.envoy();
    lab.write_bootstrap(FIRST, |bootstrap| bootstrap["no_such_field"] = 1.into());
    keeper.await_health(200, "restart_pending");
    signal(envoy, Signal::SIGKILL);
    keeper.await_successor(envoy);
    lab.assert_updates_arrive();
}

/// Starts a child that takes over by itself once it has waited six seconds for some routes.
fn start_a_slow_child(lab: &Lab, keeper: &Keeper) -> u32 {
    let old = keeper.envoy();
    let manager = json!({
        "@type": "type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager",
        "stat_prefix": "slow",
        "rds": {"route_config_name": "absent", "config_source": {"ads": {}, "initial_fetch_timeout": "6s"}},
    });
    let filters = json!([{"name": "http", "typed_config": manager}]);
    write_bootstrap_with_listener(lab, lab.at(21009), json!({"filters": filters}));
    let child = keeper.await_child(old);
    soon("the child waits only for its routes", || {
        lab.admin("/server_info").is_some_and(|info| info.contains("\"INITIALIZING"))
            && (lab.admin("/config_dump?resource=dynamic_route_configs"))
                .is_some_and(|dump| dump.contains("envoy_keeper_handover"))
    });
    child
}

#[test]
fn a_child_that_dies_as_it_takes_over_is_replaced() {
    on_each_envoy(|lab| {
        let keeper = lab.keeper().start();
        let (old, mut long) = (keeper.envoy(), Connection::established(lab.layout.tcp));
        let child = start_a_slow_child(&lab, &keeper);
        // The keeper learns of the death before it has seen the handover.
        keeper.signal(Signal::SIGSTOP);
        soon("the parent is dismissed", || {
            process::proc_file(old, "status").contains("ShdPnd:\t0000000000004000")
        });
        signal(child, Signal::SIGKILL);
        soon("the ports refuse connections", || Connection::open(lab.layout.inbound).is_err());
        keeper.signal(Signal::SIGCONT);
        within(secs(4), "requests are served again", || {
            traffic::edition(lab.layout.inbound).is_some()
        });
        long.request().unwrap();
    });
}

#[test]
fn a_child_that_waits_for_a_parent_that_has_died_is_replaced() {
    on_each_envoy(|lab| {
        let keeper = lab.keeper().start();
        let parent = keeper.envoy();
        lab.xds.withhold("RouteConfiguration");
        keeper.signal(Signal::SIGHUP);
        let child = keeper.await_child(parent);
        soon("the child has its sockets", || {
            lab.admin("/config_dump").is_some_and(|dump| dump.contains("warming_state"))
        });
        // Once the child's workers run, the child asks its parent for statistics.
        signal(parent, Signal::SIGSTOP);
        lab.xds.edit(|mesh| mesh.withhold = None);
        soon("the child waits", || {
            process::proc_file(child, "wchan").contains("wait_for_more_packets")
        });
        signal(parent, Signal::SIGKILL);
        soon("the child is gone", || !process::is_running(child));
        keeper.await_health(200, "ok");
        lab.assert_updates_arrive();
    });
}

#[test]
fn a_child_that_has_taken_over_counts_even_if_it_never_says_live() {
    on_each_envoy(|lab| {
        let keeper = lab.keeper().start();
        let (load, old) = (lab.load(), keeper.envoy());
        let child = start_a_slow_child(&lab, &keeper);
        traffic::client()
            .post(format!("http://{}/healthcheck/fail", lab.at(19000)))
            .send()
            .unwrap();
        assert_eq!(keeper.await_successor(old), child);
        load.assert_nothing_lost();
    });
}

#[test]
fn a_frozen_envoy_is_reported_and_replaced() {
    on_each_envoy(|lab| {
        let keeper = lab.keeper().start();
        let frozen = keeper.envoy();
        signal(frozen, Signal::SIGSTOP);
        keeper.await_health_within(secs(30), 503, "envoy_down");
        assert!(!keeper.is_ready());
        within(secs(22), "the frozen Envoy is ended", || !is_running(frozen));
        keeper.await_health(200, "ok");
        lab.assert_updates_arrive();
    });
}

#[test]
fn five_crashes_in_a_minute_end_the_keeper_with_envoys_status() {
    on_each_envoy(|lab| {
        let mut keeper = lab.keeper().start();
        let mut envoy = 0;
        for _ in 0..5 {
            envoy = keeper.await_successor(envoy);
            signal(envoy, Signal::SIGKILL);
        }
        assert_eq!(keeper.process.exit_code(SOON), Some(137));
        assert!(
            keeper.log().contains("five times in a minute")
                && !keeper.log().contains("memory limit")
        );
    });
}

#[test]
fn no_envoy_outlives_a_killed_keeper() {
    on_each_envoy(|lab| {
        let keeper = lab.keeper().start();
        let _long = Connection::established(lab.layout.tcp);
        let old = keeper.envoy();
        keeper.signal(Signal::SIGHUP);
        keeper.await_successor(old);
        let (envoys, shared_memory) = (children(keeper.pid()), keeper.shared_memory());
        assert_eq!(keeper.envoys().len(), 2);
        keeper.signal(Signal::SIGKILL);
        within(secs(2), "both are gone, and their log filters", || {
            !envoys.iter().copied().any(is_running)
        });
        std::fs::remove_file(shared_memory).unwrap();
    });
}

#[test]
fn two_keepers_share_a_network_and_shared_memory() {
    let labs = ENVOYS.map(Lab::with_envoy);
    let keepers = labs.each_ref().map(|lab| lab.keeper().envoy_args("--base-id 0").start());
    let (loads, envoys) =
        (labs.each_ref().map(Lab::load), keepers.each_ref().map(|keeper| keeper.envoy()));
    labs.iter().for_each(|lab| lab.supply("second"));
    for (keeper, old) in keepers.iter().zip(envoys) {
        keeper.await_successor(old);
    }
    loads.into_iter().for_each(traffic::Load::assert_nothing_lost);
}
