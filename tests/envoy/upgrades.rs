//! SIGUSR2 changes nothing but the keeper's program.

use std::fs;
use std::io::{Read, Write};
use std::process::Command;
use std::time::Duration;

use lab::process::{outcome, sh};
use lab::xds::Status;
use lab::*;

#[test]
fn sigusr2_runs_the_file_now_at_its_path_unless_that_cannot_take_over() {
    let lab = Lab::new();
    let path = lab.arg("envoy-keeper");
    let install = |from: &str| sh(&format!("install {from} {path}.new && mv {path}.new {path}"));
    install(keeper::program().to_str().unwrap());
    let keeper = lab.keeper().program(&path).start();
    let (envoy, load) = (keeper.envoy(), lab.load());
    let real = keeper::program().display().to_string();
    let is_the_old_one = || !keeper.log().contains("upgraded to");

    for (stranger, said) in [
        ("exit 0", "does not answer as a keeper"),
        ("echo no >&2; exit 2", ": no"),
        (&*format!("{real} \"$@\"; exit"), "does not exec"),
        (&*format!("exec env -u ENVOY_KEEPER_STATE {real} \"$@\""), "clears the environment"),
    ] {
        install(&lab.script("stranger", stranger));
        keeper.signal(Signal::SIGUSR2);
        keeper.await_log(said);
        assert!(is_the_old_one() && keeper.has_health(200, "ok"));
    }
    install(keeper::program().to_str().unwrap());
    keeper.signal(Signal::SIGUSR2);
    soon("the new file runs", || !is_the_old_one());
    keeper.await_health(200, "ok");
    assert_eq!((keeper.envoy(), keeper.metric("own_crashes_total")), (envoy, Some(0.0)));
    lab.supply("second");
    keeper.await_successor(envoy);
    load.assert_nothing_lost();
}

#[test]
fn the_last_releases_state_is_read_and_an_older_or_a_later_one_is_refused() {
    let lab = Lab::new();
    let check = |state: &str| {
        fs::write(lab.path("state.json"), state).unwrap();
        let mut command = Command::new(keeper::program());
        command.env_clear().args(["check-upgrade", &lab.arg("state.json"), "--", "run"]);
        command.args(["--token-file", &lab.arg("token")]);
        outcome(command.args(["--bootstrap", &lab.arg("bootstrap.json")]))
    };
    let sample = include_str!("state-v2.json");
    assert_eq!(check(sample), (0, ("envoy-keeper can take over\n".into(), String::new())));
    for version in [1, 99] {
        let mut other: Value = serde_json::from_str(sample).unwrap();
        other["version"] = version.into();
        let (status, (_, error)) = check(&other.to_string());
        assert!(status == 78 && error.contains(&format!("version {version},")), "{error}");
    }
}

#[test]
fn a_grace_that_has_run_out_stays_so() {
    let faults = [
        (Status::permission_denied("Permission denied"), "permission_denied"),
        (Status::unavailable("away"), "consul_unreachable"),
    ];
    for (fault, reason) in faults {
        let lab = Lab::new();
        let keeper = lab.keeper().args("--auth-grace 3s --outage-grace 3s").start();
        lab.xds.edit(|mesh| mesh.fault = Some(fault));
        keeper.await_health(503, reason);
        keeper.upgrade();
        assert!(keeper.status()["replay"]["age_seconds"].as_u64().unwrap() >= 3);
        throughout(secs(2), "health stays critical", || keeper.has_health(503, reason));
    }
}

#[test]
fn envoy_is_not_restarted_on_a_token_that_consul_refuses() {
    let lab = Lab::new();
    let keeper = lab.keeper().args(crate::BRISK).start();
    let envoy = keeper.envoy();
    lab.xds.revoke(FIRST);
    lab.write("token", "refused");
    keeper.await_health(503, "acl_not_found");
    for _ in 0..4 {
        keeper.upgrade();
        throughout(secs(1), "no child starts", || keeper.envoys() == [envoy]);
    }
}

#[test]
fn a_stop_in_the_moment_of_the_exec_is_obeyed() {
    for (round, how) in [Signal::SIGUSR2, Signal::SIGABRT].repeat(6).into_iter().enumerate() {
        let lab = Lab::new();
        let mut keeper = lab.keeper().start();
        let has_children = |count| process::children(keeper.pid()).len() == count;
        let spin_until = |holds: &dyn Fn() -> bool| (0..100_000).any(|_| holds());
        keeper.signal(how);
        // The exec follows the end of `check-upgrade`, which is the third child.
        if how == Signal::SIGUSR2 {
            spin_until(&|| has_children(3));
            spin_until(&|| has_children(2));
        }
        std::thread::sleep(Duration::from_micros(150) * (round as u32 / 2));
        keeper.signal(Signal::SIGTERM);
        assert_eq!(keeper.process.exit_code(SOON), Some(0));
    }
}

#[test]
fn a_health_check_that_is_under_way_gets_its_answer() {
    let lab = Lab::new();
    let keeper = lab.keeper().start();
    let (mut check, mut answer) = (std::net::TcpStream::connect(keeper.0).unwrap(), String::new());
    keeper.signal(Signal::SIGUSR2);
    std::thread::sleep(Duration::from_millis(300));
    check.write_all(b"GET /health HTTP/1.1\r\nhost: a\r\n\r\n").unwrap();
    check.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.1 200"));
    keeper.await_log("upgraded to");
}
