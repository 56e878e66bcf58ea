//! A worker that is only saturated or throttled is left alone.

use std::time::Instant;

use lab::host::Cgroup;
use lab::traffic::Connection;
use lab::*;

use crate::{Side, compare_prepared};

/// Each request for `/slow` takes 20 ms of the worker's CPU time.
const SLOW: &str = "function envoy_on_request(r) if r:headers():get(':path') == '/slow' then \
                    local stop = os.clock() + 0.02 \
                    while os.clock() < stop do for i = 1, 200000 do math.sin(i) end end end end";

/// Keeps the worker busy without a pause, for longer than the keeper gives a stuck worker.
fn saturate(side: &Side, clients: usize) {
    let end = Instant::now() + secs(30);
    std::thread::scope(|scope| {
        for _ in 0..clients {
            scope.spawn(|| {
                let mut connection = Connection::established(side.lab.layout.inbound);
                while Instant::now() < end {
                    connection.get("/slow").unwrap();
                }
            });
        }
        if let Some(keeper) = &side.keeper {
            throughout(secs(30), "health is ok", || keeper.has_health(200, "ok"));
            assert_eq!(keeper.envoys(), [side.envoy]);
        }
    });
}

#[test]
fn a_worker_that_a_slow_filter_keeps_busy_under_a_cpu_limit() {
    let prepare = |lab: &Lab| lab.xds.edit(|mesh| mesh.lua = Some(SLOW));
    for (percent, clients) in [(30, 20), (5, 4)] {
        compare_prepared([":"; 2], prepare, |side, ()| {
            let group = Cgroup::with_cpu(percent);
            group.add(side.envoy);
            saturate(side, clients);
            group.release(side.envoy);
        });
    }
}
