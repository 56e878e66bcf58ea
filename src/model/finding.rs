//! What the `doctor` commands report.

use std::fmt;

use serde::Serialize;

/// One line of the report.
#[derive(Serialize)]
pub struct Finding {
    pub result: Mark,
    pub subject: &'static str,
    pub detail: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Mark {
    Ok,
    /// Worth mending, but things can work without.
    Warn,
    Fail,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = match self.result {
            Mark::Ok => "ok",
            Mark::Warn => "warn",
            Mark::Fail => "FAIL",
        };
        write!(f, "{mark:<5}{:<12} {}", self.subject, self.detail)
    }
}
