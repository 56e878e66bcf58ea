//! These tests of a crash of the keeper or of Envoy need root.

use std::fs;
use std::time::Duration;

use lab::host::{Cgroup, isolate};
use lab::process::{children, is_running, sh, signal};
use lab::*;

#[test]
fn as_the_first_process_it_outlives_a_crash_at_any_moment_of_a_rotation() {
    let lab = Lab::new();
    let launch = lab.keeper().args("--retry-backoff 50ms --retry-max-backoff 200ms");
    let mut outer = launch.through(&["unshare", "--pid", "--kill-child", "--mount-proc"]).start();
    let (keeper, load) = (children(outer.pid())[0], lab.load());
    // A debug build panics on SIGVTALRM.
    let crashes = [Signal::SIGABRT, Signal::SIGSEGV, Signal::SIGVTALRM];
    for (round, millis) in [0, 5, 30, 80, 150, 300].into_iter().enumerate() {
        let token = format!("token-{round}");
        lab.supply(&token);
        std::thread::sleep(Duration::from_millis(millis));
        signal(keeper, crashes[round % 3]);
        soon("the keeper is back", || {
            outer.metric("own_crashes_total") == Some(round as f64 + 1.0)
        });
        outer.await_token(&token);
        soon("only that token is fed", || lab.xds.feeds_only(&token));
        outer.await_one_generation();
    }
    outer.await_health(200, "ok");
    load.assert_nothing_lost();
    signal(keeper, Signal::SIGTERM);
    assert_eq!(outer.process.exit_code(SOON), Some(0));
}

#[test]
fn the_replays_keys_are_in_no_file_and_no_core_dump_can_be_made() {
    let lab = Lab::new();
    lab.xds.grow(1);
    let keeper = crate::start_as_uid_101_on_a_read_only_root(&lab);
    for crashes in [false, true] {
        if crashes {
            keeper.crash(Signal::SIGSEGV);
        }
        soon("a replay is possible", || keeper.status()["replay"]["usable"] == true);
        let folder = format!("/proc/{}/fd", keeper.pid());
        let files = fs::read_dir(&folder).unwrap().flatten().map(|entry| entry.path());
        let has_key = |path: &std::path::PathBuf| {
            path.is_file()
                && String::from_utf8_lossy(&fs::read(path).unwrap()).contains("PRIVATE KEY")
        };
        let holders: Vec<_> =
            files.filter(has_key).map(|path| fs::read_link(path).unwrap()).collect();
        assert!(!holders.is_empty());
        assert!(holders.iter().all(|path| path.to_string_lossy().starts_with("/memfd:")));
        // The kernel makes root the owner of this folder exactly when core dumps are forbidden.
        assert_eq!(sh(&format!("stat --format %u {folder}")), "0");
    }
}

#[test]
fn after_a_crash_with_no_task_to_be_had_it_waits_and_envoy_serves_on() {
    let (lab, group) = (Lab::new(), Cgroup::with_tasks(200));
    let keeper = lab.keeper().through(&["sh", "-c", &group.entry()]).start();
    let (load, envoy) = (lab.load(), keeper.envoy());
    group.limit_tasks(1);
    keeper.signal(Signal::SIGABRT);
    throughout(secs(3), "Envoy runs", || is_running(envoy));
    group.limit_tasks(200);
    keeper.await_health(200, "ok");
    assert_eq!(keeper.envoy(), envoy);
    lab.supply("second");
    keeper.await_successor(envoy);
    load.assert_nothing_lost();
}

#[test]
fn a_stop_meanwhile_leaves_its_clients_their_time() {
    let (lab, group) = (Lab::new(), Cgroup::with_tasks(200));
    let launch = lab.keeper().args("--shutdown-timeout 5s");
    let mut keeper = launch.through(&["sh", "-c", &group.entry()]).start();
    let mut client = traffic::Connection::established(lab.layout.tcp);
    group.limit_tasks(1);
    keeper.signal(Signal::SIGABRT);
    keeper.signal(Signal::SIGTERM);
    throughout(secs(3), "the client is served", || client.request().is_ok());
    assert_eq!(keeper.process.exit_code(SOON), Some(0));
}

#[test]
fn envoy_comes_back_without_hot_restarts_if_shared_memory_has_become_unusable() {
    for spoil in ["mount -t tmpfs -o ro none /dev/shm", "cat /dev/zero > /dev/shm/full || true"] {
        isolate();
        sh("mount -t tmpfs -o size=64k none /dev/shm");
        let lab = Lab::new();
        let keeper = lab.keeper().start();
        let old = keeper.envoy();
        // The link keeps Envoy's file, whose space would otherwise be freed when Envoy ends.
        sh(&format!("ln {} /dev/shm/kept; {spoil}", keeper.shared_memory().display()));
        signal(old, Signal::SIGKILL);
        keeper.await_successor(old);
        crate::assert_rotates_in_place(&lab, &keeper, "/dev/shm");
    }
}

#[test]
fn silent_name_servers_take_few_threads_and_do_not_hold_up_a_start() {
    isolate();
    let lab = Lab::new();
    let name_server = std::net::UdpSocket::bind(lab.at(53)).unwrap();
    lab.write("resolv.conf", format!("nameserver {}\noptions timeout:30 attempts:5\n", lab.ip));
    sh(&format!("mount --bind {} /etc/resolv.conf", lab.arg("resolv.conf")));
    let keeper = lab.keeper().args("--http-addr consul.test:8500 --recheck-interval 50ms").spawn();
    let old = keeper.envoy();
    name_server.recv(&mut [0; 512]).unwrap();
    let threads = || fs::read_dir(format!("/proc/{}/task", keeper.pid())).unwrap().count();
    throughout(secs(35), "lookups do not pile up", || threads() < 14);
    signal(old, Signal::SIGKILL);
    keeper.await_successor(old);
    lab.supply("second");
    soon("the token has moved", || lab.xds.feeds_only("second"));
}
