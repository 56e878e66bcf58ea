//! Whether an Envoy sheds load: by its overload manager, at a limit, or for lack of descriptors.

use serde::{Deserialize, Serialize};

use crate::look::{NoStatistics, Statistics};
use crate::policy::LIMIT_REMEMBERED;
use crate::time::Moment;

/// The actions and load-shed points under which Envoy still takes a new client's request.
const HARMLESS: [&str; 7] = [
    "close_idle_http_connections",
    "disable_http_keepalive",
    "http2_server_go_away_on_dispatch",
    "http3_server_go_away_on_dispatch",
    "reduce_timeouts",
    "reset_high_memory_stream",
    "shrink_heap",
];
/// A reading walks the statistics of every cluster, so so many clusters put it off by a round.
const CLUSTERS_PER_ROUND: u64 = 250;
const MOST_ROUNDS: u64 = 10;

/// What is known of one Envoy's load.
#[derive(Default, Serialize, Deserialize)]
pub struct Load {
    pub is_out_of_descriptors: bool,
    actions: Vec<String>,
    /// How many connections the limits had turned away by the last reading.
    refused: u64,
    /// When a limit last turned a client away, and how many connections Envoy had then.
    at_limit: Option<(Moment, u64)>,
    rounds_to_wait: u64,
}

/// Why an Envoy counts as overloaded.
pub struct Overload {
    /// A sentence with the cause, and one with the remedy.
    pub detail: String,
    pub turns_clients_away: bool,
}

impl Load {
    /// Counts a round, and returns whether a reading is due.
    pub fn count_round(&mut self) -> bool {
        self.rounds_to_wait = self.rounds_to_wait.saturating_sub(1);
        self.rounds_to_wait == 0
    }

    pub fn on_statistics(&mut self, now: Moment, reading: Result<&Statistics, NoStatistics>) {
        let reading = match reading {
            Ok(reading) => reading,
            Err(NoStatistics::TurnedAway) => return self.at_limit = Some((now, u64::MAX)),
            Err(NoStatistics::Unanswered) => return,
        };
        self.actions.clone_from(&reading.overload_actions);
        if std::mem::replace(&mut self.refused, reading.refused) < reading.refused {
            self.at_limit = Some((now, reading.connections.max(1)));
        }
        self.at_limit.take_if(|(at, full)| {
            *at != now && (reading.connections < *full || now - *at > LIMIT_REMEMBERED)
        });
        self.rounds_to_wait = (1 + reading.clusters / CLUSTERS_PER_ROUND).min(MOST_ROUNDS);
    }

    pub fn overload(&self) -> Option<Overload> {
        let harmful = self.actions.iter().find(|action| !HARMLESS.contains(&action.as_str()));
        let detail = if self.is_out_of_descriptors {
            "Envoy has no descriptor left for a new connection. Raise its limit on open files."
                .into()
        } else if self.at_limit.is_some() {
            "Envoy turns clients away at a limit on connections. Raise it, or add instances.".into()
        } else {
            let action = harmful.or(self.actions.first())?;
            format!("Envoy's overload manager has {action} in force. Add resources or instances.")
        };
        let turns_clients_away =
            self.is_out_of_descriptors || self.at_limit.is_some() || harmful.is_some();
        Some(Overload { detail, turns_clients_away })
    }
}
