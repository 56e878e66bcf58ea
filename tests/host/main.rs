//! These tests run the keeper under real limits and in namespaces, and need root.

mod limits;
mod names;
mod neighbours;
mod outliving;
mod room;
mod throttled;
mod transparent;
mod unreadable;

use std::fs;
use std::os::unix::fs::PermissionsExt;

use lab::gateway::{Gateway, Mode};
use lab::host::{Cgroup, isolate};
use lab::process::{children, is_running, kib, run, sh};
use lab::*;

#[track_caller]
fn assert_rotates_in_place(lab: &Lab, keeper: &Keeper, why: &str) {
    let (load, envoy) = (lab.load(), keeper.envoy());
    lab.supply("second");
    keeper.await_token("second");
    lab.xds.revoke(FIRST);
    keeper.await_in_place(why);
    assert!(keeper.has_health(200, "ok"));
    keeper.await_log(why);
    lab.assert_updates_arrive();
    assert_eq!(keeper.envoy(), envoy);
    load.assert_nothing_lost();
}

#[test]
fn without_usable_shared_memory_tokens_rotate_in_place() {
    for spoil in [
        "mount -t tmpfs -o ro none /dev/shm",
        "mount -t tmpfs -o size=4k none /dev/shm && head -c 4096 /dev/zero > /dev/shm/full",
        "mount -t tmpfs none /dev && ln -s /proc/self/fd /dev/fd && mknod /dev/null c 1 3 && mknod /dev/urandom c 1 9",
    ] {
        on_each_envoy(|lab| {
            let script = format!("{spoil} && exec \"$0\" \"$@\"");
            let keeper = lab.keeper().through(&["unshare", "--mount", "sh", "-c", &script]).start();
            assert_rotates_in_place(&lab, &keeper, "/dev/shm");
        });
    }
}

#[test]
fn under_a_tight_memory_limit_tokens_rotate_in_place_until_there_is_room() {
    on_each_envoy(|lab| {
        let group = Cgroup::with_memory(48);
        let keeper = lab
            .keeper()
            .args("--retry-max-backoff 500ms")
            .through(&["sh", "-c", &group.entry()])
            .start();
        let old = keeper.envoy();
        assert_rotates_in_place(&lab, &keeper, "memory limit of 48 MiB");
        group.limit_memory(128);
        lab.supply("third");
        keeper.await_successor(old);
        keeper.await_health(200, "ok");
    });
}

/// Starts a hot restart that waits for its routes. Returns the child, and the KiB that are in use.
fn begin_hot_restart(lab: &Lab, keeper: &Keeper) -> (u32, u64) {
    let parent = keeper.envoy();
    lab.xds.withhold("RouteConfiguration");
    lab.supply("second");
    let child = keeper.await_child(parent);
    soon("the child has its stream", || lab.xds.streams().len() > 3);
    (child, [keeper.pid(), parent, child].map(|pid| kib(pid, "RssAnon")).iter().sum())
}

#[test]
fn a_child_does_not_take_over_while_memory_is_tight() {
    let (lab, group) = (Lab::new(), Cgroup::with_memory(128));
    let keeper = lab.keeper().hot_restarting().through(&["sh", "-c", &group.entry()]).start();
    let (load, parent) = (lab.load(), keeper.envoy());
    let (child, used) = begin_hot_restart(&lab, &keeper);
    group.limit_memory(used / 1024 + 15);
    lab.xds.edit(|mesh| mesh.withhold = None);
    keeper.await_condition("restart_pending", "room under the memory limit");
    throughout(secs(2), "the parent serves", || keeper.envoy() == parent);

    // The keeper must see the new limit by itself, since no update prompts it to check.
    group.limit_memory(128);
    assert_eq!(keeper.await_successor(parent), child);
    load.assert_nothing_lost();
}

#[test]
fn if_memory_runs_out_in_a_hot_restart_the_child_is_killed_and_not_the_parent() {
    let (lab, group) = (Lab::new(), Cgroup::with_memory(80));
    let keeper = lab.keeper().hot_restarting().through(&["sh", "-c", &group.entry()]).start();
    let (load, parent) = (lab.load(), keeper.envoy());
    let (child, used) = begin_hot_restart(&lab, &keeper);
    let too_much = 82 * 1024 - used;
    sh(&format!("{}; dd if=/dev/zero of=/dev/null count=1 bs={too_much}K", group.joining()));
    soon("the child is gone", || !is_running(child));
    assert!(is_running(parent));

    group.limit_memory(128);
    lab.xds.edit(|mesh| mesh.withhold = None);
    let successor = keeper.await_successor(parent);
    let score = |pid| process::proc_file(pid, "oom_score_adj");
    assert_eq!(score(successor), score(keeper.pid()));
    load.assert_nothing_lost();
}

#[test]
fn crashes_for_lack_of_memory_name_the_limit() {
    on_each_envoy(|lab| {
        let group = Cgroup::with_memory(64);
        lab.xds.edit(|mesh| mesh.ballast = 60 << 20);
        let mut keeper = lab.keeper().through(&["sh", "-c", &group.entry()]).spawn();
        assert_eq!(keeper.process.exit_code(secs(60)), Some(137));
        let names_it =
            |line: &str| line.contains("five times") && line.contains("memory limit of 64 MiB");
        assert!(keeper.log().lines().any(names_it));
    });
}

#[test]
fn as_the_first_process_it_reaps_orphans_and_heeds_signals() {
    on_each_envoy(|lab| {
        let mut outer =
            lab.keeper().through(&["unshare", "--pid", "--kill-child", "--mount-proc"]).start();
        let keeper = children(outer.pid())[0];
        sh(&format!("nsenter --target {keeper} --pid sh -c 'tail -f /dev/null >/dev/null 2>&1 &'"));
        let adopted = || {
            children(keeper)
                .into_iter()
                .find(|pid| process::proc_file(*pid, "comm").trim() == "tail")
        };
        let orphan = await_some("the orphan is adopted", SOON, adopted);
        process::signal(orphan, Signal::SIGKILL);
        soon("no zombie is left", || !children(keeper).contains(&orphan));

        let old = outer.envoy();
        process::signal(keeper, Signal::SIGHUP);
        outer.await_successor(old);
        process::signal(keeper, Signal::SIGTERM);
        assert_eq!(outer.process.exit_code(SOON), Some(0));
    });
}

/// Copies the keeper and Envoy to where another user can run them, since the checkout may be
/// closed to that user.
fn copied_programs(lab: &Lab) -> keeper::Launch<'_> {
    run(std::process::Command::new("cp").args([&keeper::program(), &lab.envoy, &lab.path("")]));
    fs::set_permissions(lab.path(""), fs::Permissions::from_mode(0o755)).unwrap();
    lab.keeper()
        .hot_restarting()
        .program(lab.path("envoy-keeper"))
        .option("ENVOY", lab.arg("envoy"))
}

fn start_as_uid_101_on_a_read_only_root(lab: &Lab) -> Keeper {
    let script = "for at in / /tmp; do ! mountpoint -q $at || mount -o remount,bind,ro $at; done; ! touch /tmp/x && \
                  exec setpriv --reuid 101 --regid 101 --clear-groups \"$0\" \"$@\"";
    copied_programs(lab).through(&["unshare", "--mount", "sh", "-c", script]).start()
}

#[test]
fn with_no_thread_or_process_to_be_had_envoy_serves_on() {
    let lab = Lab::new();
    let keeper = start_as_uid_101_on_a_read_only_root(&lab);
    let load = lab.load();
    let as_its_user = "setpriv --reuid 101 --regid 101 --clear-groups";
    let limit =
        |count| sh(&format!("{as_its_user} prlimit --pid {} --nproc={count}:", keeper.pid()));
    limit(1);
    let old = keeper.envoy();
    lab.supply("second");
    keeper.await_condition("restart_pending", "temporarily unavailable");
    lab.assert_updates_arrive();
    let health = format!("{} health --addr {}", lab.arg("envoy-keeper"), lab.at(20400));
    assert!(sh(&format!("{as_its_user} prlimit --nproc=1 {health}")).contains("restart_pending"));
    limit(1000);
    keeper.await_successor(old);
    load.assert_nothing_lost();
}

#[test]
fn it_works_as_uid_101_on_a_read_only_root() {
    on_each_envoy(|lab| {
        let keeper = start_as_uid_101_on_a_read_only_root(&lab);
        let (load, old) = (lab.load(), keeper.envoy());
        assert!(process::proc_file(old, "status").contains("Uid:\t101"));
        lab.supply("second");
        keeper.await_successor(old);
        soon("the old Envoy is gone", || !is_running(old));
        load.assert_nothing_lost();
    });
}

#[test]
fn a_connection_that_goes_silent_is_noticed_and_made_again() {
    isolate();
    let lab = Lab::new();
    let keeper = lab.keeper().args("--retry-max-backoff 1s").start();
    let load = lab.load();
    sh("nft 'add table inet cut; add chain inet cut in { type filter hook input priority 0; }; \
        add rule inet cut in tcp dport 8502 drop; add rule inet cut in tcp sport 8502 drop'");
    assert!(
        keeper.await_health_within(secs(60), 200, "consul_unreachable").contains("went silent")
    );
    sh("nft delete table inet cut");
    keeper.await_health(200, "ok");
    lab.assert_updates_arrive();
    load.assert_nothing_lost();
}

#[test]
fn a_server_that_comes_back_at_a_new_address_is_found() {
    isolate();
    let lab = Lab::new();
    lab.write("hosts", "127.0.0.11 consul.test\n");
    lab.write("nsswitch.conf", "hosts: files\n");
    sh(&format!(
        "cd {}; mount --bind hosts /etc/hosts; mount --bind nsswitch.conf /etc/nsswitch.conf",
        lab.arg("")
    ));
    let server = Gateway::tcp(&lab.xds, "127.0.0.11:8502", Mode::Pass);
    let keeper =
        lab.keeper().args("--grpc-addr consul.test:8502 --retry-max-backoff 500ms").start();
    let load = lab.load();
    lab.write("hosts", "");
    drop(server);
    keeper.await_condition("consul_unreachable", "cannot resolve consul.test");
    let _server = Gateway::tcp(&lab.xds, "127.0.0.13:8502", Mode::Pass);
    lab.write("hosts", "127.0.0.12 consul.test\n127.0.0.13 consul.test\n");
    keeper.await_health(200, "ok");
    lab.assert_updates_arrive();
    load.assert_nothing_lost();
}

#[test]
fn without_inotify_files_are_polled_and_a_taken_default_port_is_only_a_warning() {
    isolate();
    let lab = Lab::new();
    let _taken = std::net::TcpListener::bind("127.0.0.1:20400").unwrap();
    let script = "echo 0 > /proc/sys/user/max_inotify_instances && exec \"$0\" \"$@\"";
    let keeper = lab
        .keeper()
        .option("LISTEN", "")
        .through(&["unshare", "--map-root-user", "sh", "-c", script])
        .spawn();
    keeper.await_log("without a health endpoint");
    keeper.await_log("polling files");
    soon("Envoy is fed", || lab.xds.feeds_only(FIRST));
    lab.supply("second");
    soon("the token is rotated", || lab.xds.feeds_only("second"));
}
