//! Gateways, against the stand-in.

use lab::traffic::Connection;
use lab::*;

#[test]
fn each_kind_follows_a_rotation_and_tells_its_clients_to_leave_on_a_stop() {
    for kind in ["ingress", "api", "mesh", "terminating"] {
        let lab = Lab::new();
        lab.xds.edit(|mesh| mesh.gateway = true);
        let mut keeper = lab.keeper().args(format!("--gateway {kind}")).start();
        let (envoy, load) = (keeper.envoy(), lab.load());
        lab.supply("second");
        keeper.await_successor(envoy);
        keeper.await_one_generation();
        lab.xds.revoke(FIRST);
        lab.assert_updates_arrive();
        load.assert_nothing_lost();
        assert_eq!(keeper.status()["gateway"], kind);

        let mut client = Connection::established(lab.layout.inbound);
        keeper.signal(Signal::SIGTERM);
        soon("the client is told to leave", || client.request().unwrap().closing);
        drop(client);
        assert_eq!(keeper.process.exit_code(SOON), Some(0));
    }
}
