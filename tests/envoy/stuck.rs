//! The keeper recovers from each state in which it could get stuck.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use lab::process::signal;
use lab::xds::Xds;
use lab::*;

#[test]
fn an_address_that_takes_the_stream_and_never_answers_is_left_for_the_next() {
    let lab = Lab::new();
    let silent = Xds::start(lab.at(8602));
    silent.grant(FIRST);
    let keeper =
        lab.keeper().option("GRPC_ADDR", format!("{},{}", silent.address, lab.xds.address)).spawn();
    keeper.await_health_within(secs(30), 200, "ok");
    assert_eq!(silent.streams().len(), 1);
}

#[test]
fn a_bootstrap_for_the_wrong_proxy_does_not_keep_tokens_from_rotating() {
    let lab = Lab::new();
    let keeper = lab.keeper().args("--restart-timeout 2s").start();
    lab.write_bootstrap(FIRST, |bootstrap| bootstrap["node"]["id"] = "wrong".into());
    keeper.await_log("it lacked an answer from Consul");
    lab.supply("second");
    keeper.await_token("second");
}

#[test]
fn sighup_while_the_bootstrap_command_runs_has_it_run_again() {
    let lab = Lab::new();
    let make =
        "cp bootstrap.json read; while [ -e hold ]; do touch held; sleep 0.05; done; cat read";
    let keeper = lab.bare_keeper().option("BOOTSTRAP_COMMAND", make).start();
    lab.write("hold", "");
    keeper.signal(Signal::SIGHUP);
    soon("the command has read its input", || lab.path("held").exists());
    lab.write_bootstrap(FIRST, |bootstrap| bootstrap["node"]["cluster"] = "edited".into());
    keeper.signal(Signal::SIGHUP);
    soon("the command runs again", || {
        std::fs::read_to_string(lab.path("read")).unwrap().contains("edited")
    });
    std::fs::remove_file(lab.path("hold")).unwrap();
    soon("Envoy has the edit", || {
        lab.admin("/server_info").is_some_and(|info| info.contains("edited"))
    });
}

#[test]
fn without_hot_restarts_a_crash_brings_the_new_bootstrap_in_or_else_the_old() {
    let lab = Lab::new();
    let keeper = lab.keeper().envoy_args("--disable-hot-restart").start();
    let crash_after = |edit: fn(&mut Value)| {
        let envoy = keeper.envoy();
        soon("Envoy is ready", || keeper.is_ready());
        throughout(secs(3), "Envoy proves its bootstrap", || keeper.is_ready());
        lab.write_bootstrap(FIRST, edit);
        keeper.await_health(200, "restart_pending");
        signal(envoy, Signal::SIGKILL);
        keeper.await_successor(envoy);
        assert!(lab.admin("/server_info").unwrap().contains("renamed"));
    };
    crash_after(|bootstrap| bootstrap["node"]["cluster"] = "renamed".into());
    crash_after(|bootstrap| bootstrap["no_such_field"] = 1.into());
}

#[test]
fn sighup_opens_a_fresh_stream_even_where_envoy_cannot_restart() {
    let lab = Lab::new();
    let keeper = lab.keeper().envoy_args("--disable-hot-restart").start();
    keeper.signal(Signal::SIGHUP);
    soon("a second stream is answered", || {
        lab.xds.streams().get(1).is_some_and(|stream| stream.answered)
    });
}

#[test]
fn an_envoy_that_is_told_to_quit_ends_the_keeper_with_status_0() {
    let lab = Lab::new();
    let mut keeper = lab.keeper().start();
    let shared_memory = keeper.shared_memory();
    let _ = traffic::client().post(format!("http://{}/quitquitquit", lab.at(19000))).send();
    assert_eq!(keeper.process.exit_code(SOON), Some(0));
    assert!(!shared_memory.exists() && !keeper.log().contains("Envoy #2"));
}

#[test]
fn systemd_is_notified_on_an_abstract_socket() {
    let lab = Lab::new();
    let name = format!("notify-{}", lab.ip);
    let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    socket.set_read_timeout(Some(SOON)).unwrap();
    let _keeper = lab.keeper().env("NOTIFY_SOCKET", format!("@{name}")).spawn();
    let mut message = [0; 7];
    while message != *b"READY=1" {
        socket.recv(&mut message).unwrap();
    }
}
