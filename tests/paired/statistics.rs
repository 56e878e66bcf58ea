//! Envoy's statistics read as they do without the keeper.

use std::collections::BTreeMap;

use lab::traffic::Connection;
use lab::xds::Status;
use lab::*;

use crate::{Side, on_both_sides};

fn counters(lab: &Lab) -> BTreeMap<String, u64> {
    let text = lab.admin("/stats?type=Counters").unwrap().replace(&lab.ip.to_string(), "IP");
    let all = text.lines().filter_map(|line| line.rsplit_once(": "));
    all.map(|(name, value)| (name.into(), value.parse().unwrap())).collect()
}

/// The counters that `work` moves, and by how much. Those of time and of bytes differ between runs.
fn moved_by(lab: &Lab, work: impl FnOnce()) -> BTreeMap<String, u64> {
    let before = counters(lab);
    work();
    let moved =
        counters(lab).into_iter().map(|(name, now)| (now - before.get(&name).unwrap_or(&0), name));
    moved
        .filter(|(by, name)| *by > 0 && !name.contains("watchdog") && !name.contains("bytes_total"))
        .map(|(by, name)| (name, by))
        .collect()
}

#[test]
fn the_counters_move_alike_when_idle_and_under_traffic() {
    let [bare, kept] = on_both_sides(|lab, is_kept| {
        let side = Side::start(lab, is_kept, ":");
        let all_have_left = || {
            soon("the clients have left", || {
                lab.admin("/stats?filter=^http.web.downstream_cx_active").unwrap().ends_with(" 0\n")
            });
        };
        all_have_left();
        let idle = moved_by(lab, || side.endure(secs(15)));
        let mut client = Connection::established(lab.layout.inbound);
        let busy = moved_by(lab, || {
            for _ in 0..70 {
                client.request().unwrap();
                side.endure(secs(1) / 10);
            }
        });
        assert_eq!(busy["http.web.downstream_rq_2xx"], 70);
        [idle, busy]
    });
    assert_eq!(kept, bare);
}

#[test]
fn connected_state_falls_when_the_token_or_consul_does() {
    let faults: [fn(&Lab); 2] = [
        |lab| lab.xds.revoke(FIRST),
        |lab| lab.xds.edit(|mesh| mesh.fault = Some(Status::unavailable("no leader"))),
    ];
    for fault in faults {
        on_both_sides(|lab, is_kept| {
            let side = Side::start(lab, is_kept, ":");
            let is_connected =
                || lab.admin("/stats?filter=connected_state").unwrap().ends_with(" 1\n");
            assert!(is_connected());
            fault(lab);
            // Consul checks an idle stream's token only with an update.
            lab.xds.publish();
            // Each attempt counts as connected until it is refused. The first ones come in quick
            // succession, and on a busy machine they fill much of the time.
            within(secs(45), "it is 0 in four looks of five", || {
                let looks = (0..50).inspect(|_| side.endure(secs(1) / 10));
                looks.filter(|_| is_connected()).count() <= 10
            });
            side.keeper.iter().for_each(|keeper| {
                lab.xds.edit(|mesh| mesh.fault = None);
                lab.supply("second");
                keeper.await_token("second");
                soon("it rises again", is_connected);
            });
        });
    }
}
