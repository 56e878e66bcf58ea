//! What only root can show of the keeper's own crash and upgrade.

use std::fs;
use std::time::Duration;

use lab::process::{children, sh, signal};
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
        soon("it is back", || outer.metric("own_crashes_total") == Some(round as f64 + 1.0));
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
        // The kernel hands this folder to root just when it would refuse a core dump.
        assert_eq!(sh(&format!("stat --format %u {folder}")), "0");
    }
}
