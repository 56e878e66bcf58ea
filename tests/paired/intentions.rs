//! A deny ends the connections of a replaced Envoy no later than those of bare Envoy.

use std::time::Instant;

use lab::lasting::Lasting;
use lab::*;

use crate::{Side, on_both_sides};

#[test]
fn a_deny_ends_the_connections_of_a_replaced_envoy_in_every_mode() {
    for mode in ["auto", "hot-restart", "in-place"] {
        let [bare, kept] = on_both_sides(|lab, is_kept| {
            let setup =
                format!("export ENVOY_KEEPER_ROTATION={mode}; set -- \"$@\" --drain-time-s 3");
            let side = Side::start(lab, is_kept, &setup);
            let mut clients =
                [Lasting::plain(lab.layout.tcp), Lasting::websocket(lab.layout.inbound)];
            if let Some(keeper) = &side.keeper {
                keeper.signal(Signal::SIGHUP);
                keeper.await_successor(side.envoy);
            }
            lab.assert_updates_arrive();
            throughout(secs(4), "a new route cuts nobody", || {
                clients.iter_mut().all(Lasting::flows)
            });
            let denied = Instant::now();
            lab.xds.edit(|mesh| mesh.denies = true);
            soon("the clients are cut", || !clients.iter_mut().any(Lasting::flows));
            denied.elapsed()
        });
        assert!(
            kept < bare + secs(1) && kept > bare - secs(1),
            "{mode}: {kept:?} against {bare:?}"
        );
    }
}
