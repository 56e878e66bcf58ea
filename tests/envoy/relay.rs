use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use lab::process::{kib, signal};
use lab::*;

const GROWTH_KIB: u64 = 8 * 1024;
const BALLAST: usize = 50 * 1024 * 1024;

#[test]
fn another_process_gets_nothing_from_the_relay() {
    let lab = Lab::new();
    let _keeper = lab.keeper().start();
    let dump = lab.admin("/config_dump").unwrap();
    let name = dump.split('"').find_map(|text| text.strip_prefix("@envoy-keeper-")).unwrap();
    let address = SocketAddr::from_abstract_name(format!("envoy-keeper-{name}")).unwrap();
    let mut socket = UnixStream::connect_addr(&address).unwrap();
    socket.set_read_timeout(Some(secs(5))).unwrap();
    let _ = socket.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0");
    // A client that the relay admitted would get its HTTP/2 settings at once.
    assert_eq!(socket.read(&mut [0; 64]).unwrap_or(0), 0);
    assert_eq!(lab.xds.streams().len(), 1);
}

#[test]
fn fifty_mebibytes_pass_without_being_held_even_for_a_slow_envoy() {
    let lab = Lab::new();
    let keeper = lab.keeper().args("--recheck-interval 20ms").start();
    let envoy = keeper.envoy();
    let limit = kib(keeper.pid(), "VmHWM") + GROWTH_KIB;
    let publish = || {
        lab.xds.edit(|mesh| (mesh.ballast, mesh.edition) = (BALLAST, mesh.edition + 1));
    };
    publish();
    within(secs(60), "the update arrives", || traffic::edition(lab.layout.inbound) == Some(1));
    signal(envoy, Signal::SIGSTOP);
    publish();
    throughout(secs(3), "the keeper stays small", || kib(keeper.pid(), "VmHWM") < limit);
    signal(envoy, Signal::SIGCONT);
    within(secs(60), "the update arrives", || traffic::edition(lab.layout.inbound) == Some(2));
    assert!(kib(keeper.pid(), "VmHWM") < limit);
    assert!(kib(envoy, "VmHWM") > 50 * 1024, "Envoy did get it all");
    assert_eq!(lab.xds.streams().len(), 1);
}

#[test]
fn an_idle_stream_outlives_the_keepers_pings_and_is_rechecked() {
    let lab = Lab::new();
    let keeper = lab.keeper().start();
    throughout(secs(50), "health stays ok", || keeper.has_health(200, "ok"));
    let [stream] = &lab.xds.streams()[..] else { panic!("the stream was opened again") };
    assert!(stream.open && (4..=6).contains(&stream.rechecks), "{stream:?}");
}

#[test]
fn envoy_sends_its_node_once_on_each_stream() {
    let lab = Lab::new();
    let _keeper = lab.keeper().args("--rotation in-place").start();
    lab.supply("second");
    soon("the stream has moved", || lab.xds.feeds_only("second"));
    // Envoy's first stream, the probe, and the stream that resumes.
    assert_eq!(lab.xds.streams().iter().map(|stream| stream.nodes).collect::<Vec<_>>(), [1, 1, 1]);
}
