use std::fs;
use std::os::unix::fs::symlink;
use std::time::Duration;

use lab::process::{argument, is_running, signal};
use lab::traffic::Connection;
use lab::*;

use crate::{
    kill_a_child_that_awaits_a_reply, tls_socket, write_bootstrap_with_cluster,
    write_bootstrap_with_listener,
};

#[track_caller]
fn assert_a_later_restart_succeeds(lab: &Lab, keeper: &Keeper, old: u32) {
    lab.xds.edit(|mesh| mesh.withhold = None);
    keeper.await_successor(old);
    keeper.await_health(200, "ok");
    assert_eq!(lab.admin("/ready").unwrap().trim(), "LIVE");
    assert_eq!(keeper.metric("crashes_total"), Some(0.0));
    lab.assert_updates_arrive();
}

#[test]
fn a_replaced_envoy_keeps_its_connections_while_later_restarts_merge() {
    on_each_envoy(|lab| {
        let keeper = lab.keeper().hot_restarting().start();
        let (load, first) = (lab.load(), keeper.envoy());
        let mut long = Connection::established(lab.layout.tcp);
        lab.supply("one");
        let second = keeper.await_successor(first);
        for token in ["two", "three", "four"] {
            lab.supply(token);
            keeper.await_token(token);
        }
        assert!(keeper.await_health(200, "restart_pending").contains("still draining"));
        throughout(secs(3), "the connection lives", || {
            long.request().is_ok() && keeper.envoy() == second
        });
        soon("busy clients have moved over", || {
            keeper.full_status()["generations"][1]["connections"] == 1
        });

        drop(long);
        within(secs(5), "the old Envoy is gone", || !is_running(first));
        let third = keeper.await_successor(second);
        keeper.await_one_generation();
        throughout(secs(1), "one restart did for all", || {
            keeper.envoy() == third && keeper.has_health(200, "ok")
        });
        assert!(lab.admin("/config_dump").unwrap().contains(&keeper::fingerprint("four")));
        load.assert_nothing_lost();
    });
}

#[test]
fn the_drain_timeout_ends_a_replaced_envoy() {
    on_each_envoy(|lab| {
        let keeper = lab.keeper().args("--drain-timeout 4s").start();
        let old = keeper.envoy();
        let mut long = Connection::established(lab.layout.tcp);
        keeper.signal(Signal::SIGHUP);
        keeper.await_successor(old);
        throughout(secs(1), "the connection lives", || long.request().is_ok());
        soon("the old Envoy is gone", || !is_running(old));
        assert!(long.request().is_err());
    });
}

#[test]
fn a_bad_bootstrap_costs_no_request() {
    on_each_envoy(|lab| {
        let keeper = lab.keeper().start();
        let (load, old) = (lab.load(), keeper.envoy());
        lab.write_bootstrap(FIRST, |bootstrap| bootstrap["no_such_field"] = 1.into());
        keeper.await_condition("restart_pending", "no_such_field");
        lab.write_bootstrap(FIRST, |bootstrap| bootstrap["stats_flush_interval"] = "0s".into());
        keeper.await_condition("restart_pending", "StatsFlushInterval: value must be");
        // This bootstrap passes Envoy's validation, and fails only when Envoy starts on it.
        write_bootstrap_with_listener(&lab, lab.layout.app, json!({}));
        keeper.await_condition("restart_pending", "the new Envoy exited with status 1");
        assert!(keeper.is_ready() && keeper.envoy() == old);
        lab.write_bootstrap(FIRST, |_| {});
        assert_a_later_restart_succeeds(&lab, &keeper, old);
        load.assert_nothing_lost();
    });
}

/// Makes a cluster that Envoy loads only after it has taken its parent's admin port.
fn cluster_that_reads(file: &str) -> Value {
    let socket = tls_socket(json!({"validation_context": {"trusted_ca": {"filename": file}}}));
    json!({"name": "traces", "transport_socket": socket})
}

#[track_caller]
fn assert_a_rotation_keeps_the_admin_port(lab: &Lab, keeper: &Keeper) {
    lab.supply("second");
    keeper.await_in_place("ca.pem");
    assert_eq!(lab.admin("/ready").as_deref(), Some("LIVE\n"));
}

#[test]
fn a_rotation_checks_a_bootstrap_whose_file_has_gone() {
    on_each_envoy(|lab| {
        lab.write("ca.pem", pki::Ca::named("traces").pem());
        write_bootstrap_with_cluster(&lab, cluster_that_reads("ca.pem"));
        let keeper = lab.keeper().start();
        fs::remove_file(lab.path("ca.pem")).unwrap();
        assert_a_rotation_keeps_the_admin_port(&lab, &keeper);
    });
}

#[test]
fn a_rotation_checks_an_envoy_that_was_replaced_meanwhile() {
    on_each_envoy(|lab| {
        symlink(&lab.envoy, lab.path("envoy")).unwrap();
        let keeper = lab.keeper().option("ENVOY", lab.arg("envoy")).start();
        let extra = json!({"static_resources": {"clusters": [cluster_that_reads("ca.pem")]}});
        fs::remove_file(lab.path("envoy")).unwrap();
        lab.script("envoy", &format!("exec {:?} \"$@\" --config-yaml '{extra}'", lab.envoy));
        assert_a_rotation_keeps_the_admin_port(&lab, &keeper);
    });
}

#[test]
fn a_wrapper_that_does_not_exec_envoy_is_named() {
    let lab = Lab::new();
    let wrap = |how| lab.script("wrapper", &format!("{how} {:?} \"$@\"; exit", lab.envoy));
    let mut refused = lab.keeper().option("ENVOY", wrap("")).spawn();
    assert_eq!(refused.process.exit_code(SOON), Some(78));
    assert!(refused.log().contains("does not exec it; correct --envoy"));

    let keeper = lab.keeper().option("ENVOY", wrap("exec")).start();
    let (load, old) = (lab.load(), keeper.envoy());
    wrap("");
    keeper.signal(Signal::SIGHUP);
    keeper.await_condition("restart_pending", "does not exec it");
    wrap("exec");
    assert_a_later_restart_succeeds(&lab, &keeper, old);
    load.assert_nothing_lost();
}

#[test]
fn a_child_that_gets_no_configuration_or_hangs_costs_no_request() {
    on_each_envoy(|lab| {
        let keeper = lab.keeper().args("--restart-timeout 18s").start();
        let (load, old) = (lab.load(), keeper.envoy());
        // Left alone, Envoy would stop waiting for the endpoints, and take over without them.
        lab.xds.withhold("ClusterLoadAssignment");
        keeper.signal(Signal::SIGHUP);
        let starved = keeper.await_child(old);
        keeper.await_condition("restart_pending", "it lacks the ClusterLoadAssignment app");
        within(secs(30), "the child is ended", || !is_running(starved));
        keeper.await_log("within --restart-timeout: it lacked the ClusterLoadAssignment app");

        let hung = keeper.await_child(old);
        signal(hung, Signal::SIGSTOP);
        within(secs(30), "the hung Envoy is ended", || !is_running(hung));
        assert!(keeper.has_health(200, "restart_pending") && keeper.is_ready());
        assert_a_later_restart_succeeds(&lab, &keeper, old);
        load.assert_nothing_lost();
    });
}

#[test]
fn a_child_waits_for_its_listeners_however_impatient_its_bootstrap() {
    on_each_envoy(|lab| {
        lab.write_bootstrap(FIRST, |bootstrap| {
            bootstrap["dynamic_resources"]["lds_config"]["initial_fetch_timeout"] = "1s".into();
        });
        let keeper = lab.keeper().start();
        let (load, old) = (lab.load(), keeper.envoy());
        lab.xds.withhold("Listener");
        keeper.signal(Signal::SIGHUP);
        keeper.await_condition("restart_pending", "slow to start");
        assert_a_later_restart_succeeds(&lab, &keeper, old);
        load.assert_nothing_lost();
    });
}

#[test]
fn a_child_killed_at_any_moment_before_the_handover_costs_no_request() {
    on_each_envoy(|lab| {
        let keeper = lab.keeper().args("--retry-max-backoff 100ms").start();
        let (load, old) = (lab.load(), keeper.envoy());
        // The child gets the listeners' sockets, and stays one message short of the handover.
        lab.xds.withhold("RouteConfiguration");
        for millis in [0, 10, 20, 35, 50, 65, 80, 100, 125, 150, 200, 300, 500, 1000] {
            keeper.signal(Signal::SIGHUP);
            let child = keeper.await_child(old);
            std::thread::sleep(Duration::from_millis(millis));
            signal(child, Signal::SIGKILL);
            soon("the child is gone", || !is_running(child));
            keeper.await_one_generation();
            keeper.await_health(200, "restart_pending");
        }
        keeper.signal(Signal::SIGHUP);
        assert_a_later_restart_succeeds(&lab, &keeper, old);
        load.assert_nothing_lost();
    });
}

#[test]
fn a_parent_that_owes_a_dead_child_a_reply_does_not_abort() {
    on_each_envoy(|lab| {
        let keeper = lab.keeper().args("--retry-backoff 1m --retry-max-backoff 1m").start();
        let (load, old) = (lab.load(), keeper.envoy());
        kill_a_child_that_awaits_a_reply(&lab, &keeper, old);
        signal(old, Signal::SIGCONT);
        throughout(secs(13), "the parent lives", || is_running(old));
        keeper.signal(Signal::SIGHUP);
        assert_a_later_restart_succeeds(&lab, &keeper, old);
        load.assert_nothing_lost();
    });
}

#[test]
fn a_changed_bootstrap_restarts_envoy_in_place_too() {
    on_each_envoy(|lab| {
        let keeper = lab.keeper().args("--rotation in-place").start();
        let (load, old) = (lab.load(), keeper.envoy());
        lab.write_bootstrap(FIRST, |bootstrap| bootstrap["node"]["cluster"] = "renamed".into());
        keeper.await_successor(old);
        assert!(lab.admin("/server_info").unwrap().contains("renamed"));
        load.assert_nothing_lost();
    });
}

#[test]
fn sighup_upgrades_envoy_under_load() {
    let lab = Lab::new();
    symlink(tool(ENVOYS[0]), lab.path("envoy")).unwrap();
    let keeper = lab.keeper().option("ENVOY", lab.arg("envoy")).start();
    let (load, old) = (lab.load(), keeper.envoy());
    let mut long = Connection::established(lab.layout.tcp);
    let runs = |name| {
        let printed = process::run(std::process::Command::new(tool(name)).arg("--version"));
        lab.admin("/server_info").unwrap().contains(printed.rsplit(' ').next().unwrap())
    };
    assert!(runs(ENVOYS[0]));
    fs::remove_file(lab.path("envoy")).unwrap();
    symlink(tool(ENVOYS[1]), lab.path("envoy")).unwrap();
    keeper.signal(Signal::SIGHUP);
    assert_eq!(argument(keeper.await_successor(old), "--restart-epoch").unwrap(), "1");
    assert!(runs(ENVOYS[1]));
    long.request().unwrap();
    load.assert_nothing_lost();
}

#[test]
fn sigusr1_makes_envoy_reopen_its_logs() {
    on_each_envoy(|lab| {
        let keeper = lab.keeper().start();
        keeper.signal(Signal::SIGUSR1);
        keeper.await_log("caught SIGUSR1");
    });
}

#[test]
fn a_refused_update_shows_and_holds_restarts_back() {
    on_each_envoy(|lab| {
        let keeper = lab.keeper().hot_restarting().args("--recheck-interval 200ms").start();
        let old = keeper.envoy();
        lab.xds.edit(|mesh| mesh.bad_listener = true);
        let detail = keeper.await_health(200, "config_rejected");
        assert!(detail.contains("tcp_listener") && detail.contains("StatPrefix"), "{detail}");
        assert!(!detail.contains("\"app\""), "the configuration itself is not shown: {detail}");
        // A new Envoy would have no last good version of that listener.
        lab.supply("second");
        keeper.await_condition("restart_pending", "refused");
        let streams = lab.xds.streams().len();
        throughout(secs(7), "Envoy is not replaced", || keeper.envoy() == old);
        assert_eq!(lab.xds.streams().len(), streams, "a refusal that is repeated is not in doubt");
        Connection::established(lab.layout.tcp);
        // Undoing the change leads back to a version that Envoy has, so Consul sends nothing.
        lab.xds.edit(|mesh| mesh.bad_listener = false);
        assert_a_later_restart_succeeds(&lab, &keeper, old);
    });
}

#[test]
fn a_child_that_refuses_a_listener_does_not_take_over_without_it() {
    on_each_envoy(|lab| {
        // With no routes to wait for, the listeners are the last update that the child needs.
        lab.xds.edit(|mesh| mesh.without_listeners = vec!["public_listener", "outbound_listener"]);
        let keeper = lab.keeper().start();
        let (load, old) = (traffic::Load::without_keep_alive(lab.layout.tcp), keeper.envoy());
        write_bootstrap_with_listener(&lab, lab.layout.tcp, json!({}));
        keeper.await_condition("restart_pending", "refused its configuration");
        throughout(secs(3), "no other child starts", || keeper.generations().len() == 1);
        Connection::established(lab.layout.tcp);
        lab.xds.edit(|mesh| mesh.without_listeners.clear());
        lab.write_bootstrap(FIRST, |_| {});
        assert_a_later_restart_succeeds(&lab, &keeper, old);
        load.assert_nothing_lost();
    });
}
