//! A new token gets a hot restart only if the keeper knows everything that Envoy holds.

use std::process::Command;

use lab::xds::Feature;
use lab::*;

#[track_caller]
fn assert_moves_in_place(lab: &Lab, keeper: &Keeper, because: &str) {
    let envoy = keeper.envoy();
    keeper.await_in_place(because);
    lab.supply("second");
    soon("the token has moved", || lab.xds.feeds_only("second"));
    lab.xds.revoke(FIRST);
    keeper.await_health(200, "ok");
    throughout(secs(1), "no child starts", || keeper.envoys() == [envoy]);
    assert_eq!(keeper.status()["rotation"], "in-place");
    lab.assert_updates_arrive();
}

#[test]
fn an_extension_that_nobody_has_heard_of_keeps_envoy_until_sighup_or_its_removal() {
    let lab = Lab::new();
    let keeper = lab.keeper().start();
    assert!(keeper.status()["in_place_because"].is_null());
    let (load, first) = (lab.load(), keeper.envoy());
    lab.switch_on([Feature::UnheardOfFilter]);
    assert_moves_in_place(&lab, &keeper, "unheard_of.v3.Config");
    let shown = process::run(Command::new(keeper::program()).args([
        "status",
        "--addr",
        &keeper.0.to_string(),
    ]));
    assert!(
        shown
            .lines()
            .any(|line| line.contains("  in place because") && line.contains("unheard_of")),
        "{shown}"
    );

    keeper.signal(Signal::SIGHUP);
    let second = keeper.await_successor(first);
    let names_it = |line: &str| line.contains("not compared") && line.contains("unheard_of");
    soon("the log names the field", || keeper.log().lines().any(names_it));

    lab.xds.edit(|mesh| mesh.features.clear());
    soon("nothing stands in the way", || keeper.status()["in_place_because"].is_null());
    lab.supply("third");
    keeper.await_successor(second);
    load.assert_nothing_lost();
}

#[test]
fn what_is_unknown_stays_so_through_a_crash_of_the_keeper_with_no_replay_cache() {
    let lab = Lab::new();
    lab.switch_on([Feature::UnheardOfFilter]);
    let keeper = lab.keeper().args("--replay-limit 0").start();
    keeper.crash(Signal::SIGSEGV);
    assert_moves_in_place(&lab, &keeper, "unheard_of");
}

#[test]
fn so_does_what_is_unknown_in_the_bootstrap_or_in_envoys_arguments() {
    let lab = Lab::new();
    lab.write_bootstrap(FIRST, |bootstrap| {
        bootstrap["layeredRuntime"] = json!({"layers": [{"name": "a", "adminLayer": {}}]});
    });
    assert_moves_in_place(&lab, &lab.keeper().start(), "admin_layer");

    let lab = Lab::new();
    let keeper = lab.keeper().envoy_args("--config-yaml {}").start();
    assert_moves_in_place(&lab, &keeper, "--config-yaml");
}

#[test]
fn a_template_that_uses_the_token_gets_its_hot_restart_all_the_same() {
    let lab = Lab::new();
    lab.switch_on([Feature::UnheardOfFilter]);
    lab.write_bootstrap(FIRST, |bootstrap| bootstrap["node"]["metadata"]["copy"] = FIRST.into());
    let keeper = lab.keeper().start();
    let old = keeper.envoy();
    lab.supply("second");
    keeper.await_successor(old);
}

#[test]
fn a_child_that_gets_something_unknown_while_it_starts_does_not_take_over() {
    let lab = Lab::new();
    let keeper = lab.keeper().hot_restarting().start();
    let (load, old) = (lab.load(), keeper.envoy());
    lab.xds.withhold("RouteConfiguration");
    lab.supply("second");
    let child = keeper.await_child(old);
    lab.xds.edit(|mesh| (mesh.features, mesh.withhold) = (vec![Feature::UnheardOfFilter], None));
    soon("the child is gone", || !process::is_running(child));
    keeper.await_condition("restart_pending", "send SIGHUP");
    throughout(secs(3), "no other starts", || keeper.envoys() == [old]);
    load.assert_nothing_lost();
}
