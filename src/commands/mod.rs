//! The commands. Each returns its exit status.

pub mod client;
pub mod doctor;
pub mod generate;
pub mod run;
mod status_view;

use std::io::Write;

/// Prints a line, and does not mind a reader that has left, such as `head`.
fn say(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

const NO_HTTP: &str = "Consul's HTTP address is not known, so the keeper cannot renew the service's \
                       registration; set --http-addr or CONSUL_HTTP_ADDR";
