//! Name lookups, in which a static glibc can crash. `make glibcs` runs this on the older ones.

use lab::host::isolate;
use lab::*;

#[test]
fn localhost_is_reached_and_an_unknown_name_is_an_error() {
    isolate();
    let lab = Lab::new();
    let xds = xds::Xds::start(([127, 0, 0, 1], 8502).into());
    xds.edit(|mesh| mesh.proxies = [(PROXY_ID.into(), lab.layout)].into());
    xds.grant(FIRST);
    let mut keeper = lab.keeper().args("--grpc-addr localhost:8502").start();
    assert!(xds.feeds_only(FIRST));
    keeper.signal(Signal::SIGTERM);
    assert_eq!(keeper.process.exit_code(SOON), Some(0));

    let (_, lines) = lab.keeper().args("--grpc-addr consul.invalid:8502").doctor();
    assert!(lines.contains("consul.invalid") && lines.contains("look"), "{lines}");
}
