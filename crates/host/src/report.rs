//! What the commands print: lines, and the findings of the preflight and the doctors.

use std::fmt;
use std::io::Write;

use keeper_core::json::label;
use serde::Serialize;

/// One line of the report.
#[derive(Serialize)]
pub struct Finding {
    pub result: Severity,
    pub subject: Subject,
    pub detail: String,
}

/// What a finding is about.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Subject {
    Acl,
    Bootstrap,
    Consul,
    #[serde(rename = "consul data")]
    ConsulData,
    Envoy,
    Health,
    #[serde(rename = "hot restart")]
    HotRestart,
    Http,
    Listen,
    Nomad,
    #[serde(rename = "nomad data")]
    NomadData,
    Options,
    Proxy,
    Restart,
    Service,
    Sidecars,
    Socket,
    Token,
    User,
    Watch,
    Xds,
}

/// How good or bad a finding is.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Ok,
    /// The fault is worth mending, but things can work without that.
    Warn,
    Fail,
}

impl Finding {
    pub fn new(result: Severity, subject: Subject, detail: impl Into<String>) -> Self {
        Self { result, subject, detail: detail.into() }
    }

    pub fn has_failed(&self) -> bool {
        self.result == Severity::Fail
    }
}

impl Severity {
    /// The mark of a fault, which is only a warning if `run` can get past it.
    pub fn warn_if(can_run: bool) -> Self {
        if can_run { Self::Warn } else { Self::Fail }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = match self.result {
            Severity::Ok => "ok",
            Severity::Warn => "warn",
            Severity::Fail => "FAIL",
        };
        write!(f, "{mark:<5}{:<12} {}", label(self.subject), self.detail)
    }
}

/// Prints a line, and does not mind a reader that has left, such as `head`.
pub fn say(line: impl fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}
