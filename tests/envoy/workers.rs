//! The keeper notices a stuck worker, however it is stuck, even while the main thread answers.

use std::io::Write;

use lab::process::{is_running, sh};
use lab::traffic::Connection;
use lab::xds::Feature;
use lab::*;

const OPENS_A_FIFO: &str = "function envoy_on_request(r) if r:headers():get(':path') == '/spin' then io.open('fifo') end end";

fn assert_is_replaced(lab: &Lab, stuck_in: &str) {
    let code = format!(
        "function envoy_on_request(r) while r:headers():get(':path') == '/spin' do {stuck_in} end end"
    );
    lab.xds.edit(|mesh| mesh.lua = Some(code.leak()));
    let keeper = lab.keeper().start();
    let (envoy, _client) = (keeper.envoy(), lab.spin());
    keeper.await_health_within(secs(60), 503, "envoy_down");
    assert!(!keeper.is_ready());
    within(secs(60), "Envoy is ended", || !is_running(envoy));
    soon("requests are served", || traffic::edition(lab.layout.inbound).is_some());
}

#[test]
fn an_envoy_whose_only_worker_spins_blocks_or_polls_is_replaced() {
    std::thread::scope(|scope| {
        // `os.clock` is a system call, so this loop looks like a worker that does I/O.
        scope.spawn(|| assert_is_replaced(&Lab::with_envoy(ENVOYS[0]), "os.clock()"));
        scope.spawn(|| assert_is_replaced(&Lab::new(), "os.execute('sleep 0.2')"));
        let own_events = "local ffi = require('ffi') \
            ffi.cdef('int epoll_create1(int); int epoll_wait(int, void*, int, int);') \
            ffi.C.epoll_wait(ffi.C.epoll_create1(0), ffi.new('char[64]'), 1, -1)";
        scope.spawn(|| assert_is_replaced(&Lab::new(), own_events));
        let lab = Lab::new();
        sh(&format!("mkfifo {}", lab.arg("fifo")));
        assert_is_replaced(&lab, "io.open('fifo')");
    });
}

#[test]
fn neither_an_upgrade_nor_a_crash_of_the_keeper_hides_a_stuck_worker() {
    let run = |workers, status, reason| {
        let lab = Lab::new();
        sh(&format!("mkfifo {}", lab.arg("fifo")));
        lab.xds.edit(|mesh| mesh.lua = Some(OPENS_A_FIFO));
        let keeper = lab.keeper().workers(workers).start();
        let _client = lab.spin();
        lab.xds.withhold("RouteConfiguration");
        keeper.await_health_within(secs(60), status, reason);
        for restart in [Keeper::upgrade, |keeper: &Keeper| keeper.crash(Signal::SIGABRT)] {
            restart(&keeper);
            throughout(secs(5), "health is not ok", || !keeper.has_health(200, "ok"));
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| run(1, 503, "envoy_down"));
        run(3, 200, "worker_stuck");
    });
}

#[test]
fn one_stuck_worker_of_several_is_a_warning_and_brings_a_hot_restart() {
    let lab = Lab::new();
    sh(&format!("mkfifo {}", lab.arg("fifo")));
    lab.xds.edit(|mesh| mesh.lua = Some(OPENS_A_FIFO));
    let keeper = lab.keeper().workers(3).args("--rotation in-place").start();
    let (old, client) = (keeper.envoy(), lab.spin());
    // The child is kept waiting, so that the warning can be seen.
    lab.xds.withhold("RouteConfiguration");
    keeper.await_health_within(secs(60), 200, "worker_stuck");
    assert!(keeper.is_ready());
    lab.xds.edit(|mesh| mesh.withhold = None);
    keeper.await_successor(old);
    keeper.await_health(200, "ok");
    (0..30).for_each(|_| drop(Connection::established(lab.layout.inbound)));
    assert!(is_running(old), "the old Envoy still has its client");
    drop(client);
    soon("the old Envoy is gone", || !is_running(old));
    assert_eq!(keeper.metric("crashes_total"), Some(0.0));
}

#[test]
fn looking_reaches_neither_the_application_nor_an_access_log() {
    let lab = Lab::new();
    let app = std::net::TcpListener::bind(lab.at(8081)).unwrap();
    app.set_nonblocking(true).unwrap();
    lab.set_layout(Some(Layout { app: lab.at(8081), ..lab.layout }));
    let log = "extensions.access_loggers.file.v3.FileAccessLog";
    lab.switch_on([Feature::AccessLog(log, json!({"path": lab.path("access.log")}))]);
    lab.write_bootstrap(FIRST, |bootstrap| {
        let config = json!({"@type": format!("type.googleapis.com/envoy.{log}"), "path": lab.path("admin.log")});
        bootstrap["admin"]["access_log"] = json!([{"name": "log", "typed_config": config}]);
    });
    let flags = "--recheck-interval 200ms --require-listener public_listener";
    let keeper = lab.keeper().args(flags).envoy_args("--file-flush-interval-msec 50").start();
    let lines = |name| std::fs::read_to_string(lab.path(name)).unwrap().lines().count();
    throughout(secs(2), "the start's own questions end", || keeper.has_health(200, "ok"));
    let at_start = lines("admin.log");
    throughout(secs(7), "health is ok", || keeper.has_health(200, "ok"));
    assert!(at_start > 0 && app.accept().is_err());
    assert_eq!((lines("access.log"), lines("admin.log")), (0, at_start));

    let mut client = std::net::TcpStream::connect(lab.layout.inbound).unwrap();
    client.write_all(b"GET / HTTP/1.1\r\nhost: web\r\n\r\n").unwrap();
    soon("a real request does", || app.accept().is_ok());
    soon("and is logged", || lines("access.log") == 1);
}
