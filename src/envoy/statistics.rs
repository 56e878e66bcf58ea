//! Reads the statistics that tell of Envoy's workers and of its load.

use keeper_core::look::{NoStatistics, Statistics};
use keeper_core::text::one_line;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::admin::Admin;

const WANTED: &str = concat!(
    r"^overload\.envoy\.|^server\.uptime$|^cluster_manager\.active_clusters$",
    r"|\.(watchdog_mega_miss|limited_connections)$",
    r"|\.downstream_(cx_rx_bytes_total|cx_active|cx_overflow|global_cx_overflow)$",
);

/// Envoy answers several times faster without the statistics that it has never set. Only a reading
/// `with_unused` shows whether a statistic exists.
pub async fn read(admin: &Admin, with_unused: bool) -> Result<Statistics, NoStatistics> {
    let scope = if with_unused { "" } else { "usedonly&" };
    let query = format!("{scope}filter={}", utf8_percent_encode(WANTED, NON_ALPHANUMERIC));
    let mut found = Statistics::default();
    match admin.statistics(&query, |name, value| add(&mut found, name, value)).await {
        Ok(()) => Ok(found),
        Err(error) if error.is::<hyper::Error>() => Err(NoStatistics::TurnedAway),
        Err(_) => Err(NoStatistics::Unanswered),
    }
}

fn add(found: &mut Statistics, name: &str, value: u64) {
    match name.split('.').collect::<Vec<_>>()[..] {
        ["server", "uptime"] => found.uptime = Some(value),
        ["server", thread, "watchdog_mega_miss"] if thread.starts_with("worker_") => {
            found.mega_misses.insert(thread.into(), value);
        }
        ["cluster_manager", "active_clusters"] => found.clusters = value,
        ["overload", "envoy", _, action, "active" | "scale_percent"] if value > 0 => {
            found.overload_actions.push(one_line(action));
        }
        // The keeper's own requests say nothing of the workers.
        ["http" | "listener", "admin", ..] => {}
        [.., "downstream_cx_rx_bytes_total"] => found.received += value,
        ["listener", .., last, "downstream_cx_active"] if !last.starts_with("worker_") => {
            found.connections += value;
        }
        [
            ..,
            "downstream_cx_overflow" | "downstream_global_cx_overflow" | "limited_connections",
        ] => {
            found.refused += value;
        }
        _ => {}
    }
}
