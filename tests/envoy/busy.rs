//! A busy Envoy is left alone, and a fault in the keeper does not reach Envoy.

use std::io::{BufRead, BufReader};

use lab::process::{is_running, kib, sh};
use lab::*;

#[test]
fn a_held_main_thread_is_a_warning_then_critical_and_is_never_killed() {
    on_each_envoy(|lab| {
        let keeper = lab.keeper().args("--hang-timeout 21s").start();
        let (load, envoy) = (lab.load(), keeper.envoy());
        let release = lab.hold_main_thread();
        keeper.await_health(200, "envoy_busy");
        keeper.await_health_within(secs(40), 503, "envoy_busy");
        throughout(secs(10), "Envoy is still ready", || keeper.is_ready());
        release();
        keeper.await_health(200, "ok");
        assert_eq!(keeper.envoys(), [envoy]);
        load.assert_nothing_lost();
    });
}

#[test]
fn an_envoy_whose_workers_are_stuck_too_is_replaced() {
    let lab = Lab::new();
    lab.xds.edit(|mesh| mesh.lua = Some(SPIN));
    let keeper = lab.keeper().start();
    let envoy = keeper.envoy();
    let _client = lab.spin();
    let _release = lab.hold_main_thread();
    keeper.await_health_within(secs(60), 503, "envoy_down");
    lab.xds.edit(|mesh| mesh.ca_file = None);
    within(secs(60), "Envoy is ended", || !is_running(envoy));
    keeper.await_health(200, "ok");
}

#[test]
fn a_log_that_nobody_reads_stops_nothing_and_its_losses_are_reported() {
    let lab = Lab::new();
    sh(&format!("mkfifo {}", lab.arg("log")));
    let log = std::fs::OpenOptions::new().read(true).write(true).open(lab.path("log")).unwrap();
    let launch = lab.keeper().through(&["sh", "-c", "exec \"$0\" \"$@\" 2>log"]);
    let launch = launch.args("--log-level debug --retry-max-backoff 1ms");
    let keeper = launch.envoy_args("--log-path /dev/null").start();
    let load = lab.load();
    // The keeper logs a long line for each failed stream. Envoy does not pause after an answer.
    lab.xds.edit(|mesh| mesh.flap = Some(xds::Status::internal("é".repeat(600))));
    within(secs(60), "the queue overflows", || lab.xds.streams().len() > 300);
    lab.xds.edit(|mesh| mesh.flap = None);
    lab.supply("second");
    keeper.await_token("second");
    keeper.await_health(200, "ok");
    lab.assert_updates_arrive();
    load.assert_nothing_lost();

    let (sender, reports) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let lines = BufReader::new(log).split(b'\n').flatten();
        let lines = lines.map(|line| String::from_utf8_lossy(&line).into_owned());
        lines.filter(|line| line.contains("were dropped")).try_for_each(|line| sender.send(line))
    });
    reports.recv_timeout(SOON).unwrap();
}

#[test]
fn large_json_that_is_no_bootstrap_or_token_is_refused_in_little_memory() {
    let lab = Lab::new();
    let keeper = lab.keeper().start();
    let before = kib(keeper.pid(), "RssAnon");
    let json = |mib: usize| format!("{{\"a\": [{}1]}}", "{\"b\":1},".repeat((mib << 17) - 2));
    lab.write("bootstrap.json", json(15));
    within(secs(60), "the bootstrap is refused", || {
        keeper.log().contains("more than 50,000 objects")
    });
    lab.write("token", json(1));
    // The bootstrap may be read again first, which is slow without optimisation.
    within(secs(60), "the token is refused", || keeper.log().contains("more than 50,000 settings"));
    assert!(kib(keeper.pid(), "VmHWM") < 72 * 1024, "{} KiB", kib(keeper.pid(), "VmHWM"));
    soon("the memory is given back", || kib(keeper.pid(), "RssAnon") < before + 2048);
}

#[test]
fn certificates_that_cannot_be_read_do_not_hold_the_loop() {
    let lab = Lab::new();
    // Opening the system's CA store blocks on this FIFO, as it would on a hung mount.
    sh(&format!("mkfifo {}", lab.arg("hung.pem")));
    let flags = format!("--http-addr https://{}", lab.at(8600));
    let keeper = lab.keeper().args(flags).env("SSL_CERT_FILE", "hung.pem").start();
    keeper.await_log("cannot read the certificates");
    lab.supply("second");
    keeper.await_token("second");
    lab.assert_updates_arrive();
}
