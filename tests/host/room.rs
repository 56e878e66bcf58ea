//! No child starts, or takes over, without room under every limit that it could meet later.

use lab::host::Cgroup;
use lab::process::{descriptors, kib, sh};
use lab::traffic::Connection;
use lab::*;

use crate::{begin_hot_restart, copied_programs};

const BRISK: &str = "--retry-max-backoff 500ms";

/// Checks that no child starts under a limit, and that one takes over once `lift` has lifted it.
#[track_caller]
fn assert_waits_for_room(lab: &Lab, keeper: &Keeper, limit: &str, lift: impl FnOnce()) {
    let (old, load) = (keeper.envoy(), lab.load());
    lab.supply("second");
    keeper.await_token("second");
    lab.xds.revoke(FIRST);
    assert!(keeper.await_health(200, "restart_pending").contains(limit));
    lab.assert_updates_arrive();
    assert!(lab.admin("/ready").is_some() && !keeper.log().contains("Envoy #2"));
    lift();
    keeper.await_successor(old);
    keeper.await_health(200, "ok");
    load.assert_nothing_lost();
}

#[test]
fn a_limit_on_tasks_that_fits_only_some_of_the_childs_workers() {
    let (lab, group) = (Lab::new(), Cgroup::with_tasks(1000));
    let keeper = lab
        .keeper()
        .hot_restarting()
        .workers(8)
        .args(BRISK)
        .through(&["sh", "-c", &group.entry()])
        .start();
    let most = group.tasks() + kib(keeper.envoy(), "Threads") - 4;
    group.limit_tasks(most);
    assert_waits_for_room(&lab, &keeper, &format!("the limit of {most} tasks"), || {
        group.limit_tasks(1000);
    });
}

#[test]
fn the_same_limit_on_the_users_tasks() {
    let lab = Lab::new();
    // The keeper gets a user of its own, so that no other test's tasks count.
    let user = format!(
        "setpriv --reuid {0} --regid {0} --clear-groups",
        100_000 + u32::from(lab.ip) % 100_000
    );
    let wrapper: Vec<&str> = user.split(' ').collect();
    let keeper = copied_programs(&lab).workers(8).args(BRISK).through(&wrapper).start();
    let limit = |most| drop(sh(&format!("{user} prlimit --pid {} --nproc={most}:", keeper.pid())));
    limit(kib(keeper.pid(), "Threads") + 2 * kib(keeper.envoy(), "Threads") - 2);
    assert_waits_for_room(&lab, &keeper, "a limit on tasks", || limit(1000));
}

#[test]
fn a_limit_on_descriptors_that_the_parents_clients_would_exceed() {
    let lab = Lab::new();
    let keeper = lab.keeper().hot_restarting().args(BRISK).start();
    let mut clients = Vec::new();
    while descriptors(keeper.envoy()) < 160 {
        clients.push(Connection::established(lab.layout.tcp));
    }
    sh(&format!("prlimit --pid {} --nofile=150:150", keeper.pid()));
    assert_waits_for_room(&lab, &keeper, "the limit on open files", || drop(clients));
}

#[test]
fn a_limit_on_address_space() {
    let lab = Lab::new();
    let keeper = lab.keeper().hot_restarting().workers(8).args(BRISK).start();
    let limit = |most: &str| drop(sh(&format!("prlimit --pid {} --as={most}:", keeper.pid())));
    limit(&((kib(keeper.envoy(), "VmSize") - 8 * 1024) * 1024).to_string());
    assert_waits_for_room(&lab, &keeper, "address space", || limit("unlimited"));
}

#[test]
fn a_child_does_not_take_over_once_a_neighbour_has_taken_its_tasks() {
    let (lab, group) = (Lab::new(), Cgroup::with_tasks(1000));
    let keeper =
        lab.keeper().hot_restarting().workers(8).through(&["sh", "-c", &group.entry()]).start();
    let (load, parent) = (lab.load(), keeper.envoy());
    let (child, _) = begin_hot_restart(&lab, &keeper);
    group.limit_tasks(group.tasks() + 4);
    lab.xds.edit(|mesh| mesh.withhold = None);
    keeper.await_condition("restart_pending", "tasks");
    group.limit_tasks(1000);
    assert_eq!(keeper.await_successor(parent), child);
    load.assert_nothing_lost();
}
